"""Split-KV attention (flash-decoding) for short sequences: those that decode or verify draft tokens.

queries and out are [tokens, heads * head_dim]. One tile holds all of a sequence's queries for a KV head, and
each program (thread block) attends to one split of the positions that follow any shared prefix.

1. `DecodePlanner` sizes the launches on the host, from shapes alone.
2. `split_kernel` decides how many splits each sequence gets. It runs on the device, once for each block table
   in a step, so that a CUDA graph replays at any context length.
3. `decode_attention_kernel` computes each split's output and its log-sum-exp (LSE).
4. `merge_attention_kernel` merges those, and any that prefix_attention.py has left.

The splits are dynamic. A launch has a fixed pool of extra programs for each KV head, which is shared out by
KV length, so one long context among short ones is cut finely, and padding gets none. A sequence whose share
is under two is not split. It runs in a program of its own, which comes after the pool in the grid.

In a small decode step the launch is FUSED: it begins with RoPE and the KV write, and ends with the merge.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX, Queries, attend_range, split_range
from tp_engine.kernels.attention.gpu.rope import ROPE_TABLES, Rope, Rotation, rope_arguments, rotate_heads
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive, load_part
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Fusion, Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile
from tp_engine.kernels.runtime.gpu.workspace import KV_PER_SPLIT, KV_SPLITS, MAX_SPARES, SHORT_QUERY

MIN_CASCADE_SEQUENCES = 8  # With fewer, the prefix pass's launch costs more than it can save.
MAX_FUSED_GQA_GROUP = 16  # One program would take too long to merge more query heads than this.
MAX_SPLITS = tl.constexpr(KV_SPLITS)
MIN_SPLIT_LEN = tl.constexpr(KV_PER_SPLIT)
MERGED_AT_ONCE = tl.constexpr(8192)  # Elements of partial results in each iteration of the fused merge.
TILE_QUERIES = tl.constexpr(4)  # (token, head) pairs in each program of the merge kernel.
SPLITS_AT_ONCE = tl.constexpr(8)  # Splits in each iteration of its loop.


@dataclass(frozen=True)
class DecodePlan:
    """The launch sizes and the scratch layout with which one layer attends a step's short sequences.

    Each query gets one partial result for each split of its context. An entry of the scratch holds one split
    of one sequence, which is [max_short_len, heads] results. There is an entry for each program of the decode
    pass, and then [prefix_splits, sequences] entries for the prefix pass. A sequence with a single split
    needs none, since its result goes straight to the output.
    """

    max_short_len: int  # A sequence is short if it has at most this many tokens in the step.
    tile: AttentionTile
    extra_programs: int  # The size of each KV head's pool. With 0, no sequence is split.
    prefix_tile: AttentionTile
    prefix_splits: int  # Splits of each shared prefix. With 0, there is no prefix pass.
    partials: Tensor  # float32, read as [entries, max_short_len, heads, head_dim]
    lses: Tensor  # float32, read as [entries, max_short_len, heads]: each split's LSE in base 2
    counters: Tensor  # Atomic counters for `is_last_to_arrive`, read as [extra_programs, kv_heads].
    may_fuse: bool  # Whether the decode pass can do RoPE and the merge too.


@dataclass(frozen=True)
class DecodePlanner:
    """Makes each `DecodePlan`, and holds what plans depend on other than the batch and the layer."""

    target: Target
    dtype: torch.dtype  # Of the queries.
    scratch: Tensor  # float32
    counters: Tensor
    max_splits: int

    def plan(
        self, batch: Batch, attention: Attention, prepared: DecodePlan | None = None
    ) -> DecodePlan | None:
        """Plan a layer's decode pass, or return None if one token's GQA group overflows a tile.

        With None, no sequence counts as short. `prepared` is the plan of the layer for which the block
        table's prefix groups and splits were found. Another layer uses each of those unchanged, or goes
        without it if the scratch has no room.
        """
        target = self.target
        _, kv_heads, _, head_dim = attention.keys.shape
        group = attention.heads // kv_heads
        sequences = batch.context_lens.shape[0]
        tile = target.attention_tile(AttentionPass.DECODE, head_dim, self.dtype, attention.keys.dtype)
        prefix_tile = target.attention_tile(AttentionPass.PREFIX, head_dim, self.dtype, attention.keys.dtype)
        tokens_in_a_tile = min(SHORT_QUERY, tile.rows // group)
        if tokens_in_a_tile == 0:
            return None
        max_short_len = batch.max_query if batch.max_query <= tokens_in_a_tile else 1

        entries_that_fit = self.scratch.shape[0] // (max_short_len * attention.heads * (head_dim + 1))
        may_share = sequences >= MIN_CASCADE_SEQUENCES and (prepared is None or prepared.prefix_splits > 0)
        prefix_splits = 0
        if may_share and entries_that_fit >= 2 * sequences:
            programs = cdiv(sequences * max_short_len * group, prefix_tile.rows) * kv_heads
            limit = min(self.max_splits, entries_that_fit // sequences // 2)
            prefix_splits = target.splits(programs, limit, prefix_tile.per_sm)
        cascade_entries = (1 + prefix_splits) * sequences if prefix_splits else 0

        room = min(entries_that_fit - cascade_entries, self.counters.shape[0] // kv_heads)
        if prepared is None:
            limit = min(room, sequences * self.max_splits, MAX_SPARES)
            extra_programs = target.splits(kv_heads, limit, tile.per_sm)
        else:
            extra_programs = prepared.extra_programs
        if not 2 <= extra_programs <= room:
            extra_programs = 0

        is_decoding = batch.max_query == 1 and group <= MAX_FUSED_GQA_GROUP
        return DecodePlan(
            max_short_len=max_short_len,
            tile=tile._replace(rows=max(16, next_power_of_2(max_short_len * group))),
            extra_programs=extra_programs,
            prefix_tile=prefix_tile,
            prefix_splits=prefix_splits,
            partials=self.scratch,
            lses=self.scratch[
                (extra_programs + cascade_entries) * max_short_len * attention.heads * head_dim :
            ],
            counters=self.counters,
            may_fuse=is_decoding and target.fuses(Fusion.DECODE, sequences),
        )


class Splits(NamedTuple):
    """How the short sequences of one block table are split. All the tensors are int32."""

    counts: tl.tensor  # [sequences] the number of splits
    firsts: tl.tensor  # [sequences] the extra program that takes the first split, if there are several
    owners: tl.tensor  # [extra_programs] each extra program's sequence, or -1


class PartialLayout(NamedTuple):
    """Where some queries' partial results lie in the scratch.

    A query's own splits come first, and then those of its shared prefix.
    """

    count: tl.tensor  # [queries] all of a query's splits, or 0 to skip it
    own_count: tl.tensor  # [queries] those that the decode pass made
    first_own: tl.tensor  # [queries] the entry of the first of those
    first_shared: tl.tensor  # [queries] the entry of the prefix's first split
    sequences: tl.tensor  # The entries of a prefix's splits lie this far apart.
    entry_size: tl.tensor  # Queries in an entry.
    in_entry: tl.tensor  # [queries] the query's index within an entry


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lens",
        "sequences",
        "max_short_len",
        "extra_programs",
        "prefix_splits",
    ]
)
def split_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    shared_lens: tl.tensor,
    splits: Splits,
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    extra_programs: tl.tensor,
    prefix_splits: tl.tensor,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,  # At least the number of sequences, and the number of extra programs.
) -> None:
    """Share out the extra programs among the short sequences, by the positions that each reads itself."""
    index = tl.arange(0, WIDTH)
    exists = index < sequences
    query_len = tl.load(query_starts + index + 1, exists, other=0) - tl.load(
        query_starts + index, exists, other=0
    )
    is_short = (query_len > 0) & (query_len <= max_short_len)
    lengths = tl.load(context_lens + index, is_short, other=0)
    lengths -= tl.load(shared_lens + index, is_short & (prefix_splits > 0), other=0)
    if WINDOW > 0:
        lengths = tl.minimum(lengths, WINDOW)

    wide = lengths.to(tl.int64)
    shares = (wide * extra_programs // tl.maximum(tl.sum(wide), 1)).to(tl.int32)
    counts = tl.maximum(tl.minimum(shares, tl.minimum(lengths // MIN_SPLIT_LEN, MAX_SPLITS)), 1)
    taken = tl.where(counts > 1, counts, 0)
    firsts = tl.cumsum(taken, 0) - taken
    tl.store(splits.counts + index, counts, exists)
    tl.store(splits.firsts + index, firsts, exists)
    for split in range(MAX_SPLITS):
        tl.store(splits.owners + firsts + split, index, split < taken)
    tl.store(splits.owners + index, -1, (index >= tl.sum(taken)) & (index < extra_programs))


@triton.jit
def own_splits(
    splits: Splits, sequence: tl.tensor, mask: tl.tensor, extra_programs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The program that takes a sequence's first split, and its number of splits, apart from any prefix's."""
    count = tl.load(splits.counts + sequence, mask & (extra_programs > 0), other=1)
    first = tl.load(splits.firsts + sequence, mask & (extra_programs > 0), other=0)
    return tl.where(count > 1, first, extra_programs + sequence), count


