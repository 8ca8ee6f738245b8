"""Plan a step within a token budget, then commit it or roll it back.

There are no prefill and decode phases: a step narrows each sequence's gap between the tokens that are
known and those that are computed. Tokens and the prefix cache change only at commit.
"""

from collections.abc import Collection

from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.page_tables import PageTables
from tp_engine.kv_cache.state_tables import StateTables
from tp_engine.messages import NO_TOKEN_IS_ALLOWED, Finish, FinishReason, Progress, Stats, StepResult
from tp_engine.scheduler.queues import Queues
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Chunk, Step, pack
from tp_engine.scheduler.step_builder import CannotPlanAhead, MicroBatchBuilder, StepBuilder


class Scheduler:
    """Owns every open sequence and the page pool. What a failed step leaves behind, no later step reads."""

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
    ) -> None:
        """With `reserve`, a request is sure of all the pages that it may need, and is never preempted."""
        self.limits = limits
        self.pool = pool
        self.stats = stats
        self.chunking = chunking
        self.stages = stages  # Of the pipeline. The work at hand is shared out among so many steps.
        self.states = None
        if limits.state_slots:
            self.states = StateTables(limits, pool, reuse=reuse, reserve=reserve, host_slots=host_state_slots)
        self.tables = self.states or PageTables(limits, pool, reuse=reuse, reserve=reserve)
        self.queues = Queues(self.tables, stats)
        self.running = self.queues.running
        self.waiting = self.queues.waiting
        self.awaiting_masks: list[Sequence] = []  # Waiting sequences that the last plan passed over for that.
        self._first_hits: dict[int, int] = {}  # Cached tokens that the front has yet to hear of, by id.
        self._has_new = False  # Whether a sequence has been admitted since the last step was planned.
        self._must_preempt = False

    def add(self, seq: Sequence) -> None:
        if self._has_outgrown_short_rope(seq):
            seq.become_long()
        self.queues.add(seq)

    def remove(self, id: int) -> None:
        self.queues.remove(id)

    def plan(
        self, budget: int, only: Collection[int] | None = None, ahead: bool = False, is_retry: bool = False
    ) -> Step | None:
        """Plan at most `budget` tokens, of `only` these requests. `ahead` says that a step is in flight.

        A retry is not shared out among a pipeline's stages, so that it holds the requests that failed.
        """
        if ahead and self._must_preempt:
            return None
        if self.stages == 1:
            builder = StepBuilder(self.queues, budget, chunking=self.chunking, only=only, ahead=ahead)
        else:
            shares = 1 if is_retry else self.stages
            builder = MicroBatchBuilder(
                self.queues, budget, shares, chunking=self.chunking, only=only, ahead=ahead
            )
        try:
            builder.build()
            if self.states:
                self.states.place(builder.chunks, self.waiting.values())
        except CannotPlanAhead:
            return None
        finally:
            self._note_admissions(builder)
        if not builder.chunks:
            return None
        step = pack(builder.chunks)
        step.has_new = self._has_new
        self._has_new = False
        return step

    def add_late_extras(self, step: Step) -> None:
        """For a step that `samples_later`, once the one before it has committed."""
        for chunk in step.late_chunks:
            seq = chunk.seq
            if seq.is_over:
                continue
            if seq.has_grammar and not seq.masks:
                chunk.is_void = True
                self._roll_back(seq)
            else:
                step.sampling.extras[chunk.first_row] = seq.extras([], chunk.end)

    def commit(self, step: Step, result: StepResult) -> Progress:
        progress = Progress(cached_tokens=self._first_hits)
        self._first_hits = {}
        page_size = self.limits.page_size
        has_windows = bool(self.tables.windows)
        has_long_rope = self.limits.long_rope_after > 0
        sampling_steps = 0
        for chunk in step.chunks:
            seq = chunk.seq
            if seq.is_over or chunk.is_void:
                continue
            seq.computed = chunk.end
            row = chunk.first_row
            if chunk.start < seq.request.prompt_len:
                row += self._report_prompt_logprobs(chunk, result, progress)
            reason = None
            if chunk.end == len(seq.tokens):
                sampling_steps += 1
                reason = self._append(seq, row, result, progress)
                if chunk.drafts:
                    reason = self._accept_drafts(seq, row, result, progress, reason)
            if self.states:
                self.states.commit(chunk)
            if seq.computed // page_size > seq.published:
                self.tables.publish(seq)
            if reason:
                error = NO_TOKEN_IS_ALLOWED if reason is FinishReason.ERROR else None
                progress.finished.append(Finish(seq.id, reason, error))
                self.remove(seq.id)
            elif has_long_rope and self._has_outgrown_short_rope(seq):
                self.queues.restart(seq)
                seq.become_long()
            elif has_windows:
                self.tables.slide_windows(seq)
        self.stats.sampling_steps += sampling_steps
        self.stats.output_tokens += len(progress.tokens)
        return progress

    def roll_back(self) -> None:
        """Forget every step in flight. What they wrote lies past `computed`, where no one reads."""
        for seq in self.running.values():
            self._roll_back(seq)

    def drop_cache(self) -> None:
        """Trust no page: every running sequence starts over."""
        self.tables.forget()
        for seq in reversed(list(self.running.values())):
            self.queues.preempt(seq)

    def _roll_back(self, seq: Sequence) -> None:
        seq.planned = seq.computed
        seq.drafted = min(seq.drafted, seq.computed)
        seq.drafts = []
        self.tables.roll_back(seq)

    def _has_outgrown_short_rope(self, seq: Sequence) -> bool:
        return not seq.is_long and 0 < self.limits.long_rope_after < len(seq.tokens)

    def _note_admissions(self, builder: StepBuilder) -> None:
        self.awaiting_masks = builder.awaiting_masks
        self._must_preempt = builder.must_preempt
        for seq in builder.admitted:
            self._has_new = True
            if seq.is_new and seq.computed:
                self._first_hits[seq.id] = seq.computed
                self.stats.cached_tokens += seq.computed
            seq.is_new = False

    def _report_prompt_logprobs(self, chunk: Chunk, result: StepResult, progress: Progress) -> int:
        """Return the number of the chunk's rows that they take."""
        prompt = chunk.seq.prompt
        positions = prompt.scored_by(chunk.start, chunk.end)
        if positions:
            rows = range(chunk.first_row, chunk.first_row + len(positions))
            progress.prompt_logprobs[chunk.seq.id] = [result.logprobs[row] for row in rows]
            prompt.score_from = positions.stop
        return len(positions)

    def _append(self, seq: Sequence, row: int, result: StepResult, progress: Progress) -> FinishReason | None:
        """Append a row's token, and say if the request ends with it."""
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
        # Only its grammar knows whether this token completes the text, so it is for that to end the request.
        if len(seq.tokens) == request.max_len and not seq.has_grammar:
            return FinishReason.LENGTH
        return None

    def _accept_drafts(
        self, seq: Sequence, row: int, result: StepResult, progress: Progress, reason: FinishReason | None
    ) -> FinishReason | None:
        """A draft stands exactly when it is the token that was sampled in its place."""
        drafts = seq.drafts
        seq.drafts = []
        self.stats.draft_tokens += len(drafts)
        for offset, draft in enumerate(drafts, 1):
            if reason or draft != seq.tokens[-1]:
                break
            self.stats.accepted_draft_tokens += 1
            seq.computed += 1
            seq.planned = seq.computed
            reason = self._append(seq, row + offset, result, progress)
        return reason
