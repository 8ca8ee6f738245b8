"""cuDNN's paged SDPA for the long prompts of a large step, through the optional nvidia-cudnn-frontend.

It is used only where the start-up check has proved it, and has timed it as faster than the context pass.

cuDNN compiles a graph for fixed shapes, and reads the real lengths from the device. So there is one graph for
each power of two of the step's longest query, with room for a few prompts. `describe_prompts_kernel` chooses
those prompts and writes what cuDNN reads about them. The queries, the output and the KV pages stay where they
are. The context pass then takes the sequences that are left.
"""

import logging
from importlib.metadata import distributions
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, cache_of, layer_of
from tp_engine.kernels.attention.gpu.splits import store_prefix_sums
from tp_engine.kernels.cases.verdict import describe
from tp_engine.kernels.implementations import CUDNN_ATTENTION, Selection
from tp_engine.kernels.ops import Attention, Batch, format_of
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import BLACKWELL, HOPPER, Target
from tp_engine.kernels.sizes import Extents

log = logging.getLogger("tp_engine")
PACKAGE = "nvidia-cudnn-frontend"
MIN_LONGEST_QUERY = 1025  # In a step with no longer query, attention is too small a part to gain from cuDNN.
MAX_PROMPTS = 8
# A prompt must have this share of the graph's query length. cuDNN's grid covers that length for each.
MIN_FILL = 4
HEAD_DIMS = (64, 128, 256)
MIN_PAGE_SIZE = 16
KV_TILE = 256  # cuDNN may read a context up to a multiple of this many positions.
MAX_OFFSET = 2**31 - 1  # The start-up check tries no larger tensor than int32 can index.
WORKSPACE_ALIGNMENT = 256  # Bytes. cuDNN keeps its TMA descriptors there.
TABLE_ENTRIES_AT_ONCE = tl.constexpr(1024)


def is_installed() -> bool:
    return any(distributions(name=PACKAGE))


def suits(target: Target, head_dim: int, page_size: int, dtype: str, kv_dtype: str) -> bool:
    """Whether cuDNN can run plain causal attention of this kind. Its ragged queries need Hopper."""
    has_16_bits = dtype == kv_dtype and dtype in ("bfloat16", "float16")
    has_sizes = head_dim in HEAD_DIMS and page_size >= MIN_PAGE_SIZE
    return target.generation in (HOPPER, BLACKWELL) and has_16_bits and has_sizes


class Prompts(NamedTuple):
    """What cuDNN reads about the chosen prompts, all int32. Places after the last prompt have length 0."""

    query_lens: tl.tensor  # [prompts]
    context_lens: tl.tensor  # [prompts]
    query_offsets: tl.tensor  # [prompts + 1] where each prompt's queries begin, in elements
    out_offsets: tl.tensor  # [prompts + 1] likewise in the output
    block_tables: tl.tensor  # [prompts, table_len]


@triton.jit(
    do_not_specialize=[*BATCH_TABLES, "sequences", "min_query_len", "query_stride", "out_stride", "table_len"]
)
def describe_prompts_kernel(
    prompts: Prompts,
    taken: tl.tensor,  # [sequences + 1] receives the count of chosen sequences before each one
    cache: Cache,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    min_query_len: tl.tensor,
    query_stride: tl.tensor,
    out_stride: tl.tensor,
    table_len: tl.tensor,
    LAYER: tl.constexpr,
    MAX_SEQUENCES: tl.constexpr,
) -> None:
    """Choose the first sequences that are long enough, and describe one of them. The grid is (prompts,).

    cuDNN loads whole tiles and gives the positions past a context a weight of 0, which does not remove a NaN.
    So the rest of a block table repeats its last page, and that page's unwritten slots are set to 0.
    """
    wait_for_previous_kernel()
    prompt = tl.program_id(0)
    index = tl.arange(0, MAX_SEQUENCES)
    starts = tl.load(query_starts + index, index < sequences, other=0)
    ends = tl.load(query_starts + index + 1, index < sequences, other=0)
    is_long = ends - starts >= min_query_len
    number = tl.cumsum(is_long.to(tl.int32), 0) - 1
    is_chosen = is_long & (number < tl.num_programs(0))
    if prompt == 0:
        store_prefix_sums(taken, is_chosen.to(tl.int32), sequences)

    sequence = tl.max(tl.where(is_chosen & (number == prompt), index, -1))
    exists = sequence >= 0
    last_end = tl.max(tl.where(is_chosen, ends, 0))
    start = tl.load(query_starts + sequence, exists, other=last_end)
    context_len = tl.load(context_lens + sequence, exists, other=0)
    tl.store(
        prompts.query_lens + prompt, tl.load(query_starts + sequence + 1, exists, other=last_end) - start
    )
    tl.store(prompts.context_lens + prompt, context_len)
    tl.store(prompts.query_offsets + prompt, start * query_stride)
    tl.store(prompts.out_offsets + prompt, start * out_stride)
    if prompt == tl.num_programs(0) - 1:
        tl.store(prompts.query_offsets + prompt + 1, last_end * query_stride)
        tl.store(prompts.out_offsets + prompt + 1, last_end * out_stride)

    block_table = pages + tl.load(page_starts + sequence, exists, other=0)
    last_entry = tl.maximum(context_len - 1, 0) // LAYER.page_size
    for first_entry in range(0, table_len, TABLE_ENTRIES_AT_ONCE):
        entry = first_entry + tl.arange(0, TABLE_ENTRIES_AT_ONCE)
        page = tl.load(block_table + tl.minimum(entry, last_entry), exists, other=0)
        tl.store(prompts.block_tables + prompt * table_len + entry, page, entry < table_len)

    last_page = tl.load(block_table + last_entry, exists, other=0).to(tl.int64) * LAYER.page_stride
    slot = tl.arange(0, LAYER.page_size)[:, None]
    is_unwritten = exists & (last_entry * LAYER.page_size + slot >= context_len)
    for kv_head in range(LAYER.kv_heads):
        in_page = (kv_head * LAYER.page_size + slot) * LAYER.head_dim + tl.arange(0, LAYER.head_dim)[None, :]
        tl.store(cache.k + last_page + in_page, 0.0, is_unwritten)
        tl.store(cache.v + last_page + in_page, 0.0, is_unwritten)


