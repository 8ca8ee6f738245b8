"""A drafter from outside the package, under the real planner, scheduler and model runner."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.spec_decode.outside_drafter import EarlyExitSpec
from tests.tiny import tiny_model
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.engine.leader import Leader
from tp_engine.engine.ranks import Ranks
from tp_engine.engine.warm_up import capture_ladders
from tp_engine.kernels.backends import Backend
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import Progress, Request, RequestParams, Stats
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.spec_decode.policy import Speculator
from tp_engine.worker import build
from tp_engine.worker.graphs import LadderGraphs

ALONE = SimpleNamespace(send=lambda command: None, vote=lambda own: [own], agree=lambda own: [own])
STYLES = [
    RequestParams(temperature=0, logprobs=0),
    RequestParams(temperature=1),
    RequestParams(temperature=0.8, top_k=20, top_p=0.9),
]
WITH_HISTORY = [RequestParams(temperature=1, frequency_penalty=0.5), RequestParams(min_tokens=20)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=False)


def generate(tiny, styles, copied_layers=0, overlap=False, **options):
    """Run one request in each style, and return their tokens and logprobs, and the statistics."""
    spec = resolve_model(str(tiny), dtype="float32")
    if copied_layers:
        drafter = EarlyExitSpec(spec.arch.layers[:copied_layers], len(spec.arch.layers))
        spec = replace(spec, arch=spec.arch.with_drafter(drafter))
    else:
        options["speculative"] = "none"
    options = EngineOptions(
        model=str(tiny), max_num_tokens=32, max_batch_size=5, max_seq_len=96, tokens_per_block=16, **options
    )
    plan = plan_memory(spec, None, options, [Device("cpu", 2**28, 2**28)])
    shard = Shard(spec.arch, spec.precision)
    backend = Backend(torch.device("cpu"), triton=False)
    runner = build.build_model_runner(open_source(spec).read, shard, plan, backend)
    assert capture_ladders(ALONE, runner) == []

    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    speculator = Speculator(shard.drafter, plan.limits.draft_tokens, is_fixed=True) if copied_layers else None
    reports = []
    leader = Leader(
        scheduler,
        Ranks(ALONE, runner),
        reports.append,
        speculator=speculator,
        faults=options.faults,
        overlap=overlap,
    )
    for id, params in enumerate(styles):
        prompt = list(range(10, 45 + id))
        stop_ids = frozenset(range(0, 300, 9) if params.min_tokens else ())
        scheduler.add(Sequence(Request(id, prompt, len(prompt), 80, params, id, stop_ids)))
    while not leader.is_idle:
        leader.step()
    outputs = defaultdict(list)
    for report in (it for it in reports if isinstance(it, Progress)):
        for index, (id, token) in enumerate(zip(report.ids, report.tokens, strict=True)):
            outputs[id].append((token, report.logprobs.get(index)))
    return outputs, scheduler.stats


@pytest.mark.parametrize("overlap", [False, True])
def test_a_whole_copy_of_the_model_has_every_draft_accepted_greedy_or_sampled(tiny, overlap):
    """It would miss some if a pass had a wrong token, position, slot or noise."""
    outputs, stats = generate(tiny, STYLES, copied_layers=2, overlap=overlap)
    assert outputs == generate(tiny, STYLES)[0]
    assert stats.accepted_draft_tokens == stats.draft_tokens > 80
    assert stats.cached_tokens > 0


def test_a_poorer_drafter_changes_no_bit_with_overlap_penalties_and_failed_steps(tiny):
    styles = STYLES + WITH_HISTORY
    faults = ["kind=error,rank=0,rate=0.1"]
    outputs, stats = generate(tiny, styles, copied_layers=1, overlap=True, inject_fault=faults)
    assert outputs == generate(tiny, styles)[0]
    assert 20 < stats.accepted_draft_tokens < stats.draft_tokens - 20
    assert stats.failed_steps > 0
    assert stats.overlapped_steps > stats.steps / 2


def test_passes_that_are_padded_as_on_a_gpu_give_the_same_tokens_and_drafts(tiny, monkeypatch):
    styles = STYLES[1:] * 2 + STYLES[1:2]
    expected, exact_stats = generate(tiny, styles, copied_layers=1, overlap=True)
    monkeypatch.setattr(build, "ExactGraphs", LadderGraphs)
    outputs, stats = generate(tiny, styles, copied_layers=1, overlap=True)
    assert outputs == expected
    assert stats == exact_stats
