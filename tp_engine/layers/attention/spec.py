"""The spec of grouped-query attention (GQA), which is sharded by heads."""

from typing import Literal

from tp_engine.declarations.activations import QKV, Buffer
from tp_engine.declarations.rope import QueryScale, Rope
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import HeadShare, head_share, scaled
from tp_engine.declarations.weights import Columns, Part, Role
from tp_engine.kv_cache.spec import PagedKV
from tp_engine.layers.base import BlockSpec

QK_SQUARE_SUMS = Buffer("qk_square_sums", "float32")  # [tokens, 2]: for a QK-norm that spans all heads


class AttentionSpec(BlockSpec, frozen=True):
    """Attention over a paged KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0  # The sliding window in tokens, or 0 for full attention.
    softcap: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None  # What an RMSNorm of Q and of K spans.
    normalizes_values: bool = False
    has_sinks: bool = False
    has_output_gate: bool = False  # Whether the attention's output is multiplied by sigmoid(gate_proj(x)).
    values_from_keys: bool = False  # There is no v_proj: V starts as K does, before its norm and RoPE.
    # For cross-layer KV sharing, the earlier layer whose cache is read. This one then has no K or V
    # projection.
    reads_cache_of: int | None = None
    query_scale: QueryScale | None = None  # It is applied first, so no family has it with a QK-norm.
    is_causal: bool = True  # If not, a token also sees the later ones of its pass, as in DFlash's block.

    @property
    def max_tp_size(self) -> int:
        return self.heads

    def head_share(self, tp_size: int, rank: int) -> HeadShare:
        return head_share(self.heads, self.kv_heads, tp_size, rank)

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="self_attn.")
        share = self.head_share(scope.tp_size, scope.rank)
        queries = Part("q_proj", scaled(share.queries, self.head_dim), self.heads * self.head_dim)
        keys = Part("k_proj", scaled(share.kv, self.head_dim), self.kv_heads * self.head_dim)
        values = keys if self.values_from_keys else keys.named("v_proj")

        if self.reads_cache_of is None:
            modules = [queries, keys, values]
            normed = {"q_norm": queries, "k_norm": keys}
            scope.cache(PagedKV(len(share.kv), self.head_dim, window=self.window))
        else:
            modules = [queries]
            normed = {"q_norm": queries}
        if self.has_output_gate:
            modules.append(queries.named("gate_proj"))
        scope.linear("qkv", modules, self.qkv_bias)
        scope.buffer(QKV, sum(len(module.rows) for module in modules))
        scope.rope(self.rope)

        if self.qk_norm == "each head":
            for name in normed:
                scope.norm(name, name, self.head_dim)
        elif self.qk_norm == "all heads":
            for name, module in normed.items():
                scope.norm(name, name, module.height, module.rows)
            scope.buffer(QK_SQUARE_SUMS, 2)
            scope.all_reduce(QK_SQUARE_SUMS)
        if self.has_sinks:
            scope.vector("sinks", Part("sinks", share.queries, self.heads), Role.BIAS)

        scope.projection("out", "o_proj", Columns(queries.rows, queries.height), self.out_bias)
        scope.all_reduce()
