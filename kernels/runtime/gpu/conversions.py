"""Conversions between the types that tensors are stored in and those that arithmetic uses.

Conversion instructions run at a fraction of the rate of arithmetic, so a small integer becomes a float by
being placed in the mantissa of a constant, which is then subtracted. Cards before sm_89 have no fp8 type,
so there a uint8 stands for a float8_e4m3fn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from tp_engine.kernels.runtime.gpu.target import IS_COMPILED


def writable(pages: Tensor) -> Tensor:
    """View KV pages in the type that `narrow` gives.

    Not every card has an fp8 type, so fp8 pages are written as bytes.
    """
    return pages.view(torch.uint8) if pages.dtype == torch.float8_e4m3fn else pages


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert a stored float, an int8, or a uint8 that holds a float8_e4m3fn, to `dtype`."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        sign = (bits & 0x80) << 8
        magnitude = (bits & 0x7F) << 7
        # Moved into a float16's fields, the value is short by the difference of the biases, 2^8.
        value = (sign | magnitude).to(tl.float16, bitcast=True) * 256.0
    elif stored.dtype == tl.int8:
        bits = stored.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080  # Flipping the sign bit adds 128.
        value = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif stored.dtype == tl.float8e4nv:
        value = stored.to(tl.float16)
    else:
        value = stored
    return value.to(dtype)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert a float32 to a storage type. A uint8 gets a float8_e4m3fn, rounded to even and saturated.

    What overflows float16 becomes NaN, which fails the request. A soft cap would hide an infinite score.
    """
    if dtype == tl.uint8 and IS_COMPILED and cuda_capability_geq(8, 9):
        # Triton's own conversion may round twice on sm_89, by way of float16.
        stored = tl.inline_asm_elementwise(
            "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", "=h,r,r", [value], tl.uint8, is_pure=True, pack=2
        )
    elif dtype == tl.uint8:
        size = tl.minimum(tl.abs(value), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        normal = rounded - ((127 - 7) << 3)  # The difference of the exponents' biases.
        # The last bit of 2^14 is worth 2^-9, the step between subnormals, so the addition rounds.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(size < 0.015625, subnormal, normal)
        code = tl.where(value != value, 0x7F, code)
        sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
        stored = (sign | code).to(tl.uint8)
    elif dtype == tl.float16:
        stored = tl.where(tl.abs(value) < 65520.0, value, float("nan")).to(dtype)
    else:
        stored = value.to(dtype)
    return stored
