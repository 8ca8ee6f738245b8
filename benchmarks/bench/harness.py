"""Sends samples to an engine or a server on a schedule, and times each one."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle, islice
from queue import Empty, SimpleQueue
from typing import Protocol

from tqdm import tqdm

from tp_engine.benchmarks.bench.datasets import Sample
from tp_engine.config import SamplingParams
from tp_engine.errors import InputError
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.client import EngineClient

SENT_TOGETHER = 256  # The engine starts on these while the next are checked.
WARM_UP_TOKENS = 16
COMMON_IDS = 100  # Every vocabulary has at least these.
# Random prompts and weights make outputs that loop, which drafting would predict unfairly well.
NO_SPECULATION = {"speculative": "none"}


@dataclass(slots=True)
class Trial:
    """One sample's run. Times are `time.perf_counter`'s."""

    sample: Sample
    sent: float
    first_token: float | None = None
    ended: float = 0.0
    tokens: int = 0
    error: str | None = None

    def end(self, tokens: int = 0, error: str | None = None) -> "Trial":
        self.ended = time.perf_counter()
        self.tokens = tokens
        self.error = error
        return self


Done = Callable[[Trial], None]


class Target(Protocol):
    """What is measured."""

    def send(self, trials: list[Trial], done: Done) -> None:
        """Start the trials, greedily. Each is ended and passed to `done` once, from any thread."""


@dataclass
class EngineTarget:
    """An engine in this process."""

    engine: EngineClient
    stop_ids: Sequence[int] = ()
    streaming: bool = True

    def send(self, trials: list[Trial], done: Done) -> None:
        jobs = []
        for trial in trials:
            params = SamplingParams(
                max_tokens=trial.sample.output_len,
                temperature=0,
                repetition_penalty=1,
                ignore_eos=True,
                stop_token_ids=self.stop_ids,
            )
            try:
                job = self.engine.prepare(trial.sample.prompt, params)
            except InputError as error:
                done(trial.end(error=str(error)))
                continue
            (choice,) = job.choices
            length = len(job.prompt_token_ids) + trial.sample.output_len
            if length > (context := self.engine.plan.limits.max_seq_len):  # The engine would cut it short.
                done(trial.end(error=f"The sample has {length} tokens, but max_seq_len is {context}."))
                continue
            if self.streaming:
                choice.on_delta = partial(_note_first_token, trial, choice)
            choice.on_finish = partial(_finish, trial, done)
            jobs.append(job)
        self.engine.submit(jobs)


def _note_first_token(trial: Trial, choice: Choice, _delta: object) -> None:
    trial.first_token = time.perf_counter()
    choice.on_delta = None


def _finish(trial: Trial, done: Done, choice: Choice) -> None:
    done(trial.end(len(choice.output.token_ids), choice.output.error))


def drive(
    target: Target, samples: Sequence[Sample], concurrency: int | None = None, progress: bool = False
) -> list[Trial]:
    """Send each sample after the delay of the one before, with at most `concurrency` open at a time."""
    due = list(accumulate((sample.delay for sample in samples), initial=time.perf_counter()))
    finished: SimpleQueue[Trial] = SimpleQueue()
    trials: list[Trial] = []
    ended = 0
    with tqdm(desc="benchmarking", total=len(samples), unit="req", disable=None if progress else True) as bar:
        while ended < len(samples):
            now = time.perf_counter()
            allowed = min(len(samples), ended + concurrency) if concurrency else len(samples)
            candidates = range(len(trials), min(allowed, len(trials) + SENT_TOGETHER))
            # A sample's latency runs from when it is due, so a late sender cannot hide queueing.
            batch = [
                Trial(samples[index], sent=now if concurrency else due[index])
                for index in candidates
                if due[index] <= now
            ]
            if batch:
                trials += batch
                target.send(batch, finished.put)
                continue
            until_next_is_due = due[len(trials)] - now if candidates else None
            with suppress(Empty):
                finished.get(timeout=until_next_is_due)
                ended += 1
                bar.update()
    return trials


def warm_up(target: Target, samples: Sequence[Sample], count: int) -> None:
    """Run the first samples behind another first token, so that no cache gains a prefix of the dataset."""
    first_ids = Counter(sample.prompt[0] for sample in samples)
    rarest = min(range(COMMON_IDS), key=lambda id: first_ids[id])
    decoys = []
    for sample in islice(cycle(samples), count):
        prompt = sample.prompt
        decoy = f"Warm-up. {prompt}" if isinstance(prompt, str) else [rarest, *prompt[1:]]
        decoys.append(Sample(decoy, min(sample.output_len, WARM_UP_TOKENS)))
    drive(target, decoys, concurrency=1)
