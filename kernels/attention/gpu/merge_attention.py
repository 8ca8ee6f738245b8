"""Join partial attention results, which lie as `DecodePlan` says, into out [tokens, heads * head_dim].

Each part is already normalised, so the whole is their mean, weighted by the parts' softmax sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.decode_plan import DecodePlan
from tp_engine.kernels.attention.gpu.decode_splits import Splits, own_parts
from tp_engine.kernels.attention.gpu.online_softmax import NO_PEAK
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.arrivals import load_part
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of

TILE_QUERIES = tl.constexpr(4)
PARTS_AT_ONCE = tl.constexpr(8)


class Parts(NamedTuple):
    """The slots of some queries' parts: their own pages' first, and then their prefix's."""

    count: tl.tensor  # [queries]
    own_count: tl.tensor  # [queries]
    first_own: tl.tensor  # [queries]
    first_shared: tl.tensor  # [queries]
    sequences: tl.tensor  # The slots of a prefix lie this far apart.
    slot_size: tl.tensor  # In queries.
    in_slot: tl.tensor  # [queries]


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
