"""The control plane, over MPI: the leader broadcasts commands, and gathers each rank's vote."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from mpi4py import MPI

from tp_engine.errors import EngineError, TpEngineError

LEADER = 0
WAKE_TAG = 1
POLL_SECONDS = 0.002

T = TypeVar("T")


def sleep_until_message(comm: MPI.Intracomm, source: int, tag: int) -> None:
    """Wait for a message by polling, since a blocking MPI call would spin on a core."""
    while not comm.iprobe(source, tag):
        time.sleep(POLL_SECONDS)


class Control:
    """Carries Python objects between the ranks. The leader sends, and the followers receive.

    A rank that waits inside MPI burns a core. So between bursts of work the followers are asleep: they
    poll for a wake-up message, and only then wait for a command.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self._followers_sleep = True

    def split(self, size: int) -> "Control":
        """The control plane of this rank's group of `size` consecutive ranks, which the first of them leads.

        Every rank must call this at once.
        """
        return Control(MPI.Intracomm(self.comm.Split(self.rank // size)))

    def send(self, command: object) -> None:
        """Broadcast a command, which is anything but None."""
        if self.size == 1:
            return
        if self._followers_sleep:
            for follower in range(1, self.size):
                self.comm.send(None, follower, WAKE_TAG)
            self._followers_sleep = False
        self.comm.bcast(command, LEADER)

    def rest(self) -> None:
        """Let the followers sleep until the next command."""
        if not self._followers_sleep:
            self.comm.bcast(None, LEADER)
            self._followers_sleep = True

    def receive(self) -> Any:
        """Wait for the leader's next command, and return it."""
        while True:
            if self._followers_sleep:
                self._sleep_until_woken()
            command = self.comm.bcast(None, LEADER)
            if command is not None:
                return command
            self._followers_sleep = True

    def vote(self, value: object) -> list[Any]:
        """Gather a value from every rank. The leader gets the list, and a follower gets an empty one."""
        if self.size == 1:
            return [value]
        return self.comm.gather(value, LEADER) or []

    def agree(self, value: object) -> list[Any]:
        """All-gather a value from every rank. The wait may be long, so it sleeps instead of spinning."""
        all_arrived = self.comm.Ibarrier()
        while not all_arrived.Test():
            time.sleep(POLL_SECONDS / 4)
        return self.comm.allgather(value)

    def _sleep_until_woken(self) -> None:
        sleep_until_message(self.comm, LEADER, WAKE_TAG)
        self.comm.recv(source=LEADER, tag=WAKE_TAG)
        self._followers_sleep = False


def together(control: Control, stage: Callable[[], T]) -> T:
    """Run one phase of start-up on every rank. If any fail, raise the lowest one's error on all of them."""
    own_error = None
    try:
        result = stage()
    except TpEngineError as error:
        own_error = error
    except Exception as error:
        own_error = EngineError(f"rank {control.rank} could not start: {type(error).__name__}: {error}")
    for vote in control.agree(own_error):
        if vote is not None:
            raise vote
    return result
