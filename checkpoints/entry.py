"""Lazy handles to the tensors in a model's files.

Slicing or reshaping one reads nothing and needs no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tp_engine.quantization.formats import WeightFormat

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from tp_engine.checkpoints.quantized.codecs import Block

Rows = slice | list[int]


@dataclass(frozen=True)
class Entry:
    """A lazily loaded tensor, or a view of one."""

    name: str  # In the file.
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], "Tensor"]  # A view of the mapped file.
    # Reads the whole tensor without torch, if numpy has its type.
    peek: Callable[[], "NDArray[Any]"] | None = None

    def item(self, index: int) -> "Entry":
        """Return a view of `tensor[index]`."""
        return self._view(self.shape[1:], lambda tensor: tensor[index])

    def rows(self, cut: Rows) -> "Entry":
        height = len(_row_indices(cut, self.shape[0]))
        return self._view((height, *self.shape[1:]), lambda tensor: tensor[cut])

    def transposed(self) -> "Entry":
        return self._view(self.shape[::-1], lambda tensor: tensor.T)

    def reshaped(self, shape: tuple[int, ...]) -> "Entry":
        return self._view(shape, lambda tensor: tensor.reshape(shape))

    def as_unsigned(self) -> "Entry":
        """Return a view of an int8 tensor's bytes as uint8."""

        def load() -> "Tensor":
            import torch

            return self.load().view(torch.uint8)

        return Entry(self.name, self.shape, "uint8", load)

    def _view(self, shape: tuple[int, ...], of_tensor: Callable[["Tensor"], "Tensor"]) -> "Entry":
        return Entry(self.name, shape, self.dtype, lambda: of_tensor(self.load()))


@dataclass(frozen=True)
class PackedEntry:
    """A lazily loaded matrix that must be repacked. Any slice is read as the planes of `format`."""

    name: str  # In the file.
    shape: tuple[int, int]
    format: WeightFormat
    # Takes rows and columns. The columns are whole units of the format, so the last may be padding.
    read: Callable[[range, range], "Block"]
    column_order: int = 0  # A hash of the act-order g_idx. Matrices can be fused only if theirs are equal.

    def rows(self, cut: Rows) -> "PackedEntry":
        numbers = _row_indices(cut, self.shape[0])

        def read(rows: range, columns: range) -> "Block":
            from tp_engine.checkpoints.quantized.codecs import cut_rows

            wanted = numbers[rows.start : rows.stop]
            top = min(wanted)
            block = self.read(range(top, max(wanted) + 1), columns)
            if isinstance(wanted, range):
                return cut_rows(block, self.format, slice(None, None, wanted.step))
            return cut_rows(block, self.format, [row - top for row in wanted])

        return replace(self, shape=(len(numbers), self.shape[1]), read=read)


AnyEntry = Entry | PackedEntry


def _row_indices(cut: Rows, height: int) -> range | list[int]:
    return range(height)[cut] if isinstance(cut, slice) else cut
