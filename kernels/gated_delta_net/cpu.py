"""Gated DeltaNet in Numba, as two kernels.

The first kernel does the work in which no token depends on another's result: the causal convolution, the L2
norms of Q and K, and the gates. The second applies the gated delta rule token by token, and then the gated
RMSNorm.

A head's state matrix is stored in strips of [key_dim, STRIP] values. Each token passes over a strip twice: to
multiply it by the key and the query, and to update it.

Prefill uses the recurrent form too. The chunked form would take as many multiplications at the same rate,
since a CPU has no faster unit for them, and its sums would depend on where a chunk begins. Here a token's
bits depend only on the tokens before it.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from tp_engine.kernels.gated_delta_net.interface import L2_NORM_EPS, DeltaNet
from tp_engine.kernels.norm.cpu import normalize
from tp_engine.kernels.recurrent.cpu import (
    STRIP,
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
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Rows,
    ceil_div,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, fma, lane_sum, load_upto, splat, store_upto

TOKENS_PER_TASK = 16
# The work buffer holds GATES floats for each token and value head, at these offsets.
DECAY = 0
BETA = 1  # It scales the delta rule's correction.
QUERY_DOT_KEY = 2
GATES = 3


class HeadShape(NamedTuple):
    """The numbers and sizes of the heads on this rank."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, net: DeltaNet) -> "HeadShape":
        shape = net.shape
        return cls(shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim)


class DecayParams(NamedTuple):
    """The parameters of the decay, exp(-exp(A_log) * softplus(a + dt_bias)). Each is [value_heads]."""

    A_log: Floats
    dt_bias: Floats


@subroutine
def _dot(x: Floats, y: Floats, width: int) -> float:
    products = splat(0)
    for i in range(0, width, LANES):
        products = fma(load_upto(x, i, width), load_upto(y, i, width), products)
    return lane_sum(products)  # type: ignore[no-any-return]


@subroutine
def _l2_normalize(x: Floats, width: int, norm: float) -> None:
    """Scale x in place so that its L2 norm is `norm`."""
    scale = norm / math.sqrt(_dot(x, x, width) + L2_NORM_EPS)
    for i in range(0, width, LANES):
        store_upto(x, i, width, load_upto(x, i, width) * scale)


@Kernel
def _prepare(
    task: int,
    _: Floats,
    *,
    x: Rows,
    tokens: int,
    slots: StateIndices,
    heads: HeadShape,
    convolution: ConvParams,
    decay: DecayParams,
    convolved: Rows,
    work: Rows,
) -> None:
    """Compute the convolution, the L2 norms and the gates.

    A task takes TOKENS_PER_TASK tokens, and one key head with the value heads that share it.
    """
    block, key_head = divmod(task, heads.key_heads)
    group = heads.value_heads // heads.key_heads
    key_dim = heads.key_dim
    query = key_head * key_dim
    key = query + heads.key_heads * key_dim
    values = 2 * heads.key_heads * key_dim + key_head * group * heads.value_dim
    for token in range(block * TOKENS_PER_TASK, min((block + 1) * TOKENS_PER_TASK, tokens)):
        if slots.sequence_of[token] < 0:
            return
        row = row_of(convolved, token)
        for start, width in ((query, key_dim), (key, key_dim), (values, group * heads.value_dim)):
            convolve(x, token, slots, convolution, range(start, start + width), row)
        _l2_normalize(row + query, key_dim, 1 / math.sqrt(key_dim))
        _l2_normalize(row + key, key_dim, 1.0)
        query_dot_key = _dot(row + query, row + key, key_dim)

        b = row_of(x, token) + (convolution.channels + heads.value_heads * heads.value_dim)
        a = b + heads.value_heads
        for head in range(key_head * group, (key_head + 1) * group):
            gates = row_of(work, token) + GATES * head
            dt = softplus(a[head] + decay.dt_bias[head])
            gates[DECAY] = math.exp(-math.exp(decay.A_log[head]) * dt)
            gates[BETA] = 1 / (1 + math.exp(-b[head]))
            gates[QUERY_DOT_KEY] = query_dot_key


def _prepare_launch(x: Tensor, batch: StateBatch, net: DeltaNet) -> Launch:
    shape = net.shape
    return _prepare(
        ceil_div(len(x), TOKENS_PER_TASK) * shape.key_heads,
        x=rows(x),
        tokens=len(x),
        slots=StateIndices.of(batch),
        heads=HeadShape.of(net),
        convolution=ConvParams.of(net.convolution),
        decay=DecayParams(net.A_log, net.dt_bias),
        convolved=rows(net.convolved),
        work=rows(net.work),
    )


