"""The spare world's place in a plan."""

import pytest

from tp_engine.config import EngineOptions
from tp_engine.declarations.offload import Offload
from tp_engine.planner.plan import MemoryPlan, RankPlan
from tp_engine.planner.spare import IMPORTED_RANK_BYTES as RANK
from tp_engine.planner.spare import with_spare

PLAN = MemoryPlan(
    None, 1, 0, Offload(), (RankPlan({"weights": 10 * RANK}, RANK, 100 * RANK),) * 2, depths=(1,)
)


@pytest.mark.parametrize(
    ("on_cpu", "shares", "replicas", "fits"),
    [
        (True, [12, 12], 1, True),
        (True, [50, 11.9], 1, False),
        (True, [11.5, 11.5], 2, False),
        (False, [2, 2], 1, True),
        (False, [1.9, 1.9], 1, False),
    ],
)
def test_a_spare_gets_only_the_host_memory_that_the_plan_leaves(on_cpu, shares, replicas, fits):
    options = EngineOptions(model="any", spare_world=True)
    plan = with_spare(PLAN, options, on_cpu, [int(share * RANK) for share in shares], replicas)
    assert plan.spare_bytes == (2 * RANK if fits else 0)
    assert ("There is no spare world" in " ".join(plan.advice)) != fits


@pytest.mark.parametrize("given", [{}, {"spare_world": True, "on_rank_loss": "exit"}])
def test_there_is_none_unless_it_is_wanted_and_could_be_used(given):
    assert with_spare(PLAN, EngineOptions(model="any", **given), True, [100 * RANK] * 2) == PLAN
