"""The server's life: claim the port, load the model, serve, drain.

HTTP runs on a thread of its own. So /health answers while the main thread loads the model, and signals stay
with the main thread, whose handlers differ under mpirun.
"""

import asyncio
import gc
import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn

from tp_engine.config import EngineOptions
from tp_engine.entrypoints.llm import AsyncLLM
from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.connections import IDLE_SECONDS, Connection, Listener, claim_descriptors
from tp_engine.errors import EngineError
from tp_engine.frontend.client import EngineClient
from tp_engine.frontend.supervisor.supervisor import State
from tp_engine.launch.external_mpirun import draining_on_sigterm
from tp_engine.launch.termination import Drain

log = logging.getLogger("tp_engine")
POLL_SECONDS = 0.1
LAST_WRITES_SECONDS = 5  # For replies that are still being sent once the engine has closed.


def serve(service: Service, listener: socket.socket, options: EngineOptions) -> int:
    """Serve until a signal or the engine's failure. Returns the exit status."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"{service.settings.scheme}://{address}"
    capacity = claim_descriptors(options.dp_size)
    log.info("listening on %s; loading the model", url)
    drain = Drain(
        lambda: service.open_sequences > 0, service.settings.drain_timeout + 2 * LAST_WRITES_SECONDS
    )
    with (
        draining_on_sigterm(drain),
        _http(service, Listener(listener, capacity)) as thread,
        AsyncLLM(options) as llm,
    ):
        llm.engine.wait_until_ready()
        gc.freeze()  # Or each full collection that a large body sets off would walk all of the imports too.
        try:
            service.llm = llm
            log.info("serving %s at %s/v1", service.settings.model_name, url)
            while thread.is_alive():
                _wait_a_moment(llm.engine)
        except KeyboardInterrupt:  # SIGTERM too.
            return _drain(service, llm.engine)
        raise EngineError("The HTTP server stopped.")


def _drain(service: Service, engine: EngineClient) -> int:
    service.is_draining = True
    timeout = service.settings.drain_timeout
    log.info(
        "draining %d sequences for up to %g s; signal again to stop now", service.open_sequences, timeout
    )
    deadline = time.monotonic() + timeout
    while True:
        _wait_a_moment(engine)  # First, so that a request in the midst of admission is counted.
        if not service.open_sequences:
            return 0
        if time.monotonic() > deadline:
            log.error("%d sequences did not finish within --drain_timeout", service.open_sequences)
            return 1


def _wait_a_moment(engine: EngineClient) -> None:
    time.sleep(POLL_SECONDS)
    if engine.state is State.FAILED:
        raise EngineError(f"The engine failed: {engine.error}")


@contextmanager
def _http(service: Service, listener: Listener) -> Iterator[threading.Thread]:
    protocol: Any = partial(Connection, listener=listener)
    settings = service.settings
    config = uvicorn.Config(
        service.app(),
        http=protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=settings.uvicorn_log_level,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=LAST_WRITES_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=settings.ssl_cert_reqs,
    )
    server = uvicorn.Server(config)

    async def run() -> None:
        with listener:
            tidying = asyncio.create_task(listener.tidy())
            await server.serve([listener])
            tidying.cancel()

    # On asyncio's own loop, since uvloop would accept connections without the listener's knowledge.
    thread = threading.Thread(target=lambda: asyncio.run(run()), name="http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
