"""The forward pass of the MLP on this rank's slice of the intermediate size."""

from torch import Tensor

from tp_engine.declarations.activations import GATES, UPDATE
from tp_engine.layers.specs import MlpSpec
from tp_engine.model_executor.context import Context, StepInputs


class MlpBlock:
    """Computes down(activation(gate(x)) * up(x)) or down(relu(up(x)) ** 2), and all-reduces it."""

    def __init__(self, spec: MlpSpec, context: Context) -> None:
        self.context = context
        self.activation = spec.activation
        # The gate and up projections are fused, unless their formats differ or LoRA adapts them.
        names = ["gate_up"] if context.has("gate_up") else ["gate_up.gate", "gate_up.up"]
        self.linears = [context.linear(name) for name in (names if spec.is_gated else ["up"])]
        self.is_gated = spec.is_gated
        self.down = context.projection("down")
        self.gates = context.optional_buffer(GATES)
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        output = self.partial_sums(x, self.update[: len(x)])
        self.context.all_reduce(UPDATE)
        return output

    def partial_sums(self, x: Tensor, out: Tensor) -> Tensor:
        """Write this rank's part of the output to `out`, and leave the all-reduce to the caller."""
        gated = self.down.input(len(x))
        if not self.is_gated:
            self.linears[0](x, gated)
            self.context.ops.gate(gated, "relu", gated)
        elif len(self.linears) == 1:
            self.linears[0].gated(x, self.activation, gated)
        else:
            assert self.gates is not None
            gate, up = self.linears
            gates = gate(x, self.gates[: len(x), : gate.rows])
            up(x, gated)
            self.context.ops.gate(gates, self.activation, gated)
        return self.down(out)
