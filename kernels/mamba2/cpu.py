"""Mamba-2 in Numba, as three kernels: the causal convolution, the selective scan, and each group's RMSNorm.

A head's state matrix is stored in strips of [state_size, STRIP] values. Each token passes over a strip once,
to decay it, add to it and multiply it by C.

Prefill uses the recurrent form too. The chunked form (SSD) pays only where there is a faster unit for
matrices, and its sums would depend on where a chunk begins. Here a token's bits depend only on the tokens
before it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.mamba2.interface import Mamba2
from tp_engine.kernels.norm.cpu import normalize
from tp_engine.kernels.recurrent.cpu import (
    STRIP,
    STRIP_VECTORS,
    ConvParams,
    StateIndices,
    add_scaled,
    convolve,
    first_strip,
    load_row,
    softplus,
    store_row,
    strip_on_the_stack,
)
from tp_engine.kernels.recurrent.interface import StateBatch
from tp_engine.kernels.runtime.cpu.intrinsics import LANES, Floats, Rows, ceil_div, row_of, subroutine
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, fma, load_upto, splat, store_upto

TOKENS_PER_TASK = 16
CHANNELS_PER_TASK = 1024
# A smaller decay counts as zero. Multiplying by it would make denormal numbers, which are slow on some CPUs.
MIN_LOG_DECAY = math.log(1e-20)


@subroutine
def _tokens_of(block: int, tokens: int) -> range:
    return range(block * TOKENS_PER_TASK, min((block + 1) * TOKENS_PER_TASK, tokens))


@Kernel
def _convolve(
    task: int, _: Floats, *, xbc: Rows, tokens: int, slots: StateIndices, convolution: ConvParams, out: Rows
) -> None:
    """Apply the causal convolution and SiLU to TOKENS_PER_TASK tokens by CHANNELS_PER_TASK channels."""
    block, part = divmod(task, ceil_div(convolution.channels, CHANNELS_PER_TASK))
    channels = range(part * CHANNELS_PER_TASK, min((part + 1) * CHANNELS_PER_TASK, convolution.channels))
    for token in _tokens_of(block, tokens):
        if slots.sequence_of[token] >= 0:
            convolve(xbc, token, slots, convolution, channels, row_of(out, token))


class Heads(NamedTuple):
    """The sizes of this rank's heads, and their weights. Each weight is [heads]."""

    groups: int
    heads: int
    head_dim: int
    state_size: int
    head_floats: int
    A_log: Floats
    dt_bias: Floats
    D: Floats


@subroutine
def _advance(strip: Floats, decay: float, dt_x: Any, b: Floats, c: Floats, size: int, target: Floats) -> Any:
    """Write strip * decay + outer(b, dt_x) to `target`, which may be `strip`, and return c @ target."""
    y = (splat(0), splat(0), splat(0), splat(0))
    for i in range(size):
        row = load_row(strip + i * STRIP)
        decayed = (row[0] * decay, row[1] * decay, row[2] * decay, row[3] * decay)
        updated = add_scaled(decayed, dt_x, b[i])
        store_row(target + i * STRIP, updated)
        y = add_scaled(y, updated, c[i])
    return y


@subroutine
def _scaled_row(x: Floats, width: int, scale: float) -> Any:
    """Return x * scale as a row of a strip, with zeros from `width` on."""
    return (
        load_upto(x, 0, width) * scale,
        load_upto(x, LANES, width) * scale,
        load_upto(x, 2 * LANES, width) * scale,
        load_upto(x, 3 * LANES, width) * scale,
    )


@subroutine
def _store_gated(y: Any, x: Floats, skip: float, z: Floats, width: int, out: Floats) -> None:
    """Write (y + skip * x) * SiLU(z), for up to `width` columns of a strip."""
    for vector in range(STRIP_VECTORS):
        i = vector * LANES
        if i < width:
            gate = load_upto(z, i, width)
            output = fma(load_upto(x, i, width), skip, y[vector])
            store_upto(out, i, width, output * gate / (1 + exp(0 - gate)))


@Kernel
def _scan(
    task: int,
    _: Floats,
    *,
    z: Rows,
    convolved: Rows,
    dt: Rows,
    slots: StateIndices,
    layer: Heads,
    states: Rows,
    out: Rows,
) -> None:
    """Run the selective scan, the skip connection and the gate. A task is one head of one sequence."""
    sequence, head = divmod(task, layer.heads)
    tokens = range(slots.query_starts[sequence], slots.query_starts[sequence + 1])
    if not len(tokens):
        return
    size = layer.state_size
    b = layer.heads * layer.head_dim + head // (layer.heads // layer.groups) * size
    c = b + layer.groups * size
    rate = -math.exp(layer.A_log[head])
    unsaved = strip_on_the_stack()

    for in_head in range(0, layer.head_dim, STRIP):
        column = head * layer.head_dim + in_head
        width = layer.head_dim - in_head
        in_slot = head * layer.head_floats + in_head * size
        strip = first_strip(states, slots.sources[sequence], in_slot, size, unsaved)
        for token in tokens:
            row = row_of(convolved, token)
            step = softplus(row_of(dt, token)[head] + layer.dt_bias[head])
            log_decay = rate * step
            decay: Any = np.float32(0 if log_decay < MIN_LOG_DECAY else math.exp(log_decay))
            save = slots.saves[token]
            target = unsaved if save < 0 else row_of(states, save) + in_slot
            y = _advance(strip, decay, _scaled_row(row + column, width, step), row + b, row + c, size, target)
            gates = row_of(z, token) + column
            _store_gated(y, row + column, layer.D[head], gates, width, row_of(out, token) + column)
            strip = target


@Kernel
def _group_norm(
    task: int, _: Floats, *, x: Rows, tokens: int, groups: int, width: int, weight: Floats, eps: float
) -> None:
    """Apply an RMSNorm in place to each group of `width` columns. A task is TOKENS_PER_TASK tokens."""
    for token in _tokens_of(task, tokens):
        for start in range(0, groups * width, width):
            group = row_of(x, token) + start
            normalize(group, weight + start, group, width, eps)


def mamba2(inputs: Tensor, batch: StateBatch, layer: Mamba2, out: Tensor) -> list[Launch]:
    """Return the launches that run one Mamba-2 layer."""
    shape = layer.shape
    z, xbc, dt = layer.split(inputs)
    slots = StateIndices.of(batch)
    tokens = len(inputs)
    token_blocks = ceil_div(tokens, TOKENS_PER_TASK)
    heads = Heads(
        groups=shape.groups,
        heads=shape.heads,
        head_dim=shape.head_dim,
        state_size=shape.state_size,
        head_floats=shape.head_floats,
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        D=layer.D,
    )
    convolution = _convolve(
        token_blocks * ceil_div(shape.channels, CHANNELS_PER_TASK),
        xbc=rows(xbc),
        tokens=tokens,
        slots=slots,
        convolution=ConvParams.of(layer.convolution),
        out=rows(layer.convolved),
    )
    scan = _scan(
        len(batch.sources) * shape.heads,
        z=rows(z),
        convolved=rows(layer.convolved),
        dt=rows(dt),
        slots=slots,
        layer=heads,
        states=rows(layer.states),
        out=rows(out),
    )
    if layer.norm is None:
        return [convolution, scan]
    norm = _group_norm(
        token_blocks,
        x=rows(out),
        tokens=tokens,
        groups=shape.groups,
        width=shape.width // shape.groups,
        weight=layer.norm,
        eps=layer.norm_eps,
    )
    return [convolution, scan, norm]
