"""The options that take the place of a model's own files."""

import json
import shutil

import pytest

from tests.text.folders import save_sentencepiece
from tests.tiny import SIZES
from tp_engine import SamplingParams
from tp_engine.declarations.buffers import Limits
from tp_engine.entrypoints.cli.main import main
from tp_engine.errors import InputError
from tp_engine.frontend.input_processor import InputProcessor
from tp_engine.frontend.models import make_options, resolve
from tp_engine.frontend.text import load_tokenizer

LIMITS = Limits(4, 64, 64, 16, 0, "float32", "float32")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TEMPLATE = "{{ messages[0].content }}!"


def spec_of(model, **given):
    return resolve(make_options({"model": model, **given}), 1)[1]


def inputs_of(model, **given):
    options, spec, _ = resolve(make_options({"model": model, **given}), 1)
    return InputProcessor(spec, load_tokenizer(spec), options)


def request_of(inputs, **params):
    return inputs.prepare([5], SamplingParams(**params), LIMITS).choices[0].request


def arch_of(folder, config, **given):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama"} | config))
    return spec_of(folder, random_weights=True, **given).arch


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "published",
    [
        {"rope_theta": 777.0, "rope_scaling": None},
        {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
    ],
    ids=["old", "old-scaled", "new"],
)
def test_a_rope_override_keeps_the_models_theta_under_either_name(tmp_path, published, key):
    edited = arch_of(tmp_path, {"rope_parameters": YARN | {"rope_theta": 777.0}})
    assert arch_of(tmp_path, published, hf_overrides={key: YARN}) == edited
    assert edited.max_positions == 2048
    unscaled = arch_of(tmp_path, {"rope_theta": 5.0})
    assert arch_of(tmp_path, published, hf_overrides={key: None, "rope_theta": 5.0}) == unscaled


def test_a_checkpoint_takes_its_overrides_when_it_is_converted(model, tmp_path):
    flags = ["--hf_overrides", '{"rms_norm_eps": 0.5}', "--chat_template", TEMPLATE]
    assert main(["convert", str(model), "--output_dir", str(tmp_path), *flags]) == 0
    spec = spec_of(tmp_path)
    assert spec.arch.norm_eps == 0.5
    assert load_tokenizer(spec).chat_templates == {"default": TEMPLATE}
    with pytest.raises(InputError, match="is converted"):
        spec_of(tmp_path, hf_overrides={"rms_norm_eps": 1})


def test_a_template_is_a_file_or_text(model, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE, "utf-8-sig")
    for template in (tmp_path / "t.jinja", TEMPLATE + "{# a comment #}" * 100):
        inputs = inputs_of(model, chat_template=template)
        job = inputs.prepare({"messages": [{"role": "user", "content": "Hi"}]}, SamplingParams(), LIMITS)
        assert inputs.tokenizer("test").decode(job.prompt_token_ids) == "Hi!"
    with pytest.raises(InputError, match="Cannot read the chat template"):
        spec_of(model, chat_template="absent.jinja")


def test_another_folders_tokenizer_is_used(model, tmp_path):
    with pytest.raises(InputError, match="has no tokenizer"):
        spec_of(model, tokenizer=tmp_path)
    own = save_sentencepiece(tmp_path)
    assert load_tokenizer(spec_of(model, tokenizer=tmp_path)).encode("the name", False) == own.encode(
        "the name"
    )


def test_generation_config_chooses_the_defaults(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    published = {
        "do_sample": True,
        "temperature": 0.5,
        "top_k": 7,
        "max_new_tokens": 3,
        "eos_token_id": [2, 9],
    }
    (folder / "generation_config.json").write_text(json.dumps(published))
    (tmp_path / "generation_config.json").write_text('{"top_k": 4}')

    def settings(**given):
        request = request_of(inputs_of(folder, **given))
        assert request.stop_ids == {2, 9}
        return request.params.temperature, request.params.top_k, request.max_len - 1

    assert settings() == (0.5, 7, 3)
    assert settings(generation_config="vllm") == (1, 0, 63)
    assert settings(generation_config=tmp_path) == (1, 4, 63)
    assert settings(override_generation_config={"temperature": 0.25}) == (0.25, 7, 3)
    assert request_of(inputs_of(folder), max_tokens=9).max_len == 1 + 9
    limited = inputs_of(folder, override_generation_config={"max_new_tokens": 5})
    assert request_of(limited, max_tokens=9).max_len == 1 + 5
    with pytest.raises(InputError, match="cannot set 'num_beams'"):
        settings(override_generation_config={"num_beams": 2})


def test_the_engines_seed_repeats_a_run_and_not_a_request(model):
    def seeds(**given):
        inputs = inputs_of(model, **given)
        return [request_of(inputs).seed, request_of(inputs).seed, request_of(inputs, seed=1).seed]

    first = seeds(seed=0)
    assert first == seeds(seed=0)
    assert len(set(first)) == 3
    for other in (seeds(seed=1), seeds()):
        assert [ours == theirs for ours, theirs in zip(first, other, strict=True)] == [False, False, True]
