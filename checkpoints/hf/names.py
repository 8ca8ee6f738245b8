"""Gives a published model's tensors the names and shapes that the blocks declare.

Those are Llama's, and for experts Qwen's: one [outputs, inputs] matrix for each projection of each expert.
A tensor that holds several of them becomes a view for each, so nothing is read or copied here.
"""

import re
from collections.abc import Iterator, Mapping

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.checkpoints.hf import deepseek_v4_names, hybrid_names, vision_names
from tp_engine.declarations import vision
from tp_engine.declarations.architecture import Architecture
from tp_engine.models.config import MAX_EXPERTS

# Each is applied once, in this order.
RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Multimodal wrappers. Some fine-tuning tools add the prefix again with each save, to every tensor.
        (r"^(model\.)?(language_model\.)+(model\.)?", "model."),
        (r"^model\.text_model\.", "model."),
        (r"^model\.(?=(lm_head|mtp)\.)", ""),
        # Kimi K2.5, as transformers saves it
        (r"^model\.blocks\.", "model.layers."),
        # Mixtral, MiniMax and Granite
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.mlp\.e_score_correction_bias", ".mlp.gate.e_score_correction_bias"),
        # Gemma 4, whose experts lie beside its MLP
        (r"(layers\.\d+)\.(router|experts)\.", r"\1.mlp.\2."),
        # Gemma 4, Granite and gpt-oss
        (r"\.mlp\.router(\.proj|\.layer)?\.", ".mlp.gate."),
        # Granite 4, whose MLP has this name whether or not there are experts beside it
        (r"\.shared_mlp\.input_linear\.", ".mlp.shared_expert.gate_up_proj."),
        (r"\.shared_mlp\.output_linear\.", ".mlp.shared_expert.down_proj."),
        (r"\.shared_mlp\.", ".mlp.shared_expert."),
        # Nemotron, in which every kind of block is a mixer
        (r"^backbone\.", "model."),
        (r"^model\.embeddings?\.", "model.embed_tokens."),
        (r"^model\.norm_f\.", "model.norm."),
        (r"\.mixer\.(?=[qkvo]_proj\.|attn\.)", ".self_attn."),
        (r"\.mixer\.(?=(in_proj|conv1d|A_log|D|dt_bias|norm|out_proj)\b)", ".mamba."),
        (r"\.mixer\.(?=\w)", ".mlp."),
        # GLM and Nemotron
        (r"\.mlp\.shared_experts\.", ".mlp.shared_expert."),
    )
]
# Older files hold the rotary tables too, which follow from the config.
ROTARY_TABLES = r".*\.(inv_freq|rotary_emb\.(cos|sin)_cached)"
# What follows the name of a stack of experts, and the tensor that each expert then has.
STACK_SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_blocks",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
}
STACK = re.compile(
    rf"(?P<experts>.*\.experts)\.(?P<module>gate_up_proj|up_proj|down_proj)({'|'.join(STACK_SUFFIXES)})"
)
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
FUSED = re.compile(r"(?P<parent>.*)\.(?P<module>qkv_proj|gate_up_proj)\.(?P<tensor>weight|bias)")


def declared_name(published: str) -> str:
    """Translate a published tensor name to the one that the layers declare."""
    for pattern, replacement in RENAMES:
        published = pattern.sub(replacement, published)
    return published


def published_names(module: str) -> set[str]:
    """Return the ways in which a quantization config's patterns may spell a declared module."""
    parent, _, last = module.rpartition(".")
    in_mixtral = f"{parent}.{MIXTRAL_NAMES.get(last, last)}".replace(".mlp.", ".block_sparse_moe.")
    in_wrappers = (f"language_model.{module}", module.replace("model.", "model.language_model.", 1))
    in_glm = module.replace(".shared_expert.", ".shared_experts.")
    mixer = re.sub(r"\.(self_attn|mamba|mlp)\.", ".mixer.", in_glm, count=1)
    in_nemotron = (mixer, mixer.replace("model.", "backbone.", 1))
    linear = "output_linear" if last == "down_proj" else "input_linear"
    in_granite = f"{parent}.{linear}".replace(".mlp.shared_expert.", ".shared_mlp.")
    return {module, in_mixtral, in_glm, in_granite, *in_wrappers, *in_nemotron}


