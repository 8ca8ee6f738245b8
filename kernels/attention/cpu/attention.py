"""Causal paged attention on the CPU. One kernel serves prefill, decode and shared prefixes.

queries and out are [tokens, heads * head_dim]. The unit of work is a patch: some consecutive tokens and some
consecutive KV heads, whose rows are those tokens' query heads. It walks the context in KV tiles of SPAN
positions, which begin at multiples of SPAN. Each KV tile gives a softmax state for each row, and softmax.py
merges them in order.

Within a KV tile, consecutive tokens that read the same page form a run and share one GEMM for each head,
whether they are one sequence's prefill chunk or several sequences with a common prefix. The heads of a page
lie end to end and are read in that order, since memory is far faster in long runs than in pieces of 4 KiB.

The tokens are cut into blocks, and each block is shared among some tasks in one of the ways in `Cut`. A row's
result depends on none of this. Both GEMMs multiply float32, or integers if the cache is int16 (int16.py).
"""

import math
from enum import IntEnum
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
from tp_engine.kernels.gemm.cpu.tile import WIDEST, NextPage, Operand, Shape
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
    written: Ints  # The positions that some token of the run sees. The slots after these may hold NaN.


class Patch(NamedTuple):
    """Some consecutive tokens and KV heads. Its rows are [heads, tokens, group]."""

    tokens: Tokens
    first_head: int
    heads: int


class KVTile(NamedTuple):
    """A tile of SPAN positions, with the scratch that a task has for its scores and its runs."""

    start: int  # Its first position.
    scores: Rows  # [rows, SPAN], which become the softmax's weights in place.
    exponents: Rows  # [heads * tokens, SPAN] the scales of each token's keys and values, for an int16 cache.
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
    ahead: Bytes  # What to prefetch meanwhile.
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
            seen = min(length, _last_seen(tokens, token, scoring) + 1 - position)
            if sequence >= 0 and is_in_window and seen > 0:
                page = tokens.pages[tokens.page_starts[sequence] + table_index]
                if page != previous_page:
                    runs.page[count] = page
                    runs.position[count] = position
                    runs.first_token[count] = token
                    runs.written[count] = 0
                    count += 1
                runs.written[count - 1] = max(runs.written[count - 1], seen)
                runs.end_token[count - 1] = token + 1
            previous_page = page
    return count


@subroutine
def multiply_visit(rows: int, a: Rows, visit: Visit, c: Rows) -> None:
    """Compute c[rows, width] (+)= a[rows, depth] @ page[depth, width], in register tiles."""
    panels = ceil_div(visit.width, PANEL)
    widest = WIDEST[min(rows, TILE_ROWS)]
    pace = visit.step_bytes
    if rows > TILE_ROWS or panels > widest:  # Issuing all the prefetches in the first tile would stall it.
        pace = ceil_div(pace, ceil_div(panels, widest) * ceil_div(rows, TILE_ROWS))
    ahead = visit.ahead
    panel = 0
    while panel < panels:
        for row in range(0, rows, TILE_ROWS):
            multiply_page(
                Shape(min(TILE_ROWS, rows - row), min(widest, panels - panel), visit.depth),
                Rows(row_of(a, row), a.stride),
                Operand(visit.data + panel * PANEL, visit.depth_stride, PANEL),
                Rows(row_of(c, row) + panel * PANEL, c.stride),
                NextPage(ahead, pace),
                visit.carries,
            )
            ahead = ahead + pace * visit.depth
        panel += widest


