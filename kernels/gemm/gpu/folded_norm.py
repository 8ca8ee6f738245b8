"""A residual add and RMSNorm that is folded into the epilogues of the GEMMs on both sides of it.

RMSNorm(h) @ W.T equals ((h * weight) @ W.T) / rms(h), so the division can wait until after the next GEMM.

1. The projection that ends a block adds each output tile to the residual h, and stores h * weight as the next
   input. It also stores the tile's sum of squares for each token. No other thread block touches that tile.
2. The GEMM that begins the next block adds up those sums in a fixed order, and scales its accumulator.

Neither main loop changes. h * weight is not normalized, so it needs a type with float32's range.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.gemm.gpu.epilogue import Output, store_tile
from tp_engine.kernels.runtime.gpu.arrivals import load_part
from tp_engine.kernels.runtime.gpu.row_tiles import Rows
from tp_engine.kernels.runtime.gpu.workspace import SMALL_BATCH

SQUARES_STRIDE = tl.constexpr(SMALL_BATCH)  # It does not follow the step, so that no variant does either.
SQUARES_AT_ONCE = tl.constexpr(512)  # The sums that a warp loads at once, which is 16 for each thread.


class ResidualAdd(NamedTuple):
    """The first half of a folded norm, as an argument of the GEMM before it."""

    residual: Rows
    weight: tl.tensor  # [hidden] float32
    squares: tl.tensor  # [tiles of the hidden size, SQUARES_STRIDE] float32


class RmsScale(NamedTuple):
    """The second half of a folded norm, as an argument of a GEMM after it."""

    squares: tl.tensor  # As `ResidualAdd` has left them.
    tiles: tl.tensor
    hidden: tl.tensor
    eps: tl.tensor


@triton.jit
def add_and_store(
    add: ResidualAdd, out: Output, update: tl.tensor, tile: tl.tensor, token: tl.tensor, live: tl.tensor
) -> None:
    """Add a finished tile [tokens, rows] to the residual, and store the weighted sum in `out`.

    The update and the sum are rounded as they are when the norm is a launch of its own.
    """
    dtype: tl.constexpr = add.residual.base.dtype.element_ty
    column = tile * update.shape[1] + tl.arange(0, update.shape[1])[None, :]
    exists = live[:, None] & (column < out.width)
    place = add.residual.base + token[:, None] * add.residual.stride + column
    total = (update.to(dtype).to(tl.float32) + tl.load(place, exists, other=0.0).to(tl.float32)).to(dtype)
    tl.debug_barrier()  # The compiler may give an element's load and its store to different threads.
    tl.store(place, total, exists)
    states = tl.where(exists, total.to(tl.float32), 0.0)
    store_tile(out, states * tl.load(add.weight + column, column < out.width, other=0.0), tile, token, live)
    tl.store(add.squares + tile * SQUARES_STRIDE + token, tl.sum(states * states, 1), live)


@triton.jit
def inverse_rms(scale: RmsScale, token: tl.tensor, live: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Return 1 / rms of these tokens' hidden states, as float32 [tokens]."""
    AT_ONCE: tl.constexpr = SQUARES_AT_ONCE * WARPS // token.shape[0]
    sums = tl.full([AT_ONCE, token.shape[0]], 0.0, tl.float32)
    for start in range(0, scale.tiles, AT_ONCE):
        tile = start + tl.arange(0, AT_ONCE)[:, None]
        place = scale.squares + tile * SQUARES_STRIDE + token[None, :]
        sums += load_part(place, (tile < scale.tiles) & live[None, :], other=0.0)
    return tl.rsqrt(tl.sum(sums, 0) / scale.hidden + scale.eps)
