"""Runs a request's jobs for as long as its client listens, and sends what they produce."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tp_engine.entrypoints.server.connections import CONNECTION, Connection
from tp_engine.entrypoints.server.errors import CLIENT_LEFT, ApiError, json_response
from tp_engine.entrypoints.server.generation import ServedLLM
from tp_engine.entrypoints.server.json_text import json_pieces
from tp_engine.entrypoints.server.reply import Reply
from tp_engine.entrypoints.server.reply_size import LARGE_REPLY_BYTES
from tp_engine.errors import EngineError, InputError, TpEngineError
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.messages import GRAMMAR_FAILED

log = logging.getLogger("tp_engine")
MIN_PAUSE_SECONDS = 1e-4  # Tokens that arrive closer together than this came from one step.
STALL_SECONDS = 60  # A client that takes no data for this long is dropped, and its place in the queue freed.
MAX_OUTPUTS_AT_ONCE = 512  # Then the event loop gets a turn, however far a reader had fallen behind.
JSON_HEADERS = ((b"content-type", b"application/json"),)
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx buffers the stream.
)


class Delivery(Response):
    """A response that starts its jobs when it is sent, and cancels them if the client leaves."""

    def __init__(
        self,
        llm: ServedLLM,
        reply: Reply,
        on_pause: Callable[[float], None],
        on_end: Callable[[ApiError | None], None],
    ) -> None:
        """Wrap a reply whose jobs have not been submitted yet.

        `on_pause` receives each inter-token latency, in seconds. `on_end` receives the request's
        error or None. There may be one although a stream has already sent 200 in its header.
        """
        super().__init__()
        self._llm = llm
        self._reply = reply
        self._on_pause = on_pause
        self._on_end = on_end
        self._writing_since: float | None = None
        self._last_tokens_at: float | None = None
        self._connection: Connection | None = None
        self._may_take_shortcut = False
        self._unsent = ""  # Events from the shortcut, which are written at the end of the loop's turn.
        size = reply.context.size
        self._max_tokens = (size.limit - size.prompts) // size.per_output_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_streamed = self._reply.context.is_streamed
        self._connection = scope.get(CONNECTION)
        work = asyncio.create_task(self._stream(send) if is_streamed else self._whole(scope, receive, send))
        # The body has been read, so the only message left is the disconnect.
        departure = asyncio.ensure_future(receive())
        error: ApiError | None = ApiError(500, "")
        try:
            while not (work.done() or departure.done() or self._is_stalled()):
                await asyncio.wait(
                    [work, departure], timeout=STALL_SECONDS / 4, return_when="FIRST_COMPLETED"
                )
                if not work.done() and self._is_falling_behind():
                    log.warning("dropping a client that reads too slowly for a reply of this size")
                    break
            if self._is_stalled():
                log.warning("dropping a client that has read nothing for %d s", STALL_SECONDS)
            error = work.result() if work.done() else ApiError(CLIENT_LEFT, "")
        finally:
            work.cancel()
            departure.cancel()
            self._on_end(error)

    def _is_stalled(self) -> bool:
        return self._writing_since is not None and time.monotonic() - self._writing_since > STALL_SECONDS

    def _is_falling_behind(self) -> bool:
        """Whether the tokens that wait for a slow reader have outgrown the reply's budget."""
        if self._writing_since is None:
            return False
        size = self._reply.context.size
        return size.after(sum(len(choice.output.token_ids) for choice in self._reply.choices)) > size.limit

    async def _advance(self) -> AsyncGenerator[str, None]:
        """Give the reply each batch of outputs, and yield its events.

        A choice that fails by the request's own fault, or a reply that grows too large, raises InputError.
        Any other failed choice raises EngineError.
        """
        reply = self._reply
        size = reply.context.size
        # In a stream, a choice's first event may hold its whole prompt with logprobs.
        has_large_events = reply.context.is_streamed and size.prompts > LARGE_REPLY_BYTES
        not_begun = set(range(len(reply.choices))) if has_large_events else set()
        async with aclosing(self._llm.stream_batches(reply.context.jobs, self._take_at_once)) as batches:
            async for batch in batches:
                if batch[0].token_ids:
                    self._note_pause()
                events: list[str] = []
                for output in batch:
                    if output.error:
                        yield "".join(events)
                        kind = InputError if output.error.startswith(GRAMMAR_FAILED) else EngineError
                        raise kind(output.error)
                    is_large = output.index in not_begun
                    if is_large:
                        not_begun.remove(output.index)
                        events.append(await asyncio.to_thread(reply.advance, output))
                    else:
                        events.append(reply.advance(output))
                    if is_large or len(events) == MAX_OUTPUTS_AT_ONCE:
                        yield "".join(events)
                        events.clear()
                        await asyncio.sleep(0)
                yield "".join(events)
                size.check(reply.output_tokens)
                self._may_take_shortcut = not not_begun

    def _take_at_once(self, output: CompletionOutput) -> bool:
        """Handle a token without waking `_advance`, unless the client is slow or the reply at its limit."""
        reply = self._reply
        connection = self._connection
        if not self._may_take_shortcut or reply.output_tokens >= self._max_tokens:
            return False
        if not reply.context.is_streamed:
            reply.advance(output)
        elif connection is None or not connection.takes_chunks():
            return False
        elif events := reply.advance(output):
            if not self._unsent:
                connection.at_end_of_turn(self._write_unsent)
            self._unsent += events
        self._note_pause()
        return True

    def _write_unsent(self) -> None:
        if self._unsent and self._connection:
            self._connection.write_chunk(self._unsent.encode())
            self._unsent = ""

    def _note_pause(self) -> None:
        now = time.monotonic()
        if self._last_tokens_at is not None and now - self._last_tokens_at > MIN_PAUSE_SECONDS:
            self._on_pause(now - self._last_tokens_at)
        self._last_tokens_at = now

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> ApiError | None:
        """Send a non-streaming reply, and return its error if it has one."""
        reply = self._reply
        refusal = None
        try:
            async with aclosing(self._advance()) as steps:
                async for _ in steps:
                    pass
            if reply.context.size.after(reply.output_tokens) > LARGE_REPLY_BYTES:
                await self._whole_in_pieces(send)
                return None
            response = await asyncio.to_thread(lambda: json_response(reply.whole()))
        except TpEngineError as error:
            refusal = _refusal(error)
            response = refusal.response(scope["path"])
        self._writing_since = time.monotonic()
        await response(scope, receive, send)
        return refusal

    async def _whole_in_pieces(self, send: Send) -> None:
        """Send a large reply while it is being made, so that it is never in memory as a whole."""
        pieces = json_pieces(await asyncio.to_thread(self._reply.whole))
        await send({"type": "http.response.start", "status": 200, "headers": list(JSON_HEADERS)})
        while text := await asyncio.to_thread(_next_part, pieces):
            await self._write(send, text, more=True)
        await self._write(send, "", more=False)

    async def _stream(self, send: Send) -> ApiError | None:
        """Send the reply as server-sent events, and return its error if it has one."""
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        # The opening waits for the first token, because benchmarks take the first event for the TTFT.
        unsent = self._reply.opening()
        try:
            async with aclosing(self._advance()) as steps:
                async for events in steps:
                    await self._write(send, unsent + events, more=True)
                    unsent = ""
        except TpEngineError as error:
            refusal = _refusal(error)
            await self._write(send, unsent + self._reply.failure(refusal), more=False)
            return refusal
        await self._write(send, self._reply.closing(), more=False)
        return None

    async def _write(self, send: Send, events: str, more: bool) -> None:
        events, self._unsent = self._unsent + events, ""
        self._writing_since = time.monotonic()
        await send({"type": "http.response.body", "body": events.encode(), "more_body": more})
        self._writing_since = None


def _refusal(error: TpEngineError) -> ApiError:
    return ApiError(400 if isinstance(error, InputError) else 500, str(error))


def _next_part(pieces: Iterator[str]) -> str:
    """Join the next pieces, up to about LARGE_REPLY_BYTES. The result is empty once none are left."""
    part = []
    size = 0
    for piece in pieces:
        part.append(piece)
        size += len(piece)
        if size >= LARGE_REPLY_BYTES:
            break
    return "".join(part)
