"""Communication between pipeline stages. Commands and tensors go down the chain, and votes go to the leader.

No rank ever waits to send to an earlier stage, so there is no deadlock, however large a message is.
"""

from typing import Any

from mpi4py import MPI
from torch import Tensor

from tp_engine.distributed.control import LEADER, sleep_until_message
from tp_engine.distributed.transports import Transport

COMMAND_TAG = 0
STEP_VOTE_TAG = 1
# Votes on commands have their own tag, so that they can overtake uncollected votes on steps.
COMMAND_VOTE_TAG = 2


class Links:
    """One rank's connections to the other pipeline stages.

    Every rank sends and receives tensors. Only a stage's first rank handles commands and votes.
    """

    def __init__(self, world: MPI.Intracomm, transport: Transport, tp_size: int) -> None:
        """`transport` spans the world."""
        self.transport = transport
        self.sent = 0  # The number of tensors sent since start-up.
        # A communicator of its own, so that no later engine receives a vote that this one left uncollected.
        self._world = world.Dup()
        self._previous = world.rank - tp_size
        self._next = world.rank + tp_size
        self._later_stages = range(tp_size, world.size, tp_size)  # The first rank of each.
        self._pending_command = MPI.Request()
        self._pending_votes: list[MPI.Request] = []

    def send(self, x: Tensor) -> None:
        """Send x to this rank's counterpart in the next stage."""
        self.sent += 1
        # MPI moves a long message only while it is called, and the next stage needs the plan to receive x.
        self._pending_command.wait()
        self.transport.send(x, self._next)()

    def receive(self, x: Tensor) -> None:
        """Receive x from this rank's counterpart in the previous stage."""
        self.transport.receive(x, self._previous)()

    def relay(self, x: Tensor) -> None:
        """Pass x down the whole chain, outside any step."""
        if self._previous >= 0:
            self.transport.receive(x, self._previous)()
        if self._next < self._world.size:
            self.transport.send(x, self._next)()

    def pass_on(self, command: object) -> None:
        """Forward a command to the next stage, if there is one, without waiting for it to be received."""
        if self._next < self._world.size:
            self._pending_command.wait()
            self._pending_command = self._world.isend(command, self._next, COMMAND_TAG)

    def next_command(self, may_sleep: bool) -> Any:
        """Receive a command from the previous stage. With `may_sleep`, poll for it instead of spinning."""
        if may_sleep:
            sleep_until_message(self._world, self._previous, COMMAND_TAG)
        return self._world.recv(source=self._previous, tag=COMMAND_TAG)

    def vote(self, value: object, tag: int) -> None:
        """Send this stage's vote to the leader, without waiting."""
        self._pending_votes = [request for request in self._pending_votes if not request.Test()]
        self._pending_votes.append(self._world.isend(value, LEADER, tag))

    def votes(self, tag: int) -> list[Any]:
        """Receive the next vote of each later stage. Only the leader calls this."""
        return [self._world.recv(source=rank, tag=tag) for rank in self._later_stages]

    def close(self) -> None:
        self._pending_command.wait()
        self.transport.close()
