"""The loop that every attention pass runs: a tile of queries over a span of one page table.

Each position looks up its own page, so the KV tile is independent of the page size, and no position outside
the span is read: a page behind the window may hold anything. Scores are in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.attention.gpu.arguments import Cache
from tp_engine.kernels.runtime.gpu.conversions import widen

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)  # Finite, so that a row that sees nothing makes no NaN.


class Queries(NamedTuple):
    """A tile's rows, which all belong to one KV head."""

    vectors: tl.tensor  # [rows, padded_dim]
    positions: tl.tensor  # [rows]
    kv_head: tl.tensor


@triton.jit
def split_span(
    low: tl.tensor, high: tl.tensor, split: tl.tensor, splits: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Part `split` of [low, high), cut into whole tiles. The last parts may be empty."""
    tiles_each = (tl.maximum(high - low, 0) + splits * SPAN - 1) // (splits * SPAN)
    start = low + split * tiles_each * SPAN
    return start, tl.minimum(high, start + tiles_each * SPAN)


@triton.jit
def attend_span(
    queries: Queries,
    cache: Cache,
    page_table: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    LAYER: tl.constexpr,
    SPAN: tl.constexpr,
    seen_by_all: tl.tensor = None,  # Every query sees [low, seen_by_all), whose whole tiles need no mask.
    sinks: tl.tensor = None,  # [rows] a logit that each softmax starts with
) -> tuple[tl.tensor, tl.tensor]:
    """Attention over positions [low, high), and log2 of each row's softmax sum: -inf if it saw nothing."""
    TO_BASE_2: tl.constexpr = LOG2_E * (LAYER.softcap if LAYER.softcap > 0 else LAYER.scale)
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    peak = tl.full(queries.positions.shape, NO_PEAK, tl.float32)
    total = tl.full(queries.positions.shape, 0.0, tl.float32)
    result = tl.full(queries.vectors.shape, 0.0, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, sinks * LOG2_E)
        total = tl.exp2(sinks * LOG2_E - peak)

    first_masked = low if seen_by_all is None else low + tl.maximum(seen_by_all - low, 0) // SPAN * SPAN
    # The loop is compiled twice: without masks for [low, first_masked), and with them for the rest.
    for MASKED in tl.static_range(1 if seen_by_all is None else 0, 2):
        for start in range(first_masked if MASKED else low, high if MASKED else first_masked, SPAN):
            position = start + tl.arange(0, SPAN)
            live = position < high if MASKED else tl.full([SPAN], True, tl.int1)
            page = tl.load(page_table + position // LAYER.page_size, live, other=0).to(tl.int64)
            in_page = (queries.kv_head * LAYER.page_size + position % LAYER.page_size) * LAYER.head_dim
            place = (page * LAYER.page_stride + in_page)[:, None] + dim
            # Values are masked too: an unwritten slot may hold NaN, which a weight of 0 does not remove.
            readable = live[:, None] & (dim < LAYER.head_dim)
            keys = widen(tl.load(cache.k + place, readable, other=0.0), queries.vectors.dtype)
            values = widen(tl.load(cache.v + place, readable, other=0.0), queries.vectors.dtype)

            scores = tl.dot(queries.vectors, tl.trans(keys), input_precision="ieee")
            if LAYER.softcap > 0:
                scores = 1 - 2 / (tl.exp2(scores * (2 * LOG2_E * LAYER.scale / LAYER.softcap)) + 1)  # tanh
            if MASKED:
                seen = position[None, :] <= tl.minimum(queries.positions, high - 1)[:, None]
                if LAYER.window > 0:
                    seen &= position[None, :] > queries.positions[:, None] - LAYER.window
                scores = tl.where(seen, scores, -float("inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * TO_BASE_2)
            weights = tl.exp2(scores * TO_BASE_2 - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)
            result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")

    if cache.v_scales is not None:
        result *= tl.load(cache.v_scales + queries.kv_head * LAYER.head_dim + dim, dim < LAYER.head_dim, 0.0)
    divisor = tl.where(total == 0, 1.0, total)
    return result / divisor[:, None], tl.where(total == 0, -float("inf"), peak + tl.log2(divisor))
