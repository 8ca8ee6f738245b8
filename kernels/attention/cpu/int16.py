"""The arithmetic of attention over an int16 KV cache, which an x86 CPU multiplies twice as fast as float32.

A head's query, key or value is rounded to int16 under one power-of-two scale. So are a row's softmax weights
in each KV tile, after they have taken on the scales of their values. Both GEMMs then sum exactly, in int32:

    Q @ K.T   cannot overflow by Cauchy-Schwarz, since each query and key has a norm of at most MAX_NORM.
    P @ V     cannot overflow, since a value is at most MAX_VALUE and a row's weights sum to MAX_WEIGHT_SUM.

A dot-product instruction takes a word of two int16 that are neighbours along the GEMM's K. So within a page,
a head's keys are [head_dim / 2, page_size] words and its values are [page_size / 2, head_dim] words.

A page is no larger than one of float16, because a token's two scales take no room. They are stored in the
lowest bits of its key's first EXPONENT_BITS words: the exponent of the key's scale in the upper halves, and
that of the value's in the lower halves. Those 16 numbers are rounded to the nearest that has the right bit.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tp_engine.kernels.attention.cpu.softmax import exponentiate, whole_units
from tp_engine.kernels.gemm.cpu.inputs import INT16_MAX, MAX_NORM, nearest_integers
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I16,
    I32,
    LANES,
    WORDS,
    Floats,
    Rows,
    call,
    every,
    instruction,
    offset,
    read,
    recast,
    row_of,
    subroutine,
    vector,
    write,
)
from tp_engine.kernels.runtime.cpu.simd import (
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where,
)
from tp_engine.kernels.runtime.cpu.workspace import SPAN

EXPONENT_BITS = 8
HEAD_UNIT = 2 * EXPONENT_BITS  # head_dim must be a multiple of this, which is also whole vectors.
MAX_KEY = INT16_MAX - 1  # Setting the lowest bit may add one.
MAX_VALUE = 2**13 - 1
MAX_WEIGHT_SUM = 2**31 // (MAX_VALUE + 1) - SPAN  # Rounding may raise each weight by a half.
MIN_SCALE = 2.0**-60  # A number whose square is lost in float32 then rounds to zero.
WEIGHT_SCALE = SPAN // 2  # Where a row of rounded weights has its scale: just after their words.
LOWER_HALF = 2**16 - 1


@instruction(vector, Floats, int)
def load_sums(b: Any, source: Any, index: Any) -> Any:
    """Load a GEMM's int32 sums as float32."""
    return b.sitofp(read(b, b.gep(source, [index]), WORDS), FLOATS)


@instruction(types.void, Floats, int, vector, vector)
def _store_rounded(b: Any, target: Any, index: Any, value: Any, factor: Any) -> None:
    """Store value * factor as int16. `index` counts int16."""
    shorts = b.trunc(nearest_integers(b, value, factor), ir.VectorType(I16, LANES))
    write(b, b.gep(b.bitcast(target, I16.as_pointer()), [index]), shorts)


@instruction(types.void, Floats, int, vector, vector)
def _store_in_halves(b: Any, words: Any, half: Any, value: Any, factor: Any) -> None:
    """Store value * factor as int16 in one half of each of LANES words.

    The other halves are not touched, since another thread may be writing the neighbouring token there.
    """
    shorts = ir.VectorType(I16, 2 * LANES)
    evens = ir.VectorType(ir.IntType(1), 2 * LANES)([1, 0] * LANES)
    address = b.bitcast(b.gep(b.bitcast(words, I16.as_pointer()), [half]), shorts.as_pointer())
    rounded = b.bitcast(nearest_integers(b, value, factor), shorts)
    call(b, f"llvm.masked.store.v{2 * LANES}i16.p0", ir.VoidType(), rounded, address, I32(2), evens)


@instruction(vector, Floats, int)
def _load_exponents(b: Any, keys: Any, page_size: Any) -> Any:
    """Gather LANES tokens' scales from their keys. Each half of a word becomes one scale, as a bfloat16."""
    packed = every(WORDS, 0)
    for bit in range(EXPONENT_BITS):
        words = read(b, offset(b, keys, (bit, page_size)), WORDS)
        packed = b.or_(packed, b.shl(b.and_(words, every(WORDS, 0x00010001)), every(WORDS, 7 + bit)))
    return b.bitcast(packed, FLOATS)


@instruction(vector, vector)
def _key_scales(b: Any, exponents: Any) -> Any:
    """The lowest bit is set, which turns an infinite scale into NaN. A score of -inf would go unnoticed."""
    upper = b.and_(b.bitcast(exponents, WORDS), every(WORDS, ~LOWER_HALF))
    return b.bitcast(b.or_(upper, every(WORDS, 1)), FLOATS)


@instruction(vector, vector)
def _value_scales(b: Any, exponents: Any) -> Any:
    return b.bitcast(b.shl(b.bitcast(exponents, WORDS), every(WORDS, 16)), FLOATS)


