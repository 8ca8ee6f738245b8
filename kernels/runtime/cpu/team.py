"""The CPU back end's thread pool, which runs a list of launches in one call from Python.

The threads take tasks in order from one counter, and a task waits until the launch before its own is done. No
thread waits for one that holds no task, so a helper that is asleep or has lost its core holds nothing up.
"""

import ctypes
import platform
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from tp_engine.kernels.runtime.cpu.intrinsics import I32, I64, Longs, call, fetch_add, instruction, subroutine
from tp_engine.kernels.runtime.cpu.launch import TASKS, WIDTH, Launch, invoke
from tp_engine.kernels.runtime.cpu.numba_cache import cached_njit

# The words of a team's state, apart so that no two busy ones share a cache line. Every task that the team
# ever runs has a ticket, and tickets only grow.
TAKEN = 0  # The next ticket to hand out.
DONE = 16  # How many tasks are finished.
END = 32  # The ticket after the current program's last.
FIRST = 33  # The current program's first ticket.
PROGRAM = 34  # The address of its launches.
SCRATCH = 35
SCRATCH_STRIDE = 36
ASLEEP = 48  # How many helpers wait for the semaphore.
SEMAPHORE = 64

EAGER_SPINS = 1000  # After this many spins, a waiting thread yields its core between polls.
# After this many spins, a helper sleeps. That is a millisecond or two, which outlasts the gap between steps.
IDLE_SPINS = 4000

_at = instruction(Longs, int)(lambda b, address: b.inttoptr(address, I64.as_pointer()))
_peek = instruction(int, Longs)(lambda b, word: b.load_atomic(word, "acquire", 8))
_sem_wait = instruction(types.int32, Longs)(lambda b, word: call(b, "sem_wait", I32, word))
_sem_post = instruction(types.int32, Longs)(lambda b, word: call(b, "sem_post", I32, word))


@instruction(bool, Longs, int)
def _claim(b: Any, word: Any, ticket: Any) -> Any:
    return b.extract_value(b.cmpxchg(word, ticket, b.add(ticket, I64(1)), "acq_rel", "acquire"), 1)


@instruction(types.void, int)
def _relax(b: Any, spins: Any) -> None:
    with cgutils.if_unlikely(b, b.icmp_signed(">", spins, I64(EAGER_SPINS))):
        call(b, "sched_yield", I32)
    if platform.machine() == "x86_64":
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@subroutine
def _wait_for(state: Longs, count: int) -> None:
    spins = 0
    while _peek(state + DONE) < count:
        spins += 1
        _relax(spins)


@subroutine
def _work(state: Longs, thread: int) -> bool:
    """Run tasks until none is left to take, and say whether there were any."""
    first = -1  # The first ticket of the program that `launch` points into.
    launch = state
    tasks_before = 0  # The tasks of the launches before `launch`.
    while True:
        ticket = _peek(state + TAKEN)
        if ticket >= _peek(state + END):
            return first >= 0
        if not _claim(state + TAKEN, ticket):
            continue
        if first != state[FIRST]:  # Holding a ticket is what makes the program safe to read.
            first = state[FIRST]
            launch = _at(state[PROGRAM])
            tasks_before = 0
        while ticket - first >= launch[TASKS]:
            tasks_before = launch[TASKS]
            launch = launch + WIDTH
        _wait_for(state, first + tasks_before)
        invoke(launch, ticket - first - tasks_before, state[SCRATCH] + thread * state[SCRATCH_STRIDE])
        fetch_add(state + DONE, 1)


@cached_njit("void(int64, int64)", nogil=True)
def _help(address: int, thread: int) -> None:
    """A helper thread's loop: run tasks, spin while there are none, and at last sleep until woken."""
    state = _at(address)
    spins = IDLE_SPINS
    while True:
        spins = 0 if _work(state, thread) else spins + 1
        _relax(spins)
        if spins > IDLE_SPINS:
            fetch_add(state + ASLEEP, 1)
            _sem_wait(state + SEMAPHORE)
            spins = 0


@cached_njit("void(int64, int64[:, ::1], float32[:, ::1])", nogil=True)
def _lead(address: int, program: NDArray[np.int64], scratch: NDArray[np.float32]) -> None:
    """Publish a program of launches, wake the helpers, and work with them until it is done."""
    state = _at(address)
    state[FIRST] = state[END]
    state[PROGRAM] = program.ctypes.data
    state[SCRATCH] = scratch.ctypes.data
    state[SCRATCH_STRIDE] = scratch.strides[0]
    tasks = program[-1, TASKS]
    fetch_add(state + END, tasks)
    if tasks > len(program):  # Some launch has more than one task.
        for _ in range(_peek(state + ASLEEP)):
            fetch_add(state + ASLEEP, -1)
            _sem_post(state + SEMAPHORE)
    _work(state, 0)
    _wait_for(state, state[END])


class Team:
    """A pool made of the calling thread and its helpers. Only one thread at a time may call it."""

    def __init__(self, threads: int) -> None:
        self._state = np.zeros(SEMAPHORE + 16, np.int64)
        self._address = self._state.ctypes.data
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(self._state[SEMAPHORE:].ctypes.data), 0, 0)
        for thread in range(1, threads):
            threading.Thread(target=_help, args=(self._address, thread), name="kernels", daemon=True).start()

    def link(self, launches: Sequence[Launch], scratch: NDArray[np.float32]) -> Callable[[], None]:
        """Return a function that runs these launches in order. `scratch` has a row for each thread."""
        program = np.array(launches, np.int64)
        if len(launches) > 1:  # In a program, a launch counts the tasks up to its end.
            program[:, TASKS] = program[:, TASKS].cumsum()
        return partial(_lead, self._address, program, scratch)


team = cache(Team)  # A model and its draft model take turns, and must not spin against each other.
