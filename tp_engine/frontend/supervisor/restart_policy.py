"""The restart policy: whether a lost world is replaced, when, and with how many ranks.

It is pure logic, with no processes, sockets or clocks.

Restarts have one limit, MAX_FRUITLESS_WORLDS. Every world that is lost or fails to start counts against it,
whatever the cause. The count is reset when a real request makes progress. It is also reset when the canary
(see suspects.py) finishes after a suspect has failed or been cancelled. The losses were then that request's
fault and not the machine's, and a run of bad requests must never end the engine.
"""

from collections import deque
from enum import Enum, auto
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
    """Return the seconds after which a replacement world that is still not ready counts as hung.

    The limit is generous, because the model's files may have left the page cache since the first start.
    """
    return max(10 * first_start_seconds, 2 * step_timeout, MIN_START_SECONDS)


class Trust(Enum):
    """What a new world may take over of the memory that a lost one left."""

    ALL = auto()
    WEIGHTS = auto()
    NOTHING = auto()


# What is trusted after one, two and three losses with no progress between them. The memory is then all new,
# and a further loss is its first.
ESCALATION = (Trust.ALL, Trust.WEIGHTS, Trust.NOTHING)


class Attempt(NamedTuple):
    """One try at starting a world of `size` ranks."""

    size: int
    pause: float = 0  # Seconds to wait before it.


class RestartPolicy:
    """Decides how one replica restarts, from what the replica reports about its world and requests."""

    def __init__(self, on_rank_loss: str) -> None:
        self.suspects = Suspects()
        self._on_rank_loss = on_rank_loss
        self._fruitless_worlds = 0
        self._fruitless_uses = 0  # The worlds in a row that had the kept memory, and made no progress.
        self._suspect_has_left = False  # A suspect has failed or been cancelled since the last completion.
        self._attempts: deque[Attempt] = deque()

    @property
    def next_attempt(self) -> Attempt | None:
        """The next world to try after a loss, or None if the replica should give up."""
        if self._attempts and self._fruitless_worlds < MAX_FRUITLESS_WORLDS:
            return self._attempts[0]
        return None

    @property
    def trust(self) -> Trust:
        """What the next world may take over. Memory that may have caused a loss is not trusted twice."""
        return ESCALATION[(self._fruitless_uses - 1) % len(ESCALATION)]

    def stepped(self, ids: list[int]) -> None:
        """Record a committed step. `ids` holds the request id of each token that it produced."""
        self.suspects.stepped(ids)
        tokens = self.suspects.tokens
        if self._fruitless_worlds and any(id != CANARY and tokens[id] >= PROGRESS_TOKENS for id in ids):
            self._fruitless_worlds = 0

    def ended(self, id: int, is_complete: bool) -> None:
        """Record that a request has ended. `is_complete` is False if it failed or was cancelled."""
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
        """Record a lost world, plan the attempts to replace it, and return what to do about its requests.

        `seconds` is how long the world had been ready. `is_stalled` means that its ranks were alive but
        failed every step.
        """
        if not self.suspects.in_world and seconds >= STABLE_SECONDS:  # Being idle for long is no failure.
            self._fruitless_worlds = 0
        self._fruitless_uses = self._fruitless_uses + 1 if self._fruitless_worlds else 1
        if is_stalled:  # The leader has tried a new cache already, and only one more world is allowed.
            self._fruitless_uses = len(ESCALATION)
        self._fruitless_worlds += STALLED_WORLD_COST if is_stalled else 1
        self._attempts = deque(self._attempts_after_loss(size))
        blame = self.suspects.blame(seconds, origin)
        if self._suspect_has_left and self._fruitless_worlds >= MAX_FRUITLESS_WORLDS // 2:
            self.suspects.test_machine()
        if self.next_attempt is None:
            return Blame(Action.GIVE_UP, blame.requests)
        return blame

    def grow(self, size: int, whole_size: int) -> None:
        """Plan a full-size world, after one of `size` ranks has ended to make room for it.

        If the full-size world fails to start, the next attempt has `size` ranks again.
        """
        self._attempts = deque([Attempt(whole_size), Attempt(size), *self._attempts_after_loss(size)])

    def start_failed(self) -> None:
        """Record that the ranks were launched but did not become ready, and move to the next attempt."""
        self._fruitless_worlds += 1
        self._fruitless_uses += 1
        self._attempts.popleft()

    def launch_failed(self) -> None:
        """Record that the ranks could not be launched, and retry at the same size after a longer pause.

        The frontend lacked a resource, such as file descriptors, so fewer ranks would not help.
        """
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
