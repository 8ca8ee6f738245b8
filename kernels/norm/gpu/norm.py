"""Residual add and RMSNorm in one pass. x, residual and out are [tokens, width]; weight is [width].

A program holds whole rows in registers, so each is read once and `out` may be `x`.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, rows_of, whole_rows
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(
    x: Rows,
    residual: Rows,
    out: Rows,
    weight: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    token, column, live = locate(x, tokens, TILE)
    states = tl.load(x.base + token * x.stride + column, live, other=0.0).to(tl.float32)
    if residual is not None:
        stream = residual.base + token * residual.stride + column
        states += tl.load(stream, live, other=0.0).to(tl.float32)
        rounded = states.to(residual.base.dtype.element_ty)
        tl.store(stream, rounded, live)
        states = rounded.to(tl.float32)
    states *= tl.rsqrt(tl.sum(states * states, 1) / x.width + eps)[:, None]
    states *= tl.load(weight + column, column < x.width)
    tl.store(out.base + token * out.stride + column, states, live)


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None) -> None:
    tile = whole_rows(x)
    norm_kernel[tile.grid(x)](
        x=rows_of(x),
        residual=None if residual is None else rows_of(residual),
        out=rows_of(out),
        weight=weight,
        eps=float(eps),
        tokens=x.shape[0],
        TILE=tile,
        num_warps=tile.warps,
        maxnreg=ROW_KERNEL_REGISTERS,
    )
