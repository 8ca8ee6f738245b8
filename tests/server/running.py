"""A real server in a process of its own, and ways to watch it."""

import http.client
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anthropic
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.worlds.processes import PATIENCE, ranks_of
from tests.worlds.processes import wait_until as wait_for
from tp_engine.launch.mpirun import find_mpirun

MODEL = "tiny"
COMMAND = [sys.executable, "-m", "tp_engine.entrypoints.cli"]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "TP_ENGINE_API_KEY"} | {"OMP_NUM_THREADS": "1"}


class Server:
    def __init__(self, process: subprocess.Popen, log: Path, key: str) -> None:
        self.process = process
        self.log = log
        self.key = key
        self.port = int(self.logged(r"listening on http://127.0.0.1:(\d+)")[1])
        self.settings = {
            "base_url": f"http://127.0.0.1:{self.port}/v1",
            "api_key": key,
            "max_retries": 0,
            "timeout": PATIENCE,
        }
        self.client = openai.OpenAI(**self.settings)
        self.anthropic = anthropic.Anthropic(**self.settings | {"base_url": f"http://127.0.0.1:{self.port}"})

    def logged(self, pattern: str) -> re.Match:
        wait_for(lambda: re.search(pattern, self.log.read_text()) or self.process.poll() is not None)
        found = re.search(pattern, self.log.read_text())
        assert found, self.log.read_text()
        return found

    def send(self, path: str, body: Any = None, headers: dict | None = None) -> http.client.HTTPConnection:
        """For what the official client cannot send. The reply is left unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        usual = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, usual | (headers or {}))
        return connection

    def fetch(self, path: str, body: Any = None, headers: dict | None = None) -> tuple[int, Any]:
        connection = self.send(path, body, headers)
        reply = connection.getresponse()
        text = reply.read().decode()
        connection.close()
        return reply.status, json.loads(text) if "json" in reply.headers["Content-Type"] else text

    def metrics(self) -> dict[str, float]:
        return {
            " ".join([sample.name.removeprefix("tp_engine_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.fetch("/metrics")[1])
            for sample in family.samples
        }

    def idle(self) -> dict[str, float]:
        """The metrics, once no sequence is open and no page is in use."""
        busy = ("open_sequences", "running", "waiting", "pages_in_use")
        return wait_for(lambda: not any(map((now := self.metrics()).get, busy)) and now)

    def ranks(self) -> list[psutil.Process]:
        ranks = ranks_of(psutil.Process(self.process.pid))
        return [ranks[rank] for rank in sorted(ranks)]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No request can finish meanwhile, however long the test takes."""
        leader = self.ranks()[0]
        leader.suspend()
        try:
            yield
        finally:
            leader.resume()

    def complete(self, prompt: Any, client: openai.OpenAI | None = None, **given: Any) -> Any:
        """Greedy and of a fixed length, unless told otherwise."""
        extras = {"ignore_eos": True, "return_token_ids": True} | given.pop("extra_body", {})
        given = {"temperature": 0, "max_tokens": 12} | given
        return (client or self.client).completions.create(
            model=MODEL, prompt=prompt, extra_body=extras, **given
        )


def users_mpirun() -> tuple[str, ...]:
    polite = ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    return (find_mpirun(), "-n", "2", "--allow-run-as-root", *polite)


@contextmanager
def serving(
    model: Path, log: Path, flags: str, key: str = "none", launcher: tuple[str, ...] = (), **environment: str
) -> Iterator[Server]:
    """The server is listening, but may still be loading."""
    fixed = ["serve", "--model", str(model), "--served_model_name", MODEL, "--port", "0", "--device", "cpu"]
    if "--spare_world" not in flags:  # Its imports would cost as much again.
        fixed.append("--no_spare_world")
    if "--heartbeat_timeout" not in flags:  # Tests suspend a rank to hold requests open, for any time.
        fixed += ["--heartbeat_timeout", str(PATIENCE)]
    with log.open("w") as stream:
        process = subprocess.Popen(
            [*launcher, *COMMAND, *fixed, "--tp_size", "2", "--tokens_per_block", "4", *flags.split()],
            stdin=subprocess.DEVNULL,
            stderr=stream,
            env=ENVIRONMENT | environment,
        )
    try:
        yield Server(process, log, key)
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()
