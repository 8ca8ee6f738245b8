"""Latent attention in its folded form: the keys' weights go into the queries, and the values' come last.

    folded[tokens, heads * kv_lora_rank] = each head's plain query, through its key weights
    folded                             = the mean of the latents, by softmax(folded . latent + rotary . key)
    out[tokens, heads * value_dim]     = each head's mean, through its value weights

A prompt takes this form too. Expanding its keys would be less work, but would round otherwise, and a token's
bits must not depend on whether it is decoded, recomputed or reused.

A task is one token and PANEL heads, which fill a tile's lanes. It walks the context in blocks that begin at
multiples of LATENT_BLOCK, and widens each block once, to serve both as keys and as values.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.attention import Tokens, Visit, multiply_visit
from tp_engine.kernels.attention.cpu.rope import multiply_by_scales
from tp_engine.kernels.attention.cpu.softmax import LOWEST
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.mla.cpu.head_matmul import head_matmul
from tp_engine.kernels.mla.cpu.store import Pages, pages_of, pages_pointer_type
from tp_engine.kernels.mla.cpu.workspace import LATENT_BLOCK, LATENT_TOKENS, folded_stride, latent_stride
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Numbers,
    Rows,
    ceil_div,
    instruction,
    is_given,
    recast,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, load, maximum, scatter, store, store_upto
from tp_engine.kernels.sizes import MLAShape


class Room(NamedTuple):
    """A task's scratch, which `latent_scratch_floats` has sized."""

    queries: Rows  # [kv_lora_rank + qk_rope_head_dim, PANEL], scaled
    latents: Rows  # [LATENT_BLOCK, kv_lora_rank + qk_rope_head_dim]
    scores: Rows  # [LATENT_BLOCK, PANEL]
    weights: Rows  # [PANEL, LATENT_BLOCK]
    sums: Rows  # [PANEL, kv_lora_rank]
    largest: Floats  # [PANEL] of each head's scores so far
    totals: Floats  # [PANEL] of its weights
    decays: Floats  # [PANEL] what the latest block leaves of the sums before it


@subroutine
def _lay_out(scratch: Floats, cached_dim: int, stride: int) -> Room:
    queries = Rows(scratch, PANEL)
    latents = Rows(row_of(queries, cached_dim), stride)
    scores = Rows(row_of(latents, LATENT_BLOCK), PANEL)
    weights = Rows(row_of(scores, LATENT_BLOCK), LATENT_BLOCK)
    sums = Rows(row_of(weights, PANEL), stride)
    largest = row_of(sums, PANEL)
    return Room(queries, latents, scores, weights, sums, largest, largest + PANEL, largest + 2 * PANEL)


@subroutine
def _start(room: Room, folded: Floats, queries: Floats, heads: int, shape: MLAShape, scale: float) -> None:
    """Give each head's query a lane, and clear its sums."""
    for head in range(PANEL):
        own_folded = folded + head * shape.kv_lora_rank
        own_rotary = queries + (
            head * (shape.qk_nope_head_dim + shape.qk_rope_head_dim) + shape.qk_nope_head_dim
        )
        for i in range(shape.kv_lora_rank):
            row_of(room.queries, i)[head] = own_folded[i] * scale if head < heads else 0
        for i in range(shape.qk_rope_head_dim):
            row_of(room.queries, shape.kv_lora_rank + i)[head] = own_rotary[i] * scale if head < heads else 0
        for i in range(0, room.sums.stride, LANES):
            store(row_of(room.sums, head), i, 0)
        room.largest[head] = LOWEST
        room.totals[head] = 0


@subroutine
def _apply_cache_scales(folded: Floats, heads: int, shape: MLAShape, cache: Pages) -> None:
    """Scaling the heads' queries, and later their means, is cheaper than scaling every cached latent."""
    if is_given(cache.scales):
        for head in range(heads):
            multiply_by_scales(folded + head * shape.kv_lora_rank, cache.scales, shape.kv_lora_rank)


@subroutine
def _widen(cache: Pages, page_table: Ints, positions: range, cached_dim: int, out: Rows) -> None:
    for row, position in enumerate(positions):
        index, in_page = divmod(position, cache.page_size)
        slot = cache.data + (page_table[index] * cache.page_stride + in_page * cached_dim)
        for i in range(0, cached_dim, LANES):
            store(row_of(out, row), i, load(slot, i))