def choose_splits(
    batch: Batch, attention: Attention, *, plan: DecodePlan, shared_lens: Tensor, splits: Splits
) -> None:
    """Launch `split_kernel`, which fills `splits` for the batch's block table."""
    split_kernel[(1,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        shared_lens=shared_lens,
        splits=splits,
        sequences=batch.context_lens.shape[0],
        max_short_len=plan.max_short_len,
        extra_programs=plan.extra_programs,
        prefix_splits=plan.prefix_splits,
        WINDOW=attention.window,
        WIDTH=next_power_of_2(splits.owners.shape[0]),
        num_warps=8,
    )


@triton.jit(
    do_not_specialize=[
        "lses",
        "sinks",
        *BATCH_TABLES,
        *ROPE_TABLES,
        "max_short_len",
        "extra_programs",
        "prefix_splits",
    ]
)
def decode_attention_kernel(  # noqa: PLR0915
    queries: Rows,
    out: Rows,
    partials: tl.tensor,
    lses: tl.tensor,
    counters: tl.tensor,
    cache: Cache,
    sinks: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    rope: Rope,
    positions: tl.tensor,
    slots: tl.tensor,
    shared_lens: tl.tensor,
    splits: Splits,
    max_short_len: tl.tensor,
    extra_programs: tl.tensor,
    prefix_splits: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """Attend to one split of one sequence. The grid is (kv_heads, extra_programs + sequences).

    If FUSED, each program increments an atomic counter after it stores its partial result, and the last of a
    sequence's programs does the merge.
    """
    kv_head = tl.program_id(0)
    program = tl.program_id(1)
    sequence = tl.load(splits.owners + program, program < extra_programs, other=program - extra_programs)
    if sequence < 0:
        return
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    context_len = tl.load(context_lens + sequence)
    shared_len = tl.load(shared_lens + sequence, prefix_splits > 0, other=0)
    block_table = pages + tl.load(page_starts + sequence)
    first_own, own_count = own_splits(splits, sequence, sequence >= 0, extra_programs)
    split = program - first_own
    if (query_len == 0) | (query_len > max_short_len) | (split >= own_count):
        return
    if FUSED:
        _rotate_group(rope, positions, slots, queries, first_token, kv_head, LAYER)

    row = tl.arange(0, BLOCK_M)
    offset = row // LAYER.group  # The token's index among its sequence's new tokens.
    head = kv_head * LAYER.group + row % LAYER.group
    token = (first_token + offset)[:, None].to(tl.int64)
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    column = head[:, None] * LAYER.head_dim + dim
    mask = (offset < query_len)[:, None] & (dim < LAYER.head_dim)
    vectors = tl.load(queries.base + token * queries.stride + column, mask, other=0.0)

    first_position = context_len - query_len
    low = tl.maximum(shared_len, first_position - LAYER.window + 1) if LAYER.window > 0 else shared_len
    low, high = split_range(low, context_len, split, own_count, BLOCK_N)
    result, lse = attend_range(
        queries=Queries(vectors, first_position + offset, kv_head),
        cache=cache,
        block_table=block_table,
        low=low,
        high=high,
        LAYER=LAYER,
        BLOCK_N=BLOCK_N,
        # Only the first split has the sinks, so that the merge counts them once.
        sinks=None if sinks is None else tl.where(split == 0, tl.load(sinks + head), -float("inf")),
    )

    count = own_count + tl.where(shared_len > 0, prefix_splits, 0)
    if count == 1:
        tl.store(out.base + token * out.stride + column, result, mask)
        return
    partial_index = (program * max_short_len + offset) * LAYER.heads + head
    tl.store(partials + partial_index[:, None] * LAYER.head_dim + dim, result, mask)
    tl.store(lses + partial_index, lse, offset < query_len)
    if FUSED:
        if own_count == 1:
            tl.debug_barrier()
        elif not is_last_to_arrive(counters + first_own * LAYER.kv_heads + kv_head, own_count):
            return
        sequences = tl.num_programs(1) - extra_programs
        member = tl.arange(0, _next_power_of_2(LAYER.group))
        layout = PartialLayout(
            count=tl.where(member < LAYER.group, count, 0),
            own_count=tl.full(member.shape, own_count, tl.int32),
            first_own=tl.full(member.shape, first_own, tl.int32),
            first_shared=tl.full(member.shape, extra_programs + sequences + sequence, tl.int32),
            sequences=sequences,
            entry_size=LAYER.heads,
            in_entry=kv_head * LAYER.group + member,
        )
        _merge_group(partials, lses, layout, out.base + first_token.to(tl.int64) * out.stride, LAYER)


@triton.constexpr_function
def _next_power_of_2(count: int) -> int:
    """Round up to a power of two at compile time."""
    return 1 << (count - 1).bit_length()


@triton.jit
def _rotate_group(
    rope: Rope,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: Rows,
    token: tl.tensor,
    kv_head: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    """Apply RoPE to one token's GQA group, and write its key and value to the cache.

    Every split's program does all of this and stores the same values, so that none waits for another.
    """
    MEMBERS: tl.constexpr = LAYER.group + 2 if rope.WRITES_CACHE else LAYER.group
    member = tl.arange(0, _next_power_of_2(MEMBERS))[:, None]  # The group's queries, its key and its value.
    key_or_value = LAYER.heads + (member - LAYER.group) * LAYER.kv_heads + kv_head
    head = tl.where(member < LAYER.group, kv_head * LAYER.group + member, key_or_value)
    tokens = tl.full(member.shape, token, tl.int32)
    rotate_heads(rope, positions, slots, queries, tokens, head, member < MEMBERS, LAYER)
    tl.debug_barrier()


@triton.jit
def _merge_group(
    partials: tl.tensor, lses: tl.tensor, layout: PartialLayout, out_row: tl.tensor, LAYER: tl.constexpr
) -> None:
    """Merge the splits of one token's GQA group into its row of the output."""
    AT_ONCE: tl.constexpr = min(16, max(1, MERGED_AT_ONCE // (layout.count.shape[0] * LAYER.padded_dim)))
    result = merge_splits(partials, lses, layout, LAYER.head_dim, LAYER.padded_dim, AT_ONCE)
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    mask = (layout.count > 0)[:, None] & (dim < LAYER.head_dim)
    tl.store(out_row + layout.in_entry[:, None] * LAYER.head_dim + dim, result, mask)


def decode_attention(
    target: Target,
    queries: Tensor,
    batch: Batch,
    attention: Attention,
    out: Tensor,
    *,
    plan: DecodePlan,
    shared_lens: Tensor,
    splits: Splits,
    rotation: Rotation | None,
) -> None:
    """Launch the decode pass.

    Given a `rotation`, the launch is fused, and `queries` is the buffer that receives the rotated queries.
    """
    sequences = batch.context_lens.shape[0]
    kv_heads = attention.keys.shape[1]
    decode_attention_kernel[kv_heads, plan.extra_programs + sequences](
        queries=rows_of(queries),
        out=rows_of(out),
        partials=plan.partials,
        lses=plan.lses,
        counters=plan.counters,
        sinks=attention.sinks,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        shared_lens=shared_lens,
        splits=splits,
        max_short_len=plan.max_short_len,
        extra_programs=plan.extra_programs,
        prefix_splits=plan.prefix_splits,
        FUSED=rotation is not None,
        **rope_arguments(rotation, attention),
        **pass_arguments(target, attention, plan.tile),
    )


@triton.jit
def merge_splits(
    partials: tl.tensor,
    lses: tl.tensor,
    layout: PartialLayout,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Merge some queries' partial results into their outputs [queries, PADDED_DIM].

    Each partial result is already normalized, so the output is their mean, weighted by exp2(LSE).
    """
    QUERIES: tl.constexpr = layout.count.shape[0]
    dim = tl.arange(0, PADDED_DIM)
    running_max = tl.full([QUERIES], INITIAL_MAX, tl.float32)
    denominator = tl.full([QUERIES], 0.0, tl.float32)
    result = tl.full([QUERIES, PADDED_DIM], 0.0, tl.float32)
    for start in range(0, tl.max(layout.count), AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[None, :]
        shared_split = split - layout.own_count[:, None]
        shared_entry = layout.first_shared[:, None] + shared_split * layout.sequences
        entry = tl.where(shared_split < 0, layout.first_own[:, None] + split, shared_entry)
        partial_index = entry * layout.entry_size + layout.in_entry[:, None]
        is_written = split < layout.count[:, None]
        lse = load_part(lses + partial_index, is_written, other=-float("inf"))
        readable = is_written[:, :, None] & (dim < HEAD_DIM)
        partial = load_part(partials + partial_index[:, :, None] * HEAD_DIM + dim, readable, other=0.0)

        new_max = tl.maximum(running_max, tl.max(lse, 1))
        weights = tl.exp2(lse - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * rescale + tl.sum(weights, 1)
        result = result * rescale[:, None] + tl.sum(partial * weights[:, :, None], 1)
    return result / tl.where(layout.count > 0, denominator, 1.0)[:, None]


@triton.jit(
    do_not_specialize=[
        "lses",
        "query_starts",
        "sequences",
        "max_short_len",
        "extra_programs",
        "prefix_splits",
    ]
)
def merge_attention_kernel(
    partials: tl.tensor,
    lses: tl.tensor,
    out: Rows,
    query_starts: tl.tensor,
    shared_lens: tl.tensor,
    splits: Splits,
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    extra_programs: tl.tensor,
    prefix_splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Merge the splits of TILE_QUERIES (token, head) pairs. A query with one split is already in `out`."""
    query = tl.program_id(0) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    sequence = query // HEADS // max_short_len
    offset = query // HEADS % max_short_len  # The token's index among its sequence's new tokens.
    exists = sequence < sequences
    first_token = tl.load(query_starts + sequence, exists, other=0)
    query_len = tl.load(query_starts + sequence + 1, exists, other=0) - first_token
    first_own, own_count = own_splits(splits, sequence, exists, extra_programs)
    is_sharing = tl.load(shared_lens + sequence, exists & (prefix_splits > 0), other=0) > 0
    count = own_count + tl.where(is_sharing, prefix_splits, 0)
    mask = (offset < query_len) & (query_len <= max_short_len) & (count > 1)

    layout = PartialLayout(
        count=tl.where(mask, count, 0),
        own_count=own_count,
        first_own=first_own,
        first_shared=extra_programs + sequences + sequence,
        sequences=sequences,
        entry_size=max_short_len * HEADS,
        in_entry=query % (max_short_len * HEADS),
    )
    result = merge_splits(partials, lses, layout, HEAD_DIM, PADDED_DIM, SPLITS_AT_ONCE)
    dim = tl.arange(0, PADDED_DIM)
    head_start = out.base + (first_token + offset).to(tl.int64) * out.stride + query % HEADS * HEAD_DIM
    tl.store(head_start[:, None] + dim, result, mask[:, None] & (dim < HEAD_DIM))


def merge_attention(
    batch: Batch, attention: Attention, out: Tensor, *, plan: DecodePlan, shared_lens: Tensor, splits: Splits
) -> None:
    """Launch the merge, which follows a decode pass that was not fused."""
    sequences = batch.context_lens.shape[0]
    head_dim = attention.keys.shape[3]
    merge_attention_kernel[(cdiv(sequences * plan.max_short_len * attention.heads, TILE_QUERIES.value),)](
        partials=plan.partials,
        lses=plan.lses,
        out=rows_of(out),
        query_starts=batch.query_starts,
        shared_lens=shared_lens,
        splits=splits,
        sequences=sequences,
        max_short_len=plan.max_short_len,
        extra_programs=plan.extra_programs,
        prefix_splits=plan.prefix_splits,
        HEADS=attention.heads,
        HEAD_DIM=head_dim,
        PADDED_DIM=next_power_of_2(head_dim),
        num_warps=4 if head_dim <= 256 else 8,
    )