class GraphShape(NamedTuple):
    """All that one of cuDNN's graphs is compiled for."""

    prompts: int
    query_len: int
    table_len: int
    heads: int
    query_stride: int
    out_stride: int
    cache_shape: tuple[int, ...]  # [pages, kv_heads, page_size, head_dim]
    cache_strides: tuple[int, ...]
    dtype: torch.dtype
    scale: float


class SDPAGraph:
    """One of cuDNN's graphs: causal attention of ragged queries over a paged cache."""

    def __init__(self, shape: GraphShape, handle: int, max_workspace_bytes: int) -> None:
        import cudnn

        float32 = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(intermediate_data_type=float32, compute_data_type=float32, handle=handle)
        prompts = shape.prompts
        _, _, page_size, head_dim = shape.cache_shape
        ragged_dims = [prompts, shape.heads, shape.query_len, head_dim]

        def integers(count: int, each: int = 1) -> Any:
            return graph.tensor([count, 1, each, 1], [each, each, 1, 1], data_type=torch.int32)

        def ragged_strides(token_stride: int) -> list[int]:
            """The offsets take the place of the first stride."""
            return [shape.query_len * token_stride, head_dim, token_stride, 1]

        described = Prompts(
            query_lens=integers(prompts),
            context_lens=integers(prompts),
            query_offsets=integers(prompts + 1),
            out_offsets=integers(prompts + 1),
            block_tables=integers(prompts, shape.table_len),
        )
        value_tables = integers(prompts, shape.table_len)
        queries = graph.tensor(ragged_dims, ragged_strides(shape.query_stride), data_type=shape.dtype)
        queries.set_ragged_offset(described.query_offsets)
        keys = graph.tensor(list(shape.cache_shape), list(shape.cache_strides), data_type=shape.dtype)
        values = graph.tensor(list(shape.cache_shape), list(shape.cache_strides), data_type=shape.dtype)
        out, _ = graph.sdpa(
            q=queries,
            k=keys,
            v=values,
            attn_scale=shape.scale,
            generate_stats=False,
            use_padding_mask=True,
            seq_len_q=described.query_lens,
            seq_len_kv=described.context_lens,
            # The last query sees the last key, so the cached positions come before the first query.
            diagonal_alignment=cudnn.diagonal_alignment.BOTTOM_RIGHT,
            diagonal_band_right_bound=0,
            paged_attention_k_table=described.block_tables,
            paged_attention_v_table=value_tables,
            paged_attention_max_seq_len_kv=shape.table_len * page_size,
        )
        out.set_output(True).set_dim(ragged_dims).set_stride(ragged_strides(shape.out_stride))
        out.set_data_type(shape.dtype).set_ragged_offset(described.out_offsets)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._graph = graph
        self._handle = handle
        self._tensors = (queries, keys, values, out, *described, value_tables)
        if (size := graph.get_workspace_size()) > max_workspace_bytes:
            raise RuntimeError(f"it asks for {size} bytes of workspace, and there are {max_workspace_bytes}")

    def execute(
        self, queries: Tensor, attention: Attention, out: Tensor, prompts: Prompts, rest: Tensor
    ) -> None:
        """Launch it on the current stream. `rest` is the part of the scratch that cuDNN may use."""
        import cudnn

        buffers = (queries, attention.keys, attention.values, out, *prompts, prompts.block_tables)
        cudnn.set_stream(self._handle, torch.cuda.current_stream().cuda_stream if out.is_cuda else 0)
        self._graph.execute(dict(zip(self._tensors, buffers, strict=True)), rest, handle=self._handle)


