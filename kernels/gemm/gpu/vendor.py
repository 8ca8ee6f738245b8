"""The library GEMMs that torch provides. Each writes out [tokens, rows] = x @ weights.T + bias."""

import torch
from torch import Tensor

from tp_engine.kernels.ops import Matrix

FP8_UNIT = 16  # torch's fp8 GEMM takes only multiples of this many rows and columns.


def cublas(x: Tensor, weights: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Run a cuBLAS GEMM. `out` has the type of x, or may be float32 if there is no bias."""
    if bias is not None:
        torch.addmm(bias, x, weights.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    else:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)


def suits_scaled_mm(matrix: Matrix, out: Tensor) -> bool:
    """Whether `scaled_mm` supports a call.

    We use only the form that every build of torch has, which writes contiguous, aligned bfloat16.
    """
    has_whole_units = matrix.rows % FP8_UNIT == 0 and matrix.columns % FP8_UNIT == 0
    is_aligned = int(out.storage_offset()) % FP8_UNIT == 0
    is_plain = out.dtype == torch.bfloat16 and out.is_contiguous() and is_aligned
    return has_whole_units and is_plain and (matrix.bias is None or matrix.bias.dtype == out.dtype)


def scaled_mm(x: Tensor, x_scales: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Multiply fp8 inputs by fp8 weights, with a scale for each token and for each weight row."""
    assert matrix.scales is not None
    torch._scaled_mm(
        x,
        matrix.data.T,
        scale_a=x_scales.view(-1, 1),
        scale_b=matrix.scales.view(1, -1),
        bias=matrix.bias,
        out_dtype=out.dtype,
        use_fast_accum=True,
        out=out,
    )
