"""LLVM IR that rounds a span of numbers to integers with one scale.

A rounded span is a header of float32, and then its integers. The header has as many of these as it needs:

    scale    what the integers are multiplied by; NaN if any number was NaN or infinite
    start    minus the sum of the rounded numbers, times the amount that the weights' codes are raised by
    total    the sum of the rounded numbers, for weights with offsets

An int16 span has a power-of-two scale that keeps its Euclidean norm under LARGEST_NORM. By Cauchy-Schwarz,
no sum of products of two such spans leaves int32. Weights of 16 bits are rounded so too, and all but the
smallest in a span keep their value.

AVX2 sums the products of two neighbouring bytes in an int16. To fit beside 8-bit codes, the sizes of the two
inputs must add up to at most 128. So each pair gets an int16 multiplier, and these follow the span's bytes.
They cost the tile no arithmetic, since its next instruction would otherwise multiply by 1.
"""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.panels import LARGEST_INT8, WORD_COLUMNS, Packing
from tp_engine.kernels.runtime.cpu.intrinsics import (
    I8,
    I16,
    I32,
    I64,
    call,
    divide_up,
    every,
    fused,
    offset,
    read,
    spread,
    write,
)
from tp_engine.kernels.runtime.cpu.number_types import decode_halves
from tp_engine.kernels.runtime.cpu.workspace import CHUNK, INT16_SPAN
from tp_engine.quantization.formats import ITEM_BYTES

# The words of a header.
SCALE = 0
START = 1
TOTAL = 2

FLOAT = ir.FloatType()
LARGEST_INT16 = 32767
LARGEST_NORM = 46000  # With what rounding adds, its square is under 2^31.
LARGEST_MULTIPLIED = 2**17  # Of a byte times its multiplier. A span's sum then stays under 2^31.
SMALLEST = 2.0**-100  # A span is taken to have a number of this size, so that its scale has an inverse.
ROUNDER = 1.5 * 2**23  # Adding this leaves an integer in a float32's low bits.
ROUNDER_BITS = 0x4B400000
EXPONENT_BITS = 0x7F800000


