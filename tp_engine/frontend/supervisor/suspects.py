"""Finds a poison request, one that crashes the ranks, by bisecting the requests of lost worlds.

Each lost world adds to the score of the requests that were in it, and a request with a high score becomes a
suspect. Suspects go on trial in halves: one half runs while all other requests are held back. Once a suspect
has crashed a world alone, the next world first runs the canary, a harmless request. If the canary dies too,
the machine is at fault and every suspect is cleared. A suspect that keeps crashing worlds alone is the
culprit. It fails, and `KnownCulprits` refuses its copies for a while.

Nothing here touches a process or a socket.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable
from enum import Enum, auto
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tp_engine.engine.recovery import Action
from tp_engine.messages import Request

CANARY = -1  # The canary's request id.

# What a lost world adds to the score of a request that was in it.
LIGHT = 1  # It had gained tokens there, or was still waiting for its turn.
HEAVY = 3  # It was running, and had gained none.
MEDIUM = 2  # The minimum for a request that was running when a rank crashed. It then stays on its replica.
SUSPECT_SCORE = 4
GUILTY_SCORE = 8  # Counting only the worlds that it ended alone.

STABLE_TOKENS = 256  # A request that gained this many in one world is not why that world ended.
STABLE_SECONDS = 30  # Nor is one that waited in the queue of a world that lasted this long.
MIN_TRIAL_TOKENS = 16
MAX_CANARY_TOKENS = 1024

MAX_CULPRITS = 4096
MEMORY_SECONDS = 3600  # A culprit is then forgotten, since a cause such as low memory may pass.


class Origin(Enum):
    """Whether a world's loss came from the work that it was given."""

    INSIDE = auto()  # A rank crashed or hung in its own code, which a request may have caused.
    OUTSIDE = auto()  # A process was suspended, which no request can cause.
    UNKNOWN = auto()  # A rank was killed or its device failed.


class Blame(NamedTuple):
    """What to do about one lost world, and the requests that may be its cause."""

    action: Action  # With FAIL, the one request in `requests` is the culprit.
    requests: list[int]


