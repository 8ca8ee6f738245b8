"""Suggests tp_size, pp_size and dp_size for a set of GPUs.

Data-parallel replicas do not communicate, so each gets the fewest GPUs that serve the model well.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tp_engine.config import EngineOptions
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.stages import WorldShape
from tp_engine.planner.fit import balanced_fitter
from tp_engine.planner.footprint import Device
from tp_engine.planner.plan import MemoryPlan

# The smallest good KV pool, as a fraction of the weights' size. With less, too few sequences share the cost
# of reading the weights.
ROOMY_POOL = 0.5


@dataclass(frozen=True)
class Layout:
    """One way to use all the cards, with the plan of one replica."""

    dp_size: int
    plan: MemoryPlan
    shortcoming: str | None

    @property
    def flags(self) -> str:
        shape = self.plan.shape
        return f"--tp_size {shape.tp_size} --pp_size {shape.pp_size} --dp_size {self.dp_size}"

    def __str__(self) -> str:
        return (
            f"{self.flags}: {self.shortcoming or f'{self.plan.kv_tokens:,} tokens in the pool of a replica'}"
        )

    def to_json(self) -> dict[str, Any]:
        return self.plan.shape._asdict() | {"dp_size": self.dp_size, "shortcoming": self.shortcoming}


def try_layouts(
    spec: ModelSpec, draft: ModelSpec | None, options: EngineOptions, card: Device, cards: int, per_host: int
) -> list[Layout]:
    """Try ever larger replicas, until one has no shortcoming or there is none larger.

    The last is the best.
    """
    layouts = []
    for shape in _shapes(spec.arch, cards, per_host):
        ranks = shape.tp_size * shape.pp_size
        fitter = balanced_fitter(spec, draft, replace(options, pp_size=shape.pp_size), [card] * ranks)
        plan = fitter.fit()
        layouts.append(Layout(cards // ranks, plan, _shortcoming(plan, fitter.wanted_context)))
        if layouts[-1].shortcoming is None:
            break
    return layouts


def _shapes(arch: Architecture, cards: int, per_host: int) -> Iterator[WorldShape]:
    """Yield a shape for each size of replica.

    It has the largest tp_size that stays on one host and splits the heads evenly.
    """
    for ranks in _divisors(cards):
        straddles_hosts = per_host % ranks != 0 and ranks % per_host != 0
        if straddles_hosts and ranks < cards:  # Replicas lie within a host, or take whole ones.
            continue
        widths = [size for size in _divisors(ranks) if per_host % size == 0 and _splits_evenly(arch, size)]
        tp_size = max(widths)
        if ranks // tp_size <= len(arch.layers):
            yield WorldShape(tp_size, ranks // tp_size)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _splits_evenly(arch: Architecture, tp_size: int) -> bool:
    if tp_size > arch.max_tp_size or any(it.heads % tp_size for it in arch.all_attentions):
        return False
    return all(max(it.kv_heads, tp_size) % min(it.kv_heads, tp_size) == 0 for it in arch.attentions)


def _shortcoming(plan: MemoryPlan, wanted_context: int) -> str | None:
    """What is wrong with this plan, in words for the user, or None if nothing is."""
    limits = plan.limits
    if not plan.fits:
        return "does not fit"
    if plan.offload:
        return "offloads weights"
    if limits.max_seq_len < wanted_context:
        return f"cuts max_seq_len to {limits.max_seq_len}"
    room = sum(rank.budget - rank.total + rank.terms["KV pool"] for rank in plan.ranks)
    weights = sum(rank.terms["weights"] for rank in plan.ranks)
    holds_a_full_batch = plan.kv_tokens >= limits.max_batch_size * limits.max_seq_len
    if room < ROOMY_POOL * weights and not holds_a_full_batch:
        return f"leaves a pool of only {plan.kv_tokens:,} tokens"
    return None