def round_to_int16(b: Any, numbers: Any, number_type: str, count: Any, factors: Any, out: Any) -> None:
    """Up to INT16_SPAN numbers, each times its float32 factor (balance.py). Zeros fill out the last chunk."""
    floats = ir.VectorType(FLOAT, CHUNK)
    chunks = divide_up(b, count, I64(CHUNK))
    numbers = in_whole_chunks(b, numbers, ITEM_BYTES[number_type], count, INT16_SPAN)

    def read_chunk(index: Any) -> Any:
        address = offset(b, numbers, (index, CHUNK))
        x = (
            read(b, address, floats)
            if number_type == "float32"
            else decode_halves(b, address, number_type, CHUNK)
        )
        return b.fmul(x, read(b, offset(b, factors, (index, CHUNK)), floats))

    sizes = cgutils.alloca_once_value(b, every(floats, SMALLEST))
    squares = cgutils.alloca_once_value(b, every(floats, SMALLEST))
    with cgutils.for_range(b, chunks) as chunk:
        x = read_chunk(chunk.index)
        b.store(_larger_size(b, b.load(sizes), _sizes(b, x)), sizes)
        b.store(fused(b, x, x, b.load(squares)), squares)
    largest = _fold(b, b.load(sizes), _larger_size)
    scale = _power_of_two_for(b, largest, _fold(b, b.load(squares), ir.IRBuilder.fadd))

    inverse = spread(b, b.fdiv(FLOAT(1), scale), CHUNK)
    with cgutils.for_range(b, chunks) as chunk:
        codes = _nearest(b, read_chunk(chunk.index), inverse)
        write(b, offset(b, out, (1, 1), (chunk.index, CHUNK // 2)), b.trunc(codes, ir.VectorType(I16, CHUNK)))
    b.store(_nan_unless_finite(b, scale, largest), out)


def round_to_int8(b: Any, packing: Packing, numbers: Any, out: Any) -> None:
    """One whole span of float32."""
    span = packing.span
    floats = ir.VectorType(FLOAT, span)
    x = read(b, numbers, floats)
    sizes = _sizes(b, x)
    largest = _fold(b, _larger_size(b, sizes, every(floats, SMALLEST)), _larger_size)
    scale = b.fmul(largest, FLOAT(1 / (LARGEST_MULTIPLIED if packing.has_multipliers else LARGEST_INT8)))
    inverse = spread(b, b.fdiv(FLOAT(1), scale), span)

    if packing.has_multipliers:
        scaled_sizes = b.fmul(sizes, inverse)
        pair_sizes = b.fadd(scaled_sizes, _lanes(b, scaled_sizes, [lane ^ 1 for lane in range(span)]))
        just_above = fused(b, pair_sizes, every(floats, 1 / LARGEST_INT8), every(floats, 0.51))
        multipliers = _nearest(b, just_above, every(floats, 1.0))
        as_floats = b.sitofp(multipliers, floats)
        codes = _nearest(b, x, b.fdiv(inverse, as_floats))
        total = _fold(b, b.fmul(b.sitofp(codes, floats), as_floats), ir.IRBuilder.fadd)
        for_pairs = b.trunc(_lanes(b, multipliers, list(range(0, span, 2))), ir.VectorType(I16, span // 2))
        write(b, offset(b, out, (packing.header_words + packing.steps, 1)), for_pairs)
    else:
        codes = _nearest(b, x, inverse)
        total = b.sitofp(_fold(b, codes, ir.IRBuilder.add), FLOAT)

    codes = b.trunc(codes, ir.VectorType(I8, span))
    if packing.format.bits < 8:  # A word of nibbles gives its even columns first, and then its odd ones.
        codes = _lanes(b, codes, sorted(range(span), key=lambda column: (column // WORD_COLUMNS, column % 2)))
    write(b, offset(b, out, (packing.header_words, 1)), codes)

    scale = _nan_unless_finite(b, scale, largest)
    total = b.fmul(total, scale)
    header = {
        SCALE: b.fmul(scale, FLOAT(packing.unit)),
        START: b.fmul(total, FLOAT(-packing.middle * packing.unit)),
        TOTAL: total,
    }
    for word in range(packing.header_words):
        b.store(header[word], offset(b, out, (word, 1)))


def in_whole_chunks(b: Any, numbers: Any, item_bytes: int, count: Any, span: int) -> Any:
    """The numbers' address, or that of a copy with zeros after it if they end within a chunk."""
    copy = b.bitcast(cgutils.alloca_once(b, I8, span * item_bytes), numbers.type)
    is_ragged = b.icmp_unsigned("!=", b.urem(count, I64(CHUNK)), I64(0))
    with cgutils.if_unlikely(b, is_ragged):
        cgutils.memset(b, copy, I64(span * item_bytes), 0)
        cgutils.raw_memcpy(b, copy, numbers, count, item_bytes)
    return b.select(is_ragged, copy, numbers)


def _power_of_two_for(b: Any, largest: Any, squares: Any) -> Any:
    """The least scale under which both the largest number and the norm fit."""
    for_norm = b.fmul(call(b, "llvm.sqrt.f32", FLOAT, squares), FLOAT(1 / LARGEST_NORM))
    for_any_norm = b.fmul(largest, FLOAT(math.sqrt(INT16_SPAN) / LARGEST_NORM))  # Squares can leave float32.
    least = call(b, "llvm.minnum.f32", FLOAT, for_norm, for_any_norm)
    least = call(b, "llvm.maxnum.f32", FLOAT, least, b.fmul(largest, FLOAT(1 / LARGEST_INT16)))
    rounded_up = b.and_(b.add(b.bitcast(least, I32), I32(2**23 - 1)), I32(EXPONENT_BITS))
    return b.bitcast(rounded_up, FLOAT)


def _nearest(b: Any, x: Any, factor: Any) -> Any:
    """x * factor as int32. Unlike a conversion, this is defined for NaN too."""
    words = ir.VectorType(I32, x.type.count)
    raised = fused(b, x, factor, every(x.type, ROUNDER))
    return b.sub(b.bitcast(raised, words), every(words, ROUNDER_BITS))


def _sizes(b: Any, x: Any) -> Any:
    return call(b, f"llvm.fabs.v{x.type.count}f32", x.type, x)


def _larger_size(b: Any, x: Any, y: Any) -> Any:
    """They are compared as integers, among which NaN is the largest."""
    words = ir.VectorType(I32, x.type.count)
    larger = call(b, f"llvm.smax.v{words.count}i32", words, b.bitcast(x, words), b.bitcast(y, words))
    return b.bitcast(larger, x.type)


def _nan_unless_finite(b: Any, value: Any, largest: Any) -> Any:
    return b.fadd(value, b.fsub(largest, largest))


def _lanes(b: Any, x: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(x, x, ir.VectorType(I32, len(lanes))(lanes))


def _fold(b: Any, x: Any, combine: Any) -> Any:
    """Combine a vector's halves until one number is left."""
    while (half := x.type.count // 2) > 0:
        x = combine(b, _lanes(b, x, list(range(half))), _lanes(b, x, list(range(half, 2 * half))))
    return b.extract_element(x, I32(0))
