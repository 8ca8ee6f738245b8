"""DeepSeek V4's published files, whose names and formats differ from those that transformers saves."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.reference import assert_holds, edit_json
from tests.tiny import FAMILIES, tiny_model
from tp_engine.checkpoints.resolve import resolve_model

SIZES = {"hidden_size": 96, "intermediate_size": 64, "o_lora_rank": 24}
IN_FP8 = re.compile(r".*\.(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w.)\.weight")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}


def published_name(saved):
    name = saved.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def quantized(name, weight, by_nvidia):
    """Return the tensors that stand for a matrix, by their suffixes, and the values that they mean."""
    rows, columns = weight.shape
    if IN_FP8.fullmatch(name):
        scales = 2.0 ** torch.randint(-3, 3, (-(-rows // 32), -(-columns // 32)))
        codes = weight.to(torch.float8_e4m3fn)
        meant = codes.float() * scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
        return {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}, meant
    group = 16 if by_nvidia else 32
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    scales = 2.0 ** torch.randint(-5, 0, (rows, columns // group))
    meant = E2M1[codes.long()] * scales.repeat_interleave(group, 1)
    if by_nvidia:
        halved = (scales / 2).to(torch.float8_e4m3fn)
        return {"weight": packed, "weight_scale": halved, "weight_scale_2": torch.tensor(2.0)}, meant
    return {"weight": packed.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}, meant


@pytest.mark.parametrize("by_nvidia", [False, True])
def test_fp8_attention_and_4_bit_experts_keep_their_values_and_their_formats(tmp_path, by_nvidia):
    torch.manual_seed(0)
    twin = tiny_model(tmp_path / "twin", tokenizer=False, **FAMILIES["deepseek_v4"] | SIZES)
    folder = shutil.copytree(twin, tmp_path / "published")
    meant = load_file(twin / "model.safetensors")
    stored = {"mtp.0.e_proj.weight": torch.ones(2, 2)}
    for name, tensor in meant.items():
        if IN_FP8.fullmatch(name) or ".experts." in name:
            tensors, meant[name] = quantized(name, tensor, by_nvidia)
            stored |= {published_name(name).removesuffix("weight") + end: it for end, it in tensors.items()}
        else:
            stored[published_name(name)] = tensor
    save_file(meant, twin / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    by_modelopt = {"moe_quant_algo": "NVFP4", "ignore": ["*.attn.*", "*.ffn.shared_experts.*"]}
    edit_json(
        folder / "config.json",
        expert_dtype="fp4",
        quantization_config=FP8 | by_modelopt if by_nvidia else FP8,
    )

    assert_holds(folder, twin, tp_size=3)
    from_files = resolve_model(str(folder)).precision.formats
    from_config = resolve_model(str(folder), random_weights=True).precision.formats
    assert {name: it.codes for name, it in from_config.items()} == {
        name: it.codes for name, it in from_files.items()
    }
