"""How the stages of a pipeline talk. Commands and tensors go down the chain, and votes go to the leader.

No rank ever waits to send to an earlier stage, so the waits form no cycle, however large a message is.
"""

from typing import Any

from mpi4py import MPI
from torch import Tensor

from tp_engine.distributed.control import LEADER, sleep_until_message
from tp_engine.distributed.transports import Transport

COMMAND_TAG = 0
STEP_VOTE_TAG = 1
COMMAND_VOTE_TAG = 2  # A vote on a command overtakes the votes on steps that the leader has yet to collect.


class Links:
    """One rank's ties to the other stages. Every rank moves tensors, and a stage's first rank the rest."""

    def __init__(self, world: MPI.Intracomm, transport: Transport, tp_size: int) -> None:
        """`transport` spans the world."""
        self.transport = transport
        self.sent = 0  # Tensors, ever.
        self._world = world.Dup()  # So that no later engine meets a vote that this one left uncollected.
        self._previous = world.rank - tp_size
        self._next = world.rank + tp_size
        self._later_stages = range(tp_size, world.size, tp_size)  # The first rank of each.
        self._command_on_its_way = MPI.Request()
        self._votes_on_their_way: list[MPI.Request] = []

    def send(self, x: Tensor) -> None:
        self.sent += 1
        # MPI moves a long message only while it is called, and the next stage needs the plan to receive x.
        self._command_on_its_way.wait()
        self.transport.send(x, self._next)()

    def receive(self, x: Tensor) -> None:
        self.transport.receive(x, self._previous)()

    def relay(self, x: Tensor) -> None:
        """Pass x down the whole chain, outside any step."""
        if self._previous >= 0:
            self.transport.receive(x, self._previous)()
        if self._next < self._world.size:
            self.transport.send(x, self._next)()

    def pass_on(self, command: object) -> None:
        """Give a command to the next stage, if there is one. That may be busy, so this does not wait."""
        if self._next < self._world.size:
            self._command_on_its_way.wait()
            self._command_on_its_way = self._world.isend(command, self._next, COMMAND_TAG)

    def next_command(self, may_sleep: bool) -> Any:
        if may_sleep:
            sleep_until_message(self._world, self._previous, COMMAND_TAG)
        return self._world.recv(source=self._previous, tag=COMMAND_TAG)

    def vote(self, value: object, tag: int) -> None:
        self._votes_on_their_way = [request for request in self._votes_on_their_way if not request.Test()]
        self._votes_on_their_way.append(self._world.isend(value, LEADER, tag))

    def votes(self, tag: int) -> list[Any]:
        """On the leader: the next vote of each later stage."""
        return [self._world.recv(source=rank, tag=tag) for rank in self._later_stages]

    def close(self) -> None:
        self._command_on_its_way.wait()
        self.transport.close()
