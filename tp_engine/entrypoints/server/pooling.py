"""Runs a request to embed, rerank, score or classify, for as long as its client waits."""

import asyncio
from contextlib import aclosing

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.entrypoints.server.generation import ServedLLM
from tp_engine.entrypoints.server.json_text import json_pieces, to_json
from tp_engine.entrypoints.server.logs import RequestRecord
from tp_engine.entrypoints.server.protocols.pooling import PoolingBody
from tp_engine.entrypoints.server.reply_size import LARGE_REPLY_BYTES
from tp_engine.errors import EngineError
from tp_engine.frontend.pooling.processor import PoolingJobs


async def answer_pooling(
    llm: ServedLLM, request: Request, body: PoolingBody, prepared: PoolingJobs
) -> Response:
    """Run the jobs and build the reply. If the client leaves, they are cancelled."""
    record: RequestRecord = request.state.record
    work = asyncio.create_task(_run(llm, prepared))
    # The body has been read, so the only message left is the disconnect.
    departure = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, departure], return_when="FIRST_COMPLETED")
        if not work.done():
            raise ClientDisconnect
        work.result()
    finally:
        work.cancel()
        departure.cancel()

    def reply() -> object:
        return body.reply(prepared, record.model or "", record.request_id)

    if body.reply_bytes(prepared) <= LARGE_REPLY_BYTES:
        return Response(to_json(reply()), media_type="application/json")
    text = await asyncio.to_thread(lambda: "".join(json_pieces(reply())))
    return Response(text, media_type="application/json")


async def _run(llm: ServedLLM, prepared: PoolingJobs) -> None:
    try:
        async with aclosing(llm.stream_batches(prepared.jobs)) as batches:
            async for batch in batches:
                if failed := next((output for output in batch if output.error), None):
                    raise ApiError(500, f"Input {failed.index} failed: {failed.error}")
    except EngineError as error:
        raise ApiError(503, str(error)) from error
