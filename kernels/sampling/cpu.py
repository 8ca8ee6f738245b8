"""The softmax normaliser, masks and the sampler: a task for each row of logits [rows, vocab], and no sort."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from torch import Tensor

from tp_engine.kernels.attention.cpu.softmax import LOWEST, largest_of
from tp_engine.kernels.ops import Draws, Sampling
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Bytes,
    Floats,
    Ints,
    Longs,
    Rows,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import (
    EXP_BLOCK,
    exp,
    exp_block,
    lane_max,
    lane_min,
    lane_sum,
    load,
    load_logits,
    maximum,
    minimum,
    splat,
    store,
    where,
)

Doubles: Any = types.CPointer(types.float64)
SLACK = 0.999  # Far more than a weight's rounding error.


class Settings(NamedTuple):
    """A `Sampling`."""

    temperature: Floats
    top_p: Floats
    min_p: Floats
    top_k: Ints
    noise: Longs


class Results(NamedTuple):
    """A `Draws`."""

    ids: Ints
    scores: Doubles


class Candidates(NamedTuple):
    """One row's ids."""

    logits: Floats
    weights: Floats  # exp((logit - largest) / temperature), once they are worked out.
    vocab: int
    first_id: int  # That of the first logit.


@Kernel
def _log_normalizer(row: int, scratch: Floats, all_logits: Rows, vocab: int, out: Floats) -> None:
    logits = row_of(all_logits, row)
    largest = largest_of(logits, vocab)
    in_blocks = vocab - vocab % EXP_BLOCK
    total = splat(0)
    for i in range(0, in_blocks, EXP_BLOCK):
        total = total + exp_block(scratch, logits + i, largest)
    for i in range(in_blocks, vocab, LANES):
        total = total + exp(load_logits(logits, i, vocab) - largest)
    out[row] = largest + np.log(lane_sum(total))


def log_normalizer(logits: Tensor, out: Tensor) -> Launch:
    return _log_normalizer(len(logits), all_logits=rows(logits), vocab=logits.shape[1], out=out)


@Kernel
def _mask_logits(
    index: int, scratch: Floats, all_logits: Rows, vocab: int, masked: Ints, masks: Bytes, mask_stride: int
) -> None:
    logits = row_of(all_logits, masked[index])
    mask = masks + index * mask_stride
    for token in range(vocab):
        is_allowed = (mask[token >> 3] >> (token & 7)) & 1 == 1
        logits[token] = logits[token] if is_allowed else np.float32(-math.inf)


def mask_logits(logits: Tensor, masked: Tensor, masks: Tensor) -> Launch:
    return _mask_logits(
        len(masks),
        all_logits=rows(logits),
        vocab=logits.shape[1],
        masked=masked,
        masks=masks,
        mask_stride=masks.stride(0),
    )


@subroutine
def _peak(ids: Candidates) -> float:
    """The largest logit, with NaN as +inf."""
    largest = splat(-math.inf)
    for i in range(0, ids.vocab, LANES):
        logit = load_logits(ids.logits, i, ids.vocab)
        largest = maximum(where(logit >= -math.inf, logit, math.inf), largest)
    return lane_max(largest)  # type: ignore[no-any-return]


@subroutine
def _first_id_with(ids: Candidates, logit: float) -> int:
    """Or 0, if no id has that logit."""
    for i in range(0, ids.vocab, LANES):
        if lane_max(load_logits(ids.logits, i, ids.vocab)) == logit:
            for token in range(i, min(i + LANES, ids.vocab)):
                if ids.logits[token] == logit:
                    return token
    return 0


@subroutine
def _cutoff(ids: Candidates, low: float, high: float, target: float, by_weight: bool) -> float:
    """The highest logit such that the ids at or above it number `target`, or weigh as much.

    A bisection whose bounds snap to logits that occur, so it ends in about log2(vocab) passes.
    """
    while low < high:
        middle = np.float32(low / 2 + high / 2)
        if not middle > low:
            middle = np.float32(high)
        total = splat(0)
        lowest_kept = splat(high)
        highest_dropped = splat(low)
        for i in range(0, ids.vocab, LANES):
            logit = load_logits(ids.logits, i, ids.vocab)
            kept = logit >= middle
            total = total + where(kept, load(ids.weights, i) if by_weight else splat(1), 0)
            lowest_kept = minimum(where(kept, logit, high), lowest_kept)
            highest_dropped = maximum(where(kept, low, logit), highest_dropped)
        if lane_sum(total) >= target:
            low = lane_min(lowest_kept)
        else:
            high = lane_max(highest_dropped)
    return low


@subroutine
def _uniform(noise: int, token: int) -> float:
    """A number between 0 and 1, exclusive: SplitMix64's finaliser on the row's noise and the id."""
    bits = np.uint64(noise) + np.uint64(token + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@subroutine
def _draw(ids: Candidates, floor: float, min_p: float, temperature: float, noise: int) -> tuple[int, float]:
    """The id with the highest score, and that score. It is the id with the largest weight / -log(1 - u).

    As -log(1 - u) >= u, weights rule out most ids with no logarithm. Only scores decide among the rest, since
    they are the same in any slice of the row.
    """
    best = 0
    best_score = -math.inf
    bar = 0.0
    for i in range(0, ids.vocab, LANES):
        if lane_max(load_logits(ids.logits, i, ids.vocab)) >= floor:
            for token in range(i, min(i + LANES, ids.vocab)):
                u = _uniform(noise, ids.first_id + token)
                weight = ids.weights[token]
                if weight > bar * u and ids.logits[token] >= floor and weight >= min_p:
                    exponential = -math.log1p(-u)
                    score = ids.logits[token] - temperature * math.log(exponential)
                    if score > best_score:
                        best = token
                        best_score = score
                        bar = SLACK * weight / exponential
    return best, best_score


@Kernel
def _sample(
    row: int, scratch: Floats, logits: Rows, vocab: int, first_id: int, settings: Settings, out: Results
) -> None:
    ids = Candidates(logits=row_of(logits, row), weights=scratch, vocab=vocab, first_id=first_id)
    largest = _peak(ids)
    temperature = settings.temperature[row]
    if temperature == 0 or math.isinf(largest):
        out.ids[row] = first_id + _first_id_with(ids, largest)
        out.scores[row] = largest
        return

    floor = np.float32(max(largest - 88 * temperature, LOWEST))  # Below this, a weight is 0.
    if 0 < settings.top_k[row] < vocab:
        floor = _cutoff(ids, floor, largest, np.float32(settings.top_k[row]), by_weight=False)
    total = splat(0)
    for i in range(0, vocab, LANES):
        logit = load_logits(ids.logits, i, vocab)
        weight = where(logit >= floor, exp((logit - largest) / temperature), 0)
        store(ids.weights, i, weight)
        total = total + weight
    if settings.top_p[row] < 1:
        floor = _cutoff(ids, floor, largest, settings.top_p[row] * lane_sum(total), by_weight=True)
    best, score = _draw(ids, floor, settings.min_p[row], temperature, settings.noise[row])
    out.ids[row] = first_id + best
    out.scores[row] = score


def sample(logits: Tensor, first_id: int, sampling: Sampling, out: Draws) -> Launch:
    settings = Settings(sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k, sampling.noise)
    return _sample(
        len(logits),
        logits=rows(logits),
        vocab=logits.shape[1],
        first_id=first_id,
        settings=settings,
        out=Results(out.ids, out.scores),
    )
