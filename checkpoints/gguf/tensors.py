"""Maps a GGUF model's tensors to the names and row order that the layers declare."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from tp_engine.checkpoints.entry import AnyEntry, Entry, PackedEntry
from tp_engine.checkpoints.gguf import hybrids, mla
from tp_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from tp_engine.checkpoints.gguf.container import GgufModel, StoredTensor
from tp_engine.checkpoints.gguf.header import positive_floats
from tp_engine.checkpoints.hf import published
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.weights import EXPERT, expert_name
from tp_engine.errors import InputError
from tp_engine.models.config import MAX_EXPERTS

if TYPE_CHECKING:
    from torch import Tensor

MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{it}": f"self_attn.{it}_proj" for it in ("q", "k", "v", "qkv")},
    **{f"attn_{it}_norm": f"self_attn.{it}_norm" for it in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{it}_exps": f"mlp.experts.{EXPERT}.{it}_proj" for it in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{it}_shexp": f"mlp.shared_expert.{it}_proj" for it in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
# Where a family gives one of those names another meaning, or has modules and tensors of its own.
FAMILY_MODULES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    **{it: {"ffn_norm": "pre_feedforward_layernorm"} for it in ("gemma2", "gemma3_text", "gemma4_text")},
    **dict.fromkeys(hybrids.FAMILIES, hybrids.MODULES),
    "nemotron_h": hybrids.MAMBA_MODULES | {"attn_norm": "norm"},
    "granitemoehybrid": hybrids.MAMBA_MODULES
    | {f"ffn_{it}": f"mlp.shared_expert.{it}_proj" for it in ("gate", "up", "down")},
}
# Tensors that are no module's weight or bias.
LAYER_TENSORS = {
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_down_exps.scale": "mlp.gate.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
IN_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<rest>.*)")
# llama.cpp's converter permutes these families' Q and K rows for interleaved RoPE.
INTERLEAVED_ROPE_FAMILIES = (
    *("llama", "mistral", "ministral3", "mixtral", "smollm3"),
    *("granite", "granitemoe", "granitemoehybrid", "nemotron_h"),
)


def declared_tensors(model: GgufModel, arch: Architecture) -> dict[str, AnyEntry]:
    """Return the model's tensors by declared name, refusing any mismatch with `arch`."""
    if unknown := sorted({tensor.type.name for tensor in model.tensors.values()} - BLOCK_TYPES.keys()):
        raise InputError(
            f"{model.path} has tensors of type {', '.join(unknown)}, which cannot be read. "
            f"These can: {', '.join(BLOCK_TYPES)}."
        )
    listed: dict[str, AnyEntry] = {}
    stored, scales = _without_nvfp4_scales(model, arch.family)
    for name, joined in mla.take_joined(stored).items():
        listed[_declared_name(name, arch.family)] = joined
    for name, tensor in stored.items():
        if name not in ROPE_TENSORS:
            listed.update(_entries(name, _declared_name(name, arch.family), tensor, scales.get(name)))
    if any(".ssm_" in name for name in stored):
        listed = _hybrid_tensors(listed, arch)
    tensors = published.checked_tensors(listed, arch, model.path)
    if arch.delta_nets:
        return hybrids.with_grouped_heads(tensors, arch)
    if arch.family in INTERLEAVED_ROPE_FAMILIES:
        head_dim = arch.attentions[0].head_dim
        for name, entry in tensors.items():
            if ".q_proj." in name or ".k_proj." in name:
                tensors[name] = entry.rows(_deinterleaved_rows(entry.shape[0], head_dim))
    return tensors


def _without_nvfp4_scales(
    model: GgufModel, family: str
) -> tuple[dict[str, StoredTensor], dict[str, list[float]]]:
    """Separate the NVFP4 matrices' global scales from the other tensors, and drop their activations' scales.

    The scales are returned by the name of their matrix: one number, or one for each expert.
    """
    tensors = dict(model.tensors)
    scales = {}
    for name, tensor in model.tensors.items():
        if tensor.type.name != "NVFP4":
            continue
        module = name.removesuffix(".weight")
        tensors.pop(f"{module}.input_scale", None)
        is_routers = family == "gemma4_text" and module.endswith("ffn_down_exps")  # It has the same effect.
        if f"{module}.scale" in tensors and not is_routers:
            scales[name] = positive_floats(tensors, f"{module}.scale")
            if len(scales[name]) != math.prod(tensor.shape[:-2]):
                raise InputError(f"{module}.scale in {model.path} must have one number for each matrix.")
            del tensors[f"{module}.scale"]
    return tensors, scales


def _hybrid_tensors(listed: dict[str, AnyEntry], arch: Architecture) -> dict[str, AnyEntry]:
    draft_layer = f"model.layers.{len(arch.layers)}."
    restored: dict[str, AnyEntry] = {}
    for name, entry in listed.items():
        if not name.startswith(draft_layer):
            restored.update(hybrids.as_published(name, entry, arch))
    return restored


def _declared_name(name: str, family: str) -> str:
    """Translate a GGUF tensor name. An unknown name is kept, to be reported as left over."""
    match = IN_LAYER.fullmatch(name)
    module, _, suffix = (match["rest"] if match else name).rpartition(".")
    if match is None:
        return f"{MODULES.get(module, module)}.{suffix}"
    own_names = FAMILY_MODULES.get(family, {})
    module = own_names.get(module) or LAYER_MODULES.get(module, module)
    tensor = own_names.get(match["rest"]) or LAYER_TENSORS.get(match["rest"], f"{module}.{suffix}")
    return f"model.layers.{match['layer']}.{tensor}"


def _entries(
    name: str, declared: str, tensor: StoredTensor, scales: list[float] | None
) -> Iterator[tuple[str, AnyEntry]]:
    if declared.endswith("shared_expert_gate.weight") and len(tensor.shape) == 1:
        tensor = StoredTensor((1, *tensor.shape), tensor.type, tensor.data[None])
    if EXPERT not in declared or len(tensor.shape) < 2 or tensor.shape[0] > MAX_EXPERTS:
        yield declared, _entry(name, tensor, scales[0] if scales else 1.0)
        return
    for expert, data in enumerate(tensor.data):
        single = StoredTensor(tensor.shape[1:], tensor.type, data)
        yield (
            expert_name(declared, expert),
            _entry(name, single, scales[expert % len(scales)] if scales else 1.0),
        )


def _entry(name: str, tensor: StoredTensor, scale: float) -> AnyEntry:
    block_type = BLOCK_TYPES[tensor.type.name]
    if len(tensor.shape) == 2:
        rows, columns = tensor.shape
        read = partial(block_type.read, tensor.data, row_scale=scale)
        return PackedEntry(name, (rows, columns), block_type.format, read)

    def load_vector() -> "Tensor":
        (values,) = block_type.read(tensor.data[None], range(1), range(tensor.shape[0]))
        return values[0]

    return Entry(name, tensor.shape, block_type.format.name, load_vector)


def _deinterleaved_rows(rows: int, head_dim: int) -> list[int]:
    """Return the stored index of each row in NeoX order, where RoPE pairs element i with i + head_dim / 2."""
    within_head = [*range(0, head_dim, 2), *range(1, head_dim, 2)]
    return [head + row for head in range(0, rows, head_dim) for row in within_head]
