"""The keeper: a process that holds the file descriptors of shared memory, so that it outlives the ranks.

The kernel and the GPU driver free such memory only when its last descriptor is closed. So the keeper needs no
CUDA context and never maps what it holds. This file is run as a script, and imports only the standard
library.

Ranks store and fetch lists of descriptors, each under a generation and a name. The front says on standard
input which generations are still wanted, and the keeper exits when the front has gone.
"""

import json
import os
import resource
import select
import shutil
import signal
import socket
import struct
import sys
from contextlib import suppress

SOCKET_NAME = "keeper"
MAX_MESSAGE_BYTES = 2**16
MAX_DESCRIPTORS = 253  # The most that Linux passes in one message.
CREDENTIALS = struct.Struct("iII")  # A peer's process, user and group.


class Keeper:
    """Serves the front and the ranks from one thread."""

    def __init__(self, front: socket.socket, listener: socket.socket, lifeline: int) -> None:
        """`lifeline` is a pipe that ends with the front, even if a fork of the front holds the socket."""
        self._lifeline = lifeline
        self._front = front
        self._listener = listener
        self._ranks: list[socket.socket] = []
        self._wanted: set[int] = set()
        self._held: dict[tuple[int, str], list[int]] = {}

    def run(self) -> None:
        """Serve until the front has gone."""
        while True:
            ready = self._wait()
            if self._lifeline in ready:
                return
            # The front comes first, so that memory is free before a new world hears any answer.
            if self._front.fileno() in ready:
                message = self._front.recv(MAX_MESSAGE_BYTES)
                if not message:
                    return
                self._keep_only(set(json.loads(message)))
            elif self._listener.fileno() in ready:
                self._accept()
            else:
                self._answer(next(rank for rank in self._ranks if rank.fileno() in ready))

    def _wait(self) -> set[int]:
        """Return the descriptors that can be read or have been closed, once there are any."""
        poll = select.poll()
        poll.register(self._lifeline, select.POLLIN)
        for connection in (self._front, self._listener, *self._ranks):
            poll.register(connection, select.POLLIN)
        return {descriptor for descriptor, _ in poll.poll()}

    def _keep_only(self, generations: set[int]) -> None:
        self._wanted = generations
        for key in [key for key in self._held if key[0] not in generations]:
            _close_all(self._held.pop(key))

    def _accept(self) -> None:
        rank, _ = self._listener.accept()
        credentials = rank.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        _, user, _ = CREDENTIALS.unpack(credentials)
        if user == os.geteuid():
            self._ranks.append(rank)
        else:
            rank.close()

    def _answer(self, rank: socket.socket) -> None:
        """Store the descriptors that a request brings, or else send back those that it names."""
        with suppress(ConnectionError):
            message, descriptors, _, _ = socket.recv_fds(rank, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
            if message:
                generation, name = json.loads(message)
                if descriptors:
                    self._store(generation, name, descriptors)
                socket.send_fds(rank, [b"ok"], [] if descriptors else self._held.get((generation, name), []))
                return
        self._ranks.remove(rank)
        rank.close()

    def _store(self, generation: int, name: str, descriptors: list[int]) -> None:
        if generation in self._wanted:
            _close_all(self._held.get((generation, name), []))
            self._held[generation, name] = descriptors
        else:
            _close_all(descriptors)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def main(folder: str, listener: int, lifeline: int) -> None:
    # systemd signals every process of a service, and the ranks may still need the memory during the drain.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    Keeper(socket.socket(fileno=sys.stdin.fileno()), socket.socket(fileno=listener), lifeline).run()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
