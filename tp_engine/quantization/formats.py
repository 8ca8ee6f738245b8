"""The weight formats. Each defines the tensors that store a matrix, and where it may be sharded.

A code is a weight's quantized value, and a plane is one of those tensors, such as the codes or the scales.
This module holds no tensors, so the memory planner can use it without torch. The code that quantizes and
slices them is in `checkpoints/quantized/codecs.py`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

Layout = dict[str, tuple[tuple[int, ...], str]]  # The shape and type of each tensor, by name.

ITEM_BYTES = {
    "uint8": 1,
    "int8": 1,
    "fp8": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "int32": 4,
    "int64": 8,
    "float64": 8,
}


class CodeTable(NamedTuple):
    """The 16 numbers that a 4-bit code may stand for, if they are not evenly spaced.

    Each is `unit` times an integer that fits a signed byte, so a kernel looks the bytes up with one shuffle.
    """

    integers: tuple[int, ...]
    unit: float = 1.0

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(integer * self.unit for integer in self.integers)


def _sign_and_magnitude(*magnitudes: int, unit: float) -> CodeTable:
    """Return the table in which a code's lower three bits pick a magnitude, and bit 3 is the sign."""
    padded = (*magnitudes, *(0,) * (8 - len(magnitudes)))
    return CodeTable((*padded, *(-magnitude for magnitude in padded)), unit)


