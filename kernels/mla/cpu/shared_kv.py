"""The online softmax of PANEL heads over cached rows that serve as both keys and values, in Numba.

This is the inner loop of weight-absorbed MLA, and of any attention like it. The caller puts the queries in
the scratch, calls `start`, and then copies the rows in and calls `attend_to_block`, LATENT_BLOCK rows at a
time.
"""

from typing import Any, NamedTuple

import numpy as np

from tp_engine.kernels.attention.cpu.attention import Visit, multiply_visit
from tp_engine.kernels.attention.cpu.softmax import LOWEST
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.mla.cpu.workspace import LATENT_BLOCK
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Numbers,
    Rows,
    instruction,
    recast,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.simd import exp, load, maximum, scatter, store, store_upto


class TaskScratch(NamedTuple):
    """The arrays in one task's scratch memory, whose size `shared_kv_scratch_floats` gives."""

    queries: Rows  # [cached_dim, PANEL], scaled
    latents: Rows  # [LATENT_BLOCK, cached_dim]
    scores: Rows  # [LATENT_BLOCK, PANEL]
    weights: Rows  # [PANEL, LATENT_BLOCK]
    sums: Rows  # [PANEL, value_dim]
    largest: Floats  # [PANEL] each head's running max
    denominators: Floats  # [PANEL] each head's softmax denominator
    decays: Floats  # [PANEL] the factor by which the latest block rescales the earlier sums


@subroutine
def lay_out(scratch: Floats, cached_dim: int, stride: int) -> TaskScratch:
    """Place the arrays in the scratch. `stride` is from `shared_kv_stride`."""
    queries = Rows(scratch, PANEL)
    latents = Rows(row_of(queries, cached_dim), stride)
    scores = Rows(row_of(latents, LATENT_BLOCK), PANEL)
    weights = Rows(row_of(scores, LATENT_BLOCK), LATENT_BLOCK)
    sums = Rows(row_of(weights, PANEL), stride)
    largest = row_of(sums, PANEL)
    return TaskScratch(queries, latents, scores, weights, sums, largest, largest + PANEL, largest + 2 * PANEL)


@subroutine
def start(work: TaskScratch) -> None:
    """Reset every head's softmax to that of no rows."""
    for head in range(PANEL):
        for i in range(0, work.sums.stride, LANES):
            store(row_of(work.sums, head), i, 0)
        work.largest[head] = LOWEST
        work.denominators[head] = 0


@subroutine
def _softmax_step(work: TaskScratch, count: int, heads: int) -> None:
    """Turn a block's scores into softmax weights, and rescale the earlier sums to the new running max."""
    for lane in range(0, PANEL, LANES):
        before = load(work.largest, lane)
        largest = before
        for position in range(count):
            largest = maximum(load(row_of(work.scores, position), lane), largest)
        decay = exp(before - largest)
        denominator = load(work.denominators, lane) * decay
        for position in range(count):
            weights = exp(load(row_of(work.scores, position), lane) - largest)
            denominator = denominator + weights
            scatter(row_of(work.weights, lane) + position, LATENT_BLOCK, LANES, weights)
        store(work.largest, lane, largest)
        store(work.denominators, lane, denominator)
        store(work.decays, lane, decay)
    for head in range(heads):
        sums = row_of(work.sums, head)
        for i in range(0, work.sums.stride, LANES):
            store(sums, i, load(sums, i) * work.decays[head])


@instruction(Numbers("float32"), Floats)
def _as_numbers(b: Any, floats: Any) -> Any:
    return floats


@subroutine
def as_operand(matrix: Rows, depth: int, width: int, carries: bool) -> Visit:
    """Describe a matrix as the right operand of a tile multiplication.

    The matrix is in the thread's own scratch, so there is nothing to prefetch.
    """
    return Visit(
        data=_as_numbers(matrix.data),
        depth_stride=matrix.stride,
        depth=depth,
        width=width,
        step_bytes=0,
        ahead=recast(matrix.data, np.uint8),
        carries=carries,
    )


@subroutine
def attend_to_block(work: TaskScratch, count: int, heads: int, cached_dim: int, value_dim: int) -> None:
    """Add the first `count` rows of `work.latents`. A row's first `value_dim` elements are its value."""
    multiply_visit(count, work.latents, as_operand(work.queries, cached_dim, PANEL, False), work.scores)
    _softmax_step(work, count, heads)
    multiply_visit(heads, work.weights, as_operand(work.latents, count, value_dim, True), work.sums)


@subroutine
def write_means(work: TaskScratch, heads: int, value_dim: int, out: Floats) -> None:
    """Write each head's softmax-weighted mean of the values to out [heads * value_dim]."""
    for head in range(heads):
        for i in range(0, value_dim, LANES):
            mean = load(row_of(work.sums, head), i) / work.denominators[head]
            store_upto(out + head * value_dim, i, value_dim, mean)
