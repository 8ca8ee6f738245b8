"""The policy for failed steps: retry, shrink the token budget, or bisect to find the request at fault.

It depends only on the history of failures and successes. A step succeeds or fails as a whole. When a rank
dies or hangs, the front decides instead: see `frontend/supervisor/restart_policy.py`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

GROW_AFTER = 4  # After an OOM has cut the token budget, this many successes in a row double it.


@dataclass(frozen=True)
class RetryLimits:
    """How many failed steps it takes for each of the stronger responses."""

    before_bisecting: int = 2  # Failures in a row that are simply tried again.
    # A request is failed after this many failed steps alone in the batch, with no success of its own between.
    alone: int = 8
    in_a_row: int = 100  # This many failures with no success between them end the world.


class Action(StrEnum):
    """The response to a failure, as its record names it."""

    RETRY = "retry"
    SHRINK = "shrink"  # Retry with half of the tokens.
    BISECT = "bisect"  # Retry with half of the requests.
    DROP_CACHE = "drop the kept cache"  # Compute every request again, since a lost world had the cache.
    RECOMPUTE = "recompute"  # Compute the suspect again without its cached pages.
    FAIL = "fail"  # End the request that is the cause.
    GIVE_UP = "give up"


class Decision(NamedTuple):
    """What to do about one failed step."""

    action: Action
    culprit: int | None = None  # The request to fail.


class StepRecovery:
    """Narrows a failure down to one request, and keeps the token budget within what memory allows.

    Each time a request fails alone, the next step is a canary: a step with no requests. A request is blamed
    only while the canaries succeed.
    """

    def __init__(self, max_budget: int) -> None:
        self.limits = RetryLimits()
        self.max_budget = max_budget
        self.budget = max_budget  # Tokens in a step.
        self._trials: list[list[int]] = []  # Groups of suspects still to try, the last one first.
        self._failures_alone: Counter[int] = Counter()
        self._failures_in_a_row = 0
        self._successes_in_a_row = 0
        self._canary_is_due = False

    @property
    def only(self) -> list[int] | None:
        """The requests that the next step may hold. None is any, and an empty list asks for a canary."""
        if self._canary_is_due:
            return []
        return self._trials[-1] if self._trials else None

    @property
    def is_retrying(self) -> bool:
        return self._failures_in_a_row > 0 or bool(self._trials)

    def failed(self, ids: Sequence[int], shrinkable: int = 0) -> Decision:
        """Record a failed step of these requests, and decide what to do.

        `shrinkable` is the step's token count if it ran out of memory, and otherwise 0.
        """
        self._failures_in_a_row += 1
        self._successes_in_a_row = 0
        if self._failures_in_a_row >= self.limits.in_a_row:
            return Decision(Action.GIVE_UP)
        if not ids:  # Even an empty step fails, so the failures are no evidence against any request.
            self._failures_alone.clear()
            self._canary_is_due = False
            return Decision(Action.RETRY)
        if shrinkable > 1:
            self.budget = shrinkable // 2
            return Decision(Action.SHRINK)
        if self._failures_in_a_row <= self.limits.before_bisecting and not self._trials:
            return Decision(Action.RETRY)
        self.dismiss()
        if len(ids) == 1:
            return self._failed_alone(ids[0])
        half = len(ids) // 2
        self._trials.append(list(ids[half:]))
        self._trials.append(list(ids[:half]))
        return Decision(Action.BISECT)

    def succeeded(self, ids: Sequence[int]) -> None:
        """Record a successful step of these requests."""
        if self._canary_is_due:
            self._canary_is_due = False
            return
        self._failures_in_a_row = 0
        self._successes_in_a_row += 1
        if self._successes_in_a_row % GROW_AFTER == 0:
            self.budget = min(self.max_budget, 2 * self.budget)
        if self._failures_alone:
            for id in ids:
                del self._failures_alone[id]
        self.dismiss()

    def dismiss(self) -> None:
        """Drop the current bisection trial, because it has run or none of its requests can run."""
        if self._trials:
            self._trials.pop()

    def _failed_alone(self, suspect: int) -> Decision:
        self._failures_alone[suspect] += 1
        if self._failures_alone[suspect] >= self.limits.alone:
            del self._failures_alone[suspect]
            self._failures_in_a_row = 0  # The canaries have shown that other steps work.
            return Decision(Action.FAIL, suspect)
        self._trials.append([suspect])
        self._canary_is_due = True
        return Decision(Action.RETRY)
