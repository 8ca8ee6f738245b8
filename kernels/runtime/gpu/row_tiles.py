"""Tiling for the elementwise and row-wise kernels, which pass once over activations [tokens, width]."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2

TILE_ELEMENTS = 1024


class Rows(NamedTuple):
    """Activations as a kernel's argument. Triton specialises on every field, so none is the token count."""

    base: tl.tensor
    stride: tl.tensor
    width: tl.tensor


class RowTile(NamedTuple):
    """The part of the activations that one thread block handles."""

    tokens: int
    width: int

    @property
    def warps(self) -> int:
        return min(16, max(4, self.width // 512))

    def grid(self, x: Tensor) -> tuple[int, int]:
        return cdiv(x.shape[0], self.tokens), cdiv(x.shape[1], self.width)


def rows_of(x: Tensor) -> Rows:
    return Rows(base=x, stride=x.stride(0), width=x.shape[1])


def whole_rows(x: Tensor) -> RowTile:
    """Return a tile of whole rows, for a kernel that reduces along each row."""
    width = next_power_of_2(x.shape[1])
    return RowTile(tokens=max(1, TILE_ELEMENTS // width), width=width)


def parts_of_rows(x: Tensor) -> RowTile:
    """Return a tile that may cover part of a row, for an elementwise kernel."""
    width = min(TILE_ELEMENTS, next_power_of_2(x.shape[1]))
    return RowTile(tokens=TILE_ELEMENTS // width, width=width)


@triton.jit
def locate(x: Rows, tokens: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this thread block's tokens [tokens, 1] and columns [1, width], and its bounds mask."""
    token = (tl.program_id(0) * TILE.tokens + tl.arange(0, TILE.tokens))[:, None].to(tl.int64)
    column = tl.program_id(1) * TILE.width + tl.arange(0, TILE.width)[None, :]
    return token, column, (token < tokens) & (column < x.width)
