"""LLVM IR that reads one span of a panel for an integer tile."""

from dataclasses import dataclass
from typing import Any

from tp_engine.kernels.gemm.cpu.groups import GroupReader
from tp_engine.kernels.gemm.cpu.panels import PANEL, Operands, Packing
from tp_engine.kernels.runtime.cpu.intrinsics import FLOATS, I64, LANES, WORDS, offset, read
from tp_engine.kernels.runtime.cpu.workspace import WORD_BYTES


@dataclass(frozen=True)
class SpanReader:
    """A panel's rows are two vectors, and `half` picks one."""

    b: Any
    packing: Packing
    panel: Any  # Its address.
    span: Any  # Its index along the columns.
    is_crowded: bool = False  # The tile has no register for a constant.

    def codes(self, half: int, first_step: Any, steps_on: int) -> Any:
        """A word for each row: the pair or the quad that one of the span's steps takes."""
        b = self.b
        packing = self.packing
        if packing.operands is Operands.INT16:
            return read(b, self._rounded_word(half, b.add(first_step, I64(1 + steps_on))), WORDS)
        step = b.add(first_step, b.mul(self._span_in_group, I64(packing.steps)))
        if packing.format.bits < 8:  # A word of nibbles serves two steps.
            turn = b.add(b.udiv(step, I64(2)), I64(steps_on // 2))
            return self._group.word(half, turn, steps_on % 2)
        step = b.add(step, I64(steps_on))
        if packing.format.group:
            return read(b, self._group.address("data", half, step), WORDS)
        return read(b, offset(b, self.panel, (step, PANEL * WORD_BYTES), (half, LANES * WORD_BYTES)), WORDS)

    def scale(self, half: int) -> Any:
        """None if the only scales are the rows'."""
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
        return GroupReader(self.b, self.packing, self.panel, group, self.is_crowded)
