"""Models that are right in bfloat16, although some of their channels are far too large or small for float16.

Each is a tiny model in which a channel is multiplied by a power of two, and whatever reads it is divided by
the same. That changes no result in any arithmetic that has bfloat16's range.
"""

import inspect
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from tests.checkpoints.reference import assert_matches, edit_json, reference_model
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, run_jobs
from tp_engine import SamplingParams

SCORED = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
REQUESTS = [(list(range(5, 45)), SCORED), (list(range(200, 100, -11)), SCORED)]
FP8 = {"dtype": "float32", "kv_cache_dtype": "fp8"}
FILE_SCALES = (93.7, 71.3)  # Of keys and of values.
# With no experts, so that no near tie of a router decides a result.
MODELS = {name: FAMILIES[name] for name in ("gemma2", "qwen2", "qwen3", "olmo2", "gemma4")}
MODELS["deepseek_v3"] = FAMILIES["deepseek_v3"] | {"first_k_dense_replace": 2}


class Layer:
    """One layer's tensors, which it rescales in place."""

    def __init__(self, tensors, number):
        prefix = f"layers.{number}."
        self.tensors = {name.partition(prefix)[2]: it for name, it in tensors.items() if prefix in name}

    def rows(self, module, head_size, channels, exponent):
        """These channels of each head that a module makes."""
        for name, tensor in self.tensors.items():
            if f"{module}." in name:
                tensor.unflatten(0, (-1, head_size))[:, channels] *= 2.0**exponent

    def columns(self, module, head_size, channels, exponent):
        """These channels of each head that a module reads."""
        for name, tensor in self.tensors.items():
            if name.endswith(f"{module}.weight"):
                tensor.unflatten(1, (-1, head_size))[:, :, channels] *= 2.0**exponent


