"""Limits on the CPU time, memory and reply size that one request may cost the frontend."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

# Limits for the work done in a worker process. The largest grammar allowed takes a second or two and 150 MiB.
# Gemma 4's template takes several seconds for the two thousand messages of a long session with an agent.
MAX_GRAMMAR_CPU_SECONDS = 10.0
MAX_TEMPLATE_CPU_SECONDS = 30.0
MAX_WORKER_BYTES = 512 * 2**20
MAX_REPLY_BYTES = 256 * 2**20
POLL_SECONDS = 0.1  # How soon a waiting thread notices that its request has ended.


class Abandoned(Exception):
    """Raised when a request ends while it is still being prepared, so that the work on it stops."""


@dataclass(kw_only=True)
class RequestBudget:
    """The resource limits of one request, which all of its prompts and choices share."""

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
        """Raise Abandoned if the request has ended."""
        if self.is_abandoned:
            raise Abandoned

    @contextmanager
    def holding(self, lock: "threading.Semaphore | threading.Lock") -> Iterator[None]:
        """Hold `lock` within the context. Raises Abandoned if the request ends while waiting for it."""
        self.check_wanted()
        while not lock.acquire(timeout=POLL_SECONDS):
            self.check_wanted()
        try:
            yield
        finally:
            lock.release()