class TokenInputs(NamedTuple):
    """Pointers to one token's inputs and output, for one strip of the state."""

    query: Floats  # [key_dim]
    key: Floats  # [key_dim]
    values: Floats  # [width]
    gates: Floats  # [GATES]
    out: Floats  # [width]


@subroutine
def _correct(token: TokenInputs, width: int, vector: int, by_key: Any, by_query: Any) -> Any:
    """Write one SIMD vector of the output, and return the same vector of the delta rule's correction.

    `by_key` and `by_query` are the state before this token, multiplied by the key and by the query.
    """
    column = vector * LANES
    decay = token.gates[DECAY]
    correction = fma(by_key[vector], -decay, load_upto(token.values, column, width)) * token.gates[BETA]
    if column < width:
        output = fma(correction, token.gates[QUERY_DOT_KEY], by_query[vector] * decay)
        store_upto(token.out, column, width, output)
    return correction


@subroutine
def _advance(strip: Floats, token: TokenInputs, key_dim: int, width: int, target: Floats) -> None:
    """Apply one token's delta rule to a strip of `width` values.

    The new strip is written to `target`, which may be `strip` itself.
    """
    by_key = (splat(0), splat(0), splat(0), splat(0))
    by_query = by_key
    for i in range(key_dim):
        row = load_row(strip + i * STRIP)
        by_key = add_scaled(by_key, row, token.key[i])
        by_query = add_scaled(by_query, row, token.query[i])

    corrections = (
        _correct(token, width, 0, by_key, by_query),
        _correct(token, width, 1, by_key, by_query),
        _correct(token, width, 2, by_key, by_query),
        _correct(token, width, 3, by_key, by_query),
    )
    decay = token.gates[DECAY]
    for i in range(key_dim):
        row = load_row(strip + i * STRIP)
        decayed = (row[0] * decay, row[1] * decay, row[2] * decay, row[3] * decay)
        store_row(target + i * STRIP, add_scaled(decayed, corrections, token.key[i]))


@subroutine
def _normalize_and_gate(out: Floats, gates: Floats, weight: Floats, width: int, eps: float) -> None:
    """Compute out = RMSNorm(out) * weight * SiLU(gates) for one head of one token."""
    normalize(out, weight, out, width, eps)
    for i in range(0, width, LANES):
        gate = load_upto(gates, i, width)
        store_upto(out, i, width, load_upto(out, i, width) * gate / (1 + exp(0 - gate)))


@Kernel
def _recur(
    task: int,
    _: Floats,
    *,
    x: Rows,
    convolved: Rows,
    work: Rows,
    slots: StateIndices,
    heads: HeadShape,
    states: Rows,
    head_floats: int,
    norm: Floats,
    eps: float,
    out: Rows,
) -> None:
    """Apply the gated delta rule and then the gated RMSNorm. A task is one value head of one sequence."""
    sequence, head = divmod(task, heads.value_heads)
    tokens = range(slots.query_starts[sequence], slots.query_starts[sequence + 1])
    if not len(tokens):
        return
    key_dim = heads.key_dim
    value_dim = heads.value_dim
    query = head // (heads.value_heads // heads.key_heads) * key_dim
    key = query + heads.key_heads * key_dim
    values = 2 * heads.key_heads * key_dim + head * value_dim
    source = slots.sources[sequence]
    unsaved = strip_on_the_stack()

    for column in range(0, value_dim, STRIP):
        in_slot = head * head_floats + column * key_dim
        strip = first_strip(states, source, in_slot, key_dim, unsaved)
        for index in tokens:
            row = row_of(convolved, index)
            token = TokenInputs(
                query=row + query,
                key=row + key,
                values=row + (values + column),
                gates=row_of(work, index) + GATES * head,
                out=row_of(out, index) + (head * value_dim + column),
            )
            save = slots.saves[index]
            target = unsaved if save < 0 else row_of(states, save) + in_slot
            _advance(strip, token, key_dim, value_dim - column, target)
            strip = target

    z = values + heads.value_heads * value_dim
    for index in tokens:
        _normalize_and_gate(row_of(out, index) + head * value_dim, row_of(x, index) + z, norm, value_dim, eps)


def delta_net(x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> list[Launch]:
    """Return the two launches that run one Gated DeltaNet layer."""
    recurrence = _recur(
        len(batch.sources) * net.shape.value_heads,
        x=rows(x),
        convolved=rows(net.convolved),
        work=rows(net.work),
        slots=StateIndices.of(batch),
        heads=HeadShape.of(net),
        states=rows(net.states),
        head_floats=net.shape.head_floats,
        norm=net.norm,
        eps=net.norm_eps,
        out=rows(out),
    )
    return [_prepare_launch(x, batch, net), recurrence]