def rescale(family, layer, channel, exponent):
    """A rotary pair of the keys, a channel of the values, and one of the MLP."""
    layer.rows("up_proj", layer.tensors["mlp.up_proj.weight"].shape[0], channel, exponent)
    layer.columns("down_proj", layer.tensors["mlp.up_proj.weight"].shape[0], channel, -exponent)
    if family == "deepseek_v3":
        layer.rows("kv_a_layernorm", 44, channel, exponent)
        layer.columns("kv_b_proj", 44, channel, -exponent)
        layer.rows("kv_a_proj_with_mqa", 52, [44 + 2 * channel, 45 + 2 * channel], exponent)
        layer.rows("q_b_proj", 24, [16 + 2 * channel, 17 + 2 * channel], -exponent)
        return
    if family == "gemma4":  # Its values are normed, and its heads differ in size from layer to layer.
        size = len(layer.tensors["self_attn.q_norm.weight"])
    else:
        size = {"gemma2": 32, "qwen2": 16, "qwen3": 32, "olmo2": 8}[family]
        layer.rows("v_proj", size, channel, exponent)
        layer.columns("o_proj", size, channel, -exponent)
    keys, queries = ("k_proj", "q_proj") if family in ("gemma2", "qwen2") else ("k_norm", "q_norm")
    layer.rows(keys, size, [channel, channel + size // 2], exponent)
    layer.rows(queries, size, [channel, channel + size // 2], -exponent)
    if family == "qwen2":
        layer.rows("input_layernorm", 96, channel, exponent)
        for projection in ("q_proj", "k_proj", "v_proj"):
            layer.columns(projection, 96, channel, -exponent)


def publish_with_kv_scales(plain, folder):
    """As modelopt does. The keys and the values reach thousands, so fp8 cannot hold them without scales."""
    tensors = {name: it.float() for name, it in load_file(plain / "model.safetensors").items()}
    for number in range(2):
        layer = Layer(tensors, number)
        for module, exponent in {"q_proj": -10, "k_proj": 10, "v_proj": 10}.items():
            layer.rows(module, 1, 0, exponent)
        layer.columns("o_proj", 1, 0, -10)
        for name, scale in zip(("k_proj.k_scale", "v_proj.v_scale"), FILE_SCALES, strict=True):
            tensors[f"model.layers.{number}.self_attn.{name}"] = torch.tensor(scale)
    shutil.copytree(plain, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}
    edit_json(folder / "config.json", quantization_config=settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rescaled")
    for family, config in MODELS.items():
        plain = tiny_model(folder / family, **config)
        edit_json(plain / "config.json", dtype="bfloat16")
        tensors = {name: it.bfloat16() for name, it in load_file(plain / "model.safetensors").items()}
        save_file(tensors, plain / "model.safetensors", {"format": "pt"})
        for number in range(config.get("num_hidden_layers", 2)):
            for channel, exponent in enumerate((15, 30, -30)):
                rescale(family, Layer(tensors, number), channel, exponent)
        rescaled = shutil.copytree(plain, folder / f"{family}-rescaled")
        save_file(tensors, rescaled / "model.safetensors", {"format": "pt"})
    publish_with_kv_scales(folder / "qwen2", folder / "modelopt")
    return folder


@pytest.fixture(scope="module")
def world(folder):
    def job(name, **options):
        return folder / name, SMALL | {"device": "cpu"} | options, REQUESTS

    jobs = {}
    for family in MODELS:
        jobs[family, "default"] = job(f"{family}-rescaled")
        jobs[family, "fp8"] = job(f"{family}-rescaled", **FP8)
        jobs[family, "plain fp8"] = job(family, **FP8)
    for family in ("olmo2", "gemma4"):  # Their later stages need the weights of earlier ones.
        jobs[family, "stages"] = job(f"{family}-rescaled", pp_size=2)
    jobs["modelopt", "numba"] = job("modelopt", **FP8)
    jobs["modelopt", "triton"] = folder / "modelopt", SMALL | FP8 | {"kernels": "triton"}, REQUESTS[1:]
    return run_jobs(2, jobs)


def mean_error(model, outcome):
    """Of the logprobs, against those of transformers in float32."""
    assert outcome.error is None
    errors = []
    for (prompt, _), output in zip(REQUESTS, outcome.outputs, strict=True):
        assert output.finish_reason == "length", output.error
        tokens = torch.tensor(prompt + output.token_ids)
        with torch.no_grad():
            logprobs = reference_model(model)(tokens[None, :-1]).logits[0].log_softmax(-1)
        ours = torch.tensor([it.value for it in output.prompt_logprobs[1:] + output.logprobs])
        errors.append(ours - logprobs.gather(1, tokens[1:, None])[:, 0])
    return float(torch.cat(errors).abs().mean())


@pytest.mark.parametrize("family", MODELS)
def test_the_defaults_keep_the_accuracy_of_a_float16_cache(folder, world, family):
    assert mean_error(folder / family, world[family, "default"]) < 0.002


@pytest.mark.parametrize("family", ["olmo2", "gemma4"])
def test_so_do_the_stages_of_a_pipeline(folder, world, family):
    assert mean_error(folder / family, world[family, "stages"]) < 0.002


@pytest.mark.parametrize("family", MODELS)
def test_an_fp8_cache_gives_the_bits_of_the_model_before_it_was_rescaled(world, family):
    assert [output.finish_reason for output in world[family, "fp8"].outputs] == ["length"] * len(REQUESTS)
    assert world[family, "fp8"].bits == world[family, "plain fp8"].bits


def with_the_files_scales(model, ids):
    """The forward of the model that was published, whose keys and values were 1,024 times smaller."""
    cache = DynamicCache(config=model.config)
    store = cache.update

    def store_rounded(keys, values, *rest, **more):
        pairs = zip((keys, values), (scale / 1024 for scale in FILE_SCALES), strict=True)
        return store(
            *((x / scale).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs), *rest, **more
        )

    cache.update = store_rounded
    # transformers has renamed this argument within the versions that we support.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(ids, **{keyword: cache})


@pytest.mark.parametrize(("kernels", "requests"), [("numba", REQUESTS), ("triton", REQUESTS[1:])])
def test_a_modelopt_file_is_rounded_by_its_own_scales(folder, world, kernels, requests):
    reference = partial(with_the_files_scales, reference_model(folder / "qwen2"))
    assert_matches(reference, world["modelopt", kernels], requests)
