"""Sends hostile requests to a local server, and watches the front, /live and a bystander meanwhile."""

import resource
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from tests.fuzz.hostile import Hostile
from tests.server.running import Server

CLIENTS = 3
MEMORY_CAP = 2**30  # For the front, beyond what it has at the start.
BYSTANDER = {"prompt": "a healthy neighbour", "max_tokens": 40, "temperature": 1, "seed": 3}


@dataclass
class Findings:
    statuses: Counter = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    bystander_texts: Counter = field(default_factory=Counter)
    slowest_probe: float = 0.0  # Seconds.
    front_memory: list[int] = field(default_factory=list)  # Resident bytes, at each probe.


class Siege:
    def __init__(self, server: Server, seed: int, max_size: int, pause: float = 0.05) -> None:
        """`pause` is the seconds between two probes. The bystander rests twenty times as long."""
        self.findings = Findings()
        self._server = server
        self._front = psutil.Process(server.process.pid)
        self._seed = seed
        self._max_size = max_size
        self._pause = pause
        self._is_over = threading.Event()

    def run(self, numbers: range) -> Findings:
        self._stream_as_bystander()
        limits = self._front.rlimit(resource.RLIMIT_DATA)
        self._front.rlimit(resource.RLIMIT_DATA, (self._front.memory_info().data + MEMORY_CAP, limits[1]))
        with ThreadPoolExecutor(2) as watchers, ThreadPoolExecutor(CLIENTS) as clients:
            watching = [watchers.submit(self._keep_probing), watchers.submit(self._keep_streaming)]
            try:
                list(clients.map(self._send, numbers))
            finally:
                self._is_over.set()
            for watcher in watching:
                watcher.result()
        self._front.rlimit(resource.RLIMIT_DATA, limits)
        if len(self.findings.bystander_texts) != 1:
            self.findings.faults.append(f"The bystander's text changed: {self.findings.bystander_texts}")
        return self.findings

    def _send(self, number: int) -> None:
        hostile = Hostile(self._seed, number, self._max_size)
        route, body = hostile.request()
        name = f"Request {number} to {route}"
        try:
            connection = self._server.send(route, body)
            if hostile.rng.random() < 0.05:
                time.sleep(hostile.rng.random() / 20)
                connection.close()
                self.findings.statuses["left"] += 1
                return
            reply = connection.getresponse()
            text = reply.read().decode()
            connection.close()
        except (BrokenPipeError, ConnectionResetError):  # A body that is too large is refused unread.
            self.findings.statuses["cut off"] += 1
            if (
                self._server.fetch(route, b"", {"Content-Length": str(len(body)), "Connection": "close"})[0]
                != 413
            ):
                self.findings.faults.append(f"{name} was cut off.")
            return
        self.findings.statuses[reply.status] += 1
        is_stream = "event-stream" in reply.headers["Content-Type"]
        if reply.status >= 500 or (is_stream and ('"type": "server_error"' in text or '"api_error"' in text)):
            self.findings.faults.append(f"{name} got {reply.status}: {text[-300:]}")
        elif not is_stream and text[0] + text[-1] != "{}":
            self.findings.faults.append(f"{name} got a reply that is not JSON: {text[-300:]}")

    def _keep_probing(self) -> None:
        while not self._is_over.wait(self._pause):
            started_at = time.perf_counter()
            status, _ = self._server.fetch("/live")
            assert status == 200
            self.findings.slowest_probe = max(self.findings.slowest_probe, time.perf_counter() - started_at)
            self.findings.front_memory.append(self._front.memory_info().rss)

    def _keep_streaming(self) -> None:
        while not self._is_over.wait(20 * self._pause):
            self._stream_as_bystander()

    def _stream_as_bystander(self) -> None:
        chunks = self._server.complete(**BYSTANDER, stream=True)
        self.findings.bystander_texts["".join(chunk.choices[0].text for chunk in chunks)] += 1