class Suspects:
    """Scores the open requests of one replica, and decides which may run.

    Each request is either in `in_world`, having been sent to the leader, or in `held`.
    """

    def __init__(self) -> None:
        self.held: set[int] = set()
        self.in_world: set[int] = set()
        self.tokens: Counter[int] = Counter()  # What each request has gained in this world.
        self.canary_tokens = MIN_TRIAL_TOKENS
        self._canary_survived = False  # If the last canary survived, the machine is healthy.
        self._begun: set[int] = set()  # The requests that have been in a step of this world.
        self._steps = 0  # This world's steps, not counting the canary's.
        self._scores: Counter[int] = Counter()
        self._scores_alone: Counter[int] = Counter()
        self._trials: deque[set[int]] = deque()  # Groups still to try.
        self._on_trial: set[int] = set()
        self._trial_tokens = MIN_TRIAL_TOKENS  # A request on trial is cleared once it has gained these.

    @property
    def has_trials(self) -> bool:
        return bool(self._on_trial or self._trials)

    def score(self, id: int) -> int:
        return self._scores[id]

    def may_move(self, id: int) -> bool:
        """Return whether a request is unsuspected enough to be moved to another replica."""
        return self._scores[id] <= LIGHT

    def is_queued(self, id: int) -> bool:
        """Return whether a request is movable and waits in the leader's queue, not yet scheduled."""
        return id in self.in_world and id not in self._begun and self.may_move(id)

    def likely_culprits(self) -> list[int]:
        """Return the requests to fail when a replica gives up, or none if the machine may be at fault."""
        return [id for id in self.held if self._canary_survived and not self.may_move(id)]

    def add(self, id: int, score: int = 0) -> None:
        """Hold a new request. `score` is the score that it brings from another replica."""
        self.held.add(id)
        if score:
            self._scores[id] = score

    def remove(self, id: int) -> None:
        if id == CANARY:
            self._canary_survived = True
        for group in (self.held, self.in_world, self._begun):
            group.discard(id)
        del self.tokens[id]
        self._clear(id)

    def release(self) -> list[int]:
        """Move requests from `held` to `in_world`, and return their ids.

        These are the next group to try, or all held requests if no trial is left. During a trial there are
        none.
        """
        if self._on_trial:
            return []
        while self._trials and not self._on_trial:
            self._on_trial = self._trials.popleft() & self.held
        if not self._on_trial:
            self._trial_tokens = MIN_TRIAL_TOKENS
            self.canary_tokens = MIN_TRIAL_TOKENS
        released = sorted(self._on_trial or self.held)
        self.held.difference_update(released)
        self.in_world.update(released)
        return released

    def began(self, ids: Iterable[int]) -> None:
        """Record that the leader has scheduled these requests in a step."""
        self._begun.update(self.in_world.intersection(ids))

    def stepped(self, ids: list[int]) -> None:
        """Record a committed step. `ids` holds the request id of each token that it produced."""
        if CANARY not in self.in_world:
            self._steps += 1
        self.tokens.update(filter(self.in_world.__contains__, ids))
        for id in self._on_trial.intersection(ids):
            if id != CANARY and self.tokens[id] >= self._trial_tokens:
                self._clear(id)

    def test_machine(self) -> None:
        """Have the next world run the canary before anything else."""
        if CANARY not in self.held:
            self.add(CANARY)
            self._trials.appendleft({CANARY})

    def blame(self, seconds: float, origin: Origin) -> Blame:
        """Score the requests of a world that was lost `seconds` after it became ready, and say what to do.

        Every request is held afterwards.
        """
        if origin is Origin.OUTSIDE:
            if self._on_trial:
                self._trials.appendleft(set(self._on_trial))
            blame = Blame(Action.RETRY, sorted(self.in_world - {CANARY}))
        elif CANARY in self.in_world:
            self._clear_all()
            blame = Blame(Action.RETRY, [])
        else:
            blame = self._narrow_down(seconds, origin)
        self.held |= self.in_world
        for group in (self.in_world, self._begun, self._on_trial, self.tokens):
            group.clear()
        self._steps = 0
        return blame

    def _narrow_down(self, seconds: float, origin: Origin) -> Blame:
        """Update the scores, and then retry, bisect the suspects, or convict the one that is left."""
        for id in self.in_world:
            if self.tokens[id] >= STABLE_TOKENS:
                self._clear(id)
            else:
                self._scores[id] += self._weight(id, seconds)
            if origin is Origin.INSIDE and id in self._begun:
                self._scores[id] = max(self._scores[id], MEDIUM)
        suspects = sorted(self._on_trial or (id for id in self.in_world if self._scores[id] >= SUSPECT_SCORE))
        if not suspects:
            return Blame(Action.RETRY, sorted(self._begun or self.in_world))

        # A trial must last well beyond the point at which the world ended.
        most_gained = max(self.tokens[id] for id in suspects)
        self._trial_tokens = min(max(self._trial_tokens, 2 * most_gained), STABLE_TOKENS)
        if len(suspects) > 1:
            half = len(suspects) // 2
            self._trials.appendleft(set(suspects[half:]))
            self._trials.appendleft(set(suspects[:half]))
            return Blame(Action.BISECT, suspects)
        (suspect,) = suspects
        if len(self.in_world) > 1:
            self._trials.appendleft({suspect})
            return Blame(Action.BISECT, suspects)

        self._scores_alone[suspect] += self._weight(suspect, seconds)
        if self._scores_alone[suspect] >= GUILTY_SCORE:
            self._put_the_least_suspected_first()
            return Blame(Action.FAIL, suspects)
        self.canary_tokens = min(max(self.canary_tokens, 2 * self._steps), MAX_CANARY_TOKENS)
        self._trials.appendleft({suspect})
        self.test_machine()
        return Blame(Action.RETRY, suspects)

    def _weight(self, id: int, seconds: float) -> int:
        """Return what a lost world adds to the score of one of its requests."""
        if self.tokens[id]:
            return LIGHT
        # A world that never scheduled a request may have died while receiving one.
        if id in self._begun or not self._begun:
            return HEAVY
        return LIGHT if seconds < STABLE_SECONDS else 0

    def _put_the_least_suspected_first(self) -> None:
        """Reorder the trials so that unsuspected requests run first, and then the largest groups.

        A culprit's neighbours are often culprits too, and the other requests should not wait for all of them.
        """
        if not self._trials:
            return
        bystanders = self.held.difference(*self._trials)
        self._trials = deque([bystanders, *sorted(self._trials, key=len, reverse=True)])

    def _clear(self, id: int) -> None:
        self._on_trial.discard(id)
        del self._scores[id]
        del self._scores_alone[id]

    def _clear_all(self) -> None:
        self.remove(CANARY)
        self._canary_survived = False
        self._trials.clear()
        self._scores.clear()
        self._scores_alone.clear()


class KnownCulprits:
    """Remembers the requests that were found to crash worlds, so that resending one costs no restart.

    A request is identified by its prompt, adapter, cache salt and parameters, whatever its seed.
    """

    def __init__(self) -> None:
        self._verdicts: dict[bytes, tuple[float, str]] = {}  # (when it expires, the error), oldest first.

    def add(self, request: Request, error: str) -> None:
        self._verdicts[_fingerprint(request)] = (time.monotonic() + MEMORY_SECONDS, error)

    def error_of(self, request: Request) -> str | None:
        """Return the error of a known culprit, or None. No hash is computed while there are no culprits."""
        self._forget_old_ones()
        verdict = self._verdicts.get(_fingerprint(request)) if self._verdicts else None
        return verdict[1] if verdict else None

    def _forget_old_ones(self) -> None:
        while self._verdicts:
            oldest, (expires_at, _) = next(iter(self._verdicts.items()))
            if expires_at > time.monotonic() and len(self._verdicts) <= MAX_CULPRITS:
                return
            del self._verdicts[oldest]


def _fingerprint(request: Request) -> bytes:
    # These fields differ between two copies of a request, and between the choices of one.
    content = replace(request, id=0, seed=0, prompt_id=None, group=None, score_from=None)
    return blake2b(msgspec.msgpack.encode(content, order="deterministic")).digest()
