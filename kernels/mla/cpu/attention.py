"""Weight-absorbed MLA in Numba: W_UK is applied to the queries, and W_UV to the attention's result.

    absorbed[tokens, heads * kv_lora_rank] = each head's q_nope, times its W_UK
    absorbed = the mean of the latents, weighted by softmax(absorbed . latent + q_rope . k_rope)
    out[tokens, heads * value_dim] = each head's mean, times its W_UV

Prefill uses this form too. Decompressing the keys would be less work, but would round differently, and a
token's bits must not depend on whether it is decoded, recomputed or reused.

A task is one token and PANEL heads, which fill a tile's lanes. It walks the context in blocks that begin at
multiples of LATENT_BLOCK, and converts each block to float32 once, to serve as both keys and values.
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
from tp_engine.kernels.mla.cpu.workspace import LATENT_BLOCK, LATENT_TOKENS, absorbed_stride, latent_stride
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


class TaskScratch(NamedTuple):
    """The arrays in one task's scratch memory, whose size `latent_scratch_floats` gives."""

    queries: Rows  # [kv_lora_rank + qk_rope_head_dim, PANEL], scaled
    latents: Rows  # [LATENT_BLOCK, kv_lora_rank + qk_rope_head_dim]
    scores: Rows  # [LATENT_BLOCK, PANEL]
    weights: Rows  # [PANEL, LATENT_BLOCK]
    sums: Rows  # [PANEL, kv_lora_rank]
    largest: Floats  # [PANEL] each head's running max
    denominators: Floats  # [PANEL] each head's softmax denominator
    decays: Floats  # [PANEL] the factor by which the latest block rescales the earlier sums


@subroutine
def _lay_out(scratch: Floats, cached_dim: int, stride: int) -> TaskScratch:
    queries = Rows(scratch, PANEL)
    latents = Rows(row_of(queries, cached_dim), stride)
    scores = Rows(row_of(latents, LATENT_BLOCK), PANEL)
    weights = Rows(row_of(scores, LATENT_BLOCK), LATENT_BLOCK)
    sums = Rows(row_of(weights, PANEL), stride)
    largest = row_of(sums, PANEL)
    return TaskScratch(queries, latents, scores, weights, sums, largest, largest + PANEL, largest + 2 * PANEL)


@subroutine
def _start(
    work: TaskScratch, absorbed: Floats, queries: Floats, heads: int, shape: MLAShape, scale: float
) -> None:
    """Transpose the scaled queries so that each head has a SIMD lane, and reset the online softmax."""
    for head in range(PANEL):
        own_absorbed = absorbed + head * shape.kv_lora_rank
        q_rope = queries + (head * (shape.qk_nope_head_dim + shape.qk_rope_head_dim) + shape.qk_nope_head_dim)
        for i in range(shape.kv_lora_rank):
            row_of(work.queries, i)[head] = own_absorbed[i] * scale if head < heads else 0
        for i in range(shape.qk_rope_head_dim):
            row_of(work.queries, shape.kv_lora_rank + i)[head] = q_rope[i] * scale if head < heads else 0
        for i in range(0, work.sums.stride, LANES):
            store(row_of(work.sums, head), i, 0)
        work.largest[head] = LOWEST
        work.denominators[head] = 0


@subroutine
def _apply_cache_scales(absorbed: Floats, heads: int, shape: MLAShape, cache: Pages) -> None:
    """Multiply each head's row by the KV cache's scales for the latent, if there are any.

    Scaling the queries, and later the results, is cheaper than scaling every cached latent.
    """
    if is_given(cache.scales):
        for head in range(heads):
            multiply_by_scales(absorbed + head * shape.kv_lora_rank, cache.scales, shape.kv_lora_rank)


