"""The softmax of CPU attention, computed one KV tile at a time.

A row's state has three parts: its max score, repeated in every SIMD lane; the softmax denominator, as a
partial sum in each lane; and the accumulator, which is the weighted sum of the values. Each KV tile gets a
state of its own, and these are merged in order, so the bits are the same whether one thread takes the tiles
or several do.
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

# Where each part of a state begins. States are the rows of a `Rows`, whose stride is their size.
RUNNING_MAX = 0
DENOMINATOR = LANES
ACCUMULATOR = 2 * LANES
LOWEST = np.float32(-3e38)  # Finite, so that subtracting it from -inf makes no NaN.


@subroutine
def largest_of(logits: Floats, count: int) -> float:
    """The max of `count` logits. It ignores NaN, and is at least LOWEST."""
    largest = splat(LOWEST)
    for i in range(0, count, LANES):
        largest = maximum(load_logits(logits, i, count), largest)
    return lane_max(largest)  # type: ignore[no-any-return]


@subroutine
def clear(states: Rows, rows: int) -> None:
    """Reset the states to those of an empty KV range, which change nothing when they are merged."""
    for row in range(rows):
        state = row_of(states, row)
        store(state, RUNNING_MAX, LOWEST)
        for i in range(DENOMINATOR, states.stride, LANES):
            store(state, i, 0)


@subroutine
def whole_units(low: int, high: int, unit: int) -> tuple[int, int]:
    """Widen [low, high) to the range of scores that `exponentiate` writes."""
    unit = max(unit, EXP_BLOCK)
    return low & -unit, (high + unit - 1) & -unit


@subroutine
def exponentiate(scores: Floats, low: int, high: int, unit: int, state: Floats, softcap: float) -> None:
    """Replace one row's scores in [low, high) with exp(score - max), after any soft cap.

    The max and the denominator go into `state`. The scores on either side become 0, out to multiples of
    `unit`, which is a power of two.
    """
    start, stop = whole_units(low, high, unit)
    if softcap:
        for i in range(start, stop, LANES):
            store(scores, i, softcap - 2 * softcap / (exp(load(scores, i) * (2 / softcap)) + 1))
    for i in range(start, low, LANES):
        store(scores, i, where(first_lanes(low - i), -np.inf, load(scores, i)))
    for i in range(high & -LANES, stop, LANES):
        store(scores, i, where(first_lanes(high - i), load(scores, i), -np.inf))

    even = load(state, RUNNING_MAX)
    odd = even
    for i in range(start, stop, 2 * LANES):
        even = maximum(load(scores, i), even)
        odd = maximum(load(scores, i + LANES), odd)
    row_max = lane_max(maximum(even, odd))
    denominator = splat(0)
    for i in range(start, stop, EXP_BLOCK):
        denominator = denominator + exp_block(scores + i, scores + i, row_max)
    store(state, RUNNING_MAX, row_max)
    store(state, DENOMINATOR, denominator)


@subroutine
def merge(states: Rows, later: Rows, rows: int) -> None:
    """Merge the states of a later KV tile into `states`, rescaling both to the larger max."""
    for row in range(rows):
        old = row_of(states, row)
        new = row_of(later, row)
        row_max = maximum(load(old, RUNNING_MAX), load(new, RUNNING_MAX))
        old_scale = exp(load(old, RUNNING_MAX) - row_max)
        new_scale = exp(load(new, RUNNING_MAX) - row_max)
        store(old, RUNNING_MAX, row_max)
        for i in range(DENOMINATOR, states.stride, LANES):
            store(old, i, fma(load(old, i), old_scale, load(new, i) * new_scale))
