"""Detects a hung world from its heartbeats and messages, and finds the process that is the cause.

Silence alone proves little. A rank's heartbeat is also late when the machine is busy, or when native code
holds the GIL. So the detector asks the operating system what a silent process is doing, and counts only the
time in which it neither runs nor waits for a core or the disk.

Time is counted in ticks and not read from a clock, so a front that was itself suspended blames no one.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from enum import Enum, auto

from tp_engine.config import EngineOptions
from tp_engine.frontend.supervisor.suspects import Origin
from tp_engine.frontend.supervisor.world import Loss
from tp_engine.launch.watchdog import BEAT_SECONDS, Heartbeat
from tp_engine.messages import FailureKind

MPIRUN = -1  # Stands for mpirun where a rank's number is expected.
TICK_SECONDS = BEAT_SECONDS / 2
LATE_SECONDS = 2 * BEAT_SECONDS  # A rank is silent once it has sent no heartbeat for this long.
MIN_STEP_SECONDS = 3 * BEAT_SECONDS  # A step gets this long, however short step_timeout is.
# A loading rank can sleep with the GIL held, as when it imports torch from a network file system.
MIN_LOADING_SILENCE_SECONDS = 120
# Where the evidence is weaker, heartbeat_timeout is multiplied by this.
PATIENCE_FACTOR = 2


class ProcessState(Enum):
    """What the operating system says about a process."""

    WORKING = auto()  # It is running, or waiting for a core or for the disk.
    SLEEPING = auto()
    STOPPED = auto()  # By a signal or a debugger.
    UNKNOWN = auto()  # It is on another host, or has not been started yet.


class HangDetector:
    """The hang detector of one world, which its owner feeds with heartbeats and clock ticks.

    `state_of` returns the state of a rank or of MPIRUN. `tick` calls it only while a rank is silent.
    """

    def __init__(self, size: int, options: EngineOptions, state_of: Callable[[int], ProcessState]) -> None:
        self._ranks = range(size)
        self._step_timeout = options.step_timeout
        self._heartbeat_timeout = options.heartbeat_timeout
        self._state_of = state_of
        self._seconds_without_progress = 0.0
        self._heartbeats = [Heartbeat(rank) for rank in self._ranks]  # The latest of each rank.
        self._ticks_since_heartbeat = [0] * size
        self._ticks_stopped: Counter[int] = Counter()  # In a row, for each rank and for MPIRUN.
        self._ticks_unexplained: Counter[int] = Counter()  # Of each rank's silence, with no sign of work.

    @property
    def has_doubts(self) -> bool:
        """Whether a process is stopped at this moment, or has begun a silence that nothing explains."""
        states = map(self._state_of, [MPIRUN, *self._ranks])
        return ProcessState.STOPPED in states or any(self._ticks_unexplained.values())

    def heard_leader(self) -> None:
        """Note a message from the leader, which counts as progress."""
        self._seconds_without_progress = 0

    def heard_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._heartbeats[heartbeat.rank] = heartbeat
        self._ticks_since_heartbeat[heartbeat.rank] = 0
        del self._ticks_unexplained[heartbeat.rank]

    def tick(self, is_loading: bool, owes_progress: bool) -> Loss | None:
        """Advance the clock by TICK_SECONDS, and return a Loss if the world has hung."""
        self._ticks_since_heartbeat = [ticks + 1 for ticks in self._ticks_since_heartbeat]
        self._seconds_without_progress = self._seconds_without_progress + TICK_SECONDS if owes_progress else 0
        states = self._observe_silent_processes()
        return self._stopped() or self._silent(states, is_loading) or self._deadlocked() or self._timed_out()

    def _observe_silent_processes(self) -> dict[int, ProcessState]:
        silent = self._silent_ranks()
        states = {rank: self._state_of(rank) for rank in silent}
        if len(silent) == len(self._ranks):  # Every heartbeat passes through mpirun.
            states[MPIRUN] = self._state_of(MPIRUN)
        stopped = [process for process, state in states.items() if state is ProcessState.STOPPED]
        self._ticks_stopped = Counter({process: self._ticks_stopped[process] + 1 for process in stopped})
        if states.get(MPIRUN) not in (ProcessState.WORKING, ProcessState.STOPPED):
            unexplained = (ProcessState.SLEEPING, ProcessState.UNKNOWN)
            self._ticks_unexplained.update(rank for rank in silent if states[rank] in unexplained)
        return states

    def _stopped(self) -> Loss | None:
        """Detect a process that stays suspended. No request can cause that, so none is blamed."""
        limit = self._heartbeat_timeout
        if not any(_silence(ticks) > limit for ticks in self._ticks_stopped.values()):
            return None
        stopped = sorted(self._ticks_stopped)
        cause = f"{_names(stopped)} stopped answering, having been suspended for {limit:g} s"
        return Loss(FailureKind.HANG, [it for it in stopped if it != MPIRUN], cause, origin=Origin.OUTSIDE)

    def _silent(self, states: dict[int, ProcessState], is_loading: bool) -> Loss | None:
        """Detect a rank that neither sends heartbeats nor works.

        This finds a frozen container, a deadlock that holds the GIL, and a host that has vanished.
        """
        for rank, ticks in self._ticks_unexplained.items():
            limit = self._heartbeat_timeout
            if states[rank] is ProcessState.UNKNOWN:
                limit *= PATIENCE_FACTOR
            if is_loading:
                limit = max(limit, self._step_timeout, MIN_LOADING_SILENCE_SECONDS)
            if _silence(ticks) > limit:
                silent = sorted(self._ticks_unexplained)
                return Loss(FailureKind.HANG, silent, f"{_names(silent)} stopped answering for {limit:g} s")
        return None

    def _deadlocked(self) -> Loss | None:
        """Detect a deadlock: the ranks that the others wait for are idle in the middle of a step."""
        limit = PATIENCE_FACTOR * self._heartbeat_timeout
        if self._seconds_without_progress <= limit:
            return None
        last = self._last_ranks()
        if any(self._heartbeats[rank].idle_beats * BEAT_SECONDS <= limit for rank in last):
            return None
        cause = f"a step has done no work for {limit:g} s: {self._finding()}"
        return Loss(FailureKind.HANG, last, cause, origin=Origin.INSIDE)

    def _timed_out(self) -> Loss | None:
        """Detect a world that has work, but whose leader has sent nothing within step_timeout."""
        if self._seconds_without_progress <= max(self._step_timeout, MIN_STEP_SECONDS):
            return None
        cause = f"nothing came within step_timeout, {self._step_timeout:g} s: {self._finding()}"
        if silent := self._silent_ranks():
            return Loss(FailureKind.HANG, silent, cause)
        return Loss(FailureKind.HANG, self._lagging_ranks(), cause, origin=Origin.INSIDE)

    def _finding(self) -> str:
        if silent := self._silent_ranks():
            return f"{_names(silent)} stopped answering"
        if lagging := self._lagging_ranks():
            return f"{_names(lagging)} lags behind the others"
        return "all ranks are stuck"

    def _silent_ranks(self) -> list[int]:
        late_ticks = LATE_SECONDS / TICK_SECONDS
        return [rank for rank in self._ranks if self._ticks_since_heartbeat[rank] > late_ticks]

    def _last_ranks(self) -> list[int]:
        """The ranks that have made the least progress, which may be all of them."""
        least = min(heartbeat.progress for heartbeat in self._heartbeats)
        return [heartbeat.rank for heartbeat in self._heartbeats if heartbeat.progress == least]

    def _lagging_ranks(self) -> list[int]:
        last = self._last_ranks()
        return last if len(last) < len(self._ranks) else []


@asynccontextmanager
async def timeout_in_ticks(seconds: float | None) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, except that time in which this process is suspended does not count."""

    async def expire_after(ticks: int) -> None:
        for _ in range(ticks):
            await asyncio.sleep(TICK_SECONDS)
        timeout.reschedule(asyncio.get_running_loop().time())

    async with asyncio.timeout(None) as timeout:
        countdown = asyncio.create_task(expire_after(math.ceil(seconds / TICK_SECONDS))) if seconds else None
        try:
            yield
        finally:
            if countdown:
                countdown.cancel()


def _silence(ticks: int) -> float:
    """Return the seconds since a process's last heartbeat, given the ticks for which it has been silent."""
    return LATE_SECONDS + ticks * TICK_SECONDS


def _names(processes: list[int]) -> str:
    return ", ".join("mpirun" if process == MPIRUN else f"rank {process}" for process in processes)
