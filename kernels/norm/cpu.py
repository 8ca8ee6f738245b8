"""The Numba kernels of RMSNorm and the elementwise operations, on activations [tokens, width].

Each function that returns a `Launch` implements the `Ops` method of the same name. An RMSNorm whose columns
are sharded across ranks takes two kernels: `square_sums` and then `norm_by`.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from tp_engine.kernels.gemm.cpu.activation import ACTIVATIONS, Activation, activate
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Rows,
    ceil_div,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, fma, lane_sum, load_upto, maximum, splat, store_upto

TASK_TOKENS = 16


class Size(NamedTuple):
    """The shape of x."""

    tokens: int
    width: int


def _launch(kernel: Kernel, x: Tensor, **arguments: Any) -> Launch:
    """Build a launch with a task for each TASK_TOKENS rows of x."""
    return kernel(ceil_div(len(x), TASK_TOKENS), x=rows(x), size=Size(*x.shape), **arguments)


@subroutine
def _tokens_of(task: int, size: Size) -> range:
    return range(task * TASK_TOKENS, min((task + 1) * TASK_TOKENS, size.tokens))


@subroutine
def _square_sum(x: Floats, width: int) -> float:
    squares = splat(0)
    for i in range(0, width, LANES):
        value = load_upto(x, i, width)
        squares = fma(value, value, squares)
    return lane_sum(squares)  # type: ignore[no-any-return]


@subroutine
def _rescale(x: Floats, mean_square: float, weight: Floats, out: Floats, width: int, eps: float) -> None:
    scale = 1 / math.sqrt(mean_square + eps)
    for i in range(0, width, LANES):
        value = load_upto(x, i, width) * scale
        if is_given(weight):
            value = value * load_upto(weight, i, width)
        store_upto(out, i, width, value)


@subroutine
def normalize(x: Floats, weight: Floats, out: Floats, width: int, eps: float) -> None:
    """Apply RMSNorm to one row. The weight may be absent, and `out` may be `x`."""
    _rescale(x, _square_sum(x, width) / width, weight, out, width, eps)


@Kernel
def _norm(
    task: int, _: Floats, x: Rows, size: Size, residual: Rows, weight: Floats, out: Rows, eps: float
) -> None:
    width = size.width
    for token in _tokens_of(task, size):
        row = row_of(x, token)
        if is_given(residual.data):
            stream = row_of(residual, token)
            for i in range(0, width, LANES):
                store_upto(stream, i, width, load_upto(stream, i, width) + load_upto(row, i, width))
            row = stream
        normalize(row, weight, row_of(out, token), width, eps)


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None) -> Launch:
    return _launch(_norm, x, residual=rows(residual), weight=weight, out=rows(out), eps=eps)


@Kernel
def _square_sums(task: int, _: Floats, x: Rows, size: Size, out: Rows) -> None:
    for token in _tokens_of(task, size):
        row_of(out, token)[0] = _square_sum(row_of(x, token), size.width)


def square_sums(x: Tensor, out: Tensor) -> Launch:
    return _launch(_square_sums, x, out=rows(out))


@Kernel
def _norm_by(
    task: int, _: Floats, x: Rows, size: Size, sums: Rows, whole_width: int, weight: Floats, eps: float
) -> None:
    for token in _tokens_of(task, size):
        row = row_of(x, token)
        _rescale(row, row_of(sums, token)[0] / whole_width, weight, row, size.width, eps)


def norm_by(x: Tensor, sums: Tensor, whole_width: int, weight: Tensor, eps: float) -> Launch:
    return _launch(_norm_by, x, sums=rows(sums), whole_width=whole_width, weight=weight, eps=eps)


@Kernel
def _add(task: int, _: Floats, x: Rows, size: Size, out: Rows, x_scale: float, out_scale: float) -> None:
    width = size.width
    for token in _tokens_of(task, size):
        source = row_of(x, token)
        target = row_of(out, token)
        for i in range(0, width, LANES):
            total = fma(load_upto(source, i, width), x_scale, load_upto(target, i, width))
            store_upto(target, i, width, total * out_scale)


def add(x: Tensor, out: Tensor, x_scale: float, out_scale: float) -> Launch:
    return _launch(_add, x, out=rows(out), x_scale=x_scale, out_scale=out_scale)


@Kernel
def _gate(
    task: int,
    _: Floats,
    x: Rows,
    size: Size,
    gates: Rows,
    is_one_gate: bool,
    is_relu: bool,
    activation: Activation,
) -> None:
    """Multiply x by activation(gates). An `Activation` whose `linear` is 0 stands for a plain sigmoid."""
    width = size.width
    for token in _tokens_of(task, size):
        row = row_of(x, token)
        row_gates = row_of(gates, token)
        for i in range(0, width, LANES):
            gate = splat(row_gates[0]) if is_one_gate else load_upto(row_gates, i, width)
            value = load_upto(row, i, width)
            if is_relu:
                gated = value * maximum(splat(0), gate)
            elif activation.linear:
                gated = activate(gate, value, activation)
            else:
                gated = value / (1 + exp(0 - gate))
            store_upto(row, i, width, gated)


def gate(gates: Tensor, activation: str, x: Tensor, limit: float = 0.0) -> Launch:
    coefficients = (
        Activation() if activation in ("sigmoid", "relu") else ACTIVATIONS[activation]._replace(limit=limit)
    )
    return _launch(
        _gate,
        x,
        gates=rows(gates),
        is_one_gate=gates.shape[1] == 1,
        is_relu=activation == "relu",
        activation=coefficients,
    )


@Kernel
def _scale_by_position(
    task: int, _: Floats, x: Rows, size: Size, positions: Ints, beta: float, interval: int
) -> None:
    for token in _tokens_of(task, size):
        row = row_of(x, token)
        scale = 1 + beta * math.log1p(positions[token] // interval)
        for i in range(0, size.width, LANES):
            store_upto(row, i, size.width, load_upto(row, i, size.width) * scale)


def scale_by_position(x: Tensor, positions: Tensor, beta: float, interval: int) -> Launch:
    return _launch(_scale_by_position, x, positions=positions, beta=beta, interval=interval)
