"""MoE top-k routing in Triton, from logits [tokens, experts], by the rule that `Routing` describes.

A program holds whole rows of logits, and takes the best remaining expert top_k times. Experts are selected by
their scores plus the optional bias, but weighted by the scores alone.

This one kernel does the work of vLLM's `fused_topk` and `grouped_topk`. `choice_bias` is DeepSeek's
`e_score_correction_bias`, and `token_experts` is the table of hash routing.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import Router, TopK
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, RowTile, locate, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

TILE_ELEMENTS = 256  # A tile is sized for one warp, whose reductions need no barrier.
INF = tl.constexpr(float("inf"))


@triton.jit(
    do_not_specialize=[
        "sequence_of",
        "choice_bias",
        "expert_scales",
        "token_experts",
        "token_ids",
        "topk_ids",
        "topk_weights",
        "tokens",
    ]
)
def route_kernel(
    logits: Rows,
    sequence_of: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    token_experts: tl.tensor,
    token_ids: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token, expert, live = locate(logits, tokens, TILE)
    row = tl.load(logits.base + token * logits.stride + expert, live, other=0.0)
    available = tl.broadcast_to(expert < logits.width, row.shape)
    scores = _scores(tl.where(available, row, -INF), SCORING)
    selection_scores = scores
    if choice_bias is not None:
        selection_scores += tl.load(choice_bias + expert, expert < logits.width, other=0.0)
    if token_experts is not None:
        # Hash routing: each expert is ranked by how often it appears in the table's row for the token id.
        named = token_experts + tl.load(token_ids + token, token < tokens, other=0) * TOP_K
        selection_scores = tl.full(row.shape, 0.0, tl.float32)
        for choice in tl.static_range(TOP_K):
            selection_scores += tl.where(tl.load(named + choice).to(tl.int32) == expert, 1.0, 0.0)
        scores *= selection_scores
    if GROUPS > 1:
        group_size = logits.width // GROUPS
        available &= _in_best_groups(selection_scores, expert, group_size, GROUPS, TOP_GROUPS, GROUP_TOP_K)

    k = tl.arange(0, PADDED_K)[None, :]
    experts = tl.full([TILE.tokens, PADDED_K], 0, tl.int32)
    weights = tl.full([TILE.tokens, PADDED_K], 0.0, tl.float32)
    for turn in range(TOP_K):
        _, best = _best(selection_scores, expert, available)
        available &= expert != best
        experts = tl.where(k == turn, best, experts)
        weights = tl.where(k == turn, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], weights)

    if NORMALIZE:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20  # All the selected sigmoids may underflow to 0.
    weights *= scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts)
    # A NaN in any logit, selected or not, makes all of the token's weights NaN.
    weights += tl.sum(tl.where(row != row, row, 0.0), 1)[:, None]
    # A padding token gets expert -1, so that it causes no expert's weights to be read.
    experts = tl.where(tl.load(sequence_of + token, token < tokens, other=-1) >= 0, experts, -1)
    in_output = (token < tokens) & (k < TOP_K)
    tl.store(topk_ids + token * TOP_K + k, experts, in_output)
    tl.store(topk_weights + token * TOP_K + k, weights, in_output)


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores = powers / tl.sum(powers, 1)[:, None]
    elif SCORING == "sqrt_softplus":
        small = tl.exp(-tl.abs(logits))
        # Adding 1 would lose a tiny number, so there the logarithm is taken by its series.
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small)))
    else:
        tl.static_assert(SCORING == "sigmoid")
        scores = 1 / (1 + tl.exp(-logits))
    return scores


@triton.jit
def _best(
    selection_scores: tl.tensor, expert: tl.tensor, available: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's highest available score, and the first expert that has it. Both are [tokens, 1].

    NaN counts as the lowest score.
    """
    selection_scores = tl.where(available & (selection_scores == selection_scores), selection_scores, -INF)
    highest = tl.max(selection_scores, 1)[:, None]
    return highest, tl.min(
        tl.where(available & (selection_scores == highest), expert, selection_scores.shape[1]), 1
    )[:, None]


@triton.jit
def _in_best_groups(
    selection_scores: tl.tensor,
    expert: tl.tensor,
    group_size: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
) -> tl.tensor:
    """Return the mask [tokens, experts] of grouped top-k: whether each expert is in one of the best groups.

    A group's score is the sum of its GROUP_TOP_K highest selection scores.
    """
    group_of = tl.broadcast_to(expert // group_size, selection_scores.shape)
    # Each expert's column holds the score of its group.
    group_scores = tl.full(selection_scores.shape, -INF, tl.float32)
    for group in range(GROUPS):
        is_member = group_of == group
        highest, best = _best(selection_scores, expert, is_member)
        if GROUP_TOP_K == 2:
            second, _ = _best(selection_scores, expert, is_member & (expert != best))
            highest += tl.where(group_size > 1, second, 0.0)
        group_scores = tl.where(is_member, highest, group_scores)

    left = group_of < GROUPS
    for _turn in range(TOP_GROUPS):
        _, winner = _best(group_scores, expert, left)
        left &= group_of != winner // group_size
    return ~left


@triton.jit
def local_expert_of(
    topk_ids: tl.tensor, expert_map: tl.tensor, routed: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Return the index in this rank's stacks of each routed token's expert.

    It is -1 for another rank's expert, for a padding token, and outside the mask.
    """
    expert = tl.load(topk_ids + routed, mask, other=-1)
    return tl.load(expert_map + expert, expert >= 0, other=-1)


def route(target: Target, logits: Tensor, router: Router, out: TopK, sequence_of: Tensor) -> None:
    """Write each token's top-k expert ids and weights to `out`."""
    rule = router.rule
    width = next_power_of_2(logits.shape[1])
    tile = RowTile(tokens=max(1, TILE_ELEMENTS // width), width=width)
    route_kernel[tile.grid(logits)](
        logits=rows_of(logits),
        sequence_of=sequence_of,
        choice_bias=router.choice_bias,
        expert_scales=router.expert_scales,
        token_experts=router.token_experts,
        token_ids=router.token_ids,
        topk_ids=out.ids,
        topk_weights=out.weights,
        scale=float(rule.scale),
        tokens=logits.shape[0],
        SCORING=rule.scoring,
        NORMALIZE=rule.normalize,
        GROUPS=rule.groups,
        TOP_GROUPS=rule.top_groups,
        GROUP_TOP_K=rule.group_top_k,
        TOP_K=rule.top_k,
        PADDED_K=next_power_of_2(rule.top_k),
        TILE=tile,
        num_warps=1,
        launch_pdl=target.uses_pdl,
    )
