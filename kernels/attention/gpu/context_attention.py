"""Paged FlashAttention for prefill (context FMHA): the sequences with many tokens in the step.

queries and out are [tokens, heads * head_dim]. For one KV head, a sequence's queries are tokens x group rows,
which are cut into tiles with no regard for token boundaries. K and V are thus loaded once for the whole GQA
group, and no GQA ratio wastes rows.

Sequence s owns the tiles from query_starts[s] * group // BLOCK_M + s onwards, so the size of the grid follows
from shapes alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_range
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Target


@triton.jit(do_not_specialize=["sinks", *BATCH_TABLES, "sequences", "max_short_len"])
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
    max_short_len: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute causal attention for one tile of one sequence's queries. The grid is (tiles, kv_heads)."""
    GROUP: tl.constexpr = LAYER.group
    # A prompt's last tiles have the most KV to read, so they are scheduled first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    sequence = _owner_of(tile, query_starts, sequences, GROUP, BLOCK_M)
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    first_row = (tile - first_token * GROUP // BLOCK_M - sequence) * BLOCK_M
    if (query_len <= max_short_len) | (first_row >= query_len * GROUP):
        return

    row = first_row + tl.arange(0, BLOCK_M)
    token = (first_token + row // GROUP)[:, None].to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    column = head[:, None] * LAYER.head_dim + dim
    mask = (row < query_len * GROUP)[:, None] & (dim < LAYER.head_dim)
    vectors = tl.load(queries.base + token * queries.stride + column, mask, other=0.0)

    cached = tl.load(context_lens + sequence) - query_len
    first_position = cached + first_row // GROUP
    result, _ = attend_range(
        queries=Queries(vectors, cached + row // GROUP, kv_head),
        cache=cache,
        block_table=pages + tl.load(page_starts + sequence),
        low=tl.maximum(first_position - LAYER.window + 1, 0) if LAYER.window > 0 else 0,
        high=cached + tl.minimum(query_len, (first_row + BLOCK_M - 1) // GROUP + 1),
        LAYER=LAYER,
        BLOCK_N=BLOCK_N,
        unmasked_end=None if LAYER.window > 0 else first_position + 1,
        sinks=None if sinks is None else tl.load(sinks + head),
    )
    tl.store(out.base + token * out.stride + column, result, mask)


@triton.jit
def _owner_of(
    tile: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Find the sequence that owns a tile: the last one whose tiles start at or before it."""
    owner = -1
    for start in range(0, sequences, 256):
        sequence = start + tl.arange(0, 256)
        exists = sequence < sequences
        first_tile = tl.load(query_starts + sequence, exists, other=0) * GROUP // BLOCK_M + sequence
        owner += tl.sum(tl.where(exists & (first_tile <= tile), 1, 0))
    return owner


def context_attention(
    target: Target, queries: Tensor, batch: Batch, attention: Attention, out: Tensor, *, max_short_len: int
) -> None:
    """Launch attention for the sequences that have more than `max_short_len` tokens in the step."""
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
        max_short_len=max_short_len,
        **pass_arguments(target, attention, tile),
    )
