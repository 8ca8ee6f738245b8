"""What the front and the watchdog make of real processes that stop, crash, sleep or work.

The ranks here are ended before they have imported torch, so each case is quick.
"""

import asyncio
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from itertools import islice
from unittest.mock import Mock

import psutil
import pytest

from tests.worlds.processes import PATIENCE, is_gone, newest_world, ranks_of
from tp_engine.config import EngineOptions
from tp_engine.engine import pipeline, ranks
from tp_engine.frontend.supervisor.launched_world import LaunchedWorld
from tp_engine.frontend.supervisor.suspects import Origin
from tp_engine.launch import launcher
from tp_engine.launch.watchdog import Heartbeat


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def starting_world(size):
    """A spare world that waits for its first message, and its processes by name."""
    options = EngineOptions(model="none", heartbeat_timeout=2)
    world = LaunchedWorld(size, launcher.Launcher("", size, hosts=None), options, is_spare=True)
    await world.launch()
    try:
        await world.connected()
        await until(lambda: len(world._ranks) == size)
        parent = newest_world()
        processes = {f"rank {rank}": process for rank, process in ranks_of(parent).items()}
        yield world, {"mpirun": parent} | processes
    finally:
        await world.end()
    assert all(map(is_gone, processes.values()))


def test_launching_a_world_leaves_sigterm_unblocked_for_the_threads_later_children():
    async def run():
        async with starting_world(1):
            return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert signal.SIGTERM not in asyncio.run(run())


@pytest.mark.parametrize("name", ["mpirun", "rank 1"])
def test_a_stopped_process_of_a_starting_world_is_named_and_ended(name):
    async def run():
        async with starting_world(2) as (world, processes):
            processes[name].suspend()
            await until(lambda: processes[name].status() == "stopped")
            assert not world.seems_sound()
            await until(world.is_lost.is_set)
            return await world.why_lost()

    loss = asyncio.run(run())
    assert loss.cause.startswith(f"{name} stopped answering") and loss.origin is Origin.OUTSIDE


@pytest.mark.parametrize(
    ("number", "origin"), [(signal.SIGSEGV, Origin.INSIDE), (signal.SIGKILL, Origin.UNKNOWN)]
)
def test_a_crash_is_told_from_a_kill(number, origin):
    async def run():
        async with starting_world(1) as (world, processes):
            processes["rank 0"].rlimit(psutil.RLIMIT_CORE, (0, 0))
            processes["rank 0"].send_signal(number)
            await world.why_lost()
            return world.first_account()

    assert asyncio.run(run()).origin is origin


def test_a_full_dev_shm_is_named_and_mpi_does_without_it(monkeypatch, caplog):
    monkeypatch.setattr(launcher, "SHARED_SEGMENT_BYTES", 2**60)

    async def run():
        async with starting_world(2) as (_, processes):

            def segments():
                return [it.path for it in processes["rank 1"].memory_maps() if "sm_segment" in it.path]

            await until(segments)
            return segments()

    assert not [path for path in asyncio.run(run()) if path.startswith("/dev/shm")]
    assert "/dev/shm is full" in caplog.text


IN_A_STEP = """
import os, subprocess, sys, time
from tp_engine.launch.watchdog import Position, Watchdog

Watchdog(0, prints_heartbeats=True).position = lambda: Position(step=1)
"""
SPIN_UNTIL_ORPHANED = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"


@pytest.mark.parametrize(
    ("step", "is_idle"),
    [
        ("time.sleep(1000)", True),
        ("while True: pass", False),
        (f"subprocess.run([sys.executable, '-S', '-c', {SPIN_UNTIL_ORPHANED!r}, str(os.getpid())])", False),
    ],
    ids=["a deadlock", "a long step", "a compiler"],
)
def test_a_rank_reports_idle_beats_only_while_its_step_does_no_work(step, is_idle):
    with subprocess.Popen(
        [sys.executable, "-c", IN_A_STEP + step], stdout=subprocess.PIPE, text=True
    ) as rank:
        try:
            heartbeats = filter(None, map(Heartbeat.parse, rank.stdout))
            if is_idle:
                assert any(heartbeat.idle_beats >= 2 for heartbeat in islice(heartbeats, 2 * PATIENCE))
            else:
                assert [heartbeat.idle_beats for heartbeat in islice(heartbeats, 4)] == [0] * 4
        finally:
            rank.kill()


def test_a_command_that_a_rank_does_not_know_is_an_error():
    with pytest.raises(RuntimeError, match="does not know the command str"):
        ranks.follow(Mock(receive=Mock(side_effect=["dance"])), Mock())
    with pytest.raises(RuntimeError, match="does not know the command str"):
        pipeline._drive_later_stage(Mock(), Mock(next_command=Mock(side_effect=["dance"])))
