"""The CPU's packed weight layout: panels of PANEL rows, which a tile reads from front to back.

A panel is a run of blocks, and a block holds some columns of every plane: [items, PANEL] for each in turn.
Without groups a block is one item, so a panel is simply [items, PANEL]. With groups it is one group, or the
groups that share block scales. An item of codes is what one lane of a tile takes in one step: a column for
floats, a pair or a quad for integers, and a word for codes of fewer than 8 bits.

16-bit weights that are multiplied as integers are rounded just as their inputs are (inputs.py). Their panel
is [words, PANEL] of such rows: for each span a float32 scale, and then pairs of int16.

A gated matrix has a vector of gates and then their ups in each panel, so that a tile's sums go straight
through the activation.
"""

import math
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property
from typing import Any, NamedTuple

from numba import types
from numba.extending import models, register_model
from torch import Tensor

from tp_engine.kernels.gemm.cpu.dots import Dots
from tp_engine.kernels.ops import Int8Rounding, Matrix
from tp_engine.kernels.runtime.cpu.intrinsics import LANES, Floats, Ints, Numbers, Stored, ceil_div
from tp_engine.kernels.runtime.cpu.number_types import gain_of
from tp_engine.kernels.runtime.cpu.workspace import (
    FLOAT_CODES,
    INT8_SPAN,
    INT16_SPAN,
    WORD_BYTES,
    padded_stride,
)
from tp_engine.quantization.formats import ITEM_BYTES, WeightFormat

PANEL = 2 * LANES
WORD_COLUMNS = 8
INT8_MAX = 127


def raised_by(format: WeightFormat) -> int:
    """Return the offset that makes a format's integer codes, or the integers of its table, unsigned."""
    return -min(format.table.integers) if format.table else 1 << (format.bits - 1)


def largest_raised(format: WeightFormat) -> int:
    """Return the largest of those unsigned bytes."""
    return max(format.table.integers) + raised_by(format) if format.table else (1 << format.bits) - 1


class Operands(Enum):
    """The type that a tile multiplies in. The value is the number of columns in a 32-bit word of inputs."""

    FLOAT32 = 1
    INT16 = 2
    INT8 = 4


@dataclass(frozen=True)
class Section:
    """One plane's part of a block."""

    start: int  # In bytes.
    items: int  # For each row.
    item_bytes: int


@dataclass(frozen=True)
class Block:
    """The layout that repeats along a panel."""

    columns: int
    size: int  # In bytes.
    sections: dict[str, Section]  # By the name of the plane.


