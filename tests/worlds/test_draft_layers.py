"""--speculative mtp on real ranks. It may change the number of steps, and nothing else."""

import shutil
from bisect import bisect_left
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests, run_jobs
from tp_engine import LLM, SamplingParams
from tp_engine.config import EngineOptions
from tp_engine.entrypoints.cli.main import main
from tp_engine.errors import InputError
from tp_engine.frontend.models import resolve
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.fit import as_planned
from tp_engine.planner.footprint import Device

NAMES = ("deepseek_v3", "glm4_moe", "qwen3_next", "qwen3_5_text")
UNDER_FAULTS = {"deepseek_v3": 2, "qwen3_next": 3}  # With the draft layer's number.
GREEDY = SamplingParams(temperature=0, ignore_eos=True, max_tokens=20, logprobs=0)
PROMPT = list(range(40, 130, 3))  # Longer than a step, so that it is cut into chunks.
ALONE = [(PROMPT, GREEDY)]
SAMPLED = [(PROMPT, replace(GREEDY, temperature=1.0, seed=3, logprobs=None))]
REQUESTS = mixed_requests(20, 24)
SMALL_POOL = SMALL | {"device": "cpu", "max_seq_len": 80, "max_tokens_in_paged_kvcache": 160}
MTP = {"speculative": "mtp", "num_draft_tokens": 3}
OVERLAPPED = MTP | {"overlap_steps": True}
FAULTS = ["kind=error,rank=1,rate=0.1", "kind=oom,rank=0,rate=0.06", "kind=nan,rank=2,rate=0.08"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: with_draft_layer(tmp_path_factory.mktemp(name), name) for name in NAMES}


@pytest.fixture(scope="module")
def world(models, tmp_path_factory):
    def job(folder, requests, **options):
        return folder, SMALL_POOL | {"speculative": "none"} | options, requests

    deepseek = models["deepseek_v3"].folder
    converted = tmp_path_factory.mktemp("converted")
    assert (
        main(["convert", "--model_dir", str(deepseek), "--output_dir", str(converted), "--tp_size", "2"]) == 0
    )
    overflowing = shutil.copytree(deepseek, tmp_path_factory.mktemp("overflowing") / "model")
    tensors = load_file(deepseek / "model.safetensors")
    tensors["model.layers.2.hnorm.weight"][0] = torch.inf
    save_file(tensors, overflowing / "model.safetensors")

    jobs = {name: job(model.folder, ALONE, **MTP) for name, model in models.items()}
    for name, layer in UNDER_FAULTS.items():
        jobs[name, "overlapped"] = job(models[name].folder, ALONE, **OVERLAPPED)
        faults = [f"kind=error,rank=0,layer={layer},rate=0.05", *FAULTS]
        jobs[name, "plain"] = job(models[name].folder, ALONE + SAMPLED + REQUESTS)
        jobs[name, "faulty"] = job(models[name].folder, REQUESTS, inject_fault=faults, **OVERLAPPED)
    jobs["sampled"] = job(deepseek, SAMPLED, **OVERLAPPED)
    jobs["adaptive"] = job(deepseek, REQUESTS[:4], speculative=None, max_batch_size=2)
    jobs["default"] = job(deepseek, ALONE, speculative=None, num_draft_tokens=3)
    jobs["converted"] = job(converted, ALONE, **MTP)
    jobs["converted, plain"] = job(converted, ALONE)
    jobs["overflowing"] = job(overflowing, ALONE, **MTP)
    jobs["once"] = job(deepseek, ALONE, inject_fault="kind=error,rank=2,layer=2,step=4", **MTP)
    return run_jobs(3, jobs)


def draft_counts(outcome):
    return outcome.stats["draft_tokens"], outcome.stats["accepted_draft_tokens"]


@pytest.mark.parametrize("name", NAMES)
def test_drafts_are_accepted_exactly_as_often_as_those_of_the_layer_in_transformers(world, models, name):
    (output,) = world[name].outputs
    drafted, accepted = models[name].count_drafts(PROMPT, output.token_ids, length=3)
    assert draft_counts(world[name]) == (drafted, accepted)
    assert 5 < accepted < drafted


@pytest.mark.parametrize("name", UNDER_FAULTS)
def test_overlap_changes_neither_the_output_nor_how_many_drafts_are_accepted(world, name):
    overlapped = world[name, "overlapped"]
    assert overlapped.bits == world[name].bits
    assert overlapped.stats["accepted_draft_tokens"] == world[name].stats["accepted_draft_tokens"]
    assert overlapped.stats["overlapped_steps"] > overlapped.stats["steps"] / 2


