"""Which models take images, and that the others still open as text models."""

import json

import pytest
from safetensors.torch import load_file, save_file

from tests.tiny import FAMILIES, tiny_config
from tests.tiny_vision import tiny_vision_model
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role
from tp_engine.models import read_architecture

TEXT_ONLY = Overrides(language_model_only=True)


@pytest.fixture
def folder(tmp_path):
    tiny_vision_model(tmp_path / "model", "gemma3")
    return tmp_path / "model"


def read_all(spec):
    shard, source = Shard(spec.arch, spec.precision), open_source(spec)
    return {weight.name for weight in shard.stored_weights() if source.read(weight, shard)}


def test_language_model_only_leaves_the_tower_out_of_any_model(folder, tmp_path):
    convert(resolve_model(str(folder)), tmp_path / "converted")
    for path in (folder, tmp_path / "converted"):
        whole, text = resolve_model(str(path)), resolve_model(str(path), overrides=TEXT_ONLY)
        assert "language_model_only" in text.arch.no_vision_reason
        assert read_all(text) == {name for name in read_all(whole) if not name.startswith("vision.")}
        assert read_all(text) != read_all(whole)


def test_a_checkpoint_from_before_towers_opens_as_a_text_model(folder, tmp_path):
    convert(resolve_model(str(folder), overrides=TEXT_ONLY), tmp_path / "old")
    path = tmp_path / "old" / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["arch"]["vision"], manifest["arch"]["no_vision_reason"]
    path.write_text(json.dumps(manifest))
    spec = resolve_model(str(tmp_path / "old"))
    assert spec.arch.vision is None
    assert "embedding" in read_all(spec)


@pytest.mark.parametrize(
    ("dropped", "reason"),
    [(("vision_tower", "projector"), "only the text model"), (("post_layernorm",), "lacks tensors")],
)
def test_files_without_a_whole_tower_open_as_a_text_model_and_say_why(folder, dropped, reason):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: it.clone() for name, it in tensors.items() if not any(word in name for word in dropped)}
    save_file(kept, folder / "model.safetensors")
    spec = resolve_model(str(folder))
    assert spec.arch.vision is None
    assert reason in spec.arch.no_vision_reason
    assert "embedding" in read_all(spec)


def test_quantization_leaves_the_tower_as_it_is(folder):
    spec = resolve_model(str(folder), quantization="int4")
    weights = [it for it in Shard(spec.arch, spec.precision).weights if it.columns]
    assert {it.format.is_quantized for it in weights if it.role is Role.TOWER} == {False}
    assert {it.format.is_quantized for it in weights if it.role is Role.MATRIX} == {True}


def test_a_tower_that_is_not_supported_is_named():
    arch = read_architecture(tiny_config(**FAMILIES["qwen2_5_vl"]).to_dict())
    assert (arch.vision, arch.no_vision_reason) == (None, "The vision tower of qwen2_5_vl is not supported.")
