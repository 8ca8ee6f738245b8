"""The int16 tile on AVX2, where only two of a core's vector units multiply, and all of them add.

Winograd's inner product trades every other multiplication for an addition:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

Here 0 and 1 are a column in the first half of a turn and its partner in the second. The last two terms are in
the headers, summed over a span. A sum may wrap around on the way, but it ends as exactly the plain tile's.
"""

from typing import Any

from tp_engine.kernels.cpu.dots import Avx2
from tp_engine.kernels.cpu.integer_tile import IntegerTile
from tp_engine.kernels.cpu.intrinsics import I32, offset, read, spread
from tp_engine.kernels.cpu.panels import WINOGRAD_ROWS
from tp_engine.kernels.cpu.rounding import PARTNER_PRODUCTS
from tp_engine.kernels.cpu.span_reader import SpanReader
from tp_engine.kernels.cpu.tile import Sums


class WinogradTile(IntegerTile):
    """Shapes that are bound by memory, or that lack the registers, stay plain."""

    def _sum_span(self, readers: list[SpanReader], inputs: list[Any], span: Any) -> Sums:
        b = self.b
        sums = super()._sum_span(readers, inputs, span)
        if not _suits(len(inputs), len(readers)):
            return sums
        of_weights = [reader.header_word(half, PARTNER_PRODUCTS) for reader in readers for half in (0, 1)]
        for row, header in zip(sums, inputs, strict=True):
            of_inputs = spread(b, read(b, offset(b, header, (PARTNER_PRODUCTS, 1)), I32))
            row[:] = [b.sub(b.sub(total, of_inputs), own) for total, own in zip(row, of_weights, strict=True)]
        return sums

    def _turn(self, sums: Sums, readers: list[SpanReader], inputs: list[Any], first: Any, steps: int) -> None:
        if not _suits(len(inputs), len(readers)):
            super()._turn(sums, readers, inputs, first, steps)
            return
        b = self.b
        dots = self._packing.dots
        assert isinstance(dots, Avx2)
        partner = steps // 2  # How many steps on.
        for step in range(partner):
            self._prefetch_for(step, partner, len(inputs))
            words = self._words(inputs, first, step)
            for panel, reader in enumerate(readers):
                codes = [[reader.codes(half, first, step + on) for on in (0, partner)] for half in (0, 1)]
                for row, own_sums in enumerate(sums):
                    x0 = self._broadcast(words, row, 0)
                    x1 = self._broadcast(words, row, partner)
                    for place, (w0, w1) in enumerate(codes, start=2 * panel):
                        left = dots.sums_of_int16(b, x0, w1)
                        right = dots.sums_of_int16(b, x1, w0)
                        own_sums[place] = dots.add_pairs(b, own_sums[place], left, right)


def _suits(rows: int, panels: int) -> bool:
    return rows > 1 and rows * panels <= WINOGRAD_ROWS
