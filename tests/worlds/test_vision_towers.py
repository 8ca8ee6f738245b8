"""Every family's vision tower against transformers, under real mpirun."""

import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.draft_layers import QWEN_NAMES
from tests.tiny_vision import (
    VISION_FAMILIES,
    tiny_vision_model,
)
from tests.worlds.image_jobs import answer, check, rounds_of
from tests.worlds.jobs import SMALL, run_jobs
from tp_engine import LLM
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model

# Steps of 14 tokens would cut the images, and spread each tower over several steps.
OPTIONS = SMALL | {"device": "cpu", "max_num_tokens": 14, "speculative": "ngram", "num_draft_tokens": 2}
FAULTS = {"inject_fault": "kind=error,rank=1,rate=0.15"}
DRAFTS = {"num_draft_tokens": 2, "overlap_steps": True}
PIPELINED = ["qwen3_vl", "gemma4"]


def with_mtp(folder):
    """Copy a Qwen3.5 model, and give it an MTP layer that is its own attention layer."""
    copy = shutil.copytree(folder, folder.with_name("with MTP"))
    tensors = load_file(copy / "model.safetensors")
    layer = next(name for name in tensors if "self_attn" in name).partition("self_attn")[0]
    draft = {
        name.replace(layer, "mtp.layers.0."): it.clone() for name, it in tensors.items() if layer in name
    }
    draft |= {f"{name}.weight": torch.zeros(100) for name in QWEN_NAMES} | {
        "mtp.fc.weight": torch.eye(100, 200)
    }
    save_file(tensors | draft, copy / "model.safetensors")
    return copy


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return {name: (folder / name, tiny_vision_model(folder / name, name)) for name in VISION_FAMILIES}


@pytest.fixture(scope="module")
def outcomes(models):
    def job(family, options=(), model=None):
        return model or models[family][0], OPTIONS | dict(options), rounds_of(family)

    @cache
    def run(ranks):
        jobs = {family: job(family, FAULTS if ranks > 1 else {}) for family in VISION_FAMILIES}
        if ranks == 1:
            jobs["ngram"] = job("qwen3_5", DRAFTS)
            jobs["mtp"] = job("qwen3_5", DRAFTS | {"speculative": "mtp"}, with_mtp(models["qwen3_5"][0]))
            itself = {"speculative": "draft", "draft_model": str(models["qwen3_vl"][0])}
            jobs["draft"] = job("qwen3_vl", DRAFTS | itself)
            jobs["bfloat16"] = job("idefics3", {"dtype": "bfloat16"})
        else:
            for family in PIPELINED:
                jobs[f"{family} in stages"] = job(family, {"pp_size": 3})
                converted = models[family][0].with_name(f"{family} converted")
                convert(resolve_model(str(models[family][0])), converted, tp_size=2)
                jobs[f"{family} resharded"] = job(family, model=converted)
        return run_jobs(ranks, jobs, "tests.worlds.image_jobs")

    return run


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_images_match_transformers_and_each_is_encoded_once(models, outcomes, family):
    outcome = outcomes(1)[family]
    check(models[family][1], outcome.outputs)
    assert outcome.stats["encoded_images"] == 3
    assert outcome.stats["cached_tokens"] > 0


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_three_ranks_match_transformers_through_failed_steps(models, outcomes, family):
    outcome = outcomes(3)[family]
    check(models[family][1], outcome.outputs)
    assert outcome.stats["failed_steps"] > 0


@pytest.mark.parametrize("way", ["in stages", "resharded"])
@pytest.mark.parametrize("family", PIPELINED)
def test_pipelines_and_converted_checkpoints_take_images(models, outcomes, family, way):
    check(models[family][1], outcomes(3)[f"{family} {way}"].outputs)


@pytest.mark.parametrize(
    ("method", "family"), [("ngram", "qwen3_5"), ("mtp", "qwen3_5"), ("draft", "qwen3_vl")]
)
def test_drafts_follow_mrope_in_overlapped_steps(models, outcomes, method, family):
    outcome = outcomes(1)[method]
    check(models[family][1], outcome.outputs)
    assert outcome.stats["overlapped_steps"] > 0
    assert outcome.stats["draft_tokens"] > 0


def test_a_tower_runs_in_bfloat16(models, outcomes):
    check(models["idefics3"][1], outcomes(1)["bfloat16"].outputs, tolerance=0.1)


def test_an_image_comes_back_after_a_killed_rank(models):
    path, model = models["qwen3_vl"]
    with LLM(path, tp_size=2, inject_fault="kind=kill,rank=1,step=5", **OPTIONS) as llm:
        check(model, answer(llm, rounds_of("qwen3_vl")[:1]))
        assert llm.stats()["ranks_lost"] == 1
