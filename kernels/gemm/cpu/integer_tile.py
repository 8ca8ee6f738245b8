"""The CPU's integer GEMM tile, which multiplies the rounded inputs from inputs.py.

The products over a span are summed exactly, in registers. Then that sum is scaled and added to c, in float32:

    c += (sum * the inputs' scale + start) * the weights' scale + total * shift

The inputs are [spans, rows, words of a span], so that a tile reads them through one pointer, as one stream.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any

from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.dots import ZEROS, Avx2
from tp_engine.kernels.gemm.cpu.inputs import SCALE, START, TOTAL
from tp_engine.kernels.gemm.cpu.panels import PANEL, Operands, Packing
from tp_engine.kernels.gemm.cpu.readers import SpanReader
from tp_engine.kernels.gemm.cpu.tile import (
    LINE_BYTES,
    PREFETCHES_IN_ORDER,
    REGISTERS,
    STREAMS,
    NextPanels,
    Sums,
    Tile,
)
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I32,
    I64,
    LANES,
    call,
    divide_up,
    every,
    fused,
    offset,
    read,
    spread,
    write,
)
from tp_engine.kernels.runtime.cpu.workspace import INT16_TURN

WORKING_REGISTERS = 4  # Two of codes, one of inputs and one of products.


class IntegerTile(Tile):
    """A tile whose every step takes one word of each row's inputs: a pair of int16 or a quad of bytes."""

    @property
    def _packing(self) -> Packing:
        packing: Packing = self.operand.data.kind.packing
        return packing

    @property
    def _turn_columns(self) -> int:
        """The columns in one unrolled iteration, or turn, of the loop along K."""
        return INT16_TURN if self._packing.operands is Operands.INT16 else self._packing.span

    def _prefetches_panels(self, rows: int) -> bool:
        """A block of more planes than codes and scales is read out of order, which confuses the hardware."""
        is_out_of_order = len(self._packing.block.sections) > 2
        return super()._prefetches_panels(rows) or (PREFETCHES_IN_ORDER and is_out_of_order)

    def emit(self, rows: int, panels: int) -> None:
        b = self.b
        packing = self._packing
        self._plan_prefetches(panels)
        for row in range(rows):
            for place in range(2 * panels):
                write(b, self._sum_at(row, place, panels), every(FLOATS, 0.0))

        is_crowded = 2 * rows * panels + WORKING_REGISTERS >= REGISTERS
        with self._loop(divide_up(b, self.shape.depth, I64(packing.span))) as span:
            readers = [
                SpanReader(b, packing, self._panel(panel), span, is_crowded=is_crowded)
                for panel in range(panels)
            ]
            first_row = offset(b, self.a.data, (span, rows * packing.span_words))
            inputs = [offset(b, first_row, (row, packing.span_words)) for row in range(rows)]
            sums = self._sum_span(readers, inputs, span)
            self._add_scaled(sums, readers, inputs)

    def _sum_span(self, readers: list[SpanReader], inputs: list[Any], span: Any) -> Sums:
        b = self.b
        packing = self._packing
        if packing.operands is Operands.INT8:
            sums = [[ZEROS] * (2 * len(readers)) for _ in inputs]
            self._turn(sums, readers, inputs, I64(0), packing.steps)
            return sums

        columns_left = b.sub(self.shape.depth, b.mul(span, I64(packing.span)))
        columns = call(b, "llvm.umin.i64", I64, columns_left, I64(packing.span))
        steps = INT16_TURN // packing.operands.value
        variables = self._variables([ZEROS] * len(inputs), len(readers))
        turns = divide_up(b, columns, I64(INT16_TURN))
        b.assume(b.icmp_signed(">", turns, I64(0)))
        with self._loop(turns) as turn:
            sums = [list(map(b.load, row)) for row in variables]
            self._turn(sums, readers, inputs, b.mul(turn, I64(steps)), steps)
            for value, variable in zip(chain(*sums), chain(*variables), strict=True):
                b.store(value, variable)
        return [list(map(b.load, row)) for row in variables]

    def _turn(self, sums: Sums, readers: list[SpanReader], inputs: list[Any], first: Any, steps: int) -> None:
        """Add some steps to the sums, unrolled."""
        b = self.b
        count = self._rounds * len(self._streams) if self._prefetches_panels(len(sums)) else 0
        for step in range(steps):
            for prefetch in range(step * count // steps, (step + 1) * count // steps):
                self._prefetch(prefetch % len(self._streams))
            words = [offset(b, row, (self._packing.header_words + step, 1), (first, 1)) for row in inputs]
            broadcast: Callable[[int, int], Any] = partial(self._broadcast, words)
            if len(inputs) == 1:  # Then the panels share its register.
                broadcast = cache(broadcast)
            for panel, reader in enumerate(readers):
                self._step(sums, 2 * panel, partial(reader.codes, first_step=first, steps_on=step), broadcast)

    def _broadcast(self, words: list[Any], row: int, words_on: int) -> Any:
        return spread(self.b, read(self.b, offset(self.b, words[row], (words_on, 1)), I32))

    def _step(
        self, sums: Sums, place: int, codes_of: Callable[[int], Any], broadcast: Callable[[int, int], Any]
    ) -> None:
        """Emit one step for one panel, whose sums begin at `place`."""
        b = self.b
        packing = self._packing
        dots = packing.dots
        codes = [codes_of(half) for half in (0, 1)]
        for row, own_sums in enumerate(sums):
            inputs = broadcast(row, 0)
            if not packing.has_multipliers:
                add = dots.add_quads if packing.operands is Operands.INT8 else dots.add_pairs
                for half in (0, 1):
                    own_sums[place + half] = add(b, own_sums[place + half], codes[half], inputs)
                continue
            assert isinstance(dots, Avx2)
            if len(sums) * len(own_sums) + WORKING_REGISTERS == REGISTERS:
                codes[0] = codes_of(0)  # Load it again, since the multipliers took its register.
            pairs = [dots.pairs_of(b, vector, inputs) for vector in codes]
            multipliers = broadcast(row, packing.steps)
            for half in (0, 1):
                own_sums[place + half] = dots.add_pairs(b, own_sums[place + half], pairs[half], multipliers)

    def _add_scaled(self, sums: Sums, readers: list[SpanReader], inputs: list[Any]) -> None:
        b = self.b
        packing = self._packing
        for panel, reader in enumerate(readers):
            scales = [reader.scale(half) for half in (0, 1)]
            shifts = [reader.shift(half, scales[half]) for half in (0, 1) if packing.format.offsets]
            for row, variables in enumerate(sums):
                addresses = (offset(b, inputs[row], (word, 1)) for word in range(packing.header_words))
                header = [spread(b, b.load(address)) for address in addresses]
                for half, scale in enumerate(scales):
                    value = self._as_floats(variables[2 * panel + half], header)
                    address = self._sum_at(row, 2 * panel + half, len(readers))
                    total = read(b, address, FLOATS)
                    total = b.fadd(value, total) if scale is None else fused(b, value, scale, total)
                    if shifts:
                        total = fused(b, header[TOTAL], shifts[half], total)
                    write(b, address, total)

    def _as_floats(self, sums: Any, header: list[Any]) -> Any:
        """Convert a span's integer sums to the float32 sums of code * input."""
        b = self.b
        packing = self._packing
        if packing.operands is Operands.INT8 and not packing.has_multipliers:
            sums = packing.dots.total_of_quads(b, sums)
        sums = b.sitofp(sums, FLOATS)
        return fused(b, sums, header[SCALE], header[START]) if packing.middle else b.fmul(sums, header[SCALE])

    def _plan_prefetches(self, panels: int) -> None:
        """Cut the memory ahead of each panel into streams. A round prefetches once from each."""
        b = self.b
        assert isinstance(self.ahead, NextPanels)
        cuts = max(1, STREAMS // panels)
        stream_bytes = divide_up(b, self.ahead.size, I64(cuts))
        self._streams = [
            offset(b, self.ahead.data.address, (panel, self.operand.panel_stride), (cut, stream_bytes))
            for panel in range(panels)
            for cut in range(cuts)
        ]
        block = self._packing.block
        turn_bytes = self._turn_columns * block.size / block.columns
        self._rounds = math.ceil(turn_bytes / (cuts * LINE_BYTES))  # In a turn.
        turns = divide_up(b, self.shape.depth, I64(self._turn_columns))
        self._pace = divide_up(b, stream_bytes, b.mul(turns, I64(self._rounds)))
        self._prefetched = cgutils.alloca_once_value(b, I64(0))

    def _prefetch(self, stream: int) -> None:
        b = self.b
        done = b.load(self._prefetched)
        self._fetch(self._streams[stream], done)
        if stream == len(self._streams) - 1:
            b.store(b.add(done, self._pace), self._prefetched)

    def _sum_at(self, row: int, place: int, panels: int) -> Any:
        """Return the address of one of a row's vectors in c, whose rows lie end to end."""
        return offset(self.b, self.c.data, (row, panels * PANEL), (place, LANES))
