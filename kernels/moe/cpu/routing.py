"""MoE top-k routing in Numba, from logits [tokens, experts], by the rule in declarations/routing.py."""

import math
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

TOKENS_PER_TASK = 16
SOFTPLUS_IS_LINEAR = 20  # Above this, in float32.


class RouterParams(NamedTuple):
    """A `Router`, in the form that a Numba kernel takes."""

    experts: int
    top_k: int
    is_softmax: bool
    is_sqrt_softplus: bool
    normalize: bool
    groups: int
    top_groups: int
    group_top_k: int
    choice_bias: Floats
    expert_scales: Floats
    token_experts: Floats
    token_ids: Ints
    scale: float


@subroutine
def _score(logits: Floats, rule: RouterParams, scores: Floats) -> bool:
    """Write each expert's score, and return whether their sum is positive (so not NaN)."""
    if rule.is_sqrt_softplus:
        total = np.float32(0)
        for i in range(rule.experts):
            scores[i] = math.sqrt(
                logits[i] if logits[i] > SOFTPLUS_IS_LINEAR else math.log1p(math.exp(logits[i]))
            )
            total += scores[i]
        return bool(total > 0)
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
def _take_best(selection_scores: Floats, count: int) -> int:
    """Return the index of the first highest score, and set that score to -inf so it is not taken again."""
    best = 0
    highest = selection_scores[0]
    for index in range(1, count):
        if selection_scores[index] > highest:
            best = index
            highest = selection_scores[index]
    selection_scores[best] = -np.inf
    return best


@subroutine
def _keep_best_groups(selection_scores: Floats, rule: RouterParams, group_scores: Floats) -> None:
    """Apply grouped top-k: set the score of every expert outside the `top_groups` best groups to -inf.

    A group's score is the sum of its `group_top_k` highest selection scores.
    """
    size = rule.experts // rule.groups
    for group in range(rule.groups):
        members = selection_scores + group * size
        highest = np.float32(-np.inf)
        second = highest
        for member in range(size):
            second = max(second, min(highest, members[member]))
            highest = max(highest, members[member])
        group_scores[group] = max(LOWEST, highest + second if min(size, rule.group_top_k) > 1 else highest)
    for _ in range(rule.top_groups):
        _take_best(group_scores, rule.groups)
    for expert in range(rule.experts):
        if group_scores[expert // size] != -np.inf:
            selection_scores[expert] = -np.inf


@subroutine
def _choose_by_table(token_id: int, rule: RouterParams, scores: Floats, selection_scores: Floats) -> None:
    """Rank each expert by how often the token's row of the table names it, and multiply its score by that."""
    for expert in range(rule.experts):
        selection_scores[expert] = 0
    for i in range(token_id * rule.top_k, (token_id + 1) * rule.top_k):
        selection_scores[int(rule.token_experts[i])] += 1
    for expert in range(rule.experts):
        scores[expert] *= selection_scores[expert]


@Kernel
def _route(
    task: int,
    scratch: Floats,
    logits: Rows,
    tokens: int,
    rule: RouterParams,
    topk_ids: Ints,
    topk_weights: Floats,
) -> None:
    stride = rule.experts + LANES
    scores = scratch
    selection_scores = scratch + stride
    for token in range(task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, tokens)):
        are_numbers = _score(row_of(logits, token), rule, scores)
        for expert in range(rule.experts):
            rank = scores[expert]
            if is_given(rule.choice_bias):
                rank += rule.choice_bias[expert]
            # A NaN becomes LOWEST, which still beats the -inf of an expert that is already taken.
            selection_scores[expert] = rank if rank > LOWEST else LOWEST
        if is_given(rule.token_experts):
            _choose_by_table(rule.token_ids[token], rule, scores, selection_scores)
        if rule.groups > 1:
            _keep_best_groups(selection_scores, rule, selection_scores + stride)

        routed_ids = range(token * rule.top_k, (token + 1) * rule.top_k)
        total = np.float32(0)
        for routed in routed_ids:
            topk_ids[routed] = _take_best(selection_scores, rule.experts)
            total += scores[topk_ids[routed]]
        for routed in routed_ids:
            weight = scores[topk_ids[routed]]
            if rule.normalize:
                weight /= total + np.float32(1e-20)  # All the selected sigmoids may underflow to 0.
            weight *= rule.scale
            if is_given(rule.expert_scales):
                weight *= rule.expert_scales[topk_ids[routed]]
            topk_weights[routed] = weight if are_numbers else np.nan


def route(logits: Tensor, router: Router, out: TopK) -> Launch:
    """Return the launch that writes each token's top-k expert ids and weights to `out`."""
    rule = RouterParams(
        experts=logits.shape[1],
        top_k=router.rule.top_k,
        is_softmax=router.rule.scoring == "softmax",
        is_sqrt_softplus=router.rule.scoring == "sqrt_softplus",
        normalize=router.rule.normalize,
        groups=router.rule.groups,
        top_groups=router.rule.top_groups,
        group_top_k=router.rule.group_top_k,
        choice_bias=router.choice_bias,
        expert_scales=router.expert_scales,
        token_experts=router.token_experts,
        token_ids=router.token_ids,
        scale=router.rule.scale,
    )
    tasks = ceil_div(len(logits), TOKENS_PER_TASK)
    return _route(
        tasks, logits=rows(logits), tokens=len(logits), rule=rule, topk_ids=out.ids, topk_weights=out.weights
    )
