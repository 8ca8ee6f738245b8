"""The register tile, or microkernel, of every GEMM on the CPU, including the two in attention.

    c[rows, panels * PANEL] (+)= a[rows, depth] @ operand[panels, depth, PANEL]

`depth` is K. This file has what all tiles share, and float_tile.py and integer_tile.py have the arithmetic.
In both, each output takes the same steps in the same order, whatever the tile's shape. That is why a row's
bits do not depend on the batch that it is in.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from tp_engine.kernels.runtime.cpu.intrinsics import (
    I8,
    I32,
    I64,
    LANES,
    Bytes,
    Rows,
    Stored,
    call,
    flatten,
    offset,
    unflatten,
)
from tp_engine.kernels.runtime.cpu.workspace import TILE_ROWS

REGISTERS = 2 * LANES
# The most panels for each count of rows: as many sums as fit in the registers.
WIDEST = (0, 4, 4, 2, 2, 2, 2) if LANES == 16 else (0, 4, 2, 2, 1, 1, 1)
LINE_BYTES = 64
# As timed on AMD's cores: one with AVX-512 reads memory fastest if each panel is prefetched in order. One
# with AVX2 does so if it prefetches four streams at once.
PREFETCHES_IN_ORDER = LANES == 16
STREAMS = 1 if PREFETCHES_IN_ORDER else 4

Sums = list[list[Any]]  # For each row, and for each of its vectors.


class Shape(NamedTuple):
    """The size of one tile. WIDEST gives the most panels for its rows, and `depth` is K."""

    rows: int
    panels: int
    depth: int


class Operand(NamedTuple):
    """A tile's right-hand operand: weights, keys or values. Strides count elements."""

    data: Stored
    depth_stride: int  # Formats with groups have their own.
    panel_stride: int


class NextPanels(NamedTuple):
    """The memory that a tile prefetches for its first panel.

    That of its other panels lies as far apart as the panels do.
    """

    data: Stored
    size: int  # The bytes to prefetch for each panel.


class NextPage(NamedTuple):
    """The memory that an attention tile prefetches, which is in the KV page after its own."""

    data: Bytes
    pace: int  # The bytes to prefetch for each step along K.


@dataclass
class Tile(ABC):
    """Emits the code of tiles. Its fields are LLVM values."""

    b: Any
    shape: Shape
    a: Rows
    operand: Operand
    c: Rows
    ahead: NextPanels | NextPage
    # For KV pages: whether to add to c, whose columns then await `put_in_order`.
    carry: Any = cgutils.false_bit

    @abstractmethod
    def emit(self, rows: int, panels: int) -> None:
        """Emit the tile of one shape."""

    def emit_all(self) -> None:
        """Emit a tile of each shape, and the switch that picks one at run time."""
        b = self.b
        end = b.append_basic_block()
        switch = b.switch(b.add(b.mul(self.shape.rows, I64(8)), self.shape.panels), end)
        for rows in range(1, TILE_ROWS + 1):
            for panels in range(1, WIDEST[rows] + 1):
                block = b.append_basic_block()
                switch.add_case(8 * rows + panels, block)
                b.position_at_end(block)
                if isinstance(self.ahead, NextPage):  # A page is too little work to pay for a call.
                    self.emit(rows, panels)
                else:
                    self._emit_apart(rows, panels)
                b.branch(end)
        b.position_at_end(end)

    def _emit_apart(self, rows: int, panels: int) -> None:
        """Emit a tile as a function of its own, so that the caller's values do not take its registers."""
        module = self.b.module
        arguments = (self.shape, self.a, self.operand, self.c, self.ahead)
        values = flatten(arguments)
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = ir.Function(module, kind, module.get_unique_name(f"tile_{rows}x{panels}"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        b = ir.IRBuilder(function.append_basic_block())
        shape, a, operand, c, ahead = unflatten(arguments, iter(function.args))
        type(self)(b, shape, a, operand, c, ahead, self.carry).emit(rows, panels)
        b.ret_void()
        self.b.call(function, values)

    @contextmanager
    def _loop(self, count: Any) -> Iterator[Any]:
        """Emit a loop along K that LLVM may not unroll, since most tiles would then run out of registers."""
        b = self.b
        with cgutils.for_range(b, count) as loop:
            yield loop.index
            last = b.block
        hint = ir.MDValue(b.module, [], name=str(len(b.module.metadata)))
        hint.operands = hint, b.module.add_metadata(["llvm.loop.unroll.disable"])
        last.terminator.set_metadata("llvm.loop", hint)

    def _variables(self, row_values: list[Any], panels: int) -> Sums:
        return [[cgutils.alloca_once_value(self.b, value) for _ in range(2 * panels)] for value in row_values]

    def _panel(self, panel: int) -> Any:
        return offset(self.b, self.operand.data.address, (panel, self.operand.panel_stride))

    def _prefetches_panels(self, rows: int) -> bool:
        """Whether to prefetch weights in software.

        A single row does so little work on its several long panels that the hardware prefetches them best.
        """
        return isinstance(self.ahead, NextPanels) and rows > 1

    def _fetch(self, start: Any, bytes_on: Any) -> None:
        b = self.b
        address = offset(b, b.bitcast(start, I8.as_pointer()), (bytes_on, 1))
        call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
