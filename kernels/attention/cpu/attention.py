"""Causal paged attention on the CPU. One kernel serves prefill, decode and shared prefixes.

queries and out are [tokens, heads * head_dim]. A task takes one KV head and a block of consecutive tokens,
and its rows are those tokens' query heads. It walks the context in KV tiles of SPAN positions, which begin at
multiples of SPAN. Each KV tile gives a softmax state for each row, and softmax.py merges them in order.

Within a KV tile, consecutive tokens that read the same page form a run and share one GEMM, whether they are
one sequence's prefill chunk or several sequences with a common prefix. A row's result does not depend on
which run it is in.

When there are too few tasks for the threads, each task's KV tiles are split among several (split-KV), and the
last split to finish merges them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.cache import Cache, cache_of, cache_pointer_type
from tp_engine.kernels.attention.cpu.rope import multiply_by_scales
from tp_engine.kernels.attention.cpu.softmax import LARGEST, SUMS, TOTAL, clear, exponentiate, merge
from tp_engine.kernels.gemm.cpu.float_tile import multiply_page, put_in_order
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.gemm.cpu.tile import STREAMS, WIDEST, NextPages, Operand, Shape
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Bytes,
    Floats,
    Ints,
    Longs,
    Rows,
    Stored,
    ceil_div,
    fetch_add,
    inlined,
    is_given,
    recast,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, lane_max, lane_sum, load, load_upto, store, store_upto
from tp_engine.kernels.runtime.cpu.workspace import (
    RUN_ROOM,
    SCORE_STRIDE,
    SPAN,
    TASK_ROWS,
    TASKS_PER_THREAD,
    TILE_ROWS,
)

NO_WINDOW = 2**31


class Tokens(NamedTuple):
    """Some neighbouring tokens of a `Batch`."""

    size: int
    positions: Ints
    sequence_of: Ints
    page_starts: Ints
    pages: Ints


class Scoring(NamedTuple):
    """How a layer turns queries and keys into weights."""

    group: int  # Query heads for each KV head.
    window: int  # Larger than any position, if the layer has none.
    sinks: Floats
    value_scales: Floats  # [kv_heads, head_dim], or absent
    scale: float
    softcap: float


class Runs(NamedTuple):
    """A span's runs, by position. Each field has an entry for each."""

    page: Ints
    position: Ints  # The first. A page that is larger than a span is in several runs.
    first_token: Ints
    end_token: Ints


class Span(NamedTuple):
    """SPAN positions, and the scratch that a task has for them."""

    start: int  # Its first position.
    scores: Rows  # [rows, SPAN], which become the softmax's weights in place.
    runs: Runs
    run_count: int
    run_length: int


class Visit(NamedTuple):
    """A run's part of a page of keys or values, as the operand of one matmul."""

    data: Stored
    depth_stride: int
    depth: int
    width: int
    step_bytes: int  # What one step in depth reads.
    ahead: tuple[Bytes, Bytes, Bytes, Bytes]  # What to prefetch meanwhile: a quarter of a page from each.
    carries: bool  # Add to the sums that are there.


@subroutine
def _find_runs(runs: Runs, span_start: int, tokens: Tokens, page_size: int, window: int) -> int:
    """List the runs, and count them. A page behind a token's window is not even looked up."""
    count = 0
    length = min(page_size, SPAN)
    for position in range(span_start, span_start + SPAN, length):
        table_index = position // page_size
        previous_page = -1
        for token in range(tokens.size):
            page = -1
            sequence = tokens.sequence_of[token]
            if sequence >= 0 and position <= tokens.positions[token] < position + length + window - 1:
                page = tokens.pages[tokens.page_starts[sequence] + table_index]
                if page != previous_page:
                    runs.page[count] = page
                    runs.position[count] = position
                    runs.first_token[count] = token
                    count += 1
                runs.end_token[count - 1] = token + 1
            previous_page = page
    return count


@subroutine
def _visited_page(span: Span, cache: Cache, visit: int) -> Any:
    """A span visits the keys of each run, and then the values of each. This is the page of one visit."""
    if visit < span.run_count:
        return cache.keys + span.runs.page[visit] * cache.page_stride
    run = min(visit - span.run_count, span.run_count - 1)
    return cache.values + span.runs.page[run] * cache.page_stride


@subroutine
def _pages_after(span: Span, cache: Cache, visit: int) -> tuple[Bytes, Bytes, Bytes, Bytes]:
    """The last quarter of the next visit's page, the third quarter of the one after, and so on."""
    quarter = span.run_length * cache.head_dim // STREAMS
    return (
        recast(_visited_page(span, cache, visit + 1) + 3 * quarter, np.uint8),
        recast(_visited_page(span, cache, visit + 2) + 2 * quarter, np.uint8),
        recast(_visited_page(span, cache, visit + 3) + quarter, np.uint8),
        recast(_visited_page(span, cache, visit + 4), np.uint8),
    )


