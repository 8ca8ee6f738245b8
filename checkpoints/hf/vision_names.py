"""Gives the tensors of every family's vision tower the names and shapes that `VisionSpec` declares."""

import math
import re
from dataclasses import replace

from tp_engine.checkpoints.entry import AnyEntry, Entry
from tp_engine.declarations.vision import PREFIX, VisionSpec

# The modules that a tower and its projector are published under.
ROOT = re.compile(
    r"(model\.)?(language_model\.)*(model\.)?"
    r"(vision_model|vision_tower(\.vision_model)?|visual|connector|multi_modal_projector|embed_vision)\."
)
# Each is applied once, in this order, to what follows the root.
RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (
            r"^(embeddings\.patch_embedding|patch_embed\.proj|patch_conv|patch_embedder\.input_proj)\.",
            "patches.",
        ),
        (r"^(embeddings\.position_embedding|pos_embed)\.", "positions."),
        (r"^patch_embedder\.position_embedding_table", "positions.weight"),
        (r"^ln_pre\.", "first_norm."),
        # The layers
        (r"^(encoder\.layers|transformer\.layers|blocks)\.", "layers."),
        (r"\.(self_attn|attention|attn|mlp|feed_forward)\.", "."),
        (r"_proj\.linear\.", "_proj."),
        (r"\.qkv\.", ".qkv_proj."),
        (r"(?<=\d)\.(out_proj|proj)\.", ".o_proj."),
        (r"\.(linear_)?fc1\.", ".up_proj."),
        (r"\.(linear_)?fc2\.", ".down_proj."),
        (r"\.(layer_norm1|norm1|input_layernorm)\.", ".attention_norm."),
        (r"\.(layer_norm2|norm2|ffn_norm|pre_feedforward_layernorm)\.", ".mlp_norm."),
        (r"\.post_attention_layernorm\.", ".attention_out_norm."),
        (r"\.post_feedforward_layernorm\.", ".mlp_out_norm."),
        # The projectors
        (r"^(post_layernorm|merger\.norm|norm)\.", "last_norm."),
        (r"^(modality_projection\.proj|embedding_projection)\.", "projection."),
        (r"^mm_input_projection_weight", "projection.weight"),
        (r"^mm_soft_emb_norm\.", "pooled_norm."),
        (r"^deepstack_merger_list\.", "deepstack."),
        (r"^patch_merger\.merging_layer\.", "merging."),
        (r"^linear_1\.", "merger.up_proj."),
        (r"^linear_2\.", "merger.down_proj."),
    )
]
UNUSED = ("head.", "rotary_", "patch_positional_embedding.", "embeddings.position_ids")
LARGEST_BOUND = 60000.0  # An infinite bound would be taken for damage. This one fits every type.


def declared_name(published: str) -> str | None:
    """Return the declared name of one of a tower's tensors, or None for any other tensor."""
    root = ROOT.match(published)
    if root is None or published.startswith(UNUSED, root.end()):
        return None
    name = published[root.end() :]
    for pattern, replacement in RENAMES:
        name = pattern.sub(replacement, name)
    return PREFIX + name


def parts(name: str, entry: AnyEntry, vision: VisionSpec) -> dict[str, AnyEntry]:
    """Return the declared tensors that a published one holds, as views of it."""
    if ".qkv_proj." in name and entry.shape:
        third = entry.shape[0] // 3
        cuts = {"q_proj": slice(third), "k_proj": slice(third, 2 * third), "v_proj": slice(2 * third, None)}
        return {name.replace("qkv_proj", module): entry.rows(cut) for module, cut in cuts.items()}
    if vision.kind == "gemma4" and re.search(r"\.[qk]_(proj|norm)\.weight$", name) and entry.shape:
        return {name: entry.rows(_paired_by_halves(entry.shape[0], vision.head_dim))}
    if not isinstance(entry, Entry):
        return {name: entry}
    if name == f"{PREFIX}patches.weight":  # A convolution whose stride is its size is a linear layer.
        return {name: entry.reshaped((*entry.shape[:1], math.prod(entry.shape[1:])))}
    if name == f"{PREFIX}positions.weight":
        return {name: entry.reshaped((math.prod(entry.shape),))}
    if name == f"{PREFIX}projection.weight" and vision.kind == "gemma3":
        return {name: entry.transposed()}
    if name.endswith(("put_min", "put_max")) and not entry.shape:
        bound = entry.reshaped((1,))
        return {name: replace(bound, load=lambda: bound.load().clamp(-LARGEST_BOUND, LARGEST_BOUND))}
    return {name: entry}


def _paired_by_halves(rows: int, head_dim: int) -> list[int]:
    """Reorder Gemma 4's query or key rows, so that RoPE pairs the two halves of a head as in other towers.

    Gemma 4 rotates a head's first half by x and its second by y, and pairs quarters within each half.
    """
    quarter = head_dim // 4
    within = [part * quarter + index for part in (0, 2, 1, 3) for index in range(quarter)]
    return [head * head_dim + row for head in range(rows // head_dim) for row in within]