def first_part(name: str) -> str:
    """Return the name of a fused tensor's first part. Any other name is returned unchanged."""
    name = deepseek_v4_names.first_part(hybrid_names.first_part(name))
    return name.replace(".qkv_proj.", ".q_proj.").replace(".gate_up_proj.", ".gate_proj.")


def renamed(tensors: Mapping[str, AnyEntry], arch: Architecture) -> dict[str, AnyEntry]:
    """Give tensors their declared names, unstack the experts, and drop what the model does not use."""
    unused = re.compile("|".join((ROTARY_TABLES, *arch.unused_tensors)))
    drafts = re.compile(arch.draft_layer.modules.tensors if arch.draft_layer else "")
    inputs_first = _stacks_have_inputs_first(tensors, arch)
    result: dict[str, AnyEntry] = {}
    for published, entry in tensors.items():
        if arch.vision and (in_tower := vision_names.declared_name(published)):
            result[in_tower] = entry
            continue
        name = declared_name(
            deepseek_v4_names.standard_name(published) if arch.family == "deepseek_v4" else published
        )
        if drafts.fullmatch(name) or not unused.fullmatch(name):
            result.update(_unstacked(name, entry, inputs_first))
    return result


def unfused(tensors: Mapping[str, AnyEntry], arch: Architecture) -> dict[str, AnyEntry]:
    """Split fused tensors, such as qkv_proj and gate_up_proj, into a view for each part."""
    result: dict[str, AnyEntry] = {}
    for name, entry in tensors.items():
        if arch.vision and name.startswith(vision.PREFIX):
            result |= vision_names.parts(name, entry, arch.vision)
            continue
        family_parts = deepseek_v4_names.parts if arch.family == "deepseek_v4" else hybrid_names.parts
        result |= family_parts(name, entry, arch) or _parts(name, entry, arch)
    return result


def _stacks_have_inputs_first(tensors: Mapping[str, AnyEntry], arch: Architecture) -> bool:
    """Whether the stacks of experts are [experts, inputs, outputs].

    Qwen3-VL's are published so, but transformers may save them either way, and only their shapes tell.
    """
    if arch.family != "qwen3_vl_moe_text":
        return arch.family == "gpt_oss"
    hidden = arch.hidden_size
    for name, entry in tensors.items():
        if name.endswith(".experts.down_proj") and entry.shape[1:2] != (hidden,):
            return True
        if name.endswith(".experts.gate_up_proj") and entry.shape[2:] != (hidden,):
            return True
    return False


def _unstacked(name: str, entry: AnyEntry, inputs_first: bool) -> Iterator[tuple[str, AnyEntry]]:
    match = STACK.fullmatch(name)
    if match is None or not isinstance(entry, Entry) or not entry.shape or entry.shape[0] > MAX_EXPERTS:
        yield name, entry
        return
    suffix = STACK_SUFFIXES[match[3]]
    has_inputs_first = inputs_first and suffix in ("weight", "weight_scale_inv")
    for expert in range(entry.shape[0]):
        single = entry.item(expert)
        yield (
            f"{match['experts']}.{expert}.{match['module']}.{suffix}",
            single.transposed() if has_inputs_first and len(single.shape) == 2 else single,
        )


def _parts(name: str, entry: AnyEntry, arch: Architecture) -> dict[str, AnyEntry]:
    match = FUSED.fullmatch(name)
    if match is None or not entry.shape:
        return {name: entry}
    if match["module"] == "qkv_proj" and arch.encoder:
        third = entry.shape[0] // 3
        cuts = {"q_proj": slice(third), "k_proj": slice(third, 2 * third), "v_proj": slice(2 * third, None)}
    elif match["module"] == "qkv_proj":
        attention = arch.attentions[0]
        keys = attention.heads * attention.head_dim
        values = keys + attention.kv_heads * attention.head_dim
        cuts = {"q_proj": slice(keys), "k_proj": slice(keys, values), "v_proj": slice(values, None)}
    elif arch.family == "gpt_oss":
        cuts = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    else:
        half = entry.shape[0] // 2
        cuts = {"gate_proj": slice(half), "up_proj": slice(half, None)}
    return {f"{match['parent']}.{module}.{match['tensor']}": entry.rows(cut) for module, cut in cuts.items()}
