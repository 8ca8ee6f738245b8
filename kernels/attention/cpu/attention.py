"""Causal attention over paged KV, for prefill, decode and shared prefixes at once.

queries and out are [tokens, heads * head_dim]. A task takes one KV head and a block of tokens; its rows are
their query heads. It walks the context in spans that begin at multiples of SPAN (spans.py), and merges the
spans' records (softmax.py).

When tasks are too few for the threads, each is split by spans, and the last split to finish merges them.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.rope import multiply_by_scales
from tp_engine.kernels.attention.cpu.softmax import LARGEST, SUMS, TOTAL, merge
from tp_engine.kernels.attention.cpu.spans import (
    Cache,
    Scoring,
    Tokens,
    attend_to_span,
    cache_of,
    cache_pointer_type,
)
from tp_engine.kernels.gemm.cpu.float_tile import put_in_order
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Longs,
    Rows,
    ceil_div,
    fetch_add,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, lane_max, lane_sum, load, load_upto, store, store_upto
from tp_engine.kernels.runtime.cpu.workspace import SPAN, TASK_ROWS, TASKS_PER_THREAD

NO_WINDOW = 2**31


class Work(NamedTuple):
    """How a launch is divided."""

    block: int  # Tokens in a task.
    splits: int  # The most that a task is split into.
    arrivals: (
        Longs  # For each task that may be split: how many of its splits have finished. 0 between launches.
    )
    parked: Floats  # For each such task: the records of its spans.
    parked_stride: int


@subroutine
def _spans_seen(tokens: Tokens, window: int) -> tuple[int, int]:
    """The first span that any of the tokens sees, and how many there are from there on."""
    earliest = NO_WINDOW
    latest = 0
    for token in range(tokens.size):
        earliest = min(earliest, tokens.positions[token])
        latest = max(latest, tokens.positions[token])
    first = max(0, earliest - window + 1) // SPAN
    return first, latest // SPAN + 1 - first


@subroutine
def _one_head(cache: Cache, head: int) -> Cache:
    start = head * cache.page_size * cache.head_dim
    return Cache(
        keys=cache.keys + start,
        values=cache.values + start,
        page_stride=cache.page_stride,
        kv_heads=cache.kv_heads,
        page_size=cache.page_size,
        head_dim=cache.head_dim,
        item_bytes=cache.item_bytes,
        gain=cache.gain,
    )


@subroutine
def _scale_queries(queries: Rows, tokens: int, cache: Cache, scoring: Scoring, scaled: Rows) -> None:
    """Give each query head a row of its own, filled out with zeros."""
    factor = scoring.scale * cache.gain
    for token in range(tokens):
        for member in range(scoring.group):
            source = row_of(queries, token) + member * cache.head_dim
            target = row_of(scaled, token * scoring.group + member)
            for i in range(0, scaled.stride, LANES):
                store(target, i, load_upto(source, i, cache.head_dim) * factor)


@subroutine
def _write_averages(
    records: Rows, tokens: Tokens, cache: Cache, scoring: Scoring, head: int, out: Rows
) -> None:
    """Divide each row's sum of values by its sum of weights."""
    for token in range(tokens.size):
        for member in range(scoring.group):
            record = row_of(records, token * scoring.group + member)
            for i in range(SUMS, records.stride, PANEL):
                put_in_order(record + i, cache.values)
            total = lane_sum(load(record, TOTAL))
            if is_given(scoring.sinks):
                total += lane_max(exp(scoring.sinks[head * scoring.group + member] - load(record, LARGEST)))
            is_padding = tokens.sequence_of[token] < 0
            factor = np.float32(0) if is_padding else cache.gain / total
            target = row_of(out, token) + member * cache.head_dim
            for i in range(0, cache.head_dim, LANES):
                store_upto(target, i, cache.head_dim, load(record, SUMS + i) * factor)
            if is_given(scoring.value_scales):
                multiply_by_scales(target, scoring.value_scales + head * cache.head_dim, cache.head_dim)


