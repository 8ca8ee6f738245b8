"""The library GEMMs that torch provides. Each writes out [tokens, rows] = x @ weights.T + bias."""

import torch
from torch import Tensor

from tp_engine.kernels.gemm.gpu.quantize import Fp8Inputs
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.workspace import ALIGNMENT

FP8_UNIT = 16  # torch's fp8 GEMM takes only multiples of this many rows and columns.
SCALED_MM_DTYPE = torch.bfloat16  # The only type of result that every build of torch has with row scales.


def cublas(x: Tensor, weights: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Run a cuBLAS GEMM. `out` has the type of x, or may be float32 if there is no bias."""
    if bias is not None:
        torch.addmm(bias, x, weights.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    else:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)


def suits_scaled_mm(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Whether `scaled_mm` can multiply by a matrix, with results of this type."""
    return matrix.rows % FP8_UNIT == 0 and matrix.columns % FP8_UNIT == 0 and dtype == SCALED_MM_DTYPE


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is contiguous and aligned. A library would refuse any other, or allocate a copy."""
    return tensor.is_contiguous() and int(tensor.storage_offset()) * tensor.itemsize % ALIGNMENT == 0


def scaled_mm(x: Fp8Inputs, weights: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Multiply fp8 inputs by fp8 weights [rows, columns], whose contiguous `scales` are [groups or 1, rows].

    torch tells row-wise from 1 x 128 scales by their shapes. The latter need sm_90, a build for CUDA 12.9 or
    later, a multiple of BLOCK_TOKEN_UNIT tokens, and no bias. We never pass 128 x 128 scales: a shard may cut
    such a block's rows, and the layout that torch asks of them has changed between its versions.
    """
    torch._scaled_mm(
        x.codes,
        weights.T,
        scale_a=x.scales.T if len(scales) > 1 else x.scales.view(-1, 1),
        scale_b=scales,
        bias=bias,
        out_dtype=out.dtype,
        use_fast_accum=len(scales) == 1,  # cuBLAS has no fast accumulation with block scales.
        out=out,
    )
