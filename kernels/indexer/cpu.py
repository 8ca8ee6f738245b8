"""The lightning indexer in Numba: the write of its keys, their scores, and the top-k of those.

A scoring task is one token and a share of its keys. The token's heads fill a tile's lanes, and each key's
score is summed in the same order whatever the task, so a token's picks do not depend on its batch. A second
launch finds each token's k-th best score by radix select, and then writes the entries that reach it.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.attention import Tokens, multiply_visit
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.indexer.workspace import KEY_BLOCK, RADIX_BITS
from tp_engine.kernels.mla.cpu.shared_kv import as_operand
from tp_engine.kernels.mla.cpu.store import TOKENS_PER_TASK, Step, rotate
from tp_engine.kernels.ops import Batch, IndexKeys, IndexKeyWriter, format_of
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Numbers,
    Rows,
    Stored,
    ceil_div,
    inlined,
    recast,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import (
    fma,
    lane_sum,
    load,
    load_upto,
    maximum,
    splat,
    store,
    store_upto,
)
from tp_engine.kernels.runtime.cpu.workspace import TASKS_PER_THREAD

BUCKETS = 1 << RADIX_BITS


class KeyPages(NamedTuple):
    """One layer's paged cache of index keys. A page is [entries, head_dim]."""

    data: Stored
    page_stride: int
    entries: int
    head_dim: int


class LayerNorm(NamedTuple):
    """The weights of the keys' LayerNorm."""

    weight: Floats
    bias: Floats
    eps: float


class Budget(NamedTuple):
    """What decides how many entries a token sees, and how many it picks."""

    tokens_per_entry: int
    top_k: int


def _pages_of(pages: Tensor) -> KeyPages:
    return KeyPages(pages, pages.stride(0), pages.shape[1], pages.shape[2])


@subroutine
def _layer_norm(x: Floats, width: int, norm: LayerNorm) -> None:
    mean = 0.0
    for i in range(width):
        mean += x[i] / width
    variance = 0.0
    for i in range(width):
        variance += (x[i] - mean) ** 2 / width
    factor = 1 / np.sqrt(variance + norm.eps)
    for i in range(width):
        x[i] = (x[i] - mean) * factor * norm.weight[i] + norm.bias[i]


@Kernel
def _store_index_keys(
    task: int,
    _: Floats,
    *,
    queries: Rows,
    keys: Rows,
    cos_sin: Rows,
    step: Step,
    heads: int,
    pairs: int,
    cache: KeyPages,
    norm: LayerNorm,
    rope_interleave: bool,
) -> None:
    for token in range(task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, step.tokens)):
        if step.slots[token] < 0:
            continue
        angles = row_of(cos_sin, step.positions[token])
        for head in range(heads):
            rotate(row_of(queries, token) + head * cache.head_dim, angles, pairs, rope_interleave)
        key = row_of(keys, token)
        _layer_norm(key, cache.head_dim, norm)
        rotate(key, angles, pairs, rope_interleave)

        page, in_page = divmod(np.int64(step.slots[token]), cache.entries)
        slot = cache.data + (page * cache.page_stride + in_page * cache.head_dim)
        for i in range(0, cache.head_dim, LANES):
            store_upto(slot, i, cache.head_dim, load_upto(key, i, cache.head_dim))


def store_index_keys(
    queries: Tensor, keys: Tensor, cos_sin: Tensor, batch: Batch, writer: IndexKeyWriter
) -> Launch:
    """Return the launch of `Ops.store_index_keys`."""
    return _store_index_keys.reading(Numbers(format_of(writer.pages)))(
        ceil_div(len(queries), TOKENS_PER_TASK),
        queries=rows(queries),
        keys=rows(keys),
        cos_sin=rows(cos_sin),
        step=Step(len(queries), batch.positions, batch.slots),
        heads=queries.shape[1] // keys.shape[1],
        pairs=cos_sin.shape[1] // 2,
        cache=_pages_of(writer.pages),
        norm=LayerNorm(writer.norm, writer.norm_bias, writer.norm_eps),
        rope_interleave=writer.rope_interleave,
    )


@inlined
def _visible(batch: Tokens, token: int, budget: Budget) -> int:
    """Return the number of entries that a token sees."""
    return (batch.positions[token] + 1) // budget.tokens_per_entry if batch.sequence_of[token] >= 0 else 0


@subroutine
def _load_keys(cache: KeyPages, block_table: Ints, first: int, count: int, out: Rows) -> None:
    """Copy `count` keys from the paged cache to `out`, as float32."""
    index, in_page = divmod(first, cache.entries)
    for row in range(count):
        if in_page == cache.entries:
            index += 1
            in_page = 0
        slot = cache.data + (block_table[index] * cache.page_stride + in_page * cache.head_dim)
        for i in range(0, cache.head_dim, LANES):
            store(row_of(out, row), i, load(slot, i))
        in_page += 1


