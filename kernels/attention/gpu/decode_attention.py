"""Split-KV attention (flash-decoding) for short sequences: those that decode or verify draft tokens.

queries and out are [tokens, heads * head_dim]. One tile holds all of a sequence's queries for a KV head, and
it attends to the positions that follow any shared prefix.

1. `DecodePlanner` sizes the launches on the host, from shapes alone.
2. `split_kernel` shares out the work. It runs on the device, once for each block table in a step, so that a
   CUDA graph replays at any context length.
3. `decode_attention_kernel` computes each split's output and its log-sum-exp (LSE).
4. `merge_attention_kernel` merges those, and any that prefix_attention.py has left.

The work is shared out as in stream-K. All the sequences' KV tiles are laid end to end, and that line is cut
into equal shares, one for each program (thread block) of a KV head. The launch has as many programs as the
card runs at once. So every SM reads about the same number of bytes, whatever the batch size and the mix of
lengths. A program takes several short sequences in turn, and a sequence is split wherever a cut falls in it.

In a small decode step the launch is FUSED: it begins with RoPE and the KV write, and ends with the merge.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_range
from tp_engine.kernels.attention.gpu.rope import ROPE_TABLES, Rope, Rotation, rope_arguments, rotate_heads
from tp_engine.kernels.attention.gpu.splits import (
    PartialLayout,
    merge_splits,
    sequence_of_tile,
    store_prefix_sums,
)
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import AttentionPass, Fusion, Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile
from tp_engine.kernels.runtime.gpu.workspace import KV_PER_SPLIT, KV_SPLITS, SHORT_QUERY

MIN_CASCADE_SEQUENCES = 8  # With fewer, the prefix pass's launch costs more than it can save.
MAX_FUSED_GQA_GROUP = 16  # One program would take too long to merge more query heads than this.
MAX_UNSPLIT_LEN = tl.constexpr(192)  # Reading this many positions takes about as long as a merge.
# A merge's time grows with the splits. So a sequence gets under twice USUAL_SPLITS, unless each of them
# still has LONG_SPLIT_LEN positions.
USUAL_SPLITS = tl.constexpr(KV_SPLITS)
LONG_SPLIT_LEN = tl.constexpr(512)
MERGED_AT_ONCE = tl.constexpr(8192)  # Elements of partial results in each iteration of the fused merge.
MERGED_QUERIES = tl.constexpr(4)  # (token, head) pairs in each program of the merge kernel.
MERGED_SPLITS = tl.constexpr(8)  # Splits in each iteration of its loop.


@dataclass(frozen=True)
class DecodePlan:
    """The launch sizes and the scratch layout with which one layer attends a step's short sequences.

    Each query gets one partial result for each split of its context. An entry of the scratch holds one split
    of one sequence, which is [max_short_len, heads] results. The first entries are for the sequences that are
    split. If there is a prefix pass, one follows for each sequence that is not split, and then
    [prefix_splits, sequences] for that pass. A sequence with a single split and no shared prefix needs none,
    since its result goes straight to the output.

    Layers whose plans are equal can use the same `Splits` and the same prefix groups.
    """

    max_short_len: int  # A sequence is short if it has at most this many tokens in the step.
    tile: AttentionTile
    window: int
    programs: int  # For each KV head.
    split_entries: int  # With 0, the scratch has no room, and each sequence gets one program.
    prefix_tile: AttentionTile
    prefix_splits: int  # Splits of each shared prefix. With 0, there is no prefix pass.
    may_fuse: bool  # Whether the decode pass can do RoPE and the merge too.
    partials: Tensor = field(compare=False)  # float32, read as [entries, max_short_len, heads, head_dim]
    lses: Tensor = field(compare=False)  # float32, read as [entries, max_short_len, heads], in base 2
    counters: Tensor = field(compare=False)  # For `is_last_to_arrive`, read as [split_entries, kv_heads].


@dataclass(frozen=True)
class DecodePlanner:
    """Makes each `DecodePlan`, and holds what plans depend on other than the batch and the layer."""

    target: Target
    dtype: torch.dtype  # Of the queries.
    scratch: Tensor  # float32
    counters: Tensor
    max_context: int

    @property
    def max_splits(self) -> int:
        """The most splits that the longest context is worth."""
        return cdiv(self.max_context, KV_PER_SPLIT)

    def plan(self, batch: Batch, attention: Attention) -> DecodePlan | None:
        """Plan a layer's decode pass, or return None if one token's GQA group overflows a tile.

        With None, no sequence counts as short.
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

        room = self.scratch.shape[0] // (max_short_len * attention.heads * (head_dim + 1))  # In entries.
        programs = target.splits(kv_heads, sequences * self.max_splits, tile.per_sm)
        # Each cut between two shares adds one split, and at most one sequence to those that are split.
        split_entries = programs - 1 + min(programs - 1, sequences)
        if not 0 < split_entries <= min(room, self.counters.shape[0] // kv_heads):
            programs = sequences
            split_entries = 0

        prefix_splits = 0
        most_prefix_splits = min(KV_SPLITS, self.max_splits, (room - split_entries) // sequences - 1)
        if sequences >= MIN_CASCADE_SEQUENCES and most_prefix_splits > 0:
            prefix_programs = cdiv(sequences * max_short_len * group, prefix_tile.rows) * kv_heads
            prefix_splits = target.splits(prefix_programs, most_prefix_splits, prefix_tile.per_sm)
        entries = split_entries + ((1 + prefix_splits) * sequences if prefix_splits else 0)

        is_decoding = batch.max_query == 1 and group <= MAX_FUSED_GQA_GROUP
        return DecodePlan(
            max_short_len=max_short_len,
            tile=tile._replace(rows=max(16, next_power_of_2(max_short_len * group))),
            window=attention.window,
            programs=programs,
            split_entries=split_entries,
            prefix_tile=prefix_tile,
            prefix_splits=prefix_splits,
            may_fuse=is_decoding and target.fuses(Fusion.DECODE, sequences),
            partials=self.scratch,
            lses=self.scratch[entries * max_short_len * attention.heads * head_dim :],
            counters=self.counters,
        )


class Splits(NamedTuple):
    """How the short sequences of one block table are shared out. All the tensors are int32."""

    starts: tl.tensor  # [sequences + 1] where each sequence begins on the line of all KV tiles
    counts: tl.tensor  # [sequences] the number of splits, or 0 if the sequence is not short
    first_entries: tl.tensor  # [sequences] the entry of its first split, which the others follow
    share: tl.tensor  # [1] the length of the line that each program takes


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lens",
        "sequences",
        "max_short_len",
        "window",
        "programs",
        "split_entries",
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
    window: tl.tensor,
    programs: tl.tensor,
    split_entries: tl.tensor,
    prefix_splits: tl.tensor,
    BLOCK_N: tl.constexpr,
    MAX_SEQUENCES: tl.constexpr,
) -> None:
    """Lay the short sequences' KV tiles end to end, and cut that line into a share for each program."""
    wait_for_previous_kernel()
    index = tl.arange(0, MAX_SEQUENCES)
    exists = index < sequences
    first_token = tl.load(query_starts + index, exists, other=0)
    query_len = tl.load(query_starts + index + 1, exists, other=0) - first_token
    is_short = (query_len > 0) & (query_len <= max_short_len)
    lengths = tl.load(context_lens + index, is_short, other=0)
    lengths -= tl.load(shared_lens + index, is_short & (prefix_splits > 0), other=0)
    lengths = tl.where(window > 0, tl.minimum(lengths, window + query_len - 1), lengths)
    tiles = tl.where(is_short, tl.cdiv(lengths, BLOCK_N), 0)

    # Starting and finishing a sequence costs about as much as one more tile.
    costs = tl.where(is_short, tl.where(split_entries > 0, tiles + 1, 1), 0)
    least_share = tl.minimum(tl.max(tiles) // USUAL_SPLITS, LONG_SPLIT_LEN // BLOCK_N)
    share = tl.maximum(tl.maximum(tl.cdiv(tl.sum(costs), programs), least_share), 1)
    share = tl.where(split_entries > 0, share, 1)
    starts = tl.cumsum(costs, 0) - costs

    # A sequence that is not split belongs to the program in whose share it starts.
    may_split = is_short & (lengths > MAX_UNSPLIT_LEN) & (split_entries > 0)
    counts = tl.where(may_split, (starts + tiles - 1) // share - starts // share + 1, is_short.to(tl.int32))
    entries = tl.where(counts > 1, counts, 0)
    first_entries = tl.where(counts > 1, tl.cumsum(entries, 0) - entries, split_entries + index)
    store_prefix_sums(splits.starts, costs, sequences)
    tl.store(splits.counts + index, counts, exists)
    tl.store(splits.first_entries + index, first_entries, exists)
    tl.store(splits.share, share)


def choose_splits(
    target: Target, batch: Batch, *, plan: DecodePlan, shared_lens: Tensor, splits: Splits
) -> None:
    """Launch `split_kernel`, which fills `splits` for the batch's block table."""
    split_kernel[(1,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        shared_lens=shared_lens,
        splits=splits,
        sequences=batch.context_lens.shape[0],
        max_short_len=plan.max_short_len,
        window=plan.window,
        programs=plan.programs,
        split_entries=plan.split_entries,
        prefix_splits=plan.prefix_splits,
        BLOCK_N=plan.tile.span,
        MAX_SEQUENCES=next_power_of_2(shared_lens.shape[0]),
        num_warps=8,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(
    do_not_specialize=[
        "lses",
        "sinks",
        *BATCH_TABLES,
        *ROPE_TABLES,
        "sequences",
        "max_short_len",
        "split_entries",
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
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    split_entries: tl.tensor,
    prefix_splits: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """Attend to one program's share of the KV tiles. The grid is (kv_heads, programs).

    If FUSED, a program increments an atomic counter after it stores a split's partial result, and the last of
    that sequence's programs does the merge. No program waits for another.
    """
    wait_for_previous_kernel()
    kv_head = tl.program_id(0)
    program = tl.program_id(1)
    share = tl.load(splits.share)
    share_end = tl.minimum((program + 1) * share, tl.load(splits.starts + sequences))
    if program * share >= share_end:
        return
    first_sequence = sequence_of_tile(program * share, splits.starts, sequences)
    last_sequence = sequence_of_tile(share_end - 1, splits.starts, sequences)

    # What the compiler would hoist out of this loop would hold registers throughout the inner one.
    for sequence in tl.range(first_sequence, last_sequence + 1, disable_licm=True):
        first_token = tl.load(query_starts + sequence)
        query_len = tl.load(query_starts + sequence + 1) - first_token
        context_len = tl.load(context_lens + sequence)
        shared_len = tl.load(shared_lens + sequence, prefix_splits > 0, other=0)
        block_table = pages + tl.load(page_starts + sequence)
        start = tl.load(splits.starts + sequence)
        own_count = tl.load(splits.counts + sequence)
        first_entry = tl.load(splits.first_entries + sequence)
        split = program - start // share
        if split < own_count:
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
            low = shared_len
            if LAYER.window > 0:
                low = tl.maximum(low, first_position - LAYER.window + 1)
            first_tile = program * share - start
            result, lse = attend_range(
                queries=Queries(vectors, first_position + offset, kv_head),
                cache=cache,
                block_table=block_table,
                low=low + tl.maximum(first_tile, 0) * BLOCK_N,
                high=tl.where(split == own_count - 1, context_len, low + (first_tile + share) * BLOCK_N),
                LAYER=LAYER,
                BLOCK_N=BLOCK_N,
                # Only the first split has the sinks, so that the merge counts them once.
                sinks=None if sinks is None else tl.where(split == 0, tl.load(sinks + head), -float("inf")),
            )

            count = own_count + tl.where(shared_len > 0, prefix_splits, 0)
            if count == 1:
                tl.store(out.base + token * out.stride + column, result, mask)
            else:
                partial_index = ((first_entry + split) * max_short_len + offset) * LAYER.heads + head
                tl.store(partials + partial_index[:, None] * LAYER.head_dim + dim, result, mask)
                tl.store(lses + partial_index, lse, offset < query_len)
                if FUSED:  # noqa: SIM102
                    if _is_last_split(counters + first_entry * LAYER.kv_heads + kv_head, own_count):
                        member = tl.arange(0, _next_power_of_2(LAYER.group))
                        layout = PartialLayout(
                            count=tl.where(member < LAYER.group, count, 0),
                            own_count=tl.full(member.shape, own_count, tl.int32),
                            first_own=tl.full(member.shape, first_entry, tl.int32),
                            first_shared=tl.full(
                                member.shape, split_entries + sequences + sequence, tl.int32
                            ),
                            sequences=sequences,
                            entry_size=LAYER.heads,
                            in_entry=kv_head * LAYER.group + member,
                        )
                        out_row = out.base + first_token.to(tl.int64) * out.stride
                        _merge_group(partials, lses, layout, out_row, LAYER)


@triton.jit
def _is_last_split(counter: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Say whether all of a sequence's splits are now stored. One that is not split has no counter."""
    is_last = splits == 1
    if is_last:
        tl.debug_barrier()
    else:
        is_last = is_last_to_arrive(counter, splits)
    return is_last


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
    dim = tl.arange(0, LAYER.padded_dim)
    result = merge_splits(partials, lses, layout, dim, LAYER.head_dim, AT_ONCE)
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
    decode_attention_kernel[attention.keys.shape[1], plan.programs](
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
        sequences=batch.context_lens.shape[0],
        max_short_len=plan.max_short_len,
        split_entries=plan.split_entries,
        prefix_splits=plan.prefix_splits,
        FUSED=rotation is not None,
        **rope_arguments(rotation, attention),
        **pass_arguments(target, attention, plan.tile),
    )


@triton.jit(
    do_not_specialize=[
        "lses",
        "query_starts",
        "sequences",
        "max_short_len",
        "split_entries",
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
    split_entries: tl.tensor,
    prefix_splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Merge the splits of MERGED_QUERIES (token, head) pairs. A query with one split is already in `out`."""
    wait_for_previous_kernel()
    query = tl.program_id(0) * MERGED_QUERIES + tl.arange(0, MERGED_QUERIES)
    sequence = query // HEADS // max_short_len
    offset = query // HEADS % max_short_len  # The token's index among its sequence's new tokens.
    exists = sequence < sequences
    first_token = tl.load(query_starts + sequence, exists, other=0)
    query_len = tl.load(query_starts + sequence + 1, exists, other=0) - first_token
    own_count = tl.load(splits.counts + sequence, exists, other=0)
    is_sharing = tl.load(shared_lens + sequence, exists & (prefix_splits > 0), other=0) > 0
    count = own_count + tl.where(is_sharing, prefix_splits, 0)
    mask = (offset < query_len) & (own_count > 0) & (count > 1)

    layout = PartialLayout(
        count=tl.where(mask, count, 0),
        own_count=own_count,
        first_own=tl.load(splits.first_entries + sequence, exists, other=0),
        first_shared=split_entries + sequences + sequence,
        sequences=sequences,
        entry_size=max_short_len * HEADS,
        in_entry=query % (max_short_len * HEADS),
    )
    dim = tl.arange(0, PADDED_DIM)
    result = merge_splits(partials, lses, layout, dim, HEAD_DIM, MERGED_SPLITS)
    head_start = out.base + (first_token + offset).to(tl.int64) * out.stride + query % HEADS * HEAD_DIM
    tl.store(head_start[:, None] + dim, result, mask[:, None] & (dim < HEAD_DIM))


def merge_attention(
    target: Target,
    batch: Batch,
    attention: Attention,
    out: Tensor,
    *,
    plan: DecodePlan,
    shared_lens: Tensor,
    splits: Splits,
) -> None:
    """Launch the merge, which follows a decode pass that was not fused."""
    sequences = batch.context_lens.shape[0]
    head_dim = attention.keys.shape[3]
    merge_attention_kernel[(cdiv(sequences * plan.max_short_len * attention.heads, MERGED_QUERIES.value),)](
        partials=plan.partials,
        lses=plan.lses,
        out=rows_of(out),
        query_starts=batch.query_starts,
        shared_lens=shared_lens,
        splits=splits,
        sequences=sequences,
        max_short_len=plan.max_short_len,
        split_entries=plan.split_entries,
        prefix_splits=plan.prefix_splits,
        HEADS=attention.heads,
        HEAD_DIM=head_dim,
        PADDED_DIM=next_power_of_2(head_dim),
        num_warps=4 if head_dim <= 256 else 8,
        launch_pdl=target.uses_pdl,
    )
