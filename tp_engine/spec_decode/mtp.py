"""Multi-token prediction (MTP): drafting with the model's own draft layer, which runs on every rank.

The MTP layer has its own KV in each of the model's pages. So that every committed page holds that KV, a pass
of the layer follows each step, and the step commits only if that pass succeeds too. The pass also makes each
sequence's first draft.
"""

import time
from dataclasses import dataclass
from random import Random

from tp_engine.engine.ranks import Ranks
from tp_engine.messages import Failure, Injection, SamplingBatch, StepPlan, StepResult
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Step, as_int32, count_accepted, rope_positions, table_changes
from tp_engine.spec_decode.policy import MAX_FAILURES, Speculator
from tp_engine.spec_decode.proposers import smoothed

# The share of --inject_fault's random faults that go into the MTP pass instead of the model's.
SHARE_OF_RANDOM_FAULTS = 0.25


@dataclass(frozen=True)
class Draft:
    """A sequence's latest draft."""

    token: int
    index: int  # The index, in the MTP layer's latest pass, of the hidden state that it was sampled from.


class DraftLayer:
    """The MTP proposer. Each draft after the first takes one more pass, from the previous hidden state."""

    prior = 0.75

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.token_seconds = 0.0
        self.latest_drafts: dict[Sequence, Draft] = {}  # Valid only until the ranks run anything else.
        self._step = 0

    def offer(self, seq: Sequence, max_drafts: int) -> int:
        return max_drafts if seq in self.latest_drafts else 0

    def propose(self, lengths: dict[Sequence, int], scheduler: Scheduler) -> list[Failure]:
        lengths = {seq: scheduler.caches.grow_for_drafts(seq, length) for seq, length in lengths.items()}
        for seq, length in lengths.items():
            seq.drafts = [self.latest_drafts[seq].token] if length else []
        failures: list[Failure] = []
        while not failures and (unfinished := [seq for seq in lengths if len(seq.drafts) < lengths[seq]]):
            failures = self._draft_once(sorted(unfinished, key=lambda seq: seq.tables[0]))
        self.latest_drafts = {}
        return failures

    def learn(self, step: Step, result: StepResult) -> None:
        """Do nothing, because `follow` has already seen the step."""

    def follow(self, step: Step, result: StepResult, injection: Injection | None) -> list[Failure]:
        """Run the MTP layer over the tokens of a step that has succeeded and is not yet committed."""
        next_tokens: list[int] = []
        indices = {}  # The index of the last accepted token, for each sequence that is to get a draft.
        for chunk in step.chunks:
            seq = chunk.seq
            next_tokens += seq.tokens[chunk.start + 1 : chunk.end + 1]
            if chunk.end < len(seq.tokens):
                continue
            sampled = result.tokens[seq.pending_row : seq.pending_row + 1 + len(chunk.drafts)]
            if step.plan.guess:
                indices[seq] = len(next_tokens) + count_accepted(chunk.drafts, sampled)
            next_tokens += sampled
        self._step = step.plan.step
        plan = StepPlan(
            token_ids=as_int32(next_tokens),
            query_lens=step.plan.query_lens,
            context_lens=step.plan.context_lens,
            tables=step.plan.tables._replace(changes=[]),
            rows=as_int32(list(indices.values())),
            rope_positions=step.plan.rope_positions,
            draft_from=as_int32(list(range(len(next_tokens)))),
            injection=injection,
            step=self._step,
        )
        return self._run(plan, indices)

    def _draft_once(self, unfinished: list[Sequence]) -> list[Failure]:
        """Run one pass, which adds a draft to each of these sequences."""
        started = time.perf_counter()
        indices = {seq: index for index, seq in enumerate(unfinished)}
        plan = StepPlan(
            token_ids=as_int32([seq.drafts[-1] for seq in unfinished]),
            query_lens=as_int32([1] * len(unfinished)),
            context_lens=as_int32([seq.computed + len(seq.drafts) for seq in unfinished]),
            tables=table_changes(unfinished),
            rows=as_int32(list(indices.values())),
            draft_from=as_int32([self.latest_drafts[seq].index for seq in unfinished]),
            step=self._step,
        )
        plan.rope_positions = rope_positions(plan, unfinished)
        if failures := self._run(plan, indices):
            return failures
        for seq in unfinished:
            seq.drafts.append(self.latest_drafts[seq].token)
        self.token_seconds = smoothed(self.token_seconds, time.perf_counter() - started)
        return []

    def _run(self, plan: StepPlan, indices: dict[Sequence, int]) -> list[Failure]:
        """Run a pass, and sample a draft at each of `indices` with the target model's noise."""
        self.ranks.launch(plan, SamplingBatch(b"".join(seq.settings for seq in indices), {}))
        outcome = self.ranks.collect()
        if not isinstance(outcome, StepResult):
            return outcome
        drawn = zip(indices.items(), outcome.tokens, strict=True)
        self.latest_drafts = {seq: Draft(token, index) for (seq, index), token in drawn}
        return []


class DraftLayerSpeculator(Speculator):
    """The speculator for MTP. It runs the MTP layer after every step, even if no drafts are wanted."""

    def __init__(self, ranks: Ranks, max_drafts: int, is_fixed: bool) -> None:
        self.layer = DraftLayer(ranks)
        super().__init__(self.layer, max_drafts, is_fixed)
        self._layer_number = len(ranks.runner.shard.arch.layers)
        self._injection: Injection | None = None
        self._failed_passes = 0  # In a row.

    def begin(self, step: Step) -> None:
        super().begin(step)
        self.layer.latest_drafts = {}
        self._injection = None
        if step.chunks and self._takes_the_fault(step.plan):
            self._injection = step.plan.injection
            step.plan.injection = None

    def follow(self, step: Step, result: StepResult) -> list[Failure]:
        if not step.chunks:
            return []
        failures = self.layer.follow(step, result, self._injection)
        self._failed_passes = self._failed_passes + 1 if failures else 0
        self.is_broken = self._failed_passes >= MAX_FAILURES
        return failures

    def _takes_the_fault(self, plan: StepPlan) -> bool:
        """Whether the step's injected fault belongs in the MTP pass."""
        if plan.injection is None:
            return False
        fault = plan.injection.fault
        if fault.layer is not None:
            return fault.layer == self._layer_number
        is_anywhere = fault.rate is not None and fault.collective is None
        return is_anywhere and Random(plan.step).random() < SHARE_OF_RANDOM_FAULTS