@Kernel
def _score_keys(
    task: int,
    scratch: Floats,
    *,
    queries: Rows,
    head_weights: Rows,
    scores: Rows,
    batch: Tokens,
    cache: KeyPages,
    budget: Budget,
    heads: int,
    splits: int,
) -> None:
    token, split = divmod(task, splits)
    visible = _visible(batch, token, budget)
    if visible <= budget.top_k:  # It picks every entry, whatever their scores.
        return
    lanes = ceil_div(heads, PANEL) * PANEL
    transposed = Rows(scratch, lanes)  # [head_dim, lanes]: the queries, with a lane for each head
    weights = row_of(transposed, cache.head_dim)  # [lanes]
    products = Rows(weights + lanes, lanes)  # [KEY_BLOCK, lanes]
    keys = Rows(row_of(products, KEY_BLOCK), ceil_div(cache.head_dim, LANES) * LANES)  # [KEY_BLOCK, head_dim]
    for head in range(lanes):
        weights[head] = row_of(head_weights, token)[head] if head < heads else 0
        for i in range(cache.head_dim):
            row_of(transposed, i)[head] = (
                row_of(queries, token)[head * cache.head_dim + i] if head < heads else 0
            )

    block_table = batch.pages + batch.page_starts[batch.sequence_of[token]]
    blocks = ceil_div(visible, KEY_BLOCK)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        first = block * KEY_BLOCK
        count = min(KEY_BLOCK, visible - first)
        _load_keys(cache, block_table, first, count, keys)
        multiply_visit(count, keys, as_operand(transposed, cache.head_dim, lanes, False), products)
        for key in range(count):
            sums = splat(0.0)
            for lane in range(0, lanes, LANES):
                sums = fma(maximum(load(row_of(products, key), lane), 0.0), load(weights, lane), sums)
            row_of(scores, token)[first + key] = lane_sum(sums)


@inlined
def _rank(bits: int) -> int:
    """Map the bits of a float32 to a number from 0 up to 2^32 that orders as the floats do."""
    return 2**31 + (-(bits & 0x7FFFFFFF) if bits < 0 else bits)


@subroutine
def _find_cutoff(score_bits: Ints, visible: int, top_k: int, counts: Ints) -> tuple[int, int, int]:
    """Narrow down the k-th best score, some bits at a time.

    Return (shift, cutoff, ties). The picks are the entries whose rank >> shift is above the cutoff, and the
    first `ties` of those for which it equals the cutoff.
    """
    shift = 3 * RADIX_BITS
    cutoff = 0
    wanted = top_k
    while shift > 0:
        for bucket in range(BUCKETS):
            counts[bucket] = 0
        shift -= RADIX_BITS
        for entry in range(visible):
            leading = _rank(score_bits[entry]) >> shift
            if leading >> RADIX_BITS == cutoff:
                counts[leading & (BUCKETS - 1)] += 1
        bucket = BUCKETS - 1
        while counts[bucket] < wanted:
            wanted -= counts[bucket]
            bucket -= 1
        cutoff = cutoff << RADIX_BITS | bucket
        if counts[bucket] == wanted:
            break
    return shift, cutoff, wanted


@Kernel
def _select_keys(
    token: int, scratch: Floats, *, scores: Rows, batch: Tokens, budget: Budget, out: Ints, out_stride: int
) -> None:
    selected = out + token * out_stride
    visible = _visible(batch, token, budget)
    if visible <= budget.top_k:
        for entry in range(budget.top_k):
            selected[entry] = entry if entry < visible else -1
        return
    score_bits = recast(row_of(scores, token), np.int32)
    shift, cutoff, ties = _find_cutoff(score_bits, visible, budget.top_k, recast(scratch, np.int32))
    count = 0
    for entry in range(visible):
        leading = _rank(score_bits[entry]) >> shift
        if leading == cutoff:
            ties -= 1
        if leading > cutoff or (leading == cutoff and ties >= 0):
            selected[count] = entry
            count += 1


class KeySelector:
    """Builds the launches of `Ops.select_keys`, using a buffer of the shape that `cpu_scores_shape` gives."""

    def __init__(self, scores: Tensor, threads: int) -> None:
        self._scores = scores
        self._threads = threads

    def launches(
        self, queries: Tensor, head_weights: Tensor, batch: Batch, keys: IndexKeys, out: Tensor
    ) -> list[Launch]:
        """Return two launches for each round of tokens: their scores, and their top-k."""
        launches = []
        for first in range(0, len(queries), len(self._scores)):
            chunk = slice(first, first + len(self._scores))
            tokens = len(queries[chunk])
            shared = {
                "scores": rows(self._scores),
                "batch": Tokens(
                    tokens, batch.positions[chunk], batch.sequence_of[chunk], batch.page_starts, batch.pages
                ),
                "budget": Budget(keys.tokens_per_entry, top_k=out.shape[1]),
            }
            splits = ceil_div(TASKS_PER_THREAD * self._threads, tokens)
            score = _score_keys.reading(Numbers(format_of(keys.pages)))(
                tokens * splits,
                queries=rows(queries[chunk]),
                head_weights=rows(head_weights[chunk]),
                cache=_pages_of(keys.pages),
                heads=head_weights.shape[1],
                splits=splits,
                **shared,
            )
            launches += [score, _select_keys(tokens, out=out[chunk], out_stride=out.stride(0), **shared)]
        return launches
