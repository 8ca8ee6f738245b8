"""Finds, watches and kills the rank processes that run on the frontend's own host."""

import asyncio
import ctypes
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil

from tp_engine.frontend.supervisor.hang_detector import MPIRUN, ProcessState
from tp_engine.launch.mpirun import RANK_VARIABLE
from tp_engine.launch.watchdog import is_alive
from tp_engine.processes import has_active_thread

log = logging.getLogger("tp_engine")

PIDFD_OPEN = 434  # The system call's number on every architecture. Some builds of Python lack os.pidfd_open.
POLL_SECONDS = 0.002
REAPING_SECONDS = 1
DYING_SECONDS = 30  # The wait for a killed rank to end. One that is stuck in a driver may never end.


class LocalRanks:
    """The local processes of one world's ranks.

    They are remembered because they cannot be found once mpirun has gone. Each is watched through a pidfd,
    which reports an exit sooner than mpirun does. If no file descriptor is free, mpirun's own exit reports
    the loss.
    """

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self.first_to_exit: int | None = None
        self._on_exit = on_exit
        self._processes: dict[int, psutil.Process] = {}  # By rank.
        self._mpirun: psutil.Process | None = None
        self._watches = ExitStack()

    def __len__(self) -> int:
        return len(self._processes)

    def find(self, pid: int, is_mpirun: bool) -> None:
        """Find the ranks from the `pid` of the frontend's child process: mpirun, or the only rank."""
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if not is_mpirun:
                self._processes.setdefault(0, process)
                return
            self._mpirun = process
            for child in process.children():
                with suppress(psutil.Error):
                    if rank := child.environ().get(RANK_VARIABLE):
                        self._processes.setdefault(int(rank), child)

    def state_of(self, rank: int) -> ProcessState:
        """Ask the operating system for the state of a rank, or of mpirun if `rank` is MPIRUN."""
        process = self._mpirun if rank == MPIRUN else self._processes.get(rank)
        with suppress(psutil.Error, OSError):
            if process is not None:
                if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    return ProcessState.STOPPED
                return ProcessState.WORKING if has_active_thread(process) else ProcessState.SLEEPING
        return ProcessState.UNKNOWN

    def watch(self) -> None:
        """Arrange for `on_exit` to be called as soon as the first rank exits."""
        loop = asyncio.get_running_loop()
        for rank, process in self._processes.items():
            descriptor = ctypes.CDLL(None).syscall(PIDFD_OPEN, process.pid, 0)
            if descriptor >= 0:
                loop.add_reader(descriptor, self._note_exit, rank)
                self._watches.callback(os.close, descriptor)
                self._watches.callback(loop.remove_reader, descriptor)

    def kill(self) -> None:
        self._watches.close()
        for process in self._processes.values():
            with suppress(psutil.Error, OSError):
                process.kill()

    async def wait_until_one_is_reaped(self, unless: Callable[[], bool]) -> None:
        ranks = self._processes.values()
        await _wait(lambda: unless() or not all(rank.is_running() for rank in ranks), REAPING_SECONDS)

    async def wait_until_dead(self) -> None:
        """Wait until the killed ranks have ended, since the next world needs their memory."""
        await _wait(lambda: not any(map(is_alive, self._processes.values())), DYING_SECONDS)
        with suppress(OSError):
            for process in filter(is_alive, self._processes.values()):
                log.warning("process %d, a rank, was killed but has not ended", process.pid)

    def _note_exit(self, rank: int) -> None:
        self.first_to_exit = rank
        self._watches.close()
        self._on_exit()


async def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with suppress(OSError):  # With no descriptor to look with, the next launch fails and waits too.
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
