"""Causal paged attention on the CPU. One kernel serves prefill, decode and shared prefixes.

queries and out are [tokens, heads * head_dim]. A task takes one KV head and a block of consecutive tokens,
and its rows are those tokens' query heads. It walks the context in KV tiles of SPAN positions, which begin at
multiples of SPAN. Each KV tile gives a softmax state for each row, and softmax.py merges them in order.

Within a KV tile, consecutive tokens that read the same page form a run and share one GEMM, whether they are
one sequence's prefill chunk or several sequences with a common prefix. A row's result does not depend on
which run it is in.

When there are too few tasks for the threads, each task's KV tiles are split among several (split-KV), and the
last split to finish merges them.

Both GEMMs multiply float32, or integers if the cache is int16. int16.py has that arithmetic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu import int16
from tp_engine.kernels.attention.cpu.cache import Cache, cache_of, numbers_in_item
from tp_engine.kernels.attention.cpu.rope import multiply_by_scales
from tp_engine.kernels.attention.cpu.softmax import (
    ACCUMULATOR,
    DENOMINATOR,
    RUNNING_MAX,
    clear,
    exponentiate,
    merge,
)
from tp_engine.kernels.gemm.cpu.dots import Dots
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
    """Some consecutive tokens of a `Batch`, with the batch's block tables."""

    size: int
    positions: Ints
    sequence_of: Ints
    page_starts: Ints
    pages: Ints


class Scoring(NamedTuple):
    """The parameters of a layer's attention scores, and the scales of its values."""

    group: int  # The GQA ratio: query heads for each KV head.
    window: int  # Larger than any position, if the layer has none.
    context_lens: Ints  # [sequences], or absent if the attention is causal
    sinks: Floats
    value_scales: Floats  # [kv_heads, head_dim], or absent
    scale: float
    softcap: float


class Runs(NamedTuple):
    """The runs of a KV tile, in order of position. Each field is an array with an entry for each run."""

    page: Ints
    position: Ints  # The run's first. A page that is larger than a KV tile is in several runs.
    first_token: Ints
    end_token: Ints


class KVTile(NamedTuple):
    """A tile of SPAN positions, with the scratch that a task has for its scores and its runs."""

    start: int  # Its first position.
    scores: Rows  # [rows, SPAN], which become the softmax's weights in place.
    exponents: Rows  # [tokens, SPAN] the scales of each token's keys and values, for an int16 cache.
    runs: Runs
    run_count: int
    run_length: int


class Visit(NamedTuple):
    """The right-hand operand of one GEMM: a run's part of a page of keys or values, as [depth, width]."""

    data: Stored
    depth_stride: int
    depth: int
    width: int
    step_bytes: int  # Bytes read for each step along `depth`, which is the GEMM's K.
    ahead: tuple[Bytes, Bytes, Bytes, Bytes]  # What to prefetch meanwhile: a quarter of a page from each.
    carries: bool  # Whether to accumulate into the output instead of overwriting it.


@inlined
def _last_seen(tokens: Tokens, token: int, scoring: Scoring) -> int:
    """The last position that a token attends to: its own, unless the attention is bidirectional."""
    sequence = tokens.sequence_of[token]
    last: int = tokens.positions[token]
    if is_given(scoring.context_lens) and sequence >= 0:
        last = scoring.context_lens[sequence] - 1
    return last


@subroutine
def _find_runs(runs: Runs, tile_start: int, tokens: Tokens, page_size: int, scoring: Scoring) -> int:
    """Fill `runs` for one KV tile, and return their number.

    A page behind a token's sliding window is not even looked up.
    """
    count = 0
    length = min(page_size, SPAN)
    for position in range(tile_start, tile_start + SPAN, length):
        table_index = position // page_size
        previous_page = -1
        for token in range(tokens.size):
            page = -1
            sequence = tokens.sequence_of[token]
            is_in_window = tokens.positions[token] < position + length + scoring.window - 1
            if sequence >= 0 and is_in_window and position <= _last_seen(tokens, token, scoring):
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
def _visited_page(kv_tile: KVTile, cache: Cache, visit: int) -> Any:
    """The page that GEMM number `visit` reads. A KV tile visits all its runs' keys, then their values."""
    if visit < kv_tile.run_count:
        return cache.keys + kv_tile.runs.page[visit] * cache.page_stride
    run = min(visit - kv_tile.run_count, kv_tile.run_count - 1)
    return cache.values + kv_tile.runs.page[run] * cache.page_stride


