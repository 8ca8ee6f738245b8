"""Dynamic speculation: choose how many tokens to draft, from measured acceptance rates and step times."""

import math
import time
from array import array
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from weakref import WeakKeyDictionary

from tp_engine.declarations.drafters import DrafterSpec
from tp_engine.messages import Failure, FailureKind, StepResult
from tp_engine.scheduler.drafting import DraftOrder
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Step
from tp_engine.spec_decode import ngram

MIN_SPEEDUP = 1.08  # Drafts are made only if they are predicted to give at least this speed-up.
ACCEPTANCE_DECAY = 0.95  # The factor by which acceptance counts decay at each step that verifies drafts.
IDLE_DECAY = (
    0.985  # They also decay whenever drafts are considered, so rejected ones are tried again, rarely.
)
PRIOR_WEIGHT = 2  # A prior counts as this many drafts tried.
MAX_FAILURES = 5  # This many failures in a row in the drafter's passes turn speculation off.
# While a drafter seems too slow, its time decays by this at each step, so that it is measured again.
IDLE_PASS_DECAY = 0.98
# The n-gram search may take this share of the steps' time, beyond the time that its drafts have saved.
SEARCH_SHARE = 0.01
MAX_SEARCH_CREDIT = 0.02  # In seconds.


def smoothed(known: float, seconds: float) -> float:
    """Update a moving average of a time. Noise only adds time, so a faster measurement has more weight."""
    if not known:
        return seconds
    weight = 0.5 if seconds < known else 0.1
    return known + weight * (min(seconds, 2 * known) - known)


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


class Source(Enum):
    """Where drafts come from. Each source has its own acceptance rate."""

    DRAFTER = auto()
    SHORT_MATCH = auto()
    LONG_MATCH = auto()


class NgramDrafts(list[int]):
    """Drafts from an n-gram match, which remember how long the match was."""

    source: Source


@dataclass
class Acceptance:
    """A sequence's recent counts of the drafts from one source."""

    prior: float  # The chance that a draft is accepted, before any has been tried.
    accepted: float = 0.0
    tried: float = 0.0

    def note(self, accepted: int, drafted: int) -> None:
        """Count one step's drafts. Those after the first rejection were never tested."""
        self.accepted = ACCEPTANCE_DECAY * self.accepted + accepted
        self.tried = ACCEPTANCE_DECAY * self.tried + min(accepted + 1, drafted)

    def next_chance(self) -> float:
        """Let the counts decay a little, and estimate the probability that the next draft is accepted."""
        self.accepted *= IDLE_DECAY
        self.tried *= IDLE_DECAY
        return (self.accepted + PRIOR_WEIGHT * self.prior) / (self.tried + PRIOR_WEIGHT)


