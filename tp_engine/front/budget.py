"""The budget of one request: how much time, memory and reply it may expand to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# For the work that runs in a worker process. The largest grammar allowed takes a second or two, and 150 MiB.
MAX_WORKER_CPU_SECONDS = 10.0
MAX_WORKER_BYTES = 512 * 2**20
POLL_SECONDS = 0.1  # How soon a waiting thread notices that its request has ended.


class Abandoned(Exception):
    """The request ended while it was being prepared, so no one wants the result."""


@dataclass(kw_only=True)
class RequestBudget:
    """What one request may still use. All of its prompts and choices draw on the same budget."""

    worker_cpu_seconds: float = MAX_WORKER_CPU_SECONDS
    worker_bytes: int = MAX_WORKER_BYTES
    is_abandoned: bool = field(default=False, init=False)  # Any thread may set it.

    def check_wanted(self) -> None:
        if self.is_abandoned:
            raise Abandoned

    def wait_for(self, place: "threading.Semaphore | threading.Lock") -> None:
        """Acquire `place`, unless the request ends first."""
        self.check_wanted()
        while not place.acquire(timeout=POLL_SECONDS):
            self.check_wanted()

    @contextmanager
    def holding(self, place: "threading.Semaphore | threading.Lock") -> Iterator[None]:
        self.wait_for(place)
        try:
            yield
        finally:
            place.release()
