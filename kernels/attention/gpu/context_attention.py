"""Paged FlashAttention for prefill (context FMHA): the sequences with many tokens in the step.

queries and out are [tokens, heads * head_dim]. For one KV head, a sequence's queries are tokens x group rows,
which are cut into tiles with no regard for token boundaries. K and V are thus loaded once for the whole GQA
group, and no GQA ratio wastes rows.

Sequence s owns the tiles from query_starts[s] * group // BLOCK_M + s onwards, so the size of the grid follows
from shapes alone.

A short query on a long context, such as an agent's turn, has too few tiles to fill the card. So the launch
begins with a pool of extra programs for split-KV. `context_split_kernel` shares them out on the device, once
for each block table in a step, and a CUDA graph therefore replays at any lengths. All the tiles of a sequence
get the same number of splits. Each program of the pool stores its partial result in an entry of its own, and
`merge_context_kernel` merges them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_range, split_range
from tp_engine.kernels.attention.gpu.splits import (
    MERGED_QUERIES,
    MERGED_SPLITS,
    SCAN_SEQUENCES,
    PartialLayout,
    merge_splits,
    sequence_of_tile,
    store_prefix_sums,
)
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile
from tp_engine.kernels.runtime.gpu.workspace import KV_PER_SPLIT

# The pool has this many programs for each SM. With five, some choice keeps the last wave of programs from
# wasting more than a quarter of the card's time, whatever the number of tiles.
MAX_WAVES = tl.constexpr(5)
MIN_SPLIT_LEN = tl.constexpr(KV_PER_SPLIT)  # In cached positions.
# Starting a program, and storing and merging its result, take about as long as attending to this many.
PROGRAM_COST = tl.constexpr(128)
MERGERS = 4  # The merge's programs for each entry.


@dataclass(frozen=True)
class ContextPlan:
    """The launch sizes and the scratch layout with which one layer attends a step's long sequences.

    Layers whose plans are equal can use the same `ContextSplits`.
    """

    max_short_len: int  # The pass leaves out the sequences that have at most this many tokens in the step.
    tile: AttentionTile
    kv_heads: int
    group: int
    window: int
    tiles: int  # The most tiles of queries that a KV head can have.
    extra_programs: int  # The size of each KV head's pool. With 0, no sequence is split.
    partials: Tensor = field(compare=False)  # float32, read as [extra_programs, kv_heads, BLOCK_M, head_dim]
    lses: Tensor = field(compare=False)  # float32, read as [extra_programs, kv_heads, BLOCK_M], in base 2


def plan_context(
    target: Target,
    batch: Batch,
    attention: Attention,
    tile: AttentionTile,
    *,
    max_short_len: int,
    max_splits: int,
    scratch: Tensor,
) -> ContextPlan:
    """Plan a layer's context pass. `scratch` is float32, and no tile gets more than `max_splits` splits."""
    _, kv_heads, _, head_dim = attention.keys.shape
    group = attention.heads // kv_heads
    tiles = batch.slots.shape[0] * group // tile.rows + batch.context_lens.shape[0]
    room = scratch.shape[0] // (kv_heads * tile.rows * (head_dim + 1))  # In entries.
    extra_programs = min(MAX_WAVES.value * target.num_sms // kv_heads, tiles * max_splits, room)
    if min(extra_programs, max_splits) < 2:
        extra_programs = 0
    return ContextPlan(
        max_short_len=max_short_len,
        tile=tile,
        kv_heads=kv_heads,
        group=group,
        window=attention.window,
        tiles=tiles,
        extra_programs=extra_programs,
        partials=scratch,
        lses=scratch[extra_programs * kv_heads * tile.rows * head_dim :],
    )


class ContextSplits(NamedTuple):
    """How the long sequences of one block table share the pool. Both tensors are int32."""

    starts: tl.tensor  # [sequences + 1] each sequence's first program. Its programs are [tiles, splits].
    counts: tl.tensor  # [sequences] the splits of each tile. A sequence with 1 has no program in the pool.


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lens",
        "sequences",
        "max_short_len",
        "window",
        "extra_programs",
        "kv_heads",
        "group",
        "block_m",
        "num_sms",
    ]
)
def context_split_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    splits: ContextSplits,
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    window: tl.tensor,
    extra_programs: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    block_m: tl.tensor,
    num_sms: tl.tensor,
    MAX_SEQUENCES: tl.constexpr,
) -> None:
    """Share out the pool among the long sequences, by the positions that each of their tiles reads.

    It tries no splits, and then enough for one wave of programs, two and so on. It keeps the choice that it
    expects to finish first.
    """
    wait_for_previous_kernel()
    index = tl.arange(0, MAX_SEQUENCES)
    exists = index < sequences
    first_token = tl.load(query_starts + index, exists, other=0)
    query_len = tl.load(query_starts + index + 1, exists, other=0) - first_token
    query_len = tl.where(query_len > max_short_len, query_len, 0)
    cached = tl.load(context_lens + index, query_len > 0, other=0) - query_len
    cached = tl.where(window > 0, tl.minimum(cached, window), cached)
    lengths = cached + query_len // 2  # Of an average tile.
    lengths = tl.where(window > 0, tl.minimum(lengths, window), lengths).to(tl.int64)
    tiles = tl.cdiv(query_len * group, block_m)
    total = tl.maximum(tl.sum(tiles * lengths), 1)

    counts = tl.full([MAX_SEQUENCES], 1, tl.int32)
    least_time = float("inf")
    for waves in range(MAX_WAVES + 1):
        pool = tl.minimum(waves * num_sms // kv_heads, extra_programs)
        # Each share is rounded down, so the sequences that are split never take more than the pool.
        candidate = tl.maximum(tl.minimum((lengths * pool // total).to(tl.int32), cached // MIN_SPLIT_LEN), 1)
        programs = tl.maximum(tl.sum(tiles * candidate), 1)
        all_waves = tl.cdiv(programs * kv_heads, num_sms) * (total.to(tl.float32) / programs + PROGRAM_COST)
        time = tl.maximum(all_waves, tl.max(lengths.to(tl.float32) / candidate) + PROGRAM_COST)
        counts = tl.where(time < least_time, candidate, counts)
        least_time = tl.minimum(time, least_time)

    store_prefix_sums(splits.starts, tl.where(counts > 1, tiles * counts, 0), sequences)
    tl.store(splits.counts + index, counts, exists)


def choose_context_splits(
    target: Target, batch: Batch, *, plan: ContextPlan, splits: ContextSplits, max_sequences: int
) -> None:
    """Launch `context_split_kernel`, which fills `splits` for the batch's block table."""
    context_split_kernel[(1,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        splits=splits,
        sequences=batch.context_lens.shape[0],
        max_short_len=plan.max_short_len,
        window=plan.window,
        extra_programs=plan.extra_programs,
        kv_heads=plan.kv_heads,
        group=plan.group,
        block_m=plan.tile.rows,
        num_sms=target.num_sms,
        MAX_SEQUENCES=next_power_of_2(max_sequences),
        num_warps=8,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(
    do_not_specialize=["lses", "sinks", *BATCH_TABLES, "sequences", "max_short_len", "extra_programs"]
)
def context_attention_kernel(  # noqa: PLR0915
    queries: Rows,
    out: Rows,
    partials: tl.tensor,
    lses: tl.tensor,
    cache: Cache,
    sinks: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    splits: ContextSplits,
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    extra_programs: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute attention for one tile of one sequence's queries, or for one split of that.

    The grid is (extra_programs + tiles, kv_heads).
    """
    wait_for_previous_kernel()
    GROUP: tl.constexpr = LAYER.group
    program = tl.program_id(0)
    kv_head = tl.program_id(1)
    is_split = program < extra_programs
    if program >= tl.load(splits.starts + sequences, is_split, other=program + 1):
        return
    if is_split:
        sequence, tile, split, count = _locate_split(program, splits, sequences)
    else:
        # A prompt's last tiles have the most KV to read, so they are scheduled first.
        tile = tl.num_programs(0) - 1 - program
        sequence = _owner_of(tile, query_starts, sequences, GROUP, BLOCK_M)
        tile -= tl.load(query_starts + sequence) * GROUP // BLOCK_M + sequence
        split = 0
        count = tl.load(splits.counts + sequence, extra_programs > 0, other=1)
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    first_row = tile * BLOCK_M
    if (query_len <= max_short_len) | (first_row >= query_len * GROUP) | (is_split != (count > 1)):
        return

    row = first_row + tl.arange(0, BLOCK_M)
    token = (first_token + row // GROUP)[:, None].to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    column = head[:, None] * LAYER.head_dim + dim
    is_query = row < query_len * GROUP
    mask = is_query[:, None] & (dim < LAYER.head_dim)
    vectors = tl.load(queries.base + token * queries.stride + column, mask, other=0.0)

    cached = tl.load(context_lens + sequence) - query_len
    first_position = cached + first_row // GROUP
    low = tl.maximum(first_position - LAYER.window + 1, 0) if LAYER.window > 0 else 0
    high = cached + query_len
    if LAYER.is_causal:
        high = tl.minimum(high, cached + (first_row + BLOCK_M - 1) // GROUP + 1)
    low, high = split_range(low, high, split, count, BLOCK_N)
    result, lse = attend_range(
        queries=Queries(vectors, cached + row // GROUP, kv_head),
        cache=cache,
        block_table=pages + tl.load(page_starts + sequence),
        low=low,
        high=high,
        LAYER=LAYER,
        BLOCK_N=BLOCK_N,
        unmasked_end=None if LAYER.window > 0 else tl.minimum(first_position + 1, high),
        # Only the first split has the sinks, so that the merge counts them once.
        sinks=None if sinks is None else tl.where(split == 0, tl.load(sinks + head), -float("inf")),
    )
    if is_split:
        partial_index = (program * LAYER.kv_heads + kv_head) * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(partials + partial_index[:, None] * LAYER.head_dim + dim, result, mask)
        tl.store(lses + partial_index, lse, is_query)
    else:
        tl.store(out.base + token * out.stride + column, result, mask)


@triton.jit
def _locate_split(
    program: tl.tensor, splits: ContextSplits, sequences: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the sequence, the tile and the split of a program of the pool, and that tile's split count."""
    sequence = sequence_of_tile(program, splits.starts, sequences)
    count = tl.load(splits.counts + sequence)
    in_sequence = program - tl.load(splits.starts + sequence)
    return sequence, in_sequence // count, in_sequence % count, count


@triton.jit
def _owner_of(
    tile: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Find the sequence that owns a tile: the last one whose tiles start at or before it."""
    owner = -1
    for start in range(0, sequences, SCAN_SEQUENCES):
        sequence = start + tl.arange(0, SCAN_SEQUENCES)
        exists = sequence < sequences
        first_tile = tl.load(query_starts + sequence, exists, other=0) * GROUP // BLOCK_M + sequence
        owner += tl.sum(tl.where(exists & (first_tile <= tile), 1, 0))
    return owner


@triton.jit(do_not_specialize=["lses", "query_starts", "sequences"])
def merge_context_kernel(
    partials: tl.tensor,
    lses: tl.tensor,
    out: Rows,
    query_starts: tl.tensor,
    splits: ContextSplits,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Merge the splits of some rows of one tile. The grid is (extra_programs, kv_heads, MERGERS).

    A tile's rows are dealt out among the programs of all its entries, so each program reads the same number
    of bytes, however many splits the tile has.
    """
    wait_for_previous_kernel()
    entry = tl.program_id(0)
    kv_head = tl.program_id(1)
    if entry >= tl.load(splits.starts + sequences):
        return
    sequence, tile, split, count = _locate_split(entry, splits, sequences)
    first_token = tl.load(query_starts + sequence)
    rows = (tl.load(query_starts + sequence + 1) - first_token) * GROUP - tile * BLOCK_M
    rows = tl.minimum(rows, BLOCK_M)
    dim = tl.arange(0, PADDED_DIM)
    merger = split + tl.program_id(2) * count
    for start in range(merger * MERGED_QUERIES, rows, count * tl.num_programs(2) * MERGED_QUERIES):
        in_tile = start + tl.arange(0, MERGED_QUERIES)
        counts = tl.where(in_tile < rows, count, 0)
        first_entries = tl.full([MERGED_QUERIES], entry - split, tl.int32)
        layout = PartialLayout(
            count=counts,
            own_count=counts,
            first_own=first_entries,
            first_shared=first_entries,  # There is no shared prefix, so these two are not used.
            sequences=0,
            entry_size=tl.num_programs(1) * BLOCK_M,
            in_entry=kv_head * BLOCK_M + in_tile,
        )
        result = merge_splits(partials, lses, layout, HEAD_DIM, PADDED_DIM, MERGED_SPLITS)
        row = tile * BLOCK_M + in_tile
        token = (first_token + row // GROUP).to(tl.int64)
        head_start = out.base + token * out.stride + (kv_head * GROUP + row % GROUP) * HEAD_DIM
        tl.store(head_start[:, None] + dim, result, (in_tile < rows)[:, None] & (dim < HEAD_DIM))


def context_attention(
    target: Target,
    queries: Tensor,
    batch: Batch,
    attention: Attention,
    out: Tensor,
    *,
    plan: ContextPlan,
    splits: ContextSplits,
) -> None:
    """Launch attention for the sequences that are not short, and then the merge if any may be split."""
    head_dim = attention.keys.shape[3]
    shared = {
        "out": rows_of(out),
        "partials": plan.partials,
        "lses": plan.lses,
        "query_starts": batch.query_starts,
        "splits": splits,
        "sequences": batch.context_lens.shape[0],
    }
    context_attention_kernel[plan.extra_programs + plan.tiles, plan.kv_heads](
        queries=rows_of(queries),
        sinks=attention.sinks,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        max_short_len=plan.max_short_len,
        extra_programs=plan.extra_programs,
        **shared,
        **pass_arguments(target, attention, plan.tile),
    )
    if plan.extra_programs:
        merge_context_kernel[plan.extra_programs, plan.kv_heads, MERGERS](
            GROUP=plan.group,
            HEAD_DIM=head_dim,
            PADDED_DIM=next_power_of_2(head_dim),
            BLOCK_M=plan.tile.rows,
            num_warps=4 if head_dim <= 256 else 8,
            launch_pdl=target.uses_pdl,
            **shared,
        )
