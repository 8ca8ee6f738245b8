"""The first half of an RMSNorm that spans ranks: out [tokens] sums the squares of x [tokens, width]."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, rows_of, whole_rows


@triton.jit(do_not_specialize=["out", "out_stride", "tokens"])
def square_sums_kernel(
    x: Rows, out: tl.tensor, out_stride: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    token, column, live = locate(x, tokens, TILE)
    inputs = tl.load(x.base + token * x.stride + column, live, other=0.0).to(tl.float32)
    tl.store(out + token * out_stride, tl.sum(inputs * inputs, 1)[:, None], token < tokens)


def square_sums(x: Tensor, out: Tensor) -> None:
    tile = whole_rows(x)
    square_sums_kernel[tile.grid(x)](
        x=rows_of(x), out=out, out_stride=out.stride(0), tokens=x.shape[0], TILE=tile, num_warps=tile.warps
    )
