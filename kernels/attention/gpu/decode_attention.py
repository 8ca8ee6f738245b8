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
from tp_engine.kernels.attention.gpu.online_softmax import NO_PEAK, Queries, attend_span, split_span
from tp_engine.kernels.attention.gpu.rope import ROPE_TABLES, Rope, Rotation, rope_arguments, rotate_heads
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive, load_part
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Fusion, Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile
from tp_engine.kernels.runtime.gpu.workspace import KV_PER_SPLIT, KV_SPLITS, MAX_SPARES, SHORT_QUERY

SHARING_SEQUENCES = 8  # With fewer, the prefix pass's launch costs more than it can save.
LARGEST_FUSED_GROUP = 16  # Query heads for each KV head. One program would take too long to merge more.
MAX_PARTS = tl.constexpr(KV_SPLITS)
SHORTEST_PART = tl.constexpr(KV_PER_SPLIT)
MERGED_AT_ONCE = tl.constexpr(8192)  # Elements of partial results.
TILE_QUERIES = tl.constexpr(4)
PARTS_AT_ONCE = tl.constexpr(8)


@dataclass(frozen=True)
class DecodePlan:
    """Each query of a short sequence gets one partial result for each part of its context.

    A slot holds one part of one sequence: [short, heads] results. There is a slot for each program of the
    decode pass, and then [prefix_splits, sequences] for the prefix pass. A sequence of one part needs none.
    """

    short: int  # The most tokens that a short sequence has.
    tile: AttentionTile
    spares: int  # As in decode_splits.py.
    prefix_tile: AttentionTile
    prefix_splits: int  # Parts of a shared prefix; 0 if none is looked for.
    partials: Tensor  # float32, read as [slots, short, heads, head_dim]
    log_sums: Tensor  # float32, read as [slots, short, heads]: log2 of the part's softmax sum
    counters: Tensor  # As in arrivals.py, read as [spares, kv_heads].
    may_fuse: bool  # Whether the decode pass can do RoPE and the merge too.


@dataclass(frozen=True)
class DecodePlanner:
    """What plans depend on beside the step and the layer."""

    target: Target
    dtype: torch.dtype  # Of the queries.
    scratch: Tensor  # float32
    counters: Tensor
    most_splits: int

    def plan(
        self, batch: Batch, attention: Attention, prepared: DecodePlan | None = None
    ) -> DecodePlan | None:
        """None if even one token's heads overflow a tile, so that no sequence is short.

        `prepared` is the plan of the layer that the page table's groups and splits were found for. Another
        layer takes each of them as it is, or does without it if it has no room.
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
        short = batch.max_query if batch.max_query <= tokens_in_a_tile else 1

        slots_that_fit = self.scratch.shape[0] // (short * attention.heads * (head_dim + 1))
        may_share = sequences >= SHARING_SEQUENCES and (prepared is None or prepared.prefix_splits > 0)
        prefix_splits = 0
        if may_share and slots_that_fit >= 2 * sequences:
            programs = cdiv(sequences * short * group, prefix_tile.rows) * kv_heads
            most = min(self.most_splits, slots_that_fit // sequences // 2)
            prefix_splits = target.splits(programs, most, prefix_tile.per_sm)
        sharing_slots = (1 + prefix_splits) * sequences if prefix_splits else 0

        room = min(slots_that_fit - sharing_slots, self.counters.shape[0] // kv_heads)
        if prepared is None:
            most = min(room, sequences * self.most_splits, MAX_SPARES)
            spares = target.splits(kv_heads, most, tile.per_sm)
        else:
            spares = prepared.spares
        if not 2 <= spares <= room:
            spares = 0

        is_decoding = batch.max_query == 1 and group <= LARGEST_FUSED_GROUP
        return DecodePlan(
            short=short,
            tile=tile._replace(rows=max(16, next_power_of_2(short * group))),
            spares=spares,
            prefix_tile=prefix_tile,
            prefix_splits=prefix_splits,
            partials=self.scratch,
            log_sums=self.scratch[(spares + sharing_slots) * short * attention.heads * head_dim :],
            counters=self.counters,
            may_fuse=is_decoding and target.fuses(Fusion.DECODE, sequences),
        )


class Splits(NamedTuple):
    """The splits of one page table. All are int32."""

    counts: tl.tensor  # [sequences] parts
    firsts: tl.tensor  # [sequences] the spare program that takes the first part, if there are several
    owners: tl.tensor  # [spares] each spare program's sequence, or -1


class Parts(NamedTuple):
    """The slots of some queries' parts: their own pages' first, and then their prefix's."""

    count: tl.tensor  # [queries]
    own_count: tl.tensor  # [queries]
    first_own: tl.tensor  # [queries]
    first_shared: tl.tensor  # [queries]
    sequences: tl.tensor  # The slots of a prefix lie this far apart.
    slot_size: tl.tensor  # In queries.
    in_slot: tl.tensor  # [queries]


