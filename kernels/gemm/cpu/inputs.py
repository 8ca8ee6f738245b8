"""Emits the LLVM IR that prepares a row of GEMM inputs for the CPU's tiles: copied, rescaled or quantized.

For an integer tile, each span of columns is rounded to integers with one scale. A rounded span is a header of
float32, and then its integers. The header has as many of these words as it needs:

    scale    what the integers are multiplied by; NaN if any number was NaN or infinite
    start    minus the sum of the rounded numbers, times the amount that the weights' codes are raised by
    total    the sum of the rounded numbers, for weights with offsets

An int16 span has a power-of-two scale that keeps its Euclidean norm under MAX_NORM. By Cauchy-Schwarz, no sum
of products of two such spans overflows int32. Weights of 16 bits are rounded in the same way, and all but the
smallest in a span keep their value.

AVX2 sums the products of two neighbouring bytes in an int16. To fit beside 8-bit codes, the magnitudes of the
two inputs must add up to at most 128. So each pair gets an int16 multiplier, and these follow the span's
bytes. They cost the tile no arithmetic, since its next instruction would otherwise multiply by 1.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.panels import INT8_MAX, WORD_COLUMNS, Operands, Packed, Packing, Panels
from tp_engine.kernels.gemm.cpu.readers import Field, fields_in_word
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    Floats,
    Rows,
    call,
    divide_up,
    every,
    fused,
    instruction,
    offset,
    read,
    spread,
    write,
)
from tp_engine.kernels.runtime.cpu.number_types import decode_halves
from tp_engine.kernels.runtime.cpu.simd import sum_lanes
from tp_engine.kernels.runtime.cpu.workspace import CHUNK, INT16_HEADER_WORDS, INT16_SPAN
from tp_engine.quantization.formats import ITEM_BYTES, WeightFormat

# The words of a header.
SCALE = 0
START = 1
TOTAL = 2

FLOAT = ir.FloatType()
INT16_MAX = 32767
MAX_NORM = 46000  # With what rounding adds, its square is under 2^31.
MAX_MULTIPLIED = 2**17  # The limit on a byte times its multiplier. A span's sum then stays under 2^31.
# A span's largest magnitude counts as at least this, so that its scale has an inverse.
MIN_MAGNITUDE = 2.0**-100
ROUNDER = 1.5 * 2**23  # Adding this leaves an integer in a float32's low bits.
ROUNDER_BITS = 0x4B400000
EXPONENT_BITS = 0x7F800000


@instruction(types.void, Panels, Floats, Floats, int, int)
def prepare_inputs(b: Any, weights: Panels, x: Any, tile: Any, row: Any, rows: Any) -> None:
    """Write one row of a tile's inputs. All its rows together take `rows * weights.input_stride` floats."""
    kind = weights.data.kind
    if isinstance(kind, Packed) and kind.packing.is_integer:
        span_words = I64(kind.packing.span_words)
        _round_row(
            b, kind.packing, weights, x, Rows(offset(b, tile, (row, span_words)), b.mul(rows, span_words))
        )
        return
    out = offset(b, tile, (row, weights.input_stride))
    if not isinstance(kind, Packed):
        cgutils.raw_memcpy(b, out, x, weights.columns, 4)
        return
    if kind.packing.format.is_permuted:
        _gather(b, x, weights.order, weights.columns, out)
        x = out
    prepare_float_groups(b, kind.packing.format, x, weights.columns, out)


def group_sums(b: Any, prepared: Any, columns: Any, group: Any) -> tuple[Any, Any]:
    """Return two addresses in a prepared row: a group's initial accumulator, and the sum of its inputs."""
    start = offset(b, prepared, (columns, 1), (group, 2))
    return start, offset(b, start, (1, 1))


