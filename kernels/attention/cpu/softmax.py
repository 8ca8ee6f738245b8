"""Attention's softmax, a span of positions at a time.

A row's record is the largest score in every lane, the sums of its weights by lane, and then the weighted
sum of the values. Each span gets a record of its own, and these are merged in order. So the bits are the
same whether one thread takes the spans or several do.
"""

import numpy as np

from tp_engine.kernels.runtime.cpu.intrinsics import LANES, Floats, Rows, row_of, subroutine
from tp_engine.kernels.runtime.cpu.simd import (
    EXP_BLOCK,
    exp,
    exp_block,
    first_lanes,
    fma,
    lane_max,
    load,
    load_logits,
    maximum,
    splat,
    store,
    where,
)

# Where each part of a record begins. Records are the rows of a `Rows`, whose stride is their size.
LARGEST = 0
TOTAL = LANES
SUMS = 2 * LANES
LOWEST = np.float32(-3e38)  # Finite, so that subtracting it from -inf makes no NaN.


@subroutine
def largest_of(logits: Floats, count: int) -> float:
    """It passes over NaN, and is at least LOWEST."""
    largest = splat(LOWEST)
    for i in range(0, count, LANES):
        largest = maximum(load_logits(logits, i, count), largest)
    return lane_max(largest)  # type: ignore[no-any-return]


@subroutine
def clear(records: Rows, rows: int) -> None:
    """Records of no positions. Merging one changes nothing."""
    for row in range(rows):
        record = row_of(records, row)
        store(record, LARGEST, LOWEST)
        for i in range(TOTAL, records.stride, LANES):
            store(record, i, 0)


@subroutine
def exponentiate(scores: Floats, low: int, high: int, unit: int, record: Floats, softcap: float) -> None:
    """Turn one row's scores from `low` to `high` into weights, and those around them into 0.

    The zeros reach to multiples of `unit`, a power of two.
    """
    unit = max(unit, EXP_BLOCK)
    start = low & -unit
    stop = (high + unit - 1) & -unit
    if softcap:
        for i in range(start, stop, LANES):
            store(scores, i, softcap - 2 * softcap / (exp(load(scores, i) * (2 / softcap)) + 1))
    for i in range(start, low, LANES):
        store(scores, i, where(first_lanes(low - i), -np.inf, load(scores, i)))
    for i in range(high & -LANES, stop, LANES):
        store(scores, i, where(first_lanes(high - i), load(scores, i), -np.inf))

    even = load(record, LARGEST)
    odd = even
    for i in range(start, stop, 2 * LANES):
        even = maximum(load(scores, i), even)
        odd = maximum(load(scores, i + LANES), odd)
    largest = lane_max(maximum(even, odd))
    total = splat(0)
    for i in range(start, stop, EXP_BLOCK):
        total = total + exp_block(scores + i, scores + i, largest)
    store(record, LARGEST, largest)
    store(record, TOTAL, total)


@subroutine
def merge(records: Rows, later: Rows, rows: int) -> None:
    for row in range(rows):
        old = row_of(records, row)
        new = row_of(later, row)
        largest = maximum(load(old, LARGEST), load(new, LARGEST))
        old_share = exp(load(old, LARGEST) - largest)
        new_share = exp(load(new, LARGEST) - largest)
        store(old, LARGEST, largest)
        for i in range(TOTAL, records.stride, LANES):
            store(old, i, fma(load(old, i), old_share, load(new, i) * new_share))
