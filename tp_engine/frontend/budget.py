"""The budget of one request: how much time, memory and reply it may expand to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

# For the work that runs in a worker process. The largest grammar allowed takes a second or two, and 150 MiB.
# Gemma 4's template takes several seconds for the two thousand messages of a long session with an agent.
MAX_GRAMMAR_CPU_SECONDS = 10.0
MAX_TEMPLATE_CPU_SECONDS = 30.0
MAX_WORKER_BYTES = 512 * 2**20
MAX_REPLY_BYTES = 256 * 2**20
POLL_SECONDS = 0.1  # How soon a waiting thread notices that its request has ended.


class Abandoned(Exception):
    """The request ended while it was being prepared, so no one wants the result."""


@dataclass(kw_only=True)
class RequestBudget:
    """What one request may use. All of its prompts and choices draw on the same budget."""

    grammar_cpu_seconds: float = MAX_GRAMMAR_CPU_SECONDS
    template_cpu_seconds: float = MAX_TEMPLATE_CPU_SECONDS
    worker_bytes: int = MAX_WORKER_BYTES
    reply_bytes: int = MAX_REPLY_BYTES  # For a reply in one of the HTTP APIs' formats.
    # Entered while the request's thread waits for a worker, so that its owner can let another request work.
    while_waiting: Callable[[], AbstractContextManager[None]] = nullcontext
    is_abandoned: bool = field(default=False, init=False)

    def abandon(self) -> None:
        """Make the work on the request end soon. Any thread may call this."""
        self.is_abandoned = True

    def check_wanted(self) -> None:
        if self.is_abandoned:
            raise Abandoned

    @contextmanager
    def holding(self, place: "threading.Semaphore | threading.Lock") -> Iterator[None]:
        """Acquire `place` for a while, unless the request ends first."""
        self.check_wanted()
        while not place.acquire(timeout=POLL_SECONDS):
            self.check_wanted()
        try:
            yield
        finally:
            place.release()
