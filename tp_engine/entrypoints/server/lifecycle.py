"""The server's life: claim the port, load the model, serve, drain.

HTTP runs on a thread of its own, or in API processes. So /health answers while the main thread loads the
model, and signals stay with the main thread, whose handlers differ under mpirun.
"""

import asyncio
import gc
import logging
import socket
import threading
import time
from contextlib import closing

from tp_engine.config import EngineOptions
from tp_engine.entrypoints.llm import AsyncLLM
from tp_engine.entrypoints.server.access import Access
from tp_engine.entrypoints.server.api_processes import ApiProcesses
from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.connections import Listener, claim_descriptors
from tp_engine.entrypoints.server.http_server import LAST_WRITES_SECONDS, HttpServer
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.entrypoints.server.shared_counts import IS_DRAINING, OPEN_SEQUENCES, SharedCounts
from tp_engine.errors import EngineError
from tp_engine.frontend.supervisor.supervisor import State
from tp_engine.launch.external_mpirun import draining_on_sigterm
from tp_engine.launch.termination import Drain

log = logging.getLogger("tp_engine")
POLL_SECONDS = 0.1


class HttpThread:
    """Serves HTTP in the supervisor's own process. `ApiProcesses` has the same methods."""

    def __init__(self, service: Service, listener: Listener) -> None:
        self._service = service
        self._server = HttpServer(service, listener)
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._server.run()), name="http", daemon=True
        )
        self._thread.start()

    def attach(self, llm: AsyncLLM) -> None:
        self._service.llm = llm

    def check(self) -> None:
        if not self._thread.is_alive():
            raise EngineError("The HTTP server stopped.")

    def close(self) -> None:
        self._server.stop()
        self._thread.join()


def serve(settings: ServerSettings, access: Access, listener: socket.socket, options: EngineOptions) -> int:
    """Serve until a signal or the engine's failure. Returns the exit status."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"{settings.scheme}://{address}"
    counts = SharedCounts(settings.api_server_count)
    may_profile = bool(options.profiler_dir)
    capacity = claim_descriptors(options.dp_size)

    def start_http() -> HttpThread | ApiProcesses:
        if settings.api_server_count > 1:
            return ApiProcesses(settings, access, listener, counts, may_profile)
        return HttpThread(
            Service(settings, access, may_profile, counts), Listener(listener, capacity, counts)
        )

    log.info("listening on %s; loading the model", url)
    drain = Drain(lambda: counts.total(OPEN_SEQUENCES) > 0, settings.drain_timeout + 2 * LAST_WRITES_SECONDS)
    with draining_on_sigterm(drain), closing(start_http()) as http, AsyncLLM(options) as llm:
        llm.engine.wait_until_ready()
        gc.freeze()  # Or each full collection that a large body sets off would walk all of the imports too.
        try:
            http.attach(llm)
            log.info("serving %s at %s/v1", settings.model_name, url)
            while True:
                _wait_a_moment(llm)
                http.check()
        except KeyboardInterrupt:  # SIGTERM too.
            return _drain(http, llm, counts, settings.drain_timeout)


def _drain(http: HttpThread | ApiProcesses, llm: AsyncLLM, counts: SharedCounts, timeout: float) -> int:
    counts.own[IS_DRAINING] = 1
    log.info(
        "draining %d sequences for up to %g s; signal again to stop now",
        counts.total(OPEN_SEQUENCES),
        timeout,
    )
    deadline = time.monotonic() + timeout
    while True:
        _wait_a_moment(llm)  # First, so that a request in the midst of admission is counted.
        http.check()
        if not (sequences := counts.total(OPEN_SEQUENCES)):
            return 0
        if time.monotonic() > deadline:
            log.error("%d sequences did not finish within --drain_timeout", sequences)
            return 1


def _wait_a_moment(llm: AsyncLLM) -> None:
    time.sleep(POLL_SECONDS)
    if llm.engine.state is State.FAILED:
        raise EngineError(f"The engine failed: {llm.engine.error}")
