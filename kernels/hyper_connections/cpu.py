"""Hyper-connections (mHC) in Numba. A task is one token, whose streams stay in cache between passes."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.kernels.runtime.cpu.intrinsics import LANES, Floats, Rows, row_of, subroutine
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import fma, lane_sum, load, load_upto, splat, store, store_upto


class Weights(NamedTuple):
    """A `HyperConnection`, in the form that a Numba kernel takes."""

    streams: int
    logits: int
    projection: Floats
    bias: Floats
    scales: Floats
    sinkhorn_iterations: int
    norm_eps: float
    eps: float


@subroutine
def _dot(x: Floats, y: Floats, width: int) -> float:
    even = splat(0)
    odd = even
    for i in range(0, width, 2 * LANES):
        even = fma(load_upto(x, i, width), load_upto(y, i, width), even)
        odd = fma(load_upto(x, i + LANES, width), load_upto(y, i + LANES, width), odd)
    return lane_sum(even + odd)  # type: ignore[no-any-return]


@subroutine
def _normalize_lines(comb: Floats, count: int, line_stride: int, item_stride: int, eps: float) -> None:
    """Divide each row, or each column, of a square matrix by its sum plus `eps`."""
    for line in range(count):
        items = comb + line * line_stride
        total = eps
        for item in range(count):
            total += items[item * item_stride]
        for item in range(count):
            items[item * item_stride] /= total


@subroutine
def _sinkhorn(logits: Floats, weights: Weights, comb: Floats) -> None:
    """Take the softmax of each row of logits, and then bring the sums of the columns and rows near 1."""
    count = weights.streams
    for row in range(0, count * count, count):
        largest = logits[row]
        for i in range(row, row + count):
            largest = max(largest, logits[i])
        for i in range(row, row + count):
            comb[i] = math.exp(logits[i] - largest)
    _normalize_lines(comb, count, count, 1, np.float32(0))
    for i in range(count * count):
        comb[i] += weights.eps
    for iteration in range(weights.sinkhorn_iterations):
        if iteration > 0:
            _normalize_lines(comb, count, count, 1, weights.eps)
        _normalize_lines(comb, count, 1, count, weights.eps)


@Kernel
def _read_streams(
    token: int, logits: Floats, streams: Rows, hidden: int, weights: Weights, mixing: Rows, out: Rows
) -> None:
    count = weights.streams
    width = count * hidden
    row = row_of(streams, token)
    inverse_rms = 1 / math.sqrt(_dot(row, row, width) / width + weights.norm_eps)
    for i in range(weights.logits):
        projected = _dot(row, weights.projection + i * width, width) * inverse_rms
        logits[i] = projected * weights.scales[min(i // count, 2)] + weights.bias[i]

    if weights.logits > count:
        post = row_of(mixing, token)
        for stream in range(count):
            post[stream] = 2 / (1 + math.exp(-logits[count + stream]))
        _sinkhorn(logits + 2 * count, weights, post + count)

    pre = logits
    for stream in range(count):
        pre[stream] = 1 / (1 + math.exp(-logits[stream])) + weights.eps
    for i in range(0, hidden, LANES):
        total = splat(0)
        for stream in range(count):
            total = fma(load_upto(row + stream * hidden, i, hidden), pre[stream], total)
        store_upto(row_of(out, token), i, hidden, total)


def read_streams(streams: Tensor, connection: HyperConnection, mixing: Tensor, out: Tensor) -> Launch:
    """Return the launch of `Ops.read_streams`."""
    weights = Weights(
        streams=connection.streams,
        logits=len(connection.bias),
        projection=connection.projection,
        bias=connection.bias,
        scales=connection.scales,
        sinkhorn_iterations=connection.sinkhorn_iterations,
        norm_eps=connection.norm_eps,
        eps=connection.eps,
    )
    return _read_streams(
        len(streams),
        streams=rows(streams),
        hidden=out.shape[1],
        weights=weights,
        mixing=rows(mixing),
        out=rows(out),
    )


@Kernel
def _write_streams(
    token: int, before: Floats, update: Rows, mixing: Rows, streams: Rows, count: int, hidden: int
) -> None:
    row = row_of(streams, token)
    post = row_of(mixing, token)
    comb = post + count
    for i in range(0, hidden, LANES):
        for source in range(count):
            store(before, source * LANES, load_upto(row + source * hidden, i, hidden))
        addend = load_upto(row_of(update, token), i, hidden)
        for target in range(count):
            total = addend * post[target]
            for source in range(count):
                total = fma(load(before, source * LANES), comb[source * count + target], total)
            store_upto(row + target * hidden, i, hidden, total)


def write_streams(update: Tensor, mixing: Tensor, streams: Tensor) -> Launch:
    """Return the launch of `Ops.write_streams`."""
    hidden = update.shape[1]
    return _write_streams(
        len(streams),
        update=rows(update),
        mixing=rows(mixing),
        streams=rows(streams),
        count=streams.shape[1] // hidden,
        hidden=hidden,
    )
