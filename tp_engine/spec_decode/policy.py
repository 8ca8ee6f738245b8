"""Dynamic speculation: choose how many tokens to draft, from measured acceptance rates and step times."""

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

MIN_SPEEDUP = 1.08  # Drafts are made only if they are predicted to give at least this speed-up.
ACCEPTANCE_DECAY = 0.9  # The factor by which a sequence's acceptance counts decay at each step.
HELD_UP_RATIO = 1.5  # A step is held up by one that has over this many times its tokens.
MAX_FAILURES = 3  # This many proposer failures in a row turn speculation off.
PRIOR_WEIGHT = 2  # The proposer's prior counts as this many drafts tried.


class StepTimes:
    """Predicts a step's time from its token count: flat while memory-bound, and linear once compute-bound."""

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
        """Estimate the seconds that a step of this many tokens takes, from the sizes that were measured.

        A size's first run is slow and may never be repeated. So no size is taken to be slower than a larger
        one, or than two steps of half the size.
        """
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
    """Mark the steps that are in flight beside a much larger one, so that their times are not recorded.

    Such a step's time is mostly spent waiting, and recording it would make drafts look free.
    """
    largest = max(step.plan.num_tokens for step in in_flight)
    for step in in_flight:
        if largest > HELD_UP_RATIO * step.plan.num_tokens:
            step.was_held_up = True


@dataclass
class Acceptance:
    """A sequence's recent draft counts. They decay, so one whose drafts were rejected is tried again."""

    accepted: float = 0.0
    tried: float = 0.0


class Speculator:
    """Decides before each step whether to draft, and how many tokens. This affects speed, never output."""

    def __init__(self, proposer: Proposer, max_drafts: int, is_fixed: bool) -> None:
        """`max_drafts` is the maximum draft length.

        With `is_fixed` it is always used, whatever the measurements.
        """
        self.proposer = proposer
        self.max_drafts = max_drafts
        self.is_fixed = is_fixed
        self.times = StepTimes()
        self.is_broken = False  # Whether the proposer has failed in a way that trying again will not mend.
        self._records: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()
        self._is_wanted = False
        self._failures = 0

    def draft(self, scheduler: Scheduler, budget: int) -> list[Failure]:
        """Give drafts to the running sequences, if that is likely to be faster than plain decoding."""
        count = math.ceil(len(scheduler.running) / scheduler.stages)  # In one step.
        if not count:
            self._is_wanted = True
            return []
        max_drafts = min(self.max_drafts, budget // count - 1)
        self._is_wanted = max_drafts > 0 and (self.is_fixed or self._has_slack(count))
        if not self._is_wanted:
            return []
        offers = self._offers(scheduler, max_drafts)
        length = max_drafts if self.is_fixed else self._best_length(offers, count)
        if not offers or not length:
            return []
        lengths = {seq: min(length, offer) for seq, offer in offers.items()}
        failures = self.proposer.propose(lengths, scheduler)
        self._failures = self._failures + 1 if failures else 0
        gave_nan = any(failure.kind is FailureKind.NAN for failure in failures)
        self.is_broken = gave_nan or self._failures >= MAX_FAILURES
        return failures

    def begin(self, step: Step) -> None:
        """Before a step is launched, tell it whether to make Medusa or MTP drafts for the next."""
        step.plan.guess = self._is_wanted

    def follow(self, step: Step, result: StepResult) -> list[Failure]:
        """Do any work that must succeed before a step may commit, and return its failures.

        Only MTP has any.
        """
        return []

    def learn(self, step: Step, result: StepResult) -> None:
        """Update the step times, the acceptance counts and the proposer from a committed step."""
        if step.chunks and not step.was_held_up:
            self.times.record(step.plan.num_tokens, time.perf_counter() - step.launched_at)
        for chunk in step.chunks:
            if chunk.drafts:
                self.note(chunk.seq, accepted=chunk.accepted_drafts, drafted=len(chunk.drafts))
        self.proposer.learn(step, result)

    def note(self, seq: Sequence, accepted: int, drafted: int) -> None:
        """Count a sequence's accepted and tested drafts.

        Those after the first rejection were never tested.
        """
        record = self._records.setdefault(seq, Acceptance())
        record.accepted += accepted
        record.tried += min(accepted + 1, drafted)

    def _has_slack(self, count: int) -> bool:
        """Whether a step of `count` decodes is memory-bound enough for drafts to pay.

        Once a step is compute-bound, even a draft that is sure to be accepted costs as much as decoding it.
        """
        slowdown = self.times.predict(2 * count) / self.times.predict(count)
        return slowdown * MIN_SPEEDUP < 1 + self.proposer.prior

    def _offers(self, scheduler: Scheduler, max_drafts: int) -> dict[Sequence, int]:
        """The number of tokens that the proposer could draft for each decoding sequence."""
        offers = {}
        for seq in scheduler.running.values():
            length = len(seq.tokens)
            is_decoding = length > seq.request.prompt_len and seq.computed == seq.planned == length - 1
            room = min(max_drafts, seq.request.max_len - length - 1)
            # Grammar masks cover only the drafts that a sequence had when it asked for them.
            may_draft = is_decoding and room > 0 and not seq.has_asked_for_masks
            if may_draft and (offer := self.proposer.offer(seq, room)):
                offers[seq] = offer
        return offers

    def _acceptance_rate(self, seq: Sequence) -> float:
        """Decay the sequence's counts, and estimate the probability that its next draft is accepted."""
        record = self._records.setdefault(seq, Acceptance())
        record.accepted *= ACCEPTANCE_DECAY
        record.tried *= ACCEPTANCE_DECAY
        return (record.accepted + PRIOR_WEIGHT * self.proposer.prior) / (record.tried + PRIOR_WEIGHT)

    def _best_length(self, offers: dict[Sequence, int], count: int) -> int:
        """The draft length that gives the most tokens a second, or 0 if none is worthwhile."""
        chances = [(self._acceptance_rate(seq), offer) for seq, offer in offers.items()]
        best_length = 0
        best_rate = MIN_SPEEDUP * count / self.times.predict(count)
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
