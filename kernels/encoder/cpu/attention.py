"""Bidirectional attention over packed sequences on the CPU, with no KV cache.

It works on transposes, so that the SIMD lanes hold a tile's queries: S.T = K @ Q.T, and O.T = V.T @ P.T. The
keys and values are then only broadcast, straight from the rows of the QKV projection, and the online softmax
needs no reduction across lanes.

Query tiles start at multiples of QUERIES within their sequence, so a token's bits do not depend on its batch.
A task takes one head, and the tiles that start in its own QUERIES rows.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from tp_engine.kernels.encoder.interface import EncoderAttention
from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I64,
    LANES,
    WORDS,
    Floats,
    Ints,
    Rows,
    ceil_div,
    every,
    fused,
    inlined,
    instruction,
    offset,
    read,
    row_of,
    spread,
    subroutine,
    write,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import (
    capped_exp,
    exp,
    first_lanes,
    load,
    load_upto,
    maximum,
    splat,
    store,
    store_upto,
    where,
)

QUERIES = 2 * LANES  # In a tile.
KEYS = 128  # The keys whose scores a tile holds at once. A multiple of TILE_ROWS.
TILE_ROWS = LANES // 2  # The rows of a GEMM's register tile, which take half of the registers.
LOWEST = np.float32(-3e38)  # Finite, so that subtracting it from -inf makes no NaN.


class Broadcast(NamedTuple):
    """The left operand of a GEMM, whose elements are broadcast one at a time. Strides count floats."""

    data: Floats
    rows: int
    depth: int
    row_stride: int
    depth_stride: int


class Head(NamedTuple):
    """One head's columns of the activations."""

    queries: Rows
    keys: Rows
    values: Rows
    out: Rows
    size: int


@instruction(types.void, Broadcast, int, Floats, Floats, bool)
def _multiply_tile(b: Any, left: Broadcast, first_row: Any, right: Any, out: Any, accumulate: Any) -> None:
    """Compute TILE_ROWS rows of out [rows, QUERIES] (+)= left [rows, depth] @ right [depth, QUERIES].

    Rows past the last repeat it, so `out` must have room for whole tiles.
    """
    last = b.sub(left.rows, I64(1))
    sources, targets, sums = [], [], []
    for place in range(TILE_ROWS):
        row = b.add(first_row, I64(place))
        sources.append(
            offset(b, left.data, (b.select(b.icmp_signed("<", row, last), row, last), left.row_stride))
        )
        for half in range(2):
            targets.append(offset(b, out, (row, QUERIES), (half, LANES)))
            start = b.select(accumulate, read(b, targets[-1], FLOATS), every(FLOATS, 0.0))
            sums.append(cgutils.alloca_once_value(b, start))
    with cgutils.for_range(b, left.depth) as step:
        halves = [
            read(b, offset(b, right, (step.index, QUERIES), (half, LANES)), FLOATS) for half in range(2)
        ]
        for place, source in enumerate(sources):
            factor = spread(b, b.load(offset(b, source, (step.index, left.depth_stride))))
            for half, total in zip(halves, sums[2 * place : 2 * place + 2], strict=True):
                b.store(fused(b, factor, half, b.load(total)), total)
    for target, total in zip(targets, sums, strict=True):
        write(b, target, b.load(total))


@subroutine
def _multiply(left: Broadcast, right: Floats, out: Floats, accumulate: bool) -> None:
    for row in range(0, left.rows, TILE_ROWS):
        _multiply_tile(left, row, right, out, accumulate)


