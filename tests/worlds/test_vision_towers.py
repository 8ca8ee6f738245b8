"""Every family's vision tower against transformers, under real mpirun."""

from functools import cache

import pytest
import torch

from tests.tiny_vision import (
    VISION_FAMILIES,
    prompt_with,
    random_images,
    reference_logprobs,
    tiny_vision_model,
)
from tests.worlds.image_jobs import ALLOWED, answer
from tests.worlds.jobs import SMALL, run_jobs
from tp_engine import LLM
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model

# Steps of 14 tokens would cut the images, and spread each tower over several steps.
OPTIONS = SMALL | {"device": "cpu", "max_num_tokens": 14, "speculative": "ngram", "num_draft_tokens": 2}
FAULTS = {"inject_fault": "kind=error,rank=1,rate=0.15"}
PIPELINED = ["qwen3_vl", "gemma4"]


def images_of(family):
    """The images of five prompts. The third differs from the first only in one pixel of its last image."""
    first, second = random_images(family)
    changed = second.copy()
    changed[-1, -1] ^= 128
    return [[first, second], [second, first], [first, changed], [first, second], []]


def rounds_of(family):
    prompts = [prompt_with(family, images) for images in images_of(family)]
    return [prompts[:2], prompts[2:]]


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
            jobs["overlapped"] = job("qwen3_5", {"overlap_steps": True})
            jobs["bfloat16"] = job("idefics3", {"dtype": "bfloat16"})
        else:
            for family in PIPELINED:
                jobs[f"{family} in stages"] = job(family, {"pp_size": 3})
                converted = models[family][0].with_name(f"{family} converted")
                convert(resolve_model(str(models[family][0])), converted, tp_size=2)
                jobs[f"{family} resharded"] = job(family, model=converted)
        return run_jobs(ranks, jobs, "tests.worlds.image_jobs")

    return run


def check(model, outputs, tolerance=1e-3):
    family = model.config.model_type
    for images, output in zip(images_of(family), outputs, strict=False):
        prompt, _ = prompt_with(family, images)
        tokens = output.token_ids
        assert len(tokens) == 10, output
        expected = reference_logprobs(model, prompt + tokens[:-1], images)[len(prompt) - 1 :]
        ours = torch.tensor([it[token].logprob for it, token in zip(output.logprobs, tokens, strict=True)])
        assert (ours - expected[range(10), tokens]).abs().max() < tolerance
        assert (ours - expected[:, ALLOWED].amax(1)).abs().max() < tolerance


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


def test_drafts_follow_mrope_in_overlapped_steps(models, outcomes):
    outcome = outcomes(1)["overlapped"]
    check(models["qwen3_5"][1], outcome.outputs)
    assert outcome.stats["overlapped_steps"] > 0
    assert outcome.stats["draft_tokens"] > 0


def test_a_tower_runs_in_bfloat16(models, outcomes):
    check(models["idefics3"][1], outcomes(1)["bfloat16"].outputs, tolerance=0.1)


def test_an_image_comes_back_after_a_killed_rank(models):
    path, model = models["qwen3_vl"]
    with LLM(path, tp_size=2, inject_fault="kind=kill,rank=1,step=5", **OPTIONS) as llm:
        check(model, answer(llm, rounds_of("qwen3_vl")[:1]))
        assert llm.stats()["ranks_lost"] == 1