@subroutine
def _pages_after(kv_tile: KVTile, cache: Cache, visit: int) -> tuple[Bytes, Bytes, Bytes, Bytes]:
    """The addresses to prefetch during a visit: a quarter of the page of each of the next four visits.

    They are the last quarter of the next visit's page, the third quarter of the one after it, and so on.
    """
    quarter = kv_tile.run_length * cache.head_dim // (STREAMS * numbers_in_item(cache.keys))
    return (
        recast(_visited_page(kv_tile, cache, visit + 1) + 3 * quarter, np.uint8),
        recast(_visited_page(kv_tile, cache, visit + 2) + 2 * quarter, np.uint8),
        recast(_visited_page(kv_tile, cache, visit + 3) + quarter, np.uint8),
        recast(_visited_page(kv_tile, cache, visit + 4), np.uint8),
    )


@subroutine
def multiply_visit(rows: int, a: Rows, visit: Visit, c: Rows) -> None:
    """Compute c[rows, width] (+)= a[rows, depth] @ page[depth, width], in register tiles."""
    panels = ceil_div(visit.width, PANEL)
    widest = WIDEST[min(rows, TILE_ROWS)]
    # The prefetches are spread over the register tiles, since issuing them all would stall the first.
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
def _multiply_qk(kv_tile: KVTile, queries: Rows, cache: Cache, group: int) -> None:
    """Compute Q @ K.T for each run, into the KV tile's scores."""
    runs = kv_tile.runs
    for run in range(kv_tile.run_count):
        row = runs.first_token[run] * group
        in_page = runs.position[run] & (cache.page_size - 1)
        keys = Visit(
            data=cache.keys + (runs.page[run] * cache.page_stride + in_page),
            depth_stride=cache.page_size,
            depth=cache.head_dim // numbers_in_item(cache.keys),
            width=kv_tile.run_length,
            step_bytes=kv_tile.run_length * cache.item_bytes,
            ahead=_pages_after(kv_tile, cache, run),
            carries=False,
        )
        run_queries = Rows(row_of(queries, row), queries.stride)
        run_scores = Rows(row_of(kv_tile.scores, row) + (runs.position[run] - kv_tile.start), SCORE_STRIDE)
        multiply_visit(runs.end_token[run] * group - row, run_queries, keys, run_scores)
        if numbers_in_item(cache.keys) == 2:
            first = runs.first_token[run]
            exponents = row_of(kv_tile.exponents, first) + (runs.position[run] - kv_tile.start)
            words = recast(keys.data, np.float32)
            tokens = runs.end_token[run] - first
            int16.copy_exponents(words, cache.page_size, keys.width, exponents, tokens, SCORE_STRIDE)


