"""A rank's connection to the keeper."""

import fcntl
import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tp_engine.keeper.process import MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, SOCKET_NAME
from tp_engine.user_files.temporary import socket_address

ANSWER_SECONDS = 30  # The front replaces a keeper that is dead or stopped much sooner than this.
TRIES = 3  # A keeper may die with a request unanswered. Its successor listens on the same socket.


class KeeperClient:
    """Stores and fetches file descriptors. Each call raises OSError if the keeper cannot be reached."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fetch(self, generation: int, name: str) -> list[int]:
        """Return new descriptors of what is stored under this name, or an empty list if nothing is."""
        connection, descriptors = self._ask(generation, name, [])
        connection.close()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors

    def store(self, generation: int, name: str, descriptors: list[int]) -> None:
        """Store descriptors, and store them again whenever the keeper is replaced. They must stay open."""
        connection, _ = self._ask(generation, name, descriptors)

        def store_again(connection: socket.socket) -> None:
            with suppress(OSError):  # No keeper is left. The next world says so, and loads from the files.
                while True:
                    with connection, suppress(ConnectionError):
                        connection.settimeout(None)
                        connection.recv(1)  # It returns when the keeper has died.
                    connection, _ = self._ask(generation, name, descriptors)

        threading.Thread(target=store_again, args=(connection,), name="keeper", daemon=True).start()

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold a lock among the processes that use this keeper. The kernel frees it if its holder dies."""
        with (self._folder / name).open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _ask(self, generation: int, name: str, descriptors: list[int]) -> tuple[socket.socket, list[int]]:
        for _ in range(TRIES):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.settimeout(ANSWER_SECONDS)
            with suppress(ConnectionError):
                with socket_address(self._folder, SOCKET_NAME) as address:
                    connection.connect(address)
                socket.send_fds(connection, [json.dumps([generation, name]).encode()], descriptors)
                answer, received, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
                if answer:
                    return connection, received
            connection.close()
        raise ConnectionError("the keeper does not answer")
