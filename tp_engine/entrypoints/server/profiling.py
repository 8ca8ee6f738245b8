"""`/start_profile` and `/stop_profile`, which exist only in a server that was given --profiler_dir."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response

from tp_engine.entrypoints.server.access import Access
from tp_engine.entrypoints.server.errors import ApiError, json_response
from tp_engine.entrypoints.server.generation import ServedLLM
from tp_engine.errors import EngineError

T = TypeVar("T")


def add_profile_routes(routes: FastAPI, access: Access, serving: Callable[[], ServedLLM]) -> None:
    """Add the two routes. `serving` returns the engine, or raises if it takes no requests."""

    async def start_profile(request: Request) -> Response:
        access.check_operator(request)
        await _or_503(serving().engine.start_profile)
        return json_response({})

    async def stop_profile(request: Request) -> Response:
        access.check_operator(request)
        traces = await _or_503(serving().engine.stop_profile)
        return json_response({"traces": [trace.name for trace in traces]})

    routes.add_route("/start_profile", start_profile, ["POST"])
    routes.add_route("/stop_profile", stop_profile, ["POST"])


async def _or_503(call: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(call)
    except EngineError as error:
        raise ApiError(503, str(error)) from error
