"""The forward pass of the MLP on this rank's slice of the intermediate size."""

from torch import Tensor

from tp_engine.declarations.activations import GATES, UPDATE
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.layers.specs import MlpSpec
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.input_norm import DenseBlock


class MlpBlock(DenseBlock):
    """Computes down(activation(gate(x)) * up(x)) or down(relu(up(x)) ** 2), and all-reduces it."""

    def __init__(self, spec: MlpSpec, context: Context) -> None:
        self.context = context
        self.activation = spec.activation
        self.limit = spec.limit
        # Gate and up are fused, unless their formats differ, LoRA adapts them or they are clamped.
        names = ["gate_up"] if context.has("gate_up") else ["gate_up.gate", "gate_up.up"]
        self.linears = [context.linear(name) for name in (names if spec.is_gated else ["up"])]
        self.is_gated = spec.is_gated
        self.down = context.projection("down")
        self.first = self.linears[0] if len(self.linears) == 1 else None
        self.last = self.down
        self.gates = context.optional_buffer(GATES)
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        output = self.partial_sums(x, self.update[: len(x)], norm)
        self.context.all_reduce(UPDATE)
        return output

    def until_projection(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> None:
        self._activate(x, norm)

    def partial_sums(self, x: Tensor, out: Tensor, norm: InputNorm | None = None) -> Tensor:
        """Write this rank's part of the output to `out`, and leave the all-reduce to the caller."""
        if self.is_gated and self.first is not None:
            return self.first.mlp(x, self.activation, self.down, out, norm)
        self._activate(x, norm)
        return self.down(out)

    def _activate(self, x: Tensor, norm: InputNorm | None) -> None:
        """Write the down projection's input."""
        gated = self.down.input(len(x))
        if self.first is None:
            assert self.gates is not None
            gate, up = self.linears
            gates = gate(x, self.gates[: len(x), : gate.rows], norm)
            up(x, gated)
            self.context.ops.gate(gates, self.activation, gated, self.limit)
        elif self.is_gated:
            self.first.gated(x, self.activation, gated, norm)
        else:
            self.first(x, gated, norm)
            self.context.ops.gate(gated, "relu", gated)
