"""DeepSeek V4's tensor names, as DeepSeek publishes them and as transformers saves them."""

import re
from dataclasses import replace
from math import prod

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.declarations.architecture import Architecture
from tp_engine.errors import InputError
from tp_engine.layers.compressed_attention.spec import CompressedAttentionSpec
from tp_engine.layers.specs import MoESpec

# Each is applied once, in this order.
RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?head\.", "lm_head."),
        (r"^(model\.)?embed\.", "model.embed_tokens."),
        (r"^(?=layers\.|norm\.|hc_head)", "model."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attn\.", ".self_attn."),
        (r"\.ffn\.", ".mlp."),
        # Hyper-connections are named after their branches.
        (r"\.(hc_attn_|attn_hc\.)", ".attention_hc."),
        (r"\.(hc_ffn_|ffn_hc\.)", ".mlp_hc."),
        (r"\.hc_head(_|\.hc_)", ".head_hc."),
        # The indexer and its compressor are one module here.
        (r"\.(indexer\.compressor|compressor\.indexer(\.scorer)?)\.", ".indexer."),
        (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
        (r"\.ape$", ".position_bias"),
        (r"\.attn_sink$", ".sinks"),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.shared_experts\.w1\.", ".shared_experts.gate_proj."),
        (r"\.shared_experts\.w3\.", ".shared_experts.up_proj."),
        (r"\.shared_experts\.w2\.", ".shared_experts.down_proj."),
        (r"(_proj|\.w[123])\.scale$", r"\1.weight_scale"),
    )
]
# The tables that the layers declare as flat float32 vectors.
FLATTENED = ("_hc.fn", ".position_bias", ".tid2eid")


def standard_name(published: str) -> str:
    """Translate a tensor's name to the spelling of other families, which `names.py` then goes on from."""
    for pattern, replacement in RENAMES:
        published = pattern.sub(replacement, published)
    return published


def first_part(name: str) -> str:
    """Return the name of the first group of o_a_proj. Any other name is returned unchanged."""
    return name.replace(".o_a_proj.weight", ".o_a_proj.0.weight")


def _check_expert_ids(table: Entry, arch: Architecture) -> None:
    """Refuse a table of hash routing that names an expert which does not exist."""
    count = next(block.count for block in arch.blocks() if isinstance(block, MoESpec))
    if table.peek is None or not 0 <= table.peek().min(initial=0) <= table.peek().max(initial=0) < count:
        raise InputError(f"{table.name} must hold int32 or int64 expert ids from 0 to {count - 1}.")


def parts(name: str, entry: AnyEntry, arch: Architecture) -> dict[str, AnyEntry] | None:
    """Split o_a_proj into its groups, or flatten a table. Return None for any other tensor."""
    attention = arch.layers[0].branches[0].block
    if not isinstance(attention, CompressedAttentionSpec) or len(entry.shape) != 2:
        return None
    if name.endswith(".tid2eid") and isinstance(entry, Entry):
        _check_expert_ids(entry, arch)
    if name.endswith(FLATTENED) and isinstance(entry, Entry):
        flat = entry.reshaped((prod(entry.shape),))
        return {name: replace(flat, dtype="float32", load=lambda: flat.load().float())}
    rank = attention.o_lora_rank
    if name.endswith(".o_a_proj.weight") and entry.shape[0] == attention.o_groups * rank:
        stem = name.removesuffix("weight")
        return {
            f"{stem}{it}.weight": entry.rows(slice(it * rank, (it + 1) * rank))
            for it in range(attention.o_groups)
        }
    return None