@pytest.mark.parametrize("name", UNDER_FAULTS)
def test_failed_steps_in_a_small_pool_change_no_bit_and_leak_no_page(world, name):
    faulty = world[name, "faulty"]
    assert faulty.bits == world[name, "plain"].bits[2:]
    stats = faulty.stats
    assert stats["recovered_steps"] == stats["failed_steps"] > stats["steps"] / 10
    assert stats["preemptions"] > 0
    assert stats["cached_tokens"] > 0
    assert stats["accepted_draft_tokens"] > 20
    assert stats["pages_in_use"] == 0
    assert any("mtp.py" in record["traceback"] for record in stats["failures"])


def test_greedy_sampled_and_adaptive_outputs_are_those_of_plain_decoding(world):
    greedy, sampled, *others = world["deepseek_v3", "plain"].bits
    assert world["deepseek_v3"].bits == [greedy]
    assert world["sampled"].bits == [sampled]
    assert world["sampled"].stats["accepted_draft_tokens"] > 5  # Only with the model's own noise.
    assert world["adaptive"].bits == others[:4]


def test_a_checkpoint_carries_the_layer_at_any_tp_size_and_runs_without_it(world):
    assert world["converted"].bits == world["converted, plain"].bits == world["deepseek_v3"].bits
    assert draft_counts(world["converted"]) == draft_counts(world["deepseek_v3"])


def test_a_failure_in_the_layer_rolls_its_step_back(world):
    assert world["once"].bits == world["deepseek_v3"].bits
    (record,) = world["once"].stats["failures"]
    assert (record["step"], record["ranks"], record["action"]) == (4, [2], "retry")


def test_a_layer_that_gives_nan_is_turned_off_and_costs_no_request(world):
    assert world["overflowing"].bits == world["deepseek_v3"].bits
    assert "turn speculation off" in world["overflowing"].stats["failures"][-1]["action"]


def test_a_rank_that_is_killed_in_the_layer_changes_no_bit(world, models):
    options = SMALL_POOL | OVERLAPPED | {"inject_fault": "kind=kill,rank=1,layer=2,step=9"}
    with LLM(str(models["deepseek_v3"].folder), tp_size=3, **options) as llm:
        outcome = answer(llm, REQUESTS[:8])
    assert outcome.bits == world["deepseek_v3", "plain"].bits[2:10]
    assert (outcome.stats["ranks_lost"], outcome.stats["pages_in_use"]) == (1, 0)


def test_the_layer_drafts_by_default(world):
    assert draft_counts(world["default"]) == draft_counts(world["deepseek_v3"])


def test_by_default_the_layer_is_left_out_if_it_would_cost_context(models):
    options, spec, _ = resolve(EngineOptions(model=str(models["glm4_moe"].folder), max_num_tokens=16), 1)

    def plan_within(size, **changes):
        return plan_memory(spec, None, replace(options, **changes), [Device("cpu", size, size)])

    roomy = plan_within(2**32)
    assert as_planned(spec, options, roomy) == (spec, replace(options, speculative="mtp"))

    def has_whole_context(size):
        plan = plan_within(size, speculative="mtp")
        return plan.fits and plan.limits.max_seq_len == roomy.limits.max_seq_len

    size = bisect_left(range(2**32), True, key=has_whole_context) - 1
    tight = plan_within(size)
    assert (tight.limits.max_seq_len, tight.limits.draft_tokens) == (roomy.limits.max_seq_len, 15)
    assert as_planned(spec, options, tight)[0].arch.draft_layer is None
    assert "The MTP layer is left out" in " ".join(tight.advice)


def test_a_damaged_layer_is_left_out_by_default_and_refused_if_asked_for(models, tmp_path, caplog):
    folder = shutil.copytree(models["deepseek_v3"].folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.2.hnorm.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert resolve(EngineOptions(model=str(folder)), 1)[1].arch.draft_layer is None
    assert "hnorm" in caplog.text
    with pytest.raises(InputError, match="hnorm"):
        resolve(EngineOptions(model=str(folder), speculative="mtp"), 1)


def test_a_model_with_no_draft_layer_and_a_pipeline_are_refused(models, tiny, tmp_path):
    saved_without = tiny_model(tmp_path, **FAMILIES["deepseek_v3"])
    for folder in (tiny, saved_without):
        with pytest.raises(InputError, match="has no draft layer"):
            resolve(EngineOptions(model=str(folder), speculative="mtp"), 1)
    with pytest.raises(InputError, match="pp_size"):
        resolve(EngineOptions(model=str(models["glm4_moe"].folder), speculative="mtp", pp_size=2), 2)
