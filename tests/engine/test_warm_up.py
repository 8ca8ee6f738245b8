"""After the warm-up, no request waits for a compiler or a capture. Launches are recorded as on an H100."""

import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from random import Random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from mpi4py import MPI

from tests.engine.simulation import limits_of
from tests.tiny import FAMILIES, tiny_model
from tp_engine.benchmarks.compare.gpu_suite import SHAPES
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.declarations.shapes import MAX_GRAPH_TOKENS, Shape, graph_ladder
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.control import Control
from tp_engine.engine.leader import Leader
from tp_engine.engine.ranks import Ranks
from tp_engine.engine.warm_up import capture_ladders, warm_up
from tp_engine.errors import EngineError
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.tuning.launches import record_launches
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import Request, RequestParams, Stats
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import GRAPH_BYTES_A_LAYER, Device
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.spec_decode.policy import Speculator
from tp_engine.worker.build import build_model_runner

H100 = Target(90, 132)
CARD = Device("cuda", total=80 * 2**30, free=80 * 2**30)
ALONE = Control(MPI.COMM_SELF)
# Neither limit is a power of two, so the last sizes are odd ones.
LIMITS = {"max_num_tokens": 700, "max_batch_size": 75, "max_seq_len": 512, "tokens_per_block": 16}
STYLES = [
    RequestParams(temperature=0),
    RequestParams(temperature=0.8, top_p=0.9, top_k=20),
    RequestParams(temperature=1, logprobs=3, logit_bias={5: 1.0}),
    RequestParams(temperature=0, prompt_logprobs=1),
    RequestParams(temperature=1, frequency_penalty=0.5),
]


def zeros(weight, shard):
    return {
        name: torch.zeros(shape, dtype=torch_dtype(type)) for name, (shape, type) in weight.tensors().items()
    }


@contextmanager
def recorded_engine(model, quantization=None, **options):
    """No kernel runs, so every buffer stays zero, and every step samples token 0."""
    spec = resolve_model(
        str(model), dtype="float16", quantization=quantization, random_weights=True, draft_layer=True
    )
    options = {"speculative": "none"} | LIMITS | options
    if options["speculative"] != "mtp":
        spec = replace(spec, arch=replace(spec.arch, draft_layer=None))
    options = EngineOptions(model=str(model), max_tokens_in_paged_kvcache=16384, **options)
    plan = plan_memory(spec, None, options, [CARD])
    without_cublas = mock.patch.multiple(torch, mm=lambda *_, out: out, addmm=lambda *_, out: out)
    with record_launches(H100) as launches, without_cublas:
        backend = Backend(torch.device("cpu"), triton=True)
        runner = build_model_runner(zeros, Shard(spec.arch, spec.precision), plan, backend)
        for name, buffer in runner.buffers.items():
            if name != "inputs":
                buffer.zero_()
        yield SimpleNamespace(runner=runner, plan=plan, launches=launches)


def run_mixed_traffic(engine, steps):
    """Bursts and lulls of short and long prompts, some with a common prefix, in every style of sampling."""
    random = Random(0)
    limits = engine.plan.limits
    scheduler = Scheduler(limits, PagePool(engine.plan.pages), Stats())
    speculator = (
        Speculator(engine.runner.shard.drafter, limits.draft_tokens, is_fixed=True)
        if limits.draft_tokens
        else None
    )
    leader = Leader(
        scheduler, Ranks(ALONE, engine.runner), lambda _: None, speculator=speculator, overlap=True
    )
    prefix = random.choices(range(1, 200), k=100)
    ids = iter(range(10**6))
    while scheduler.stats.steps < steps:
        if leader.is_idle or random.random() < 0.04:
            for _ in range(random.choice([1, 1, 1, 2, 3, 5, 10, 20, 70])):
                own = random.choices(range(1, 200), k=random.randint(1, random.choice([3, 20, 80, 300])))
                prompt = random.choice([[], prefix]) + own
                params = random.choice(STYLES)
                end = len(prompt) + random.randint(1, 30)
                score_from = None if params.prompt_logprobs is None else 1
                scheduler.add(
                    Sequence(Request(next(ids), prompt, len(prompt), end, params, 0, score_from=score_from))
                )
        leader.step()
    return scheduler.stats


def assert_traffic_meets_nothing_new(engine, steps=500):
    runner = engine.runner
    warm_up(ALONE, runner, every_variant=True)
    assert capture_ladders(ALONE, runner) == []
    compiled = {launch.variant for launch in engine.launches}
    engine.launches.clear()

    with mock.patch.object(runner.ops, "capture") as capture:
        stats = run_mixed_traffic(engine, steps)
    assert {launch.variant for launch in engine.launches} - compiled == set()
    assert not capture.called
    assert tuple(runner.graphs.captured) == graph_ladder(engine.plan.limits)
    assert stats.failed_steps == 0
    assert stats.graph_steps == stats.steps
    return stats


