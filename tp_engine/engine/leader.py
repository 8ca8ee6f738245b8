"""The step loop, which corresponds to vLLM's `EngineCore.step`.

A step is a transaction. The leader plans and launches it, every rank votes on whether it succeeded, and the
leader then commits it or rolls it back.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

from tp_engine.config import Fault
from tp_engine.engine.fault_injection import choose_injection
from tp_engine.engine.ranks import Ranks
from tp_engine.engine.recovery import Action, Decision, StepRecovery
from tp_engine.errors import EngineError
from tp_engine.messages import (
    Began,
    Failure,
    FailureKind,
    FailureRecord,
    Finish,
    FinishReason,
    PageMoves,
    Progress,
    StepResult,
)
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.step import Step, pack
from tp_engine.spec_decode.policy import Speculator
from tp_engine.structured_output.masks import Grammars

NAN_ADVICE = " Values may overflow float16: give --dtype bfloat16."
# A step waits for grammar masks no longer than the last step took, and within these bounds.
MIN_MASK_SECONDS = 0.002
MAX_MASK_SECONDS = 0.02


class Leader:
    """Drives the scheduler and the ranks. A step's tokens reach the front only after every rank has voted.

    It keeps a queue of steps in flight: one by default, two with overlap (async scheduling), or one for each
    pipeline stage.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        ranks: Ranks,
        send: Callable[[Began | Progress], None],
        *,
        speculator: Speculator | None = None,
        faults: Sequence[Fault] = (),
        overlap: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.ranks = ranks
        self.send = send
        self.speculator = speculator
        self.faults = faults
        self.is_pipelined = scheduler.stages > 1
        self.max_in_flight = max(scheduler.stages, 2 if overlap else 1)
        self.stats = scheduler.stats
        self.recovery = StepRecovery(scheduler.limits.max_num_tokens)
        self.grammars: Grammars | None = None  # None until a request has a grammar.
        self.in_flight: deque[Step] = deque()
        self._step_seconds = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def step(self) -> None:
        """Fill the queue of steps in flight, and then finish the oldest."""
        self.scheduler.take_over()
        while not self.in_flight or self._may_plan_ahead():
            step = self._plan()
            if not self._move_pages() or step is None:
                break
            self._launch(step)
        if not self.in_flight:
            self._wait_for_grammars()
            return
        step = self.in_flight.popleft()
        outcome = self.ranks.collect()
        self._step_seconds = time.perf_counter() - step.launched_at
        if not isinstance(outcome, StepResult):
            self._recover(step, outcome)
        else:
            self.report(self._commit(step, outcome))
            if record := self.scheduler.record:
                record.committed([chunk.seq for chunk in step.chunks], step.plan.step)
            if self.in_flight and self.in_flight[0].plan.samples_later:
                self._sample_late(self.in_flight[0])

    def report(self, progress: Progress) -> None:
        """Send progress to the front, with up-to-date statistics."""
        self.stats.pages_in_use = self.scheduler.pool.in_use
        self.stats.states_in_use = self.scheduler.caches.states_in_use
        self.stats.running = len(self.scheduler.running)
        self.stats.waiting = len(self.scheduler.waiting)
        progress.stats = self.stats
        if changes := self.scheduler.pool.changes:
            progress.cache_changes = changes.take()
        self.send(progress)

    def _plan(self) -> Step | None:
        """Draft, and plan the next step.

        During recovery, that may be a bisection trial or an empty canary.
        """
        ahead = bool(self.in_flight)
        only = self.recovery.only
        if only == []:
            return pack([])
        budget = self.recovery.budget
        is_retry = self.recovery.is_retrying
        # A retry has no drafts, since one of them may be what made the step fail.
        order = self.speculator.prepare(self.scheduler, budget, not is_retry) if self.speculator else None
        self._update_grammars(may_wait=self.is_pipelined or not ahead)
        step = self.scheduler.plan(budget, only, ahead, is_retry, order)
        if step is None:
            self.recovery.dismiss()
        return step

    def _may_plan_ahead(self) -> bool:
        """Whether another step may be launched before those in flight are collected.

        A recovery trial must run alone.
        """
        return len(self.in_flight) < self.max_in_flight and self.recovery.only is None

    def _update_grammars(self, may_wait: bool) -> None:
        if not self.grammars:
            return
        timeout = min(max(self._step_seconds, MIN_MASK_SECONDS), MAX_MASK_SECONDS)
        if finished := self.grammars.update(timeout, may_wait):
            self.report(Progress(finished=finished))

    def _wait_for_grammars(self) -> None:
        """Wait for grammar masks when nothing else can run. The report shows the front that nothing hangs."""
        if self.grammars and self.grammars.is_busy:
            self.report(Progress(finished=self.grammars.collect(MAX_MASK_SECONDS)))

    def _move_pages(self) -> bool:
        """Run the prefix cache's pending copies to and from the host, and return whether they succeeded.

        If they fail, every planned step is abandoned and the prefix cache is dropped.
        """
        moves = self.scheduler.caches.take_moves()
        if moves and (failures := self.ranks.run(PageMoves(moves))):
            self._abandon_steps()
            self.scheduler.drop_cache()
            self.note(failures, "drop the prefix cache")
            return False
        return True

    def _launch(self, step: Step) -> None:
        self.stats.steps += 1
        step.plan.step = self.stats.steps
        if self.faults:
            step.plan.injection = choose_injection(self.faults, step)
        if step.has_new or step.plan.injection:
            self.send(Began(step.plan.step, step.ids))
        if self.in_flight:
            self.stats.overlapped_steps += 1
        self.in_flight.append(step)
        step.launched_at = time.perf_counter()
        is_replayed = self.ranks.launch(step.plan, step.sampling)
        if is_replayed:
            self.stats.graph_steps += 1

    def _sample_late(self, step: Step) -> None:
        """Let an overlapped step sample, now that the tokens behind its penalties and masks are known."""
        self._update_grammars(may_wait=True)
        self.scheduler.add_late_extras(step)
        self.ranks.sample(step.sampling)

    def _commit(self, step: Step, result: StepResult) -> Progress:
        progress = self.scheduler.commit(step, result)
        if step.chunks:
            self.stats.recovered_steps = self.stats.failed_steps
        self.recovery.succeeded(step.ids)
        if self.speculator:
            self.speculator.learn(step, result)
        return progress

    def _recover(self, step: Step, failures: list[Failure]) -> None:
        """Roll back a failed step, apply the recovery policy's decision, and report the failure."""
        self._abandon_steps()
        self.stats.failed_steps += 1
        first = failures[0]
        if self.speculator and all(failure.is_drafters for failure in failures):
            # No request is blamed, because none needs a drafter.
            if self.speculator.gives_up_after(first):
                self.speculator = None
            action = Action.RETRY if self.speculator else "turn speculation off, since the drafter fails"
            self.report(Progress(failure=_record_of_step(step, failures, action)))
            return
        suspects = step.owners(first.tokens) if first.tokens else step.ids
        is_out_of_memory = any(failure.kind is FailureKind.OOM for failure in failures)
        decision = self.recovery.failed(suspects, step.plan.num_tokens if is_out_of_memory else 0)
        decision = self._suspect_the_cache(decision)

        record = _record_of_step(step, failures, decision.action)
        record.requests = suspects
        progress = Progress(failure=record)
        if decision.culprit is not None:
            self.scheduler.remove(decision.culprit)
            advice = NAN_ADVICE if first.kind is FailureKind.NAN else ""
            error = f"this request fails every step that it is in: {first.cause}.{advice}"
            progress.finished.append(Finish(decision.culprit, FinishReason.ERROR, error))
        self.report(progress)
        if decision.action is Action.GIVE_UP:
            count = self.recovery.limits.in_a_row
            raise EngineError(f"{count} steps in a row failed, the last on rank {first.rank}: {first.cause}")

    def _suspect_the_cache(self, decision: Decision) -> Decision:
        """Before any request is blamed for failed steps, rule out damage to a cache that has been kept."""
        record = self.scheduler.record
        if record and record.has_inherited and self.recovery.only is not None:
            record.has_inherited = False
            self.scheduler.drop_cache()
            return Decision(Action.DROP_CACHE)
        if decision.culprit is not None and self.scheduler.recompute(decision.culprit):
            return Decision(Action.RECOMPUTE)
        return decision

    def _abandon_steps(self) -> None:
        """Discard all the steps in flight, since each may depend on those before it."""
        while self.in_flight:
            self.in_flight.pop()
            self.ranks.collect()
        self.scheduler.roll_back()

    def note(self, failures: list[Failure], action: str) -> None:
        """Report a failure outside a step, which costs speed but no tokens."""
        if failures:
            self.report(Progress(failure=_record(self.stats.steps, failures, action)))


def _record_of_step(step: Step, failures: list[Failure], action: str) -> FailureRecord:
    record = _record(step.plan.step, failures, action)
    record.batch = {"sequences": len(step.chunks), "tokens": step.plan.num_tokens}
    return record


def _record(step: int, failures: list[Failure], action: str) -> FailureRecord:
    first = failures[0]
    return FailureRecord(
        step=step,
        kind=first.kind,
        # A NaN on any rank spreads to all of them, so it identifies none.
        ranks=[failure.rank for failure in failures if failure.kind is not FailureKind.NAN],
        cause=first.cause,
        traceback=first.traceback,
        batch={},
        requests=[],
        action=action,
    )
