"""Where the front waits for one world's leader to connect."""

import asyncio
import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tp_engine.engine.channel import MAX_LINE_BYTES
from tp_engine.frontend.supervisor.world import Streams
from tp_engine.launch import rendezvous

KEY_SECONDS = 10  # For a caller on the network to show the key.


class LeaderListener:
    """It is open from a world's launch until its leader has come in, and then leaves nothing behind."""

    def __init__(self, on_leader: Callable[[Streams], None]) -> None:
        self._on_leader = on_leader
        self._key = secrets.token_hex(16).encode()
        self._is_open = False
        self._resources = ExitStack()

    async def open(self, front_host: str | None) -> rendezvous.Address:
        """`front_host` is this host's name, for a leader that is on another."""
        self._is_open = True
        folder = rendezvous.make_folder()
        self._resources.callback(shutil.rmtree, folder, ignore_errors=True)
        if front_host is None:
            listener = self._resources.enter_context(rendezvous.listen(folder))
            server = await asyncio.start_unix_server(self._admit, sock=listener, limit=MAX_LINE_BYTES)
            self._resources.callback(server.close)
            return rendezvous.Address(folder)
        # On every interface, as mpirun does: a host's own name often means loopback to itself.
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
