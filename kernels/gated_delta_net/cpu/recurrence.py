"""The delta rule as a recurrence, for prompts too. A task is one value head of one sequence.

A head's matrix is stored in strips of [key_dim, STRIP] values. A strip stays in the first-level cache while
all of the step's tokens pass over it, each twice: to read it with the key and the query, and to update it.

The chunked form would take as many multiplications at the same rate, since a CPU has no faster unit for
them, and its sums would depend on where a chunk begins. Here a token's bits depend only on its past.
"""

from typing import Any, NamedTuple

from numba.core import cgutils
from torch import Tensor

from tp_engine.kernels.gated_delta_net.cpu.convolution import (
    DECAY,
    GATES,
    QUERY_DOT_KEY,
    STRENGTH,
    Heads,
    Slots,
    prepare,
)
from tp_engine.kernels.norm.cpu import normalize
from tp_engine.kernels.ops import DeltaNet, StateBatch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    LANES,
    Floats,
    Rows,
    instruction,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, fma, load, load_upto, splat, store, store_upto
from tp_engine.layers.gated_delta_net.spec import LARGEST_KEY_DIM

STRIP_VECTORS = 4  # With a key and a query, these make the eight sums that keep two FMA units busy.
STRIP = STRIP_VECTORS * LANES


class Token(NamedTuple):
    """One token's inputs and outputs for a strip."""

    query: Floats  # [key_dim]
    key: Floats  # [key_dim]
    values: Floats  # [width]
    gates: Floats  # [GATES]
    out: Floats  # [width]


@instruction(Floats)
def _strip_on_the_stack(b: Any) -> Any:
    vectors = cgutils.alloca_once(b, FLOATS, size=LARGEST_KEY_DIM * STRIP_VECTORS)
    return b.bitcast(vectors, FLOATS.element.as_pointer())


@subroutine
def _load_row(source: Floats) -> Any:
    return load(source, 0), load(source, LANES), load(source, 2 * LANES), load(source, 3 * LANES)


@subroutine
def _add_scaled(sums: Any, row: Any, scale: float) -> Any:
    return (
        fma(row[0], scale, sums[0]),
        fma(row[1], scale, sums[1]),
        fma(row[2], scale, sums[2]),
        fma(row[3], scale, sums[3]),
    )


@subroutine
def _correct(token: Token, width: int, vector: int, by_key: Any, by_query: Any) -> Any:
    """Write one vector of the output, and return that of the correction, from the old matrix's readings."""
    column = vector * LANES
    decay = token.gates[DECAY]
    correction = fma(by_key[vector], -decay, load_upto(token.values, column, width)) * token.gates[STRENGTH]
    if column < width:
        output = fma(correction, token.gates[QUERY_DOT_KEY], by_query[vector] * decay)
        store_upto(token.out, column, width, output)
    return correction


@subroutine
def _advance(strip: Floats, token: Token, key_dim: int, width: int, target: Floats) -> None:
    """Pass one token over a strip of `width` values. `target`, which gets the new strip, may be `strip`."""
    by_key = (splat(0), splat(0), splat(0), splat(0))
    by_query = by_key
    for i in range(key_dim):
        row = _load_row(strip + i * STRIP)
        by_key = _add_scaled(by_key, row, token.key[i])
        by_query = _add_scaled(by_query, row, token.query[i])

    corrections = (
        _correct(token, width, 0, by_key, by_query),
        _correct(token, width, 1, by_key, by_query),
        _correct(token, width, 2, by_key, by_query),
        _correct(token, width, 3, by_key, by_query),
    )
    decay = token.gates[DECAY]
    for i in range(key_dim):
        row = _load_row(strip + i * STRIP)
        decayed = (row[0] * decay, row[1] * decay, row[2] * decay, row[3] * decay)
        updated = _add_scaled(decayed, corrections, token.key[i])
        for vector in range(STRIP_VECTORS):
            store(target, i * STRIP + vector * LANES, updated[vector])


@subroutine
def _normalize_and_gate(out: Floats, gates: Floats, weight: Floats, width: int, eps: float) -> None:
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
    slots: Slots,
    heads: Heads,
    states: Rows,
    head_floats: int,
    norm: Floats,
    eps: float,
    out: Rows,
) -> None:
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
    unsaved = _strip_on_the_stack()

    for column in range(0, value_dim, STRIP):
        in_slot = head * head_floats + column * key_dim
        strip = row_of(states, source) + in_slot
        if source < 0:
            strip = unsaved
            for i in range(0, key_dim * STRIP, LANES):
                store(strip, i, splat(0))
        for index in tokens:
            row = row_of(convolved, index)
            token = Token(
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
    recurrence = _recur(
        len(batch.sources) * net.shape.value_heads,
        x=rows(x),
        convolved=rows(net.convolved),
        work=rows(net.work),
        slots=Slots.of(batch),
        heads=Heads.of(net),
        states=rows(net.states),
        head_floats=net.shape.head_floats,
        norm=net.norm,
        eps=net.norm_eps,
        out=rows(out),
    )
    return [prepare(x, batch, net), recurrence]
