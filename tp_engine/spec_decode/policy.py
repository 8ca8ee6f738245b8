"""Choose how many tokens to draft, from measured acceptance and measured step times."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tp_engine.messages import Failure, FailureKind, StepResult
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Step
from tp_engine.spec_decode.proposers import Proposer, smoothed

WORTHWHILE = 1.08  # The least predicted speed-up that is acted on.
MEMORY = 0.9  # Of a sequence's acceptance record, from one step to the next.
MUCH_LARGER = 1.5  # Times the tokens of another step.
MAX_FAILURES = 3  # Of the proposer, with no draft between them.
PRIOR_WEIGHT = 2  # The proposer's prior counts as this many drafts tried.


class StepTimes:
    """The seconds that a step of so many tokens takes: flat while memory bounds it, and then linear."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}  # By token count, rounded to 3 significant bits.
        self._per_token = math.inf

    @staticmethod
    def _size(tokens: int) -> int:
        shift = max(0, tokens.bit_length() - 3)
        return tokens >> shift << shift

    def record(self, tokens: int, seconds: float) -> None:
        size = self._size(tokens)
        seconds *= size / tokens
        self._seconds[size] = smoothed(self._seconds.get(size, 0), seconds)
        self._per_token = min(self._per_token, seconds / size)

    def predict(self, tokens: int) -> float:
        """From the nearest size at or below. A first run is slow and may not be repeated, so no size is taken
        to be slower than a larger one, or than two of half the size."""
        estimates = []
        for size, seconds in self._seconds.items():
            if size > tokens:
                estimates.append(seconds)
            elif self._size(tokens) in self._seconds:
                estimates.append(seconds * tokens / size)
            else:
                estimates.append(math.sqrt(seconds**2 + self._per_token**2 * (tokens**2 - size**2)))
        return min(estimates, default=1.0)


def mark_held_up(in_flight: Collection[Step]) -> None:
    """A small step's time beside a large one is not its own. Believing it would make drafts look free."""
    largest = max(step.plan.num_tokens for step in in_flight)
    for step in in_flight:
        if largest > MUCH_LARGER * step.plan.num_tokens:
            step.was_held_up = True


@dataclass
class Record:
    """A sequence's recent drafts. It fades, so one whose drafts failed is tried again in time."""

    accepted: float = 0.0
    tried: float = 0.0


class Speculator:
    """Decides before each step whether to draft, and how far. Its choices affect speed and never output."""

    def __init__(self, proposer: Proposer, most: int, is_fixed: bool) -> None:
        self.proposer = proposer
        self.most = most
        self.is_fixed = is_fixed
        self.times = StepTimes()
        self.is_broken = False  # Whether the proposer has failed in a way that trying again will not mend.
        self._records: WeakKeyDictionary[Sequence, Record] = WeakKeyDictionary()
        self._is_wanted = False
        self._failures = 0

    def draft(self, scheduler: Scheduler, budget: int) -> list[Failure]:
        """Give drafts to the running sequences, if that is likely to be faster than plain decoding."""
        count = math.ceil(len(scheduler.running) / scheduler.stages)  # In one step.
        if not count:
            self._is_wanted = True
            return []
        most = min(self.most, budget // count - 1)
        self._is_wanted = most > 0 and (self.is_fixed or self._has_slack(count))
        if not self._is_wanted:
            return []
        offers = self._offers(scheduler, most)
        length = most if self.is_fixed else self._best_length(offers, count)
        if not offers or not length:
            return []
        lengths = {seq: min(length, offer) for seq, offer in offers.items()}
        failures = self.proposer.propose(lengths, scheduler)
        self._failures = self._failures + 1 if failures else 0
        gave_nan = any(failure.kind is FailureKind.NAN for failure in failures)
        self.is_broken = gave_nan or self._failures >= MAX_FAILURES
        return failures

    def begin(self, step: Step) -> None:
        step.plan.guess = self._is_wanted

    def follow(self, step: Step, result: StepResult) -> list[Failure]:
        """Do what must be done before a step that has worked may commit. Only a draft layer has any."""
        return []

    def learn(self, step: Step, result: StepResult) -> None:
        if step.chunks and not step.was_held_up:
            self.times.record(step.plan.num_tokens, time.perf_counter() - step.launched_at)
        for chunk in step.chunks:
            if chunk.drafts:
                self.note(chunk.seq, accepted=chunk.accepted_drafts, drafted=len(chunk.drafts))
        self.proposer.learn(step, result)

    def note(self, seq: Sequence, accepted: int, drafted: int) -> None:
        """Drafts after the first wrong one were never put to the test."""
        record = self._records.setdefault(seq, Record())
        record.accepted += accepted
        record.tried += min(accepted + 1, drafted)

    def _has_slack(self, count: int) -> bool:
        """Once arithmetic bounds a step, even a sure draft is no cheaper than its own step."""
        slowdown = self.times.predict(2 * count) / self.times.predict(count)
        return slowdown * WORTHWHILE < 1 + self.proposer.prior

    def _offers(self, scheduler: Scheduler, most: int) -> dict[Sequence, int]:
        offers = {}
        for seq in scheduler.running.values():
            length = len(seq.tokens)
            is_decoding = length > seq.request.prompt_len and seq.computed == seq.planned == length - 1
            room = min(most, seq.request.max_len - length - 1)
            # Masks are made for the drafts that a sequence has when it asks for them.
            may_draft = is_decoding and room > 0 and not seq.has_asked_for_masks
            if may_draft and (offer := self.proposer.offer(seq, room)):
                offers[seq] = offer
        return offers

    def _chance(self, seq: Sequence) -> float:
        """That the sequence's next draft is accepted."""
        record = self._records.setdefault(seq, Record())
        record.accepted *= MEMORY
        record.tried *= MEMORY
        return (record.accepted + PRIOR_WEIGHT * self.proposer.prior) / (record.tried + PRIOR_WEIGHT)

    def _best_length(self, offers: dict[Sequence, int], count: int) -> int:
        """The draft length that gives the most tokens a second, or 0 if none is worthwhile."""
        chances = [(self._chance(seq), offer) for seq, offer in offers.items()]
        best_length = 0
        best_rate = WORTHWHILE * count / self.times.predict(count)
        step_tokens = count
        expected_tokens = float(count)
        for length in range(1, max(offers.values(), default=0) + 1):
            reaching = [chance**length for chance, offer in chances if offer >= length]
            step_tokens += len(reaching)
            expected_tokens += sum(reaching)
            seconds = self.times.predict(step_tokens) + length * self.proposer.token_seconds
            if expected_tokens / seconds > best_rate:
                best_length = length
                best_rate = expected_tokens / seconds
        return best_length
