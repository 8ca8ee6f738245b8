"""Plans the memory of a spare world: standby ranks that replace a lost world quickly.

On the host, the spare gets only what the serving world leaves. On a GPU it may take part of the KV pool.
"""

from collections.abc import Sequence
from dataclasses import replace

from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.keeper import CACHE_STAND_IN_BYTES
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.planner.plan import MemoryPlan, RankPlan, show_bytes

# A spare rank's private memory, with torch and a kernel compiler imported. The libraries' code is shared with
# other ranks.
IMPORTED_RANK_BYTES = 400 * 2**20
SPARE_TERM = "spare world"
# The terms of a plan that a spare maps from the keeper. It has its own of all the others.
WEIGHT_TERMS = ("weights", "adapters", "draft model")
KEPT_TERMS = (*WEIGHT_TERMS, "KV pool", "draft KV pool", "recurrent states")


def keeps_memory(options: EngineOptions) -> bool:
    """Whether the weights and the KV cache are to outlive a lost rank."""
    return bool(options.spare_world) and options.keep_memory and options.on_rank_loss != "exit"


def standby_bytes(rank: RankPlan) -> int:
    """The device memory of a spare rank that has its buffers, communicators and graphs ready."""
    return sum(size for name, size in rank.terms.items() if name not in (*KEPT_TERMS, SPARE_TERM))


def with_standby_room(
    plan: MemoryPlan,
    spec: ModelSpec,
    draft: ModelSpec | None,
    options: EngineOptions,
    devices: Sequence[Device],
) -> MemoryPlan:
    """Return the plan with room for a spare rank on each GPU, or with the reason why there is none.

    The room comes out of the KV pool. It may not cost half of the pool, or shorten the context or the step.
    """
    if devices[0].kind == "cpu" or not plan.fits:
        return plan
    needs = [standby_bytes(rank) + CACHE_STAND_IN_BYTES for rank in plan.ranks]
    smaller = [
        replace(device, free=min(device.free, rank.budget) - need)
        for device, rank, need in zip(devices, plan.ranks, needs, strict=True)
    ]
    other = plan_memory(spec, draft, options, smaller)
    has_same_limits = replace(other.limits, state_slots=plan.limits.state_slots) == plan.limits
    has_same_layers = (other.offload, other.depths) == (plan.offload, plan.depths)
    if other.fits and has_same_limits and has_same_layers and 2 * other.pages > plan.pages:
        ranks = tuple(
            replace(rank, terms=rank.terms | {SPARE_TERM: need}, budget=rank.budget + need)
            for rank, need in zip(other.ranks, needs, strict=True)
        )
        return replace(plan, limits=other.limits, pages=other.pages, ranks=ranks)
    reason = (
        f"A spare world needs {show_bytes(max(needs))} on each GPU to have its graphs ready, which is not "
        "left. It will set up NCCL and capture them after a rank is lost."
    )
    return replace(plan, advice=(*plan.advice, reason))


def has_standby_room(plan: MemoryPlan, on_cpu: bool) -> bool:
    """Whether the plan lets a spare world load ahead of need."""
    return on_cpu or SPARE_TERM in plan.ranks[0].terms


def with_spare(
    plan: MemoryPlan, options: EngineOptions, on_cpu: bool, host_shares: Sequence[int], replicas: int = 1
) -> MemoryPlan:
    """Return the plan with a spare world's memory counted, or with the reason why there is no spare.

    `host_shares` has each rank's part of its host's free memory, before anything was loaded. Each of a host's
    `replicas` has a spare if memory is kept, and otherwise they have one between them.
    """
    if not options.spare_world or options.on_rank_loss == "exit" or not plan.fits:
        return plan
    in_use = [
        rank.offloaded_bytes + options.kv_host_cache_bytes + (rank.total if on_cpu else 0)
        for rank in plan.ranks
    ]
    left = min(share - used for share, used in zip(host_shares, in_use, strict=True))
    own = IMPORTED_RANK_BYTES
    if not keeps_memory(options):
        left *= replicas
    elif on_cpu:
        own += max(map(standby_bytes, plan.ranks))
    needed = own * len(plan.ranks)
    if left >= own:
        return replace(plan, spare_bytes=needed)
    reason = (
        f"There is no spare world: it needs {show_bytes(needed)} of host memory, and "
        f"{show_bytes(max(0, left) * len(plan.ranks))} is left. A lost rank will cost a whole start."
    )
    return replace(plan, advice=(*plan.advice, reason))
