"""Paged context FMHA: sequences with many tokens in the step. queries and out are [tokens, heads * head_dim].

For one KV head, a sequence's queries are tokens x group rows, cut into tiles wherever they fall, so K and
V load once for the whole group and no GQA ratio wastes rows. Sequence s owns the tiles from
query_starts[s] * group // ROWS + s on, which bounds the grid by shapes alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_span
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Target


@triton.jit(do_not_specialize=["sinks", *BATCH_TABLES, "sequences", "short"])
def context_attention_kernel(
    queries: Rows,
    out: Rows,
    cache: Cache,
    sinks: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    short: tl.tensor,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = LAYER.group
    tile = (
        tl.num_programs(0) - 1 - tl.program_id(0)
    )  # A prompt's last tiles are its longest, so they go first.
    kv_head = tl.program_id(1)
    sequence = _owner_of(tile, query_starts, sequences, GROUP, ROWS)
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    first_row = (tile - first_token * GROUP // ROWS - sequence) * ROWS
    if (query_len <= short) | (first_row >= query_len * GROUP):
        return

    row = first_row + tl.arange(0, ROWS)
    token = (first_token + row // GROUP)[:, None].to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    column = head[:, None] * LAYER.head_dim + dim
    live = (row < query_len * GROUP)[:, None] & (dim < LAYER.head_dim)
    vectors = tl.load(queries.base + token * queries.stride + column, live, other=0.0)

    cached = tl.load(context_lens + sequence) - query_len
    first_position = cached + first_row // GROUP
    result, _ = attend_span(
        queries=Queries(vectors, cached + row // GROUP, kv_head),
        cache=cache,
        page_table=pages + tl.load(page_starts + sequence),
        low=tl.maximum(first_position - LAYER.window + 1, 0) if LAYER.window > 0 else 0,
        high=cached + tl.minimum(query_len, (first_row + ROWS - 1) // GROUP + 1),
        LAYER=LAYER,
        SPAN=SPAN,
        seen_by_all=None if LAYER.window > 0 else first_position + 1,
        sinks=None if sinks is None else tl.load(sinks + head),
    )
    tl.store(out.base + token * out.stride + column, result, live)


@triton.jit
def _owner_of(
    tile: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The last sequence whose tiles start at or before this one."""
    owner = -1
    for start in range(0, sequences, 256):
        sequence = start + tl.arange(0, 256)
        exists = sequence < sequences
        first_tile = tl.load(query_starts + sequence, exists, other=0) * GROUP // ROWS + sequence
        owner += tl.sum(tl.where(exists & (first_tile <= tile), 1, 0))
    return owner


def context_attention(
    target: Target, queries: Tensor, batch: Batch, attention: Attention, out: Tensor, *, short: int
) -> None:
    """Attend for the sequences that have more than `short` tokens."""
    _, kv_heads, _, head_dim = attention.keys.shape
    tile = target.attention_tile(AttentionPass.CONTEXT, head_dim, queries.dtype, attention.keys.dtype)
    sequences = batch.context_lens.shape[0]
    rows = queries.shape[0] * (attention.heads // kv_heads)
    context_attention_kernel[rows // tile.rows + sequences, kv_heads](
        queries=rows_of(queries),
        out=rows_of(out),
        sinks=attention.sinks,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        sequences=sequences,
        short=short,
        **pass_arguments(target, attention, tile),
    )
