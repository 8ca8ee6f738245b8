"""Keep the server's connections within its file descriptors, so that a lost world can still be replaced.

A connection that waits for a request is idle. Idle ones are closed after a while, and at once when their
places are needed. With no place left, a new connection gets 503 before its request is read.
"""

import asyncio
import fcntl
import json
import logging
import resource
import socket
import sys
import termios
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.shared_counts import CONNECTIONS, IS_ACCEPTING, SharedCounts
from tp_engine.errors import InputError

log = logging.getLogger("tp_engine")

WANTED_DESCRIPTORS = 2**16
RESERVED_DESCRIPTORS = 96  # For the engine, its restarts, and the connections that are being refused.
DESCRIPTORS_PER_REPLICA = 48  # Reserved for each replica after the first.
MAX_LINGERING = 32
MAX_REFUSALS_PER_TURN = 256  # Per iteration of the event loop, which has streams to serve too.
IDLE_SECONDS = 75  # Longer than clients keep an idle connection, so that they close it first.
CROWDED_IDLE_SECONDS = 1  # Longer than a client takes to begin its request.
SWEEP_SECONDS = 0.25  # The interval between scans for idle connections while the server is full.
TIDY_SECONDS = 5  # The same interval while it has room.
MAX_TURN_SECONDS = 0.1  # `accept` is called again within this time while a connection waits.
SHARING_SECONDS = 0.01  # How long an API process leaves new connections to one that has fewer.
CONNECTION = "tp_engine.connection"  # The key of a request's `Connection` in its ASGI scope.


