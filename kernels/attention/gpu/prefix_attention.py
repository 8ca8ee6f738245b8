"""Attend to each shared prefix once, as a matmul. queries is [tokens, heads * head_dim].

For one KV head, the short sequences' queries are sequences x short x group rows, cut into tiles. A program
takes one part of the prefix of each group that has rows in its tile, and leaves partial results to merge.
If the decode pass is FUSED, no launch has rotated the queries yet, so a program rotates its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.decode_plan import DecodePlan
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_span, split_span
from tp_engine.kernels.attention.gpu.prefix_groups import Groups
from tp_engine.kernels.attention.gpu.rope import ROPE_TABLES, Rope, Rotation, rope_arguments, rotate_heads
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

ROTATED_AT_ONCE = tl.constexpr(4096)  # Elements of queries.


@triton.jit(do_not_specialize=["log_sums", *BATCH_TABLES, *ROPE_TABLES, "sequences", "short", "first_slot"])
def prefix_attention_kernel(
    queries: Rows,
    partials: tl.tensor,
    log_sums: tl.tensor,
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
    short: tl.tensor,
    first_slot: tl.tensor,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sequence = row // LAYER.group // short
    offset = row // LAYER.group % short  # Of the token within its sequence.
    head = kv_head * LAYER.group + row % LAYER.group
    dim = tl.arange(0, LAYER.padded_dim)[None, :]

    is_sharing = tl.load(groups.shared_lens + sequence, sequence < sequences, other=0) > 0
    token = tl.load(query_starts + sequence, is_sharing, other=0) + offset
    tokens_left = tl.load(query_starts + sequence + 1, is_sharing, other=0) - token
    position = tl.load(context_lens + sequence, is_sharing, other=0) - tokens_left
    first_of_group = tl.load(groups.firsts + sequence, tokens_left > 0, other=sequences)
    slot = first_slot + split * sequences + sequence
    place = (slot * short + offset) * LAYER.heads + head

    first = tl.min(first_of_group)
    if FUSED and first < sequences:
        _rotate_tile(rope, positions, slots, queries, query_starts, groups, sequences, LAYER, ROWS)
    while first < sequences:
        is_member = first_of_group == first
        live = is_member[:, None] & (dim < LAYER.head_dim)
        column = head[:, None] * LAYER.head_dim + dim
        vectors = tl.load(
            queries.base + token[:, None].to(tl.int64) * queries.stride + column, live, other=0.0
        )

        low = 0
        high = tl.load(groups.shared_lens + first)
        if LAYER.window > 0:
            # The members' tables are alike, so a page that one member has given up is behind every window.
            low = tl.maximum(tl.min(tl.where(is_member, position - LAYER.window + 1, high)), 0)
        low, high = split_span(low, high, split, tl.num_programs(2), SPAN)
        result, log_sum = attend_span(
            queries=Queries(vectors, position, kv_head),
            cache=cache,
            page_table=pages + tl.load(page_starts + first),
            low=low,
            high=high,
            LAYER=LAYER,
            SPAN=SPAN,
        )
        tl.store(partials + place[:, None] * LAYER.head_dim + dim, result, live)
        tl.store(log_sums + place, log_sum, is_member)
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
    ROWS: tl.constexpr,
) -> None:
    """Each sequence has one token. The programs of a tile's other parts store the same values."""
    AT_ONCE: tl.constexpr = min(ROWS, ROTATED_AT_ONCE // LAYER.padded_dim)
    for start in range(0, ROWS, AT_ONCE):
        row = tl.program_id(0) * ROWS + start + tl.arange(0, AT_ONCE)[:, None]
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
    """Given a rotation, `queries` is room for the rotated ones."""
    sequences = batch.context_lens.shape[0]
    kv_heads = attention.keys.shape[1]
    rows = sequences * plan.short * (attention.heads // kv_heads)
    prefix_attention_kernel[cdiv(rows, plan.prefix_tile.rows), kv_heads, plan.prefix_splits](
        queries=rows_of(queries),
        partials=plan.partials,
        log_sums=plan.log_sums,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        groups=groups,
        sequences=sequences,
        short=plan.short,
        first_slot=plan.spares + sequences,
        FUSED=rotation is not None,
        **rope_arguments(rotation, attention),
        **pass_arguments(target, attention, plan.prefix_tile),
    )
