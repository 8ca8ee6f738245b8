"""Dynamic per-token fp8 quantization of activations: x [tokens, columns] = out * scales[:, None]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.conversions import narrow
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import Target

TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["tokens"])
def quantize_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None].to(tl.int64)
    absmax = tl.full([TOKENS, WIDTH], 1e-12, tl.float32)  # Not 0, so that a row of zeros has a scale.
    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        live = (token < tokens) & (column < columns)
        inputs = tl.load(x + token * x_stride + column, live, other=0.0).to(tl.float32)
        absmax = tl.maximum(absmax, tl.abs(inputs))
    scale = tl.max(absmax, 1)[:, None] / 448.0  # The largest fp8.
    tl.store(scales + token, scale, token < tokens)

    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        live = (token < tokens) & (column < columns)
        inputs = tl.load(x + token * x_stride + column, live, other=0.0).to(tl.float32)
        tl.store(out + token * columns + column, narrow(inputs * (1 / scale), tl.uint8), live)


def quantize(target: Target, x: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
    """Return the fp8 values and their float32 scales, both taken from `scratch`."""
    tokens, columns = x.shape
    out = scratch.take((tokens, columns), torch.uint8)
    scales = scratch.take((tokens,), torch.float32)
    tile_width = min(TILE_ELEMENTS, next_power_of_2(columns))
    tile_tokens = TILE_ELEMENTS // tile_width
    quantize_kernel[(cdiv(tokens, tile_tokens),)](
        x=x,
        x_stride=x.stride(0),
        out=out,
        scales=scales,
        tokens=tokens,
        columns=columns,
        TOKENS=tile_tokens,
        WIDTH=tile_width,
        num_warps=8,
        launch_pdl=target.uses_pdl,
    )
    return out.view(torch.float8_e4m3fn), scales