@triton.jit(
    do_not_specialize=["query_starts", "context_lens", "sequences", "short", "spares", "prefix_splits"]
)
def split_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    shared_lens: tl.tensor,
    splits: Splits,
    sequences: tl.tensor,
    short: tl.tensor,
    spares: tl.tensor,
    prefix_splits: tl.tensor,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,  # Holds both the sequences and the spares.
) -> None:
    index = tl.arange(0, WIDTH)
    exists = index < sequences
    query_len = tl.load(query_starts + index + 1, exists, other=0) - tl.load(
        query_starts + index, exists, other=0
    )
    is_short = (query_len > 0) & (query_len <= short)
    lengths = tl.load(context_lens + index, is_short, other=0)
    lengths -= tl.load(shared_lens + index, is_short & (prefix_splits > 0), other=0)
    if WINDOW > 0:
        lengths = tl.minimum(lengths, WINDOW)

    wide = lengths.to(tl.int64)
    shares = (wide * spares // tl.maximum(tl.sum(wide), 1)).to(tl.int32)
    counts = tl.maximum(tl.minimum(shares, tl.minimum(lengths // SHORTEST_PART, MAX_PARTS)), 1)
    taken = tl.where(counts > 1, counts, 0)
    firsts = tl.cumsum(taken, 0) - taken
    tl.store(splits.counts + index, counts, exists)
    tl.store(splits.firsts + index, firsts, exists)
    for part in range(MAX_PARTS):
        tl.store(splits.owners + firsts + part, index, part < taken)
    tl.store(splits.owners + index, -1, (index >= tl.sum(taken)) & (index < spares))


@triton.jit
def own_parts(
    splits: Splits, sequence: tl.tensor, live: tl.tensor, spares: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The program that takes a sequence's first part, and how many parts it has."""
    count = tl.load(splits.counts + sequence, live & (spares > 0), other=1)
    first = tl.load(splits.firsts + sequence, live & (spares > 0), other=0)
    return tl.where(count > 1, first, spares + sequence), count


def choose_splits(
    batch: Batch, attention: Attention, *, plan: DecodePlan, shared_lens: Tensor, splits: Splits
) -> None:
    split_kernel[(1,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        shared_lens=shared_lens,
        splits=splits,
        sequences=batch.context_lens.shape[0],
        short=plan.short,
        spares=plan.spares,
        prefix_splits=plan.prefix_splits,
        WINDOW=attention.window,
        WIDTH=next_power_of_2(splits.owners.shape[0]),
        num_warps=8,
    )


@triton.jit(
    do_not_specialize=["log_sums", "sinks", *BATCH_TABLES, *ROPE_TABLES, "short", "spares", "prefix_splits"]
)
def decode_attention_kernel(
    queries: Rows,
    out: Rows,
    partials: tl.tensor,
    log_sums: tl.tensor,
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
    short: tl.tensor,
    spares: tl.tensor,
    prefix_splits: tl.tensor,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    program = tl.program_id(1)
    sequence = tl.load(splits.owners + program, program < spares, other=program - spares)
    if sequence < 0:
        return
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    context_len = tl.load(context_lens + sequence)
    shared_len = tl.load(shared_lens + sequence, prefix_splits > 0, other=0)
    page_table = pages + tl.load(page_starts + sequence)
    first_own, own_count = own_parts(splits, sequence, sequence >= 0, spares)
    split = program - first_own
    if (query_len == 0) | (query_len > short) | (split >= own_count):
        return
    if FUSED:
        _rotate_group(rope, positions, slots, queries, first_token, kv_head, LAYER)

    row = tl.arange(0, ROWS)
    offset = row // LAYER.group  # Of the token within its sequence.
    head = kv_head * LAYER.group + row % LAYER.group
    token = (first_token + offset)[:, None].to(tl.int64)
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    column = head[:, None] * LAYER.head_dim + dim
    live = (offset < query_len)[:, None] & (dim < LAYER.head_dim)
    vectors = tl.load(queries.base + token * queries.stride + column, live, other=0.0)

    first_position = context_len - query_len
    low = tl.maximum(shared_len, first_position - LAYER.window + 1) if LAYER.window > 0 else shared_len
    low, high = split_span(low, context_len, split, own_count, SPAN)
    result, log_sum = attend_span(
        queries=Queries(vectors, first_position + offset, kv_head),
        cache=cache,
        page_table=page_table,
        low=low,
        high=high,
        LAYER=LAYER,
        SPAN=SPAN,
        # Only the first part has the sinks, so that the merge counts them once.
        sinks=None if sinks is None else tl.where(split == 0, tl.load(sinks + head), -float("inf")),
    )

    count = own_count + tl.where(shared_len > 0, prefix_splits, 0)
    if count == 1:
        tl.store(out.base + token * out.stride + column, result, live)
        return
    place = (program * short + offset) * LAYER.heads + head
    tl.store(partials + place[:, None] * LAYER.head_dim + dim, result, live)
    tl.store(log_sums + place, log_sum, offset < query_len)
    if FUSED:
        if own_count == 1:
            tl.debug_barrier()
        elif not is_last_to_arrive(counters + first_own * LAYER.kv_heads + kv_head, own_count):
            return
        sequences = tl.num_programs(1) - spares
        member = tl.arange(0, _rounded_up(LAYER.group))
        parts = Parts(
            count=tl.where(member < LAYER.group, count, 0),
            own_count=tl.full(member.shape, own_count, tl.int32),
            first_own=tl.full(member.shape, first_own, tl.int32),
            first_shared=tl.full(member.shape, spares + sequences + sequence, tl.int32),
            sequences=sequences,
            slot_size=LAYER.heads,
            in_slot=kv_head * LAYER.group + member,
        )
        _merge_group(partials, log_sums, parts, out.base + first_token.to(tl.int64) * out.stride, LAYER)


@triton.constexpr_function
def _rounded_up(count: int) -> int:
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
    """Each part's program does all of this, and stores the same values, so that none waits for another."""
    MEMBERS: tl.constexpr = LAYER.group + 2 if rope.WRITES_CACHE else LAYER.group
    member = tl.arange(0, _rounded_up(MEMBERS))[:, None]  # The group's queries, its key and its value.
    key_or_value = LAYER.heads + (member - LAYER.group) * LAYER.kv_heads + kv_head
    head = tl.where(member < LAYER.group, kv_head * LAYER.group + member, key_or_value)
    tokens = tl.full(member.shape, token, tl.int32)
    rotate_heads(rope, positions, slots, queries, tokens, head, member < MEMBERS, LAYER)
    tl.debug_barrier()


@triton.jit
def _merge_group(
    partials: tl.tensor, log_sums: tl.tensor, parts: Parts, out_row: tl.tensor, LAYER: tl.constexpr
) -> None:
    AT_ONCE: tl.constexpr = min(16, max(1, MERGED_AT_ONCE // (parts.count.shape[0] * LAYER.padded_dim)))
    result = merge_parts(partials, log_sums, parts, LAYER.head_dim, LAYER.padded_dim, AT_ONCE)
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    live = (parts.count > 0)[:, None] & (dim < LAYER.head_dim)
    tl.store(out_row + parts.in_slot[:, None] * LAYER.head_dim + dim, result, live)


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
    """Given a rotation it is fused, and `queries` is room for the rotated ones."""
    sequences = batch.context_lens.shape[0]
    kv_heads = attention.keys.shape[1]
    decode_attention_kernel[kv_heads, plan.spares + sequences](
        queries=rows_of(queries),
        out=rows_of(out),
        partials=plan.partials,
        log_sums=plan.log_sums,
        counters=plan.counters,
        sinks=attention.sinks,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        shared_lens=shared_lens,
        splits=splits,
        short=plan.short,
        spares=plan.spares,
        prefix_splits=plan.prefix_splits,
        FUSED=rotation is not None,
        **rope_arguments(rotation, attention),
        **pass_arguments(target, attention, plan.tile),
    )


@triton.jit
def merge_parts(
    partials: tl.tensor,
    log_sums: tl.tensor,
    parts: Parts,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """[queries, PADDED_DIM]"""
    QUERIES: tl.constexpr = parts.count.shape[0]
    dim = tl.arange(0, PADDED_DIM)
    peak = tl.full([QUERIES], NO_PEAK, tl.float32)
    total = tl.full([QUERIES], 0.0, tl.float32)
    result = tl.full([QUERIES, PADDED_DIM], 0.0, tl.float32)
    for start in range(0, tl.max(parts.count), AT_ONCE):
        part = start + tl.arange(0, AT_ONCE)[None, :]
        shared_part = part - parts.own_count[:, None]
        shared_slot = parts.first_shared[:, None] + shared_part * parts.sequences
        slot = tl.where(shared_part < 0, parts.first_own[:, None] + part, shared_slot)
        place = slot * parts.slot_size + parts.in_slot[:, None]
        is_written = part < parts.count[:, None]
        log_sum = load_part(log_sums + place, is_written, other=-float("inf"))
        readable = is_written[:, :, None] & (dim < HEAD_DIM)
        partial = load_part(partials + place[:, :, None] * HEAD_DIM + dim, readable, other=0.0)

        new_peak = tl.maximum(peak, tl.max(log_sum, 1))
        weights = tl.exp2(log_sum - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        result = result * decay[:, None] + tl.sum(partial * weights[:, :, None], 1)
    return result / tl.where(parts.count > 0, total, 1.0)[:, None]


@triton.jit(do_not_specialize=["log_sums", "query_starts", "sequences", "short", "spares", "prefix_splits"])
def merge_attention_kernel(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: Rows,
    query_starts: tl.tensor,
    shared_lens: tl.tensor,
    splits: Splits,
    sequences: tl.tensor,
    short: tl.tensor,
    spares: tl.tensor,
    prefix_splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    query = tl.program_id(0) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    sequence = query // HEADS // short
    offset = query // HEADS % short  # Of the token within its sequence.
    exists = sequence < sequences
    first_token = tl.load(query_starts + sequence, exists, other=0)
    query_len = tl.load(query_starts + sequence + 1, exists, other=0) - first_token
    first_own, own_count = own_parts(splits, sequence, exists, spares)
    is_sharing = tl.load(shared_lens + sequence, exists & (prefix_splits > 0), other=0) > 0
    count = own_count + tl.where(is_sharing, prefix_splits, 0)
    live = (offset < query_len) & (query_len <= short) & (count > 1)

    parts = Parts(
        count=tl.where(live, count, 0),
        own_count=own_count,
        first_own=first_own,
        first_shared=spares + sequences + sequence,
        sequences=sequences,
        slot_size=short * HEADS,
        in_slot=query % (short * HEADS),
    )
    result = merge_parts(partials, log_sums, parts, HEAD_DIM, PADDED_DIM, PARTS_AT_ONCE)
    dim = tl.arange(0, PADDED_DIM)
    head_start = out.base + (first_token + offset).to(tl.int64) * out.stride + query % HEADS * HEAD_DIM
    tl.store(head_start[:, None] + dim, result, live[:, None] & (dim < HEAD_DIM))


def merge_attention(
    batch: Batch, attention: Attention, out: Tensor, *, plan: DecodePlan, shared_lens: Tensor, splits: Splits
) -> None:
    sequences = batch.context_lens.shape[0]
    head_dim = attention.keys.shape[3]
    merge_attention_kernel[(cdiv(sequences * plan.short * attention.heads, TILE_QUERIES.value),)](
        partials=plan.partials,
        log_sums=plan.log_sums,
        out=rows_of(out),
        query_starts=batch.query_starts,
        shared_lens=shared_lens,
        splits=splits,
        sequences=sequences,
        short=plan.short,
        spares=plan.spares,
        prefix_splits=plan.prefix_splits,
        HEADS=attention.heads,
        HEAD_DIM=head_dim,
        PADDED_DIM=next_power_of_2(head_dim),
        num_warps=4 if head_dim <= 256 else 8,
    )
