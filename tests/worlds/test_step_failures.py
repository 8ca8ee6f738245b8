"""Steps that fail on real MPI ranks. On the CPU, recovery must not change a single bit."""

from dataclasses import replace
from functools import cache

import pytest

from tests.worlds.jobs import SMALL, mixed_requests, run_jobs
from tp_engine import EngineError

POISON = 295
LONG, SHORT = mixed_requests(24, 200), mixed_requests(32, 16)
POISONED = [
    ([POISON, *prompt] if index == 13 else prompt, params) for index, (prompt, params) in enumerate(SHORT)
]
# With no filter and no logprobs, each rank draws from its own slice of the logits.
UNFILTERED = [
    (prompt, replace(params, temperature=index % 3, logprobs=None))
    for index, (prompt, params) in enumerate(SHORT[::4])
]
KINDS = ("error", "oom", "nan")


def faults(ranks, rate):
    return [
        f"kind={kind},rank={rank},rate={rate / ranks / len(KINDS)}" for kind in KINDS for rank in range(ranks)
    ]


@pytest.fixture(scope="module")
def world(tiny):
    @cache
    def run(ranks):
        def job(requests, **options):
            return tiny, SMALL | {"device": "cpu", "speculative": "none"} | options, requests

        last = ranks - 1
        jobs = {
            "clean": job(LONG),
            "faulty": job(LONG, inject_fault=faults(ranks, 0.125)),
            "short": job(SHORT),
            "overlapped": job(SHORT, overlap_steps=True, inject_fault=faults(ranks, 0.2)),
            "plain overlapped": job(
                SHORT[::4] + SHORT[1::4], overlap_steps=True, inject_fault=faults(ranks, 0.2)
            ),
            "whole logits": job([(prompt, replace(params, logprobs=0)) for prompt, params in UNFILTERED]),
            "slices": job(
                UNFILTERED,
                overlap_steps=True,
                inject_fault=[f"kind=nan,rank={last},collective=5,step=1", *faults(ranks, 0.2)],
            ),
            "once": job(SHORT, inject_fault=f"kind=error,rank={last},layer=1,step=7"),
            "hopeless": job(SHORT, inject_fault=f"kind=error,rank={last},rate=1"),
            "gloo": job(SHORT[:10], collectives="torch", overlap_steps=True, inject_fault=faults(ranks, 0.3)),
        }
        jobs |= {
            kind: job(POISONED, inject_fault=f"kind={kind},rank={last},token={POISON}") for kind in KINDS
        }
        return run_jobs(ranks, jobs)

    return run


pytestmark = pytest.mark.parametrize("ranks", [2, 3])


def test_faults_in_a_tenth_of_steps_change_no_bit_and_leak_no_page(world, ranks):
    clean, faulty = world(ranks)["clean"], world(ranks)["faulty"]
    assert faulty.bits == clean.bits
    assert {output.finish_reason for output in clean.outputs} == {"length"}
    stats = faulty.stats
    assert stats["steps"] > 750
    assert stats["recovered_steps"] == stats["failed_steps"] > stats["steps"] / 10
    assert stats["preemptions"] > 0
    assert stats["cached_tokens"] > 0
    assert stats["pages_in_use"] == 0
    assert {record["kind"] for record in stats["failures"]} == set(KINDS)
    assert {rank for record in stats["failures"] for rank in record["ranks"]} == set(range(ranks))


def test_a_failure_rolls_back_both_steps_in_flight(world, ranks):
    bits = world(ranks)["short"].bits
    assert world(ranks)["overlapped"].bits == bits
    assert world(ranks)["plain overlapped"].bits == bits[::4] + bits[1::4]
    assert world(ranks)["plain overlapped"].stats["failed_steps"] > 0


def test_ranks_that_draw_from_their_slices_give_the_same_tokens_and_still_see_nan(world, ranks):
    slices = world(ranks)["slices"]
    assert [o.token_ids for o in slices.outputs] == [
        o.token_ids for o in world(ranks)["whole logits"].outputs
    ]
    first = slices.stats["failures"][0]
    assert (first["step"], first["kind"]) == (1, "nan")


def test_torch_distributed_collectives_drain_too(world, ranks):
    outcome = world(ranks)["gloo"]
    assert [output.token_ids for output in outcome.outputs] == [
        o.token_ids for o in world(ranks)["short"].outputs[:10]
    ]
    assert outcome.stats["failed_steps"] > 3


def test_a_failure_leaves_one_whole_record(world, ranks):
    (record,) = world(ranks)["once"].stats["failures"]
    assert (record["step"], record["ranks"], record["action"]) == (7, [ranks - 1], "retry")
    assert record["cause"] == "RuntimeError: injected fault"
    assert "decoder.py" in record["traceback"]
    assert record["batch"]["sequences"] == len(record["requests"]) > 0
    assert record["seconds_to_recover"] is not None


@pytest.mark.parametrize("kind", KINDS)
def test_a_poison_request_fails_alone(world, ranks, kind):
    outcome, clean = world(ranks)[kind], world(ranks)["short"].bits
    assert outcome.bits[:13] + outcome.bits[14:] == clean[:13] + clean[14:]
    assert outcome.outputs[13].finish_reason == "error"
    assert ("bfloat16" if kind == "nan" else "injected fault") in outcome.outputs[13].error
    assert outcome.stats["pages_in_use"] == 0


def test_failures_that_never_stop_end_the_job(world, ranks):
    outcome = world(ranks)["hopeless"]
    assert isinstance(outcome.error, EngineError)
    assert f"rank {ranks - 1}: RuntimeError: injected fault" in str(outcome.error)
    assert {output.finish_reason for output in outcome.outputs} == {"error"}