@subroutine
def multiply_visit(rows: int, a: Rows, visit: Visit, c: Rows) -> None:
    """c[rows, width] (+)= a[rows, depth] @ page[depth, width], in as many tiles as that takes."""
    panels = ceil_div(visit.width, PANEL)
    widest = WIDEST[min(rows, TILE_ROWS)]
    # Each tile takes its share of the prefetching: all at once would stall the first.
    pace = ceil_div(visit.step_bytes, ceil_div(panels, widest) * ceil_div(rows, TILE_ROWS))
    first, second, third, fourth = visit.ahead
    done = 0
    for panel in range(0, panels, widest):
        for row in range(0, rows, TILE_ROWS):
            multiply_page(
                Shape(min(TILE_ROWS, rows - row), min(widest, panels - panel), visit.depth),
                Rows(row_of(a, row), a.stride),
                Operand(visit.data + panel * PANEL, visit.depth_stride, PANEL),
                Rows(row_of(c, row) + panel * PANEL, c.stride),
                NextPages(first + done, second + done, third + done, fourth + done, pace),
                visit.carries,
            )
            done += pace * visit.depth // STREAMS


@inlined
def _score(span: Span, queries: Rows, cache: Cache, group: int) -> None:
    runs = span.runs
    for run in range(span.run_count):
        row = runs.first_token[run] * group
        in_page = runs.position[run] & (cache.page_size - 1)
        keys = Visit(
            data=cache.keys + (runs.page[run] * cache.page_stride + in_page),
            depth_stride=cache.page_size,
            depth=cache.head_dim,
            width=span.run_length,
            step_bytes=span.run_length * cache.item_bytes,
            ahead=_pages_after(span, cache, run),
            carries=False,
        )
        run_queries = Rows(row_of(queries, row), queries.stride)
        run_scores = Rows(row_of(span.scores, row) + (runs.position[run] - span.start), SCORE_STRIDE)
        multiply_visit(runs.end_token[run] * group - row, run_queries, keys, run_scores)


@inlined
def _sum_values(span: Span, tokens: Tokens, cache: Cache, group: int, records: Rows) -> None:
    runs = span.runs
    for run in range(span.run_count):
        row = runs.first_token[run] * group
        in_page = runs.position[run] & (cache.page_size - 1)
        written = 0  # The slots after these may hold NaN.
        for token in range(runs.first_token[run], runs.end_token[run]):
            written = max(written, min(span.run_length, tokens.positions[token] + 1 - runs.position[run]))
        values = Visit(
            data=cache.values + (runs.page[run] * cache.page_stride + in_page * cache.head_dim),
            depth_stride=cache.head_dim,
            depth=written,
            width=cache.head_dim,
            step_bytes=cache.head_dim * cache.item_bytes,
            ahead=_pages_after(span, cache, span.run_count + run),
            carries=True,
        )
        run_weights = Rows(row_of(span.scores, row) + (runs.position[run] - span.start), SCORE_STRIDE)
        run_sums = Rows(row_of(records, row) + SUMS, records.stride)
        multiply_visit(runs.end_token[run] * group - row, run_weights, values, run_sums)


@inlined
def attend_to_span(
    start: int, queries: Rows, tokens: Tokens, cache: Cache, scoring: Scoring, records: Rows, scratch: Floats
) -> None:
    """Make the span's record for each row. `cache` points at one head, and `queries` are scaled."""
    group = scoring.group
    scores = Rows(scratch, SCORE_STRIDE)
    lists = recast(row_of(scores, tokens.size * group), np.int32)
    runs = Runs(lists, lists + RUN_ROOM, lists + 2 * RUN_ROOM, lists + 3 * RUN_ROOM)
    run_count = _find_runs(runs, start, tokens, cache.page_size, scoring.window)
    span = Span(start, scores, runs, run_count, run_length=min(cache.page_size, SPAN))

    clear(records, tokens.size * group)
    _score(span, queries, cache, group)
    for token in range(tokens.size):
        low = max(0, tokens.positions[token] - scoring.window + 1 - start)
        high = min(SPAN, tokens.positions[token] + 1 - start)
        if tokens.sequence_of[token] >= 0 and low < high:
            for row in range(token * group, (token + 1) * group):
                record = row_of(records, row)
                exponentiate(row_of(scores, row), low, high, span.run_length, record, scoring.softcap)
    _sum_values(span, tokens, cache, group, records)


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
