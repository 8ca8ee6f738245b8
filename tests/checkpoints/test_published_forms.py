"""Families whose published files differ from those that transformers saves."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.published_forms import as_published
from tests.checkpoints.reference import assert_holds, assert_same, edit_json, load
from tests.tiny import FAMILIES, tiny_model
from tp_engine.checkpoints.resolve import resolve_model


@pytest.mark.parametrize(
    "family", ["qwen3_vl_moe", "qwen2_5_vl", "kimi_k25", "nemotron_h", "granitemoehybrid"]
)
def test_the_published_form_loads_like_the_one_that_transformers_saves(tmp_path, family):
    saved = tiny_model(tmp_path / "saved", tokenizer=False, **FAMILIES[family])
    published = as_published(shutil.copytree(saved, tmp_path / "published"))
    assert resolve_model(str(published)).arch == resolve_model(str(saved)).arch
    assert_same(load(published, 2, 1), load(saved, 2, 1))


@pytest.mark.parametrize(("family", "block"), [("mistral4", None), ("qwen3_vl_moe", [32, 32])])
def test_stacks_of_fp8_experts_keep_their_values(tmp_path, family, block):
    """Mistral 4 has a scale for each expert. Qwen3-VL has them by block, and has its inputs first."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 32}
    twin = as_published(tiny_model(tmp_path / "twin", tokenizer=False, **FAMILIES[family] | sizes))
    quantized = shutil.copytree(twin, tmp_path / "fp8")
    meant = load_file(twin / "model.safetensors")
    stored = dict(meant)
    for name in [name for name in meant if ".experts." in name]:
        experts, rows, columns = meant[name].shape
        height, width = block or (rows, columns)
        scales = 2.0 ** torch.randint(-3, 3, (experts, rows // height, columns // width))
        codes = meant[name].to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(experts)}
        meant[name] = codes.float() * scales.repeat_interleave(height, 1).repeat_interleave(width, 2)
    save_file(meant, twin / "model.safetensors")
    save_file(stored, quantized / "model.safetensors")
    settings = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": block}
    edit_json(quantized / "config.json", quantization_config=settings)
    assert_holds(quantized, twin, tp_size=3)
