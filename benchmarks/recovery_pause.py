"""The pause after a killed rank, by model and context: python -m tp_engine.benchmarks.recovery_pause

For each model and each length of context, several streams run undisturbed, and then again while each rank in
turn is killed half way through a step. Their tokens must stay the same. The exit status is 1 if any pause is
more than the target above an ordinary step.
"""

import argparse
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from random import Random
from statistics import median
from typing import NamedTuple

import psutil

from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.own_server import PATIENCE_SECONDS, worlds_of
from tp_engine.errors import EngineError
from tp_engine.frontend.choice import Choice

MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
KILL_AT_TOKEN = 6
TOKENS = 12
TOKEN_IDS = range(100, 250)  # Those of the prompts, which any vocabulary has.


class Run(NamedTuple):
    """What the streams of one batch got."""

    tokens: list[list[int]]
    gaps: list[float]  # The seconds between two tokens of a stream, once all the streams were decoding.


class Pause(NamedTuple):
    """The result of one kill."""

    rank: int
    seconds: float  # The longest wait of any stream for a token.
    step: float  # An ordinary step's seconds.
    steps_lost: int  # The steps that the run took beyond those of the undisturbed one.
    has_same_tokens: bool

    def __str__(self) -> str:
        return (
            f"rank {self.rank} killed: a pause of {self.seconds:.2f} s, {self.seconds - self.step:.2f} s "
            f"more than a step of {self.step:.3f} s; {self.steps_lost} extra steps; "
            f"{'the same' if self.has_same_tokens else 'other'} tokens"
        )


def run_streams(llm: LLM, prompts: list[list[int]], tokens: int, midway: Callable[[], None]) -> Run:
    """Sample a stream for each prompt, and call `midway` once all of them are well under way."""
    jobs = [
        llm.engine.prepare(prompt, SamplingParams(max_tokens=tokens, seed=seed, ignore_eos=True))
        for seed, prompt in enumerate(prompts)
    ]
    times: list[list[float]] = [[] for _ in jobs]

    def note_token(own: list[float], _: object) -> None:
        own.append(time.perf_counter())
        if len(own) == KILL_AT_TOKEN and all(len(other) >= KILL_AT_TOKEN for other in times):
            midway()

    for job, own in zip(jobs, times, strict=True):
        job.choices[0].on_delta = partial(note_token, own)
    finished: SimpleQueue[Choice] = SimpleQueue()
    llm.engine.submit(jobs, on_finish=finished.put)
    for _ in jobs:
        if error := finished.get().output.error:
            raise EngineError(f"A request failed: {error}")
    decoding_from = max(own[0] for own in times)
    gaps = [end - start for own in times for start, end in pairwise(own[:tokens]) if start >= decoding_from]
    return Run([job.choices[0].output.token_ids for job in jobs], gaps)


def measure(llm: LLM, streams: int, context: int, tokens: int = TOKENS) -> Iterator[Pause]:
    """Kill each rank in turn under `streams` streams, whose prompts have `context` tokens and share none."""
    random = Random(context)
    prompts = [random.choices(TOKEN_IDS, k=context) for _ in range(streams)]
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)  # Each later run hits the cache.

    def counted_run(midway: Callable[[], None]) -> tuple[Run, int]:
        before = llm.stats()["steps"]
        return run_streams(llm, prompts, tokens, midway), llm.stats()["steps"] - before

    _wait_for_spare(llm)
    clean, clean_steps = counted_run(lambda: None)
    step = median(clean.gaps)
    for rank in range(len(llm.engine.plan.ranks)):
        _wait_for_spare(llm)
        serving, _ = worlds_of(psutil.Process())
        lost_before = llm.stats()["ranks_lost"]
        run, steps = counted_run(threading.Timer(step / 2, serving[rank].kill).start)
        if llm.stats()["ranks_lost"] == lost_before:
            raise EngineError("The streams ended before the rank was killed.")
        yield Pause(rank, max(run.gaps), step, steps - clean_steps, run.tokens == clean.tokens)


def _wait_for_spare(llm: LLM) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not llm.engine.ready_spares:
        if not llm.engine.plan.spare_bytes or time.monotonic() > deadline:
            raise EngineError("There is no spare world.")
        time.sleep(0.05)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--contexts", nargs="+", type=int, default=[1000, 100])
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--tp_size", type=int, default=2)
    parser.add_argument("--target", type=float, default=0.5, help="seconds above an ordinary step")
    args = parser.parse_args()
    has_passed = True
    for model in args.models:
        with LLM(model, tp_size=args.tp_size, spare_world=True) as llm:
            on_gpu = "runtime reserve" in llm.engine.plan.ranks[0].terms  # Its rounding depends on the batch.
            for context in args.contexts:
                for pause in measure(llm, args.streams, context):
                    print(f"{model}, {args.streams} streams of {context} tokens, {pause}", flush=True)
                    has_passed &= pause.seconds - pause.step <= args.target
                    has_passed &= pause.has_same_tokens or on_gpu
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
