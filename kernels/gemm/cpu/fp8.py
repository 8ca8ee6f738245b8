"""Rewrites fp8 weights as int8 in groups as they load, so that an integer tile can multiply them.

No CPU multiplies fp8, and widening each code to float32 is several times slower than an int8 dot product.
Each group's step is a power of two, under which its largest code is from 64 to 120. An fp8 code has four
significant bits, so every code of at least an eighth of that keeps its value. The smaller ones are rounded
to the step, which adds under 3% to the variance of the error that fp8 has already.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from tp_engine.kernels.gemm.cpu.inputs import EXPONENT_BITS, fold, nearest_integers
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.cpu.intrinsics import (
    I8,
    I32,
    Bytes,
    Floats,
    call,
    ceil_div,
    every,
    instruction,
    spread,
    write,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch
from tp_engine.kernels.runtime.cpu.number_types import FP8_GAIN, decode_fp8
from tp_engine.kernels.runtime.cpu.workspace import FP8_AS_INT8, INT8_SPAN

FLOAT = ir.FloatType()
GROUPS_PER_TASK = 2**13
SMALLEST_FP8 = 2.0**-9
STEPS_IN_TOP_POWER = 64  # The highest power of two in a group's largest code is this many steps.
# A group's float16 scale is its step, of at most 4, times this. That leaves the most room for small ones.
HEADROOM = 2.0**13


@instruction(types.void, Bytes, Bytes, Floats)
def _round_group(b: Any, codes: Any, out: Any, step_out: Any) -> None:
    values = decode_fp8(b, codes, INT8_SPAN)
    words = ir.VectorType(I32, INT8_SPAN)
    powers = b.and_(b.bitcast(values, words), every(words, EXPONENT_BITS))
    top = fold(b, powers, lambda b, x, y: call(b, f"llvm.smax.v{x.type.count}i32", x.type, x, y))
    top = call(b, "llvm.maxnum.f32", FLOAT, b.bitcast(top, FLOAT), FLOAT(SMALLEST_FP8 / FP8_GAIN))
    integers = nearest_integers(b, values, spread(b, b.fdiv(FLOAT(STEPS_IN_TOP_POWER), top), INT8_SPAN))
    write(b, out, b.trunc(integers, ir.VectorType(I8, INT8_SPAN)))
    b.store(b.fmul(top, FLOAT(FP8_GAIN / STEPS_IN_TOP_POWER)), step_out)


@Kernel
def _round_groups(task: int, _: Floats, codes: Bytes, out: Bytes, steps: Floats, groups: int) -> None:
    for group in range(task * GROUPS_PER_TASK, min((task + 1) * GROUPS_PER_TASK, groups)):
        _round_group(codes + group * INT8_SPAN, out + group * INT8_SPAN, steps + group)


def as_int8(matrix: Matrix, run: Callable[[Launch], None]) -> Matrix:
    """Return an unpacked fp8 matrix in the format FP8_AS_INT8. `run` runs a launch to its end."""
    assert matrix.scales is not None
    codes = matrix.data.contiguous()
    data = torch.empty(codes.shape, dtype=torch.int8)
    steps = torch.empty(matrix.rows, matrix.columns // INT8_SPAN)
    groups = steps.numel()
    run(_round_groups(ceil_div(groups, GROUPS_PER_TASK), codes=codes, out=data, steps=steps, groups=groups))

    # A row keeps the largest of its scales in float32, and its groups' scales are relative to that.
    scales: Tensor = matrix.scales.float()  # [rows, 1], or [rows, blocks]
    if matrix.format.scales == "e8m0":
        scales = torch.exp2(scales - 127)
    largest = scales.abs().amax(dim=1, keepdim=True)
    shares = torch.where(largest == 0, 0, scales / largest) * HEADROOM
    group_scales = steps.view(matrix.rows, shares.shape[1], -1) * shares[:, :, None]
    return replace(
        matrix,
        format=FP8_AS_INT8,
        data=data,
        scales=group_scales.flatten(1).half(),
        row_scales=largest / HEADROOM,
    )
