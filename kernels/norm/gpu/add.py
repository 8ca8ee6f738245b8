"""out = (out + x * x_scale) * out_scale. Both are [tokens, width]."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of


@triton.jit(do_not_specialize=["tokens"])
def add_kernel(
    x: Rows, out: Rows, x_scale: tl.tensor, out_scale: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    token, column, live = locate(x, tokens, TILE)
    place = out.base + token * out.stride + column
    addend = tl.load(x.base + token * x.stride + column, live, other=0.0).to(tl.float32)
    total = tl.load(place, live, other=0.0).to(tl.float32) + addend * x_scale
    tl.store(place, total * out_scale, live)


def add(x: Tensor, out: Tensor, *, x_scale: float, out_scale: float) -> None:
    tile = parts_of_rows(x)
    add_kernel[tile.grid(x)](
        x=rows_of(x),
        out=rows_of(out),
        x_scale=float(x_scale),
        out_scale=float(out_scale),
        tokens=x.shape[0],
        TILE=tile,
    )
