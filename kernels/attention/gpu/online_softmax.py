"""The FlashAttention inner loop that every pass runs: a tile of queries over a range of KV positions.

Each position looks up its own page in the block table, so the KV tile is independent of the page size. No
position outside the range is read, because a page behind the sliding window may hold anything. The online
softmax works in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.attention.gpu.arguments import Cache
from tp_engine.kernels.runtime.gpu.conversions import widen

LOG2_E = tl.constexpr(1.4426950408889634)
# The initial running max. It is finite, so that a row whose scores are all masked makes no NaN.
INITIAL_MAX = tl.constexpr(-1e30)


class Queries(NamedTuple):
    """A tile of query rows, which all belong to one KV head."""

    vectors: tl.tensor  # [rows, padded_dim]
    positions: tl.tensor  # [rows]
    kv_head: tl.tensor


@triton.jit
def split_range(
    low: tl.tensor, high: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bounds of one split, when positions [low, high) are cut into `splits` runs of whole KV tiles.

    The last splits may be empty.
    """
    tiles_each = (tl.maximum(high - low, 0) + splits * BLOCK_N - 1) // (splits * BLOCK_N)
    start = low + split * tiles_each * BLOCK_N
    return start, tl.minimum(high, start + tiles_each * BLOCK_N)


@triton.jit
def attend_range(
    queries: Queries,
    cache: Cache,
    block_table: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_N: tl.constexpr,
    unmasked_end: tl.tensor = None,  # Every query sees [low, unmasked_end), so tiles there need no mask.
    sinks: tl.tensor = None,  # [rows] attention sinks: an extra logit in each row's softmax
) -> tuple[tl.tensor, tl.tensor]:
    """Attend to positions [low, high), and return the output [rows, padded_dim] and the base-2 LSE [rows].

    The output is normalized. A row that sees no position and has no sink gets an LSE of -inf.
    """
    TO_BASE_2: tl.constexpr = LOG2_E * (LAYER.softcap if LAYER.softcap > 0 else LAYER.scale)
    dim = tl.arange(0, LAYER.padded_dim)[None, :]
    running_max = tl.full(queries.positions.shape, INITIAL_MAX, tl.float32)
    denominator = tl.full(queries.positions.shape, 0.0, tl.float32)
    acc = tl.full(queries.vectors.shape, 0.0, tl.float32)
    if sinks is not None:
        running_max = tl.maximum(running_max, sinks * LOG2_E)
        denominator = tl.exp2(sinks * LOG2_E - running_max)

    first_masked = (
        low if unmasked_end is None else low + tl.maximum(unmasked_end - low, 0) // BLOCK_N * BLOCK_N
    )
    # The loop is compiled twice: without masks for [low, first_masked), and with them for the rest.
    for MASKED in tl.static_range(1 if unmasked_end is None else 0, 2):
        for start in range(first_masked if MASKED else low, high if MASKED else first_masked, BLOCK_N):
            position = start + tl.arange(0, BLOCK_N)
            in_range = position < high if MASKED else tl.full([BLOCK_N], True, tl.int1)
            page = tl.load(block_table + position // LAYER.page_size, in_range, other=0).to(tl.int64)
            in_page = (queries.kv_head * LAYER.page_size + position % LAYER.page_size) * LAYER.head_dim
            kv_offsets = (page * LAYER.page_stride + in_page)[:, None] + dim
            # Values are masked too: an unwritten slot may hold NaN, which a weight of 0 does not remove.
            readable = in_range[:, None] & (dim < LAYER.head_dim)
            keys = widen(tl.load(cache.k + kv_offsets, readable, other=0.0), queries.vectors.dtype)
            values = widen(tl.load(cache.v + kv_offsets, readable, other=0.0), queries.vectors.dtype)

            scores = tl.dot(queries.vectors, tl.trans(keys), input_precision="ieee")
            if LAYER.softcap > 0:
                scores = 1 - 2 / (tl.exp2(scores * (2 * LOG2_E * LAYER.scale / LAYER.softcap)) + 1)  # tanh
            if MASKED:
                if LAYER.is_causal:
                    is_visible = position[None, :] <= tl.minimum(queries.positions, high - 1)[:, None]
                else:
                    is_visible = in_range[None, :]
                if LAYER.window > 0:
                    is_visible &= position[None, :] > queries.positions[:, None] - LAYER.window
                scores = tl.where(is_visible, scores, -float("inf"))

            new_max = tl.maximum(running_max, tl.max(scores, 1) * TO_BASE_2)
            weights = tl.exp2(scores * TO_BASE_2 - new_max[:, None])
            rescale = tl.exp2(running_max - new_max)
            running_max = new_max
            denominator = denominator * rescale + tl.sum(weights, 1)
            acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")

    if cache.v_scales is not None:
        acc *= tl.load(cache.v_scales + queries.kv_head * LAYER.head_dim + dim, dim < LAYER.head_dim, 0.0)
    divisor = tl.where(denominator == 0, 1.0, denominator)
    return acc / divisor[:, None], tl.where(denominator == 0, -float("inf"), running_max + tl.log2(divisor))
