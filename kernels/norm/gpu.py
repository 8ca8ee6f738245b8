"""The Triton kernels of RMSNorm and the elementwise operations, on activations [tokens, width].

An RMSNorm whose columns are sharded across ranks takes two kernels: `square_sums` before the ranks add up
their sums, and `norm_by` afterwards.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import gate_times_up
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of, whole_rows
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target


class NormArguments(NamedTuple):
    """An RMSNorm of x + residual, as a kernel's argument. The residual may be None."""

    x: Rows
    weight: tl.tensor
    eps: tl.tensor
    residual: Rows


def norm_arguments(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> NormArguments:
    return NormArguments(rows_of(x), weight, float(eps), None if residual is None else rows_of(residual))  # type: ignore[arg-type]


@triton.jit
def add_and_normalize(
    norm: NormArguments, out: Rows, token: tl.tensor, column: tl.tensor, is_token: tl.tensor
) -> tl.tensor:
    """Store whole rows of the norm in `out`, and return them as they were stored, in float32.

    Past the last column they are 0.
    """
    mask = is_token & (column < norm.x.width)
    states = tl.load(norm.x.base + token * norm.x.stride + column, mask, other=0.0).to(tl.float32)
    if norm.residual is not None:
        residual_pointers = norm.residual.base + token * norm.residual.stride + column
        states += tl.load(residual_pointers, mask, other=0.0).to(tl.float32)
        rounded = states.to(norm.residual.base.dtype.element_ty)
        tl.store(residual_pointers, rounded, mask)
        states = rounded.to(tl.float32)
    states *= tl.rsqrt(tl.sum(states * states, 1) / norm.x.width + norm.eps)[:, None]
    states *= tl.load(norm.weight + column, column < norm.x.width, other=0.0)
    normed = states.to(out.base.dtype.element_ty)
    tl.store(out.base + token * out.stride + column, normed, mask)
    return normed.to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(norm: NormArguments, out: Rows, tokens: tl.tensor, TILE: tl.constexpr) -> None:
    wait_for_previous_kernel()
    token, column, _ = locate(out, tokens, TILE)
    add_and_normalize(norm, out, token, column, token < tokens)


def norm(target: Target, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None) -> None:
    """Fused residual add and RMSNorm: out = RMSNorm(x + residual) * weight, with weight [width].

    The sum is also stored in `residual`, if one is given. A program holds whole rows in registers, so each is
    read once and `out` may be `x`.
    """
    tile = whole_rows(x)
    norm_kernel[tile.grid(x)](
        norm=norm_arguments(x, weight, eps, residual),
        out=rows_of(out),
        tokens=x.shape[0],
        TILE=tile,
        num_warps=tile.warps,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["out", "out_stride", "tokens"])
def square_sums_kernel(
    x: Rows, out: tl.tensor, out_stride: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    token, column, mask = locate(x, tokens, TILE)
    inputs = tl.load(x.base + token * x.stride + column, mask, other=0.0).to(tl.float32)
    tl.store(out + token * out_stride, tl.sum(inputs * inputs, 1)[:, None], token < tokens)


def square_sums(target: Target, x: Tensor, out: Tensor) -> None:
    """The first half of an RMSNorm across ranks: out [tokens] is the sum of the squares of each row of x."""
    tile = whole_rows(x)
    square_sums_kernel[tile.grid(x)](
        x=rows_of(x),
        out=out,
        out_stride=out.stride(0),
        tokens=x.shape[0],
        TILE=tile,
        num_warps=tile.warps,
        launch_pdl=target.uses_pdl,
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
    wait_for_previous_kernel()
    token, column, mask = locate(x, tokens, TILE)
    pointers = x.base + token * x.stride + column
    mean_square = tl.load(square_sums + token * sum_stride, token < tokens, other=1.0) / whole_width
    states = tl.load(pointers, mask, other=0.0).to(tl.float32) * tl.rsqrt(mean_square + eps)
    tl.store(pointers, states * tl.load(weight + column, column < x.width), mask)


def norm_by(
    target: Target, x: Tensor, square_sums: Tensor, *, whole_width: int, weight: Tensor, eps: float
) -> None:
    """The second half of an RMSNorm across ranks: x *= weight / sqrt(square_sums / whole_width + eps)."""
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
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["tokens"])
def add_kernel(
    x: Rows, out: Rows, x_scale: tl.tensor, out_scale: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    token, column, mask = locate(x, tokens, TILE)
    pointers = out.base + token * out.stride + column
    addend = tl.load(x.base + token * x.stride + column, mask, other=0.0).to(tl.float32)
    total = tl.load(pointers, mask, other=0.0).to(tl.float32) + addend * x_scale
    tl.store(pointers, total * out_scale, mask)


def add(target: Target, x: Tensor, out: Tensor, *, x_scale: float, out_scale: float) -> None:
    """Scaled add in place: out = (out + x * x_scale) * out_scale."""
    tile = parts_of_rows(x)
    add_kernel[tile.grid(x)](
        x=rows_of(x),
        out=rows_of(out),
        x_scale=float(x_scale),
        out_scale=float(out_scale),
        tokens=x.shape[0],
        TILE=tile,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["tokens"])
def gate_kernel(
    gates: Rows,
    x: Rows,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ONE_GATE_PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token, column, mask = locate(x, tokens, TILE)
    if ONE_GATE_PER_ROW:
        gate = tl.load(gates.base + token * gates.stride, token < tokens, other=0.0)
    else:
        gate = tl.load(gates.base + token * gates.stride + column, mask, other=0.0)
    pointers = x.base + token * x.stride + column
    inputs = tl.load(pointers, mask, other=0.0).to(tl.float32)
    gate = gate.to(tl.float32)
    if ACTIVATION == "relu":
        gated = inputs * tl.where(gate < 0, 0.0, gate)
    else:
        gated = gate_times_up(gate, inputs, ACTIVATION, LIMIT)
    tl.store(pointers, gated, mask)


def gate(target: Target, gates: Tensor, activation: str, x: Tensor, limit: float = 0.0) -> None:
    """Gate in place: x *= activation(gates), where `gates` has the shape of x or is [tokens, 1]."""
    tile = parts_of_rows(x)
    gate_kernel[tile.grid(x)](
        gates=rows_of(gates),
        x=rows_of(x),
        tokens=x.shape[0],
        ACTIVATION=activation,
        LIMIT=float(limit),
        ONE_GATE_PER_ROW=gates.shape[1] == 1,
        TILE=tile,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["positions", "interval", "tokens"])
def scale_by_position_kernel(
    x: Rows, positions: tl.tensor, beta: tl.tensor, interval: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    token, column, mask = locate(x, tokens, TILE)
    intervals = tl.load(positions + token, token < tokens, other=0) // interval
    pointers = x.base + token * x.stride + column
    inputs = tl.load(pointers, mask, other=0.0).to(tl.float32)
    tl.store(pointers, inputs * (1 + beta * tl.log(1 + intervals.to(tl.float32))), mask)


def scale_by_position(target: Target, x: Tensor, positions: Tensor, beta: float, interval: int) -> None:
    """Scale each row in place by 1 + beta * ln(1 + position // interval)."""
    tile = parts_of_rows(x)
    scale_by_position_kernel[tile.grid(x)](
        x=rows_of(x),
        positions=positions,
        beta=float(beta),
        interval=interval,
        tokens=x.shape[0],
        TILE=tile,
        launch_pdl=target.uses_pdl,
    )
