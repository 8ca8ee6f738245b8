"""The time that a decode step costs beside the model: python -m tp_engine.benchmarks.leader MODEL

The real scheduler, step loop and detokenizers run, on ranks that pickle each plan and answer at once.
"""

import gc
import pickle
import sys
import time
from random import Random
from statistics import median
from typing import Any

from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.declarations.buffers import Limits
from tp_engine.engine.channel import decode_from_leader, encode
from tp_engine.engine.leader import Leader
from tp_engine.frontend.input_processor import InputProcessor
from tp_engine.frontend.models import resolve
from tp_engine.frontend.replicas.open_requests import OpenRequests
from tp_engine.frontend.supervisor.restart_policy import RestartPolicy
from tp_engine.frontend.text import load_tokenizer
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import FULL, CacheGroup
from tp_engine.messages import Progress, SamplingBatch, Stats, StepPlan, StepResult
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence

BATCH = 256
STEPS = 128
PAGE = 32
CASES = ((128, 0), (7900, 0), (128, 10_000))  # (context, queued requests)


class InstantRanks:
    """They cost what sending a plan does, and nothing more."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.rows = 0

    def launch(self, plan: StepPlan, sampling: SamplingBatch) -> None:
        pickle.dumps(plan, pickle.HIGHEST_PROTOCOL)
        self.rows = plan.num_rows

    def collect(self) -> StepResult:
        return StepResult(self.tokens[: self.rows], {}, [])


def measure(model: str, context: int, queued: int) -> tuple[float, float]:
    """The median seconds a step in the leader, and in the front."""
    options, spec, _ = resolve(EngineOptions(model=model), 1)
    limits = Limits(
        max_batch_size=BATCH,
        max_num_tokens=BATCH * context,
        max_seq_len=context + 2 * STEPS,
        page_size=PAGE,
        draft_tokens=0,
        activation_dtype="float32",
        kv_dtype="float32",
        cache_groups=(CacheGroup(FULL, window=0, page_size=PAGE),),
    )
    scheduler = Scheduler(limits, PagePool(BATCH * limits.peak_pages(limits.max_seq_len)), Stats())
    inputs = InputProcessor(spec, load_tokenizer(spec), options)
    front = OpenRequests(options, RestartPolicy("exit"), tokenizer_json=str)
    random = Random(0)
    vocab = range(spec.arch.vocab_size)
    for _ in range(BATCH + queued):
        (choice,) = inputs.prepare(
            random.choices(vocab, k=context), SamplingParams(ignore_eos=True), limits
        ).choices
        front.choices[choice.id] = choice
        scheduler.add(Sequence(choice.request))

    ranks: Any = InstantRanks(random.choices(vocab, k=BATCH))
    lines: list[bytes] = []
    leader = Leader(scheduler, ranks, lambda message: lines.append(encode(message)))
    gc.freeze()
    in_leader = []
    in_front = []
    for _ in range(STEPS):
        began = time.perf_counter()
        leader.step()
        stepped = time.perf_counter()
        progress = decode_from_leader(lines.pop())
        assert isinstance(progress, Progress)
        front.apply(progress)
        in_leader.append(stepped - began)
        in_front.append(time.perf_counter() - stepped)
    return median(in_leader), median(in_front)


if __name__ == "__main__":
    for context, queued in CASES:
        leading, texting = (1000 * seconds for seconds in measure(sys.argv[1], context, queued))
        print(f"context {context}, {queued} queued: leader {leading:.2f} ms, front {texting:.2f} ms")
