"""Emits the LLVM IR that reads packed weights: by group, by span, or one weight at a time.

A tile sums code * input over a group, and only then applies the group's scale and offset:

    out += scale * sum(code * x) + shift * sum(x)

Codes of fewer than 8 bits are fields of a word: eight nibbles for int4, and for the others two words of four
bytes, which a few instructions make from the packed bits, or look up in the format's table. An integer tile
multiplies such bytes as they are.

A float tile converts each field where it lies, with one mask and no shift, because `prepare_float_groups` has
divided the inputs by their fields' place values. The top field is not even masked, so its input meets the
lower fields too, and is subtracted from theirs.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.panels import (
    INT8_MAX,
    PANEL,
    WORD_COLUMNS,
    Operands,
    Packed,
    Packing,
    largest_raised,
    raised_by,
)
from tp_engine.kernels.runtime.cpu.intrinsics import (
    CPU_FEATURES,
    FLOATS,
    I8,
    I32,
    I64,
    LANES,
    WORDS,
    Stored,
    Typed,
    call,
    every,
    fused,
    instruction,
    offset,
    read,
    split,
    spread,
)
from tp_engine.kernels.runtime.cpu.number_types import FP8_GAIN, decode, decode_fp8
from tp_engine.kernels.runtime.cpu.workspace import INT16_HEADER_WORDS, WORD_BYTES
from tp_engine.quantization.formats import WeightFormat

BYTE_CODE_COLUMNS = 4  # The columns in one iteration, or turn, of a tile's loop over 8-bit codes.


class Field(NamedTuple):
    """The bit field of one of a word's eight columns. The column's code is (field - middle) * unit."""

    word: int  # 0, or 1 for the word of the odd columns' bytes.
    shift: int
    bits: int
    middle: int
    unit: float

    @property
    def is_top(self) -> bool:
        return self.shift + self.bits == 32


def fields_in_word(format: WeightFormat) -> list[Field]:
    columns = range(WORD_COLUMNS)
    if format.codes == "int4":  # The top nibble is packed with a sign.
        return [Field(0, 4 * column, 4, middle=8 if column < 7 else 0, unit=1.0) for column in columns]
    unit = format.table.unit if format.table else 1.0
    fields = [Field(column % 2, 8 * (column // 2), 8, raised_by(format), unit) for column in columns]
    if largest_raised(format) <= INT8_MAX:
        return fields
    # A word is converted as a signed number, so `GroupReader.word` lowers its top byte by 128.
    return [field._replace(middle=field.middle - 128) if field.is_top else field for field in fields]


@dataclass(frozen=True)
class PanelReader:
    """Emits the reads of some part of one panel. A panel's rows are two vectors, and `half` picks one."""

    b: Any
    packing: Packing
    panel: Any  # The panel's address.
    _: KW_ONLY
    is_crowded: bool = False  # Whether the tile has no register left for a constant.