def claim_descriptors(replicas: int) -> int:
    """Raise this process's limit as far as it may go, and say how many connections then fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, WANTED_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    reserved = RESERVED_DESCRIPTORS + DESCRIPTORS_PER_REPLICA * (replicas - 1)
    capacity = limit - psutil.Process().num_fds() - reserved
    if capacity < 1:
        raise InputError(f"A limit of {limit} open files leaves none for clients. Raise it with ulimit -n.")
    return capacity


class Listener(socket.socket):
    """A listening socket that never has more than `capacity` connections open.

    asyncio accepts a whole backlog before any protocol hears of it, so the count is kept in `accept`.
    """

    def __init__(self, listening: socket.socket, capacity: int, counts: SharedCounts) -> None:
        super().__init__(listening.family, listening.type, listening.proto, listening.detach())
        self.capacity = capacity
        self.clients: dict[int, ClientSocket] = {}  # By descriptor.
        self._closing: list[ClientSocket] = []  # Those that the last sweep found idle.
        self._lingering: deque[socket.socket] = deque()  # Refused, and given time to read why.
        self._swept_at = 0.0
        self._has_warned = False
        self._counts = counts
        self._asked_at = 0.0
        self._yielding_since = 0.0
        self._end_of_turn: list[Callable[[], None]] = []
        counts.own[IS_ACCEPTING] = 1

    def accept(self) -> tuple[socket.socket, Any]:
        if self._leaves_it_to_another():
            raise BlockingIOError
        if len(self.clients) < self.capacity:
            accepted, address = super().accept()
            return ClientSocket(accepted, self), address
        if time.monotonic() > self._swept_at + SWEEP_SECONDS:
            self._close_idle(CROWDED_IDLE_SECONDS)
        if all(client.is_closed for client in self._closing):
            for _ in range(MAX_REFUSALS_PER_TURN):
                accepted, _ = super().accept()
                self._refuse(accepted)
        raise BlockingIOError  # asyncio calls again on its next turn.

    def count_clients(self) -> None:
        self._counts.own[CONNECTIONS] = len(self.clients)

    def at_end_of_turn(self, call: Callable[[], None]) -> None:
        """Like `loop.call_soon`, but all the calls of one turn of the event loop share a callback."""
        if not self._end_of_turn:
            asyncio.get_running_loop().call_soon(self._end_turn)
        self._end_of_turn.append(call)

    def _end_turn(self) -> None:
        calls, self._end_of_turn = self._end_of_turn, []
        for call in calls:
            call()

    def _leaves_it_to_another(self) -> bool:
        """Whether to give an API process with fewer connections a moment to take this one."""
        now = time.monotonic()
        is_busier = self._counts.has_more_than_its_share()
        if not is_busier or now - self._asked_at > MAX_TURN_SECONDS:
            self._yielding_since = now
        self._asked_at = now
        return is_busier and now - self._yielding_since < SHARING_SECONDS

    async def tidy(self) -> None:
        """Periodically close idle and refused connections, for as long as the server runs."""
        while True:
            refused_earlier = set(self._lingering)
            await asyncio.sleep(TIDY_SECONDS)
            self._close_idle(IDLE_SECONDS)
            self._close_lingering(keep=len(set(self._lingering) - refused_earlier))

    def close(self) -> None:
        self._close_lingering(keep=0)
        super().close()

    def _close_idle(self, seconds: float) -> None:
        self._swept_at = time.monotonic()
        self._closing = [
            client for client in self.clients.values() if client.is_idle(self._swept_at, seconds)
        ]
        for client in self._closing:
            with suppress(OSError):  # It has left already.
                client.shutdown(socket.SHUT_RDWR)  # asyncio takes this for the client's doing, and closes it.

    def _refuse(self, client: socket.socket) -> None:
        message = f"The server has {self.capacity} connections, the most that its limit on open files allows."
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s More get 503. Raise the limit with ulimit -n, or systemd's LimitNOFILE.", message)
        body = json.dumps(ApiError(503, f"{message} Try again soon.").body())
        reply = (
            "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nRetry-After: 1\r\nConnection: close\r\n\r\n{body}"
        )
        client.setblocking(False)
        with suppress(OSError):  # It has left already.
            client.send(reply.encode())
            client.shutdown(socket.SHUT_WR)
        # Closing it before its request has arrived would reset it, and the client would not see the reply.
        self._lingering.append(client)
        self._close_lingering(keep=MAX_LINGERING)

    def _close_lingering(self, keep: int) -> None:
        while len(self._lingering) > keep:
            with self._lingering.popleft() as client, suppress(OSError):
                client.recv(2**20)  # Unread data would reset it too.


class ClientSocket(socket.socket):
    """An accepted socket, which is among its listener's clients until it closes."""

    def __init__(self, accepted: socket.socket, listener: Listener) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.connection: Connection | None = None  # None until any TLS handshake is over.
        self.active_at = time.monotonic()
        self._queued_bytes = 0
        self._listener = listener
        listener.clients[self.fileno()] = self
        listener.count_clients()

    @property
    def is_closed(self) -> bool:
        return self.fileno() == -1

    def is_idle(self, now: float, seconds: float) -> bool:
        """Whether the server has waited this long for the client to send, or to read."""
        if self.connection and self.connection.is_answering:
            self.active_at = now
        if now - self.active_at <= seconds:
            return False
        queued_bytes = self._count(termios.FIONREAD) + self._count(termios.TIOCOUTQ)
        if queued_bytes != self._queued_bytes:
            self._queued_bytes = queued_bytes
            self.active_at = now
            return False
        # A request that has just come, or a reply that is being read, is never cut short to make room.
        return queued_bytes == 0 or now - self.active_at > IDLE_SECONDS

    def close(self) -> None:
        self.connection = None
        self._listener.clients.pop(self.fileno(), None)
        self._listener.count_clients()
        super().close()

    def _count(self, queue: int) -> int:
        """The bytes in one of the system's two queues for this socket."""
        return int.from_bytes(fcntl.ioctl(self, queue, bytes(4)), sys.byteorder)


class Connection(H11Protocol):
    """uvicorn's HTTP protocol, extended to record when its connection was last active, and to write chunks.

    uvicorn's own keep-alive timer starts only at the end of a reply. Its path from an ASGI message to the
    socket costs more than making a token's event, so a stream that has begun may write its chunks directly.
    """

    def __init__(self, *arguments: Any, listener: Listener, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._listener = listener
        self.at_end_of_turn = listener.at_end_of_turn
        app = self.app
        self.app = lambda scope, receive, send: app({**scope, CONNECTION: self}, receive, send)

    def takes_chunks(self) -> bool:
        """Whether the reply has chunked encoding, and the client reads as fast as it is written."""
        return not self.flow.write_paused and self.scope["http_version"] == "1.1"

    def write_chunk(self, data: bytes) -> None:
        """Add to the body of a streamed reply that has begun. `data` must not be empty."""
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    @property
    def is_answering(self) -> bool:
        """Whether a whole request has come, and its reply is still being made."""
        if self.cycle is None or self.transport.is_closing():
            return False
        return not self.cycle.more_body and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = self._listener.clients[transport.get_extra_info("socket").fileno()]
        self._socket.connection = self

    def data_received(self, data: bytes) -> None:
        self._socket.active_at = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._socket.active_at = time.monotonic()
        super().on_response_complete()
