"""Ranks that round a router differently still agree on each token's experts."""

import shutil

import pytest

from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, mixed_requests, run_jobs
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.collectives import Exchange
from tp_engine.declarations.shard import Shard

REQUESTS = mixed_requests(8, 12)
# Each rank fails before each collective of the first layer, which has two broadcasts of the routing.
FAULTS = [
    f"kind=error,rank={rank},collective={place},step={1 + 2 * (2 * place + rank)}"
    for place in range(5)
    for rank in range(2)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlike")
    tiny_model(folder / "alike", **FAMILIES["qwen3_moe"])
    for kind in ("unlike", "secretly-unlike"):
        shutil.copytree(folder / "alike", folder / kind)
    return folder


@pytest.fixture(scope="module")
def world(folder):
    options = SMALL | {"device": "cpu", "expert_parallel": True}
    jobs = {kind: (folder / kind, options, REQUESTS) for kind in ("alike", "unlike", "secretly-unlike")}
    jobs["faulty"] = folder / "unlike", options | {"inject_fault": FAULTS}, REQUESTS
    return run_jobs(2, jobs, program="tests.worlds.unlike_ranks")


def test_unlike_ranks_give_the_bits_of_ranks_that_are_all_like_the_first(world):
    assert len(world["alike"].outputs) == len(REQUESTS)
    assert world["unlike"].bits == world["alike"].bits != world["secretly-unlike"].bits


def test_a_rank_that_fails_plays_out_the_broadcasts_of_the_routing(world):
    assert world["faulty"].stats["failed_steps"] == len(FAULTS)
    assert world["faulty"].bits == world["alike"].bits


def test_ranks_that_are_alike_exchange_no_routing(folder):
    spec = resolve_model(str(folder / "alike"))
    assert {it.kind for it in Shard(spec.arch, spec.precision, 2).collectives} == {Exchange.ALL_REDUCE}
