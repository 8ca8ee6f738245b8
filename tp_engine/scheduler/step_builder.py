"""The scheduling policy for one step: chunked prefill, admission and preemption.

The token budget goes first to decodes, then to running prefills, then to waiting sequences, and last to draft
tokens. Preemption is by recomputation, as in vLLM: the victim frees its pages and waits to be admitted again.
"""

import math
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice

from tp_engine.kv_cache.coordinator import Hit
from tp_engine.scheduler.images import ImageScheduler
from tp_engine.scheduler.queues import Queues
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import CannotPlanAhead, Chunk

# A step's fixed cost, as a fraction of the token budget: the tokens that take as long to compute as the
# weights take to read. The budget is chosen to suit the device, so one fraction serves all.
STEP_OVERHEAD = 1 / 32


class StepBuilder:
    """Chooses the chunks of one step.

    It admits and preempts sequences and allocates their pages. It does not advance `Sequence.planned`, which
    `pack` does.
    """

    def __init__(
        self,
        queues: Queues,
        budget: int,
        *,
        chunking: bool,
        only: Collection[int] | None,
        ahead: bool,
        images: ImageScheduler | None = None,
    ) -> None:
        """`only` restricts the step to these sequences. `ahead` says that another step is in flight."""
        self.queues = queues
        self.caches = queues.caches
        self.limits = queues.caches.limits
        self.budget = budget
        self.chunking = chunking
        self.only = only
        self.ahead = ahead
        self.images = images

        self.chunks: list[Chunk] = []
        self.left = budget  # The budget that is not yet spent. An image that cannot be cut may overdraw it.
        self.admitted: list[Sequence] = []
        self.awaiting_masks: list[Sequence] = []  # Would have been admitted, had their grammars been ready.
        # Set when fairness calls for a preemption, which must wait until no step is in flight.
        self.must_preempt = False
        self._is_short_of_pages = False

    def build(self) -> None:
        """Fill `chunks`, spending the budget in order of priority."""
        if self.images:
            self.images.begin_step()
        prefilling = self._add_decodes()
        self._add_prompts(prefilling)
        self._add_drafts()

    def _add_prompts(self, prefilling: list[Sequence]) -> None:
        """Continue the running prefills, and then admit waiting sequences."""
        if prefilling and prefilling[0].remaining > self.left and not self.limits.needs_whole_prompts:
            prefilling = self._let_short_prompts_pass(prefilling)
        for seq in prefilling:
            self._add_prefill(seq)
        self._admit(self._candidates())

    def _add_drafts(self) -> None:
        """Trim each chunk's drafts to what the remaining budget and the free pages allow."""
        for chunk in self.chunks:
            if chunk.drafts:
                count = self.caches.grow_for_drafts(chunk, min(self.left, len(chunk.drafts)))
                del chunk.drafts[count:]
                self.left -= count

    def _add_decodes(self) -> list[Sequence]:
        """Schedule each sequence that has one token to compute, and return those still in prefill."""
        prefilling = []
        running = self.queues.running
        for seq in self._allowed():
            start = seq.planned
            known = len(seq.tokens)
            if start + 1 < known or start < seq.images_end:
                prefilling.append(seq)
                continue
            drafts = seq.drafts
            unsettled = 0
            if seq.pending:
                # Async scheduling: a step in flight is sampling. Plan as if it will accept all its drafts.
                drafts = seq.later_drafts
                unsettled = len(seq.pending.drafts)
                start += unsettled
                if seq.has_slow_masks or start + 1 >= seq.request.max_len or start >= seq.rope_limit:
                    continue
            if not self.left or (seq.has_grammar and not seq.masks):
                continue
            if start < seq.capacity or self._allocate_or_preempt(seq, start + 1):
                self.chunks.append(Chunk(seq, start, start + 1, drafts, unsettled))
                self.left -= 1
        return [seq for seq in prefilling if seq.id in running]

    def _allowed(self) -> list[Sequence]:
        """The running sequences that this step may hold."""
        running = self.queues.running.values()
        if self.only is None:
            return list(running)
        return [seq for seq in running if seq.id in self.only]

    def _let_short_prompts_pass(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Keep a long prefill from blocking short ones, and return the prefills that are still unscheduled.

        Half of the budget is offered to prompts that are at most half as long as the oldest.
        """
        oldest, *others = prefilling
        kept = (self.left + 1) // 2
        self.left -= kept
        shortest = min(seq.remaining for seq in prefilling)
        other_groups = (seq for seq in self._candidates() if seq.group != oldest.group)
        self._admit(other_groups, longest=shortest // 2)
        passing = [seq for seq in others if seq.remaining <= oldest.remaining // 2]
        for seq in sorted(passing, key=lambda seq: seq.remaining):
            self._add_prefill(seq)
        self.left += kept
        served = {chunk.seq for chunk in self.chunks}
        return [seq for seq in prefilling if seq not in served and seq.id in self.queues.running]

    def _add_prefill(self, seq: Sequence) -> None:
        """Chunked prefill: schedule as much of the sequence's remaining tokens as the budget allows."""
        if self.limits.needs_whole_prompts and seq.remaining > self.left:
            if self.chunks:
                return
            self.left = seq.remaining  # Fault recovery cut the budget below this prompt, so it runs alone.
        if self.left <= 0:
            return
        end = min(len(seq.tokens), seq.planned + self.left)
        if self.images and seq.planned < seq.images_end and seq.id in self.queues.running:
            capacity = self.limits.max_num_tokens - sum(it.end - it.start for it in self.chunks)
            end, spent = self.images.reach(seq, self.left, capacity, self._allowed)
            self.left -= spent
        if end > seq.planned and self._allocate_or_preempt(seq, end):
            self.chunks.append(Chunk(seq, seq.planned, end, seq.drafts))
            self.left -= end - seq.planned

    def _allocate_or_preempt(self, seq: Sequence, tokens: int) -> bool:
        """Allocate pages for the first `tokens` positions, preempting sequences until enough are free.

        Return False if this sequence is itself preempted.
        """
        while seq.id in self.queues.running:
            if self.caches.allocate(seq, tokens):
                return True
            if self.ahead:
                raise CannotPlanAhead
            self._is_short_of_pages = True
            self._preempt()
        return False

    def _preempt(self) -> None:
        """Preempt one running sequence, and take back any budget that this step had given it."""
        victim = self.queues.preemption_victim()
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
        """Admit waiting sequences in order until one does not fit.

        Any with more than `longest` tokens to compute is skipped.
        """
        running = self.queues.running
        if not self._is_open() and not self._may_preempt_for_fairness():
            return
        for seq in candidates:
            if not self._is_open() and not self._may_preempt_for(seq):
                return

            # Skip a sequence that is not ready, without holding up those behind it.
            if seq.has_grammar and not seq.masks:
                self.awaiting_masks.append(seq)
                continue
            if not seq.prompt.is_scored and seq.prompt.scorer in running:
                continue  # A sibling is computing the prompt logprobs.
            hit = self.caches.find_hit(seq)
            if self.only is None and hit.next_hash in self._hashes_in_progress:
                continue  # A running sequence is computing more of its prefix.
            remaining = len(seq.tokens) - hit.pages * self.limits.page_size
            if longest is not None and remaining > longest:
                continue

            # Stop at a sequence that does not fit, unless fairness preempts others for it.
            if not self.chunking and self.left < remaining <= self.budget:
                return
            if not self._make_room(seq, hit):
                return

            self.queues.admit(seq, hit)
            self.admitted.append(seq)
            if not seq.prompt.is_scored:
                seq.prompt.scorer = seq.id
            self._hashes_in_progress.update(self.caches.uncached_hashes(seq))
            self._add_prefill(seq)

    def _make_room(self, seq: Sequence, hit: Hit) -> bool:
        """Return whether the sequence fits, after any preemptions that fairness calls for."""
        running = self.queues.running.values()
        while not self._has_batch_room() or not self.caches.can_admit(seq, hit, running):
            if not self._may_preempt_for(seq):
                return False
            if self.ahead:
                self.must_preempt = True
                return False
            self._preempt()
        return True

    def _is_open(self) -> bool:
        """Whether the step may admit new sequences.

        It may not once it has run out of pages, since a new sequence would only be preempted again.
        """
        return self._has_batch_room() and not self._is_short_of_pages

    def _has_batch_room(self) -> bool:
        return self.left > 0 and len(self.queues.running) < self.limits.max_batch_size

    def _may_preempt_for_fairness(self) -> bool:
        """Whether this step may preempt a running sequence for the sake of fairness."""
        if self.caches.policy.reserve or self.only is not None or self.queues.is_shared_evenly:
            return False
        # If prefills used up the budget, a later step will have room. If decodes did, none will.
        return self.left > 0 or len(self.chunks) == self.budget

    def _may_preempt_for(self, seq: Sequence) -> bool:
        return self._may_preempt_for_fairness() and self.queues.is_below_fair_share(seq)

    @cached_property
    def _hashes_in_progress(self) -> set[bytes]:
        """The prefix hashes of the pages that running sequences are about to compute."""
        running = self.queues.running.values()
        return {page_hash for seq in running for page_hash in self.caches.uncached_hashes(seq)}


class MicroBatchBuilder(StepBuilder):
    """Builds one micro-batch for pipeline parallelism, and leaves the rest of the work to later steps.

    All stages are busy only while as many steps of similar size are in flight. A token is sampled on the last
    stage and embedded on the first, so a step never takes its input from a step in flight.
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
        images: ImageScheduler | None = None,
    ) -> None:
        super().__init__(queues, budget, chunking=chunking, only=only, ahead=ahead, images=images)
        self.shares = shares

    def _allowed(self) -> list[Sequence]:
        """The running sequences, except those whose next token is still being sampled."""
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
        """The number of prefill tokens per micro-batch that wastes the least time.

        Each step has a fixed overhead, and the pipeline's bubble is one step for each later stage. So the
        waste is overhead * backlog / tokens + (shares - 1) * tokens.
        """
        waiting = islice(self.queues.waiting.values(), self.limits.max_batch_size)
        backlog = sum(len(seq.tokens) - seq.computed for seq in (*self.queues.running.values(), *waiting))
        overhead = self.limits.max_num_tokens * STEP_OVERHEAD
        return math.ceil(max(overhead, math.sqrt(overhead * backlog / (self.shares - 1))))