@pytest.fixture(scope="module")
def one_real_layer(tmp_path_factory):
    """Llama-3.2-1B's widths, at which tiles and splits are chosen as for a real model."""
    folder = tmp_path_factory.mktemp("layer")
    config = json.loads((SHAPES / "llama-3.2-1b" / "config.json").read_text())
    changes = {"num_hidden_layers": 1, "vocab_size": 1000, "bos_token_id": 1, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_500_mixed_steps_meet_no_new_kernel_variant_and_no_new_graph(one_real_layer):
    with recorded_engine(one_real_layer, "fp8") as engine:
        stats = assert_traffic_meets_nothing_new(engine)
    assert stats.overlapped_steps > 400


def test_steps_that_verify_drafts_meet_nothing_new(one_real_layer):
    with recorded_engine(one_real_layer, "int4", speculative="ngram", max_batch_size=13) as engine:
        stats = assert_traffic_meets_nothing_new(engine, steps=150)
    assert stats.accepted_draft_tokens > 100


def test_an_mtp_layers_passes_are_all_replayed_and_meet_nothing_new(tmp_path):
    model = tiny_model(tmp_path, tokenizer=False, **FAMILIES["glm4_moe"])
    with recorded_engine(model, speculative="mtp", max_batch_size=8) as engine:
        calls = []
        run = engine.runner._run
        engine.runner._run = lambda step, call, *rest: (calls.append(call), run(step, call, *rest))
        stats = assert_traffic_meets_nothing_new(engine, steps=60)
    drafter = engine.runner.builder.drafter
    assert all(call.replays for call in calls if call.segment in drafter.forwards.values())
    assert all(call.replays for call in calls if call.segment is drafter.heads["head"])
    assert stats.accepted_draft_tokens > 50
    assert stats.overlapped_steps > 40


def test_experts_and_windows_meet_nothing_new(tmp_path):
    with recorded_engine(tiny_model(tmp_path, tokenizer=False, **FAMILIES["gpt_oss"])) as engine:
        assert_traffic_meets_nothing_new(engine, steps=150)


def test_without_the_warm_up_the_same_traffic_does_compile(one_real_layer):
    with recorded_engine(one_real_layer) as engine:
        warm_up(ALONE, engine.runner, every_variant=False)
        compiled = {launch.variant for launch in engine.launches}
        run_mixed_traffic(engine, steps=20)
    assert {launch.variant for launch in engine.launches} - compiled


def test_after_a_failed_capture_every_step_runs_eagerly(one_real_layer):
    with recorded_engine(one_real_layer) as engine:
        stale_graph = mock.Mock()
        engine.runner.ops.capture = mock.Mock(side_effect=[stale_graph, RuntimeError("capture invalidated")])
        (failure,) = capture_ladders(ALONE, engine.runner)
        stats = run_mixed_traffic(engine, steps=20)
    assert "capture invalidated" in failure.cause
    assert engine.runner.ops.capture.call_count == 2
    assert not stale_graph.called
    assert (stats.graph_steps, stats.failed_steps) == (0, 0)


def test_a_failed_capture_that_breaks_the_device_names_the_way_out(one_real_layer):
    with recorded_engine(one_real_layer) as engine:
        engine.runner.ops.capture = mock.Mock(side_effect=RuntimeError("capture invalidated"))
        engine.runner.ops.embed = mock.Mock(side_effect=RuntimeError("a sticky error"))
        with pytest.raises(EngineError, match=r"--enforce_eager.*capture invalidated.*a sticky error"):
            capture_ladders(ALONE, engine.runner)


@pytest.mark.parametrize(
    ("batch", "tokens", "drafts"), [(1, 1, 0), (3, 10, 2), (75, 700, 4), (1024, 8192, 15)]
)
def test_a_small_ladder_holds_every_step_that_decodes_or_verifies(batch, tokens, drafts):
    ladder = graph_ladder(replace(limits_of(batch, tokens), draft_tokens=drafts))
    assert len(ladder) <= 72
    assert all(Shape(tokens, batch, tokens).holds(shape) for shape in ladder)
    for sequences, query in product(range(1, batch + 1), range(1, drafts + 2)):
        for total in (sequences - 1 + query, sequences * query):
            if total <= min(tokens, MAX_GRAPH_TOKENS):
                assert any(shape.holds(Shape(total, sequences, query)) for shape in ladder)


def test_a_step_with_prompts_has_a_graph_up_to_1024_tokens_and_little_padding():
    ladder = graph_ladder(replace(limits_of(1024, 8192), draft_tokens=0))
    for tokens, sequences in product(range(2, 1025), (1, 32, 33, 256)):
        if tokens > sequences:
            exact = Shape(tokens, sequences, max_query=tokens - sequences + 1)
            padded = next(shape for shape in ladder if shape.holds(exact))
            assert padded.tokens - tokens < max(64, tokens / 4)
            assert padded.sequences <= 32 or sequences > 32


def test_the_plan_counts_the_ladder():
    spec = resolve_model(str(SHAPES / "llama-3.1-8b"), random_weights=True)

    def graphs_and_bytes(**options):
        plan = plan_memory(spec, None, EngineOptions(model="any", **options), [CARD])
        return len(graph_ladder(plan.limits)), plan.ranks[0].terms["CUDA graphs"]

    graphs, size = graphs_and_bytes(speculative="none")
    more_graphs, larger_size = graphs_and_bytes()  # N-gram drafts are on by default.
    assert (graphs, more_graphs) == (52, 72)
    assert larger_size - size == (more_graphs - graphs) * len(spec.arch.layers) * GRAPH_BYTES_A_LAYER
    assert graphs_and_bytes(enforce_eager=True)[1] == 0
