"""The spec of the lightning indexer. Every rank runs all of it, and so picks the same keys."""

from typing import NamedTuple

from msgspec import Struct

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns, Role
from tp_engine.kv_cache.spec import PagedEntries

INDEX_QUERIES = Buffer("index_queries")  # [tokens, heads * head_dim]
INDEX_INPUTS = Buffer("index_inputs")  # [tokens, head_dim + heads]: the key, and then each head's weight
SELECTED = Buffer("selected", "int32")  # [tokens, top_k]: the output of `Ops.select_keys`
INDEX_CACHE = "index_keys"


class IndexerShape(NamedTuple):
    """The sizes of one use of `Ops.select_keys`."""

    heads: int
    head_dim: int
    top_k: int
    tokens_per_entry: int = 1  # The number of tokens that each key stands for.

    def declare_buffers(self, scope: Scope) -> None:
        scope.buffer(INDEX_QUERIES, self.heads * self.head_dim)
        scope.buffer(SELECTED, self.top_k)


class IndexerSpec(Struct, frozen=True, omit_defaults=True):
    """The indexer of DeepSeek V3.2 and GLM-5, which picks the `top_k` positions that MLA attends to.

    Its queries come from MLA's normed query latent, and it caches one key for each token. RoPE turns the
    first elements of both, by MLA's own angles.
    """

    heads: int
    head_dim: int
    top_k: int
    rope_interleave: bool  # Whether its RoPE pairs adjacent elements, whatever MLA's own does.
    is_shared: bool = False  # If so, the layer has no indexer of its own, and reuses the last layer's picks.
    norm_eps: float = 1e-6

    @property
    def shape(self) -> IndexerShape:
        return IndexerShape(self.heads, self.head_dim, self.top_k)

    def declare(self, scope: Scope, q_lora_rank: int) -> None:
        if self.is_shared:
            scope.buffer(SELECTED, self.top_k)
            return
        scope = scope.within("indexer.", "indexer.")
        scope.projection_to(
            "queries", scope.whole("wq_b", self.heads * self.head_dim), Columns.whole(q_lora_rank)
        )
        # Like a router's, these small matrices make a discrete choice, so the engine does not quantize them.
        inputs = [scope.whole("wk", self.head_dim), scope.whole("weights_proj", self.heads)]
        scope.linear("inputs", inputs, role=Role.ROUTER)
        scope.vector("key_norm", scope.whole("k_norm.weight", self.head_dim), Role.SCALE)
        scope.vector("key_norm_bias", scope.whole("k_norm.bias", self.head_dim), Role.BIAS)
        scope.buffer(INDEX_INPUTS, self.head_dim + self.heads)
        self.shape.declare_buffers(scope)
        scope.cache(PagedEntries(self.head_dim, scope.precision.dtype), INDEX_CACHE)
