"""Published quantized models on real ranks, against transformers on the numbers that they stand for."""

from functools import cache

import pytest

from tests.checkpoints.gguf_models import write_mixtral
from tests.checkpoints.quantized_models import MODELS, RECIPES, write_quantized
from tests.checkpoints.reference import assert_matches, load_reference
from tests.tiny import tiny_model
from tests.worlds.jobs import SMALL, run_jobs
from tp_engine import SamplingParams
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.resolve import resolve_model

# Between them they have each kind of plane, of piece and of stack. tests/manual runs every recipe.
NAMES = ("gguf", "mixed", "gptq-own-orders", "mxfp4", "latent-fp8", "sparse-fp8")
SCORED = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
REQUESTS = [(list(range(5, 25)), SCORED)]
OPTIONS = SMALL | {"device": "cpu", "dtype": "float32"}
FAULTS = {"speculative": "ngram", "inject_fault": ["kind=error,rank=1,layer=1,step=2"]}


def write_models(folder, names):
    """Each model and its twin."""
    originals = cache(lambda name: tiny_model(folder / "originals" / name, **MODELS[name]))
    return {
        name: write_mixtral(folder / name)
        if name == "gguf"
        else write_quantized(originals(RECIPES[name].model), folder / name, RECIPES[name])
        for name in names
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    models = write_models(folder, NAMES)
    convert(resolve_model(str(models["mixed"][0])), folder / "converted", tp_size=2)
    return models | {"converted": (folder / "converted", models["mixed"][1])}


@pytest.fixture(scope="module")
def world(models):
    """Three ranks cut groups and blocks, in attention and in the experts."""
    options = OPTIONS | FAULTS | {"expert_parallel": False}
    return run_jobs(3, {name: (model, options, REQUESTS) for name, (model, _) in models.items()})


@pytest.mark.parametrize("name", [*NAMES, "converted"])
def test_logprobs_match_at_a_size_that_cuts_groups_and_after_a_failed_step(models, world, name):
    assert_matches(load_reference(models[name][1]), world[name], REQUESTS)
    assert world[name].stats["recovered_steps"] == 1
