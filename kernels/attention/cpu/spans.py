"""Attention of a block of tokens to one span of positions, in one KV head.

The rows are the tokens' query heads. Neighbouring tokens that read the same page form a run and share one
matmul, whether they are one sequence's chunk or several sequences with a common prefix. No row's sums depend
on which run it is in.
"""

from typing import Any, NamedTuple

import numpy as np

from tp_engine.kernels.attention.cpu.softmax import SUMS, clear, exponentiate
from tp_engine.kernels.gemm.cpu.float_tile import multiply_page
from tp_engine.kernels.gemm.cpu.panels import PANEL
from tp_engine.kernels.gemm.cpu.tile import STREAMS, WIDEST, NextPages, Operand, Shape
from tp_engine.kernels.ops import Attention, format_of
from tp_engine.kernels.runtime.cpu.intrinsics import (
    Bytes,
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
from tp_engine.kernels.runtime.cpu.number_types import gain_of
from tp_engine.kernels.runtime.cpu.workspace import RUN_ROOM, SCORE_STRIDE, SPAN, TILE_ROWS


class Cache(NamedTuple):
    """A layer's pages. For tiles, a head's keys are [head_dim, page_size] and its values the transpose."""

    keys: Stored
    values: Stored
    page_stride: int
    kv_heads: int
    page_size: int
    head_dim: int
    item_bytes: int
    gain: float  # What a tile's sums over these pages must be multiplied by.


def cache_of(attention: Attention) -> Cache:
    _, kv_heads, page_size, head_dim = attention.keys.shape
    return Cache(
        keys=attention.keys,
        values=attention.values,
        page_stride=attention.keys.stride(0),
        kv_heads=kv_heads,
        page_size=page_size,
        head_dim=head_dim,
        item_bytes=attention.keys.itemsize,
        gain=gain_of(format_of(attention.keys)),
    )


def cache_pointer_type(attention: Attention) -> Any:
    return Numbers(format_of(attention.keys))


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
