"""Spend one step's token budget: on decoding first, then on prompts, then on newcomers, then on drafts."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice

from tp_engine.scheduler.queues import Queues
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Chunk

# Of the budget, which suits the device: the tokens that take as long to compute as the weights do to read.
STEP_OVERHEAD = 1 / 32


class CannotPlanAhead(Exception):
    """The next step depends on how the step in flight ends."""


class StepBuilder:
    """Chooses the chunks of one step. It admits, preempts and allocates, but marks no token as planned."""

    def __init__(
        self, queues: Queues, budget: int, *, chunking: bool, only: Collection[int] | None, ahead: bool
    ) -> None:
        """`only` restricts the step to these sequences. `ahead` says that another step is in flight."""
        self.queues = queues
        self.tables = queues.tables
        self.limits = queues.tables.limits
        self.budget = budget
        self.chunking = chunking
        self.only = only
        self.ahead = ahead

        self.chunks: list[Chunk] = []
        self.left = budget
        self.admitted: list[Sequence] = []
        self.awaiting_masks: list[Sequence] = []  # Would have been admitted, had their grammars been ready.
        self.must_preempt = (
            False  # A waiting sequence is owed a place, which a step planned ahead cannot make.
        )
        self._is_short_of_pages = False

    def build(self) -> None:
        prefilling = self._add_decodes()
        self._add_prompts(prefilling)
        self._add_drafts()

    def _add_prompts(self, prefilling: list[Sequence]) -> None:
        if prefilling and prefilling[0].remaining > self.left:
            prefilling = self._let_short_prompts_pass(prefilling)
        for seq in prefilling:
            self._add_prefill(seq)
        self._admit(self._candidates())

    def _add_drafts(self) -> None:
        for chunk in self.chunks:
            if chunk.drafts:
                count = self.tables.grow_for_drafts(chunk.seq, min(self.left, len(chunk.drafts)))
                del chunk.drafts[count:]
                self.left -= count

    def _add_decodes(self) -> list[Sequence]:
        """Add each sequence that has one token to compute, and return those that have more."""
        prefilling = []
        running = self.queues.running
        for seq in self._allowed():
            start = seq.planned
            known = len(seq.tokens)
            if start + 1 < known:
                prefilling.append(seq)
                continue
            if start == known:  # Its next token is being sampled.
                if seq.has_slow_masks:
                    continue
                if known + 1 >= seq.request.max_len or known == self.limits.long_rope_after:
                    continue
            if not self.left or (seq.has_grammar and not seq.masks):
                continue
            if start < seq.capacity or self._make_room(seq, start + 1):
                self.chunks.append(Chunk(seq, start, start + 1, seq.drafts))
                self.left -= 1
        return [seq for seq in prefilling if seq.id in running]

    def _allowed(self) -> list[Sequence]:
        """The running sequences that this step may hold."""
        running = self.queues.running.values()
        if self.only is None:
            return list(running)
        return [seq for seq in running if seq.id in self.only]

    def _let_short_prompts_pass(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Offer half of the budget to prompts at most half as long as the oldest. Return those not served."""
        oldest, *others = prefilling
        kept = (self.left + 1) // 2
        self.left -= kept
        shortest = min(seq.remaining for seq in prefilling)
        strangers = (seq for seq in self._candidates() if seq.group != oldest.group)
        self._admit(strangers, longest=shortest // 2)
        passing = [seq for seq in others if seq.remaining <= oldest.remaining // 2]
        for seq in sorted(passing, key=lambda seq: seq.remaining):
            self._add_prefill(seq)
        self.left += kept
        served = {chunk.seq for chunk in self.chunks}
        return [seq for seq in prefilling if seq not in served and seq.id in self.queues.running]

    def _add_prefill(self, seq: Sequence) -> None:
        end = min(len(seq.tokens), seq.planned + self.left)
        if self.left and self._make_room(seq, end):
            self.chunks.append(Chunk(seq, seq.planned, end, seq.drafts))
            self.left -= end - seq.planned

    def _make_room(self, seq: Sequence, tokens: int) -> bool:
        """Give a sequence its pages, at others' cost if need be. False if it is itself preempted."""
        while seq.id in self.queues.running:
            if self.tables.can_grow(seq, tokens):
                self.tables.grow(seq, tokens)
                return True
            if self.ahead:
                raise CannotPlanAhead
            self._is_short_of_pages = True
            self._preempt()
        return False

    def _preempt(self) -> None:
        victim = self.queues.next_to_give_way()
        self.queues.preempt(victim)
        self.left += sum(chunk.end - chunk.start for chunk in self.chunks if chunk.seq is victim)
        self.chunks = [chunk for chunk in self.chunks if chunk.seq is not victim]

    def _candidates(self) -> Iterable[Sequence]:
        waiting = self.queues.waiting
        if not waiting:
            return ()
        if self.only is not None:
            return [waiting[id] for id in self.only if id in waiting]
        return self.queues.candidates(self.limits.max_batch_size)

    def _admit(self, candidates: Iterable[Sequence], longest: int | None = None) -> None:
        """Start candidates in order until one does not fit. Pass over any with over `longest` to do."""
        if not self._is_open() and not self._may_displace():
            return
        for seq in candidates:
            if not self._is_open() and not self._is_owed_a_place(seq):
                return
            hit = self._hit_if_ready(seq)
            if hit is None:
                continue
            remaining = len(seq.tokens) - hit * self.limits.page_size
            if longest is not None and remaining > longest:
                continue
            if not self.chunking and self.left < remaining <= self.budget:
                return
            if not self._make_place(seq, hit):
                return
            self.queues.admit(seq, hit)
            self.admitted.append(seq)
            if not seq.prompt.is_scored:
                seq.prompt.scorer = seq.id
            self._hashes_underway.update(self.tables.unpublished_hashes(seq))
            self._add_prefill(seq)

    def _hit_if_ready(self, seq: Sequence) -> int | None:
        """The sequence's prefix hit, or None if it has something to wait for."""
        if seq.has_grammar and not seq.masks:
            self.awaiting_masks.append(seq)
            return None
        if not seq.prompt.is_scored and seq.prompt.scorer in self.queues.running:
            return None
        hit, next_hash = self.tables.find_hit(seq)
        if self.only is None and next_hash in self._hashes_underway:  # In a step or two it will hit more.
            return None
        return hit

    def _make_place(self, seq: Sequence, hit: int) -> bool:
        """Say whether the sequence fits, after preempting any that hold more than their group's share."""
        running = self.queues.running.values()
        while not self._has_a_place() or not self.tables.can_admit(seq, hit, running):
            if not self._is_owed_a_place(seq):
                return False
            if self.ahead:
                self.must_preempt = True
                return False
            self._preempt()
        return True

    def _is_open(self) -> bool:
        """Whether any sequence may join. After a preemption, the pages would only be taken back again."""
        return self._has_a_place() and not self._is_short_of_pages

    def _has_a_place(self) -> bool:
        return self.left > 0 and len(self.queues.running) < self.limits.max_batch_size

    def _may_displace(self) -> bool:
        if self.tables.reserve or self.only is not None or self.queues.is_shared_evenly:
            return False
        # Once prompts have taken the budget, the next step has more. Once decoding has, none will.
        return self.left > 0 or len(self.chunks) == self.budget

    def _is_owed_a_place(self, seq: Sequence) -> bool:
        return self._may_displace() and self.queues.is_owed_a_place(seq)

    @cached_property
    def _hashes_underway(self) -> set[bytes]:
        running = self.queues.running.values()
        return {page_hash for seq in running for page_hash in self.tables.unpublished_hashes(seq)}


class MicroBatchBuilder(StepBuilder):
    """Takes one share of the work at hand, and leaves the rest to the steps that follow it down the stages.

    A token is sampled on the last stage and embedded on the first, so a step never carries one over.
    """

    def __init__(
        self,
        queues: Queues,
        budget: int,
        shares: int,
        *,
        chunking: bool,
        only: Collection[int] | None,
        ahead: bool,
    ) -> None:
        super().__init__(queues, budget, chunking=chunking, only=only, ahead=ahead)
        self.shares = shares

    def _allowed(self) -> list[Sequence]:
        """A sequence whose next token is being sampled sits this step out."""
        return [seq for seq in super()._allowed() if seq.remaining]

    def _add_decodes(self) -> list[Sequence]:
        prefilling = super()._add_decodes()
        share = math.ceil((len(self.queues.running) - len(prefilling)) / self.shares)
        self.left += len(self.chunks[share:])
        del self.chunks[share:]
        return prefilling

    def _add_prompts(self, prefilling: list[Sequence]) -> None:
        may_cut = self.chunking and self.shares > 1
        held_back = max(0, self.left - self._prompt_share()) if may_cut else 0
        self.left -= held_back
        super()._add_prompts(prefilling)
        self.left += held_back

    def _prompt_share(self) -> int:
        """The prompt tokens in a step that waste least.

        Each step costs an overhead, and the pipeline takes a step for each later stage to fill. So the waste
        is overhead * backlog / tokens + (shares - 1) * tokens.
        """
        waiting = islice(self.queues.waiting.values(), self.limits.max_batch_size)
        backlog = sum(len(seq.tokens) - seq.computed for seq in (*self.queues.running.values(), *waiting))
        overhead = self.limits.max_num_tokens * STEP_OVERHEAD
        return math.ceil(max(overhead, math.sqrt(overhead * backlog / (self.shares - 1))))