@subroutine
def _weigh(room: Room, count: int, heads: int) -> None:
    """Turn a block's scores into weights, and scale what came before to the new largest score."""
    for lane in range(0, PANEL, LANES):
        before = load(room.largest, lane)
        largest = before
        for position in range(count):
            largest = maximum(load(row_of(room.scores, position), lane), largest)
        decay = exp(before - largest)
        total = load(room.totals, lane) * decay
        for position in range(count):
            weights = exp(load(row_of(room.scores, position), lane) - largest)
            total = total + weights
            scatter(row_of(room.weights, lane) + position, LATENT_BLOCK, LANES, weights)
        store(room.largest, lane, largest)
        store(room.totals, lane, total)
        store(room.decays, lane, decay)
    for head in range(heads):
        sums = row_of(room.sums, head)
        for i in range(0, room.sums.stride, LANES):
            store(sums, i, load(sums, i) * room.decays[head])


@instruction(Numbers("float32"), Floats)
def _as_numbers(b: Any, floats: Any) -> Any:
    return floats


@subroutine
def _as_operand(matrix: Rows, depth: int, width: int, carries: bool) -> Visit:
    """It is in the thread's own scratch, so there is nothing to prefetch."""
    start = recast(matrix.data, np.uint8)
    return Visit(
        data=_as_numbers(matrix.data),
        depth_stride=matrix.stride,
        depth=depth,
        width=width,
        step_bytes=0,
        ahead=(start, start, start, start),
        carries=carries,
    )


@Kernel
def _attend_to_latents(
    task: int,
    scratch: Floats,
    *,
    queries: Rows,
    folded: Rows,
    batch: Tokens,
    shape: MLAShape,
    cache: Pages,
    scratch_stride: int,
    scale: float,
) -> None:
    # Late tokens have the most to do, and go first.
    tokens_after, panel = divmod(task, ceil_div(shape.heads, PANEL))
    token = batch.size - 1 - tokens_after
    sequence = batch.sequence_of[token]
    if sequence < 0:
        return
    first_head = panel * PANEL
    heads = min(PANEL, shape.heads - first_head)
    cached_dim = shape.kv_lora_rank + shape.qk_rope_head_dim
    own_folded = row_of(folded, token) + first_head * shape.kv_lora_rank
    own_queries = row_of(queries, token) + first_head * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    room = _lay_out(scratch, cached_dim, scratch_stride)
    _apply_cache_scales(own_folded, heads, shape, cache)
    _start(room, own_folded, own_queries, heads, shape, scale)

    page_table = batch.pages + batch.page_starts[sequence]
    end = batch.positions[token] + 1
    for start in range(0, end, LATENT_BLOCK):
        count = min(LATENT_BLOCK, end - start)
        _widen(cache, page_table, range(start, start + count), cached_dim, room.latents)
        multiply_visit(count, room.latents, _as_operand(room.queries, cached_dim, PANEL, False), room.scores)
        _weigh(room, count, heads)
        values = _as_operand(room.latents, count, shape.kv_lora_rank, True)
        multiply_visit(heads, room.weights, values, room.sums)

    for head in range(heads):
        mean = own_folded + head * shape.kv_lora_rank
        for i in range(0, shape.kv_lora_rank, LANES):
            store_upto(mean, i, shape.kv_lora_rank, load(row_of(room.sums, head), i) / room.totals[head])
    _apply_cache_scales(own_folded, heads, shape, cache)


class MLARunner:
    """Makes the launches of `Ops.attend_to_latents`, on a buffer that `folded_floats` has sized."""

    def __init__(self, folded: Tensor) -> None:
        self._folded = folded

    def launches(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> list[Launch]:
        shape = attention.shape
        width = shape.heads * shape.kv_lora_rank
        launches = []
        for first in range(0, len(queries), LATENT_TOKENS):
            chunk = slice(first, first + LATENT_TOKENS)
            tokens = len(queries[chunk])
            folded = self._folded[: tokens * folded_stride(shape)].view(tokens, -1)[:, :width]
            attend = _attend_to_latents.reading(pages_pointer_type(attention))(
                tokens * ceil_div(shape.heads, PANEL),
                queries=rows(queries[chunk]),
                folded=rows(folded),
                batch=Tokens(
                    tokens, batch.positions[chunk], batch.sequence_of[chunk], batch.page_starts, batch.pages
                ),
                shape=shape,
                cache=pages_of(attention),
                scratch_stride=latent_stride(shape),
                scale=attention.scale,
            )
            launches += [
                head_matmul(queries[chunk], attention.key_weights, folded),
                attend,
                head_matmul(folded, attention.value_weights, out[chunk]),
            ]
        return launches
