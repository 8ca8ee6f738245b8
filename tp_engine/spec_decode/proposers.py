"""The n-gram, Medusa and draft model proposers. The MTP proposer is in `mtp.py`.

A wrong draft costs time, and can never change the output.
"""

import time
from array import array
from types import MappingProxyType
from typing import Protocol
from weakref import WeakKeyDictionary

from tp_engine.messages import INT32_BYTES, BlockTables, Failure, SamplingBatch, StepPlan, StepResult
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Step, as_int32
from tp_engine.worker.model_runner import ModelRunner


def smoothed(known: float, seconds: float) -> float:
    """Update a moving average of a time. Noise only adds time, so a faster measurement has more weight."""
    if not known:
        return seconds
    weight = 0.5 if seconds < known else 0.1
    return known + weight * (min(seconds, 2 * known) - known)


class Proposer(Protocol):
    """A source of draft tokens."""

    prior: float  # The chance that a draft is accepted, before any has been tried.
    token_seconds: float  # What each further draft costs to make.

    def offer(self, seq: Sequence, max_drafts: int) -> int:
        """Return how many tokens it could draft for this sequence, within the limit. This must be cheap."""

    def propose(self, lengths: dict[Sequence, int], scheduler: Scheduler) -> list[Failure]:
        """Set each sequence's drafts, to at most what was offered."""

    def learn(self, step: Step, result: StepResult) -> None:
        """Observe a step that has committed."""


class ReadyDrafts:
    """The base of the proposers whose drafts are ready before `propose`, and so take no forward pass."""

    token_seconds = 0.0

    def __init__(self) -> None:
        self.ready: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()

    def propose(self, lengths: dict[Sequence, int], scheduler: Scheduler) -> list[Failure]:
        for seq, length in lengths.items():
            seq.drafts = self.ready[seq][:length]
        return []

    def learn(self, step: Step, result: StepResult) -> None:
        """Do nothing, unless a subclass takes its drafts from a step's result."""


class Ngram(ReadyDrafts):
    """Prompt lookup: find where the last few tokens occurred before, and propose what followed them."""

    prior = 0.6
    # The most drafts for each length of match. A short match is weak evidence of a long quotation.
    MAX_DRAFTS = MappingProxyType({2: 2, 3: 4, 4: 8, 8: 15})

    def offer(self, seq: Sequence, max_drafts: int) -> int:
        text = seq.tokens.tobytes()
        start = 0
        length = 0
        for matched, match_limit in self.MAX_DRAFTS.items():
            position = _last_earlier_match(text, matched)
            if position is None:
                break
            start = position + matched
            length = min(max_drafts, match_limit)
        if length:
            following = seq.tokens[start : start + length].tolist()
            # A match near the end means that the text is looping, so the drafts repeat the loop.
            self.ready[seq] = (following * length)[:length]
        return length


def _last_earlier_match(text: bytes, tokens: int) -> int | None:
    """The position at which the text's last `tokens` tokens occurred before."""
    ending = text[-INT32_BYTES * tokens :]
    search_end = len(text) - 1
    while (offset := text.rfind(ending, 0, search_end)) >= 0:
        if offset % INT32_BYTES == 0:
            return offset // INT32_BYTES
        search_end = offset + len(ending) - 1  # The bytes matched across token edges.
    return None


class Medusa(ReadyDrafts):
    """The Medusa proposer.

    Extra heads draft the tokens after each sampled one, in the step that samples it.
    """

    prior = 0.5

    def offer(self, seq: Sequence, max_drafts: int) -> int:
        return min(max_drafts, len(self.ready.get(seq, ())))

    def learn(self, step: Step, result: StepResult) -> None:
        for chunk in step.chunks:
            seq = chunk.seq
            self.ready.pop(seq, None)
            has_sampled = seq.pending_row >= 0 and seq.planned == seq.computed
            if result.guesses and has_sampled and not seq.is_over:
                # The row that counts is that of the last accepted token.
                self.ready[seq] = result.guesses[seq.pending_row + chunk.accepted_drafts]


class DraftModel:
    """The proposer that runs a small draft model, on the leader alone.

    Its KV cache uses the target's block tables, and is filled only when a sequence needs drafts.
    """

    prior = 0.65

    def __init__(self, runner: ModelRunner, vocab_size: int) -> None:
        """`vocab_size` is the target's.

        Two models with one tokenizer may pad their vocabularies differently.
        """
        self.runner = runner
        self.vocab_size = vocab_size
        self.token_seconds = 0.0

    def offer(self, seq: Sequence, max_drafts: int) -> int:
        return 0 if seq.request.spans else max_drafts

    def propose(self, lengths: dict[Sequence, int], scheduler: Scheduler) -> list[Failure]:
        lengths = {seq: scheduler.caches.grow_for_drafts(seq, length) for seq, length in lengths.items()}
        while unfinished := [seq for seq, length in lengths.items() if len(seq.drafts) < length]:
            if failure := self._draft_once(unfinished):
                for seq in lengths:
                    seq.drafted = 0
                return [failure]
        return []

    def learn(self, step: Step, result: StepResult) -> None:
        for chunk in step.chunks:
            chunk.seq.drafted = min(chunk.seq.drafted, chunk.seq.computed)

    def _draft_once(self, unfinished: list[Sequence]) -> Failure | None:
        """Run one forward of the draft model.

        Each sequence whose KV is then complete samples a draft, with the noise that the target model will
        use.
        """
        started = time.perf_counter()
        plan, caught_up = self._plan(unfinished)
        self.runner.launch(plan, SamplingBatch(b"".join(seq.settings for seq in caught_up), {}))
        result = self.runner.collect()
        if isinstance(result, Failure):
            return result
        for seq, token in zip(caught_up, result.tokens, strict=True):
            seq.drafts.append(min(token, self.vocab_size - 1))
        if plan.num_tokens == plan.num_sequences:
            self.token_seconds = smoothed(self.token_seconds, time.perf_counter() - started)
        return None

    def _plan(self, unfinished: list[Sequence]) -> tuple[StepPlan, list[Sequence]]:
        """Plan a step over the tokens that the draft model has not seen.

        Also return the sequences that sample in it.
        """
        token_ids: list[int] = []
        query_lens = []
        rows = []
        included = []
        caught_up = []
        for seq in unfinished:
            room = self.runner.limits.max_num_tokens - len(token_ids)
            if not room:
                break
            text = seq.tokens + array("i", seq.drafts)
            start = min(seq.drafted, len(text) - 1)
            seq.drafted = min(len(text), start + room)
            token_ids += text[start : seq.drafted]
            query_lens.append(seq.drafted - start)
            included.append(seq)
            if seq.drafted == len(text):
                rows.append(len(token_ids) - 1)
                caught_up.append(seq)
        plan = StepPlan(
            token_ids=as_int32(token_ids),
            query_lens=as_int32(query_lens),
            context_lens=as_int32([seq.drafted for seq in included]),
            tables=BlockTables.whole([seq.tables for seq in included]),
            rows=as_int32(rows),
        )
        return plan, caught_up
