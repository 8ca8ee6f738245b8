"""The specs of an encoder's blocks: bidirectional attention with no KV cache, and an MLP with a GELU."""

from tp_engine.declarations.activations import GATES, QKV
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import scaled, share
from tp_engine.declarations.weights import Columns, Part
from tp_engine.layers.base import BlockSpec


class EncoderAttentionSpec(BlockSpec, frozen=True):
    """Multi-head attention in which a token sees its whole sequence. It is sharded by heads."""

    heads: int
    head_dim: int
    bias: bool = True
    rope: Rope | None = None
    window: int = 0  # If set, a token sees only those that are at most this far away, on either side.

    @property
    def max_tp_size(self) -> int:
        return self.heads

    def own_heads(self, tp_size: int, rank: int) -> range:
        return share(self.heads, tp_size, rank)

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="self_attn.")
        rows = scaled(self.own_heads(scope.tp_size, scope.rank), self.head_dim)
        width = self.heads * self.head_dim
        scope.linear("qkv", [Part(f"{it}_proj", rows, width) for it in "qkv"], self.bias)
        scope.matmul_input(QKV, 3 * len(rows), 3 * len(rows))  # Attention's GEMMs read it, row by row.
        if self.rope:
            scope.rope(self.rope)
        scope.projection("out", "o_proj", Columns(rows, width), self.bias)
        scope.all_reduce()


class EncoderMlpSpec(BlockSpec, frozen=True):
    """An MLP, down(activation(up(x))) or down(activation(gate(x)) * up(x)), sharded along its `width`."""

    width: int
    activation: str  # One that `Ops.activate` has.
    bias: bool = True
    is_gated: bool = False

    @property
    def max_tp_size(self) -> int:
        return self.width

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="mlp.")
        up = Part("up_proj", scope.split(self.width), self.width)
        scope.linear("up", [up.named("gate_proj"), up] if self.is_gated else [up], self.bias)
        if self.is_gated:
            scope.buffer(GATES, 2 * len(up.rows))
        scope.projection("down", "down_proj", Columns(up.rows, self.width), self.bias)
        scope.all_reduce()
