"""From a router's logits [tokens, experts] to each token's choices, as declarations/routing.py says."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.softmax import LOWEST, largest_of
from tp_engine.kernels.ops import Router, TopK
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Rows,
    ceil_div,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import exp, lane_sum, load, load_logits, splat, store

TOKENS = 16  # In a task.


class Rule(NamedTuple):
    """A `Router`."""

    experts: int
    top_k: int
    is_softmax: bool
    normalize: bool
    groups: int
    top_groups: int
    choice_bias: Floats
    expert_scales: Floats
    scale: float


@subroutine
def _score(logits: Floats, rule: Rule, scores: Floats) -> bool:
    """Fill in the scores, and say whether all are numbers."""
    largest = largest_of(logits, rule.experts)
    totals = splat(0)
    for i in range(0, rule.experts, LANES):
        logit = load_logits(logits, i, rule.experts)
        score = exp(logit - largest) if rule.is_softmax else 1 / (1 + exp(0 - logit))
        store(scores, i, score)
        totals = totals + score
    total = lane_sum(totals)
    if rule.is_softmax:
        for i in range(0, rule.experts, LANES):
            store(scores, i, load(scores, i) / total)
    return total > 0  # type: ignore[no-any-return]


@subroutine
def _take_best(ranks: Floats, count: int) -> int:
    """The first of the highest, which then becomes -inf."""
    best = 0
    highest = ranks[0]
    for index in range(1, count):
        if ranks[index] > highest:
            best = index
            highest = ranks[index]
    ranks[best] = -np.inf
    return best


@subroutine
def _keep_best_groups(ranks: Floats, rule: Rule, group_ranks: Floats) -> None:
    size = rule.experts // rule.groups
    for group in range(rule.groups):
        members = ranks + group * size
        highest = np.float32(-np.inf)
        second = highest
        for member in range(size):
            second = max(second, min(highest, members[member]))
            highest = max(highest, members[member])
        group_ranks[group] = max(LOWEST, highest + second if size > 1 else highest)
    for _ in range(rule.top_groups):
        _take_best(group_ranks, rule.groups)
    for expert in range(rule.experts):
        if group_ranks[expert // size] != -np.inf:
            ranks[expert] = -np.inf


@Kernel
def _route(
    task: int, scratch: Floats, logits: Rows, tokens: int, rule: Rule, experts: Ints, weights: Floats
) -> None:
    room = rule.experts + LANES
    scores = scratch
    ranks = scratch + room
    for token in range(task * TOKENS, min((task + 1) * TOKENS, tokens)):
        are_numbers = _score(row_of(logits, token), rule, scores)
        for expert in range(rule.experts):
            rank = scores[expert]
            if is_given(rule.choice_bias):
                rank += rule.choice_bias[expert]
            ranks[expert] = rank if rank > LOWEST else LOWEST  # Even a NaN outranks an expert that is taken.
        if rule.groups > 1:
            _keep_best_groups(ranks, rule, ranks + room)

        pairs = range(token * rule.top_k, (token + 1) * rule.top_k)
        total = np.float32(0)
        for pair in pairs:
            experts[pair] = _take_best(ranks, rule.experts)
            total += scores[experts[pair]]
        for pair in pairs:
            weight = scores[experts[pair]]
            if rule.normalize:
                weight /= total
            weight *= rule.scale
            if is_given(rule.expert_scales):
                weight *= rule.expert_scales[experts[pair]]
            weights[pair] = weight if are_numbers else np.nan


def route(logits: Tensor, router: Router, out: TopK) -> Launch:
    rule = Rule(
        experts=logits.shape[1],
        top_k=router.rule.top_k,
        is_softmax=router.rule.scoring == "softmax",
        normalize=router.rule.normalize,
        groups=router.rule.groups,
        top_groups=router.rule.top_groups,
        choice_bias=router.choice_bias,
        expert_scales=router.expert_scales,
        scale=router.rule.scale,
    )
    tasks = ceil_div(len(logits), TOKENS)
    return _route(
        tasks, logits=rows(logits), tokens=len(logits), rule=rule, experts=out.ids, weights=out.weights
    )