@instruction(types.void, Floats, int, Floats, int)
def _transpose(b: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
    """Transpose a square of LANES by LANES floats, by interleaving its rows log2(LANES) times."""
    half = LANES // 2
    square = [read(b, offset(b, source, (row, source_stride)), FLOATS) for row in range(LANES)]
    orders = [WORDS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
    for _ in range(half.bit_length()):
        square = [
            b.shuffle_vector(square[row], square[row + half], it) for row in range(half) for it in orders
        ]
    for row, values in enumerate(square):
        write(b, offset(b, target, (row, target_stride)), values)


@instruction(types.void, Floats, Floats, Floats)
def _exponentiate_two_keys(b: Any, scores: Any, running_max: Any, denominator: Any) -> None:
    """Replace two keys' scores with exp(score - max), and add those to the denominator [QUERIES]."""
    one_key = ir.VectorType(FLOATS.element, QUERIES)
    two_keys = ir.VectorType(FLOATS.element, 2 * QUERIES)

    def lanes(values: Any, indices: list[int]) -> Any:
        return b.shuffle_vector(values, values, ir.VectorType(WORDS.element, len(indices))(indices))

    shift = lanes(read(b, running_max, one_key), 2 * list(range(QUERIES)))
    weights = capped_exp(b, b.fsub(read(b, scores, two_keys), shift))
    write(b, scores, weights)
    first, second = (lanes(weights, list(range(start, start + QUERIES))) for start in (0, QUERIES))
    write(b, denominator, b.fadd(read(b, denominator, one_key), b.fadd(first, second)))


@inlined
def _hide_distant_keys(scores: Floats, keys: int, distance: int, window: int) -> None:
    """Set the scores outside the window to -inf. The first key is `distance` after the first query."""
    for key in range(keys):
        for lane in range(0, QUERIES, LANES):
            own_lane = distance + key - lane
            score = where(first_lanes(own_lane + window + 1), load(scores, key * QUERIES + lane), -np.inf)
            store(scores, key * QUERIES + lane, where(first_lanes(own_lane - window), -np.inf, score))


@inlined
def _update_softmax(scores: Floats, keys: int, state: Floats, accumulator: Floats, size: int) -> None:
    """Turn scores [keys, QUERIES] into softmax weights, and rescale what the earlier keys have left.

    `state` holds the running max and then the denominator, each [QUERIES].
    """
    for lane in range(0, QUERIES, LANES):
        store(scores, keys * QUERIES + lane, -np.inf)  # The keys are taken in pairs.
        even = odd = old_max = load(state, lane)
        for key in range(0, keys, 2):
            even = maximum(load(scores, key * QUERIES + lane), even)
            odd = maximum(load(scores, (key + 1) * QUERIES + lane), odd)
        new_max = maximum(even, odd)
        rescale = exp(old_max - new_max)
        store(state, lane, new_max)
        store(state, QUERIES + lane, load(state, QUERIES + lane) * rescale)
        for i in range(lane, size * QUERIES, QUERIES):
            store(accumulator, i, load(accumulator, i) * rescale)
    for key in range(0, keys, 2):
        _exponentiate_two_keys(scores + key * QUERIES, state, state + QUERIES)


@inlined
def _attend_tile(
    head: Head, first: int, start: int, end: int, scale: float, window: int, scratch: Floats
) -> None:
    """Compute the tile of queries from row `first`, in the sequence of rows [start, end)."""
    count = min(QUERIES, end - first)
    padded = ceil_div(head.size, LANES) * LANES
    state = scratch
    square = state + 2 * QUERIES  # [LANES, LANES], on its way into or out of a transpose
    scores = square + LANES * LANES  # [KEYS + 1, QUERIES]
    queries = scores + (KEYS + 1) * QUERIES  # [padded, QUERIES]
    accumulator = queries + padded * QUERIES  # [padded, QUERIES]

    for lane in range(0, QUERIES, LANES):
        store(state, lane, LOWEST)
        store(state, QUERIES + lane, 0)
        for i in range(0, padded, LANES):
            for row in range(LANES):
                source = row_of(head.queries, first + min(lane + row, count - 1))
                store(square, row * LANES, load_upto(source, i, head.size) * scale)
            _transpose(queries + (i * QUERIES + lane), QUERIES, square, LANES)

    low, high = start, end
    if window:
        low, high = max(start, first - window), min(end, first + count + window)
    for key in range(low, high, KEYS):
        keys = min(KEYS, high - key)
        _multiply(
            Broadcast(row_of(head.keys, key), keys, head.size, head.keys.stride, 1), queries, scores, False
        )
        if window:
            _hide_distant_keys(scores, keys, key - first, window)
        _update_softmax(scores, keys, state, accumulator, head.size if key > low else 0)
        values = Broadcast(row_of(head.values, key), head.size, keys, 1, head.values.stride)
        _multiply(values, scores, accumulator, key > low)

    for lane in range(0, count, LANES):
        reciprocal = splat(1) / load(state, QUERIES + lane)
        for i in range(lane, head.size * QUERIES, QUERIES):
            store(accumulator, i, load(accumulator, i) * reciprocal)
        for i in range(0, padded, LANES):
            _transpose(square, LANES, accumulator + (i * QUERIES + lane), QUERIES)
            for row in range(min(LANES, count - lane)):
                store_upto(row_of(head.out, first + lane + row), i, head.size, load(square, row * LANES))


@Kernel
def _encoder_attention(
    task: int,
    scratch: Floats,
    *,
    queries: Rows,
    keys: Rows,
    values: Rows,
    out: Rows,
    bounds: Ints,
    tokens: int,
    head_dim: int,
    group: int,
    window: int,
    scale: float,
) -> None:
    # Consecutive tasks share a head, whose keys and values then stay in the cache.
    number, block = divmod(task, ceil_div(tokens, QUERIES))
    column, kv_column = number * head_dim, number // group * head_dim
    head = Head(
        Rows(queries.data + column, queries.stride),
        Rows(keys.data + kv_column, keys.stride),
        Rows(values.data + kv_column, values.stride),
        Rows(out.data + column, out.stride),
        head_dim,
    )
    for token in range(block * QUERIES, min((block + 1) * QUERIES, tokens)):
        start, end = np.int64(bounds[2 * token]), np.int64(bounds[2 * token + 1])
        if start == end:
            for i in range(0, head_dim, LANES):
                store_upto(row_of(head.out, token), i, head_dim, 0)
        elif (token - start) % QUERIES == 0:
            _attend_tile(head, token, start, end, scale, window, scratch)


def encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, attention: EncoderAttention, out: Tensor
) -> Launch:
    """Return the launch of `Ops.encoder_attention`. Any thread's scratch has room for a tile."""
    tokens, width = queries.shape
    return _encoder_attention(
        ceil_div(tokens, QUERIES) * (width // attention.head_dim),
        queries=rows(queries),
        keys=rows(keys),
        values=rows(values),
        out=rows(out),
        bounds=bounds,
        tokens=tokens,
        head_dim=attention.head_dim,
        group=width // keys.shape[1],
        window=attention.window,
        scale=attention.scale,
    )
