"""A world as the frontend sees it: one set of ranks that are started together and replaced together.

The frontend exchanges messages with the world's leader, rank 0, and learns why the world has ended.
"""

import asyncio
from abc import ABC, abstractmethod
from typing import NamedTuple

from tp_engine.engine.channel import MAX_LINE_BYTES, ToFront, ToLeader, decode_from_leader, encode
from tp_engine.frontend.supervisor.suspects import Origin
from tp_engine.launch import external_mpirun
from tp_engine.messages import FailureKind

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Loss(NamedTuple):
    """The cause of a world's end."""

    kind: FailureKind
    ranks: list[int]  # The ranks that are known to be the cause.
    cause: str
    details: str = ""
    origin: Origin = Origin.UNKNOWN


class WorldLost(Exception):
    """The leader's socket has closed. `World.why_lost` gives the cause."""


class World(ABC):
    """The front's end of the socket to a leader. A world is launched once and ended once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.is_ready = False
        self.is_asleep = False  # Whether it is a spare that has done its imports.
        self.stands_by = False  # Whether it is a spare that has loaded the model too, and awaits `TakeOver`.
        self.owes_progress = False  # Whether it has requests to work on.
        self.is_lost = asyncio.Event()
        self._streams: asyncio.Future[Streams] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def launch(self) -> None:
        """Start the ranks, without waiting for them to load the model."""

    @abstractmethod
    async def why_lost(self) -> Loss:
        """Return the final cause of the loss, which may mean waiting for mpirun's report."""

    @abstractmethod
    async def end(self) -> None:
        """End the ranks, and return once they have freed their memory."""

    def seems_sound(self) -> bool:
        """Return False if there is any sign of a hang, even if it is too early to call the world lost."""
        return True

    def first_account(self) -> Loss:
        """Return what is known at the moment of the loss. `why_lost` may correct it later."""
        return Loss(FailureKind.LOST, [0], "rank 0 died")

    async def kill_survivors(self) -> bool:
        """Free a lost world's memory by killing its ranks, while keeping the evidence for `why_lost`.

        Returns False if this is not possible, so that only `end` can free the memory.
        """
        return False

    async def connected(self) -> None:
        """Wait until the leader has connected."""
        await self._streams

    def mark_ready(self) -> None:
        self.is_ready = True

    def send(self, message: ToLeader) -> None:
        _, writer = self._streams.result()
        if not writer.is_closing():
            writer.write(encode(message))

    async def receive(self) -> ToFront:
        reader, _ = self._streams.result()
        try:
            line = await reader.readuntil(b"\n")
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorldLost from error
        return decode_from_leader(line)

    def hang_up(self) -> bool:
        """Make `connected` and `receive` raise WorldLost, and return whether the leader ever connected."""
        self.is_lost.set()
        if not self._streams.done():
            self._streams.set_exception(WorldLost())
        if self._streams.cancelled() or self._streams.exception():
            return False
        _, writer = self._streams.result()
        writer.transport.abort()
        return True


class ExternalWorld(World):
    """Ranks under the user's own mpirun, which cannot be replaced. Their leader is a thread of the front."""

    async def launch(self) -> None:
        connection = external_mpirun.first_rank().start_leader()
        self._streams.set_result(await asyncio.open_unix_connection(sock=connection, limit=MAX_LINE_BYTES))

    async def why_lost(self) -> Loss:
        return Loss(FailureKind.LOST, [0], "the leader ended")

    async def end(self) -> None:
        if self.hang_up():
            await asyncio.sleep(0)  # The socket closes on the loop's next turn.
            external_mpirun.first_rank().wait_for_leader()
