"""The Triton kernels of RMSNorm and the elementwise operations, on activations [tokens, width].

An RMSNorm whose columns are sharded across ranks takes two kernels: `square_sums` before the ranks add up
their sums, and `norm_by` afterwards.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import activate
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of, whole_rows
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


@triton.jit(do_not_specialize=["tokens"])
def gate_kernel(
    gates: Rows,
    x: Rows,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    ONE_GATE_A_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column, live = locate(x, tokens, TILE)
    if ONE_GATE_A_ROW:
        gate = tl.load(gates.base + token * gates.stride, token < tokens, other=0.0)
    else:
        gate = tl.load(gates.base + token * gates.stride + column, live, other=0.0)
    place = x.base + token * x.stride + column
    inputs = tl.load(place, live, other=0.0).to(tl.float32)
    tl.store(place, inputs * activate(gate.to(tl.float32), ACTIVATION), live)


def gate(gates: Tensor, activation: str, x: Tensor) -> None:
    tile = parts_of_rows(x)
    gate_kernel[tile.grid(x)](
        gates=rows_of(gates),
        x=rows_of(x),
        tokens=x.shape[0],
        ACTIVATION=activation,
        ONE_GATE_A_ROW=gates.shape[1] == 1,
        TILE=tile,
    )
