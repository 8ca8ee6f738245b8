"""The reference for MoE routing and the fused MoE, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.gemm.interface import Matrix
from tp_engine.kernels.gemm.planes import of_stack
from tp_engine.kernels.gemm.reference import TorchGemm, gate_times_up, linear
from tp_engine.kernels.moe.interface import RELU_SQUARED, Experts, Router, TopK
from tp_engine.kernels.runtime.fallback import enqueued, slices

SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}


def route(logits: Tensor, router: Router) -> TopK:
    return route_with_margins(logits, router)[0]


def route_with_margins(logits: Tensor, router: Router) -> tuple[TopK, Tensor]:
    """Return the top-k experts, and each token's smallest relative gap between deciding scores.

    Where that gap is tiny, rounding may make a kernel choose differently.
    """
    rule = router.rule
    gaps = [torch.ones_like(logits[:, :1], dtype=torch.float64)]
    scores = SCORINGS[rule.scoring](logits.double())
    ranks = scores if router.choice_bias is None else scores + router.choice_bias
    if router.token_experts is not None and router.token_ids is not None:
        named = router.token_experts[router.token_ids.long()].long()
        ranks = functional.one_hot(named, logits.shape[1]).sum(dim=1).double()
        scores = scores * ranks

    def best(values: Tensor, count: int) -> Tensor:
        ranked, indices = values.sort(dim=1, descending=True, stable=True)
        contenders = ranked[:, : count + 1]
        gaps.append(-contenders.diff(dim=1) / contenders[:, :1].abs())
        return indices[:, :count]

    if rule.groups > 1:
        grouped = ranks.unflatten(1, (rule.groups, -1))
        group_ranks = grouped.sort(dim=2, descending=True).values[:, :, : rule.group_top_k].sum(dim=2)
        left_out = torch.ones_like(group_ranks, dtype=torch.bool)
        left_out.scatter_(1, best(group_ranks, rule.top_groups), False)
        ranks = grouped.masked_fill(left_out[:, :, None], -torch.inf).flatten(1)
    chosen = best(ranks, rule.top_k)
    topk_weights = scores.gather(1, chosen)
    if rule.normalize:
        topk_weights = topk_weights / (topk_weights.sum(dim=1, keepdim=True) + 1e-20)
    topk_weights = topk_weights * rule.scale
    if router.expert_scales is not None:
        topk_weights = topk_weights * router.expert_scales[chosen]
    return TopK(chosen.int(), topk_weights), torch.cat(gaps, dim=1).amin(dim=1)


def expert(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str | None,
    limit: float = 0.0,
    first_column: int = 0,
    as_multiplied: Callable[[Tensor], Tensor] = Tensor.double,
) -> Tensor:
    """One expert's output [tokens, hidden], from its plain matrices.

    `as_multiplied` rounds the inputs of `down` as a kernel does.
    """
    gated = _activate(linear(x, gate_up), activation, limit)
    padded = functional.pad(gated, (first_column, down.columns - first_column - gated.shape[1]))
    return linear(as_multiplied(padded), down)


def _activate(product: Tensor, activation: str | None, limit: float) -> Tensor:
    """Apply an expert's activation to the product of its first GEMM."""
    if activation == RELU_SQUARED:
        return product.relu().square()
    return gate_times_up(product, activation, limit) if activation else product


class TorchMoE(TorchGemm):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def route(self, logits: Tensor, router: Router, out: TopK, sequence_of: Tensor) -> None:
        for tokens in slices(*logits.shape):
            token_ids = None if router.token_ids is None else router.token_ids[tokens]
            choices = route(logits[tokens], replace(router, token_ids=token_ids))
            out.ids[tokens] = torch.where(sequence_of[tokens, None] >= 0, choices.ids, -1)
            out.weights[tokens] = choices.weights

    @enqueued
    def experts(self, x: Tensor, choices: TopK, experts: Experts, out: Tensor, accumulate: bool) -> None:
        down = experts.down
        after_width = down.columns - experts.first_column - experts.width
        for tokens in slices(len(x), max(x.shape[1], experts.gate_up.rows, down.rows)):
            total = out[tokens].to(torch.float64, copy=True)
            if not accumulate:
                total.zero_()
            ids = choices.ids[tokens].long()  # [tokens, top_k]
            local_ids = torch.where(ids >= 0, experts.expert_map[ids], -1)
            for expert in sorted(set(local_ids.flatten().tolist()) - {-1}):
                routed, choice = torch.nonzero(local_ids == expert, as_tuple=True)
                product = self._product(x[tokens][routed], of_stack(experts.gate_up, expert))
                gated = _activate(product, experts.activation, experts.limit)
                gated = functional.pad(gated, (experts.first_column, after_width))
                weights = choices.weights[tokens][routed, choice, None]
                total[routed] += weights * self._product(gated, of_stack(down, expert))
            out[tokens] = total

    @enqueued
    def routed_linear(self, x: Tensor, ids: Tensor, stack: Matrix, expert_map: Tensor, out: Tensor) -> None:
        for tokens in slices(len(x), max(stack.rows, stack.columns)):
            chosen = ids[tokens, 0].long()
            local_ids = torch.where(chosen >= 0, expert_map[chosen], -1)
            for expert in sorted(set(local_ids.tolist()) - {-1}):
                (rows,) = torch.nonzero(local_ids == expert, as_tuple=True)
                out[tokens][rows] = self._product(x[tokens][rows], of_stack(stack, expert)).to(out.dtype)
