"""What a delta net does to each token before its recurrence: the convolution, the L2 norms and the gates.

A task takes some tokens, and one key head with its value heads. No token depends on another's result.
"""

import math
from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.ops import L2_NORM_EPS, DeltaNet, StateBatch
from tp_engine.kernels.runtime.cpu.intrinsics import LANES, Floats, Ints, Rows, ceil_div, row_of, subroutine
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, fma, lane_sum, load_upto, splat, store_upto

TOKENS = 16  # In a task.
# What the work buffer holds for each token and value head.
DECAY = 0
STRENGTH = 1  # Of the correction.
QUERY_DOT_KEY = 2
GATES = 3


class Heads(NamedTuple):
    """One rank's."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, net: DeltaNet) -> "Heads":
        shape = net.shape
        return cls(shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim)


class Slots(NamedTuple):
    """The arrays of a `StateBatch`."""

    sequence_of: Ints
    query_starts: Ints
    sources: Ints
    saves: Ints

    @classmethod
    def of(cls, batch: StateBatch) -> "Slots":
        return cls(batch.sequence_of, batch.query_starts, batch.sources, batch.saves)


class Convolution(NamedTuple):
    """Its weights, and each slot's last inputs."""

    weights: Floats  # [conv_kernel_size, channels]
    taps: int
    channels: int
    recent: Floats  # [slots, conv_kernel_size - 1, channels]
    slot_stride: int


class Decay(NamedTuple):
    """The weights of the decay, each [value_heads]."""

    A_log: Floats
    dt_bias: Floats


@subroutine
def _convolve(
    x: Rows, token: int, slots: Slots, convolution: Convolution, columns: range, out: Floats
) -> None:
    """Fill these columns of a token's row, and keep their inputs if the token's state is saved."""
    sequence = slots.sequence_of[token]
    source = slots.sources[sequence]
    save = slots.saves[token]
    channels = convolution.channels
    end = columns.stop
    for i in range(columns.start, end, LANES):
        store_upto(out, i, end, splat(0))
    for tap in range(convolution.taps):
        earlier = token - (convolution.taps - 1 - tap)
        before_step = slots.query_starts[sequence] - earlier
        is_zero = before_step > 0 and source < 0  # The sequence had not begun.
        if before_step > 0:
            in_slot = (convolution.taps - 1 - before_step) * channels
            inputs = convolution.recent + (source * convolution.slot_stride + in_slot)
        else:
            inputs = row_of(x, earlier)
        weights = convolution.weights + tap * channels
        kept = convolution.recent + (save * convolution.slot_stride + (tap - 1) * channels)
        for i in range(columns.start, end, LANES):
            value = splat(0) if is_zero else load_upto(inputs, i, end)
            store_upto(out, i, end, fma(value, load_upto(weights, i, end), load_upto(out, i, end)))
            if save >= 0 and tap > 0:
                store_upto(kept, i, end, value)
    for i in range(columns.start, end, LANES):
        total = load_upto(out, i, end)
        store_upto(out, i, end, total / (1 + exp(0 - total)))


@subroutine
def _dot(x: Floats, y: Floats, width: int) -> float:
    products = splat(0)
    for i in range(0, width, LANES):
        products = fma(load_upto(x, i, width), load_upto(y, i, width), products)
    return lane_sum(products)  # type: ignore[no-any-return]


@subroutine
def _set_length(x: Floats, width: int, length: float) -> None:
    scale = length / math.sqrt(_dot(x, x, width) + L2_NORM_EPS)
    for i in range(0, width, LANES):
        store_upto(x, i, width, load_upto(x, i, width) * scale)


@subroutine
def _softplus(x: float) -> float:
    return (x if x > 0 else 0) + math.log1p(math.exp(-abs(x)))


@Kernel
def _prepare(
    task: int,
    _: Floats,
    *,
    x: Rows,
    tokens: int,
    slots: Slots,
    heads: Heads,
    convolution: Convolution,
    decay: Decay,
    convolved: Rows,
    work: Rows,
) -> None:
    block, key_head = divmod(task, heads.key_heads)
    group = heads.value_heads // heads.key_heads
    key_dim = heads.key_dim
    query = key_head * key_dim
    key = query + heads.key_heads * key_dim
    values = 2 * heads.key_heads * key_dim + key_head * group * heads.value_dim
    for token in range(block * TOKENS, min((block + 1) * TOKENS, tokens)):
        if slots.sequence_of[token] < 0:
            return
        row = row_of(convolved, token)
        for start, width in ((query, key_dim), (key, key_dim), (values, group * heads.value_dim)):
            _convolve(x, token, slots, convolution, range(start, start + width), row)
        _set_length(row + query, key_dim, 1 / math.sqrt(key_dim))
        _set_length(row + key, key_dim, 1.0)
        query_dot_key = _dot(row + query, row + key, key_dim)

        b = row_of(x, token) + (convolution.channels + heads.value_heads * heads.value_dim)
        a = b + heads.value_heads
        for head in range(key_head * group, (key_head + 1) * group):
            gates = row_of(work, token) + GATES * head
            time = _softplus(a[head] + decay.dt_bias[head])
            gates[DECAY] = math.exp(-math.exp(decay.A_log[head]) * time)
            gates[STRENGTH] = 1 / (1 + math.exp(-b[head]))
            gates[QUERY_DOT_KEY] = query_dot_key


def prepare(x: Tensor, batch: StateBatch, net: DeltaNet) -> Launch:
    shape = net.shape
    convolution = Convolution(
        weights=net.conv_weights,
        taps=shape.conv_kernel_size,
        channels=shape.channels,
        recent=net.recent_inputs,
        slot_stride=net.states.stride(0),
    )
    return _prepare(
        ceil_div(len(x), TOKENS) * shape.key_heads,
        x=rows(x),
        tokens=len(x),
        slots=Slots.of(batch),
        heads=Heads.of(net),
        convolution=convolution,
        decay=Decay(net.A_log, net.dt_bias),
        convolved=rows(net.convolved),
        work=rows(net.work),
    )
