"""Pipeline stages on real MPI ranks. On the CPU, stages must not change a single bit."""

import copy
from dataclasses import replace

import pytest

from tests.checkpoints.reference import assert_matches, reference_model
from tests.gpu_check.adapter import write_and_merge_adapter
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests, run_jobs
from tp_engine import LLM, InputError, SamplingParams
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device

OPTIONS = SMALL | {"device": "cpu", "speculative": "none"}
GREEDY = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=0)
STEM = list(range(5, 35))
FEW = [([*STEM, 5], GREEDY), ([*STEM[:25], 9], GREEDY), (STEM[::-1], replace(GREEDY, prompt_logprobs=0))]
TUNED = [(prompt, replace(params, lora="tuned")) for prompt, params in FEW]
GRAMMAR = SamplingParams(max_tokens=20, seed=1, json_schema={"enum": ["abcdef", "fedcba"]})
MANY = [*mixed_requests(12, 24), (STEM[:4], GRAMMAR)]
POISON = 295
FAULTS = [f"kind={kind},rank={rank},rate=0.02" for kind in ("error", "oom", "nan") for rank in range(4)]
# Between them these have each kind of cache, and everything that a stage can hand on.
STAGED_FAMILIES = ("gemma4", "gemma3_text", "deepseek_v3")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    models = {name: tiny_model(folder / name, **FAMILIES[name]) for name in STAGED_FAMILIES}
    models["five"] = tiny_model(folder / "five", num_hidden_layers=5, tie_word_embeddings=True)
    models["untied"] = tiny_model(folder / "untied", num_hidden_layers=5, tie_word_embeddings=False)
    models["deep"] = tiny_model(folder / "deep", num_hidden_layers=12, intermediate_size=400)
    models["converted"] = folder / "converted"
    convert(resolve_model(str(models["five"])), models["converted"], tp_size=2)
    return models


@pytest.fixture(scope="module")
def tuned(models):
    """The reference for an adapter, which is written beside the model."""
    model = copy.deepcopy(reference_model(models["untied"]))
    write_and_merge_adapter(models["untied"].with_name("tuned"), model)
    return model


def memory_that_needs_offload(model):
    """For four ranks that divide it, in two stages."""
    options = EngineOptions(model=str(model), pp_size=2, device_memory=2**30, **OPTIONS)
    spec = resolve_model(str(model))
    roomy = plan_memory(spec, None, options, [Device("cpu", 2**30, 2**30)] * 4)
    memory = roomy.tightest.total - roomy.tightest.terms["weights"] // 10
    assert plan_memory(spec, None, options, [Device("cpu", memory, memory)] * 4).offload.layers
    return 4 * memory


@pytest.fixture(scope="module")
def world(models, tuned):
    def job(requests, model="five", **options):
        return models[model], OPTIONS | {"pp_size": 2} | options, requests

    small_pool = {"max_tokens_in_paged_kvcache": 96, "kv_host_cache_bytes": 2**20}
    jobs = {
        "five": job(FEW),
        "converted": job(FEW, "converted"),
        "resharded": job(FEW, "converted", pp_size=4),
        "four stages of gemma4": job(FEW, "gemma4", pp_size=4),
        "clean": job(MANY),
        "faulty": job(MANY, inject_fault=FAULTS, **small_pool),
        "gloo": job(MANY[:4], collectives="torch", inject_fault=FAULTS),
        "adapter": job(TUNED, "untied", lora_modules={"tuned": models["untied"].with_name("tuned")}),
        "offload": job(FEW, "deep", device_memory=memory_that_needs_offload(models["deep"])),
        "poisoned": job([*MANY[:4], ([POISON], GREEDY)], inject_fault=f"kind=error,rank=3,token={POISON}"),
        "three stages": job(FEW, pp_size=3),
    }
    return run_jobs(4, jobs | {name: job(FEW, name) for name in STAGED_FAMILIES})


@pytest.mark.parametrize("name", ["five", *STAGED_FAMILIES])
def test_two_stages_of_two_ranks_match_transformers(world, models, name):
    assert_matches(reference_model(models[name]), world[name], FEW)
    assert (world[name].stats["tp_size"], world[name].stats["pp_size"]) == (2, 2)
    assert world[name].outputs[1].cached_tokens == 24


def test_shared_caches_and_layer_inputs_cross_every_cut(world, models):
    assert_matches(reference_model(models["gemma4"]), world["four stages of gemma4"], FEW)


@pytest.mark.parametrize("name", ["converted", "resharded"])
def test_a_checkpoint_serves_any_number_of_stages(world, models, name):
    assert_matches(reference_model(models["five"]), world[name], FEW)


def test_failed_steps_in_either_stage_change_no_bit_and_leak_no_page(world):
    stats = world["faulty"].stats
    assert world["faulty"].bits == world["clean"].bits
    assert {rank for record in stats["failures"] for rank in record["ranks"]} == {0, 1, 2, 3}
    assert stats["recovered_steps"] == stats["failed_steps"]
    assert stats["preemptions"] > 0
    assert stats["pages_in_use"] == 0
    assert world["clean"].stats["overlapped_steps"] > world["clean"].stats["steps"] / 2


def test_torch_distributed_sends_and_receives_drain_too(world):
    assert world["gloo"].bits == world["clean"].bits[:4]
    assert world["gloo"].stats["failed_steps"] > 0


def test_an_adapter_changes_the_layers_of_every_stage(world, tuned):
    assert_matches(tuned, world["adapter"], TUNED)


def test_each_stage_offloads_its_own_layers(world, models):
    assert_matches(reference_model(models["deep"]), world["offload"], FEW)


def test_a_poison_request_fails_alone(world):
    assert world["poisoned"].bits[:4] == world["clean"].bits[:4]
    assert "injected fault" in world["poisoned"].outputs[4].error


def test_stages_must_divide_the_ranks_that_mpirun_started(world):
    assert isinstance(world["three stages"].error, InputError)
    assert "pp_size is 3, but mpirun started 4 ranks" in str(world["three stages"].error)


def test_a_killed_rank_in_either_stage_changes_no_bit(world, models):
    kills = ["kind=kill,rank=3,step=10", "kind=kill,rank=1,step=25"]
    with LLM(models["five"], tp_size=2, pp_size=2, inject_fault=kills, **OPTIONS) as llm:
        outcome = answer(llm, MANY[:4])
    assert outcome.bits == world["clean"].bits[:4]
    assert [record["ranks"] for record in outcome.stats["failures"]] == [[3], [1]]