class CudnnPrefill:
    """Runs a step's long prompts on cuDNN. It compiles a graph when the warm-up first meets its shape."""

    def __init__(self, target: Target, extents: Extents, selection: Selection, scratch: Tensor) -> None:
        self.target = target
        self.selection = selection
        self.extents = extents
        self.scratch = scratch  # uint8
        self.build_error: str | None = None  # Why a graph could not be built, if one could not.
        self._graphs: dict[GraphShape, SDPAGraph | None] = {}
        self._handle: int | None = None

    def is_chosen(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> bool:
        """Whether the start-up check has chosen cuDNN for calls like this one."""
        description = self.description(queries, batch, attention, out)
        is_fastest = (
            description is not None and self.selection.fastest.get(description) == CUDNN_ATTENTION.name
        )
        return is_fastest and self.selection.allows(CUDNN_ATTENTION)

    def description(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> str | None:
        """The name under which the start-up check times this call, or None if cuDNN does not support it."""
        pages, kv_heads, page_size, head_dim = attention.keys.shape
        if batch.max_query < MIN_LONGEST_QUERY:
            return None
        if not suits(self.target, head_dim, page_size, format_of(queries), format_of(attention.keys)):
            return None
        is_plain = attention.is_causal and not attention.window and not attention.softcap
        is_plain &= attention.sinks is None and attention.key_scales is None
        largest = max(pages * attention.keys.stride(0), self.extents.tokens * queries.stride(0))
        tensors = (queries, out, attention.keys, attention.values)
        is_aligned = all(it.stride(0) % 8 == 0 and it.storage_offset() % 8 == 0 for it in tensors)
        if not (is_plain and is_aligned and largest <= MAX_OFFSET):
            return None
        layer = f"{attention.heads}/{kv_heads} heads of {head_dim} in {format_of(queries)}"
        return f"prefill attention, {layer}, up to {next_power_of_2(batch.max_query)} tokens"

    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> Tensor | None:
        """Attend for the long prompts, and return which sequences those were, as `list_work` takes them.

        It must come before the other passes. The result lies in the scratch, and cuDNN may write to any rows
        of `out` between two prompts. The result is None if cuDNN has no graph for this call.
        """
        shape = self._shape_of(queries, batch, attention, out)
        scratch = Scratch(self.scratch)
        taken = scratch.take((self.extents.sequences + 1,), torch.int32)
        sizes = [(shape.prompts,)] * 2 + [(shape.prompts + 1,)] * 2 + [(shape.prompts, shape.table_len)]
        prompts = Prompts(*(scratch.take(size, torch.int32) for size in sizes))
        rest = scratch.rest[-scratch.rest.storage_offset() % WORKSPACE_ALIGNMENT :]
        if shape not in self._graphs:
            self._graphs[shape] = self._build(shape, rest.nbytes)
        if (graph := self._graphs[shape]) is None:
            return None
        describe_prompts_kernel[(shape.prompts,)](
            prompts=prompts,
            taken=taken,
            cache=cache_of(attention, self.target.readable),
            query_starts=batch.query_starts,
            context_lens=batch.context_lens,
            page_starts=batch.page_starts,
            pages=batch.pages,
            sequences=batch.context_lens.shape[0],
            min_query_len=shape.query_len // MIN_FILL,
            query_stride=shape.query_stride,
            out_stride=shape.out_stride,
            table_len=shape.table_len,
            LAYER=layer_of(attention),
            MAX_SEQUENCES=next_power_of_2(self.extents.sequences),
            num_warps=8,
            launch_pdl=self.target.uses_pdl,
        )
        graph.execute(queries, attention, out, prompts, rest)
        return taken

    def _shape_of(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> GraphShape:
        query_len = next_power_of_2(batch.max_query)
        page_size = attention.keys.shape[2]
        positions = cdiv(max(query_len, self.extents.context), KV_TILE) * KV_TILE
        return GraphShape(
            prompts=min(MAX_PROMPTS, cdiv(self.extents.tokens * MIN_FILL, query_len)),
            query_len=query_len,
            table_len=cdiv(positions, page_size),
            heads=attention.heads,
            query_stride=queries.stride(0),
            out_stride=out.stride(0),
            cache_shape=tuple(attention.keys.shape),
            cache_strides=attention.keys.stride(),
            dtype=queries.dtype,
            scale=float(attention.scale),
        )

    def _build(self, shape: GraphShape, max_workspace_bytes: int) -> SDPAGraph | None:
        """The start-up check had a smaller pool of pages, so cuDNN may still refuse the model's own graph."""
        try:
            import cudnn

            self._handle = self._handle or cudnn.create_handle()
            return SDPAGraph(shape, self._handle, max_workspace_bytes)
        except Exception as error:
            self.build_error = f"cuDNN cannot build its graph for {shape.query_len} tokens: {describe(error)}"
            log.warning("%s. Triton attends to such prompts", self.build_error)
            return None
