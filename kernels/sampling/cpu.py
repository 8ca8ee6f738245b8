"""Sampling and logit processing on the CPU: log-sum-exp, grammar bitmasks and a sort-free sampler.

Each kernel has a task for each row of logits [rows, vocab], and each function that returns a `Launch`
implements the `Ops` method of the same name. The sampler turns top-k and top-p into a lower bound on the
logit by bisection, and then draws among the rest with the Gumbel-max trick.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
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
    instruction,
    mask,
    read,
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
SLACK = 0.999  # Loosens `_draw`'s early rejection by far more than a weight's rounding error.


class Settings(NamedTuple):
    """The tensors of a `Sampling`, as a kernel's argument."""

    temperature: Floats
    top_p: Floats
    min_p: Floats
    top_k: Ints
    noise: Longs


class Results(NamedTuple):
    """The tensors of a `Draws`, as a kernel's argument."""

    ids: Ints
    scores: Doubles


class Candidates(NamedTuple):
    """The ids of one row, with their logits and their unnormalized probabilities (weights)."""

    logits: Floats
    weights: Floats  # exp((logit - max logit) / temperature), which `_sample` fills in after top-k.
    vocab: int
    first_id: int  # The id of column 0.


@Kernel
def _log_normalizer(row: int, scratch: Floats, all_logits: Rows, vocab: int, out: Floats) -> None:
    logits = row_of(all_logits, row)
    max_logit = largest_of(logits, vocab)
    in_blocks = vocab - vocab % EXP_BLOCK
    denominator = splat(0)
    for i in range(0, in_blocks, EXP_BLOCK):
        denominator = denominator + exp_block(scratch, logits + i, max_logit)
    for i in range(in_blocks, vocab, LANES):
        denominator = denominator + exp(load_logits(logits, i, vocab) - max_logit)
    out[row] = max_logit + np.log(lane_sum(denominator))


def log_normalizer(logits: Tensor, out: Tensor) -> Launch:
    return _log_normalizer(len(logits), all_logits=rows(logits), vocab=logits.shape[1], out=out)


@instruction(mask, Bytes)
def _lanes_from_bits(b: Any, bits: Any) -> Any:
    return b.bitcast(read(b, bits, ir.IntType(LANES)), mask.llvm_type)


@Kernel
def _mask_logits(
    index: int, scratch: Floats, all_logits: Rows, vocab: int, masked: Ints, masks: Bytes, mask_stride: int
) -> None:
    logits = row_of(all_logits, masked[index])
    bits = masks + index * mask_stride
    in_vectors = vocab - vocab % LANES
    for token in range(0, in_vectors, LANES):
        store(logits, token, where(_lanes_from_bits(bits + token // 8), load(logits, token), -math.inf))
    for token in range(in_vectors, vocab):
        is_allowed = (bits[token >> 3] >> (token & 7)) & 1 == 1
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
def _max_logit(ids: Candidates) -> float:
    """The row's max logit, with NaN counted as +inf."""
    max_logit = splat(-math.inf)
    for i in range(0, ids.vocab, LANES):
        logit = load_logits(ids.logits, i, ids.vocab)
        max_logit = maximum(where(logit >= -math.inf, logit, math.inf), max_logit)
    return lane_max(max_logit)  # type: ignore[no-any-return]


@subroutine
def _first_id_with(ids: Candidates, logit: float) -> int:
    """The first column that holds this logit, or 0 if none does."""
    for i in range(0, ids.vocab, LANES):
        if lane_max(load_logits(ids.logits, i, ids.vocab)) == logit:
            for token in range(i, min(i + LANES, ids.vocab)):
                if ids.logits[token] == logit:
                    return token
    return 0


@subroutine
def _cutoff(ids: Candidates, low: float, high: float, target: float, by_weight: bool) -> float:
    """Find the highest logit such that `target` ids reach it, or, `by_weight`, ids of that total weight.

    This is a bisection whose bounds snap to logits that occur, so it ends in about log2(vocab) passes.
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
    """A uniform number in (0, 1), from SplitMix64's finalizer on the row's noise and the id."""
    bits = np.uint64(noise) + np.uint64(token + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@subroutine
def _draw(ids: Candidates, floor: float, min_p: float, temperature: float, noise: int) -> tuple[int, float]:
    """Return the id with the highest score among those that the filters keep, and that score.

    It is the id with the largest weight / -log(1 - u). Since -log(1 - u) >= u, the weights rule out most ids
    without taking a logarithm. Only scores decide among the rest, because they are the same in any slice of
    the row.
    """
    best = 0
    best_score = -math.inf
    threshold = 0.0
    for i in range(0, ids.vocab, LANES):
        if lane_max(load_logits(ids.logits, i, ids.vocab)) >= floor:
            for token in range(i, min(i + LANES, ids.vocab)):
                u = _uniform(noise, ids.first_id + token)
                weight = ids.weights[token]
                if weight > threshold * u and ids.logits[token] >= floor and weight >= min_p:
                    exponential = -math.log1p(-u)
                    score = ids.logits[token] - temperature * math.log(exponential)
                    if score > best_score:
                        best = token
                        best_score = score
                        threshold = SLACK * weight / exponential
    return best, best_score


@Kernel
def _sample(
    row: int, scratch: Floats, logits: Rows, vocab: int, first_id: int, settings: Settings, out: Results
) -> None:
    """Sample one row. It is greedy if the temperature is 0 or the max logit is not finite."""
    ids = Candidates(logits=row_of(logits, row), weights=scratch, vocab=vocab, first_id=first_id)
    max_logit = _max_logit(ids)
    temperature = settings.temperature[row]
    if temperature == 0 or math.isinf(max_logit):
        out.ids[row] = first_id + _first_id_with(ids, max_logit)
        out.scores[row] = max_logit
        return

    floor = np.float32(max(max_logit - 88 * temperature, LOWEST))  # Below this, a weight is 0.
    if 0 < settings.top_k[row] < vocab:
        floor = _cutoff(ids, floor, max_logit, np.float32(settings.top_k[row]), by_weight=False)
    mass = splat(0)
    for i in range(0, vocab, LANES):
        logit = load_logits(ids.logits, i, vocab)
        weight = where(logit >= floor, exp((logit - max_logit) / temperature), 0)
        store(ids.weights, i, weight)
        mass = mass + weight
    if settings.top_p[row] < 1:
        floor = _cutoff(ids, floor, max_logit, settings.top_p[row] * lane_sum(mass), by_weight=True)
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
