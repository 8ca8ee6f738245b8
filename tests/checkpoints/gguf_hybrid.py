"""A Qwen3.5 model as llama.cpp stores it, with blocks of 256 columns that each span two value heads."""

import shutil

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.checkpoints.gguf_models import Type, rounded, tokenizer_keys, write_gguf

KEY_HEADS = 2
GROUP = 2
KEY_DIM = 16
VALUE_DIM = 128
CONFIG = tiny.FAMILIES["qwen3_5_text"] | {
    "attention_bias": False,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": KEY_HEADS * GROUP,
    "linear_key_head_dim": KEY_DIM,
    "linear_value_head_dim": VALUE_DIM,
}
KEYS = {
    "block_count": 3,
    "context_length": 512,
    "embedding_length": 100,
    "feed_forward_length": 116,
    "attention.head_count": 25,
    "attention.head_count_kv": 5,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1000.0,
    "rope.dimension_count": 8,
    "full_attention_interval": 2,
    "ssm.conv_kernel": 4,
    "ssm.state_size": KEY_DIM,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": KEY_HEADS * GROUP,
    "ssm.inner_size": KEY_HEADS * GROUP * VALUE_DIM,
}
TYPES = {"blk.0.ssm_out.weight": Type.Q4_K, "blk.2.ssm_out.weight": Type.Q6_K}


def swap_head_axes(rows):
    """From heads grouped by key head to tiled ones, or back: there are as many groups as heads in one."""
    return rows.unflatten(0, (KEY_HEADS, GROUP, -1)).transpose(0, 1).flatten(0, 2)


def as_stored(name, tensor):
    if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
        queries_and_keys, values = tensor.squeeze().tensor_split([2 * KEY_HEADS * KEY_DIM])
        return torch.cat([queries_and_keys, swap_head_axes(values)])
    if name.endswith("A_log"):
        return -swap_head_axes(tensor).exp()
    if "in_proj_" in name or "dt_bias" in name:
        return swap_head_axes(tensor)
    return tensor + 1 if name.endswith("norm.weight") and "linear_attn" not in name else tensor


def write_qwen35(folder):
    """The GGUF file and its float32 twin."""
    original = tiny.tiny_model(folder / "original", **CONFIG)
    meant = load_file(original / "model.safetensors")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.QWEN35, 3)
    tensors = {}
    for name, tensor in meant.items():
        published = name.replace("dt_bias", "dt_proj.bias").replace("language_model.", "")
        stored_name = names.get_name(published, try_suffixes=(".weight", ".bias"))
        type = TYPES.get(stored_name, Type.F32)
        data = rounded(as_stored(name, tensor).contiguous().numpy(), type)
        tensors[stored_name] = (data, type)
        if stored_name in TYPES:
            meant[name] = swap_head_axes(torch.from_numpy(gguf.dequantize(data, type)).T).T.contiguous()
    twin = shutil.copytree(original, folder / "twin")
    save_file(meant, twin / "model.safetensors")
    return write_gguf(folder / "tiny-Q4_K_M.gguf", "qwen35", KEYS, tensors, tokenizer_keys(original)), twin
