"""Tiny GGUF models, written by the gguf package."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import msgspec
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import tiny

Type = gguf.GGMLQuantizationType
# What llama.cpp's converter wrote for FAMILIES. tests/manual/llama_cpp_files.py records it.
HEADERS = Path(__file__).parents[1] / "fixtures" / "gguf-headers.json"
_GEMMA = {"query_pre_attn_scalar": 16, "head_dim": 16, "vocab_size": 276}


def _yarn(mscale):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16, "rope_theta": 1000.0}
    return {"rope_parameters": rope | {"mscale": mscale, "mscale_all_dim": mscale}}


# GGUF has no key for some settings, so those take the values that llama.cpp assumes.
_ASSUMED = {
    "llama-biases-tied": {},
    "llama-linear-mha": {},
    "llama3": {"vocab_size": 301},
    "qwen2-yarn": {},
    "qwen3": {},
    "phi3": {},
    "phi3-longrope": {},
    "olmo2": {},
    "smollm3": {},
    "granite": {},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4": {"vocab_size": 276, "vocab_size_per_layer_input": 276},
    "gemma4_text": {"vocab_size": 276},
    "mixtral": {},
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_moe": {"mlp_only_layers": []},
    "granitemoe": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "glm4_moe": {},
    "qwen3_next": {"mlp_only_layers": []},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "mistral3": {},
    "qwen2_5_vl": {"use_sliding_window": False},
    "qwen3_vl": {},
    "qwen3_vl_moe": {"mlp_only_layers": []},
    "minimax_m2": {"rotary_dim": 8},
    "deepseek_v2": {},
    "deepseek_v3": _yarn(0.7),
    "mistral4": _yarn(1.0),
    "nemotron_h": {"hybrid_override_pattern": "ME*ME", "mamba_head_dim": 32},
    "nemotron_h dense": {"hybrid_override_pattern": "M-*M-", "mamba_head_dim": 32},
    "granitemoehybrid": {},
    "granitemoehybrid dense": {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 1},
}
FAMILIES = {name: tiny.FAMILIES[name.split()[0]] | changes for name, changes in _ASSUMED.items()}

# Whole blocks of 256, which a shard's edge cuts at tp_size 3.
MIXTRAL = {
    "family": "mixtral",
    "hidden_size": 256,
    "num_attention_heads": 8,
    "head_dim": 32,
    "intermediate_size": 256,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}
MIXTRAL_KEYS = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": 256,
    "feed_forward_length": 256,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1000.0,
    "expert_count": 3,
    "expert_used_count": 2,
}
# The rest is F32.
MIXTRAL_TYPES = {
    "token_embd": Type.IQ4_XS,
    "output": Type.Q6_K,
    "blk.0.attn_q": Type.Q4_K,
    "blk.0.attn_k": Type.Q4_K,
    "blk.0.attn_v": Type.IQ4_NL,
    "blk.0.attn_output": Type.Q5_K,
    "blk.0.ffn_gate_exps": Type.Q2_K,
    "blk.0.ffn_up_exps": Type.Q2_K,
    "blk.0.ffn_down_exps": Type.Q3_K,
    "blk.1.attn_q": Type.Q5_0,
    "blk.1.attn_k": Type.BF16,
    "blk.1.attn_v": Type.Q5_1,
    "blk.1.attn_output": Type.Q8_0,
    "blk.1.ffn_gate_inp": Type.F16,
    "blk.1.ffn_gate_exps": Type.Q4_0,
    "blk.1.ffn_up_exps": Type.Q4_1,
    "blk.1.ffn_down_exps": Type.MXFP4,
}
# The package cannot round to these, so they get random bytes, and these float16 scales at these offsets.
K_SCALES = {
    Type.IQ4_XS: {0: 5e-5},
    Type.IQ4_NL: {0: 1e-3},
    Type.Q2_K: {80: 4e-3, 82: 6e-3},
    Type.Q3_K: {108: 1.5e-3},
    Type.Q4_K: {0: 2e-4, 2: 1.5e-3},
    Type.Q5_K: {0: 1e-4, 2: 1.5e-3},
    Type.Q6_K: {208: 5e-5},
}


def write_gguf(path, architecture, keys, tensors, general=(), **writer_options):
    """`keys` are the architecture's own. A tensor is an array of floats, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in ({f"{architecture}.{key}": it for key, it in keys.items()} | dict(general)).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored_tensors(path):
    return {
        tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors
    }


