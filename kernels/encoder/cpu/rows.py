"""The Numba kernels of an encoder's row-wise operations: LayerNorm, activations, RoPE and pooling.

Each function that returns a `Launch` implements the `Ops` method of the same name.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from torch import Tensor

from tp_engine.kernels.gemm.cpu.activation import GELU_SLOPE
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    LANES,
    Floats,
    Ints,
    Rows,
    call,
    ceil_div,
    every,
    fused,
    instruction,
    is_given,
    read,
    row_of,
    subroutine,
    vector,
    write,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import (
    EXP_BLOCK,
    capped_exp,
    exp,
    first_lanes,
    fma,
    lane_sum,
    larger,
    load_upto,
    maximum,
    smaller,
    splat,
    store_upto,
    where,
)

TASK_TOKENS = 8

GELU, RELU, TANH, TIMES_SIGMOID = range(4)
# Each activation's kind. One of the last kind is x * sigmoid(linear * x + cubic * x^3), with these factors.
ACTIVATIONS = {
    "gelu": (GELU, 0.0, 0.0),
    "relu": (RELU, 0.0, 0.0),
    "tanh": (TANH, 0.0, 0.0),
    "gelu_tanh": (TIMES_SIGMOID, GELU_SLOPE, 0.044715 * GELU_SLOPE),
    "quick_gelu": (TIMES_SIGMOID, 1.702, 0.0),
    "silu": (TIMES_SIGMOID, 1.0, 0.0),
}
# A polynomial that fits the logarithm of the normal distribution's tail, ln Phi(-a), for a from 0 to
# TAIL_END. It is weighted so that GELU is within 2e-7. The highest power comes first.
LOG_TAIL_SERIES = (
    2.20215085e-05,
    -0.000524624017,
    0.0055706969,
    -0.0369704799,
    -0.318039888,
    -0.797935101,
    -0.693144645,
)
TAIL_END = 6.0


@subroutine
def _tokens_of(task: int, tokens: int) -> range:
    return range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, tokens))


@Kernel
def _layer_norm(
    task: int,
    _: Floats,
    *,
    x: Rows,
    tokens: int,
    width: int,
    residual: Rows,
    weight: Floats,
    bias: Floats,
    out: Rows,
    eps: float,
) -> None:
    for token in _tokens_of(task, tokens):
        row = row_of(x, token)
        total = splat(0)
        if is_given(residual.data):
            stream = row_of(residual, token)
            for i in range(0, width, LANES):
                value = load_upto(stream, i, width) + load_upto(row, i, width)
                store_upto(stream, i, width, value)
                total = total + value
            row = stream
        else:
            for i in range(0, width, LANES):
                total = total + load_upto(row, i, width)
        mean = splat(lane_sum(total) / width)
        squares = splat(0)
        for i in range(0, width, LANES):
            centred = where(first_lanes(width - i), load_upto(row, i, width) - mean, 0)
            squares = fma(centred, centred, squares)
        scale = splat(1 / math.sqrt(lane_sum(squares) / width + eps))
        target = row_of(out, token)
        for i in range(0, width, LANES):
            value = (load_upto(row, i, width) - mean) * scale * load_upto(weight, i, width)
            if is_given(bias):
                value = value + load_upto(bias, i, width)
            store_upto(target, i, width, value)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor, residual: Tensor | None
) -> Launch:
    return _layer_norm(
        ceil_div(len(x), TASK_TOKENS),
        x=rows(x),
        tokens=len(x),
        width=x.shape[1],
        residual=rows(residual),
        weight=weight,
        bias=bias,
        out=rows(out),
        eps=eps,
    )


def _emit_gelu(b: Any, x: Any) -> Any:
    """Emit the exact GELU, as relu(x) - |x| * Phi(-|x|), on a vector of any length. It keeps NaN."""
    floats = x.type
    size = smaller(b, call(b, f"llvm.fabs.v{floats.count}f32", floats, x), every(floats, TAIL_END))
    log_tail = every(floats, LOG_TAIL_SERIES[0])
    for coefficient in LOG_TAIL_SERIES[1:]:
        log_tail = fused(b, log_tail, size, every(floats, coefficient))
    return fused(b, b.fneg(size), capped_exp(b, log_tail), larger(b, every(floats, 0.0), x))


_gelu = instruction(vector, vector)(_emit_gelu)


@instruction(types.void, Floats, Floats)
def _gelu_block(b: Any, target: Any, source: Any) -> None:
    """Apply GELU to EXP_BLOCK numbers, whose long chains of operations then run side by side."""
    write(b, target, _emit_gelu(b, read(b, source, ir.VectorType(FLOATS.element, EXP_BLOCK))))


@Kernel
def _activate(
    task: int,
    _: Floats,
    *,
    x: Rows,
    tokens: int,
    width: int,
    up: Rows,
    out: Rows,
    kind: int,
    linear: float,
    cubic: float,
) -> None:
    in_blocks = width // EXP_BLOCK * EXP_BLOCK if kind == GELU and not is_given(up.data) else 0
    for token in _tokens_of(task, tokens):
        row = row_of(x, token)
        target = row_of(out, token)
        for i in range(0, in_blocks, EXP_BLOCK):
            _gelu_block(target + i, row + i)
        for i in range(in_blocks, width, LANES):
            value = load_upto(row, i, width)
            if kind == GELU:
                value = _gelu(value)
            elif kind == RELU:
                value = maximum(splat(0), value)
            elif kind == TANH:
                value = 1 - 2 / (exp(2 * value) + 1)
            else:
                value = value / (1 + exp(0 - value * fma(value * value, cubic, linear)))
            if is_given(up.data):
                value = value * load_upto(row_of(up, token), i, width)
            store_upto(target, i, width, value)


def activate(x: Tensor, activation: str, out: Tensor, up: Tensor | None) -> Launch:
    kind, linear, cubic = ACTIVATIONS[activation]
    return _activate(
        ceil_div(len(x), TASK_TOKENS),
        x=rows(x),
        tokens=len(x),
        width=x.shape[1],
        up=rows(up),
        out=rows(out),
        kind=kind,
        linear=linear,
        cubic=cubic,
    )


@Kernel
def _rope(
    task: int, _: Floats, *, x: Rows, tokens: int, width: int, head_dim: int, cos_sin: Rows, positions: Ints
) -> None:
    half = head_dim // 2
    for token in _tokens_of(task, tokens):
        angles = row_of(cos_sin, positions[token])
        for column in range(0, width, head_dim):
            head = row_of(x, token) + column
            for i in range(0, half, LANES):
                cos, sin = load_upto(angles, i, half), load_upto(angles + half, i, half)
                first, second = load_upto(head, i, half), load_upto(head + half, i, half)
                store_upto(head, i, half, first * cos - second * sin)
                store_upto(head + half, i, half, second * cos + first * sin)


def rope(x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> Launch:
    return _rope(
        ceil_div(len(x), TASK_TOKENS),
        x=rows(x),
        tokens=len(x),
        width=x.shape[1],
        head_dim=head_dim,
        cos_sin=rows(cos_sin),
        positions=positions,
    )


@Kernel
def _pool(sequence: int, _: Floats, *, x: Rows, width: int, ranges: Ints, out: Rows, use_max: bool) -> None:
    first, end = ranges[2 * sequence], ranges[2 * sequence + 1]
    for i in range(0, width, LANES):
        pooled = load_upto(row_of(x, first), i, width) if first < end else splat(0)
        for token in range(first + 1, end):
            value = load_upto(row_of(x, token), i, width)
            pooled = maximum(pooled, value) if use_max else pooled + value
        store_upto(row_of(out, sequence), i, width, pooled if use_max else pooled / max(1, end - first))


def pool(x: Tensor, ranges: Tensor, out: Tensor, use_max: bool) -> Launch:
    return _pool(len(out), x=rows(x), width=x.shape[1], ranges=ranges, out=rows(out), use_max=use_max)
