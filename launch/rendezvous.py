"""How a leader connects to the frontend: through a Unix socket in a folder that only this user can enter.

An abstract socket would need no folder, but cannot be reached from the ranks' private network.
A replica's leader on another host comes by TCP, and shows a key that only its mpirun was given.
"""

import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

from tp_engine.errors import InputError
from tp_engine.user_files.temporary import socket_address, temporary_folder

SOCKET_NAME = "front"
NETWORK_VARIABLE = "TP_ENGINE_FRONT"  # Unlike a command line, other users cannot read it.


class Address(NamedTuple):
    """The address at which one world's leader reaches the frontend."""

    folder: Path  # A temporary folder that belongs to this world.
    on_network: str | None = None  # "HOST PORT KEY", if its leader is on another host.


def make_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="tp-engine-", dir=temporary_folder()))


def listen(folder: Path) -> socket.socket:
    with socket_address(folder, SOCKET_NAME) as address:
        return socket.create_server(address, family=socket.AF_UNIX)


def connect(folder: Path) -> socket.socket:
    if on_network := os.environ.get(NETWORK_VARIABLE):
        return _connect_by_tcp(*on_network.split())
    with socket_address(folder, SOCKET_NAME) as address:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
    return connection


def _connect_by_tcp(host: str, port: str, key: str) -> socket.socket:
    try:
        connection = socket.create_connection((host, int(port)))
    except OSError as error:
        raise InputError(f"A replica cannot reach the front at {host}, port {port}: {error}.") from error
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(key.encode())
    return connection