@subroutine
def _scale_of(x: Floats, count: int, largest_code: int, largest_norm: float) -> float:
    """The smallest power of two that brings x within both limits. It is infinite unless x is finite."""
    largest = splat(0)
    squares = splat(0)
    for i in range(0, count, LANES):
        value = load(x, i)
        largest = maximum(value * value, largest)
        squares = fma(value, value, squares)
    square_sum = lane_sum(squares)
    if not square_sum < math.inf:
        return np.float32(math.inf)  # type: ignore[return-value]
    least = math.sqrt(max(lane_max(largest) / largest_code**2, square_sum / largest_norm**2))
    bits = np.float32(max(least, MIN_SCALE)).view(np.int32)
    return np.int32((bits + (2**23 - 1)) >> 23 << 23).view(np.float32)  # type: ignore[return-value]


@subroutine
def round_query(query: Floats, head_dim: int) -> None:
    """Round a query in place: its words come first, and then its scale."""
    scale = _scale_of(query, head_dim, INT16_MAX, MAX_NORM)
    for i in range(0, head_dim, LANES):
        _store_rounded(query, i, load(query, i), 1 / scale)
    query[head_dim // 2] = scale


@subroutine
def store_token(
    key: Floats, value: Floats, keys: Floats, values: Floats, slot: tuple[int, int, int], scratch: Floats
) -> None:
    """Round one head's key and value, and write them to that head's part of a page.

    `slot` is the token's place in the page, the page's size and head_dim.
    """
    in_page, page_size, head_dim = slot
    key_scale = _scale_of(key, head_dim, MAX_KEY, MAX_NORM)
    value_scale = _scale_of(value, head_dim, MAX_VALUE, math.inf)
    for i in range(0, head_dim, LANES):
        _store_rounded(scratch, i, load(key, i), 1 / key_scale)
        _store_in_halves(values + (in_page // 2 * head_dim + i), in_page % 2, load(value, i), 1 / value_scale)

    codes = recast(scratch, np.int16)
    exponents = np.float32(value_scale).view(np.int32) >> 23, np.float32(key_scale).view(np.int32) >> 23
    for i in range(2 * EXPONENT_BITS):
        is_wrong = (codes[i] ^ exponents[i % 2] >> i // 2) & 1
        codes[i] += is_wrong if key[i] > codes[i] * key_scale else -is_wrong
    words = recast(scratch, np.int32)
    column = recast(keys + in_page, np.int32)
    for word in range(head_dim // 2):
        column[word * page_size] = words[word]


@subroutine
def copy_exponents(keys: Floats, page_size: int, count: int, out: Rows, rows: int) -> None:
    """Copy the scales of `count` consecutive tokens from their keys to each of some rows."""
    for i in range(0, count, LANES):
        exponents = _load_exponents(keys + i, page_size)
        for row in range(rows):
            store(row_of(out, row), i, exponents)


@subroutine
def hide_unseen(exponents: Floats, low: int, high: int, unit: int) -> None:
    """Zero the scales on either side of [low, high), since a slot that is not written may have any."""
    start, stop = whole_units(low, high, unit)
    for i in range(start, low, LANES):
        store(exponents, i, where(first_lanes(low - i), 0, load(exponents, i)))
    for i in range(high & -LANES, stop, LANES):
        store(exponents, i, where(first_lanes(high - i), load(exponents, i), 0))


@subroutine
def round_softmax(
    row: Floats, exponents: Floats, query_scale: float, seen: tuple[int, int, int], state: Floats, cap: float
) -> None:
    """Turn a row of integer scores into int16 weights in place, with their scale at WEIGHT_SCALE.

    `seen` is `low`, `high` and `unit`. Those, `state` and the soft cap are as in `exponentiate`.
    """
    low, high, unit = seen
    start, stop = whole_units(low, high, unit)
    for i in range(start, stop, LANES):
        store(row, i, load_sums(row, i) * (_key_scales(load(exponents, i)) * query_scale))
    exponentiate(row, low, high, unit, state, cap)

    total = splat(0)
    largest = splat(0)
    for i in range(start, stop, 2 * LANES):
        even = load(row, i) * _value_scales(load(exponents, i))
        odd = load(row, i + LANES) * _value_scales(load(exponents, i + LANES))
        store(row, i, even)
        store(row, i + LANES, odd)
        total = total + (even + odd)
        largest = maximum(maximum(even, odd), largest)
    for_sum = lane_sum(total) * np.float32(1 / MAX_WEIGHT_SUM)
    for_largest = lane_max(largest) * np.float32(1 / MAX_KEY)
    scale = for_largest if for_largest > for_sum else for_sum  # This keeps a NaN in the sum.
    factor = np.float32(1) / scale
    for i in range(start, stop, LANES):
        _store_rounded(row, i, load(row, i), factor)
    row[WEIGHT_SCALE] = scale
