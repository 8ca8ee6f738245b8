"""Split-KV attention for short sequences. queries and out are [tokens, heads * head_dim].

One tile holds all of a sequence's queries for a KV head, and a program takes one part of the positions
that follow the shared prefix. The parts are chosen and cut on the device, so a graph replays at any length.

In a small decode step the launch is FUSED: it begins with RoPE and the KV write, and ends with the merge.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES, Cache, pass_arguments
from tp_engine.kernels.attention.gpu.decode_plan import DecodePlan
from tp_engine.kernels.attention.gpu.decode_splits import Splits, own_parts
from tp_engine.kernels.attention.gpu.merge_attention import Parts, merge_parts
from tp_engine.kernels.attention.gpu.online_softmax import Queries, attend_span, split_span
from tp_engine.kernels.attention.gpu.rope import ROPE_TABLES, Rope, Rotation, rope_arguments, rotate_heads
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

MERGED_AT_ONCE = tl.constexpr(8192)  # Elements of partial results.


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
