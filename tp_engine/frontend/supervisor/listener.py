"""The socket on which the frontend waits for a new world's leader (rank 0) to connect."""

import asyncio
import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tp_engine.engine.channel import MAX_LINE_BYTES
from tp_engine.frontend.supervisor.world import Streams
from tp_engine.launch import rendezvous

KEY_SECONDS = 10  # The time that a TCP client has to send the key.


class LeaderListener:
    """Accepts one connection from a leader, and then removes its socket and folder.

    A leader on this host connects to a Unix socket. One on another host uses TCP, and must send a random key.
    """

    def __init__(self, on_leader: Callable[[Streams], None]) -> None:
        self._on_leader = on_leader
        self._key = secrets.token_hex(16).encode()
        self._is_open = False
        self._resources = ExitStack()

    async def open(self, front_host: str | None) -> rendezvous.Address:
        """Start listening, and return the address to give the leader.

        `front_host` is this host's name if the leader is on another host, and otherwise None.
        """
        self._is_open = True
        folder = rendezvous.make_folder()
        self._resources.callback(shutil.rmtree, folder, ignore_errors=True)
        if front_host is None:
            listener = self._resources.enter_context(rendezvous.listen(folder))
            server = await asyncio.start_unix_server(self._admit, sock=listener, limit=MAX_LINE_BYTES)
            self._resources.callback(server.close)
            return rendezvous.Address(folder)
        # Listen on every interface, as mpirun does, since a host's own name often resolves to loopback.
        listener = self._resources.enter_context(socket.create_server(("", 0)))
        server = await asyncio.start_server(self._ask_for_key, sock=listener, limit=MAX_LINE_BYTES)
        self._resources.callback(server.close)
        return rendezvous.Address(folder, f"{front_host} {listener.getsockname()[1]} {self._key.decode()}")

    def close(self) -> None:
        self._is_open = False
        self._resources.close()

    async def _ask_for_key(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        key = b""
        with suppress(OSError, asyncio.IncompleteReadError):  # TimeoutError too.
            key = await asyncio.wait_for(reader.readexactly(len(self._key)), KEY_SECONDS)
        if secrets.compare_digest(key, self._key):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._admit(reader, writer)
        else:
            writer.transport.abort()

    def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._is_open:
            self.close()
            self._on_leader((reader, writer))
        else:
            writer.close()