CODE_TABLES = {
    "e2m1": _sign_and_magnitude(0, 1, 2, 3, 4, 6, 8, 12, unit=0.5),
    "iq4": CodeTable((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    # GGUF's lattice types store an index for 4 or 8 weights. Each weight is one of these, times its scale.
    "iq3_s": _sign_and_magnitude(1, 3, 5, 7, 9, 11, 13, 15, unit=1.0),
    "iq3_xxs": _sign_and_magnitude(2, 6, 10, 14, 18, 22, 26, 31, unit=0.5),
    "iq2": _sign_and_magnitude(8, 25, 43, unit=0.125),
    "iq1": _sign_and_magnitude(-7, 1, 9, unit=0.125),
}
CODE_BITS = {
    "float32": 32,
    "float16": 16,
    "bfloat16": 16,
    "fp8": 8,
    "int8": 8,
    "int6": 6,
    "int5": 5,
    "int4": 4,
    "int3": 3,
    "int2": 2,
    **dict.fromkeys(CODE_TABLES, 4),
}
SCALE_TYPES = ("float32", "float16", "bfloat16", "fp8", "int8", "e8m0")
SMALLEST_GROUP = 16


def total_bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * ITEM_BYTES[dtype] for shape, dtype in layout.values())


@dataclass(frozen=True)
class Plane:
    """One of the two-dimensional tensors that store a matrix."""

    suffix: str  # Follows the weight's name.
    dtype: str
    # Matrix columns per element, or 0 if the elements serve the whole row and so are copied to every column
    # shard.
    columns_per_item: int
    items: int = 1  # The plane's width when `columns_per_item` is 0.
    is_shared_by_rows: bool = False  # Whether the plane has a single row, which serves all of the matrix's.

    def width(self, columns: int) -> int:
        return columns // self.columns_per_item if self.columns_per_item else self.items

    def height(self, rows: int) -> int:
        return 1 if self.is_shared_by_rows else rows


@dataclass(frozen=True)
class WeightFormat:
    """How one matrix is stored: a code for each weight, and what turns the codes into numbers.

    codes       data                                       the code is
    float*      [rows, columns]                            the weight itself
    int8, fp8   [rows, columns] int8 or float8_e4m3fn      that number
    int4        [rows, columns / 2] uint8, the even        nibble - 8
                column in the low half
    int5, int6  the same, and `high`: 1 or 2 bits for      nibble + 16 * high - 16, or - 32
                each column, from a byte's lowest bit
    int2        [rows, columns / 4] uint8, from a byte's   field - 2
                lowest bit
    int3        the same, and 1 bit in `high`              field + 4 * high - 4
    e2m1, iq*   nibbles, as int4                           the nibble's entry in CODE_TABLES

    offsets     a weight is
    None        code * scale
    zeros       (code - zero) * scale                      `zeros` is int8, shaped like `scales`
    mins        (code - lowest code) * scale + min         `mins` has the shape and type of `scales`
    """

    codes: str
    scales: str | None = None  # The scales' dtype. An e8m0 is a uint8 that stands for 2^(byte - 127).
    group: int = 0  # Columns that share a scale. 0 is the whole row, for int8 and fp8 with float32 scales.
    offsets: Literal["zeros", "mins"] | None = None
    # Columns that share float16 `block_scales` and `block_mins`, which multiply the scales and the mins.
    block: int = 0
    has_row_scales: bool = False  # Float32 `row_scales` multiply each row, on top of its groups' scales.
    # For GPTQ's act-order, the number of groups in the uncut matrix. A group is then not a run of columns:
    # `group_of` names each column's, and no group has more than `group`. Every shard keeps all the scales.
    indexed_groups: int = 0
    # Stored column j meets input `order[j]`, or a zero if that is -1. Only `with_sorted_columns` sets this.
    is_permuted: bool = False

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(f"No kernel reads {self!r}: {problem}.")

    def _problem(self) -> str | None:
        if self.codes not in CODE_BITS or self.scales not in (None, *SCALE_TYPES):
            return "its codes or its scales have an unknown type"
        if (self.bits <= 8) != self.is_quantized:
            return "codes have scales if, and only if, they have at most 8 bits"
        if not self.group:
            extras = (self.offsets, self.block, self.has_row_scales, self.indexed_groups, self.is_permuted)
            is_plain = self.bits >= 8 and self.scales in (None, "float32") and not any(extras)
            return None if is_plain else "it needs groups"
        if not self.is_quantized or self.group < 0 or self.group % SMALLEST_GROUP:
            return f"a group must be a multiple of {SMALLEST_GROUP} quantized columns"
        if self.block < 0 or self.block % self.group:
            return "a block must be whole groups"
        if self.high_bits == 1 and (self.block or self.group) % 32:
            return "its high bits fill whole words only if a block or a group is a multiple of 32 columns"
        if self.offsets not in (None, "zeros", "mins") or (self.offsets and not self.has_integer_codes):
            return "only integer codes have offsets, which are zeros or mins"
        if self.indexed_groups and (self.codes not in ("int4", "int8") or self.block):
            return "only int4 and int8 without blocks may have indexed groups"
        return None

    @property
    def name(self) -> str:
        """A short name for messages and labels."""
        for name, format in (FORMATS | PUBLISHED_FORMATS | RARE_FORMATS).items():
            if format == self:
                return name
        order = "act-order" if self.indexed_groups or self.is_permuted else None
        return "-".join(filter(None, (self.codes, f"g{self.group}", self.offsets, order)))

    @property
    def bits(self) -> int:
        """The bits per code."""
        return CODE_BITS[self.codes]

    @property
    def low_bits(self) -> int:
        """The bits of each code that lie in the first plane."""
        return {3: 2, 5: 4, 6: 4}.get(self.bits, self.bits)

    @property
    def high_bits(self) -> int:
        """The bits of each code that lie in the plane `high`."""
        return self.bits - self.low_bits

    @property
    def table(self) -> CodeTable | None:
        """The numbers that the codes stand for, if they are looked up."""
        return CODE_TABLES.get(self.codes)

    @property
    def is_quantized(self) -> bool:
        return self.scales is not None

    @property
    def has_integer_codes(self) -> bool:
        return self.codes.startswith("int")

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        """The tensors that store a matrix in this format, starting with the codes."""
        planes = [Plane("", "uint8", 8 // self.low_bits) if self.bits < 8 else Plane("", self.codes, 1)]
        if self.high_bits:
            planes.append(Plane(".high", "uint8", 8 // self.high_bits))
        if self.scales is None:
            return tuple(planes)
        scales = Plane(".scales", "uint8" if self.scales == "e8m0" else self.scales, self.group)
        if self.indexed_groups:
            scales = replace(scales, columns_per_item=0, items=self.indexed_groups)
        planes.append(scales)
        if self.offsets == "zeros":
            planes.append(replace(scales, suffix=".zeros", dtype="int8"))
        if self.offsets == "mins":
            planes.append(replace(scales, suffix=".mins"))
        if self.block:
            planes.append(Plane(".block_scales", "float16", self.block))
        if self.block and self.offsets == "mins":
            planes.append(Plane(".block_mins", "float16", self.block))
        if self.has_row_scales:
            planes.append(Plane(".row_scales", "float32", 0))
        if self.indexed_groups:
            planes.append(Plane(".group_of", "int32", 1, is_shared_by_rows=True))
        if self.is_permuted:
            planes.append(Plane(".order", "int32", 1, is_shared_by_rows=True))
        return tuple(planes)

    @cached_property
    def column_unit(self) -> int:
        """A matrix is cut only at multiples of this many columns."""
        whole_words = 32 if self.bits < 8 else 1
        return math.lcm(whole_words, *(plane.columns_per_item or 1 for plane in self.planes))

    def layout(self, rows: int, columns: int) -> Layout:
        """The tensors that store a matrix, by the suffix of their names."""
        return {
            plane.suffix: ((plane.height(rows), plane.width(columns)), plane.dtype) for plane in self.planes
        }

    def size(self, rows: int, columns: int) -> int:
        """Return the bytes that a matrix takes in this format."""
        return total_bytes(self.layout(rows, columns))

    def stored_columns(self, used: range) -> range:
        """Return the columns that a rank must store in order to use `used`.

        Quantization groups stay whole: one that a shard's edge cuts is stored on both ranks, and a partial
        last group is padded. The model feeds zeros to the columns outside `used`.
        """
        unit = self.column_unit
        return range(used.start // unit * unit, -(-used.stop // unit) * unit)

    def with_sorted_columns(self, columns: int) -> tuple["WeightFormat", int]:
        """Return the format and width of an act-order matrix after `sort_columns` makes its groups
        contiguous.

        A shard holds an uneven share of each group. Each share is padded to a whole group or to a multiple of
        the smallest group size, whichever takes less memory in the worst case.
        """
        if not self.indexed_groups:
            return self, columns
        whole = replace(self, indexed_groups=0, is_permuted=True)
        small = replace(whole, group=SMALLEST_GROUP)
        max_padding = (SMALLEST_GROUP - 1) * min(self.indexed_groups, columns)
        candidates = [
            (whole, len(whole.stored_columns(range(self.indexed_groups * self.group)))),
            (small, len(small.stored_columns(range(columns + max_padding)))),
        ]
        return min(candidates, key=lambda candidate: candidate[0].size(1024, candidate[1]))


FLOAT32 = WeightFormat("float32")
INT8 = WeightFormat("int8", scales="float32")
FP8 = WeightFormat("fp8", scales="float32")
GROUPED_INT8 = WeightFormat("int8", scales="float16", group=32)
INT4 = WeightFormat("int4", scales="float16", group=32)

# The formats that the engine can itself round to, by the value of --dtype or --quantization.
FORMATS = {
    format.codes: format
    for format in (FLOAT32, WeightFormat("float16"), WeightFormat("bfloat16"), INT8, FP8, INT4)
}

# What published formats of a fixed shape become. GGUF's Q4_0 is INT4. GPTQ, AWQ and compressed-tensors are
# int4 or int8 with their own group and type of scale, and with zeros unless they are symmetric.
PUBLISHED_FORMATS = {
    # Each row has a copy of its block's scale.
    "fp8-block": WeightFormat("fp8", scales="float32", group=128),
    "mxfp4": WeightFormat("e2m1", scales="e8m0", group=32),
    "nvfp4": WeightFormat("e2m1", scales="fp8", group=16, has_row_scales=True),
    "q8_0": GROUPED_INT8,
    "q4_1": WeightFormat("int4", scales="float16", group=32, offsets="mins"),
    "q5_0": WeightFormat("int5", scales="float16", group=32),
    "q5_1": WeightFormat("int5", scales="float16", group=32, offsets="mins"),
    "q2_k": WeightFormat("int2", scales="int8", group=16, offsets="mins", block=256),
    "q3_k": WeightFormat("int3", scales="int8", group=16, block=256),
    "q4_k": WeightFormat("int4", scales="int8", group=32, offsets="mins", block=256),  # block_mins is -dmin.
    "q5_k": WeightFormat("int5", scales="int8", group=32, offsets="mins", block=256),
    "q6_k": WeightFormat("int6", scales="int8", group=16, block=256),
    "iq4_nl": WeightFormat("iq4", scales="float16", group=32),
    "iq4_xs": WeightFormat("iq4", scales="int8", group=32, block=256),
}
# GGUF's lattice and ternary types. They keep their exact values, but most take more bits than in the file.
# The kernels read them with the code of the formats above.
RARE_FORMATS = {
    "iq3_s": WeightFormat("iq3_s", scales="int8", group=32, block=256),
    "iq3_xxs": WeightFormat("iq3_xxs", scales="int8", group=32, block=256),
    "iq2_xs": WeightFormat("iq2", scales="int8", group=16, block=256),  # IQ2_S too.
    "iq2_xxs": WeightFormat("iq2", scales="int8", group=32, block=256),
    "iq1_m": WeightFormat("iq1", scales="int8", group=16, block=256),
    "iq1_s": WeightFormat("iq1", scales="int8", group=32, block=256),
    "ternary": WeightFormat("int2", scales="float16", group=256),
}
