"""LLVM IR that reads the formats with groups.

A tile sums code * input over a group, and only then applies the group's scale and offset:

    out += scale * sum(code * x) + shift * sum(x)

Codes of fewer than 8 bits are fields of a word: eight nibbles for int4, and for the others two words of four
bytes, which a few instructions make from the nibbles. An integer tile multiplies such bytes as they are.

A float tile converts each field where it lies, with one mask and no shift, because `prepare_float_groups`
has divided the inputs by their fields' place values. The top field is not even masked, so its input meets the
lower fields too, and is taken from theirs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.panels import E2M1_MIDDLE, PANEL, WORD_COLUMNS, Packing
from tp_engine.kernels.runtime.cpu.intrinsics import (
    CPU_FEATURES,
    FLOATS,
    I8,
    I32,
    I64,
    LANES,
    WORDS,
    call,
    every,
    fused,
    offset,
    read,
    split,
    spread,
    write,
)
from tp_engine.kernels.runtime.cpu.number_types import FP8_GAIN, decode, decode_fp8
from tp_engine.kernels.runtime.cpu.simd import sum_lanes
from tp_engine.quantization.formats import WeightFormat

BYTE_CODE_COLUMNS = 4  # Columns in one turn of a tile's loop over 8-bit codes.
E2M1_BYTES = [E2M1_MIDDLE + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


class Field(NamedTuple):
    """Where one of a word's eight columns lies, and what it holds: its code is (field - middle) * unit."""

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
    middle, unit = (E2M1_MIDDLE, 0.5) if format.codes == "e2m1" else (2 ** (format.bits - 1), 1.0)
    return [Field(column % 2, 8 * (column // 2), 8, middle, unit) for column in columns]


@dataclass(frozen=True)
class GroupReader:
    """Emits the reads of one group in one panel. A panel's rows are two vectors, and `half` picks one."""

    b: Any
    packing: Packing
    panel: Any  # Its address.
    group: Any  # Its index along the columns.
    is_crowded: bool = False  # The tile has no register for a constant.

    @property
    def format(self) -> WeightFormat:
        return self.packing.format

    def address(self, plane: str, half: Any, item: Any = 0) -> Any:
        """Of one of the group's items in a plane."""
        b = self.b
        block = self.packing.block
        section = block.sections[plane]
        groups = block.columns // self.format.group
        return offset(
            b,
            self.panel,
            (b.udiv(self.group, I64(groups)), block.size),
            (section.start, 1),
            (b.urem(self.group, I64(groups)), section.items // groups * PANEL * section.item_bytes),
            (item, PANEL * section.item_bytes),
            (half, LANES * section.item_bytes),
        )

    def scale(self, half: Any) -> Any:
        """What the codes that `columns` gives are multiplied by."""
        scale = self._factor("scales", half)
        return self.b.fmul(scale, every(FLOATS, FP8_GAIN)) if self.format.codes == "fp8" else scale

    def shift(self, half: Any, scale: Any) -> Any:
        """The weight that a code of 0 stands for, in a format with offsets."""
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
        """One of the words that hold the fields of the group's columns from 8 * turn on."""
        b = self.b
        nibbles = read(b, self.address("data", half, turn), WORDS)
        if self.format.codes == "int4" and not self.packing.is_integer:
            return nibbles
        low = b.and_(b.lshr(nibbles, every(WORDS, 4 * word)), self._constant(0x0F0F0F0F))
        if self.format.codes == "int4":
            return low
        if self.format.codes == "e2m1":
            return _look_up(b, E2M1_BYTES, low)

        bits = self.format.bits - 4
        served = I64(4 // bits)  # The words of nibbles that share a word of high bits.
        high = read(b, self.address("high", half, b.udiv(turn, served)), WORDS)
        distance = b.trunc(b.mul(b.urem(turn, served), I64(bits)), I32)
        if word == 0:
            high = b.shl(high, spread(b, b.sub(I32(4), distance)))
        else:
            high = b.lshr(high, spread(b, distance))
        return b.or_(low, b.and_(high, self._constant(0x10101010 * (2**bits - 1))))

    def columns(self, turn: Any) -> list[Callable[[], list[Any]]]:
        """Begin one turn of a tile's loop. For each of its columns, what emits the two vectors of codes."""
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
        """Both halves of one of the group's columns of 8-bit codes."""
        if self.format.codes == "fp8":
            return split(self.b, decode_fp8(self.b, self.address("data", 0, column), PANEL))
        return [decode(self.b, self.address("data", half, column), "int8") for half in (0, 1)]


def turn_columns(format: WeightFormat) -> int:
    return BYTE_CODE_COLUMNS if format.bits == 8 else WORD_COLUMNS


def _in_memory(b: Any, value: Any) -> Any:
    """The address of a copy. As far as LLVM knows it may have changed, so it is not kept in a register."""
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


def group_sums(b: Any, prepared: Any, columns: Any, group: Any) -> tuple[Any, Any]:
    """The addresses, in a prepared row, of what a group's sum starts from and of its inputs' sum."""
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
    """Divide each input by its field's place value, and take from it the input of its word's top field."""
    inputs = b.fmul(inputs, FLOATS([field.unit * 2.0**-field.shift for field in fields]))
    top_columns = {field.word: column for column, field in enumerate(fields[:WORD_COLUMNS]) if field.is_top}
    zero_lane = LANES
    tops = [
        zero_lane if field.is_top else lane - lane % WORD_COLUMNS + top_columns[field.word]
        for lane, field in enumerate(fields)
    ]
    return b.fsub(inputs, b.shuffle_vector(inputs, every(FLOATS, 0.0), WORDS(tops)))
