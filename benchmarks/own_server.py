"""A server that a benchmark starts for itself, on loopback, and the processes behind it."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tp_engine.errors import EngineError
from tp_engine.launch.launcher import RANK_MODULE
from tp_engine.launch.mpirun import RANK_VARIABLE

T = TypeVar("T")
PATIENCE_SECONDS = 600
LOG_CHARACTERS = 6000


class OwnServer:
    """It is ready once it has been made."""

    def __init__(self, process: psutil.Popen, log: Path) -> None:
        began = time.perf_counter()
        self.process = process
        self.url = self.wait_for(lambda: re.search(r"serving \S+ at (\S+)/v1", log.read_text()))[1]
        self.start_seconds = time.perf_counter() - began
        # No connection is kept, so a server at rest holds none.
        limits = httpx2.Limits(max_keepalive_connections=0)
        self._client = httpx2.Client(
            base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False, limits=limits
        )

    def wait_for(self, condition: Callable[[], T | None], poll_seconds: float = 0.02) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise EngineError("The server has ended, or is stuck.")
            time.sleep(poll_seconds)
        return value

    def state(self) -> str:
        return str(self._client.get("/health").json()["status"])

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(self._client.get("/metrics").text)
        return sum(it.value for family in families for it in family.samples if it.name == f"tp_engine_{name}")

    def complete(self, **body: Any) -> None:
        self._client.post("/v1/completions", json={"ignore_eos": True} | body).raise_for_status()

    def stream(self, **body: Any) -> Iterator[str]:
        """The pieces of a greedy completion's text."""
        body = {"temperature": 0, "ignore_eos": True, "stream": True} | body
        with self._client.stream("POST", "/v1/completions", json=body) as reply:
            reply.raise_for_status()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise EngineError(f"A request failed: {event['error']}")
                    yield event["choices"][0]["text"]

    def worlds(self) -> list[dict[int, psutil.Process]]:
        return worlds_of(self.process)


def worlds_of(front: psutil.Process) -> list[dict[int, psutil.Process]]:
    """Each living world's processes by rank, oldest first. So the spares that are ready come last."""
    worlds = []
    for child in sorted(front.children(), key=lambda it: (it.create_time(), it.pid)):
        with suppress(psutil.Error):  # It is a lost world that has just ended.
            if RANK_MODULE in child.cmdline():
                ranks = [child] if RANK_VARIABLE in child.environ() else child.children()
                worlds.append({int(rank.environ()[RANK_VARIABLE]): rank for rank in ranks})
    return [world for world in worlds if world]


@contextmanager
def own_server(model: str, flags: Sequence[str]) -> Iterator[OwnServer]:
    command = [sys.executable, "-m", "tp_engine.entrypoints.cli", "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        try:
            yield OwnServer(process, Path(log.name))
        except BaseException:
            print(f"The server's log ends:\n{Path(log.name).read_text()[-LOG_CHARACTERS:]}", file=sys.stderr)
            raise
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()