@subroutine
def _head_in_page(cache: Cache, runs: Runs, run: int, head: int, is_values: bool) -> Any:
    """The address of one KV head's keys or values, from a run's first position on."""
    per_item = numbers_in_item(cache.keys)
    start = runs.page[run] * cache.page_stride + head * cache.page_size * cache.head_dim // per_item
    in_page = runs.position[run] & (cache.page_size - 1)
    if is_values:
        return cache.values + (start + in_page // per_item * cache.head_dim)
    return cache.keys + (start + in_page)


@subroutine
def _visited_next(kv_tile: KVTile, patch: Patch, cache: Cache, run: int, head: int, is_values: bool) -> Any:
    """What the GEMM after this one reads. A KV tile visits each run's keys, and then each run's values."""
    if head + 1 < patch.heads:
        head += 1
    elif run + 1 < kv_tile.run_count:
        run, head = run + 1, 0
    elif not is_values:
        run, head, is_values = 0, 0, True
    return recast(_head_in_page(cache, kv_tile.runs, run, patch.first_head + head, is_values), np.uint8)


@inlined
def _multiply_qk(kv_tile: KVTile, patch: Patch, queries: Rows, cache: Cache, group: int) -> None:
    """Compute Q @ K.T for each run and head, into the KV tile's scores."""
    runs = kv_tile.runs
    for run in range(kv_tile.run_count):
        tokens = runs.end_token[run] - runs.first_token[run]
        column = runs.position[run] - kv_tile.start
        for head in range(patch.heads):
            keys = Visit(
                data=_head_in_page(cache, runs, run, patch.first_head + head, False),
                depth_stride=cache.page_size,
                depth=cache.head_dim // numbers_in_item(cache.keys),
                width=kv_tile.run_length,
                step_bytes=kv_tile.run_length * cache.item_bytes,
                ahead=_visited_next(kv_tile, patch, cache, run, head, False),
                carries=False,
            )
            first = head * patch.tokens.size + runs.first_token[run]
            run_queries = Rows(row_of(queries, first * group), queries.stride)
            run_scores = Rows(row_of(kv_tile.scores, first * group) + column, SCORE_STRIDE)
            multiply_visit(tokens * group, run_queries, keys, run_scores)
            if numbers_in_item(cache.keys) == 2:
                exponents = Rows(row_of(kv_tile.exponents, first) + column, SCORE_STRIDE)
                words = recast(keys.data, np.float32)
                int16.copy_exponents(words, cache.page_size, keys.width, exponents, tokens)


@inlined
def _multiply_pv(kv_tile: KVTile, patch: Patch, cache: Cache, group: int, states: Rows) -> None:
    """Add P @ V for each run and head to the rows' accumulators, where P is the exponentiated scores."""
    runs = kv_tile.runs
    per_item = numbers_in_item(cache.values)
    for run in range(kv_tile.run_count):
        tokens = runs.end_token[run] - runs.first_token[run]
        column = (runs.position[run] - kv_tile.start) // per_item
        for head in range(patch.heads):
            values = Visit(
                data=_head_in_page(cache, runs, run, patch.first_head + head, True),
                depth_stride=cache.head_dim,
                depth=ceil_div(runs.written[run], per_item),
                width=cache.head_dim,
                step_bytes=cache.head_dim * cache.item_bytes,
                ahead=_visited_next(kv_tile, patch, cache, run, head, True),
                carries=True,
            )
            row = (head * patch.tokens.size + runs.first_token[run]) * group
            run_weights = Rows(row_of(kv_tile.scores, row) + column, SCORE_STRIDE)
            run_sums = Rows(row_of(states, row) + ACCUMULATOR, states.stride)
            multiply_visit(tokens * group, run_weights, values, run_sums)


@inlined
def _exponentiate_rows(
    kv_tile: KVTile, patch: Patch, queries: Rows, cache: Cache, scoring: Scoring, states: Rows
) -> None:
    """Turn each row's scores into the softmax's weights, and give its state their max and their sum."""
    tokens = patch.tokens
    unit = kv_tile.run_length
    is_int16 = numbers_in_item(cache.keys) == 2
    for token in range(tokens.size):
        low = max(0, tokens.positions[token] - scoring.window + 1 - kv_tile.start)
        high = min(SPAN, _last_seen(tokens, token, scoring) + 1 - kv_tile.start)
        is_seen = tokens.sequence_of[token] >= 0 and low < high
        for head in range(patch.heads):
            first = head * tokens.size + token
            exponents = row_of(kv_tile.exponents, first)
            if is_int16 and is_seen:
                int16.hide_unseen(exponents, low, high, unit)
            for row in range(first * scoring.group, (first + 1) * scoring.group):
                scores = row_of(kv_tile.scores, row)
                state = row_of(states, row)
                if not is_seen:
                    scores[int16.WEIGHT_SCALE] = 0
                elif is_int16:
                    scale = row_of(queries, row)[cache.head_dim // 2]
                    int16.round_softmax(scores, exponents, scale, (low, high, unit), state, scoring.softcap)
                else:
                    exponentiate(scores, low, high, unit, state, scoring.softcap)


@inlined
def _attend_to_kv_tile(
    start: int, queries: Rows, patch: Patch, cache: Cache, scoring: Scoring, states: Rows, scratch: Floats
) -> None:
    """Compute each row's softmax state for the KV tile at `start`. `queries` are already scaled."""
    row_count = patch.heads * patch.tokens.size * scoring.group
    scores = Rows(scratch, SCORE_STRIDE)
    exponents = Rows(row_of(scores, row_count), SCORE_STRIDE)
    lists = recast(row_of(exponents, patch.heads * patch.tokens.size), np.int32)
    runs = Runs(lists, lists + RUN_ROOM, lists + 2 * RUN_ROOM, lists + 3 * RUN_ROOM, lists + 4 * RUN_ROOM)
    run_count = _find_runs(runs, start, patch.tokens, cache.page_size, scoring)
    kv_tile = KVTile(start, scores, exponents, runs, run_count, run_length=min(cache.page_size, SPAN))

    clear(states, row_count)
    _multiply_qk(kv_tile, patch, queries, cache, scoring.group)
    _exponentiate_rows(kv_tile, patch, queries, cache, scoring, states)
    _multiply_pv(kv_tile, patch, cache, scoring.group, states)
    if numbers_in_item(cache.keys) == 2:
        for row in range(row_count):
            state = row_of(states, row)
            for i in range(ACCUMULATOR, states.stride, LANES):
                store(state, i, int16.load_sums(state, i) * row_of(scores, row)[int16.WEIGHT_SCALE])


class Cut(IntEnum):
    """How a block's tasks share it. It is a list of pieces, each with every KV head, cut into equal parts."""

    BY_HEAD = 0  # The block is one piece, so that tokens which read the same pages share their GEMMs.
    BY_TOKEN = 1  # Its tokens share nothing, and each is a piece.
    BY_KV_TILE = 2  # Split-KV: each KV tile of its one token is a piece. The last to finish merges them.


class Work(NamedTuple):
    """How a launch is divided into tasks, and the memory that split-KV needs."""

    block: int  # Tokens in a block.
    parts: int  # The tasks of a block.
    # For each token and KV head, an atomic count of finished KV tiles, which is 0 between launches. It is
    # absent if the launch does not use split-KV.
    arrivals: Longs
    partials: Floats  # For each token and KV head, the softmax states of its KV tiles.
    partials_stride: int


@subroutine
def _some_of(tokens: Tokens, first: int, size: int) -> Tokens:
    return Tokens(
        size, tokens.positions + first, tokens.sequence_of + first, tokens.page_starts, tokens.pages
    )


@subroutine
def _any_share_pages(tokens: Tokens, page_size: int, scoring: Scoring) -> bool:
    """Whether some token reads the same page as the one before it, half way through what it sees."""
    for token in range(1, tokens.size):
        own, other = tokens.sequence_of[token], tokens.sequence_of[token - 1]
        middle = tokens.positions[token] - min(tokens.positions[token], scoring.window) // 2
        if own >= 0 and (own == other or middle <= tokens.positions[token - 1]):
            index = middle // page_size
            if (
                tokens.pages[tokens.page_starts[own] + index]
                == tokens.pages[tokens.page_starts[other] + index]
            ):
                return True
    return False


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


@subroutine
def _park(states: Rows, rows: int, work: Work, slot: int, kv_tile: int, kv_tiles: int) -> bool:
    """Leave one head's states for a KV tile in its slot. The last to do so gets them all merged, and True."""
    partials = Rows(work.partials + slot * work.partials_stride, states.stride)
    for i in range(0, rows * states.stride, LANES):
        store(row_of(partials, kv_tile * rows), i, load(states.data, i))
    if fetch_add(work.arrivals + slot, 1) < kv_tiles - 1:
        return False
    work.arrivals[slot] = 0
    for i in range(0, rows * states.stride, LANES):
        store(states.data, i, load(partials.data, i))
    for later in range(1, kv_tiles):
        merge(states, Rows(row_of(partials, later * rows), partials.stride), rows)
    return True


@Kernel
def _attend(
    task: int,
    scratch: Floats,
    *,
    queries: Rows,
    out: Rows,
    batch: Tokens,
    cache: Cache,
    scoring: Scoring,
    work: Work,
) -> None:
    """Run one part of one block, as one patch after another."""
    blocks_after, part = divmod(task, work.parts)  # Late tokens have the most KV, and go first.
    block_start = (ceil_div(batch.size, work.block) - 1 - blocks_after) * work.block
    block = _some_of(batch, block_start, min(work.block, batch.size - block_start))
    cut, pieces = Cut.BY_HEAD, 1
    if is_given(work.arrivals):
        cut, pieces = Cut.BY_KV_TILE, _kv_tiles_seen(block, scoring)[1]
    elif not _any_share_pages(block, cache.page_size, scoring):
        cut, pieces = Cut.BY_TOKEN, block.size

    done = pieces * cache.kv_heads * part // work.parts
    end = pieces * cache.kv_heads * (part + 1) // work.parts
    head_columns = scoring.group * cache.head_dim
    while done < end:
        piece, first_head = divmod(done, cache.kv_heads)
        first_token = block_start + piece if cut == Cut.BY_TOKEN else block_start
        tokens = _some_of(batch, first_token, 1 if cut == Cut.BY_TOKEN else block.size)
        head_rows = tokens.size * scoring.group
        heads = min(end - done, cache.kv_heads - first_head, max(1, TASK_ROWS // head_rows))
        done += heads

        scaled = Rows(scratch, ceil_div(cache.head_dim, PANEL) * PANEL)
        merged = Rows(row_of(scaled, heads * head_rows), ACCUMULATOR + scaled.stride)
        latest = Rows(row_of(merged, heads * head_rows), merged.stride)
        for head in range(heads):
            source = Rows(row_of(queries, first_token) + (first_head + head) * head_columns, queries.stride)
            _scale_queries(
                source, tokens.size, cache, scoring, Rows(row_of(scaled, head * head_rows), scaled.stride)
            )

        first_kv_tile, kv_tiles = _kv_tiles_seen(tokens, scoring)
        is_split = cut == Cut.BY_KV_TILE and kv_tiles > 1
        for kv_tile in range(1 if is_split else kv_tiles):
            start = (first_kv_tile + (piece if is_split else kv_tile)) * SPAN
            states = latest if kv_tile > 0 else merged
            rest = row_of(latest, heads * head_rows)
            _attend_to_kv_tile(start, scaled, Patch(tokens, first_head, heads), cache, scoring, states, rest)
            if kv_tile > 0:
                merge(merged, latest, heads * head_rows)

        for head in range(first_head, first_head + heads):
            states = Rows(row_of(merged, (head - first_head) * head_rows), merged.stride)
            slot = first_token * cache.kv_heads + head
            if not is_split or _park(states, head_rows, work, slot, piece, kv_tiles):
                target = Rows(row_of(out, first_token) + head * head_columns, out.stride)
                _write_outputs(states, tokens, cache, scoring, head, target)


class AttentionRunner:
    """Builds the launches of `Ops.attend`, and owns the counters and partial states that split-KV needs."""

    def __init__(self, arrivals: Tensor, partials: Tensor, threads: int, dots: Dots) -> None:
        self._arrivals = arrivals.zero_()
        self._partials = partials
        self._threads = threads
        self._dots = dots

    def launch(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> Launch:
        """Divide one layer's attention into tasks, and return the launch."""
        tokens = len(queries)
        cache, items = cache_of(attention, self._dots)
        group = attention.heads // cache.kv_heads
        # Make the blocks as large as possible while each thread still gets a few tasks.
        blocks_that_fit = ceil_div(tokens, max(1, TASK_ROWS // group))
        blocks_wanted = min(tokens, ceil_div(TASKS_PER_THREAD * self._threads, cache.kv_heads))
        block = ceil_div(tokens, max(blocks_that_fit, blocks_wanted))
        blocks = ceil_div(tokens, block)
        may_split = block == 1 and tokens * cache.kv_heads <= len(self._arrivals)
        if may_split or (tokens == 1 and cache.kv_heads % self._threads == 0):
            parts = self._threads // math.gcd(self._threads, blocks)  # One long stream for each thread.
        else:
            parts_that_fit = ceil_div(cache.kv_heads, max(1, TASK_ROWS // (block * group)))
            parts = max(
                parts_that_fit, min(cache.kv_heads, ceil_div(TASKS_PER_THREAD * self._threads, blocks))
            )
        arrivals = self._arrivals if may_split and parts > 1 else None
        return _attend.reading(items)(
            blocks * parts,
            queries=rows(queries),
            out=rows(out),
            batch=Tokens(tokens, batch.positions, batch.sequence_of, batch.page_starts, batch.pages),
            cache=cache,
            scoring=Scoring(
                group=group,
                window=attention.window or NO_WINDOW,
                context_lens=None if attention.is_causal else batch.context_lens,
                sinks=attention.sinks,
                value_scales=attention.value_scales,
                scale=attention.scale,
                softcap=attention.softcap,
            ),
            work=Work(block, parts, arrivals, self._partials, self._partials.stride(0)),
        )
