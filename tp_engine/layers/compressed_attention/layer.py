"""The forward pass of DeepSeek V4's attention on this rank's heads."""

from torch import Tensor

from tp_engine.declarations.activations import QKV, UPDATE
from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.indexer.interface import IndexKeys
from tp_engine.kv_cache.spec import MAIN_CACHE
from tp_engine.layers.compressed_attention.spec import (
    PROJECTED,
    CompressedAttentionSpec,
    CompressorSpec,
    PooledIndexerSpec,
)
from tp_engine.layers.indexer.spec import INDEX_QUERIES, SELECTED
from tp_engine.model_executor.context import Context, StepInputs


class CompressedAttentionBlock:
    """Caches each token's KV vector, compresses the finished groups, attends, and all-reduces the output."""

    def __init__(self, spec: CompressedAttentionSpec, context: Context) -> None:
        self.spec = spec
        self.context = context
        self.inputs = context.linear("inputs")
        self.projected = context.buffer(PROJECTED)[:, : self.inputs.rows]
        self.query_norm = context.vector("query_norm")
        self.queries = context.projection("queries")
        self.attention = CompressedAttention(spec.window, spec.head_dim**-0.5, context.vector("sinks"))
        self.queries_and_outputs = context.buffer(QKV)[:, : 2 * len(self.attention.sinks) * spec.head_dim]
        self.recent = _Cache(context, MAIN_CACHE)

        cos_sin = context.rope_tables[spec.rope]
        self.query_rotation = HeadRotation(spec.head_dim, cos_sin, context.shard.arch.norm_eps)
        self.kv_rotation = self.query_rotation._replace(norm=context.vector("kv_norm"))
        self.output_rotation = HeadRotation(spec.head_dim, cos_sin, is_inverse=True)
        self.compressor = spec.compressor and _Compressor(spec.compressor, context, "compressor", cos_sin)
        self.indexer = spec.indexer and _Indexer(spec.indexer, context, cos_sin)

        groups = spec.own_groups(context.shard.tp_size, context.shard.rank)
        self.out_groups = [context.projection(f"out_group.{group}") for group in groups]
        self.group_widths = [len(heads) * spec.head_dim for heads in groups.values()]
        self.out = context.projection("out")
        self.update = context.buffer(UPDATE)

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        ops = self.context.ops
        tokens = len(x)
        recent = self.recent.in_step(step)
        positions = recent.batch.positions
        projected = self.inputs(x, self.projected[:tokens])
        low_rank, kv, to_compress, to_index = projected.split_with_sizes(self.spec.input_widths, dim=1)
        queries, attended = self.queries_and_outputs[:tokens].chunk(2, dim=1)

        self.context.norm(low_rank, self.query_norm, self.queries.input(tokens))
        ops.rotate_heads(self.queries(queries), positions, self.query_rotation, queries)
        ops.rotate_heads(kv, positions, self.kv_rotation, kv)
        ops.store_rows(kv, recent)
        entries = self.compressor(to_compress, step) if self.compressor else None
        chosen = self.indexer(low_rank, to_index, step) if self.indexer else None
        ops.attend_to_entries(queries, self.attention, recent, entries, chosen, attended)
        return self._project(attended, positions)

    def _project(self, attended: Tensor, positions: Tensor) -> Tensor:
        """Turn the heads' outputs back, pass them through the two output matrices, and all-reduce."""
        tokens = len(attended)
        by_group = attended.split_with_sizes(self.group_widths, dim=1)
        low_ranks = self.out.input(tokens).chunk(len(by_group), dim=1)
        for projection, heads, low_rank in zip(self.out_groups, by_group, low_ranks, strict=True):
            self.context.ops.rotate_heads(heads, positions, self.output_rotation, projection.input(tokens))
            projection(low_rank)
        output = self.out(self.update[:tokens])
        self.context.all_reduce(UPDATE)
        return output


class _Cache:
    """One of the layer's paged caches."""

    def __init__(self, context: Context, name: str, ratio: int = 1) -> None:
        assert context.layer is not None
        self.table, (self.pages,) = context.cache.of(context.layer, name)
        self.ratio = ratio

    def in_step(self, step: StepInputs) -> PagedRows:
        return PagedRows(self.pages, self.pages.shape[1] * self.ratio, self.ratio, step.batches[self.table])


class _Compressor:
    """Keeps the inputs of unfinished groups in a window, and pools each group as it ends."""

    def __init__(self, spec: CompressorSpec, context: Context, name: str, cos_sin: Tensor) -> None:
        self.ops = context.ops
        self.inputs = _Cache(context, f"{name}.inputs")
        self.entries = _Cache(context, name, spec.ratio)
        norm = context.vector(f"{name}.norm")
        rotation = HeadRotation(spec.head_dim, cos_sin, context.shard.arch.norm_eps, norm)
        self.weights = Compressor(
            context.vector(f"{name}.position_bias").view(spec.ratio, -1), spec.overlaps, rotation
        )

    def __call__(self, values_and_gates: Tensor, step: StepInputs) -> PagedRows:
        """Add the step's tokens, and return the cache of entries."""
        inputs, entries = self.inputs.in_step(step), self.entries.in_step(step)
        self.ops.store_rows(values_and_gates, inputs)
        self.ops.compress(inputs, self.weights, entries)
        return entries


class _Indexer:
    """The lightning indexer, over compressed keys of its own."""

    def __init__(self, spec: PooledIndexerSpec, context: Context, cos_sin: Tensor) -> None:
        self.context = context
        self.keys = _Compressor(spec.keys, context, "indexer", cos_sin)
        self.key_inputs = 2 * spec.keys.width
        self.query_norm = context.vector("query_norm")
        self.queries = context.projection("index_queries")
        self.rotation = HeadRotation(spec.keys.head_dim, cos_sin)
        self.rotated = context.buffer(INDEX_QUERIES)
        self.selected = context.buffer(SELECTED)

    def __call__(self, low_rank: Tensor, inputs: Tensor, step: StepInputs) -> Tensor:
        """Return each token's chosen entries [tokens, top_k], from its low-rank query before the norm."""
        ops = self.context.ops
        tokens = len(inputs)
        key_inputs, head_weights = inputs.tensor_split([self.key_inputs], dim=1)
        keys = self.keys(key_inputs, step)
        self.context.norm(low_rank, self.query_norm, self.queries.input(tokens))
        queries = self.queries(self.rotated[:tokens])
        ops.rotate_heads(queries, keys.batch.positions, self.rotation, queries)
        ops.select_keys(
            queries, head_weights, keys.batch, IndexKeys(keys.pages, keys.ratio), self.selected[:tokens]
        )
        return self.selected[:tokens]
