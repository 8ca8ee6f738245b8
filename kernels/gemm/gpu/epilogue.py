"""The GEMM epilogue: per-row scales, bias and gated activation, applied to an accumulator [tokens, rows].

A gated tile interleaves gate and up rows, so that one accumulator holds both halves of each output. The
Triton GEMM and GEMV call `finish` themselves. The kernel here runs it after cuBLAS.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import cdiv, constant
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.target import Target

TILE_TOKENS = 4
TILE_WIDTH = 256


class Activation(NamedTuple):
    """A gated activation, which combines a gate with its up. `ops.Experts` has the formulas."""

    name: str
    limit: float = 0.0


class Output(NamedTuple):
    """A GEMM's result [tokens, width], as a kernel's argument."""

    base: tl.tensor
    stride: tl.tensor
    width: tl.tensor
    ACTIVATION: tl.constexpr  # A name, or None if the matrix is not gated.
    LIMIT: tl.constexpr


def output_of(out: Tensor, activation: Activation | None) -> Output:
    return Output(
        base=out,
        stride=out.stride(0),
        width=out.shape[1],
        ACTIVATION=constant(activation.name) if activation else None,
        LIMIT=constant(float(activation.limit) if activation else 0.0),
    )


@triton.jit
def tile_rows(tile: tl.tensor, out: Output, ROWS: tl.constexpr) -> tl.tensor:
    """Return the indices of a tile's weight rows.

    Past the last output its row repeats, so that the loads need no mask.
    """
    index = tile * ROWS + tl.arange(0, ROWS)
    if out.ACTIVATION is None:
        rows = tl.minimum(index, out.width - 1)
    else:
        gate_rows = tl.minimum(index // 2, out.width - 1)
        rows = gate_rows + index % 2 * out.width
    return rows


@triton.jit
def finish(
    sums: tl.tensor,  # [tokens, rows] float32
    rows: tl.tensor,  # From `tile_rows`.
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: Output,
) -> tl.tensor:
    """Apply the epilogue to a tile. There is an output for each row, or for each gate and up pair."""
    if row_scales is not None:
        sums *= tl.load(row_scales + rows)[None, :]
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[None, :]
    if out.ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums = gate_times_up(gate, up, out.ACTIVATION, out.LIMIT)
    return sums


@triton.jit
def gate_times_up(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Apply a gated activation in float32, after any clamps that it has."""
    if ACTIVATION == "clamped_swiglu" or ACTIVATION == "clamped_silu":
        # Unlike a minimum, a comparison lets a NaN through.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, up)
        up = tl.where(up < -LIMIT, -LIMIT, up)
    if ACTIVATION == "clamped_swiglu":
        up += 1
    return activate(gate, ACTIVATION) * up


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply an activation. Each is computed as x, or 1, times the sigmoid of some function of x."""
    if ACTIVATION == "gelu_tanh":  # 1 + tanh(y) = 2 * sigmoid(2 * y)
        logit = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    elif ACTIVATION == "clamped_swiglu":
        logit = 1.702 * x
    else:
        tl.static_assert(ACTIVATION == "silu" or ACTIVATION == "clamped_silu" or ACTIVATION == "sigmoid")
        logit = x
    numerator = tl.where(x != x, x, 1.0) if ACTIVATION == "sigmoid" else x  # The minimum would lose a NaN.
    return numerator / (1 + tl.exp(tl.minimum(-logit, 80.0)))


@triton.jit
def store_tile(out: Output, results: tl.tensor, tile: tl.tensor, token: tl.tensor, live: tl.tensor) -> None:
    """Store what `finish` gave, in the rows `token` of the output where they are `live`."""
    column = tile * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    place = out.base + token[:, None].to(tl.int64) * out.stride + column
    tl.store(place, results, live[:, None] & (column < out.width))


@triton.jit(do_not_specialize=["tokens"])
def epilogue_kernel(
    product: tl.tensor,
    product_stride: tl.tensor,
    bias: tl.tensor,
    out: Output,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    ROWS: tl.constexpr = WIDTH if out.ACTIVATION is None else 2 * WIDTH
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    tile = tl.program_id(1)
    column = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = (token[:, None] < tokens) & (column < out.width)
    source = product + token[:, None].to(tl.int64) * product_stride + column
    sums = tl.load(source, live, other=0.0)
    if out.ACTIVATION is not None:
        sums = tl.interleave(sums, tl.load(source + out.width, live, other=0.0))
    results = finish(sums.to(tl.float32), tile_rows(tile, out, ROWS), None, bias, out)
    store_tile(out, results, tile, token, token < tokens)


def epilogue(
    target: Target, product: Tensor, out: Tensor, *, bias: Tensor | None, activation: Activation | None
) -> None:
    """Apply the bias and the activation to cuBLAS's product. With no activation, `out` may be `product`."""
    tokens, width = out.shape
    epilogue_kernel[cdiv(tokens, TILE_TOKENS), cdiv(width, TILE_WIDTH)](
        product=product,
        product_stride=product.stride(0),
        bias=bias,
        out=output_of(out, activation),
        tokens=tokens,
        TOKENS=TILE_TOKENS,
        WIDTH=TILE_WIDTH,
        launch_pdl=target.uses_pdl,
    )
