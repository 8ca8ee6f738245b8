"""Cascade attention: short sequences that share a prefix attend to it together, and read its KV once.

The groups of sequences that share a prefix are found on the device, once for each block table in a step.
`link_kernel` measures each sequence's link, which is the number of cached positions that it shares with the
sequence before it. `group_kernel` cuts the weak links. Each run of sequences that remains is a group, and its
prefix is as long as its weakest link.

`prefix_attention_kernel` then runs in each layer, on queries [tokens, heads * head_dim]. For one KV head, the
queries are sequences x max_short_len x GQA ratio rows, cut into tiles. A program takes one split of the
prefix of each group that has rows in its tile, and stores partial results for decode_attention.py to merge.
If the decode pass is FUSED, no launch has applied RoPE yet, so each program rotates its own queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.decode_attention import DecodePlan
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_range, split_range
from tp_engine.kernels.attention.gpu.rope import ROPE_TABLES, Rope, Rotation, rope_arguments, rotate_heads
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

MIN_PREFIX_LEN = tl.constexpr(64)  # In positions.
PAGES_AT_ONCE = tl.constexpr(256)
ROTATED_AT_ONCE = tl.constexpr(4096)  # Query elements in each iteration of the fused RoPE.


class Groups(NamedTuple):
    """The groups of sequences that share a prefix in one block table. Each tensor is [sequences] int32."""

    shared_lens: tl.tensor  # Positions left to the prefix pass; 0 for a sequence in no group.
    firsts: tl.tensor  # The first sequence of the group.
    links: tl.tensor  # Cached positions shared with the sequence before.


@triton.jit(do_not_specialize=[*BATCH_TABLES, "max_short_len"])
def link_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    links: tl.tensor,
    max_short_len: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Measure one sequence's link, by comparing its block table with that of the sequence before it.

    Only whole cached pages count, and only if both sequences are short.
    """
    wait_for_previous_kernel()
    sequence = tl.program_id(0)
    pair = tl.maximum(sequence - 1 + tl.arange(0, 2), 0)  # The sequence before, and this one.
    query_lens = tl.load(query_starts + pair + 1) - tl.load(query_starts + pair)
    may_share = (sequence > 0) & (query_lens > 0) & (query_lens <= max_short_len)
    cached = tl.load(context_lens + pair) - query_lens
    common_pages = tl.min(tl.where(may_share, cached, 0)) // PAGE_SIZE
    block_tables = pages + tl.load(page_starts + pair)
    start = 0
    while start < common_pages:
        table_index = start + tl.arange(0, PAGES_AT_ONCE)
        both = tl.load(
            block_tables[None, :] + table_index[:, None], table_index[:, None] < common_pages, other=0
        )
        theirs, ours = tl.split(both)
        common_pages = tl.min(tl.where(theirs != ours, table_index, common_pages))
        start += PAGES_AT_ONCE
    tl.store(links + sequence, common_pages * PAGE_SIZE)


@triton.jit(do_not_specialize=["break_even"])
def group_kernel(groups: Groups, break_even: tl.tensor, MAX_SEQUENCES: tl.constexpr) -> None:
    """Find one sequence's group and the length of its prefix, from all the links.

    No group is formed unless the links add up to `break_even` times the longest one.
    """
    wait_for_previous_kernel()
    sequence = tl.program_id(0)
    sequences = tl.num_programs(0)
    index = tl.arange(0, MAX_SEQUENCES)
    link = tl.load(groups.links + index, index < sequences, other=0)
    before = tl.load(groups.links + index - 1, (index > 0) & (index < sequences), other=0)
    after = tl.load(groups.links + index + 1, index + 1 < sequences, other=0)
    # A link under half as long as a neighbouring link would cost that pair more sharing than it adds.
    is_strong = (link >= MIN_PREFIX_LEN) & (2 * link >= tl.maximum(before, after))
    link = tl.where(is_strong, link, 0)

    first = tl.max(tl.where((link == 0) & (index <= sequence), index, 0))
    end = tl.min(tl.where((link == 0) & (index > sequence), index, sequences))
    longest = tl.max(link)
    shared_len = tl.min(tl.where((index > first) & (index < end), link, longest))
    pays = (end - first > 1) & (tl.sum(link) >= longest * break_even)
    tl.store(groups.shared_lens + sequence, tl.where(pays, shared_len, 0))
    tl.store(groups.firsts + sequence, first)