@dataclass(frozen=True)
class Packing:
    """How a weight format is laid out in panels and multiplied, given a CPU's dot-product instructions."""

    format: WeightFormat
    dots: Dots

    @cached_property
    def operands(self) -> Operands:
        if self.format.codes in FLOAT_CODES:
            return Operands.FLOAT32
        if self.format.is_quantized:
            return Operands.INT8 if self.dots.has_quads else Operands.FLOAT32
        return Operands.INT16 if self.dots.has_pairs else Operands.FLOAT32

    @property
    def is_integer(self) -> bool:
        return self.operands is not Operands.FLOAT32

    @property
    def has_multipliers(self) -> bool:
        """Whether codes are so large that each pair of inputs needs a scale of its own to fit beside them."""
        return self.operands is Operands.INT8 and not self._fits(columns=WORD_COLUMNS // 2)

    @property
    def has_even_columns_first(self) -> bool:
        """Whether a word of codes gives an integer tile its even columns in one step, and then its odd ones.

        A multiplier serves two neighbouring columns, so with multipliers the columns must come in order.
        """
        return self.format.bits < 8 and not self.has_multipliers

    @cached_property
    def span(self) -> int:
        """The number of columns whose inputs share a scale in an integer tile, and are summed exactly."""
        if self.operands is Operands.INT16:
            return INT16_SPAN
        span = math.gcd(INT8_SPAN, self.format.group)
        while not (self.has_multipliers or self._fits(span // 2)):
            span //= 2
        return span

    @property
    def middle(self) -> int:
        """The offset added to an integer tile's codes, since most dot products take only unsigned ones."""
        if self.operands is not Operands.INT8:
            return 0
        stays_signed = self.dots.takes_signed_codes and largest_raised(self.format) > INT8_MAX
        return 0 if stays_signed else raised_by(self.format)

    @property
    def unit(self) -> float:
        """The value of a difference of 1 between an integer tile's codes."""
        return self.format.table.unit if self.format.table else 1.0

    @property
    def header_words(self) -> int:
        """The words before each span of rounded inputs. inputs.py says what they hold."""
        if self.format.offsets:
            return 3
        return 2 if self.middle else 1

    @property
    def steps(self) -> int:
        """The words of integers in a span. A tile multiplies one in each step."""
        return self.span // self.operands.value

    @property
    def span_words(self) -> int:
        """All the words of a rounded span: its header, its integers and any multipliers."""
        return self.header_words + (2 * self.steps if self.has_multipliers else self.steps)

    def _fits(self, columns: int) -> bool:
        """Whether one accumulator can hold the products of this many columns without overflow."""
        return bool(columns * largest_raised(self.format) * INT8_MAX <= self.dots.largest_quad_sum)

    def input_stride(self, columns: int) -> int:
        """Return the number of floats in a row that `prepare_inputs` writes."""
        if self.is_integer:
            return padded_stride(ceil_div(columns, self.span) * self.span_words)
        groups = columns // self.format.group if self.format.group else 0
        return padded_stride(columns + 2 * groups)

    @cached_property
    def block(self) -> Block:
        format = self.format
        columns = format.block or format.group or self.operands.value
        sections = {}
        size = 0
        for plane in reversed(format.planes):  # The codes come last.
            if plane.is_shared_by_rows or not plane.columns_per_item:
                continue
            name = plane.suffix.removeprefix(".") or "data"
            item_bytes = ITEM_BYTES[plane.dtype]
            row_bytes = plane.width(columns) * item_bytes
            if name in ("data", "high"):
                item_bytes = WORD_BYTES if format.bits < 8 else item_bytes * self.operands.value
            sections[name] = Section(size, row_bytes // item_bytes, item_bytes)
            size += PANEL * row_bytes
        return Block(columns, size, sections)

    @property
    def pointer_type(self) -> Any:
        return _pointer_type(self)


@cache
def _pointer_type(packing: Packing) -> Any:
    return Packed(packing) if packing.format.group or packing.is_integer else Numbers(packing.format.codes)


packing_for = cache(Packing)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A matrix in panels. `data` holds every plane that has a section in a block.

    Scales for whole rows stay apart, in the order of the panels' rows.
    """

    packing: Packing = field(kw_only=True)
    # For int16 weights: what each column was divided by (balance.py), padded with ones to whole chunks.
    column_scales: Tensor | None = field(default=None, kw_only=True)

    @property
    def int8_rounding(self) -> Int8Rounding | None:
        packing = self.packing
        return (
            Int8Rounding(packing.span, packing.has_multipliers) if packing.operands is Operands.INT8 else None
        )


def packing_of(matrix: Matrix) -> Packing:
    assert isinstance(matrix, PackedMatrix)
    return matrix.packing


def column_scales_of(matrix: Matrix) -> Tensor | None:
    assert isinstance(matrix, PackedMatrix)
    return matrix.column_scales


class Packed(types.CPointer):
    """The Numba type of a pointer to panels that are quantized in groups or multiplied as integers.

    The type carries the `Packing`, so a kernel is compiled once for each layout.
    """

    def __init__(self, packing: Packing) -> None:
        self.packing = packing
        super().__init__(types.uint8)
        format = packing.format
        codes = "int16" if packing.operands is Operands.INT16 else format.codes
        dots = type(packing.dots).__name__ if packing.is_integer else "floats"
        parts = (codes, format.scales, format.group, format.offsets, format.block, format.is_permuted, dots)
        self.name = "_".join(map(str, parts))

    @property
    def key(self) -> str:
        return self.name


register_model(Packed)(models.PointerModel)


class Panels(NamedTuple):
    """A packed matrix, as kernels take it."""

    data: Stored
    row_scales: Floats  # This and the next three may be null.
    column_scales: Floats
    bias: Floats
    order: Ints
    rows: int
    columns: int
    panel_size: int  # In elements of `data`.
    panel_bytes: int
    input_stride: int  # The stride of the rows that `prepare_inputs` writes.
    gain: float  # Multiplies the row scales.


def panel_count(matrix: Matrix) -> int:
    return ceil_div(matrix.rows, PANEL)


def panels_of(matrix: Matrix) -> Panels:
    """Build the kernel argument for a packed matrix, or for the first matrix of a stack."""
    format = matrix.format
    panel_size = PANEL * matrix.data.shape[-1]
    return Panels(
        data=matrix.data,
        row_scales=matrix.row_scales if format.group else matrix.scales,
        column_scales=column_scales_of(matrix),
        bias=matrix.bias,
        order=matrix.order,
        rows=matrix.rows,
        columns=matrix.columns,
        panel_size=panel_size,
        panel_bytes=panel_size * matrix.data.itemsize,
        input_stride=packing_of(matrix).input_stride(matrix.columns),
        gain=1.0 if format.group else gain_of(format.codes),
    )
