"""The socket between the front and the leader. Each message is one line of JSON."""

import os
import select
import socket
from collections import deque
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tp_engine.engine.handshake import Fatal, Preload, Ready, Start, Status, TakeOver
from tp_engine.messages import (
    SETTINGS,
    AdapterAnswer,
    Began,
    Command,
    ProfilerAnswer,
    Progress,
    Request,
    RequestParams,
    SameSettings,
    Sibling,
    Withdrawn,
)

ToLeader = Preload | Start | TakeOver | list[Command]
Abbreviated = Command | Sibling | SameSettings
OnWire = Preload | Start | TakeOver | list[Abbreviated]
ToFront = Status | Ready | Fatal | Began | Progress | Withdrawn | AdapterAnswer | ProfilerAnswer

MAX_LINE_BYTES = 2**40  # For the front's `asyncio.StreamReader`, whose own limit is 64 KiB.
READ_BYTES = 2**16
_NO_SETTINGS = Request(id=-1, tokens=[], prompt_len=0, max_len=0, params=RequestParams(), seed=0)


def _encode_path(value: object) -> bytes:
    """Encode a path as bytes, since it need not be valid Unicode."""
    if not isinstance(value, Path):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return bytes(value)


def _decode_path(_kind: type, value: str) -> Path:
    return Path(os.fsdecode(msgspec.convert(value, bytes)))


_encoder = msgspec.json.Encoder(enc_hook=_encode_path)
_to_leader: msgspec.json.Decoder[OnWire] = msgspec.json.Decoder(OnWire, dec_hook=_decode_path)
_to_front: msgspec.json.Decoder[ToFront] = msgspec.json.Decoder(ToFront, dec_hook=_decode_path)


def encode(message: ToLeader | ToFront) -> bytes:
    return _encoder.encode_lines([_abbreviate(message) if isinstance(message, list) else message])


def _abbreviate(commands: list[Command]) -> list[Abbreviated]:
    """Send a prompt once however many choices it has, and settings once however many prompts share them."""
    short: list[Abbreviated] = []
    last = None
    for command in commands:
        if not isinstance(command, Request):
            short.append(command)
            continue
        if last and last.prompt_id is not None and command.prompt_id == last.prompt_id:
            output = command.tokens[command.prompt_len :]
            short.append(Sibling(command.id, output, command.max_len, command.seed))
        elif last and all(getattr(command, name) is getattr(last, name) for name in SETTINGS):
            short.append(SameSettings(replace(command, **_settings_of(_NO_SETTINGS))))
        else:
            short.append(command)
        last = command
    return short


def _expand(short: list[Abbreviated]) -> list[Command]:
    """Restore the full requests that `_abbreviate` shortened."""
    commands: list[Command] = []
    first = _NO_SETTINGS  # The first choice of the latest prompt.
    for command in short:
        if isinstance(command, SameSettings):
            command = replace(command.request, **_settings_of(first))
        if isinstance(command, Request):
            first = command
            prompt = first.tokens[: first.prompt_len]
        if isinstance(command, Sibling):
            tokens = prompt + command.output if command.output else prompt
            command = replace(first, id=command.id, tokens=tokens, max_len=command.max_len, seed=command.seed)
        commands.append(command)
    return commands


def _settings_of(request: Request) -> dict[str, Any]:
    return {name: getattr(request, name) for name in SETTINGS}


def decode_from_leader(line: bytes) -> ToFront:
    return _to_front.decode(line)


class Channel:
    """The leader's end of the socket. Receiving raises EOFError once the front has closed its end or died."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._unread = bytearray()
        self._messages: deque[OnWire] = deque()

    def send(self, message: ToFront) -> None:
        self.connection.sendall(encode(message))

    def has_message(self, wait: float = 0) -> bool:
        """Whether there is anything to read, after waiting up to `wait` seconds."""
        return bool(self._messages or self._poll.poll(1000 * wait))

    def receive_preload(self) -> Preload:
        preload = self._receive()
        assert isinstance(preload, Preload)
        return preload

    def receive_start(self) -> Start:
        start = self._receive()
        assert isinstance(start, Start)
        return start

    def receive_take_over(self) -> TakeOver:
        take_over = self._receive()
        assert isinstance(take_over, TakeOver)
        return take_over

    def receive_commands(self) -> list[Command]:
        commands = self._receive()
        assert isinstance(commands, list)
        return _expand(commands)

    def _receive(self) -> OnWire:
        while not self._messages:
            data = self.connection.recv(READ_BYTES)
            if not data:
                raise EOFError
            self._unread += data
            if b"\n" in data:
                lines, _, self._unread = self._unread.rpartition(b"\n")
                self._messages.extend(_to_leader.decode_lines(lines))
        return self._messages.popleft()
