"""Parses and tokenizes requests off the event loop, so that none delays health checks or other requests."""

import asyncio
import ctypes
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.frontend.budget import POLL_SECONDS, Abandoned, RequestBudget

Result = TypeVar("Result")

LARGE_BODY_BYTES = 2**20
MAX_THREADS = 4096  # More than the lanes have places. A thread starts only when none is idle.
RELEASE_SECONDS = 3  # After a large body, and at most this often.
# glibc's mallopt: its parameters, and our values for them.
MALLOC_SETTINGS = {
    -1: 4 * 2**20,  # M_TRIM_THRESHOLD
    -3: 2**20,  # M_MMAP_THRESHOLD
    -8: 2,  # M_ARENA_MAX
}


class _Lane:
    """The concurrency limits for request bodies of one size class.

    Parsing holds the GIL and takes many times a body's size in memory, so fewer large bodies run at once.
    """

    def __init__(self, min_bytes: int, turns: int, places: int) -> None:
        self.min_bytes = min_bytes
        self.turns = asyncio.Semaphore(turns)  # For the requests that are at work in the front.
        self.places = asyncio.Semaphore(places)  # For those, and the ones that wait for a worker process.


class Preparer:
    """Runs a request's parsing and tokenization on a thread, and abandons it if the client disconnects."""

    def __init__(self, settings: ServerSettings) -> None:
        _keep_heaps_small()
        self._max_reply_size = settings.max_reply_size
        # With a lane for each size, a small body never waits for a large one.
        self._lanes = [
            _Lane(LARGE_BODY_BYTES, turns=1, places=8),
            _Lane(2**16, turns=3, places=128),
            _Lane(0, turns=6, places=2048),
        ]
        self._threads = ThreadPoolExecutor(MAX_THREADS, "request")
        self._release: asyncio.TimerHandle | None = None

    async def run(self, request: Request, body_size: int, work: Callable[[RequestBudget], Result]) -> Result:
        """Return the result of `work`, or raise ClientDisconnect if the client left before it finished."""
        loop = asyncio.get_running_loop()
        lane = next(lane for lane in self._lanes if body_size >= lane.min_bytes)

        @contextmanager
        def without_turn() -> Iterator[None]:
            """Let another request use this one's turn while it waits for a worker process."""
            loop.call_soon_threadsafe(lane.turns.release)
            try:
                yield
            finally:
                next_turn = asyncio.run_coroutine_threadsafe(lane.turns.acquire(), loop)
                while not (next_turn.done() or loop.is_closed()):
                    wait([next_turn], POLL_SECONDS)

        budget = RequestBudget(reply_bytes=self._max_reply_size, while_waiting=without_turn)
        # The body has been read, so the only message left is the disconnect.
        departure = asyncio.ensure_future(request.receive())
        departure.add_done_callback(lambda _: budget.abandon())
        try:
            async with lane.places, lane.turns:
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


def _keep_heaps_small() -> None:
    """Make glibc give back large blocks when they are freed, and share its heaps among the threads.

    By default each thread gets a heap, and the first large body raises the size from which blocks are mapped
    apart. Every thread's heap then grows to its largest body, and `malloc_trim` cannot shrink the top of one.
    """
    for parameter, value in MALLOC_SETTINGS.items():
        ctypes.CDLL(None).mallopt(parameter, value)


def _release_memory() -> None:
    """Give back the many small blocks that large bodies took."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
