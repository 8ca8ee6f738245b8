"""The spec of multi-head latent attention (MLA). Heads are sharded, and the latent KV cache is replicated."""

from tp_engine.declarations.activations import QKV, Buffer
from tp_engine.declarations.rope import QueryScale, Rope
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import scaled, share
from tp_engine.declarations.weights import Columns, HeadRows, Part
from tp_engine.kv_cache.spec import PagedLatent
from tp_engine.layers.base import BlockSpec
from tp_engine.layers.indexer.spec import SELECTED, IndexerShape, IndexerSpec

LATENTS = Buffer("latents")  # [tokens, kv_lora_rank + qk_rope_head_dim + q_lora_rank]

# What checkpoints call the fields that have since been given DeepSeek's names.
STORED_NAMES = {
    "kv_lora_rank": "latent_dim",
    "qk_nope_head_dim": "plain_dim",
    "qk_rope_head_dim": "rotary_dim",
    "q_lora_rank": "query_rank",
    "rope_interleave": "pairs_neighbours",
}


class MLASpec(BlockSpec, frozen=True, tag="LatentAttentionSpec", rename=STORED_NAMES):
    """DeepSeek's MLA: causal attention whose keys and values are projections of one cached latent per token.

    A query or key has `qk_nope_head_dim` elements without RoPE, followed by `qk_rope_head_dim` with it. All
    heads share the RoPE part of the key.
    """

    heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    value_dim: int
    scale: float
    rope: Rope
    q_lora_rank: int = 0  # The size of the low-rank query projection, or 0 for a full-rank q_proj.
    # Whether RoPE pairs adjacent elements. Otherwise element i pairs with i + qk_rope_head_dim / 2.
    rope_interleave: bool = True
    bias: bool = False  # Whether kv_a_proj_with_mqa, q_a_proj and o_proj have biases.
    norm_eps: float = 1e-6  # For q_a_layernorm and kv_a_layernorm, regardless of the model's `norm_eps`.
    query_scale: QueryScale | None = None
    indexer: IndexerSpec | None = None  # With one, this is DeepSeek Sparse Attention (DSA).

    @property
    def indexer_shape(self) -> IndexerShape | None:
        return self.indexer.shape if self.indexer and not self.indexer.is_shared else None

    @property
    def carried_buffers(self) -> tuple[Buffer, ...]:
        return (SELECTED,) if self.indexer and self.indexer.is_shared else ()

    @property
    def max_tp_size(self) -> int:
        return self.heads

    @property
    def cached_dim(self) -> int:
        """The elements cached per token: the latent, and then the RoPE part of the key."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    def own_heads(self, tp_size: int, rank: int) -> range:
        return share(self.heads, tp_size, rank)

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="self_attn.")
        heads = self.own_heads(scope.tp_size, scope.rank)

        def by_head(module: str, size: int) -> Part:
            return Part(module, scaled(heads, size), self.heads * size)

        latent = scope.whole("kv_a_proj_with_mqa", self.cached_dim)
        queries = by_head("q_b_proj", self.qk_nope_head_dim + self.qk_rope_head_dim)
        if self.q_lora_rank:
            scope.linear("latents", [latent, scope.whole("q_a_proj", self.q_lora_rank)], self.bias)
            scope.norm("query_norm", "q_a_layernorm", self.q_lora_rank)
            scope.projection_to("queries", queries, Columns.whole(self.q_lora_rank))
        else:
            scope.linear("latents", [latent], self.bias)
            scope.linear("queries", [queries.named("q_proj")])
        scope.buffer(LATENTS, self.cached_dim + self.q_lora_rank)
        scope.buffer(QKV, len(queries.rows))

        scope.norm("latent_norm", "kv_a_layernorm", self.kv_lora_rank)
        head_rows = HeadRows(keys=self.qk_nope_head_dim, values=self.value_dim)
        scope.head_matrices("expansion", by_head("kv_b_proj", sum(head_rows)), self.kv_lora_rank, head_rows)
        scope.rope(self.rope)
        scope.cache(PagedLatent(self.cached_dim))
        if self.indexer:
            self.indexer.declare(scope, self.q_lora_rank)

        attended = Columns(scaled(heads, self.value_dim), self.heads * self.value_dim)
        scope.projection("out", "o_proj", attended, self.bias)
        scope.all_reduce()
