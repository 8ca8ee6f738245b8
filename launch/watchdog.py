"""A thread in each rank that outlasts whatever the main one is stuck in.

It ends the rank if mpirun or the front has gone. It also prints heartbeats, which mpirun carries to the front
from any host.
"""

import contextlib
import math
import os
import re
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from tp_engine.launch import rendezvous

RANK_MODULE = "tp_engine.launch.rank"
BEAT_SECONDS = 0.5
HEARTBEAT = "tp-engine heartbeat {rank} {progress}\n"
HEARTBEAT_PATTERN = re.compile(r"tp-engine heartbeat (\d+) (\d+)$")
MOST_COLLECTIVES = 10**15
GRACE_SECONDS = 2  # Once the front has gone, for a leader that is not stuck to end the world in good order.
HOW_TO_SURVIVE = "To outlive the loss of a rank, run the command without mpirun and give it --tp_size."


class Position(NamedTuple):
    """How far a rank has come. In a hang, the one that has made the least progress is the cause."""

    step: int | None = None  # None between steps.
    collectives_entered: int = 0  # Votes count too.
    stages_passed: int = 0  # By all the steps together, before this rank's next work.

    @property
    def progress(self) -> int:
        """A number that orders the ranks of all stages. Collectives order only those of one."""
        return self.stages_passed * MOST_COLLECTIVES + self.collectives_entered


class Watchdog:
    """The rank's main thread sets `position`, and `step_timeout` if no front can end a hung world."""

    def __init__(self, rank: int, prints_heartbeats: bool) -> None:
        self.rank = rank
        self.position: Callable[[], Position] = Position
        self.step_timeout = math.inf
        self._prints_heartbeats = prints_heartbeats
        self._parent_pid = os.getppid()
        self._hangups = select.poll()
        self._front: psutil.Process | None = None
        threading.Thread(target=self._watch_then_exit, name="watchdog", daemon=True).start()

    def end_with_front(self, connection: socket.socket) -> None:
        self._hangups.register(connection, select.POLLRDHUP)
        # A child that the front has forked keeps the socket open, so the process is watched too.
        if connection.family == socket.AF_UNIX:
            self._front = psutil.Process(rendezvous.peer_pid(connection))

    def _watch_then_exit(self) -> None:
        try:
            self._watch()
        finally:  # A heartbeat that cannot be written also means that no one is listening.
            os._exit(1)

    def _watch(self) -> None:
        last_position = self.position()
        stuck_seconds = 0.0
        while os.getppid() == self._parent_pid:
            position = self.position()
            if position.step is not None and position == last_position:
                stuck_seconds += BEAT_SECONDS
            else:
                stuck_seconds = 0
            last_position = position

            if self._prints_heartbeats:
                beat = HEARTBEAT.format(rank=self.rank, progress=position.progress)
                os.write(sys.stdout.fileno(), beat.encode())
            if stuck_seconds > self.step_timeout:
                self._report_hang(position)
                return
            if self._front_has_gone():
                time.sleep(GRACE_SECONDS)
                kill_own_mpirun()
                return
            time.sleep(BEAT_SECONDS)

    def _front_has_gone(self) -> bool:
        return bool(self._hangups.poll(0)) or (self._front is not None and not is_alive(self._front))

    def _report_hang(self, position: Position) -> None:
        report = (
            f"tp-engine: rank {self.rank} is stuck in step {position.step} after "
            f"{position.collectives_entered} collectives and votes. {HOW_TO_SURVIVE}\n"
        )
        os.write(sys.stderr.fileno(), report.encode())
        time.sleep(2 * BEAT_SECONDS)  # So that the others can say how far they came.


def kill_own_mpirun() -> None:
    """For a leader whose front has gone. mpirun can deadlock as its ranks end, and then never exits."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        # A lone rank has no mpirun, and an orphan has some other parent.
        if RANK_MODULE in parent.cmdline():
            parent.kill()


def is_alive(process: psutil.Process) -> bool:
    """A process shows as a zombie once its first thread ends, but frees nothing until its last does."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
