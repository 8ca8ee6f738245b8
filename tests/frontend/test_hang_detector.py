"""When a world counts as hung, and who is blamed. Time is ticks, so nothing here waits for a timeout."""

import asyncio
import time

import pytest

from tp_engine.config import EngineOptions
from tp_engine.frontend.supervisor import hang_detector
from tp_engine.frontend.supervisor.hang_detector import (
    MPIRUN,
    TICK_SECONDS,
    HangDetector,
    ProcessState,
    timeout_in_ticks,
)
from tp_engine.frontend.supervisor.suspects import Origin
from tp_engine.launch.watchdog import BEAT_SECONDS, Heartbeat

WORKING, SLEEPING, STOPPED, UNKNOWN = ProcessState
OPTIONS = EngineOptions(model="none")  # The defaults: 5 s for a heartbeat, and 300 s for a step.
EVERY_RANK = {0: 9, 1: 9, 2: 9}


def run(heartbeats, states=(), *, idle=(), is_loading=False, owes_progress=True, leader_reports=False):
    """The whole seconds until a verdict, and the verdict. `heartbeats` has each live rank's progress."""
    detector = HangDetector(3, OPTIONS, lambda process: dict(states).get(process, SLEEPING))
    for tick in range(1, int(400 / TICK_SECONDS)):
        seconds = tick * TICK_SECONDS
        for rank, progress in heartbeats.items():
            idle_beats = int(seconds / BEAT_SECONDS) if rank in idle else 0
            detector.heard_heartbeat(Heartbeat(rank, progress, idle_beats))
        if leader_reports:
            detector.heard_leader()
        if loss := detector.tick(is_loading, owes_progress):
            return int(seconds), loss
    return None


@pytest.mark.parametrize(
    ("heartbeats", "ranks", "finding"),
    [
        ({0: 9, 1: 8, 2: 9}, [1], "rank 1 lags behind the others"),
        ({0: 9, 1: 8}, [2], "rank 2 stopped answering"),
        (EVERY_RANK, [], "all ranks are stuck"),
    ],
)
def test_a_step_that_keeps_working_has_until_step_timeout(heartbeats, ranks, finding):
    seconds, loss = run(heartbeats, {2: WORKING})
    assert (seconds, loss.ranks) == (300, ranks)
    assert loss.cause.endswith(finding)


def test_a_world_that_is_idle_or_reporting_is_never_hung():
    assert run(EVERY_RANK, owes_progress=False) is None
    assert run(EVERY_RANK, leader_reports=True) is None


@pytest.mark.parametrize("is_loading", [False, True])
@pytest.mark.parametrize(
    ("heartbeats", "states", "ranks", "name"),
    [
        ({0: 0, 2: 0}, {1: STOPPED}, [1], "rank 1"),
        ({}, {0: WORKING, 1: STOPPED, MPIRUN: WORKING}, [1], "rank 1"),
        ({}, {MPIRUN: STOPPED}, [], "mpirun"),
        ({}, {0: UNKNOWN, 1: UNKNOWN, 2: UNKNOWN, MPIRUN: STOPPED}, [], "mpirun"),
    ],
)
def test_a_stopped_process_is_found_in_seconds_and_no_request_is_blamed(
    heartbeats, states, ranks, name, is_loading
):
    seconds, loss = run(heartbeats, states, is_loading=is_loading, owes_progress=False)
    assert (seconds, loss.ranks, loss.origin) == (5, ranks, Origin.OUTSIDE)
    assert loss.cause.startswith(f"{name} stopped answering")


@pytest.mark.parametrize(
    ("state", "is_loading", "limit"), [(SLEEPING, False, 5), (UNKNOWN, False, 10), (SLEEPING, True, 300)]
)
def test_a_silent_rank_gets_longer_on_another_host_and_while_it_loads(state, is_loading, limit):
    seconds, loss = run({0: 0, 2: 0}, {1: state}, is_loading=is_loading, owes_progress=False)
    assert (seconds, loss.ranks) == (limit, [1])


@pytest.mark.parametrize("is_loading", [False, True])
@pytest.mark.parametrize(("heartbeats", "states"), [({0: 0, 2: 0}, {1: WORKING}), ({}, {MPIRUN: WORKING})])
def test_silence_is_no_hang_while_a_process_computes_or_waits_for_a_core(heartbeats, states, is_loading):
    assert run(heartbeats, states, is_loading=is_loading, owes_progress=False) is None


@pytest.mark.parametrize(("idle", "limit"), [({1}, 10), ({0, 2}, 300)])
def test_a_step_is_deadlocked_only_if_the_rank_that_the_others_wait_for_does_no_work(idle, limit):
    seconds, loss = run({0: 9, 1: 8, 2: 9}, idle=idle)
    assert (seconds, loss.ranks, loss.origin) == (limit, [1], Origin.INSIDE)


def test_time_in_which_the_front_is_suspended_does_not_count_against_a_start(monkeypatch):
    monkeypatch.setattr(hang_detector, "TICK_SECONDS", 0.001)

    async def start(is_hung):
        async with timeout_in_ticks(0.02):
            await asyncio.sleep(0)
            time.sleep(0.05)  # The loop does not run, as in a front that is suspended.
            for _ in range(3):
                await asyncio.sleep(0.001)
            if is_hung:
                await asyncio.Event().wait()

    asyncio.run(start(is_hung=False))
    with pytest.raises(TimeoutError):
        asyncio.run(start(is_hung=True))