def rounded(weights, type):
    if type not in K_SCALES:
        return gguf.quantize(weights, type)
    block, size = gguf.GGML_QUANT_SIZES[type]
    data = np.random.default_rng(weights.size).integers(
        256, size=(weights.size // block, size), dtype=np.uint8
    )
    for offset, scale in K_SCALES[type].items():
        scales = scale * (1 + weights.reshape(len(data), -1)[:, :1])
        data[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return data.reshape(*weights.shape[:-1], -1)


def tokenizer_keys(folder):
    description = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(description["vocab"], key=description["vocab"].get)
    padding = [f"[PAD{id}]" for id in range(len(tokens), tiny.SIZES["vocab_size"])]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3) + [5] * len(padding),
        "tokenizer.ggml.merges": tiny.MERGES,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 0,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
    }


def mixtral_tensors(original: Path, twin: Path):
    """The tensors of MIXTRAL as GGUF holds them. `twin` becomes a model of what the package decodes."""
    meant = load_file(original / "model.safetensors")
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 2)
    sources = {}
    for name in sorted(meant):
        module = name.removesuffix(".weight")
        if ".experts." in name:
            _, _, layer, *_, matrix = module.split(".")
            module = f"layers.{layer}.feed_forward.experts.{matrix}"
        sources.setdefault(names.get_name(module), []).append(name)

    tensors = {}
    for stored_name, parts in sources.items():
        weights = torch.stack([meant[name] for name in parts]).squeeze(0).numpy()
        type = MIXTRAL_TYPES.get(stored_name, Type.F32)
        data = rounded(weights, type)
        values = torch.from_numpy(gguf.dequantize(data, type).copy())
        if stored_name.endswith(("attn_q", "attn_k")):
            values = values.unflatten(0, (-1, 16, 2)).transpose(1, 2).flatten(0, 2)
        meant |= dict(zip(parts, values if len(parts) > 1 else [values], strict=True))
        tensors[f"{stored_name}.weight"] = (data, type)
    shutil.copytree(original, twin)
    save_file({name: it.clone() for name, it in meant.items()}, twin / "model.safetensors")
    return tensors


def write_mixtral(folder: Path) -> tuple[Path, Path]:
    """The GGUF file and its float32 twin."""
    original = tiny.tiny_model(folder / "original", **MIXTRAL)
    tensors = mixtral_tensors(original, folder / "twin")
    path = write_gguf(folder / "tiny-Q4_K_M.gguf", "llama", MIXTRAL_KEYS, tensors, tokenizer_keys(original))
    return path, folder / "twin"


def assert_same_architecture(actual, expected):
    """But for float32 rounding of its numbers, the 1 that GGUF has added to norms, and any draft layer."""

    def leaves(value, path=""):
        if not isinstance(value, dict | list | tuple):
            return {path: value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in leaves(item, f"{path}.{name}").items()}

    def flat(arch):
        arch = replace(arch, vision=None, no_vision_reason="")  # GGUF has a tower in a file of its own.
        return leaves(
            msgspec.to_builtins(replace(arch, norm_offset=0.0, unused_tensors=(), draft_layer=None))
        )

    import pytest  # `make gpu-check` imports this file on machines that have none.

    ours = flat(actual)
    theirs = flat(expected)
    close = {key: pytest.approx(it, rel=1e-6) if isinstance(it, float) else it for key, it in theirs.items()}
    differing = [key for key in ours | theirs if ours.get(key) != close.get(key)]
    assert not differing, [(key, ours.get(key), theirs.get(key)) for key in differing[:5]]
