"""The forward pass of the gated MLP on this rank's slice of the intermediate size."""

from torch import Tensor

from tp_engine.layers.specs import MlpSpec
from tp_engine.model_executor.context import Context, StepInputs


class MlpBlock:
    """Computes down(activation(gate(x)) * up(x)), and all-reduces it."""

    def __init__(self, spec: MlpSpec, context: Context) -> None:
        self.context = context
        self.activation = spec.activation
        # The gate and up projections are fused, unless their formats differ or LoRA adapts them.
        names = ["gate_up"] if context.has("gate_up") else ["gate_up.gate", "gate_up.up"]
        self.linears = [context.linear(name) for name in names]
        self.down = context.projection("down")

    def forward(self, x: Tensor, step: StepInputs) -> None:
        self.partial_sums(x, self.context.buffers["update"][: len(x)])
        self.context.collectives.run("update")

    def partial_sums(self, x: Tensor, out: Tensor) -> None:
        """Write this rank's part of the output to `out`, and leave the all-reduce to the caller."""
        gated = self.down.input(len(x))
        if len(self.linears) == 1:
            self.linears[0].gated(x, self.activation, gated)
        else:
            gate, up = self.linears
            gates = self.context.buffers["gates"][: len(x), : gate.rows]
            gate(x, gates)
            up(x, gated)
            self.context.ops.gate(gates, self.activation, gated)
        self.down(out)