@dataclass(frozen=True)
class GroupReader(PanelReader):
    """Reads the codes, the scale and the shift of one quantization group."""

    group: Any  # The group's index along K.

    @property
    def format(self) -> WeightFormat:
        return self.packing.format

    def address(self, plane: str, half: Any, item: Any = 0) -> Any:
        """Return the address of one of the group's items in a plane."""
        b = self.b
        block = self.packing.block
        section = block.sections[plane]
        groups = block.columns // self.format.group
        sharing = max(1, groups // section.items)  # The groups that share one item.
        in_block = b.udiv(b.urem(self.group, I64(groups)), I64(sharing))
        return offset(
            b,
            self.panel,
            (b.udiv(self.group, I64(groups)), block.size),
            (section.start, 1),
            (in_block, section.items * sharing // groups * PANEL * section.item_bytes),
            (item, PANEL * section.item_bytes),
            (half, LANES * section.item_bytes),
        )

    def scale(self, half: Any) -> Any:
        """Load the scale by which the codes from `columns` are multiplied."""
        scale = self._factor("scales", half)
        return self.b.fmul(scale, every(FLOATS, FP8_GAIN)) if self.format.codes == "fp8" else scale

    def shift(self, half: Any, scale: Any) -> Any:
        """Load the weight that a code of 0 stands for, in a format with offsets."""
        b = self.b
        if self.format.offsets == "zeros":
            return b.fneg(b.fmul(decode(b, self.address("zeros", half), "int8"), scale))
        return fused(b, every(FLOATS, 2.0 ** (self.format.bits - 1)), scale, self._factor("mins", half))

    def _constant(self, word: int) -> Any:
        return self.packing.dots.constant(self.b, word) if self.is_crowded else every(WORDS, word)

    def _factor(self, plane: str, half: Any) -> Any:
        b = self.b
        assert self.format.scales is not None
        factor = decode(b, self.address(plane, half), self.format.scales)
        if not self.format.block:
            return factor
        return b.fmul(factor, decode(b, self.address(f"block_{plane}", half), "float16"))

    def word(self, half: Any, turn: Any, word: int) -> Any:
        """Load one of the words that hold the group's eight columns from 8 * turn on."""
        b = self.b
        format = self.format
        if format.low_bits == 2:
            low = self._narrow_fields("data", half, turn, word, bits=2, place=0)
        else:
            nibbles = read(b, self.address("data", half, turn), WORDS)
            if format.codes == "int4" and not self.packing.is_integer:
                return nibbles
            low = b.and_(b.lshr(nibbles, every(WORDS, 4 * word)), self._constant(0x0F0F0F0F))
        if format.high_bits:
            high = self._narrow_fields("high", half, turn, word, format.high_bits, place=format.low_bits)
            return b.or_(low, high)
        if format.table is None:
            return low
        middle = self.packing.middle if self.packing.is_integer else raised_by(format)
        entries = _look_up(b, [integer + middle for integer in format.table.integers], low)
        if not self.packing.is_integer and largest_raised(format) > INT8_MAX:
            return b.xor(entries, every(WORDS, -(2**31)))
        return entries

    def _narrow_fields(self, plane: str, half: Any, turn: Any, word: int, bits: int, place: int) -> Any:
        """Load four columns' fields from a plane of 1 or 2 bits, each at bit `place` of its own byte."""
        b = self.b
        served = 4 // bits  # The turns that share one word of the plane.
        packed = read(b, self.address(plane, half, b.udiv(turn, I64(served))), WORDS)
        group_turns = self.format.group // WORD_COLUMNS
        if group_turns % served:  # Two groups share a word.
            turn = b.add(turn, b.mul(self.group, I64(group_turns)))
        distance = b.trunc(b.mul(b.urem(turn, I64(served)), I64(bits)), I32)
        beyond = 4 * word - place  # The fields lie `distance + beyond` bits above their place.
        if beyond >= 0:
            moved = b.lshr(packed, spread(b, b.add(distance, I32(beyond))))
        elif beyond == -4:
            moved = b.shl(packed, spread(b, b.sub(I32(4), distance)))
        else:
            moved = b.shl(b.lshr(packed, spread(b, distance)), every(WORDS, -beyond))
        return b.and_(moved, self._constant(0x01010101 * (2**bits - 1) << place))

    def columns(self, turn: Any) -> list[Callable[[], list[Any]]]:
        """Begin one iteration of a tile's loop.

        For each of its columns, return a function that emits the two vectors of codes.
        """
        b = self.b
        if self.format.bits == 8:
            first = b.mul(turn, I64(BYTE_CODE_COLUMNS))
            return [partial(self.byte_codes, b.add(first, I64(place))) for place in range(BYTE_CODE_COLUMNS)]

        # A tile has loads to spare and no registers, so each column reads its word from memory.
        if self.format.codes == "int4":
            addresses = [[self.address("data", half, turn) for half in (0, 1)]]
        else:
            addresses = [[_in_memory(b, self.word(half, turn, word)) for half in (0, 1)] for word in (0, 1)]

        def convert(field: Field) -> list[Any]:
            in_place = every(WORDS, -1 if field.is_top else (2**field.bits - 1) << field.shift)
            return [
                b.sitofp(b.and_(read(b, word, WORDS), in_place), FLOATS) for word in addresses[field.word]
            ]

        return [partial(convert, field) for field in fields_in_word(self.format)]

    def byte_codes(self, column: Any) -> list[Any]:
        """Load both halves of one of the group's columns of 8-bit codes."""
        if self.format.codes == "fp8":
            return split(self.b, decode_fp8(self.b, self.address("data", 0, column), PANEL))
        return [decode(self.b, self.address("data", half, column), "int8") for half in (0, 1)]


def turn_columns(format: WeightFormat) -> int:
    """Return the columns in one iteration of a float tile's loop over this format."""
    return BYTE_CODE_COLUMNS if format.bits == 8 else WORD_COLUMNS


def _in_memory(b: Any, value: Any) -> Any:
    """Store a copy of a value, and return its address.

    As far as LLVM knows the copy may have changed, so it is not kept in a register.
    """
    address = cgutils.alloca_once(b, value.type)
    b.store(value, address)
    b.asm(ir.FunctionType(ir.VoidType(), [address.type]), "", "r,~{memory}", [address], side_effect=True)
    return address


def _look_up(b: Any, table: list[int], indices: Any) -> Any:
    """Replace each byte of a vector of words by its entry in a table of 16."""
    kind = ir.VectorType(I8, 4 * LANES)
    indices = b.bitcast(indices, kind)
    if LANES == 16 and "+avx512bw" in CPU_FEATURES:
        entries = call(b, "llvm.x86.avx512.pshuf.b.512", kind, kind(table * 4), indices)
    elif LANES == 8 and "+avx2" in CPU_FEATURES:
        entries = call(b, "llvm.x86.avx2.pshuf.b", kind, kind(table * 2), indices)
    else:
        entries = kind(ir.Undefined)
        for place in map(I32, range(kind.count)):
            entry = b.extract_element(ir.VectorType(I8, 16)(table), b.extract_element(indices, place))
            entries = b.insert_element(entries, entry, place)
    return b.bitcast(entries, WORDS)


@dataclass(frozen=True)
class SpanReader(PanelReader):
    """Reads one span for an integer tile. A span is a run of columns whose inputs share a scale."""

    span: Any  # The span's index along K.

    def codes(self, half: int, first_step: Any, steps_on: int) -> Any:
        """Load a word for each row: the pair or the quad of codes that one step of the span multiplies."""
        b = self.b
        packing = self.packing
        if packing.operands is Operands.INT16:
            return read(
                b, self._rounded_word(half, b.add(first_step, I64(INT16_HEADER_WORDS + steps_on))), WORDS
            )
        step = b.add(first_step, b.mul(self._span_in_group, I64(packing.steps)))
        if packing.format.bits < 8:  # A word of nibbles serves two steps.
            turn = b.add(b.udiv(step, I64(2)), I64(steps_on // 2))
            return self._group.word(half, turn, steps_on % 2)
        step = b.add(step, I64(steps_on))
        if packing.format.group:
            return read(b, self._group.address("data", half, step), WORDS)
        return read(b, offset(b, self.panel, (step, PANEL * WORD_BYTES), (half, LANES * WORD_BYTES)), WORDS)

    def scale(self, half: int) -> Any:
        """Load the span's weight scales, or return None if the format has only per-row scales."""
        if self.packing.operands is Operands.INT16:
            return read(self.b, self._rounded_word(half, 0), FLOATS)
        return self._group.scale(half) if self.packing.format.group else None

    def shift(self, half: int, scale: Any) -> Any:
        return self._group.shift(half, scale)

    def _rounded_word(self, half: int, word: Any) -> Any:
        words = (self.span, self.packing.span_words * PANEL * WORD_BYTES), (word, PANEL * WORD_BYTES)
        return offset(self.b, self.panel, *words, (half, LANES * WORD_BYTES))

    @property
    def _spans_in_group(self) -> Any:
        return I64(self.packing.format.group // self.packing.span)

    @property
    def _span_in_group(self) -> Any:
        """A format without groups is one long group."""
        return self.b.urem(self.span, self._spans_in_group) if self.packing.format.group else self.span

    @property
    def _group(self) -> GroupReader:
        group = self.b.udiv(self.span, self._spans_in_group)
        return GroupReader(self.b, self.packing, self.panel, group, is_crowded=self.is_crowded)


@instruction(float, Stored, int, int)
def weight_at(b: Any, panel: Typed, place: Any, column: Any) -> Any:
    """Read a single weight from row `place` of a panel, without any per-row scale."""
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
        in_word = b.urem(column, I64(WORD_COLUMNS))
        if packing.has_even_columns_first:
            field, steps_on = b.udiv(in_word, I64(2)), b.urem(in_word, I64(2))
        else:
            field, steps_on = b.urem(in_word, I64(4)), b.udiv(in_word, I64(4))
        is_second = b.trunc(steps_on, cgutils.bool_t)
        word = b.select(is_second, reader.codes(half, step, 1), reader.codes(half, step, 0))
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
