"""Runs uvicorn on a listening socket, with the server's own handling of connections."""

import asyncio
from functools import partial
from typing import Any

import uvicorn

from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.connections import IDLE_SECONDS, Connection, Listener

LAST_WRITES_SECONDS = 5  # For replies that are still being sent once the engine has closed.


class HttpServer:
    """Serves a Service. It needs asyncio's own loop, since uvloop would accept behind the listener's back."""

    def __init__(self, service: Service, listener: Listener) -> None:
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
        self._server = uvicorn.Server(config)
        self._listener = listener

    async def run(self) -> None:
        """Serve until `stop`, and then let the last replies be sent."""
        with self._listener:
            tidying = asyncio.create_task(self._listener.tidy())
            await self._server.serve([self._listener])
            tidying.cancel()

    def stop(self) -> None:
        self._server.should_exit = True
