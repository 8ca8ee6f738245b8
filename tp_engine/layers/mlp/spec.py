"""The spec of the gated MLP, which is sharded along its intermediate size."""

from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns, Part
from tp_engine.layers.base import BlockSpec


class MlpSpec(BlockSpec, frozen=True):
    """A gated MLP, down(activation(gate(x)) * up(x)). `width` is its intermediate size."""

    width: int
    activation: str = "silu"  # or gelu_tanh
    bias: bool = False

    @property
    def max_tp_size(self) -> int:
        return self.width

    def declare(self, scope: Scope) -> None:
        self.declare_weights(scope.within(source="mlp."))
        scope.all_reduce()

    def declare_weights(self, scope: Scope) -> None:
        """Declare the projections without the all-reduce, which a shared expert leaves to its MoE block."""
        gate = Part("gate_proj", scope.split(self.width), self.width)
        scope.gated_linear("gate_up", gate, gate.named("up_proj"), self.bias)
        scope.projection("down", "down_proj", Columns(gate.rows, self.width), self.bias)
