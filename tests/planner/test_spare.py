"""The spare world's place in a plan."""

from dataclasses import replace

import pytest

from tp_engine.config import EngineOptions
from tp_engine.declarations.offload import Offload
from tp_engine.keeper import CACHE_STAND_IN_BYTES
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
        (True, [11.5, 11.5], 2, True),
        (False, [2, 2], 1, True),
        (False, [1.9, 1.9], 1, False),
    ],
)
def test_a_spare_gets_only_the_host_memory_that_the_plan_leaves(on_cpu, shares, replicas, fits):
    options = EngineOptions(model="any", spare_world=True, keep_memory=False)
    plan = with_spare(PLAN, options, on_cpu, [int(share * RANK) for share in shares], replicas)
    assert plan.spare_bytes == (2 * RANK if fits else 0)
    assert ("There is no spare world" in " ".join(plan.advice)) != fits


@pytest.mark.parametrize("given", [{}, {"spare_world": True, "on_rank_loss": "exit"}])
def test_there_is_none_unless_it_is_wanted_and_could_be_used(given):
    assert with_spare(PLAN, EngineOptions(model="any", **given), True, [100 * RANK] * 2) == PLAN


def test_on_a_cpu_each_replica_has_a_spare_with_buffers_but_no_weights_or_cache_of_its_own():
    terms = {"weights": 5 * RANK, "draft model": RANK, "KV pool": 3 * RANK, "activations": RANK}
    plan = replace(PLAN, ranks=(RankPlan(terms, 0, 100 * RANK),) * 2)
    options = EngineOptions(model="any", spare_world=True)
    assert with_spare(plan, options, True, [12 * RANK] * 2, replicas=2).spare_bytes == 4 * RANK
    assert with_spare(plan, options, True, [12 * RANK - 1] * 2, replicas=2).spare_bytes == 0


@pytest.mark.parametrize("flags", ["--tp_size 2", "--gpu_memory_utilization 0.9"])
def test_on_a_gpu_the_spares_room_comes_out_of_the_kv_pool(plan, flags):
    alone, with_one = (
        plan("llama-3-8b", f"--device_memory 80GiB {flags} {it}") for it in ("", "--spare_world")
    )
    for before, after in zip(alone["ranks"], with_one["ranks"], strict=True):
        spare = after["terms"].pop("spare world")
        assert (
            spare
            == before["total_bytes"] - before["weights_bytes"] - before["kv_bytes"] + CACHE_STAND_IN_BYTES
        )
        assert after["terms"] == before["terms"] | {"KV pool": after["kv_bytes"]}
        assert before["kv_bytes"] - after["kv_bytes"] == pytest.approx(spare, rel=0.11)
        assert after["total_bytes"] <= after["available_bytes"] == before["available_bytes"]


def test_a_spare_never_costs_a_gpu_its_context_and_the_plan_says_so(plan):
    alone, with_one = (plan("llama-3-8b", f"--device_memory 18GiB {it}") for it in ("", "--spare_world"))
    assert with_one["ranks"] == alone["ranks"] and with_one["max_seq_len"] == alone["max_seq_len"]
    assert "after a rank is lost" in " ".join(with_one["advice"])
