"""Publishes a replica's KV events over ZeroMQ, in the format that routers for vLLM subscribe to.

A message has three frames: the topic, a sequence number of 8 big-endian bytes, and a msgpack array of the
time, the events and the replica's number.
"""

import time
from array import array
from collections import deque
from itertools import groupby

import msgspec
import zmq
import zmq.asyncio

from tp_engine.config.kv_events import KvEventsConfig
from tp_engine.errors import InputError
from tp_engine.frontend.replicas.cache_mirror import CacheMirror
from tp_engine.messages import CachedPage

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"
MEDIUMS = {"device": "GPU", "host": "CPU", None: None}
END_OF_REPLAY = (-1).to_bytes(8, signed=True)
LINGER_MS = 200  # How long the last events may delay the engine's exit.


class BlockStored(msgspec.Struct, tag=True):
    """Pages that follow one another in a prompt have been cached."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str | None
    lora_name: str | None


class BlockRemoved(msgspec.Struct, tag=True):
    """Pages have left a medium."""

    block_hashes: list[int]
    medium: str | None


class AllBlocksCleared(msgspec.Struct, tag=True):
    """No page is cached any more."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


class KvEventPublisher:
    """The sockets of one replica. Their ports are those of the settings plus the replica's number."""

    def __init__(self, config: KvEventsConfig, number: int) -> None:
        self._config = config
        self._number = number
        self._mirror: CacheMirror | None = None
        self._page_size = 0
        self._sent: deque[tuple[int, bytes]] = deque(maxlen=config.buffer_steps)
        self._next_sequence = 0
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUB)
        self._socket.set_hwm(config.hwm)
        self._replays = zmq.asyncio.Socket.from_socket(self._context.socket(zmq.ROUTER))
        self._replays.set_hwm(config.hwm)

    def open(self) -> None:
        """Bind the sockets. As in vLLM, an endpoint that names one host is a subscriber to connect to."""
        given = self._config.endpoint
        address = self._own(given or DEFAULT_ENDPOINT)
        try:
            if given is None or any(mark in given for mark in ("*", "::", "ipc://")):
                self._socket.bind(address)
            else:
                self._socket.connect(address)
            if self._config.replay_endpoint:
                address = self._own(self._config.replay_endpoint)
                self._replays.bind(address)
        except zmq.ZMQError as error:
            raise InputError(f"kv_events_config cannot use {address}: {error}.") from None

    def close(self) -> None:
        self._mirror = None
        self._replays.close(linger=0)
        self._socket.close(linger=LINGER_MS)
        self._context.term()

    def follow(self, mirror: CacheMirror, page_size: int) -> None:
        """Publish this mirror's changes from now on, and no longer those of a replica that it succeeds."""
        self._page_size = page_size
        if mirror is not self._mirror:
            self._mirror = mirror
            mirror.listeners.append(self)

    async def serve_replays(self) -> None:
        """Answer each request for the batches from a sequence number on, until cancelled."""
        topic = self._config.topic.encode()
        while True:
            client, *request = await self._replays.recv_multipart()
            start = int.from_bytes(request[-1][:8])
            for sequence, batch in [it for it in self._sent if it[0] >= start]:
                await self._replays.send_multipart([client, b"", topic, sequence.to_bytes(8), batch])
            await self._replays.send_multipart([client, b"", b"", END_OF_REPLAY, b""])

    def changed(self, mirror: CacheMirror, left: list[CachedPage], arrived: list[CachedPage]) -> None:
        events: list[Event] = [
            BlockRemoved([_short(page.hash) for page in pages], MEDIUMS[tier])
            for tier, pages in groupby(left, key=lambda page: page.tier)
        ]
        self._publish(mirror, events + self._stored(arrived))

    def cleared(self, mirror: CacheMirror) -> None:
        self._publish(mirror, [AllBlocksCleared()])

    def _stored(self, pages: list[CachedPage]) -> list[Event]:
        """Return an event for each run of pages that follow one another in a prompt and share a tier."""
        events: list[Event] = []
        run = None
        for page in pages:
            contents = page.contents
            parent = _short(contents.parent) if contents and contents.parent else None
            medium = MEDIUMS[page.tier]
            if not (run and run.token_ids and run.block_hashes[-1] == parent and run.medium == medium):
                adapter = contents.adapter_name if contents else None
                run = BlockStored([], parent, [], self._page_size, None, medium, adapter)
                events.append(run)
            run.block_hashes.append(_short(page.hash))
            if contents:
                run.token_ids += array("i", contents.tokens)
        return events

    def _publish(self, mirror: CacheMirror, events: list[Event]) -> None:
        if mirror is not self._mirror or not events:
            return
        batch = msgspec.msgpack.encode([time.time(), events, self._number])
        self._socket.send_multipart([self._config.topic.encode(), self._next_sequence.to_bytes(8), batch])
        if self._config.replay_endpoint:
            self._sent.append((self._next_sequence, batch))
        self._next_sequence += 1

    def _own(self, endpoint: str) -> str:
        if endpoint.startswith("ipc://"):
            return f"{endpoint}_dp{self._number}" if self._number else endpoint
        host, _, port = endpoint.rpartition(":")
        return f"{host}:{int(port) + self._number}"


def _short(prefix_hash: bytes) -> int:
    """Return a hash's last 64 bits, which is the form that vLLM publishes by default."""
    return int.from_bytes(prefix_hash[-8:])