@subroutine
def _load_latents(cache: Pages, block_table: Ints, positions: range, cached_dim: int, out: Rows) -> None:
    """Copy these positions' latents and RoPE keys from the paged cache to `out`, as float32."""
    for row, position in enumerate(positions):
        index, in_page = divmod(position, cache.page_size)
        slot = cache.data + (block_table[index] * cache.page_stride + in_page * cached_dim)
        for i in range(0, cached_dim, LANES):
            store(row_of(out, row), i, load(slot, i))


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
def _as_operand(matrix: Rows, depth: int, width: int, carries: bool) -> Visit:
    """Describe a matrix as the right operand of a tile multiplication.

    The matrix is in the thread's own scratch, so there is nothing to prefetch.
    """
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
    absorbed: Rows,
    batch: Tokens,
    shape: MLAShape,
    cache: Pages,
    scratch_stride: int,
    scale: float,
) -> None:
    # Later tokens attend to the most positions, so they are scheduled first.
    tokens_after, panel = divmod(task, ceil_div(shape.heads, PANEL))
    token = batch.size - 1 - tokens_after
    sequence = batch.sequence_of[token]
    if sequence < 0:
        return
    first_head = panel * PANEL
    heads = min(PANEL, shape.heads - first_head)
    cached_dim = shape.kv_lora_rank + shape.qk_rope_head_dim
    own_absorbed = row_of(absorbed, token) + first_head * shape.kv_lora_rank
    own_queries = row_of(queries, token) + first_head * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    work = _lay_out(scratch, cached_dim, scratch_stride)
    _apply_cache_scales(own_absorbed, heads, shape, cache)
    _start(work, own_absorbed, own_queries, heads, shape, scale)

    block_table = batch.pages + batch.page_starts[sequence]
    end = batch.positions[token] + 1
    for start in range(0, end, LATENT_BLOCK):
        count = min(LATENT_BLOCK, end - start)
        _load_latents(cache, block_table, range(start, start + count), cached_dim, work.latents)
        multiply_visit(count, work.latents, _as_operand(work.queries, cached_dim, PANEL, False), work.scores)
        _softmax_step(work, count, heads)
        values = _as_operand(work.latents, count, shape.kv_lora_rank, True)
        multiply_visit(heads, work.weights, values, work.sums)

    for head in range(heads):
        mean = own_absorbed + head * shape.kv_lora_rank
        for i in range(0, shape.kv_lora_rank, LANES):
            store_upto(
                mean, i, shape.kv_lora_rank, load(row_of(work.sums, head), i) / work.denominators[head]
            )
    _apply_cache_scales(own_absorbed, heads, shape, cache)


class MLARunner:
    """Builds the launches of `Ops.attend_to_latents`, using a buffer whose size `absorbed_floats` gives."""

    def __init__(self, absorbed: Tensor) -> None:
        self._absorbed = absorbed

    def launches(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> list[Launch]:
        """Return three launches for every LATENT_TOKENS tokens: W_UK's GEMM, attention, and W_UV's GEMM."""
        shape = attention.shape
        width = shape.heads * shape.kv_lora_rank
        launches = []
        for first in range(0, len(queries), LATENT_TOKENS):
            chunk = slice(first, first + LATENT_TOKENS)
            tokens = len(queries[chunk])
            absorbed = self._absorbed[: tokens * absorbed_stride(shape)].view(tokens, -1)[:, :width]
            attend = _attend_to_latents.reading(pages_pointer_type(attention))(
                tokens * ceil_div(shape.heads, PANEL),
                queries=rows(queries[chunk]),
                absorbed=rows(absorbed),
                batch=Tokens(
                    tokens, batch.positions[chunk], batch.sequence_of[chunk], batch.page_starts, batch.pages
                ),
                shape=shape,
                cache=pages_of(attention),
                scratch_stride=latent_stride(shape),
                scale=attention.scale,
            )
            launches += [
                head_matmul(queries[chunk], attention.key_weights, absorbed),
                attend,
                head_matmul(absorbed, attention.value_weights, out[chunk]),
            ]
        return launches
