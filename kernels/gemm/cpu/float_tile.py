"""The CPU's float32 GEMM tile. Each output is one chain of fused multiply-adds along K."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.dots import Int16Pairs
from tp_engine.kernels.gemm.cpu.inputs import group_sums
from tp_engine.kernels.gemm.cpu.panels import PANEL, Packed
from tp_engine.kernels.gemm.cpu.readers import GroupReader, turn_columns
from tp_engine.kernels.gemm.cpu.tile import (
    LINE_BYTES,
    PREFETCHES_IN_ORDER,
    REGISTERS,
    STREAMS,
    NextPage,
    NextPanels,
    Operand,
    Shape,
    Sums,
    Tile,
)
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I64,
    LANES,
    WORDS,
    Floats,
    Rows,
    Stored,
    Typed,
    call,
    divide_up,
    every,
    fused,
    instruction,
    offset,
    read,
    split,
    spread,
    write,
)
from tp_engine.kernels.runtime.cpu.number_types import decode, decode_fp8
from tp_engine.quantization.formats import ITEM_BYTES

THIN_ROWS = 2  # Up to this many rows, a tile is bound by memory alone.
LIGHT_ROWS = 4  # With AVX-512, the hardware prefetches best for up to this many rows.
PREFETCH_COLUMNS = 4  # In a format with groups, there is one prefetch for this many columns.


class FloatTile(Tile):
    """A tile that widens each stored number or code to float32 as it goes."""

    def emit(self, rows: int, panels: int) -> None:
        b = self.b
        self._prefetched = cgutils.alloca_once_value(b, I64(0))
        if isinstance(self.ahead, NextPanels):
            self._pace = divide_up(b, self.ahead.size, self.shape.depth)  # Bytes for each step along K.
        else:
            self._pace = self.ahead.pace
        sums = self._variables([every(FLOATS, 0.0)] * rows, panels)
        outputs = [
            (variable, offset(b, self.c.data, (row, self.c.stride), (place, LANES)))
            for row, variables in enumerate(sums)
            for place, variable in enumerate(variables)
        ]
        with b.if_then(self.carry):
            for variable, address in outputs:
                b.store(read(b, address, FLOATS), variable)
        if isinstance(self.operand.data.kind, Packed):
            self._add_groups(sums, panels)
        else:
            self._add_numbers(sums, panels)
        for variable, address in outputs:
            write(b, address, b.load(variable))

    def _prefetches_panels(self, rows: int) -> bool:
        return super()._prefetches_panels(rows) and not (PREFETCHES_IN_ORDER and rows <= LIGHT_ROWS)

    def _add_numbers(self, sums: Sums, panels: int) -> None:
        b = self.b
        with self._loop(self.shape.depth) as k:
            self._prefetch(len(sums), panels, steps=1)
            self._add(sums, k, [partial(self._decode, panel, k) for panel in range(panels)])
        with b.if_then(b.not_(self.carry)):
            for variables in sums:
                for low, high in zip(variables[::2], variables[1::2], strict=True):
                    ordered = _in_order(b, self.operand.data, b.load(low), b.load(high))
                    b.store(ordered[0], low)
                    b.store(ordered[1], high)

    def _decode(self, panel: int, k: Any) -> list[Any]:
        b = self.b
        number_type = self.operand.data.kind.number_type
        address = offset(b, self._panel(panel), (k, self.operand.depth_stride))
        if number_type == "fp8":
            return split(b, decode_fp8(b, address, PANEL))
        if number_type != "bfloat16":
            return [decode(b, offset(b, address, (half, LANES)), number_type) for half in (0, 1)]
        # One shift and one mask widen the even and the odd columns; `_in_order` undoes the split.
        words = read(b, address, WORDS)
        even = b.shl(words, every(WORDS, 16))
        odd = b.and_(words, every(WORDS, -65536))
        return [b.bitcast(even, FLOATS), b.bitcast(odd, FLOATS)]

    def _add_groups(self, sums: Sums, panels: int) -> None:
        """Multiply group-quantized weights by rows from `prepare_inputs`.

        Each group is summed separately, and then scaled.
        """
        b = self.b
        packing = self.operand.data.kind.packing
        format = packing.format
        with cgutils.for_range(b, b.udiv(self.shape.depth, I64(format.group))) as group:
            readers = [GroupReader(b, packing, self._panel(panel), group.index) for panel in range(panels)]
            row_sums = [
                group_sums(b, self._row(row), self.shape.depth, group.index) for row in range(len(sums))
            ]
            parts = self._variables([spread(b, b.load(start)) for start, _ in row_sums], panels)
            self._add_codes(parts, readers)
            for place in range(2 * panels):
                reader = readers[place // 2]
                scale = reader.scale(place % 2)
                shift = reader.shift(place % 2, scale) if format.offsets else None
                for row, (_, input_sum) in enumerate(row_sums):
                    total = fused(b, b.load(parts[row][place]), scale, b.load(sums[row][place]))
                    if shift is not None:
                        total = fused(b, spread(b, b.load(input_sum)), shift, total)
                    b.store(total, sums[row][place])

    def _add_codes(self, parts: Sums, readers: list[GroupReader]) -> None:
        b = self.b
        format = readers[0].format
        stretch = math.gcd(format.group, 32)  # Columns between two bursts of prefetches.
        turns = stretch // turn_columns(format)
        with self._loop(I64(format.group // stretch)) as stretches_done:
            for _ in range(stretch // PREFETCH_COLUMNS):
                self._prefetch(len(parts), len(readers), steps=PREFETCH_COLUMNS)
            with self._loop(I64(turns)) as turns_done:
                self._add_turn(parts, readers, b.add(b.mul(stretches_done, I64(turns)), turns_done))

    def _add_turn(self, parts: Sums, readers: list[GroupReader], turn: Any) -> None:
        b = self.b
        format = readers[0].format
        start = b.add(b.mul(readers[0].group, I64(format.group)), b.mul(turn, I64(turn_columns(format))))
        panels = [reader.columns(turn) for reader in readers]
        for place, column in enumerate(zip(*panels, strict=True)):
            self._add(parts, b.add(start, I64(place)), column)
            self._forget()

    def _add(self, sums: Sums, k: Any, panels: Sequence[Callable[[], list[Any]]]) -> None:
        """Emit one step along K. Each of `panels` emits its two vectors."""
        b = self.b
        is_crowded = len(sums) > THIN_ROWS and 2 * (len(sums) + 1) * len(panels) + 2 > REGISTERS
        together = 1 if is_crowded else len(panels)
        for first in range(0, len(panels), together):
            vectors = [vector for panel in panels[first : first + together] for vector in panel()]
            for row, variables in enumerate(sums):
                x = spread(b, b.load(offset(b, self._row(row), (k, 1))))
                for variable, vector in zip(variables[2 * first :], vectors, strict=False):
                    b.store(self._multiply_add(x, vector, b.load(variable)), variable)
            if is_crowded:
                self._forget()

    def _multiply_add(self, x: Any, vector: Any, total: Any) -> Any:
        return fused(self.b, x, vector, total)

    def _forget(self) -> None:
        """Make LLVM read again what it has read: there are loads to spare, and no registers."""
        self.b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _row(self, row: int) -> Any:
        return offset(self.b, self.a.data, (row, self.a.stride))

    def _prefetch(self, rows: int, panels: int, steps: int) -> None:
        if isinstance(self.ahead, NextPage):
            self._prefetch_page(self.ahead, panels)
            return
        if not self._prefetches_panels(rows):
            return
        b = self.b
        done = b.load(self._prefetched)
        for panel in range(panels):
            self._fetch(offset(b, self.ahead.data.address, (panel, self.operand.panel_stride)), done)
        advance = b.mul(self._pace, I64(steps))
        # Take the parts of the share in turn, as STREAMS streams, wrapping around at its end.
        share = b.mul(self.shape.depth, self._pace)
        following = b.add(done, divide_up(b, b.add(share, advance), I64(STREAMS)))
        b.store(call(b, "llvm.umin.i64", I64, following, b.sub(following, share)), self._prefetched)

    def _prefetch_page(self, ahead: NextPage, panels: int) -> None:
        """Prefetch once for each cache line that a step reads."""
        b = self.b
        step_bytes = panels * PANEL * ITEM_BYTES[self.operand.data.kind.number_type]
        lines = math.ceil(step_bytes / LINE_BYTES)
        done = b.load(self._prefetched)
        for line in range(lines):
            self._fetch(ahead.data, b.add(done, b.udiv(b.mul(self._pace, I64(line)), I64(lines))))
        b.store(b.add(done, self._pace), self._prefetched)


class PairTile(FloatTile):
    """A tile for an int16 KV page. It moves words as a float tile does, and its sums in c are int32."""

    def _multiply_add(self, x: Any, vector: Any, total: Any) -> Any:
        b = self.b
        words = (b.bitcast(operand, WORDS) for operand in (total, vector, x))
        return b.bitcast(self.operand.data.kind.dots.add_pairs(b, *words), FLOATS)


def _in_order(b: Any, operand: Typed, low: Any, high: Any) -> list[Any]:
    if operand.kind.number_type != "bfloat16":
        return [low, high]
    order = [column // 2 + column % 2 * LANES for column in range(PANEL)]
    return [b.shuffle_vector(low, high, WORDS(half)) for half in (order[:LANES], order[LANES:])]


@instruction(types.void, Floats, Stored)
def put_in_order(b: Any, sums: Any, operand: Typed) -> None:
    """Restore the column order of one panel of sums, after tiles have accumulated it with `carry`.

    Only a bfloat16 operand leaves them out of order, with the even columns first.
    """
    addresses = [sums, offset(b, sums, (LANES, 1))]
    ordered = _in_order(b, operand, *(read(b, address, FLOATS) for address in addresses))
    for address, value in zip(addresses, ordered, strict=True):
        write(b, address, value)


@instruction(types.void, Shape, Rows, Operand, Rows, NextPage, bool)
def multiply_page(b: Any, shape: Shape, a: Rows, page: Operand, c: Rows, ahead: NextPage, carry: Any) -> None:
    """Multiply rows of `a` by one page of keys or values. With `carry`, add the result to `c`."""
    tile = PairTile if isinstance(page.data.kind, Int16Pairs) else FloatTile
    tile(b, shape, a, page, c, ahead, carry).emit_all()
