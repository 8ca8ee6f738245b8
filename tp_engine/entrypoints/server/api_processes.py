"""`--api_server_count`: several API processes that accept on one socket, in front of one supervisor.

`ApiProcesses` runs in the supervisor's process, and `main` in each API process.
"""

import asyncio
import gc
import itertools
import logging
import os
import signal
import socket
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from tp_engine.entrypoints.llm import AsyncLLM
from tp_engine.entrypoints.server.access import Access
from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.connections import Listener, claim_descriptors
from tp_engine.entrypoints.server.http_server import LAST_WRITES_SECONDS, HttpServer
from tp_engine.entrypoints.server.logs import configure_logging
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.entrypoints.server.shared_counts import IS_ATTACHED, SharedCounts
from tp_engine.errors import EngineError
from tp_engine.frontend.api_processes.link import Link, framed
from tp_engine.frontend.api_processes.remote import RemoteEngine
from tp_engine.frontend.text import load_tokenizer
from tp_engine.processes import Helper

log = logging.getLogger("tp_engine")
MAX_FAILED_STARTS = 3  # In a row, for one place. Then the server ends.
POLL_SECONDS = 0.02


class Boot(NamedTuple):
    """The first message to an API process. The listening socket and the shared counts come just before it."""

    settings: ServerSettings
    access: Access
    may_profile: bool
    log_level: int
    row: int  # In the shared counts.
    number: int  # How many API processes were started before it.
    replaces_another: bool


@dataclass
class _Running:
    """An API process, as the supervisor's process sees it."""

    helper: Helper
    failed_starts: int  # Of the processes before it in its place.
    relaying: Future[None] | None = None


class ApiProcesses:
    """Starts the API processes, and replaces any that ends. Only the main thread uses it."""

    def __init__(
        self,
        settings: ServerSettings,
        access: Access,
        listener: socket.socket,
        counts: SharedCounts,
        may_profile: bool,
    ) -> None:
        self._boot = Boot(
            settings, access, may_profile, log.getEffectiveLevel(), 0, 0, replaces_another=False
        )
        self._listener = listener
        self._counts = counts
        self._numbers = itertools.count()
        self._llm: AsyncLLM | None = None
        self._running = [self._start(row) for row in range(settings.api_server_count)]

    def attach(self, llm: AsyncLLM) -> None:
        """Give every process the engine, and wait until they all take requests."""
        self._llm = llm
        while self._counts.total(IS_ATTACHED) < len(self._running):
            self.check()
            time.sleep(POLL_SECONDS)

    def check(self) -> None:
        """Replace the processes that have ended, and connect new ones to the engine."""
        assert self._llm is not None
        for row, running in enumerate(self._running):
            is_cut_off = running.relaying and running.relaying.done() and not self._llm.engine.error
            if is_cut_off or running.helper.process.poll() is not None:
                self._running[row] = self._replace(row)
            elif running.relaying is None:
                running.relaying = self._llm.engine.relay_to(running.helper.socket)

    def close(self) -> None:
        """End the processes. Those that have seen the engine close get time for their last writes."""
        deadline = time.monotonic() + LAST_WRITES_SECONDS + 1
        for running in self._running:
            if running.relaying:
                with suppress(psutil.TimeoutExpired):
                    running.helper.process.wait(max(0, deadline - time.monotonic()))
            running.helper.close()

    def _replace(self, row: int) -> _Running:
        ended = self._running[row]
        with suppress(psutil.NoSuchProcess):
            ended.helper.process.kill()
        if ended.relaying:
            ended.relaying.result()  # Its requests are cancelled, and its socket is closed.
        status = ended.helper.close()
        failed_starts = 0 if self._counts.rows[row][IS_ATTACHED] else ended.failed_starts + 1
        self._counts.forget_process(row)
        if failed_starts == MAX_FAILED_STARTS:
            raise EngineError(
                f"An API process ended {failed_starts} times as it started, lastly with status {status}."
            )
        log.warning(
            "an API process ended with status %d, and its connections with it; starting another", status
        )
        return self._start(row, failed_starts)

    def _start(self, row: int, failed_starts: int = 0) -> _Running:
        helper = Helper(__name__)
        boot = self._boot._replace(
            row=row, number=next(self._numbers), replaces_another=self._llm is not None
        )
        with suppress(ConnectionError):  # `check` will find that it has ended.
            socket.send_fds(helper.socket, [b"\0"], [self._listener.fileno(), self._counts.fileno()])
            helper.socket.sendall(framed(boot))
        return _Running(helper, failed_starts)


def main() -> None:
    """Run an API process, until the supervisor closes the link."""
    for number in (signal.SIGINT, signal.SIGTERM):  # The supervisor drains the server.
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=sys.stdin.fileno())
    _, (listening, counts), *_ = socket.recv_fds(connection, 1, 2)
    # uvicorn takes over the signals on a main thread, so the loop runs on another.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _serve(connection, socket.socket(fileno=listening), counts)).result()


async def _serve(connection: socket.socket, listening: socket.socket, counts_descriptor: int) -> None:
    link = await Link.over(connection)
    boot: Boot = await link.receive()
    log.handlers = [logging.StreamHandler()]
    log.setLevel(boot.log_level)
    configure_logging(boot.settings)
    counts = SharedCounts(boot.settings.api_server_count, boot.row, counts_descriptor)
    service = Service(boot.settings, boot.access, boot.may_profile, counts, supervisor_pid=os.getppid())

    def start_http() -> tuple[HttpServer, asyncio.Task[None]]:
        server = HttpServer(service, Listener(listening, claim_descriptors(replicas=1), counts))
        return server, asyncio.create_task(server.run())

    # At first it answers 503 while the model loads. A replacement waits until it can serve like the others.
    http = None if boot.replaces_another else start_http()
    if status := await link.receive():
        tokenizer = await asyncio.to_thread(load_tokenizer, status.spec)
        service.llm = engine = RemoteEngine(link, status, tokenizer, boot.number)
        gc.freeze()
        http = http or start_http()
        counts.own[IS_ATTACHED] = 1
        await engine.run()
    if http:
        server, serving = http
        server.stop()
        await serving