def prepare_float_groups(b: Any, format: WeightFormat, x: Any, columns: Any, out: Any) -> None:
    """Write one row of inputs as a float tile reads it: the inputs, and then two sums for each group."""
    with cgutils.for_range(b, b.udiv(columns, I64(format.group))) as group:
        start = every(FLOATS, 0.0)
        total = every(FLOATS, 0.0)
        for column in range(0, format.group, LANES):
            place = (group.index, format.group), (column, 1)
            inputs = read(b, offset(b, x, *place), FLOATS)
            total = b.fadd(total, inputs)
            if format.bits < 8:
                fields = fields_in_word(format) * (LANES // WORD_COLUMNS)
                start = fused(b, inputs, FLOATS([0.0 - field.middle * field.unit for field in fields]), start)
                inputs = _for_fields(b, inputs, fields)
            write(b, offset(b, out, *place), inputs)
        start_address, total_address = group_sums(b, out, columns, group.index)
        b.store(sum_lanes(b, start), start_address)
        if format.offsets:
            b.store(sum_lanes(b, total), total_address)


def _for_fields(b: Any, inputs: Any, fields: list[Field]) -> Any:
    """Divide each input by its field's place value, and subtract the input of its word's top field."""
    inputs = b.fmul(inputs, FLOATS([field.unit * 2.0**-field.shift for field in fields]))
    top_columns = {field.word: column for column, field in enumerate(fields[:WORD_COLUMNS]) if field.is_top}
    zero_lane = LANES
    tops = [
        zero_lane if field.is_top else lane - lane % WORD_COLUMNS + top_columns[field.word]
        for lane, field in enumerate(fields)
    ]
    return b.fsub(inputs, b.shuffle_vector(inputs, every(FLOATS, 0.0), WORDS(tops)))


def _round_row(b: Any, packing: Packing, weights: Panels, x: Any, spans: Rows) -> None:
    span = I64(packing.span)
    with cgutils.for_range(b, divide_up(b, weights.columns, span)) as loop:
        first = b.mul(loop.index, span)
        numbers = b.gep(x, [first])
        if packing.format.is_permuted:
            numbers = cgutils.alloca_once(b, FLOAT, packing.span)
            _gather(b, x, b.gep(weights.order, [first]), span, numbers)
        count = call(b, "llvm.umin.i64", I64, span, b.sub(weights.columns, first))
        rounded = offset(b, spans.data, (loop.index, spans.stride))
        if packing.operands is Operands.INT16:
            round_to_int16(b, numbers, "float32", count, b.gep(weights.column_scales, [first]), rounded)
        elif packing.format.group:
            round_to_int8(b, packing, numbers, rounded)
        else:
            round_to_int8(b, packing, in_whole_chunks(b, numbers, 4, count, packing.span), rounded)


def _gather(b: Any, x: Any, order: Any, columns: Any, out: Any) -> None:
    """Permute the inputs of an act-order matrix. Where the order is -1, the result is 0."""
    with cgutils.for_range(b, columns) as column:
        source = b.load(b.gep(order, [column.index]))
        is_padding = b.icmp_signed("<", source, I32(0))
        value = b.load(b.gep(x, [b.select(is_padding, I32(0), source)]))
        b.store(b.select(is_padding, FLOAT(0), value), b.gep(out, [column.index]))


def round_to_int16(b: Any, numbers: Any, number_type: str, count: Any, factors: Any, out: Any) -> None:
    """Round a span of up to INT16_SPAN numbers to int16, and pad its last chunk with zeros.

    Each number is first multiplied by its float32 factor, which balance.py explains.
    """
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

    magnitudes = cgutils.alloca_once_value(b, every(floats, MIN_MAGNITUDE))
    squares = cgutils.alloca_once_value(b, every(floats, MIN_MAGNITUDE))
    with cgutils.for_range(b, chunks) as chunk:
        x = read_chunk(chunk.index)
        b.store(_max_magnitude(b, b.load(magnitudes), _abs(b, x)), magnitudes)
        b.store(fused(b, x, x, b.load(squares)), squares)
    largest = fold(b, b.load(magnitudes), _max_magnitude)
    scale = _power_of_two_for(b, largest, fold(b, b.load(squares), ir.IRBuilder.fadd))

    inverse = spread(b, b.fdiv(FLOAT(1), scale), CHUNK)
    with cgutils.for_range(b, chunks) as chunk:
        codes = nearest_integers(b, read_chunk(chunk.index), inverse)
        write(
            b,
            offset(b, out, (INT16_HEADER_WORDS, 1), (chunk.index, CHUNK // 2)),
            b.trunc(codes, ir.VectorType(I16, CHUNK)),
        )
    b.store(_nan_unless_finite(b, scale, largest), out)


def round_to_int8(b: Any, packing: Packing, numbers: Any, out: Any) -> None:
    """Round one whole span of float32 to int8, and write it with its header."""
    span = packing.span
    floats = ir.VectorType(FLOAT, span)
    x = read(b, numbers, floats)
    magnitudes = _abs(b, x)
    largest = fold(b, _max_magnitude(b, magnitudes, every(floats, MIN_MAGNITUDE)), _max_magnitude)
    scale = b.fmul(largest, FLOAT(1 / (MAX_MULTIPLIED if packing.has_multipliers else INT8_MAX)))
    inverse = spread(b, b.fdiv(FLOAT(1), scale), span)

    if packing.has_multipliers:
        scaled = b.fmul(magnitudes, inverse)
        pair_sums = b.fadd(scaled, _lanes(b, scaled, [lane ^ 1 for lane in range(span)]))
        just_above = fused(b, pair_sums, every(floats, 1 / INT8_MAX), every(floats, 0.51))
        multipliers = nearest_integers(b, just_above, every(floats, 1.0))
        as_floats = b.sitofp(multipliers, floats)
        codes = nearest_integers(b, x, b.fdiv(inverse, as_floats))
        total = fold(b, b.fmul(b.sitofp(codes, floats), as_floats), ir.IRBuilder.fadd)
        for_pairs = b.trunc(_lanes(b, multipliers, list(range(0, span, 2))), ir.VectorType(I16, span // 2))
        write(b, offset(b, out, (packing.header_words + packing.steps, 1)), for_pairs)
    else:
        codes = nearest_integers(b, x, inverse)
        total = b.sitofp(fold(b, codes, ir.IRBuilder.add), FLOAT)

    codes = b.trunc(codes, ir.VectorType(I8, span))
    if packing.has_even_columns_first:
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
    """Return the numbers' address, or that of a zero-padded copy if they end within a chunk."""
    copy = b.bitcast(cgutils.alloca_once(b, I8, span * item_bytes), numbers.type)
    is_ragged = b.icmp_unsigned("!=", b.urem(count, I64(CHUNK)), I64(0))
    with cgutils.if_unlikely(b, is_ragged):
        cgutils.memset(b, copy, I64(span * item_bytes), 0)
        cgutils.raw_memcpy(b, copy, numbers, count, item_bytes)
    return b.select(is_ragged, copy, numbers)


def _power_of_two_for(b: Any, largest: Any, squares: Any) -> Any:
    """Return the smallest power-of-two scale under which both the largest number and the norm fit."""
    for_norm = b.fmul(call(b, "llvm.sqrt.f32", FLOAT, squares), FLOAT(1 / MAX_NORM))
    for_any_norm = b.fmul(largest, FLOAT(math.sqrt(INT16_SPAN) / MAX_NORM))  # Squares can leave float32.
    least = call(b, "llvm.minnum.f32", FLOAT, for_norm, for_any_norm)
    least = call(b, "llvm.maxnum.f32", FLOAT, least, b.fmul(largest, FLOAT(1 / INT16_MAX)))
    rounded_up = b.and_(b.add(b.bitcast(least, I32), I32(2**23 - 1)), I32(EXPONENT_BITS))
    return b.bitcast(rounded_up, FLOAT)


def nearest_integers(b: Any, x: Any, factor: Any) -> Any:
    """Round x * factor to the nearest int32. Unlike a conversion, this is defined for NaN too."""
    words = ir.VectorType(I32, x.type.count)
    raised = fused(b, x, factor, every(x.type, ROUNDER))
    return b.sub(b.bitcast(raised, words), every(words, ROUNDER_BITS))


def _abs(b: Any, x: Any) -> Any:
    return call(b, f"llvm.fabs.v{x.type.count}f32", x.type, x)


def _max_magnitude(b: Any, x: Any, y: Any) -> Any:
    """Return the larger of two magnitudes. They are compared as integers, so NaN is the largest."""
    words = ir.VectorType(I32, x.type.count)
    larger = call(b, f"llvm.smax.v{words.count}i32", words, b.bitcast(x, words), b.bitcast(y, words))
    return b.bitcast(larger, x.type)


def _nan_unless_finite(b: Any, value: Any, largest: Any) -> Any:
    return b.fadd(value, b.fsub(largest, largest))


def _lanes(b: Any, x: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(x, x, ir.VectorType(I32, len(lanes))(lanes))


def fold(b: Any, x: Any, combine: Any) -> Any:
    """Combine a vector's halves until one number is left."""
    while (half := x.type.count // 2) > 0:
        x = combine(b, _lanes(b, x, list(range(half))), _lanes(b, x, list(range(half, 2 * half))))
    return b.extract_element(x, I32(0))