class Speculator:
    """Decides before each step whether to draft, and how many tokens. This affects speed, never output.

    Without a drafter, the drafts come from n-grams, and are verified in the step that is about to be planned.
    A drafter runs at the end of that step, and its drafts are verified in the next. Where a sequence is
    quoting its own text, n-grams give longer drafts for nothing, so they then take the drafter's place.
    """

    def __init__(self, drafter: DrafterSpec | None, max_drafts: int, is_fixed: bool) -> None:
        """With `is_fixed`, the draft length is always `max_drafts`, whatever the measurements."""
        self.drafter = drafter
        self.max_drafts = max_drafts
        self.is_fixed = is_fixed
        self.prior = drafter.prior if drafter else ngram.LONG_MATCH_PRIOR
        self.times = StepTimes()  # Of the model's own pass.
        self.pass_seconds = 0.0  # What one of the drafter's passes takes.
        self._pass_counts = [len(drafter.passes(it)) if drafter else 0 for it in range(1 + max_drafts)]
        self._records: WeakKeyDictionary[Sequence, dict[Source, Acceptance]] = WeakKeyDictionary()
        self._search_credit = MAX_SEARCH_CREDIT
        self._failures = 0

    def prepare(self, scheduler: Scheduler, budget: int, may_draft: bool = True) -> DraftOrder | None:
        """Give the running sequences their n-gram drafts, or return what the drafter is to do in the step."""
        count = max(1, math.ceil(len(scheduler.running) / scheduler.stages))  # In one step.
        max_drafts = min(self.max_drafts, budget // count - 1)
        is_wanted = may_draft and max_drafts > 0 and (self.is_fixed or self._has_slack(count))
        proposals = 0
        if is_wanted and self._may_search(max_drafts):
            started = time.perf_counter()
            proposals = self._propose_ngrams(scheduler, max_drafts, count)
            self._search_credit -= time.perf_counter() - started
        if self.drafter is None:
            return None
        needs_drafter = is_wanted and proposals < count
        return DraftOrder(
            self.drafter, self._drafter_length(scheduler, max_drafts, count) if needs_drafter else 0
        )

    def learn(self, step: Step, result: StepResult) -> None:
        """Update the times and the acceptance counts from a committed step."""
        self._failures = 0
        accepted = 0
        if step.plan.draft_counts:
            for chunk in step.chunks:
                if chunk.drafts and not chunk.is_void:
                    self.note(chunk.seq, chunk.drafts, chunk.accepted)
                    accepted += chunk.accepted
        if not step.chunks or not result.seconds:
            return
        seconds, *draft_seconds = result.seconds
        self.times.record(step.plan.num_tokens, seconds)
        earned = seconds * (SEARCH_SHARE + accepted / step.plan.num_tokens)
        self._search_credit = min(self._search_credit + earned, MAX_SEARCH_CREDIT)
        drafting = step.plan.drafting
        only_decodes = step.plan.num_rows == step.plan.num_tokens
        if drafting and drafting.length and only_decodes and not drafting.catch_up:
            per_pass = sum(draft_seconds) / self._pass_counts[drafting.length]
            self.pass_seconds = smoothed(self.pass_seconds, per_pass)

    def gives_up_after(self, failure: Failure) -> bool:
        """Count a step that failed in the drafter's passes, and return whether to turn speculation off.

        An unsharded drafter's NaN cannot have come from another rank, so trying again would only repeat it.
        """
        self._failures += 1
        is_own_nan = failure.kind is FailureKind.NAN and not (self.drafter and self.drafter.is_sharded)
        return is_own_nan or self._failures >= MAX_FAILURES

    def note(self, seq: Sequence, drafts: list[int], accepted: int) -> None:
        """Count how many of a sequence's drafts a step has accepted."""
        source = drafts.source if isinstance(drafts, NgramDrafts) else Source.DRAFTER
        self._record(seq, source).note(accepted, len(drafts))

    def _record(self, seq: Sequence, source: Source) -> Acceptance:
        records = self._records.get(seq)
        if records is None:
            records = self._records[seq] = {
                Source.DRAFTER: Acceptance(self.prior),
                Source.SHORT_MATCH: Acceptance(ngram.SHORT_MATCH_PRIOR),
                Source.LONG_MATCH: Acceptance(ngram.LONG_MATCH_PRIOR),
            }
        return records[source]

    def _may_search(self, max_drafts: int) -> bool:
        if self.is_fixed:
            return self.drafter is None
        return self._search_credit > 0 and (self.drafter is None or max_drafts >= ngram.LONG_MATCH_DRAFTS)

    def _has_slack(self, count: int) -> bool:
        """Whether a step of `count` decodes is memory-bound enough for drafts to pay.

        Once a step is compute-bound, even a draft that is sure to be accepted costs as much as decoding it.
        """
        slowdown = self.times.predict(2 * count) / self.times.predict(count)
        return slowdown * MIN_SPEEDUP < 1 + self.prior

    def _drafter_length(self, scheduler: Scheduler, max_drafts: int, count: int) -> int:
        if self.is_fixed:
            return max_drafts
        rates = [
            self._record(seq, Source.DRAFTER).next_chance()
            for seq in islice(scheduler.running.values(), count)
        ]
        length = self._best_length(
            [(rate, max_drafts) for rate in rates or [self.prior]], count, has_passes=True
        )
        if not length:
            self.pass_seconds *= IDLE_PASS_DECAY
        return length

    def _propose_ngrams(self, scheduler: Scheduler, max_drafts: int, count: int) -> int:
        """Give drafts to the sequences that have a match worth verifying, and return how many they are."""
        offers: dict[Sequence, NgramDrafts] = {}
        for seq in scheduler.running.values():
            drafts = NgramDrafts(self._search(seq, is_pipelined=scheduler.stages > 1))
            is_long = len(drafts) >= ngram.LONG_MATCH_DRAFTS
            drafts.source = Source.LONG_MATCH if is_long else Source.SHORT_MATCH
            del drafts[max(0, min(max_drafts, seq.request.max_len - len(seq.tokens) - 1)) :]
            # It takes a drafter's place only if the two agree on how to start.
            if drafts and (self.drafter is None or (is_long and seq.drafts[:1] in ([], drafts[:1]))):
                offers[seq] = drafts
        length = max_drafts
        if not self.is_fixed:
            chances = [(self._record(seq, it.source).next_chance(), len(it)) for seq, it in offers.items()]
            length = self._best_length(chances, count, has_passes=False)
        if not length:
            return 0
        for seq, drafts in offers.items():
            del drafts[length:]
            if seq.pending:
                seq.later_drafts = drafts
            else:
                seq.drafts = drafts
                seq.drafted = min(seq.drafted, len(seq.tokens))  # A draft model's own drafts are dropped.
        return len(offers)

    def _search(self, seq: Sequence, is_pipelined: bool) -> list[int]:
        """Return the n-gram drafts for a sequence's next chunk, if that chunk can have any."""
        if seq.pending:
            if is_pipelined or self.drafter:
                return []
            return ngram.continuation(seq.tokens + array("i", seq.pending.drafts), unknown=1)
        is_decoding = seq.request.prompt_len < len(seq.tokens) == seq.planned + 1
        # Grammar masks cover only the drafts that a sequence had when it asked for them.
        return ngram.continuation(seq.tokens) if is_decoding and not seq.has_asked_for_masks else []

    def _best_length(self, chances: list[tuple[float, int]], count: int, has_passes: bool) -> int:
        """The draft length that gives the most tokens a second, or 0 if none is worthwhile.

        `chances` has the acceptance rate and the most drafts of each sequence that could have any.
        """
        if not chances:
            return 0
        pass_seconds = self.pass_seconds if has_passes else 0.0
        best_length = 0
        best_rate = MIN_SPEEDUP * count / (self.times.predict(count) + self._pass_counts[0] * pass_seconds)
        step_tokens = count
        expected_tokens = float(count)
        for length in range(1, max(offer for _, offer in chances) + 1):
            reaching = [chance**length for chance, offer in chances if offer >= length]
            step_tokens += len(reaching)
            expected_tokens += sum(reaching)
            seconds = self.times.predict(step_tokens) + self._pass_counts[length] * pass_seconds
            if expected_tokens / seconds > best_rate:
                best_length = length
                best_rate = expected_tokens / seconds
        return best_length
