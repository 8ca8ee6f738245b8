"""The second half of an RMSNorm that spans ranks: x [tokens, columns] *= weight / sqrt(mean square + eps)."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of


@triton.jit(do_not_specialize=["square_sums", "sum_stride", "whole_width", "tokens"])
def norm_by_kernel(
    x: Rows,
    square_sums: tl.tensor,
    sum_stride: tl.tensor,
    whole_width: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    token, column, live = locate(x, tokens, TILE)
    place = x.base + token * x.stride + column
    mean_square = tl.load(square_sums + token * sum_stride, token < tokens, other=1.0) / whole_width
    states = tl.load(place, live, other=0.0).to(tl.float32) * tl.rsqrt(mean_square + eps)
    tl.store(place, states * tl.load(weight + column, column < x.width), live)


def norm_by(x: Tensor, square_sums: Tensor, *, whole_width: int, weight: Tensor, eps: float) -> None:
    tile = parts_of_rows(x)
    norm_by_kernel[tile.grid(x)](
        x=rows_of(x),
        square_sums=square_sums,
        sum_stride=square_sums.stride(0),
        whole_width=whole_width,
        weight=weight,
        eps=float(eps),
        tokens=x.shape[0],
        TILE=tile,
    )
