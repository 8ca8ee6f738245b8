"""Sort-free top-k, top-p and min-p sampling from logits [rows, vocab], by the Gumbel-max trick.

An id's score is logit + temperature * Gumbel noise, and the id with the highest score wins. There are two
launches. `scan_logits_kernel` makes the only pass over all the logits, with a program for each tile of a row.
It leaves a `Summary`: each tile's winner with no filter, and the max logit of each small group of ids.

`sample_kernel` then applies the filters by rejection, with a program for each row. Every filter is a lower
bound on the logit, so the unfiltered winner stands if it reaches them all. Otherwise the draw is repeated
with the same noise among the higher logits, which picks the id that filtering first would. Only the groups
whose max is high enough are read again: with top-k, about k of them.

Top-k's bound is found by bisection. Top-p's is never needed, since a logit is kept if the probability mass
above it is under top_p. In each pass over a row, every lane accumulates alone, and they are reduced last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import Draws, Sampling
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.workspace import LOGIT_TILE

INF = tl.constexpr(float("inf"))
HUGE = tl.constexpr(1e38)  # Differences of logits within this bound do not overflow.
GROUP = tl.constexpr(workspace.LOGIT_GROUP)
TILE = tl.constexpr(workspace.LOGIT_TILE)
TILE_GROUPS = tl.constexpr(workspace.LOGIT_TILE // workspace.LOGIT_GROUP)
TILE_WORDS = tl.constexpr(workspace.LOGIT_TILE_WORDS)
MAX_LANES = 4096


class Scratch(NamedTuple):
    """Two views of the same scratch memory, as float32 and as int32."""

    floats: Tensor
    integers: Tensor


class Summary(NamedTuple):
    """Pointers into the scratch, to what the scan found in one row."""

    group_maxes: tl.tensor  # [groups] the max logit of each
    listed_groups: tl.tensor  # [groups] int32: filled later, by `_list_groups`
    tile_maxes: tl.tensor  # [tiles] the max logit of each
    masses: tl.tensor  # [tiles] the sum of exp((logit - max) / temperature); inf with a NaN or +inf logit
    scores: tl.tensor  # [tiles] the winner's score
    winners: tl.tensor  # [tiles] int32: the winner's column


@triton.jit(do_not_specialize=["first_id", "temperatures", "noises"])
def scan_logits_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    first_id: tl.tensor,
    temperatures: tl.tensor,
    noises: tl.tensor,
    scratch: Scratch,
) -> None:
    """Summarize one tile of one row. The grid is (tiles, rows)."""
    wait_for_previous_kernel()
    tile = tl.program_id(0)
    row = tl.program_id(1)
    groups = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    raw = tl.load(logits + row.to(tl.int64) * stride + ids, ids < vocab, other=-INF)
    values = bounded(raw)
    group_maxes = tl.max(values, 1)
    max_logit = tl.maximum(tl.max(group_maxes), -HUGE)

    given_temperature = tl.load(temperatures + row)
    temperature = bounded_temperature(given_temperature)
    weights = tl.exp((values - max_logit) * (1 / temperature))
    scores = values
    if given_temperature > 0:
        scores = values + temperature * gumbel(tl.load(noises + row), first_id + ids)
    best, best_index = tl.max(tl.reshape(scores, [TILE]), 0, return_indices=True)  # A tie goes to the first.

    summary = summary_of(scratch, row, tl.num_programs(0))
    tl.store(summary.group_maxes + groups, group_maxes)
    tl.store(summary.tile_maxes + tile, max_logit)
    tl.store(summary.masses + tile, tl.sum(tl.where(raw < INF, weights, INF)))
    tl.store(summary.scores + tile, best)
    tl.store(summary.winners + tile, tile * TILE + best_index)


@triton.jit
def summary_of(scratch: Scratch, row: tl.tensor, tiles: tl.tensor) -> Summary:
    """Locate one row's `Summary` in the scratch."""
    start = row * tiles * TILE_WORDS
    groups = tiles * TILE_GROUPS
    after_groups = start + 2 * groups
    return Summary(
        scratch.floats + start,
        scratch.integers + start + groups,
        scratch.floats + after_groups,
        scratch.floats + after_groups + tiles,
        scratch.floats + after_groups + 2 * tiles,
        scratch.integers + after_groups + 3 * tiles,
    )


