"""The tensors that a rank really holds, in its worst step, against its plan."""

import gc
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import answer, mixed_requests
from tp_engine import LLM, SamplingParams
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.kernels.backends import Backend
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import Request, RequestParams, Stats, StepResult
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.worker.build import build_model_runner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKEND = Backend(DEVICE, triton=DEVICE.type == "cuda")
WORST = RequestParams(
    temperature=1,
    top_p=0.9,
    top_k=50,
    min_p=0,
    repetition_penalty=1.1,
    logprobs=20,
    prompt_logprobs=20,
    logit_bias=dict.fromkeys(range(300), 1),
)
NOT_TENSORS = ("collectives", "CUDA graphs", "runtime reserve")


@pytest.fixture(scope="module", params=[301, 128_256])
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), vocab_size=request.param, intermediate_size=700)


def live_tensors():
    gc.collect()
    storages = (
        o.untyped_storage()
        for o in gc.get_objects()
        if type(o) is torch.Tensor and o.device.type == DEVICE.type
    )
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def allocation_peak(action):
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    on_device = (e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == DEVICE.type)
    return max(accumulate(event.nbytes() for event in on_device))


@pytest.mark.parametrize(("tp_size", "quantization"), [(1, None), (2, "int8"), (3, "int4"), (4, "fp8")])
@pytest.mark.parametrize("speculative", ["none", "ngram"])  # Drafts widen the slices of logits.
def test_the_peak_is_within_five_percent_below_the_plan(model, tp_size, quantization, speculative):
    assert_peak_is_as_planned(model, tp_size, quantization, speculative)


@pytest.mark.parametrize("tp_size", [1, 3])
def test_so_it_is_with_recurrent_states(tmp_path, tp_size):
    model = tiny_model(tmp_path, tokenizer=False, **FAMILIES["qwen3_next"])
    assert_peak_is_as_planned(model, tp_size, quantization=None, speculative="ngram")


def test_so_it_is_with_a_sparse_indexer(tmp_path):
    model = tiny_model(tmp_path, tokenizer=False, **FAMILIES["glm_moe_dsa"])
    assert_peak_is_as_planned(model, tp_size=1, quantization=None, speculative="none")


@pytest.mark.parametrize(("tp_size", "quantization", "speculative"), [(1, None, "none"), (3, "int8", "mtp")])
def test_so_it_is_with_latents_and_a_draft_layer(tmp_path, tp_size, quantization, speculative):
    model = with_draft_layer(tmp_path, "deepseek_v3").folder
    assert_peak_is_as_planned(model, tp_size, quantization, speculative)


def assert_peak_is_as_planned(model, tp_size, quantization, speculative):
    options = EngineOptions(
        model=str(model),
        max_num_tokens=256,
        max_batch_size=16,
        max_tokens_in_paged_kvcache=2048,
        speculative=speculative,
    )
    spec = resolve_model(str(model), quantization=quantization, draft_layer=speculative == "mtp")
    plan = plan_memory(spec, None, options, [Device(DEVICE.type, 2**34, 2**34)] * tp_size)
    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    for id in range(16):
        scheduler.add(Sequence(Request(id, list(range(id, id + 16)), 16, 20, WORST, id, score_from=1)))
    step = scheduler.plan(256)
    assert step.plan.num_tokens == 256
    silent = SimpleNamespace(
        capturable=True,
        all_reduce=lambda x: int,
        all_gather=lambda x, out: out.zero_,
        broadcast=lambda x: int,
    )

    before = live_tensors()
    shard = Shard(spec.arch, spec.precision, tp_size)
    runner = build_model_runner(open_source(spec).read, shard, plan, BACKEND, silent if tp_size > 1 else None)
    held = sum(size for address, size in live_tensors().items() if address not in before)
    peak = held + allocation_peak(lambda: runner.launch(step.plan, step.sampling))
    assert isinstance(runner.collect(), StepResult)
    planned = sum(size for name, size in plan.ranks[0].terms.items() if name not in NOT_TENSORS)
    assert 0.95 * planned <= peak <= planned


@pytest.mark.parametrize(("kind", "kv_dtype"), [("cpu", "float16"), ("cuda", "bfloat16")])
def test_a_bfloat16_models_cache_is_float16_only_on_a_cpu(model, kind, kv_dtype):
    spec = resolve_model(str(model), dtype="bfloat16")
    plan = plan_memory(spec, None, EngineOptions(model=str(model)), [Device(kind, 2**34, 2**34)])
    assert plan.limits.kv_dtype == kv_dtype


def test_a_real_allocation_failure_counts_as_out_of_memory_and_the_step_runs_again(model, monkeypatch):
    options = EngineOptions(model=str(model), max_tokens_in_paged_kvcache=64, speculative="none")
    spec = resolve_model(str(model))
    plan = plan_memory(spec, None, options, [Device(DEVICE.type, 2**34, 2**34)])
    runner = build_model_runner(open_source(spec).read, Shard(spec.arch, spec.precision), plan, BACKEND)
    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    scheduler.add(Sequence(Request(0, [5, 6, 7], 3, 4, WORST, 0)))
    step = scheduler.plan(8)

    def run():
        runner.launch(step.plan, step.sampling)
        return runner.collect()

    clean = run()
    with monkeypatch.context() as patch:
        patch.setattr(runner.head, "logits", lambda *_: torch.empty(2**50, device=DEVICE))
        assert run().kind == "oom"
    assert run() == clean


def test_a_real_model_gives_the_same_tokens_in_less_memory_than_its_weights():
    model, requests = "HuggingFaceTB/SmolLM2-135M-Instruct", mixed_requests(2, 6)
    first, other = (
        ([token] * 100, SamplingParams(max_tokens=2, temperature=0, logprobs=0)) for token in (40, 41)
    )
    limits = {"device": "cpu", "max_tokens_in_paged_kvcache": 128}
    with LLM(model, **limits) as llm:
        expected = answer(llm, [*requests, first]).bits
    with LLM(model, device_memory="200MB", kv_host_cache_bytes="20MB", **limits) as llm:
        assert len(llm.engine.plan.offload.layers) > 8
        assert answer(llm, [*requests, first]).bits == expected
        answer(llm, [other])  # The pool holds one of the two.
        returned = answer(llm, [first])
    assert (returned.outputs[0].cached_tokens, returned.bits) == (96, expected[-1:])
