"""The sampler's one pass over all the logits [rows, vocab], with a program for each tile of a row.

It leaves a `Summary`: the winner of each tile's race with no filter, and the highest logit of each group of
ids. From those `sample.py` can tell which few groups a filter needs to read again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import Sampling
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.host import cdiv

INF = tl.constexpr(float("inf"))
HUGE = tl.constexpr(1e38)  # Differences of logits within this bound do not overflow.
GROUP = tl.constexpr(workspace.LOGIT_GROUP)
TILE = tl.constexpr(workspace.LOGIT_TILE)
TILE_GROUPS = tl.constexpr(workspace.LOGIT_TILE // workspace.LOGIT_GROUP)
TILE_WORDS = tl.constexpr(workspace.LOGIT_TILE_WORDS)


class Scratch(NamedTuple):
    """The same memory, as either type."""

    floats: Tensor
    integers: Tensor


class Summary(NamedTuple):
    """The addresses of one row's arrays in the scratch."""

    group_peaks: tl.tensor  # [groups]
    listed_groups: tl.tensor  # [groups] int32: room for `sample.py`
    peaks: tl.tensor  # [tiles]
    masses: tl.tensor  # [tiles]: the sum of exp((logit - peak) / temperature), or inf if a logit is broken
    scores: tl.tensor  # [tiles]
    winners: tl.tensor  # [tiles] int32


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
    tile = tl.program_id(0)
    row = tl.program_id(1)
    groups = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    raw = tl.load(logits + row.to(tl.int64) * stride + ids, ids < vocab, other=-INF)
    values = bounded(raw)
    group_peaks = tl.max(values, 1)
    peak = tl.maximum(tl.max(group_peaks), -HUGE)

    given_temperature = tl.load(temperatures + row)
    temperature = bounded_temperature(given_temperature)
    weights = tl.exp((values - peak) * (1 / temperature))
    scores = values
    if given_temperature > 0:
        scores = values + temperature * gumbel(tl.load(noises + row), first_id + ids)
    best, place = tl.max(tl.reshape(scores, [TILE]), 0, return_indices=True)  # A tie goes to the first.

    summary = summary_of(scratch, row, tl.num_programs(0))
    tl.store(summary.group_peaks + groups, group_peaks)
    tl.store(summary.peaks + tile, peak)
    tl.store(summary.masses + tile, tl.sum(tl.where(raw < INF, weights, INF)))
    tl.store(summary.scores + tile, best)
    tl.store(summary.winners + tile, tile * TILE + place)


@triton.jit
def summary_of(scratch: Scratch, row: tl.tensor, tiles: tl.tensor) -> Summary:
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
    """NaN becomes -inf, and +inf becomes HUGE, so that every search ends."""
    return tl.where(logits >= -HUGE, tl.minimum(logits, HUGE), -INF)


@triton.jit
def bounded_temperature(temperature: tl.tensor) -> tl.tensor:
    """One that can be divided by. A greedy row's is 1, which only its unused masses see."""
    return tl.where(temperature > 0, tl.minimum(tl.maximum(temperature, 1e-30), 1e30), 1.0)


@triton.jit
def gumbel(noise: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Output ids + 1 of the SplitMix64 stream that `noise` seeds, as Gumbel noise."""
    bits = noise.to(tl.uint64) + (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = ((bits >> 33).to(tl.int32).to(tl.float32) + 0.5) / 2147483648.0
    uniform = tl.minimum(uniform, 0.99999994)
    # Winners come from tiny values, where 1 - uniform would round away the digits that rank them.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


def scan_logits(logits: Tensor, first_id: int, sampling: Sampling, scratch: Scratch) -> None:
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
    )
