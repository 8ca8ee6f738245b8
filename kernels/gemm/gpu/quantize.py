"""Dynamic fp8 quantization of a GEMM's inputs, which may be fused with the work that produces them.

The inputs are scaled as the weights are: with one scale for each token if the weights have one for each row,
and otherwise with one for each token and group of columns. A fused launch first rounds its values to the
activations' type, so it gives the same codes as two separate launches.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, activate
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.norm.gpu import NormArguments, add_and_normalize, norm_arguments
from tp_engine.kernels.runtime.gpu.conversions import narrow
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import (
    TILE_ELEMENTS,
    Rows,
    RowTile,
    locate,
    parts_of_rows,
    rows_of,
    whole_rows,
)
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target

MAX_WIDTH = 16384  # The most columns that a thread block holds in registers. Any others are read twice.
FP8_MAX = tl.constexpr(448.0)
MIN_ABSMAX = tl.constexpr(1e-12)  # Not 0, so that a row of zeros has a scale.


class Fp8Inputs(NamedTuple):
    """A GEMM's inputs in fp8."""

    codes: Tensor  # [tokens, columns] float8_e4m3fn, contiguous
    scales: Tensor  # [groups or 1, tokens] float32, contiguous, which is the layout that cuBLAS reads


class Gating(NamedTuple):
    """A gated activation that has yet to be applied to a GEMM's product."""

    product: Tensor  # [tokens, 2 * width]: the gates, and then the ups
    activation: Activation

    def of_tokens(self, tokens: slice) -> "Gating":
        return self._replace(product=self.product[tokens])


@triton.jit(do_not_specialize=["scale_stride", "tokens"])
def quantize_kernel(
    x: Rows,
    norm: NormArguments,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,  # If set, each row of x is followed by as many ups, and x holds their gates.
    GROUP: tl.constexpr,
    CHUNKS: tl.constexpr,  # With one scale for each token, a row is this many tiles wide.
    TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token, column, live = locate(x, tokens, TILE)
    if norm is None:
        values = _load_inputs(x, token, column, live, ACTIVATION)
    else:
        values = add_and_normalize(norm, x, token, column, token < tokens)

    row_codes = codes + token * x.width
    if GROUP > 0:
        GROUPS: tl.constexpr = TILE.width // GROUP
        grouped = tl.reshape(values, [TILE.tokens, GROUPS, GROUP])
        scale = tl.maximum(tl.max(tl.abs(grouped), 2), MIN_ABSMAX) / FP8_MAX
        group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[None, :]
        tl.store(scales + group * scale_stride + token, scale, (token < tokens) & (group * GROUP < x.width))
        scaled = tl.reshape(grouped * (1 / scale)[:, :, None], [TILE.tokens, TILE.width])
        tl.store(row_codes + column, narrow(scaled, tl.uint8), live)
    else:
        absmax = tl.maximum(tl.max(tl.abs(values), 1), MIN_ABSMAX)
        for chunk in range(1, CHUNKS):
            later = column + chunk * TILE.width
            others = _load_inputs(x, token, later, live & (later < x.width), ACTIVATION)
            absmax = tl.maximum(absmax, tl.max(tl.abs(others), 1))
        scale = absmax[:, None] / FP8_MAX
        tl.store(scales + token, scale, token < tokens)
        tl.store(row_codes + column, narrow(values * (1 / scale), tl.uint8), live)
        for chunk in range(1, CHUNKS):
            later = column + chunk * TILE.width
            others = _load_inputs(x, token, later, live & (later < x.width), ACTIVATION)
            tl.store(row_codes + later, narrow(others * (1 / scale), tl.uint8), live & (later < x.width))


@triton.jit
def _load_inputs(
    x: Rows, token: tl.tensor, column: tl.tensor, live: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    place = x.base + token * x.stride + column
    values = tl.load(place, live, other=0.0)
    if ACTIVATION is not None:
        ups = tl.load(place + x.width, live, other=0.0).to(tl.float32)
        values = (activate(values.to(tl.float32), ACTIVATION) * ups).to(values.dtype)
    return values.to(tl.float32)


def quantize(
    target: Target,
    x: Tensor,
    scratch: Scratch,
    group: int,
    prologue: InputNorm | Gating | None = None,
    token_unit: int = 1,
) -> Fp8Inputs:
    """Quantize x [tokens, columns] into `scratch`, with a scale for each `group` columns, or 0 for each row.

    With a norm as `prologue`, x is written by that norm first. With a gating, x gives only the shape. The
    result has a multiple of `token_unit` rows, and those after the last token may hold anything.
    """
    tokens, columns = x.shape
    padded_tokens = cdiv(tokens, token_unit) * token_unit
    codes = scratch.take((padded_tokens, columns), torch.uint8)
    scales = scratch.take((columns // group if group else 1, padded_tokens), torch.float32)
    norm = None
    if isinstance(prologue, InputNorm):
        norm = norm_arguments(prologue.update, prologue.weight, prologue.eps, prologue.residual)
        tile = whole_rows(x)
    elif group:
        tile = parts_of_rows(x)
    else:
        width = min(MAX_WIDTH, next_power_of_2(columns))
        tile = RowTile(tokens=max(1, TILE_ELEMENTS // width), width=width)
    token_tiles, column_tiles = tile.grid(x)
    quantize_kernel[token_tiles, column_tiles if group else 1](
        x=rows_of(prologue.product[:, :columns] if isinstance(prologue, Gating) else x),
        norm=norm,
        codes=codes,
        scales=scales,
        scale_stride=padded_tokens,
        tokens=tokens,
        ACTIVATION=prologue.activation.name if isinstance(prologue, Gating) else None,
        GROUP=group,
        CHUNKS=1 if group else column_tiles,
        TILE=tile,
        num_warps=tile.warps,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )
    return Fp8Inputs(codes.view(torch.float8_e4m3fn), scales)
