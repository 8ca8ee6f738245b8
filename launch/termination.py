"""What SIGTERM does to a rank under the user's own mpirun.

Open MPI's mpirun ends a job in one way, whether a rank has died or it was itself told to stop: it sends the
ranks SIGCONT, then SIGTERM, then SIGKILL, a quarter of a second apart. No setting changes that. So a server
that has requests to finish pauses mpirun before the last of the three.
"""

import math
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import psutil

from tp_engine.launch.mpirun import RANK_VARIABLE
from tp_engine.launch.watchdog import HOW_TO_SURVIVE, is_alive

WARNING_SECONDS = 1  # A SIGTERM that follows a SIGCONT as closely as this is mpirun's.
POLL_SECONDS = 0.1
# This shell script resumes mpirun when its stdin closes, which happens however this rank ends.
RESUMER = 'trap "" TERM INT HUP; read -r _; kill -CONT "$1"'


class Drain(NamedTuple):
    """How a server wants to finish its open requests after SIGTERM."""

    has_work: Callable[[], bool]
    seconds: float  # mpirun is paused for no longer.


class Termination:
    """Handles SIGTERM on a thread of its own, since the main thread may be blocked inside MPI.

    It must be created on the main thread.

    While every rank lives, followers leave the stopping to rank 0.
    """

    def __init__(self, rank: int, size: int, local_pids: list[int]) -> None:
        self._rank = rank
        self._local_ranks = [psutil.Process(pid) for pid in local_pids]
        self._all_are_local = len(local_pids) == size
        self._drain: Drain | None = None
        self._is_draining = False
        self._has_drained = threading.Event()
        self._signals, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.detach())
        for number in (signal.SIGTERM, signal.SIGCONT):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._listen, name="termination", daemon=True).start()

    @contextmanager
    def draining(self, drain: Drain) -> Iterator[None]:
        """In this context SIGTERM raises KeyboardInterrupt on the main thread, as it does without mpirun."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._drain = drain
        try:
            yield
        finally:
            self._drain = None
            self._has_drained.set()

    def _listen(self) -> None:
        warned_at = -math.inf
        while True:
            number = self._signals.recv(1)[0]
            if number == signal.SIGCONT and RANK_VARIABLE in os.environ:
                warned_at = time.monotonic()
            elif number == signal.SIGTERM:
                self._terminate(is_from_mpirun=time.monotonic() - warned_at < WARNING_SECONDS)

    def _terminate(self, is_from_mpirun: bool) -> None:
        if self._has_lost_a_rank() or (is_from_mpirun and not self._all_are_local):
            self._exit()
        if self._rank != 0:
            return
        drain = self._drain
        if drain is None:
            self._exit()
        if is_from_mpirun and drain.has_work():
            mpirun = next(it for it in psutil.Process().parents() if RANK_VARIABLE not in it.environ())
            _log_past(mpirun)
            threading.Thread(target=self._pause, args=(mpirun, drain.seconds), daemon=True).start()
        # systemd signals every process, and mpirun's copy is then no second signal.
        if not (is_from_mpirun and self._is_draining):
            self._is_draining = True
            os.kill(os.getpid(), signal.SIGINT)

    def _pause(self, mpirun: psutil.Process, seconds: float) -> None:
        resumer = ["/bin/sh", "-c", RESUMER, "sh", str(mpirun.pid)]
        with subprocess.Popen(resumer, stdin=subprocess.PIPE, start_new_session=True):
            mpirun.suspend()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and not self._has_lost_a_rank():
                if self._has_drained.wait(POLL_SECONDS):
                    return

    def _has_lost_a_rank(self) -> bool:
        return not all(map(is_alive, self._local_ranks))

    def _exit(self) -> NoReturn:
        print(f"tp-engine: mpirun is ending rank {self._rank}. {HOW_TO_SURVIVE}", file=sys.stderr, flush=True)
        os._exit(1)


def _log_past(mpirun: psutil.Process) -> None:
    """Redirect this rank's stderr to mpirun's own stderr, bypassing mpirun.

    mpirun forwards no output once it is shutting down, and a full pipe would block the drain.
    """
    if not stat.S_ISFIFO(os.fstat(sys.stderr.fileno()).st_mode):  # The user has sent this rank's elsewhere.
        return
    try:
        log = os.open(f"/proc/{mpirun.pid}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    except OSError:  # A socket, such as systemd's journal, cannot be opened again.
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
