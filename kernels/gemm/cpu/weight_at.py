"""LLVM IR that reads a single weight back out of a panel."""

from typing import Any

from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.groups import Field, GroupReader, fields_in_word
from tp_engine.kernels.gemm.cpu.panels import PANEL, WORD_COLUMNS, Packed
from tp_engine.kernels.gemm.cpu.span_reader import SpanReader
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    Stored,
    Typed,
    every,
    fused,
    instruction,
    offset,
    spread,
)
from tp_engine.kernels.runtime.cpu.number_types import decode


@instruction(float, Stored, int, int)
def weight_at(b: Any, panel: Typed, place: Any, column: Any) -> Any:
    """The weight in one of a panel's rows, before any row scale."""
    half = b.udiv(place, I64(LANES))
    lane = b.urem(place, I64(LANES))
    if not isinstance(panel.kind, Packed):
        address = offset(b, panel.address, (column, PANEL), (half, LANES))
        return b.extract_element(decode(b, address, panel.kind.number_type), lane)

    packing = panel.kind.packing
    reader: SpanReader | GroupReader
    if packing.is_integer:
        reader = SpanReader(b, packing, panel.address, b.udiv(column, I64(packing.span)))
        weights = _codes_in_span(b, reader, half, b.urem(column, I64(packing.span)))
    else:
        reader = GroupReader(b, packing, panel.address, b.udiv(column, I64(packing.format.group)))
        weights = _codes_in_group(b, reader, half, b.urem(column, I64(packing.format.group)))
    scale = reader.scale(half)
    if packing.format.offsets:
        weights = fused(b, weights, scale, reader.shift(half, scale))
    elif scale is not None:
        weights = b.fmul(weights, scale)
    return b.extract_element(weights, lane)


def _codes_in_span(b: Any, reader: SpanReader, half: Any, column: Any) -> Any:
    packing = reader.packing
    per_word = packing.operands.value
    if packing.format.bits < 8:
        step = b.mul(b.udiv(column, I64(WORD_COLUMNS)), I64(2))
        is_odd = b.trunc(column, cgutils.bool_t)
        word = b.select(is_odd, reader.codes(half, step, 1), reader.codes(half, step, 0))
        field = b.udiv(b.urem(column, I64(WORD_COLUMNS)), I64(2))
    else:
        word = reader.codes(half, b.udiv(column, I64(per_word)), 0)
        field = b.urem(column, I64(per_word))

    bits = 32 // per_word
    bits_above = b.sub(I32(32 - bits), b.mul(b.trunc(field, I32), I32(bits)))
    to_the_bottom = b.lshr if packing.middle else b.ashr  # Raised codes are unsigned.
    stored = to_the_bottom(b.shl(word, spread(b, bits_above)), every(WORDS, 32 - bits))
    codes = b.sitofp(b.sub(stored, every(WORDS, packing.middle)), FLOATS)
    return b.fmul(codes, every(FLOATS, packing.unit))


def _codes_in_group(b: Any, reader: GroupReader, half: Any, column: Any) -> Any:
    if reader.format.bits == 8:
        low, high = reader.byte_codes(column)
        return b.select(b.icmp_signed("==", half, I64(0)), low, high)
    turn = b.udiv(column, I64(WORD_COLUMNS))
    codes = every(FLOATS, 0.0)
    for place, field in enumerate(fields_in_word(reader.format)):
        is_wanted = b.icmp_signed("==", b.urem(column, I64(WORD_COLUMNS)), I64(place))
        codes = b.select(is_wanted, _code_in(b, reader.word(half, turn, field.word), field), codes)
    return codes


def _code_in(b: Any, word: Any, field: Field) -> Any:
    stored = b.ashr(word, every(WORDS, field.shift))
    if not field.is_top:
        stored = b.and_(stored, every(WORDS, 2**field.bits - 1))
    return b.fmul(b.sitofp(b.sub(stored, every(WORDS, field.middle)), FLOATS), every(FLOATS, field.unit))
