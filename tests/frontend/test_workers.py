"""Work that a request controls runs in a worker process, where a crash or a cap costs only that call."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.worlds.processes import wait_until
from tp_engine.config.values import plain_int
from tp_engine.errors import InputError
from tp_engine.frontend.budget import Abandoned, RequestBudget
from tp_engine.frontend.workers import QUICK_PLACES, SLOW_PLACES, WorkerFailure, WorkerPool
from tp_engine.processes import StallWatch

ENDLESS = (sum, range(10**15))  # One native call, which Python cannot interrupt.
# It has no guard for __main__, and its forked child lives on.
FRONT = """
import os, sys
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.workers import WorkerPool

pool = WorkerPool()
worker = pool.run(os.getpid, budget=RequestBudget(), cpu_seconds=60)
if os.fork() == 0:
    print(worker, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def pool():
    pool = WorkerPool()
    yield pool
    pool.close()


def run(pool, *call, budget=None, cpu_seconds=60):
    return pool.run(*call, budget=budget or RequestBudget(), cpu_seconds=cpu_seconds)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_worker_takes_call_after_call_and_passes_refusals_on(pool):
    worker = run(pool, os.getpid)
    with pytest.raises(InputError, match="n must be an integer") as refusal:
        run(pool, plain_int, "n", 0, 1)
    assert refusal.value.field == "n"
    assert run(pool, bytes.upper, b"a" * 5_000_000) == b"A" * 5_000_000
    assert run(pool, os.getpid) == worker != os.getpid()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((signal.raise_signal, signal.SIGSEGV), "crashed the process"),
        ((bytes, 2**30), "more than 512 MiB of memory"),
        (ENDLESS, "more than 0.1 seconds of CPU time"),
    ],
)
def test_a_crash_or_a_cap_fails_only_its_call(pool, call, reason):
    with pytest.raises(WorkerFailure, match=reason):
        run(pool, *call, cpu_seconds=0.1)
    assert run(pool, abs, -1) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_is_killed_or_stopped_is_replaced_and_the_call_is_answered(pool, how, monkeypatch):
    monkeypatch.setattr("tp_engine.processes.STALL_SECONDS", 0.3)
    worker = psutil.Process(run(pool, os.getpid))
    worker.send_signal(how)
    assert run(pool, len, b"a" * 5_000_000) == 5_000_000  # More than the socket holds.
    assert has_ended(worker)


def test_a_process_that_waits_for_a_core_has_not_stalled(monkeypatch):
    monkeypatch.setattr("tp_engine.processes.STALL_SECONDS", 0)
    monkeypatch.setattr("tp_engine.processes.cpu_seconds", lambda _: 1.0)
    watch = StallWatch(psutil.Process())  # This thread can run, but seems to get no time.
    assert not any(watch.has_stalled() for _ in range(3))


def test_costly_calls_hold_up_no_other_and_end_with_their_requests(pool, monkeypatch):
    monkeypatch.setattr("tp_engine.frontend.workers.QUICK_CPU_SECONDS", 0.25)
    others = set(psutil.Process().children())
    budgets = [RequestBudget() for _ in range(QUICK_PLACES + SLOW_PLACES)]
    with ThreadPoolExecutor(len(budgets)) as threads:
        calls = [threads.submit(run, pool, *ENDLESS, budget=budget, cpu_seconds=600) for budget in budgets]
        wait_until(lambda: len(set(psutil.Process().children()) - others) >= SLOW_PLACES)
        assert run(pool, abs, -1) == 1
        assert not any(call.done() for call in calls)
        for budget in budgets:
            budget.abandon()
    assert all(isinstance(call.exception(), Abandoned) for call in calls)
    assert len(set(psutil.Process().children()) - others) <= 1  # The quick call's, which is idle.


def test_a_stopped_worker_ends_with_a_front_that_is_killed(tmp_path):
    (tmp_path / "front.py").write_text(FRONT)
    command = [sys.executable, tmp_path / "front.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as front:
        worker = psutil.Process(int(front.stdout.readline()))
        worker.suspend()
        front.kill()
        wait_until(lambda: has_ended(worker))
