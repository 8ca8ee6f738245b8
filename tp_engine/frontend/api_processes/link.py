"""The messages between an API process and the supervisor, and the socket that carries them.

They are pickled, since both ends are the server's own processes, joined by a socket pair that has no address.
A pickle also sends a prompt or a grammar once, however many choices share it.
"""

import asyncio
import pickle
import socket
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.frontend.choice import History
from tp_engine.frontend.supervisor.supervisor import State
from tp_engine.messages import Logprob, Request
from tp_engine.planner.plan import MemoryPlan

LENGTH_BYTES = 8


class Submit(NamedTuple):
    """Starts the prompts of one HTTP request, each with a `Request` for every choice."""

    prompts: list[list[Request]]


class Cancel(NamedTuple):
    """Ends choices whose client has left, or that have reached a stop string."""

    ids: list[int]


class Call(NamedTuple):
    """Runs a method of the `EngineClient`. An `Answer` with the same number follows."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Answer(NamedTuple):
    """The result of a `Call`."""

    number: int
    value: Any
    error: Exception | None


class Status(NamedTuple):
    """What an API process needs to know of the engine. It is sent at first, and whenever it changes."""

    state: State
    options: EngineOptions
    spec: ModelSpec
    plan: MemoryPlan


class Ending(NamedTuple):
    """The end of a choice."""

    id: int
    reason: str
    error: str | None
    pooled: bytes | None = None


@dataclass
class Outputs:
    """What has happened to an API process's choices since the last message, in the order of the fields."""

    histories: dict[int, tuple[History, int]] = field(default_factory=dict)  # With the cached tokens.
    prompt_scores: list[tuple[int, list[Logprob]]] = field(default_factory=list)
    tokens: list[tuple[int, int, Logprob | None]] = field(default_factory=list)  # (id, token, its logprob)
    endings: list[Ending] = field(default_factory=list)


def framed(message: object) -> bytes:
    """Return a message with its length in front."""
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


class Link:
    """One end of the socket, on an event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=connection))

    def send(self, message: object) -> None:
        """Queue a message without waiting. It is dropped if the other process has gone."""
        if not self._writer.is_closing():
            self._writer.write(framed(message))

    async def receive(self) -> Any:
        """Return the next message, or None once the other process has gone."""
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        except (EOFError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.close()
