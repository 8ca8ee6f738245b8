"""Every logit of a text from the engine's own kernels. A request can ask for only the likeliest tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.benchmarks.compare.workloads import Prompts
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.errors import EngineError
from tp_engine.frontend.models import resolve
from tp_engine.kernels.backends import Backend
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import Request, RequestParams, Stats
from tp_engine.model_executor.head import LogitsHead
from tp_engine.planner.advice import plan_memory
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.worker.build import build_model_runner
from tp_engine.worker.sampler import SamplingHead

SCORE_THE_PROMPT = RequestParams(temperature=0, prompt_logprobs=0)


class RecordingHead(LogitsHead):
    """Keeps a copy of the logits that it gives."""

    recorded: list[Tensor]

    def logits(self, indices: Tensor) -> Tensor:
        logits = super().logits(indices)
        self.recorded.append(logits.to("cpu", copy=True))
        return logits


def engine_logits(options: EngineOptions, texts: Prompts) -> NDArray[np.float32]:
    """[texts, tokens, vocabulary]. The process becomes an engine of one rank, so give it a new one."""
    # Importing these starts MPI.
    from mpi4py import MPI

    from tp_engine.distributed.control import Control
    from tp_engine.engine.leader import Leader
    from tp_engine.engine.ranks import Ranks
    from tp_engine.launch.placement import place

    options, spec, _ = resolve(options, ranks=1)
    control = Control(MPI.COMM_SELF)
    placement = place(control, options)
    plan = plan_memory(spec, None, options, [placement.share])
    backend = Backend(
        placement.device, triton=placement.device.type == "cuda", threads=placement.share.threads
    )
    runner = build_model_runner(open_source(spec).read, Shard(spec.arch, spec.precision), plan, backend)
    assert isinstance(runner.builder.head, SamplingHead)
    head = RecordingHead(runner.context)
    head.recorded = []
    runner.builder.head.lm_head = head

    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats(), reuse=False)
    leader = Leader(scheduler, Ranks(control, runner), lambda _: None)
    for id, text in enumerate(texts):  # One at a time, so that the rows come in order.
        scheduler.add(
            Sequence(Request(id, text, len(text), len(text) + 1, SCORE_THE_PROMPT, 0, score_from=1))
        )
        while not leader.is_idle:
            leader.step()
    if scheduler.stats.failed_steps:
        raise EngineError("a step failed")
    logits: Tensor = torch.cat(head.recorded).unflatten(0, (len(texts), -1))
    return logits.numpy()
