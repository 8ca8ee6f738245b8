"""The watchdog thread of each rank, which keeps running when the main thread is stuck.

It prints heartbeats, which mpirun carries to the front from any host. It ends the rank if mpirun has gone.
"""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import psutil

from tp_engine.processes import has_active_thread

BEAT_SECONDS = 0.5
HEARTBEAT_PATTERN = re.compile(r"tp-engine heartbeat (\d+) (\d+) (\d+)$")
MAX_COLLECTIVES = 10**15
IDLE_CPU_SECONDS = 0.01 * BEAT_SECONDS  # In one beat. MPI's and NCCL's own threads use less than this.
HOW_TO_SURVIVE = "To outlive the loss of a rank, run the command without mpirun and give it --tp_size."


class Heartbeat(NamedTuple):
    """A rank's sign of life, which is one line of its standard output."""

    rank: int
    progress: int = 0  # See `Position.progress`.
    idle_beats: int = 0  # For this many beats in a row, it has been in a step and has done no work.

    def line(self) -> str:
        return f"tp-engine heartbeat {self.rank} {self.progress} {self.idle_beats}\n"

    @classmethod
    def parse(cls, line: str) -> Self | None:
        found = HEARTBEAT_PATTERN.search(line)
        return cls(*map(int, found.groups())) if found else None


class Position(NamedTuple):
    """How far a rank has come. In a hang, the one that has made the least progress is the cause."""

    step: int | None = None  # None between steps.
    collectives_entered: int = 0  # Votes count too.
    stages_passed: int = 0  # By all the steps together, before this rank's next work.

    @property
    def progress(self) -> int:
        """A number that orders the ranks of all pipeline stages by how far they have come.

        The count of collectives alone would order only the ranks of one stage.
        """
        return self.stages_passed * MAX_COLLECTIVES + self.collectives_entered


class Watchdog:
    """Starts the thread that sends heartbeats, and that exits the rank if it is orphaned or stuck.

    The rank's main thread sets `position`. It also sets `step_timeout` if there is no separate frontend
    process to end a hung world.
    """

    def __init__(self, rank: int, prints_heartbeats: bool) -> None:
        self.rank = rank
        self.position: Callable[[], Position] = Position
        self.step_timeout = math.inf
        self._prints_heartbeats = prints_heartbeats
        self._parent_pid = os.getppid()
        self._cpu_seconds = 0.0  # Of all the other threads, when they were last looked at.
        threading.Thread(target=self._watch_then_exit, name="watchdog", daemon=True).start()

    def _watch_then_exit(self) -> None:
        try:
            self._watch()
        finally:  # A heartbeat that cannot be written also means that no one is listening.
            os._exit(1)

    def _watch(self) -> None:
        last_position = self.position()
        stuck_seconds = 0.0
        idle_beats = 0
        while os.getppid() == self._parent_pid:
            position = self.position()
            is_stuck = position.step is not None and position == last_position
            last_position = position
            stuck_seconds = stuck_seconds + BEAT_SECONDS if is_stuck else 0
            idle_beats = idle_beats + 1 if is_stuck and not self._rank_is_working() else 0

            if self._prints_heartbeats:
                heartbeat = Heartbeat(self.rank, position.progress, idle_beats)
                os.write(sys.stdout.fileno(), heartbeat.line().encode())
            if stuck_seconds > self.step_timeout:
                self._report_hang(position)
                return
            time.sleep(BEAT_SECONDS)

    def _rank_is_working(self) -> bool:
        """Return whether the rank is busy, and not deadlocked.

        In a long step it computes, waits for a core, spins on its GPU, or waits for a compiler.
        """
        before = self._cpu_seconds
        self._cpu_seconds = time.process_time() - time.thread_time()
        if self._cpu_seconds - before > IDLE_CPU_SECONDS:
            return True
        with suppress(psutil.Error, OSError):
            rank = psutil.Process()
            if not has_active_thread(rank, besides=threading.get_native_id()):
                return any(map(has_active_thread, rank.children(recursive=True)))
        return True

    def _report_hang(self, position: Position) -> None:
        report = (
            f"tp-engine: rank {self.rank} is stuck in step {position.step} after "
            f"{position.collectives_entered} collectives and votes. {HOW_TO_SURVIVE}\n"
        )
        os.write(sys.stderr.fileno(), report.encode())
        time.sleep(2 * BEAT_SECONDS)  # So that the others can say how far they came.


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process still has a running thread.

    A process shows as a zombie once its first thread ends, but frees nothing until its last does.
    """
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
