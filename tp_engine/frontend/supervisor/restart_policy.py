"""Whether a lost world is replaced, when, and at what size. It knows no processes, sockets or clocks.

There is one bound. Every world that is lost or does not start counts against it, whatever the cause. The
progress of a real request resets it. So does the canary's, once a suspect has failed or been cancelled: the
losses were then that request's and not the machine's, and no run of bad requests may end the job.
"""

from collections import deque
from typing import NamedTuple

from tp_engine.engine.recovery import Action
from tp_engine.frontend.supervisor.suspects import (
    CANARY,
    MIN_TRIAL_TOKENS,
    STABLE_SECONDS,
    Blame,
    Origin,
    Suspects,
)

MAX_FRUITLESS_WORLDS = 30
PROGRESS_TOKENS = MIN_TRIAL_TOKENS  # For one request in one world. A request that finishes is progress too.
# A world in which no step succeeds has been retried at length already, so it gets only one successor.
STALLED_WORLD_COST = MAX_FRUITLESS_WORLDS // 2

PAUSES_AT_SAME_SIZE = (0, 1, 2, 4)  # Seconds before each try.
PAUSE_BEFORE_LAST_TRY = 8
FIRST_LAUNCH_PAUSE = 0.25  # After a launch that the system refused. It doubles.
MAX_LAUNCH_PAUSE = 4
MIN_START_SECONDS = 120


def start_limit(first_start_seconds: float, step_timeout: float) -> float:
    """The seconds after which a new world that is not ready is hung. Its files may have left the cache."""
    return max(10 * first_start_seconds, 2 * step_timeout, MIN_START_SECONDS)


class Attempt(NamedTuple):
    """One try at starting a world of `size` ranks."""

    size: int
    pause: float = 0  # Seconds to wait before it.


class RestartPolicy:
    """The supervisor reports what happens to the world and its requests, and does what this says."""

    def __init__(self, on_rank_loss: str) -> None:
        self.suspects = Suspects()
        self._on_rank_loss = on_rank_loss
        self._fruitless_worlds = 0
        self._suspect_has_left = False  # Unfinished, since a request or the canary last finished.
        self._attempts: deque[Attempt] = deque()

    @property
    def next_attempt(self) -> Attempt | None:
        """The world to start after a loss. None says to give up."""
        if self._attempts and self._fruitless_worlds < MAX_FRUITLESS_WORLDS:
            return self._attempts[0]
        return None

    def stepped(self, ids: list[int]) -> None:
        """A step was committed. `ids` names the request of each token that it gave."""
        self.suspects.stepped(ids)
        tokens = self.suspects.tokens
        if self._fruitless_worlds and any(id != CANARY and tokens[id] >= PROGRESS_TOKENS for id in ids):
            self._fruitless_worlds = 0

    def ended(self, id: int, is_complete: bool) -> None:
        """A request that failed or was cancelled is not complete."""
        was_suspected = self.suspects.score(id) > 0
        self.suspects.remove(id)
        if not is_complete:
            self._suspect_has_left |= was_suspected
        elif id != CANARY or self._suspect_has_left:
            self._fruitless_worlds = 0
            self._suspect_has_left = False

    def world_lost(
        self, size: int, seconds: float, is_stalled: bool = False, origin: Origin = Origin.UNKNOWN
    ) -> Blame:
        """`seconds` is how long it had been ready. It `is_stalled` if it lives, but fails every step."""
        if not self.suspects.in_world and seconds >= STABLE_SECONDS:  # Being idle for long is no failure.
            self._fruitless_worlds = 0
        self._fruitless_worlds += STALLED_WORLD_COST if is_stalled else 1
        self._attempts = deque(self._attempts_after_loss(size))
        blame = self.suspects.blame(seconds, origin)
        if self._suspect_has_left and self._fruitless_worlds >= MAX_FRUITLESS_WORLDS // 2:
            self.suspects.test_machine()
        if self.next_attempt is None:
            return Blame(Action.GIVE_UP, blame.requests)
        return blame

    def grow(self, size: int, whole_size: int) -> None:
        """A world of `size` has ended to make room. If the whole one fails, another like it comes next."""
        self._attempts = deque([Attempt(whole_size), Attempt(size), *self._attempts_after_loss(size)])

    def start_failed(self) -> None:
        """The ranks were launched, but did not become ready."""
        self._fruitless_worlds += 1
        self._attempts.popleft()

    def launch_failed(self) -> None:
        """The front was short of something, such as descriptors. Fewer ranks would be no cure."""
        self._fruitless_worlds += 1
        size, pause = self._attempts[0]
        self._attempts[0] = Attempt(size, min(2 * pause or FIRST_LAUNCH_PAUSE, MAX_LAUNCH_PAUSE))

    def _attempts_after_loss(self, size: int) -> list[Attempt]:
        if self._on_rank_loss == "exit":
            return []
        same = [Attempt(size, pause) for pause in PAUSES_AT_SAME_SIZE]
        smaller = [Attempt(fewer) for fewer in range(size - 1, 0, -1)]
        last = Attempt(size, PAUSE_BEFORE_LAST_TRY)
        if self._on_rank_loss == "shrink":
            return [*smaller, *same, last]
        return [*same, *smaller, last]
