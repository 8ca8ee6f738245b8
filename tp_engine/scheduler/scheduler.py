"""The scheduler: it plans a step within a token budget, and then commits it or rolls it back.

As in vLLM, there are no separate prefill and decode phases. Each step computes some of the tokens that a
sequence knows and has not yet computed. A sequence gains tokens, and the prefix cache gains pages, only at
commit.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.coordinator import CacheCoordinator
from tp_engine.kv_cache.managers import CachePolicy
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.record import PageRecord
from tp_engine.messages import NO_TOKEN_IS_ALLOWED, Finish, FinishReason, Progress, Stats, StepResult
from tp_engine.scheduler.drafting import DraftOrder, choose_drafting, pack_drafting
from tp_engine.scheduler.images import ImageScheduler
from tp_engine.scheduler.queues import Queues
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import CannotPlanAhead, Chunk, Step, count_accepted, pack, pack_pooling
from tp_engine.scheduler.step_builder import MicroBatchBuilder, StepBuilder


class Scheduler:
    """Schedules every unfinished sequence, and owns the pool of KV cache pages.

    A failed step is safe to retry, because no later step reads what it wrote.
    """

    def __init__(
        self,
        limits: Limits,
        pool: PagePool,
        stats: Stats,
        *,
        reuse: bool = True,
        chunking: bool = True,
        reserve: bool = False,
        stages: int = 1,
        host_state_slots: int = 0,
        record_memory: memoryview | None = None,
    ) -> None:
        """`reuse` turns on prefix caching, and `chunking` chunked prefill.

        With `reserve`, a request is admitted only when all the pages that it may need are guaranteed, so it
        is never preempted. With `record_memory`, the caches outlive this leader, and may hold an earlier
        one's pages.
        """
        self.limits = limits
        self.pool = pool
        self.stats = stats
        self.chunking = chunking and not limits.needs_whole_prompts
        reuse = reuse and not limits.needs_whole_prompts
        self.stages = stages  # Pipeline stages. The work is divided into this many micro-batches.
        self.caches = CacheCoordinator(limits, pool, CachePolicy(reuse, reserve), host_state_slots)
        self.record = None if record_memory is None else PageRecord(record_memory, self.caches, stats)
        self.queues = Queues(self.caches, stats, self.record)
        self.images = ImageScheduler(limits.vision, limits, stats) if limits.vision else None
        self.running = self.queues.running
        self.waiting = self.queues.waiting
        # Waiting sequences that the last plan skipped because their grammar masks were not ready.
        self.awaiting_masks: list[Sequence] = []
        # Prefix cache hits that are not yet reported to the front, in tokens, by request id.
        self._first_hits: dict[int, int] = {}
        self._has_new = False  # Whether a sequence has been admitted since the last step was planned.
        self._must_preempt = False

    def add(self, seq: Sequence) -> None:
        seq.apply_limits(self.limits)
        self.queues.add(seq)

    def remove(self, id: int) -> None:
        self.queues.remove(id)

    def take_over(self) -> None:
        """Rebuild the prefix cache from the record, and resume the requests that were running.

        It acts once, before the first step. The front has sent all the open requests by then.
        """
        if self.record is None or self.record.is_restored:
            return
        for seq, held in self.record.restore(self.waiting.values()).items():
            self.queues.resume(seq, held)
            self._has_new = True
            seq.is_new = False
            if not seq.prompt.is_scored:
                seq.prompt.scorer = seq.id
            if seq.has_grammar:
                self.awaiting_masks.append(seq)
        self.record.write_rows(self.running.values())
        if self.pool.changes:
            self.pool.changes.resend_all()

    def reset_prefix_cache(self, number: int) -> None:
        """Carry out the front's reset of this number, unless an earlier leader has done so."""
        if self.record is None or self.record.reset(number):
            self.caches.reset_prefix_cache()

    def plan(
        self,
        budget: int,
        only: Collection[int] | None = None,
        ahead: bool = False,
        is_retry: bool = False,
        draft_order: DraftOrder | None = None,
    ) -> Step | None:
        """Schedule the next step, of at most `budget` tokens, or return None if nothing can run now.

        `only` restricts the step to those request ids, and `ahead` says that another step is in flight. A
        retry is not split into micro-batches, so that it holds the requests that failed.
        """
        if ahead and self._must_preempt:
            return None
        if self.stages == 1:
            builder = StepBuilder(
                self.queues, budget, chunking=self.chunking, only=only, ahead=ahead, images=self.images
            )
        else:
            shares = 1 if is_retry else self.stages
            builder = MicroBatchBuilder(
                self.queues,
                budget,
                shares,
                chunking=self.chunking,
                only=only,
                ahead=ahead,
                images=self.images,
            )
        try:
            builder.build()
            self.caches.assign_states(builder.chunks, self.waiting.values())
        except CannotPlanAhead:
            return None
        finally:
            self._note_admissions(builder)
        if not builder.chunks and not (self.images and self.images.has_work):
            return None
        if draft_order:
            choose_drafting(builder.chunks, draft_order, self.caches)
        step = pack(builder.chunks)
        if self.images:
            self.images.pack(step)
        if self.limits.is_pooling:
            pack_pooling(step)
        if draft_order:
            pack_drafting(step, draft_order)
        step.has_new = self._has_new
        self._has_new = False
        return step

    def add_late_extras(self, step: Step) -> None:
        """Fill in the penalties and grammar masks that depended on the previous step's tokens.

        Call it for a step that `samples_later`, once the previous step has committed. A sequence whose mask
        is still not ready is rolled back.
        """
        for chunk in step.late_chunks:
            seq = chunk.seq
            if seq.is_over or chunk.is_void:
                continue
            if seq.has_grammar and not seq.masks:
                chunk.is_void = True
                self._roll_back(seq)
                continue
            # The grammar may have cut `seq.drafts` short. The rows after that are sampled, and never used.
            for count in range(1 + len(seq.drafts)):
                step.sampling.extras[chunk.row + count] = seq.extras(seq.drafts[:count], chunk.end + count)

    def commit(self, step: Step, result: StepResult) -> Progress:
        """Apply a successful step's result, like vLLM's `update_from_output`.

        It appends the sampled tokens, verifies drafts, adds full pages to the prefix cache, and finishes the
        sequences that have stopped.
        """
        progress = Progress(cached_tokens=self._first_hits, preempted=self.queues.preempted)
        self._first_hits = {}
        self.queues.preempted = []
        if result.pooled is not None:
            return self._commit_pooling(step, result.pooled, progress)
        if self.images:
            self.images.commit(step)
        sampling_steps = 0
        for chunk in step.chunks:
            seq = chunk.seq
            if seq.is_over or chunk.is_void:
                continue
            seq.computed = chunk.end
            if chunk.start < seq.request.prompt_len:
                self._report_prompt_logprobs(chunk, result, progress)
            reason = None
            if chunk.row >= 0:
                sampling_steps += 1
                reason = self._append(seq, chunk.row, result, progress)
                if chunk.drafts:
                    reason = self._accept_drafts(chunk, result, progress, reason)
            self.caches.commit(chunk)
            if reason:
                error = NO_TOKEN_IS_ALLOWED if reason is FinishReason.ERROR else None
                progress.finished.append(Finish(seq.id, reason, error))
                self.remove(seq.id)
            elif len(seq.tokens) > seq.rope_limit:
                self.queues.restart(seq)
                seq.apply_limits(self.limits)
            elif seq.pending is chunk and not (chunk.drafts or seq.later_drafts or seq.drafted):
                seq.pending = None
            elif chunk.row >= 0 and self.limits.draft_tokens:
                self._settle(chunk, result)
        self.stats.sampling_steps += sampling_steps
        self.stats.output_tokens += len(progress.tokens)
        return progress

    def roll_back(self) -> None:
        """Discard every step in flight. The KV that they wrote lies past `computed`, so it is never read."""
        for seq in self.running.values():
            self._roll_back(seq)
            seq.drafted = 0  # The pass that was to catch up may never have run.
        if self.images:
            self.images.roll_back(self.running.values())

    def drop_cache(self) -> None:
        """Reset the prefix cache and preempt every running sequence, because no page can be trusted."""
        self.caches.reset_prefix_cache()
        for seq in reversed(list(self.running.values())):
            self.queues.preempt(seq)

    def recompute(self, id: int) -> bool:
        """Start a request again without its pages, in case they are damaged, and return whether it had any.

        That is done once for a request, and only where other processes have had the pages mapped.
        """
        seq = self.running.get(id)
        if self.record is None or seq is None or not (seq.computed and seq.may_reuse):
            return False
        for table, entries in zip(seq.tables, self.caches.held_entries(seq.computed), strict=True):
            self.pool.evict_pages(table[entries.start : entries.stop].tolist())
        seq.may_reuse = False
        self.queues.restart(seq)
        return True

    def _commit_pooling(self, step: Step, pooled: NDArray[np.float32], progress: Progress) -> Progress:
        """Commit a pooling model's step, in which a sequence ends with its prompt's last chunk."""
        for chunk in step.chunks:
            seq = chunk.seq
            if seq.is_over:
                continue
            seq.computed = chunk.end
            self.caches.commit(chunk)
            if chunk.row >= 0:
                progress.finished.append(
                    Finish(seq.id, FinishReason.STOP, pooled=pooled[chunk.row].tobytes())
                )
                self.remove(seq.id)
        return progress

    def _roll_back(self, seq: Sequence) -> None:
        seq.planned = seq.computed
        seq.drafted = min(seq.drafted, seq.computed)
        seq.pending = None
        seq.drafts = []
        seq.later_drafts = []
        self.caches.roll_back(seq)

    def _note_admissions(self, builder: StepBuilder) -> None:
        self.awaiting_masks = builder.awaiting_masks
        self._must_preempt = builder.must_preempt
        for seq in builder.admitted:
            self._has_new = True
            if seq.is_new and seq.computed:
                self._first_hits[seq.id] = seq.computed
                self.stats.cached_tokens += seq.computed
            seq.is_new = False

    def _report_prompt_logprobs(self, chunk: Chunk, result: StepResult, progress: Progress) -> None:
        """Add the chunk's prompt logprobs to `progress`."""
        prompt = chunk.seq.prompt
        positions = prompt.scored_by(chunk.start, chunk.end)
        if positions:
            rows = range(chunk.first_row, chunk.first_row + len(positions))
            progress.prompt_logprobs[chunk.seq.id] = [result.logprobs[row] for row in rows]
            prompt.score_from = positions.stop

    def _append(self, seq: Sequence, row: int, result: StepResult, progress: Progress) -> FinishReason | None:
        """Append the token that a row sampled, and return the finish reason if the request ends with it."""
        request = seq.request
        if len(seq.tokens) == request.max_len:  # It asked only for its prompt's logprobs.
            return FinishReason.LENGTH
        token = result.tokens[row]
        if seq.has_extras:
            if not seq.may_write(token):
                return FinishReason.ERROR
            seq.masks = []
            seq.has_asked_for_masks = False
            if row in result.logprobs:
                progress.logprobs[len(progress.tokens)] = result.logprobs[row]
        seq.tokens.append(token)
        progress.ids.append(seq.id)
        progress.tokens.append(token)
        if token in request.stop_ids:
            return FinishReason.STOP
        # Only the grammar knows whether this token completes the text, so it ends such a request itself.
        if len(seq.tokens) == request.max_len and not seq.has_grammar:
            return FinishReason.LENGTH
        return None

    def _accept_drafts(
        self, chunk: Chunk, result: StepResult, progress: Progress, reason: FinishReason | None
    ) -> FinishReason | None:
        """Verify the drafts: accept each that equals the token sampled at its position, and reject the rest.

        This takes the place of vLLM's rejection sampler. Every token that is appended was sampled from the
        target model, so drafts cannot change the output. The first mismatch rejects all later drafts.
        """
        seq = chunk.seq
        drafts = seq.drafts  # They are the chunk's, unless a grammar has ruled out the last of them.
        self.stats.draft_tokens += len(drafts)
        for _ in range(count_accepted(drafts, result.tokens[chunk.row : chunk.row + len(drafts)])):
            if reason:
                break
            chunk.accepted += 1
            seq.computed += 1
            reason = self._append(seq, chunk.row + chunk.accepted, result, progress)
        self.stats.accepted_draft_tokens += chunk.accepted
        return reason

    def _settle(self, chunk: Chunk, result: StepResult) -> None:
        """Take a committed chunk's new drafts, and correct the chunk that was planned ahead of it, if any."""
        seq = chunk.seq
        later = seq.pending
        assert later is not None
        new_drafts = result.drafts[chunk.draft_index] if chunk.drafting_end else []
        seq.drafted = seq.computed + len(new_drafts) if new_drafts else min(seq.drafted, seq.computed)
        if later is chunk:
            seq.planned = seq.computed
            seq.pending = None
            seq.drafts = new_drafts
            seq.later_drafts = []
            return
        if chunk.drafts:
            sampled = result.tokens[chunk.row : chunk.row + len(chunk.drafts)]
            if count_accepted(chunk.drafts, sampled) != chunk.accepted:
                # The device has accepted a draft for which the grammar gave no further mask.
                later.is_void = True
                self._roll_back(seq)
                return
            self.caches.move_back(later, len(chunk.drafts) - chunk.accepted)
            later.unsettled = 0
            seq.planned = later.end
        if new_drafts:
            later.drafts = new_drafts[: len(later.drafts)]
        seq.drafts = later.drafts.copy()
