"""Prepares requests off the event loop, so that no request can hold up the probes or another request."""

import asyncio
import ctypes
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from tp_engine.front.budget import POLL_SECONDS, Abandoned, RequestBudget
from tp_engine.server.settings import ServerSettings

Result = TypeVar("Result")

LARGE_BODY_BYTES = 2**20
# How many bodies are worked on at once, by their least size in bytes. Parsing takes many times a body's size
# in memory, and holds Python's global lock. Each size has its own queue, so a small body is never held up.
TURNS_BY_SIZE = {LARGE_BODY_BYTES: 1, 2**16: 3, 0: 6}
RELEASE_SECONDS = 3  # After a large body, and at most this often.


class Preparer:
    """Runs the work between a request's body and its jobs on a thread, for as long as its client waits."""

    def __init__(self, settings: ServerSettings) -> None:
        self._max_reply_size = settings.max_reply_size
        self._turns = {size: asyncio.Semaphore(count) for size, count in TURNS_BY_SIZE.items()}
        # A thread starts only when none is idle. One that waits for a worker process has given up its turn.
        self._threads = ThreadPoolExecutor(settings.max_queue + sum(TURNS_BY_SIZE.values()), "request")
        self._release: asyncio.TimerHandle | None = None

    async def run(self, request: Request, body_size: int, work: Callable[[RequestBudget], Result]) -> Result:
        """Return what `work` does, or raise ClientDisconnect if the client's leaving has cut it short."""
        loop = asyncio.get_running_loop()
        turn = next(turn for size, turn in self._turns.items() if body_size >= size)

        @contextmanager
        def without_turn() -> Iterator[None]:
            loop.call_soon_threadsafe(turn.release)
            try:
                yield
            finally:
                next_turn = asyncio.run_coroutine_threadsafe(turn.acquire(), loop)
                while not (next_turn.done() or loop.is_closed()):
                    wait([next_turn], POLL_SECONDS)

        budget = RequestBudget(reply_bytes=self._max_reply_size, while_waiting=without_turn)
        # The body has been read, so the only message left is the disconnect.
        departure = asyncio.ensure_future(request.receive())
        departure.add_done_callback(lambda _: budget.abandon())
        try:
            async with turn:
                budget.check_wanted()
                return await loop.run_in_executor(self._threads, work, budget)
        except Abandoned as error:
            raise ClientDisconnect from error
        finally:
            departure.cancel()
            if body_size >= LARGE_BODY_BYTES:
                self._release_memory_soon(loop)

    def _release_memory_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._release is None or self._release.when() < loop.time():
            self._release = loop.call_later(RELEASE_SECONDS, self._threads.submit, _release_memory)


def _release_memory() -> None:
    """Give back what large bodies took. Otherwise glibc keeps each thread's largest heap for good."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
