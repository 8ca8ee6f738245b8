"""The spec of DeepSeek V4's attention. Query heads are sharded, and every rank has all the caches."""

from msgspec import Struct

from tp_engine.declarations.activations import QKV, Buffer
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.sharding import scaled, share
from tp_engine.declarations.weights import Columns, Part, Role
from tp_engine.kv_cache.spec import PagedEntries
from tp_engine.layers.base import BlockSpec
from tp_engine.layers.indexer.spec import IndexerShape

# The outputs of the one GEMM that reads the hidden states, in the order of `CompressedAttentionSpec.inputs`.
PROJECTED = Buffer("projected")


class CompressorSpec(Struct, frozen=True):
    """The KV compressor, which pools each group of `ratio` tokens into one cache entry [head_dim].

    The pooling is a softmax over the group, by learned gates. With `overlaps`, the group before joins in too.
    """

    head_dim: int
    ratio: int
    overlaps: bool

    @property
    def width(self) -> int:
        """The output width of `kv_proj` (the values to pool), which is also that of `gate_proj`."""
        return (1 + self.overlaps) * self.head_dim

    def inputs(self, scope: Scope, module: str) -> list[Part]:
        return [scope.whole(f"{module}.{name}", self.width) for name in ("kv_proj", "gate_proj")]

    def declare(self, scope: Scope, name: str) -> None:
        """Declare the entries' cache, and a window of the inputs of unfinished groups.

        Since that window is paged too, it needs no roll-back of its own, and a prefix hit restores it.
        """
        bias = scope.whole(f"{name}.position_bias", self.ratio * self.width)
        scope.vector(f"{name}.position_bias", bias, Role.BIAS)
        scope.norm(f"{name}.norm", f"{name}.kv_norm", self.head_dim)
        dtype = scope.precision.dtype
        reach = (1 + self.overlaps) * self.ratio
        scope.cache(PagedEntries(2 * self.width, dtype=dtype, window=reach), f"{name}.inputs")
        scope.cache(PagedEntries(self.head_dim, dtype=dtype, tokens_per_entry=self.ratio), name)


class PooledIndexerSpec(Struct, frozen=True):
    """The lightning indexer, which picks `top_k` entries for each token by compressed keys of its own."""

    heads: int
    top_k: int
    keys: CompressorSpec

    @property
    def shape(self) -> IndexerShape:
        return IndexerShape(self.heads, self.keys.head_dim, self.top_k, self.keys.ratio)


class CompressedAttentionSpec(BlockSpec, frozen=True):
    """Multi-query attention in which one cached vector is both key and value, with a sink for each head.

    Every token sees a sliding window. With a `compressor`, it also sees the entries of all finished groups,
    which is heavily compressed attention (HCA). With an `indexer` too, it sees only the entries that the
    indexer picks, which is compressed sparse attention (CSA).

    The output projection is low-rank. The heads form `o_groups` groups, `o_a_proj` maps each group's outputs
    to `o_lora_rank` columns, and `o_b_proj` maps those of all groups to the hidden size.
    """

    heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    window: int
    rope: Rope
    compressor: CompressorSpec | None = None
    indexer: PooledIndexerSpec | None = None

    @property
    def max_tp_size(self) -> int:
        return self.heads

    @property
    def indexer_shape(self) -> IndexerShape | None:
        return self.indexer.shape if self.indexer else None

    def own_heads(self, tp_size: int, rank: int) -> range:
        return share(self.heads, tp_size, rank)

    def own_groups(self, tp_size: int, rank: int) -> dict[int, range]:
        """Return this rank's heads within each output group that has any, counted from the group's first."""
        heads = self.own_heads(tp_size, rank)
        size = self.heads // self.o_groups
        groups = range(heads.start // size, (heads.stop - 1) // size + 1)
        return {
            it: range(max(0, heads.start - it * size), min(size, heads.stop - it * size)) for it in groups
        }

    @property
    def input_widths(self) -> list[int]:
        """The columns of `PROJECTED`: the low-rank query, KV, the compressor's inputs and the indexer's."""
        to_compress = 2 * self.compressor.width if self.compressor else 0
        to_index = 2 * self.indexer.keys.width + self.indexer.heads if self.indexer else 0
        return [self.q_lora_rank, self.head_dim, to_compress, to_index]

    def inputs(self, scope: Scope) -> list[Part]:
        """The modules that read the hidden states. Every rank has them whole."""
        parts = [scope.whole("q_a_proj", self.q_lora_rank), scope.whole("kv_proj", self.head_dim)]
        if self.compressor:
            parts += self.compressor.inputs(scope, "compressor")
        if self.indexer:
            parts += self.indexer.keys.inputs(scope, "indexer")
            parts.append(scope.whole("indexer.weights_proj", self.indexer.heads))
        return parts

    def declare(self, scope: Scope) -> None:
        scope = scope.within(source="self_attn.")
        heads = self.own_heads(scope.tp_size, scope.rank)
        scope.linear("inputs", self.inputs(scope))
        scope.buffer(PROJECTED, sum(self.input_widths))

        queries = Part("q_b_proj", scaled(heads, self.head_dim), self.heads * self.head_dim)
        scope.norm("query_norm", "q_a_norm", self.q_lora_rank)
        scope.projection_to("queries", queries, Columns.whole(self.q_lora_rank))
        scope.buffer(QKV, 2 * len(queries.rows))  # The queries, and then the heads' outputs.
        scope.norm("kv_norm", "kv_norm", self.head_dim)
        scope.vector("sinks", Part("sinks", heads, self.heads), Role.BIAS)
        scope.rope(self.rope)
        scope.cache(PagedEntries(self.head_dim, dtype=scope.precision.dtype, window=self.window))
        if self.compressor:
            self.compressor.declare(scope, "compressor")
        if self.indexer:
            self._declare_indexer(self.indexer, scope)
        self._declare_output(scope)

    def _declare_indexer(self, indexer: PooledIndexerSpec, scope: Scope) -> None:
        indexer.keys.declare(scope, "indexer")
        queries = scope.whole("indexer.q_b_proj", indexer.heads * indexer.keys.head_dim)
        scope.projection_to("index_queries", queries, Columns.whole(self.q_lora_rank))
        indexer.shape.declare_buffers(scope)

    def _declare_output(self, scope: Scope) -> None:
        """Declare the output projection.

        Ranks that share a group each compute a partial sum of its `o_a_proj`. Since `o_b_proj` is linear,
        they can apply it to those partial sums, and one all-reduce at the end is enough.
        """
        groups = self.own_groups(scope.tp_size, scope.rank)
        group_width = self.heads // self.o_groups * self.head_dim
        for group, heads in groups.items():
            columns = Columns(scaled(heads, self.head_dim), group_width)
            scope.projection_to(
                f"out_group.{group}", scope.whole(f"o_a_proj.{group}", self.o_lora_rank), columns
            )
        used = scaled(range(min(groups), max(groups) + 1), self.o_lora_rank)
        scope.projection("out", "o_b_proj", Columns(used, self.o_groups * self.o_lora_rank))
        scope.all_reduce()
