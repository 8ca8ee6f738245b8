"""The Numba code that the recurrent layers share: the causal convolution, and strips of a state matrix.

A head's state matrix is stored in strips of [rows, STRIP] values. A strip stays in the L1 cache while all of
the step's tokens pass over it.
"""

import math
from typing import Any, NamedTuple

from numba.core import cgutils

from tp_engine.kernels.recurrent.interface import CausalConv, StateBatch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    LANES,
    Floats,
    Ints,
    Rows,
    instruction,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.simd import exp, fma, load, load_upto, splat, store, store_upto
from tp_engine.layers.recurrent import MAX_STATE_ROWS

# A row of four vectors gives enough independent sums to keep two FMA units busy.
STRIP_VECTORS = 4
STRIP = STRIP_VECTORS * LANES


class StateIndices(NamedTuple):
    """The arrays of a `StateBatch`, in the form that a Numba kernel takes."""

    sequence_of: Ints
    query_starts: Ints
    sources: Ints
    saves: Ints

    @classmethod
    def of(cls, batch: StateBatch) -> "StateIndices":
        return cls(batch.sequence_of, batch.query_starts, batch.sources, batch.saves)


class ConvParams(NamedTuple):
    """The causal convolution's weights, and its state: the last inputs, kept in each slot."""

    weights: Floats  # [conv_kernel_size, channels]
    bias: Floats  # [channels], or absent
    kernel_size: int
    channels: int
    state: Floats  # [slots, conv_kernel_size - 1, channels]
    slot_stride: int

    @classmethod
    def of(cls, conv: CausalConv) -> "ConvParams":
        return cls(
            conv.weights, conv.bias, conv.kernel_size, conv.channels, conv.states, conv.states.stride(0)
        )


@subroutine
def convolve(
    x: Rows, token: int, slots: StateIndices, convolution: ConvParams, columns: range, out: Floats
) -> None:
    """Write the convolution and SiLU of one token to these columns of `out`.

    If the token's state is saved, its last inputs are also written to its slot.
    """
    sequence = slots.sequence_of[token]
    source = slots.sources[sequence]
    save = slots.saves[token]
    channels = convolution.channels
    end = columns.stop
    for i in range(columns.start, end, LANES):
        store_upto(
            out, i, end, load_upto(convolution.bias, i, end) if is_given(convolution.bias) else splat(0)
        )
    for tap in range(convolution.kernel_size):
        earlier = token - (convolution.kernel_size - 1 - tap)
        before_step = slots.query_starts[sequence] - earlier
        is_zero = before_step > 0 and source < 0  # This input lies before the sequence's first token.
        if before_step > 0:
            in_slot = (convolution.kernel_size - 1 - before_step) * channels
            inputs = convolution.state + (source * convolution.slot_stride + in_slot)
        else:
            inputs = row_of(x, earlier)
        weights = convolution.weights + tap * channels
        kept = convolution.state + (save * convolution.slot_stride + (tap - 1) * channels)
        for i in range(columns.start, end, LANES):
            value = splat(0) if is_zero else load_upto(inputs, i, end)
            store_upto(out, i, end, fma(value, load_upto(weights, i, end), load_upto(out, i, end)))
            if save >= 0 and tap > 0:
                store_upto(kept, i, end, value)
    for i in range(columns.start, end, LANES):
        total = load_upto(out, i, end)
        store_upto(out, i, end, total / (1 + exp(0 - total)))


@subroutine
def softplus(x: float) -> float:
    return (x if x > 0 else 0) + math.log1p(math.exp(-abs(x)))


@instruction(Floats)
def strip_on_the_stack(b: Any) -> Any:
    """Allocate a strip on the stack, to hold the states that are not saved to a slot."""
    vectors = cgutils.alloca_once(b, FLOATS, size=MAX_STATE_ROWS * STRIP_VECTORS)
    return b.bitcast(vectors, FLOATS.element.as_pointer())


@subroutine
def load_row(source: Floats) -> Any:
    return load(source, 0), load(source, LANES), load(source, 2 * LANES), load(source, 3 * LANES)


@subroutine
def add_scaled(sums: Any, row: Any, scale: float) -> Any:
    return (
        fma(row[0], scale, sums[0]),
        fma(row[1], scale, sums[1]),
        fma(row[2], scale, sums[2]),
        fma(row[3], scale, sums[3]),
    )


@subroutine
def store_row(target: Floats, row: Any) -> None:
    for vector in range(STRIP_VECTORS):
        store(target, vector * LANES, row[vector])


@subroutine
def first_strip(states: Rows, source: int, offset: int, rows: int, unsaved: Floats) -> Floats:
    """Return the strip at `offset` in the source slot. For slot -1 that is `unsaved`, filled with zeros."""
    if source >= 0:
        return row_of(states, source) + offset
    for i in range(0, rows * STRIP, LANES):
        store(unsaved, i, splat(0))
    return unsaved