@triton.jit
def bounded(logits: tl.tensor) -> tl.tensor:
    """Replace NaN with -inf and +inf with HUGE, so that every search terminates."""
    return tl.where(logits >= -HUGE, tl.minimum(logits, HUGE), -INF)


@triton.jit
def bounded_temperature(temperature: tl.tensor) -> tl.tensor:
    """Clamp a temperature so that it is safe to divide by. A greedy row gets 1, for its unused masses."""
    return tl.where(temperature > 0, tl.minimum(tl.maximum(temperature, 1e-30), 1e30), 1.0)


@triton.jit
def gumbel(noise: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Each id's Gumbel noise, from output number id + 1 of the SplitMix64 stream seeded by `noise`."""
    bits = noise.to(tl.uint64) + (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = ((bits >> 33).to(tl.int32).to(tl.float32) + 0.5) / 2147483648.0
    uniform = tl.minimum(uniform, 0.99999994)
    # Winners come from tiny values, where 1 - uniform would round away the digits that rank them.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


def scan_logits(target: Target, logits: Tensor, first_id: int, sampling: Sampling, scratch: Scratch) -> None:
    """Launch the scan, which leaves a `Summary` of each row in the scratch."""
    rows, vocab = logits.shape
    scan_logits_kernel[cdiv(vocab, workspace.LOGIT_TILE), rows](
        logits=logits,
        stride=logits.stride(0),
        vocab=vocab,
        first_id=first_id,
        temperatures=sampling.temperature,
        noises=sampling.noise,
        scratch=scratch,
        num_warps=8,
        launch_pdl=target.uses_pdl,
    )


class Row(NamedTuple):
    """The logits of one row that a pass reads: those in a list of groups."""

    logits: tl.tensor  # Points to the row's first logit.
    vocab: tl.tensor
    groups: tl.tensor  # Points to the list of groups, in ascending order.
    size: tl.tensor  # The number of ids in those groups.
    lanes: tl.tensor  # arange(LANES): a pass reads this many ids in each iteration.


class Filters(NamedTuple):
    """The top-k and min-p bounds of a row. A logit's log weight is (logit - max_logit) / temperature."""

    max_logit: tl.tensor
    temperature: tl.tensor
    top_k_floor: tl.tensor  # The lowest logit that top-k keeps.
    lowest_log_weight: tl.tensor  # The lowest log weight that min-p keeps.


@triton.jit(
    do_not_specialize=["first_id", "temperatures", "top_ps", "min_ps", "top_ks", "noises", "ids", "scores"]
)
def sample_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    first_id: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    noises: tl.tensor,
    scratch: Scratch,
    ids: tl.tensor,
    scores: tl.tensor,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Draw one row's id from its `Summary`, and draw again for as long as a filter rejects it.

    The score that it stores is +inf if the row has a NaN or +inf.
    """
    wait_for_previous_kernel()
    index = tl.program_id(0)
    summary = summary_of(scratch, index, TILES)
    given_temperature = tl.load(temperatures + index)
    temperature = bounded_temperature(given_temperature)
    choice, score, max_logit, mass = _reduce_tiles(summary, temperature, vocab, TILES, PADDED_TILES)

    top_k = tl.load(top_ks + index)
    top_p = tl.load(top_ps + index)
    min_p = tl.load(min_ps + index)
    has_top_k = (top_k > 0) & (top_k < vocab)
    has_filters = has_top_k | (top_p < 1) | (min_p > 0)
    if (given_temperature > 0) & has_filters & (score > -INF) & (mass < INF):
        row_logits = logits + index.to(tl.int64) * stride
        lanes = tl.arange(0, LANES)
        groups = tl.cdiv(vocab, GROUP)
        drawn = bounded(tl.load(row_logits + choice))

        min_group_max = drawn
        if has_top_k:  # At least k logits reach the kth largest of the groups' maxes.
            maxes_as_row = Row(summary.group_maxes, groups, summary.listed_groups, groups, lanes)
            min_group_max = _kth_largest(
                maxes_as_row, top_k, tl.full([], -HUGE, tl.float32), max_logit, False
            )
        listed = _list_groups(summary, groups, min_group_max, lanes)
        row = Row(row_logits, vocab, summary.listed_groups, listed * GROUP, lanes)

        top_k_floor = tl.full([], -HUGE, tl.float32)
        if has_top_k:
            top_k_floor = _kth_largest(row, top_k, min_group_max, max_logit, True)
        lowest_log_weight = tl.where(min_p > 0, tl.log(tl.minimum(tl.maximum(min_p, 1e-37), 1.0)), -INF)
        filters = Filters(max_logit, temperature, top_k_floor, lowest_log_weight)
        if has_top_k:
            mass = _mass_above(row, filters, -INF)
        top_mass = tl.where(top_p < 1, top_p * mass, INF)

        noise = tl.load(noises + index)
        is_dropped = _is_dropped(row, filters, drawn, top_mass)
        while is_dropped:
            choice, score = _redraw(row, filters, drawn, noise, first_id)
            drawn = bounded(tl.load(row_logits + choice))
            is_dropped = _is_dropped(row, filters, drawn, top_mass)
    tl.store(ids + index, first_id + choice)
    tl.store(scores + index, tl.where(mass < INF, score, INF).to(tl.float64))


@triton.jit
def _reduce_tiles(
    summary: Summary,
    temperature: tl.tensor,
    vocab: tl.tensor,
    TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Reduce the tiles' summaries to the row's unfiltered winner, its score, the max logit and the mass."""
    tiles = tl.arange(0, PADDED_TILES)
    exists = tiles < TILES
    scores = tl.load(summary.scores + tiles, exists, other=-INF)
    winners = tl.load(summary.winners + tiles, exists, other=0)
    tile_maxes = tl.load(summary.tile_maxes + tiles, exists, other=-INF)
    masses = tl.load(summary.masses + tiles, exists, other=0.0)
    score = tl.max(scores)
    max_logit = tl.max(tile_maxes)
    choice = tl.min(tl.where(exists & (scores == score), winners, vocab))
    return choice, score, max_logit, tl.sum(masses * tl.exp((tile_maxes - max_logit) * (1 / temperature)))


@triton.jit
def _list_groups(
    summary: Summary, groups: tl.tensor, min_group_max: tl.tensor, lanes: tl.tensor
) -> tl.tensor:
    """List the groups whose max logit reaches `min_group_max`, and return how many there are."""
    count = tl.full([], 0, tl.int32)
    for start in range(0, groups, lanes.shape[0]):
        group = start + lanes
        is_listed = tl.load(summary.group_maxes + group, group < groups, other=-INF) >= min_group_max
        ones = tl.where(is_listed, 1, 0)
        tl.store(summary.listed_groups + count + tl.cumsum(ones, 0) - 1, group, is_listed)
        count += tl.sum(ones)
    tl.debug_barrier()  # Each thread goes on to read what others have listed.
    return count


@triton.jit
def _load(row: Row, start: tl.tensor, IS_LISTED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load the ids and logits for one iteration of a pass. Unless `IS_LISTED`, the row is read densely."""
    ids = start + row.lanes
    exists = ids < row.size
    if IS_LISTED:
        ids = tl.load(row.groups + ids // GROUP, exists, other=0) * GROUP + ids % GROUP
    return ids, bounded(tl.load(row.logits + ids, exists & (ids < row.vocab), other=-INF))


@triton.jit
def _kth_largest(
    row: Row, k: tl.tensor, low: tl.tensor, high: tl.tensor, IS_LISTED: tl.constexpr
) -> tl.tensor:
    """Find the kth largest logit by bisection, or return `low` if fewer than k reach it.

    Both bounds snap to logits that occur, so ties cost no extra passes.
    """
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        counts = tl.full(row.lanes.shape, 0, tl.int32)
        nearest_above = tl.full(row.lanes.shape, INF, tl.float32)
        nearest_below = tl.full(row.lanes.shape, -INF, tl.float32)
        for start in range(0, row.size, row.lanes.shape[0]):
            _ids, logits = _load(row, start, IS_LISTED)
            is_above = logits >= middle
            counts += tl.where(is_above, 1, 0)
            nearest_above = tl.minimum(nearest_above, tl.where(is_above, logits, INF))
            nearest_below = tl.maximum(nearest_below, tl.where(is_above, -INF, logits))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(nearest_above), low)
        high = tl.where(count < k, tl.max(nearest_below), high)
        high = tl.where(count == k, low, high)
    return low


@triton.jit
def _redraw(
    row: Row, filters: Filters, dropped: tl.tensor, noise: tl.tensor, first_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Draw again among the logits above `dropped` that top-k and min-p keep. Return the id and its score."""
    best = tl.full(row.lanes.shape, -INF, tl.float32)
    best_ids = tl.full(row.lanes.shape, 0, tl.int32)
    for start in range(0, row.size, row.lanes.shape[0]):
        ids, logits = _load(row, start, True)
        scores = logits + filters.temperature * gumbel(noise, first_id + ids)
        scores = tl.where((logits > dropped) & _reaches_floors(filters, logits), scores, -INF)
        best_ids = tl.where(scores > best, ids, best_ids)
        best = tl.maximum(best, scores)
    score = tl.max(best)
    return tl.min(tl.where(best == score, best_ids, row.vocab)), score


@triton.jit
def _is_dropped(row: Row, filters: Filters, drawn: tl.tensor, top_mass: tl.tensor) -> tl.tensor:
    """Whether top-k, top-p or min-p rejects the logit `drawn`."""
    is_kept = _reaches_floors(filters, drawn) & (_mass_above(row, filters, drawn) < top_mass)
    return tl.where(is_kept, filters.max_logit, drawn) < filters.max_logit  # No filter drops the max.


@triton.jit
def _reaches_floors(filters: Filters, logits: tl.tensor) -> tl.tensor:
    """Whether each logit passes both top-k and min-p."""
    return (logits >= filters.top_k_floor) & (_log_weights(filters, logits) >= filters.lowest_log_weight)


@triton.jit
def _log_weights(filters: Filters, logits: tl.tensor) -> tl.tensor:
    return (logits - filters.max_logit) * (1 / filters.temperature)


@triton.jit
def _mass_above(row: Row, filters: Filters, bound: tl.tensor) -> tl.tensor:
    """Sum the weights (unnormalized probabilities) of the logits above `bound` that top-k keeps."""
    masses = tl.full(row.lanes.shape, 0.0, tl.float32)
    for start in range(0, row.size, row.lanes.shape[0]):
        _ids, logits = _load(row, start, True)
        is_counted = (logits > bound) & (logits >= filters.top_k_floor)
        masses += tl.where(is_counted, tl.exp(_log_weights(filters, logits)), 0.0)
    return tl.sum(masses)


def sample(
    target: Target, logits: Tensor, first_id: int, sampling: Sampling, out: Draws, *, scratch: Tensor
) -> None:
    """Launch the scan and then the sampler, as `Ops.sample` describes. Column 0 is the id `first_id`."""
    rows, vocab = logits.shape
    tiles = cdiv(vocab, LOGIT_TILE)
    summaries = Scratch(scratch.view(torch.float32), scratch.view(torch.int32))
    scan_logits(target, logits, first_id, sampling, summaries)
    sample_kernel[(rows,)](
        logits=logits,
        stride=logits.stride(0),
        vocab=vocab,
        first_id=first_id,
        temperatures=sampling.temperature,
        top_ps=sampling.top_p,
        min_ps=sampling.min_p,
        top_ks=sampling.top_k,
        noises=sampling.noise,
        scratch=summaries,
        ids=out.ids,
        scores=out.scores,
        TILES=tiles,
        PADDED_TILES=next_power_of_2(tiles),
        LANES=min(MAX_LANES, next_power_of_2(vocab)),
        num_warps=16,
        launch_pdl=target.uses_pdl,
    )
