"""Choose each token's experts from logits [tokens, experts], by the rule that `Routing` describes.

A program holds whole rows, and takes the best expert that is left, top_k times over.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import Router, TopK
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, RowTile, locate, rows_of

TILE_ELEMENTS = 256  # For one warp, whose reductions need no barrier.
INF = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["choice_bias", "expert_scales", "chosen_experts", "chosen_weights", "tokens"])
def route_kernel(
    logits: Rows,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    chosen_experts: tl.tensor,
    chosen_weights: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, expert, live = locate(logits, tokens, TILE)
    row = tl.load(logits.base + token * logits.stride + expert, live, other=0.0)
    available = tl.broadcast_to(expert < logits.width, row.shape)
    scores = _scores(tl.where(available, row, -INF), SCORING)
    ranks = scores
    if choice_bias is not None:
        ranks += tl.load(choice_bias + expert, expert < logits.width, other=0.0)
    if GROUPS > 1:
        available &= _in_best_groups(ranks, expert, logits.width // GROUPS, GROUPS, TOP_GROUPS)

    choice = tl.arange(0, PADDED_K)[None, :]
    experts = tl.full([TILE.tokens, PADDED_K], 0, tl.int32)
    weights = tl.full([TILE.tokens, PADDED_K], 0.0, tl.float32)
    for turn in range(TOP_K):
        _, best = _best(ranks, expert, available)
        available &= expert != best
        experts = tl.where(choice == turn, best, experts)
        weights = tl.where(choice == turn, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], weights)

    if NORMALIZE:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20  # Every sigmoid may be 0.
    weights *= scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts)
    weights += tl.sum(tl.where(row != row, row, 0.0), 1)[:, None]  # Any NaN in the row, chosen or not.
    is_choice = (token < tokens) & (choice < TOP_K)
    tl.store(chosen_experts + token * TOP_K + choice, experts, is_choice)
    tl.store(chosen_weights + token * TOP_K + choice, weights, is_choice)


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores = powers / tl.sum(powers, 1)[:, None]
    else:
        tl.static_assert(SCORING == "sigmoid")
        scores = 1 / (1 + tl.exp(-logits))
    return scores


@triton.jit
def _best(ranks: tl.tensor, expert: tl.tensor, available: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's highest available rank and the first expert that has it, [tokens, 1]. NaN ranks lowest."""
    ranks = tl.where(available & (ranks == ranks), ranks, -INF)
    highest = tl.max(ranks, 1)[:, None]
    return highest, tl.min(tl.where(available & (ranks == highest), expert, ranks.shape[1]), 1)[:, None]


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, expert: tl.tensor, group_size: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """[tokens, experts]: whether each is in one of the groups whose two best ranks sum highest."""
    group_of = tl.broadcast_to(expert // group_size, ranks.shape)
    group_ranks = tl.full(ranks.shape, -INF, tl.float32)  # Each expert holds its group's.
    for group in range(GROUPS):
        is_member = group_of == group
        highest, best = _best(ranks, expert, is_member)
        second, _ = _best(ranks, expert, is_member & (expert != best))
        group_ranks = tl.where(is_member, highest + tl.where(group_size > 1, second, 0.0), group_ranks)

    left = group_of < GROUPS
    for _turn in range(TOP_GROUPS):
        _, winner = _best(group_ranks, expert, left)
        left &= group_of != winner // group_size
    return ~left


def route(logits: Tensor, router: Router, out: TopK) -> None:
    rule = router.rule
    width = next_power_of_2(logits.shape[1])
    tile = RowTile(tokens=max(1, TILE_ELEMENTS // width), width=width)
    route_kernel[tile.grid(logits)](
        logits=rows_of(logits),
        choice_bias=router.choice_bias,
        expert_scales=router.expert_scales,
        chosen_experts=out.ids,
        chosen_weights=out.weights,
        scale=float(rule.scale),
        tokens=logits.shape[0],
        SCORING=rule.scoring,
        NORMALIZE=rule.normalize,
        GROUPS=rule.groups,
        TOP_GROUPS=rule.top_groups,
        TOP_K=rule.top_k,
        PADDED_K=next_power_of_2(rule.top_k),
        TILE=tile,
        num_warps=1,
    )
