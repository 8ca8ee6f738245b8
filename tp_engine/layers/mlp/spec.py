"""The spec of the MLP, which is sharded along its intermediate size."""

from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns, Part
from tp_engine.layers.base import BlockSpec

UNGATED_ACTIVATIONS = ("relu2",)


class MlpSpec(BlockSpec, frozen=True):
    """A gated MLP, down(activation(gate(x)) * up(x)). `width` is its intermediate size.

    With the activation "relu2" it has no gate, and computes down(relu(up(x)) ** 2).
    """

    width: int
    activation: str = "silu"  # or gelu_tanh, or relu2, or clamped_silu at `limit`
    bias: bool = False
    module: str = "mlp"  # Its name within the layer, unless it is the shared expert of an MoE.
    limit: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.activation not in UNGATED_ACTIVATIONS

    @property
    def max_tp_size(self) -> int:
        return self.width

    def declare(self, scope: Scope) -> None:
        self.declare_weights(scope.within(source=f"{self.module}."))
        scope.all_reduce()

    def declare_weights(self, scope: Scope) -> None:
        """Declare the projections without the all-reduce, which a shared expert leaves to its MoE block."""
        up = Part("up_proj", scope.split(self.width), self.width)
        if self.is_gated:
            scope.gated_linear("gate_up", up.named("gate_proj"), up, self.bias, may_fuse=not self.limit)
        else:
            scope.linear("up", [up], self.bias)
        scope.projection("down", "down_proj", Columns(up.rows, self.width), self.bias)
