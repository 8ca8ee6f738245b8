"""Streams the deltas of submitted jobs to a coroutine."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Protocol

from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.outputs import CompletionOutput

OnDelta = Callable[[CompletionOutput], None]
# Offered a delta while the reader waits. It returns whether it has taken the delta.
Shortcut = Callable[[CompletionOutput], bool]


class Engine(Protocol):
    """What runs jobs: an `EngineClient`, or an API process's `RemoteEngine`."""

    def submit(self, jobs: Sequence[Job], *, on_delta: OnDelta, on_one_replica: bool) -> None: ...

    def cancel(self, jobs: Sequence[Job]) -> None: ...


async def stream_batches(
    engine: Engine,
    jobs: Sequence[Job],
    shortcut: Shortcut | None = None,
    onto_this_loop: Callable[[OnDelta], Callable[[Any], None]] = lambda deliver: deliver,
) -> AsyncGenerator[list[CompletionOutput], None]:
    """Run the jobs on one replica, and yield all the deltas that have arrived since the last yield.

    Deltas queue up meanwhile, so a slow reader never stalls the engine. Waking a coroutine costs more than
    all else that a token needs, so while the reader waits, each delta but a choice's last is first offered to
    `shortcut`. `onto_this_loop` wraps the callback, for an engine that calls from another thread.
    """
    deltas: asyncio.Queue[CompletionOutput | Exception] = asyncio.Queue()
    is_waiting = False

    def deliver(delta: CompletionOutput) -> None:
        nonlocal is_waiting
        try:
            if is_waiting and shortcut and delta.finish_reason is None and shortcut(delta):
                return
            deltas.put_nowait(delta)
        except Exception as error:  # It belongs to this request, and must not stop the others' deltas.
            deltas.put_nowait(error)
        is_waiting = False

    engine.submit(jobs, on_delta=onto_this_loop(deliver), on_one_replica=True)
    unfinished = sum(len(job.choices) for job in jobs)
    try:
        while unfinished:
            is_waiting = deltas.empty()
            batch: list[CompletionOutput] = []
            while not batch or not deltas.empty():
                if isinstance(delta := await deltas.get(), Exception):
                    raise delta
                batch.append(delta)
            unfinished -= len([delta for delta in batch if delta.finished()])
            yield batch
    finally:
        is_waiting = False
        engine.cancel(jobs)
