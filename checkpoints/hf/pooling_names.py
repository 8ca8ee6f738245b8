"""Gives the tensors of an embedding model, a reranker or a classifier the names that it declares."""

import re
from collections.abc import Mapping

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.declarations.architecture import Architecture
from tp_engine.errors import InputError

# Each is applied once, in this order.
ENCODER_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(bert|roberta|model)\.", ""),
        (r"\.gamma$", ".weight"),  # The first BERT files have TensorFlow's names.
        (r"\.beta$", ".bias"),
        (r"^embeddings\.(word|tok)_embeddings\.", "model.embed_tokens."),
        (r"^embeddings\.position_embeddings\.", "model.embed_positions."),
        (r"^embeddings\.token_type_embeddings\.", "model.embed_types."),
        (r"^embeddings\.(LayerNorm|norm)\.", "model.embed_norm."),
        (r"^(encoder\.layer|layers)\.", "model.layers."),
        # BERT and RoBERTa
        (r"\.attention\.self\.(q|k|v)(uery|ey|alue)\.", r".self_attn.\1_proj."),
        (r"\.attention\.output\.dense\.", ".self_attn.o_proj."),
        (r"\.attention\.output\.LayerNorm\.", ".attn_norm."),
        (r"\.intermediate\.dense\.", ".mlp.up_proj."),
        (r"\.output\.dense\.", ".mlp.down_proj."),
        (r"\.output\.LayerNorm\.", ".mlp_norm."),
        # ModernBERT
        (r"\.attn\.Wqkv\.", ".self_attn.qkv_proj."),
        (r"\.attn\.Wo\.", ".self_attn.o_proj."),
        (r"\.mlp\.Wi\.", ".mlp.gate_up_proj."),
        (r"\.mlp\.Wo\.", ".mlp.down_proj."),
        (r"^final_norm\.", "model.norm."),
    )
]
# A decoder that is saved without its LM head has no prefix.
DECODER_RENAMES = [(re.compile(r"^(?=(embed_tokens|layers|norm)\.)"), "model.")]
# Buffers, and the heads that a model was trained with. They are dropped unless the pooler reads them.
MAY_BE_UNUSED = re.compile(r"embeddings\.(position|token_type)_ids|(pooler|cls|lm_head|head|decoder)\..*")


def standard_tensors(tensors: Mapping[str, AnyEntry], arch: Architecture) -> dict[str, AnyEntry]:
    """Rename a pooling model's tensors as a causal language model's are, and drop its unused heads."""
    pooler = arch.pooler
    assert pooler is not None
    used = tuple(f"{module}." for dense in pooler.dense for module in (dense.module, dense.norm) if module)
    renamed = {}
    for name, entry in tensors.items():
        for pattern, replacement in ENCODER_RENAMES if arch.encoder else DECODER_RENAMES:
            name = pattern.sub(replacement, name)
        renamed[name] = entry
    if pooler.answer_ids:
        head = renamed.get("lm_head.weight") or renamed.get("model.embed_tokens.weight")
        renamed["score.weight"] = _difference_of_rows(head, *pooler.answer_ids)
    return {
        name: it for name, it in renamed.items() if name.startswith(used) or not MAY_BE_UNUSED.fullmatch(name)
    }


def _difference_of_rows(head: AnyEntry | None, no: int, yes: int) -> Entry:
    """Return the one-row matrix whose output is the logit of "yes" less that of "no"."""
    if not isinstance(head, Entry) or len(head.shape) != 2 or max(no, yes) >= head.shape[0]:
        raise InputError("This reranker needs an unquantized LM head, with rows for its two answer tokens.")
    rows = head.rows([no, yes])
    return Entry(head.name, (1, head.shape[1]), "float32", lambda: rows.load().float().diff(dim=0))