@inlined
def _multiply_pv(kv_tile: KVTile, tokens: Tokens, cache: Cache, scoring: Scoring, states: Rows) -> None:
    """Add P @ V for each run to the rows' accumulators, where P is the exponentiated scores."""
    group = scoring.group
    runs = kv_tile.runs
    per_item = numbers_in_item(cache.values)
    for run in range(kv_tile.run_count):
        row = runs.first_token[run] * group
        in_page = runs.position[run] & (cache.page_size - 1)
        written = 0  # The slots after these may hold NaN.
        for token in range(runs.first_token[run], runs.end_token[run]):
            seen = _last_seen(tokens, token, scoring) + 1 - runs.position[run]
            written = max(written, min(kv_tile.run_length, seen))
        values = Visit(
            data=cache.values + (runs.page[run] * cache.page_stride + in_page // per_item * cache.head_dim),
            depth_stride=cache.head_dim,
            depth=ceil_div(written, per_item),
            width=cache.head_dim,
            step_bytes=cache.head_dim * cache.item_bytes,
            ahead=_pages_after(kv_tile, cache, kv_tile.run_count + run),
            carries=True,
        )
        first_weight = (runs.position[run] - kv_tile.start) // per_item
        run_weights = Rows(row_of(kv_tile.scores, row) + first_weight, SCORE_STRIDE)
        run_sums = Rows(row_of(states, row) + ACCUMULATOR, states.stride)
        multiply_visit(runs.end_token[run] * group - row, run_weights, values, run_sums)


@inlined
def _attend_to_kv_tile(
    start: int, queries: Rows, tokens: Tokens, cache: Cache, scoring: Scoring, states: Rows, scratch: Floats
) -> None:
    """Compute each row's softmax state for the KV tile at `start`.

    `cache` points at one KV head, and `queries` are already scaled.
    """
    group = scoring.group
    scores = Rows(scratch, SCORE_STRIDE)
    exponents = Rows(row_of(scores, tokens.size * group), SCORE_STRIDE)
    lists = recast(row_of(exponents, tokens.size), np.int32)
    runs = Runs(lists, lists + RUN_ROOM, lists + 2 * RUN_ROOM, lists + 3 * RUN_ROOM)
    run_count = _find_runs(runs, start, tokens, cache.page_size, scoring)
    unit = min(cache.page_size, SPAN)
    kv_tile = KVTile(start, scores, exponents, runs, run_count, run_length=unit)
    is_int16 = numbers_in_item(cache.keys) == 2

    clear(states, tokens.size * group)
    _multiply_qk(kv_tile, queries, cache, group)
    for token in range(tokens.size):
        low = max(0, tokens.positions[token] - scoring.window + 1 - start)
        high = min(SPAN, _last_seen(tokens, token, scoring) + 1 - start)
        is_seen = tokens.sequence_of[token] >= 0 and low < high
        own_exponents = row_of(exponents, token)
        if is_int16 and is_seen:
            int16.hide_unseen(own_exponents, low, high, unit)
        for row in range(token * group, (token + 1) * group):
            own = row_of(scores, row)
            state = row_of(states, row)
            if not is_seen:
                own[int16.WEIGHT_SCALE] = 0
            elif is_int16:
                query_scale = row_of(queries, row)[cache.head_dim // 2]
                int16.round_softmax(
                    own, own_exponents, query_scale, (low, high, unit), state, scoring.softcap
                )
            else:
                exponentiate(own, low, high, unit, state, scoring.softcap)
    _multiply_pv(kv_tile, tokens, cache, scoring, states)
    if is_int16:
        for row in range(tokens.size * group):
            state = row_of(states, row)
            for i in range(ACCUMULATOR, states.stride, LANES):
                store(state, i, int16.load_sums(state, i) * row_of(scores, row)[int16.WEIGHT_SCALE])


class Work(NamedTuple):
    """How a launch is divided into tasks, and the memory that the splits of a task share."""

    block: int  # Tokens in a task.
    splits: int  # The maximum number of splits of a task.
    arrivals: Longs  # An atomic count of finished splits for each task that may be split. 0 between launches.
    partials: Floats  # For each such task, the softmax states of its KV tiles.
    partials_stride: int


@subroutine
def _kv_tiles_seen(tokens: Tokens, scoring: Scoring) -> tuple[int, int]:
    """The first KV tile that any of the tokens sees, and the number of tiles from there to the last."""
    earliest = NO_WINDOW
    latest = 0
    for token in range(tokens.size):
        earliest = min(earliest, tokens.positions[token])
        latest = max(latest, _last_seen(tokens, token, scoring))
    first = max(0, earliest - scoring.window + 1) // SPAN
    return first, latest // SPAN + 1 - first


@subroutine
def _one_head(cache: Cache, head: int) -> Cache:
    """The cache, with its pointers moved to one KV head."""
    start = head * cache.page_size * cache.head_dim // numbers_in_item(cache.keys)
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
    """Multiply the queries by the softmax scale, and give each head a row of its own, padded with zeros."""
    factor = scoring.scale * cache.gain
    for token in range(tokens):
        for member in range(scoring.group):
            source = row_of(queries, token) + member * cache.head_dim
            target = row_of(scaled, token * scoring.group + member)
            for i in range(0, scaled.stride, LANES):
                store(target, i, load_upto(source, i, cache.head_dim) * factor)
            if numbers_in_item(cache.keys) == 2:
                int16.round_query(target, cache.head_dim)


@subroutine
def _write_outputs(
    states: Rows, tokens: Tokens, cache: Cache, scoring: Scoring, head: int, out: Rows
) -> None:
    """Write each row's output: its accumulator divided by its softmax denominator, which counts any sink."""
    for token in range(tokens.size):
        for member in range(scoring.group):
            state = row_of(states, token * scoring.group + member)
            for i in range(ACCUMULATOR, states.stride, PANEL):
                put_in_order(state + i, cache.values)
            denominator = lane_sum(load(state, DENOMINATOR))
            if is_given(scoring.sinks):
                denominator += lane_max(
                    exp(scoring.sinks[head * scoring.group + member] - load(state, RUNNING_MAX))
                )
            is_padding = tokens.sequence_of[token] < 0
            factor = np.float32(0) if is_padding else cache.gain / denominator
            target = row_of(out, token) + member * cache.head_dim
            for i in range(0, cache.head_dim, LANES):
                store_upto(target, i, cache.head_dim, load(state, ACCUMULATOR + i) * factor)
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
    """Run one split of one task. Only the last of a task's splits to finish writes the output."""
    blocks = ceil_div(batch.size, work.block)
    split, task = divmod(ticket, blocks * layer.kv_heads)
    blocks_after, head = divmod(task, layer.kv_heads)  # Late tokens have the most KV, and go first.
    first_token = (blocks - 1 - blocks_after) * work.block
    tokens = Tokens(
        size=min(work.block, batch.size - first_token),
        positions=batch.positions + first_token,
        sequence_of=batch.sequence_of + first_token,
        page_starts=batch.page_starts,
        pages=batch.pages,
    )
    first_kv_tile, kv_tiles = _kv_tiles_seen(tokens, scoring)
    splits = min(work.splits, kv_tiles)
    if split >= splits:
        return

    cache = _one_head(layer, head)
    first_column = head * scoring.group * cache.head_dim
    row_count = tokens.size * scoring.group
    scaled = Rows(scratch, ceil_div(cache.head_dim, PANEL) * PANEL)
    merged = Rows(row_of(scaled, row_count), ACCUMULATOR + scaled.stride)
    latest = Rows(row_of(merged, row_count), merged.stride)
    partials = Rows(work.partials + task * work.partials_stride, merged.stride)
    own_queries = Rows(row_of(queries, first_token) + first_column, queries.stride)
    _scale_queries(own_queries, tokens.size, cache, scoring, scaled)

    for kv_tile in range(kv_tiles * split // splits, kv_tiles * (split + 1) // splits):
        if splits > 1:
            states = Rows(row_of(partials, kv_tile * row_count), partials.stride)
        else:
            states = latest if kv_tile > 0 else merged
        start = (first_kv_tile + kv_tile) * SPAN
        _attend_to_kv_tile(start, scaled, tokens, cache, scoring, states, row_of(latest, row_count))
        if splits == 1 and kv_tile > 0:
            merge(merged, latest, row_count)

    if splits > 1:
        if fetch_add(work.arrivals + task, 1) < splits - 1:
            return
        work.arrivals[task] = 0
        merged = partials
        for kv_tile in range(1, kv_tiles):
            merge(merged, Rows(row_of(partials, kv_tile * row_count), partials.stride), row_count)
    own_out = Rows(row_of(out, first_token) + first_column, out.stride)
    _write_outputs(merged, tokens, cache, scoring, head, own_out)


class AttentionRunner:
    """Builds the launches of `Ops.attend`, and owns the counters and partial states that split-KV needs."""

    def __init__(self, arrivals: Tensor, partials: Tensor, threads: int, dots: Dots) -> None:
        self._arrivals = arrivals.zero_()
        self._partials = partials
        self._threads = threads
        self._dots = dots

    def launch(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> Launch:
        """Divide one layer's attention into tasks and splits, and return the launch."""
        tokens = len(queries)
        cache, items = cache_of(attention, self._dots)
        group = attention.heads // cache.kv_heads
        # Make the blocks as large as possible while each thread still gets a few tasks.
        blocks_that_fit = ceil_div(tokens, max(1, TASK_ROWS // group))
        blocks_wanted = min(tokens, ceil_div(TASKS_PER_THREAD * self._threads, cache.kv_heads))
        block = ceil_div(tokens, max(blocks_that_fit, blocks_wanted))
        tasks = ceil_div(tokens, block) * cache.kv_heads
        may_split = block == 1 and tasks <= len(self._arrivals)
        splits = self._threads // math.gcd(self._threads, tasks) if may_split else 1
        return _attend.reading(items)(
            tasks * splits,
            queries=rows(queries),
            out=rows(out),
            batch=Tokens(tokens, batch.positions, batch.sequence_of, batch.page_starts, batch.pages),
            layer=cache,
            scoring=Scoring(
                group=group,
                window=attention.window or NO_WINDOW,
                context_lens=None if attention.is_causal else batch.context_lens,
                sinks=attention.sinks,
                value_scales=attention.value_scales,
                scale=attention.scale,
                softcap=attention.softcap,
            ),
            work=Work(block, splits, self._arrivals, self._partials, self._partials.stride(0)),
        )
