"""Packs weight matrices for the CPU, from the plain layout into the panels that panels.py describes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.gemm.cpu import balance, fp8
from tp_engine.kernels.gemm.cpu.dots import NO_DOTS, Dots
from tp_engine.kernels.gemm.cpu.inputs import round_to_int16
from tp_engine.kernels.gemm.cpu.panels import (
    PANEL,
    Block,
    Operands,
    PackedMatrix,
    column_scales_of,
    packing_for,
    packing_of,
)
from tp_engine.kernels.gemm.planes import of_stack, sort_columns, unpack_bits
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Numbers,
    Stored,
    Typed,
    ceil_div,
    instruction,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch
from tp_engine.kernels.runtime.cpu.workspace import (
    CHUNK,
    INT16_HEADER_WORDS,
    INT16_SPAN,
    ROW_ALIGNMENT,
    WORD_BYTES,
    becomes_int8,
    integer_row_bytes,
)
from tp_engine.quantization.formats import FLOAT32

# This many items of each row are transposed at a time, so that their destination stays in the cache.
TRANSPOSED_ITEMS = 512
WORDS_PER_TASK = 2**16
SPAN_WORDS = INT16_HEADER_WORDS + INT16_SPAN // 2


class Size(NamedTuple):
    """The size of an unpacked matrix."""

    rows: int
    columns: int
    is_gated: bool


class Placement(NamedTuple):
    """Where a plane goes in each panel. Sizes count its items."""

    start: int
    blocks: int
    items: int  # The items of one row in one block.
    block_size: int


@subroutine
def _row_at(panel: int, place: int, rows: int, is_gated: bool) -> int:
    """Return the unpacked matrix's row for a place in a panel, or -1 if that place is zero padding."""
    if not is_gated:
        row = panel * PANEL + place
        return row if row < rows else -1
    row = panel * LANES + place % LANES
    return place // LANES * (rows // 2) + row if row < rows // 2 else -1


@Kernel
def _transpose(
    panel: int, _: Floats, plain: Stored, packed: Stored, rows: int, is_gated: bool, placement: Placement
) -> None:
    start, blocks, items, block_size = placement
    panel_start = packed + (panel * blocks * block_size + start)
    blocks_at_once = ceil_div(TRANSPOSED_ITEMS, items)
    for first_block in range(0, blocks, blocks_at_once):
        end_block = min(first_block + blocks_at_once, blocks)
        for place in range(PANEL):
            row = _row_at(panel, place, rows, is_gated)
            for item in range(items):
                source = plain + (row * blocks * items + item)
                target = panel_start + (item * PANEL + place)
                for block in range(first_block, end_block):
                    target[block * block_size] = source[block * items] if row >= 0 else 0


@instruction(types.void, Stored, int, Floats, Floats)
def _round_weights(b: Any, numbers: Typed, count: Any, factors: Any, out: Any) -> None:
    round_to_int16(b, numbers.address, numbers.kind.number_type, count, factors, out)


@Kernel
def _round_and_transpose(
    panel: int, scratch: Floats, plain: Stored, factors: Floats, packed: Floats, size: Size, words: int
) -> None:
    """Round one panel of 16-bit weights to int16, and pack it.

    A packed row has `words` words: for each span its scale, and then its pairs of int16.
    """
    for span in range(ceil_div(size.columns, INT16_SPAN)):
        first_column = span * INT16_SPAN
        for place in range(PANEL):
            row = _row_at(panel, place, size.rows, size.is_gated)
            rounded = scratch + place * SPAN_WORDS
            if row >= 0:
                count = min(INT16_SPAN, size.columns - first_column)
                _round_weights(
                    plain + (row * size.columns + first_column), count, factors + first_column, rounded
                )
            else:
                for word in range(SPAN_WORDS):
                    rounded[word] = 0
        target = packed + (panel * words + span * SPAN_WORDS) * PANEL
        for word in range(min(SPAN_WORDS, words - span * SPAN_WORDS)):
            for place in range(PANEL):
                target[word * PANEL + place] = scratch[place * SPAN_WORDS + word]


@Kernel
def _gather_bits(task: int, _: Floats, plain: Ints, out: Ints, words: int, bits: int) -> None:
    """Reorder each word of 1- or 2-bit fields, so that nibble j has the bits of columns j, j + 8 and so on.

    A shift and a mask then take four columns to four bytes, as they do from a word of nibbles.
    """
    for word in range(task * WORDS_PER_TASK, min((task + 1) * WORDS_PER_TASK, words)):
        source = plain[word]
        result = 0
        for place in range(32):  # The position of a bit in the source.
            column = place >> (bits - 1)
            in_nibble = (column >> 3) * bits + (place & (bits - 1))
            result |= ((source >> place) & 1) << (4 * (column & 7) + in_nibble)
        out[word] = result