def find_groups(target: Target, batch: Batch, attention: Attention, plan: DecodePlan, groups: Groups) -> None:
    """Launch the two kernels that fill `groups` for the batch's block table."""
    sequences = batch.context_lens.shape[0]
    _, kv_heads, page_size, _ = attention.keys.shape
    link_kernel[(sequences,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        links=groups.links,
        max_short_len=plan.max_short_len,
        PAGE_SIZE=page_size,
        launch_pdl=target.uses_pdl,
    )
    # The pass lasts as long as its longest prefix takes on kv_heads * splits SMs, while the reads that it
    # saves would have been spread over all the SMs.
    break_even = target.num_sms // (kv_heads * plan.prefix_splits)
    group_kernel[(sequences,)](
        groups=groups,
        break_even=break_even,
        MAX_SEQUENCES=next_power_of_2(groups.links.shape[0]),
        launch_pdl=target.uses_pdl,
    )


@triton.jit(
    do_not_specialize=["lses", *BATCH_TABLES, *ROPE_TABLES, "sequences", "max_short_len", "first_entry"]
)
def prefix_attention_kernel(
    queries: Rows,
    partials: tl.tensor,
    lses: tl.tensor,
    cache: Cache,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    rope: Rope,
    positions: tl.tensor,
    slots: tl.tensor,
    groups: Groups,
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    first_entry: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """Attend to one split of the prefixes of one tile of queries. The grid is (tiles, kv_heads, splits)."""
    wait_for_previous_kernel()
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    sequence = row // LAYER.group // max_short_len
    offset = row // LAYER.group % max_short_len  # The token's index among its sequence's new tokens.
    head = kv_head * LAYER.group + row % LAYER.group
    dim = tl.arange(0, LAYER.padded_dim)[None, :]

    is_sharing = tl.load(groups.shared_lens + sequence, sequence < sequences, other=0) > 0
    token = tl.load(query_starts + sequence, is_sharing, other=0) + offset
    tokens_left = tl.load(query_starts + sequence + 1, is_sharing, other=0) - token
    position = tl.load(context_lens + sequence, is_sharing, other=0) - tokens_left
    first_of_group = tl.load(groups.firsts + sequence, tokens_left > 0, other=sequences)
    entry = first_entry + split * sequences + sequence
    partial_index = (entry * max_short_len + offset) * LAYER.heads + head

    first = tl.min(first_of_group)
    if FUSED and first < sequences:
        _rotate_tile(rope, positions, slots, queries, query_starts, groups, sequences, LAYER, BLOCK_M)
    while first < sequences:
        is_member = first_of_group == first
        mask = is_member[:, None] & (dim < LAYER.head_dim)
        column = head[:, None] * LAYER.head_dim + dim
        vectors = tl.load(
            queries.base + token[:, None].to(tl.int64) * queries.stride + column, mask, other=0.0
        )

        low = 0
        high = tl.load(groups.shared_lens + first)
        if LAYER.window > 0:
            # The members' block tables agree here, so a page that one has freed is behind every window.
            low = tl.maximum(tl.min(tl.where(is_member, position - LAYER.window + 1, high)), 0)
        low, high = split_range(low, high, split, tl.num_programs(2), BLOCK_N)
        result, lse = attend_range(
            queries=Queries(vectors, position, kv_head),
            cache=cache,
            block_table=pages + tl.load(page_starts + first),
            low=low,
            high=high,
            LAYER=LAYER,
            BLOCK_N=BLOCK_N,
        )
        tl.store(partials + partial_index[:, None] * LAYER.head_dim + dim, result, mask)
        tl.store(lses + partial_index, lse, is_member)
        first = tl.min(tl.where(first_of_group > first, first_of_group, sequences))


@triton.jit
def _rotate_tile(
    rope: Rope,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: Rows,
    query_starts: tl.tensor,
    groups: Groups,
    sequences: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Apply RoPE to this tile's queries, in a step where each sequence has one token.

    The programs that take the tile's other splits store the same values.
    """
    AT_ONCE: tl.constexpr = min(BLOCK_M, ROTATED_AT_ONCE // LAYER.padded_dim)
    for start in range(0, BLOCK_M, AT_ONCE):
        row = tl.program_id(0) * BLOCK_M + start + tl.arange(0, AT_ONCE)[:, None]
        sequence = row // LAYER.group
        head = tl.program_id(1) * LAYER.group + row % LAYER.group
        is_sharing = tl.load(groups.shared_lens + sequence, sequence < sequences, other=0) > 0
        token = tl.load(query_starts + sequence, is_sharing, other=0)
        rotate_heads(rope, positions, slots, queries, token, head, is_sharing, LAYER, QUERIES_ONLY=True)
    tl.debug_barrier()


def prefix_attention(
    target: Target,
    queries: Tensor,
    batch: Batch,
    attention: Attention,
    *,
    plan: DecodePlan,
    groups: Groups,
    rotation: Rotation | None,
) -> None:
    """Launch the prefix pass. Given a `rotation`, `queries` is the buffer for the rotated queries."""
    sequences = batch.context_lens.shape[0]
    kv_heads = attention.keys.shape[1]
    rows = sequences * plan.max_short_len * (attention.heads // kv_heads)
    prefix_attention_kernel[cdiv(rows, plan.prefix_tile.rows), kv_heads, plan.prefix_splits](
        queries=rows_of(queries),
        partials=plan.partials,
        lses=plan.lses,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        groups=groups,
        sequences=sequences,
        max_short_len=plan.max_short_len,
        first_entry=plan.split_entries + sequences,
        FUSED=rotation is not None,
        **rope_arguments(rotation, attention),
        **pass_arguments(target, attention, plan.prefix_tile),
    )
