"""Decides whether a host has room for a spare world: standby ranks that replace a lost world quickly.

The spare never takes memory from the world that is serving.
"""

from collections.abc import Sequence
from dataclasses import replace

from tp_engine.config import EngineOptions
from tp_engine.planner.plan import MemoryPlan, show_bytes

# A spare rank's private memory, with torch and a kernel compiler imported. The libraries' code is shared with
# other ranks.
IMPORTED_RANK_BYTES = 400 * 2**20


def with_spare(
    plan: MemoryPlan, options: EngineOptions, on_cpu: bool, host_shares: Sequence[int], replicas: int = 1
) -> MemoryPlan:
    """Return the plan with a spare world's memory counted, or with the reason why there is no spare.

    `host_shares` has each rank's part of its host's free memory, before anything was loaded. The `replicas`
    of a host have one spare between them.
    """
    if not options.spare_world or options.on_rank_loss == "exit" or not plan.fits:
        return plan
    in_use = [
        rank.offloaded_bytes + options.kv_host_cache_bytes + (rank.total if on_cpu else 0)
        for rank in plan.ranks
    ]
    left = replicas * min(share - used for share, used in zip(host_shares, in_use, strict=True))
    needed = IMPORTED_RANK_BYTES * len(plan.ranks)
    if left >= IMPORTED_RANK_BYTES:
        return replace(plan, spare_bytes=needed)
    reason = (
        f"There is no spare world: it needs {show_bytes(needed)} of host memory, and "
        f"{show_bytes(max(0, left) * len(plan.ranks))} is left. A lost rank will cost a whole start."
    )
    return replace(plan, advice=(*plan.advice, reason))