@dataclass(frozen=True)
class Packer:
    """Packs matrices into a back end's memory, for tiles that have these dot products."""

    empty: Callable[[tuple[int, ...], torch.dtype], Tensor]
    run: Callable[[Launch], None]
    dots: Dots

    def stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        """Pack `count` matrices of one format and shape into a stack, one at a time."""
        stack = None
        for index, given in zip(range(count), matrices, strict=True):
            matrix = self._in_final_format(given)
            if stack is None:
                stack = self._allocate(matrix, count)
            self._fill(matrix, pick(stack, index))
        assert stack is not None
        return stack

    def overwrite(self, stack: Matrix, index: int, matrix: Matrix) -> None:
        self._fill(self._in_final_format(matrix), pick(stack, index))

    def _in_final_format(self, matrix: Matrix) -> Matrix:
        if self.dots.has_quads and becomes_int8(matrix.format, matrix.columns):
            return fp8.as_int8(matrix, self.run)
        return sort_columns(matrix)

    def _allocate(self, matrix: Matrix, count: int) -> Matrix:
        format = matrix.format
        rows = round_up(matrix.rows, ROW_ALIGNMENT)
        packing = packing_for(format, self.dots)
        block = packing.block
        tensors: dict[str, Any] = dict.fromkeys(block.sections)
        if format.group:
            row_bytes = matrix.columns // block.columns * block.size // PANEL
            tensors["data"] = self.empty((count, rows, row_bytes), torch.uint8)
        elif packing.is_integer:
            tensors["data"] = self.empty(
                (count, rows, integer_row_bytes(format, matrix.columns)), torch.uint8
            )
        else:
            tensors["data"] = self.empty((count, rows, matrix.columns), matrix.data.dtype)
        for name in matrix.planes.keys() - block.sections.keys():
            if name == "order":
                tensors[name] = self.empty((count, 1, matrix.columns), torch.int32)
            else:
                tensors[name] = self.empty((count, rows, 1), torch.float32)
        if packing.operands is Operands.INT16:
            tensors["column_scales"] = self.empty((count, round_up(matrix.columns, CHUNK)), torch.float32)
        if matrix.bias is not None:
            tensors["bias"] = self.empty((count, matrix.rows), torch.float32)
        return PackedMatrix(**(vars(matrix) | tensors), packing=packing)

    def _fill(self, matrix: Matrix, packed: Matrix) -> None:
        packing = packing_of(packed)
        for name, tensor in matrix.planes.items():
            plane = tensor.contiguous()
            if name == "order":
                packed.planes[name].copy_(plane)
            elif name not in packing.block.sections:
                block = packing_for(FLOAT32, NO_DOTS).block
                self._transpose(plane, packed.planes[name], block, "data", matrix.is_gated)
            elif packing.operands is Operands.INT16:
                self._round(plane, packed)
            else:
                plane = self._as_tiles_read(plane, name, packed)
                self._transpose(plane, packed.data, packing.block, name, matrix.is_gated)
        if matrix.bias is not None and packed.bias is not None:
            packed.bias.copy_(matrix.bias)

    def _as_tiles_read(self, plane: Tensor, name: str, packed: Matrix) -> Tensor:
        """Re-encode a plane's bits in the form that the tiles read fastest."""
        packing = packing_of(packed)
        format = packed.format
        if name == "high":
            return self._with_gathered_bits(plane, format.high_bits)
        if name == "data" and format.low_bits == 2:
            return self._with_gathered_bits(plane, format.low_bits)
        if name == "data" and format.bits == 4 and packing.has_multipliers:
            # Byte j of a word gets columns j and j + 4, so that its low nibbles are four neighbours.
            first, second = unpack_bits(plane, 4).unflatten(1, (-1, 2, 4)).unbind(2)
            return torch.flatten(first | (second << 4), 1)
        if name == "data" and format.codes == "int4" and not packing.is_integer:
            # With its top nibble in two's complement, a float tile need not mask a word to read that code.
            return plane.view(torch.int32) ^ -(2**31)
        if name != "data" or format.codes != "int8" or not packing.is_integer:
            return plane
        if padding := -packed.columns % packing.span:
            plane = torch.nn.functional.pad(plane, (0, padding))
        return plane.view(torch.uint8) ^ packing.middle  # Flipping the sign bit adds 128.

    def _round(self, plane: Tensor, packed: Matrix) -> None:
        kernel = _round_and_transpose.reading(Numbers(packed.format.codes))
        size = Size(packed.rows, packed.columns, packed.is_gated)
        words = packed.data.shape[1] // WORD_BYTES
        scales = column_scales_of(packed)
        assert scales is not None
        scales.fill_(1)[: packed.columns] = balance.column_scales(plane)
        factors = 1 / scales
        panels = len(packed.data) // PANEL
        self.run(kernel(panels, plain=plane, factors=factors, packed=packed.data, size=size, words=words))

    def _transpose(self, plane: Tensor, packed: Tensor, block: Block, name: str, is_gated: bool) -> None:
        """Lay a contiguous plane out in its section of each block. Rows beyond the plane's become zero."""
        section = block.sections[name]
        item_bytes = section.item_bytes
        placement = Placement(
            start=section.start // item_bytes,
            blocks=plane.shape[1] * plane.itemsize // (section.items * item_bytes),
            items=section.items,
            block_size=block.size // item_bytes,
        )
        element = types.Integer.from_bitwidth(8 * item_bytes, signed=False)
        kernel = _transpose.reading(types.CPointer(element))
        panels = len(packed) // PANEL
        self.run(
            kernel(
                panels, plain=plane, packed=packed, rows=len(plane), is_gated=is_gated, placement=placement
            )
        )

    def _with_gathered_bits(self, plane: Tensor, bits: int) -> Tensor:
        out = torch.empty_like(plane)
        words = plane.numel() // WORD_BYTES
        self.run(_gather_bits(ceil_div(words, WORDS_PER_TASK), plain=plane, out=out, words=words, bits=bits))
        return out


def pick(stack: Matrix, index: int) -> Matrix:
    """Return one matrix of a packed stack. Unlike `of_stack`, this also picks its column scales."""
    scales = column_scales_of(stack)
    picked: dict[str, Any] = {"column_scales": None if scales is None else scales[index]}
    return replace(of_stack(stack, index), **picked)
