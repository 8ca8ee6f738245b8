"""Runs the engine under the user's own mpirun, where every rank starts the same program.

Rank 0 is also the frontend. The other ranks serve it until it exits.
"""

import atexit
import os
import signal
import socket
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, NoReturn

from tp_engine.engine.channel import Channel
from tp_engine.engine.handshake import Start
from tp_engine.errors import InputError
from tp_engine.launch.mpirun import SHARED_MEMORY_ONLY, WorldPosition, users_launch
from tp_engine.launch.rank import crash, join_world, serve
from tp_engine.launch.termination import Drain, Termination
from tp_engine.launch.watchdog import Watchdog

if TYPE_CHECKING:
    from tp_engine.distributed.control import Control

FAREWELL = "farewell"  # Rank 0's last command, in place of another engine's Start.


def take_place() -> int | None:
    """Join the world that the user's launcher started, and return its size, or None if there is none.

    Only rank 0 returns. The other ranks serve it from within this call, and exit here.
    """
    position = users_launch()
    if position is None:
        return None
    if position.rank != 0:
        _follow(position)
    first_rank()
    return position.size


def draining_on_sigterm(drain: Drain) -> AbstractContextManager[None]:
    """Return a context in which SIGTERM lets a server finish its requests under the user's mpirun.

    Without the user's mpirun, the context does nothing.
    """
    termination = first_rank().termination if users_launch() else None
    return termination.draining(drain) if termination else nullcontext()


class FirstRank:
    """Rank 0, which runs the leader of one engine at a time on a thread."""

    def __init__(self, size: int) -> None:
        self._control = _join(size)
        self._watchdog = Watchdog(0, prints_heartbeats=False)
        self._leader: threading.Thread | None = None
        atexit.register(self._dismiss_followers)
        pids = _local_pids(self._control)
        self.termination: Termination | None = None
        if threading.current_thread() is threading.main_thread():
            self.termination = Termination(0, size, pids)

    def start_leader(self) -> socket.socket:
        """Start the leader's thread, and return the frontend's end of the socket to it."""
        if self._leader and self._leader.is_alive():
            raise InputError("Under mpirun the ranks serve one engine at a time. Close the other one first.")
        fronts_end, leaders_end = socket.socketpair()
        self._leader = threading.Thread(target=self._lead, args=(leaders_end,), name="leader", daemon=True)
        self._leader.start()
        return fronts_end

    def wait_for_leader(self) -> None:
        if self._leader:
            self._leader.join()

    def _lead(self, connection: socket.socket) -> None:
        with connection:
            try:
                channel = Channel(connection)
                start = channel.receive_start()
                self._watchdog.step_timeout = start.options.step_timeout
                self._control.send(start)
                serve(self._control, start, self._watchdog, channel)
                self._control.rest()
            except EOFError:  # The front found bad input before it had anything to send.
                return
            except Exception:
                crash(0)

    def _dismiss_followers(self) -> None:
        self.wait_for_leader()
        self._control.send(FAREWELL)


@cache
def first_rank() -> FirstRank:
    position = users_launch()
    assert position is not None
    return FirstRank(position.size)


def _follow(position: WorldPosition) -> NoReturn:
    """Serve each engine that rank 0 starts, and exit when it does."""
    control = _join(position.size)
    watchdog = Watchdog(position.rank, prints_heartbeats=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0 decides when to stop.
    Termination(position.rank, position.size, _local_pids(control))
    try:
        while isinstance(start := control.receive(), Start):
            watchdog.step_timeout = start.options.step_timeout
            serve(control, start, watchdog, channel=None)
    except Exception:
        crash(position.rank)
    sys.exit(0)


def _join(size: int) -> "Control":
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size):  # Every rank is on this host.
        for name, value in SHARED_MEMORY_ONLY.items():
            os.environ.setdefault(f"OMPI_MCA_{name}", value)
    return join_world(size)


def _local_pids(control: "Control") -> list[int]:
    """Return the process ids of the ranks on this host. This is a collective call."""
    from mpi4py import MPI

    host = control.comm.Split_type(MPI.COMM_TYPE_SHARED)
    pids: list[int] = host.allgather(os.getpid())
    host.Free()
    return pids