@Kernel
def _attend(
    ticket: int,
    scratch: Floats,
    *,
    queries: Rows,
    out: Rows,
    batch: Tokens,
    layer: Cache,
    scoring: Scoring,
    work: Work,
) -> None:
    blocks = ceil_div(batch.size, work.block)
    split, task = divmod(ticket, blocks * layer.kv_heads)
    blocks_after, head = divmod(task, layer.kv_heads)  # Late tokens have the most to do, and go first.
    first_token = (blocks - 1 - blocks_after) * work.block
    tokens = Tokens(
        size=min(work.block, batch.size - first_token),
        positions=batch.positions + first_token,
        sequence_of=batch.sequence_of + first_token,
        page_starts=batch.page_starts,
        pages=batch.pages,
    )
    first_span, spans = _spans_seen(tokens, scoring.window)
    splits = min(work.splits, spans)
    if split >= splits:
        return

    cache = _one_head(layer, head)
    first_column = head * scoring.group * cache.head_dim
    row_count = tokens.size * scoring.group
    scaled = Rows(scratch, ceil_div(cache.head_dim, PANEL) * PANEL)
    merged = Rows(row_of(scaled, row_count), SUMS + scaled.stride)
    latest = Rows(row_of(merged, row_count), merged.stride)
    parked = Rows(work.parked + task * work.parked_stride, merged.stride)
    own_queries = Rows(row_of(queries, first_token) + first_column, queries.stride)
    _scale_queries(own_queries, tokens.size, cache, scoring, scaled)

    for span in range(spans * split // splits, spans * (split + 1) // splits):
        if splits > 1:
            records = Rows(row_of(parked, span * row_count), parked.stride)
        else:
            records = latest if span > 0 else merged
        start = (first_span + span) * SPAN
        attend_to_span(start, scaled, tokens, cache, scoring, records, row_of(latest, row_count))
        if splits == 1 and span > 0:
            merge(merged, latest, row_count)

    if splits > 1:
        if fetch_add(work.arrivals + task, 1) < splits - 1:
            return
        work.arrivals[task] = 0
        merged = parked
        for span in range(1, spans):
            merge(merged, Rows(row_of(parked, span * row_count), parked.stride), row_count)
    own_out = Rows(row_of(out, first_token) + first_column, out.stride)
    _write_averages(merged, tokens, cache, scoring, head, own_out)


class AttentionRunner:
    """Makes the launches of `Ops.attend`. It owns what the splits of a task share."""

    def __init__(self, arrivals: Tensor, parked: Tensor, threads: int) -> None:
        self._arrivals = arrivals.zero_()
        self._parked = parked
        self._threads = threads

    def launch(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> Launch:
        tokens = len(queries)
        cache = cache_of(attention)
        group = attention.heads // cache.kv_heads
        # Blocks are as large as leaves each thread a few tasks.
        blocks_that_fit = ceil_div(tokens, max(1, TASK_ROWS // group))
        blocks_wanted = min(tokens, ceil_div(TASKS_PER_THREAD * self._threads, cache.kv_heads))
        block = ceil_div(tokens, max(blocks_that_fit, blocks_wanted))
        tasks = ceil_div(tokens, block) * cache.kv_heads
        may_split = block == 1 and tasks <= len(self._arrivals)
        splits = self._threads // math.gcd(self._threads, tasks) if may_split else 1
        return _attend.reading(cache_pointer_type(attention))(
            tasks * splits,
            queries=rows(queries),
            out=rows(out),
            batch=Tokens(tokens, batch.positions, batch.sequence_of, batch.page_starts, batch.pages),
            layer=cache,
            scoring=Scoring(
                group=group,
                window=attention.window or NO_WINDOW,
                sinks=attention.sinks,
                value_scales=attention.value_scales,
                scale=attention.scale,
                softcap=attention.softcap,
            ),
            work=Work(block, splits, self._arrivals, self._parked, self._parked.stride(0)),
        )
