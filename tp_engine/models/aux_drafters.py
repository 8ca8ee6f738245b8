"""Interprets the config.json of an EAGLE-3 or a DFlash drafter.

There are three layouts. The authors' configs are a Llama's or a Qwen3's with more keys, some of them inside
`eagle_config` or `dflash_config`. Those of the `speculators` library keep the decoder's settings under
`transformer_layer_config`. transformers' own DFlash model has the `model_type` "muse_glimmer_assistant".
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from tp_engine.declarations.architecture import Architecture, LayerSpec
from tp_engine.declarations.aux_drafter import AuxDrafterSpec
from tp_engine.errors import InputError
from tp_engine.layers.dflash.spec import DFlashSpec
from tp_engine.layers.eagle3.spec import Eagle3Spec
from tp_engine.layers.specs import AttentionSpec

Settings = dict[str, Any]
Index = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1, le=2**30)]

METHOD_NAMES = {"eagle3": "EAGLE-3", "dflash": "DFlash"}
MUSE = "muse_glimmer_assistant"
# Models that share a tokenizer pad their vocabularies differently, by fewer ids than this.
MAX_VOCAB_PADDING = 1024
DECODER_KEYS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim hidden_act rms_norm_eps attention_bias mlp_bias max_position_embeddings
    rope_theta rope_scaling rope_parameters partial_rotary_factor""".split()  # noqa: SIM905
# Settings that change the computation in ways that are not implemented, with the values that change nothing.
UNSUPPORTED = {
    "use_aux_hidden_state": True,
    "kv_lora_rank": None,
    "quantization_config": None,
    "attention_value_scale": 1,
    "add_swa_attention_sink_bias": False,
    "parallel_drafting": False,
}


class DrafterConfig(Struct):
    """The settings that a drafter adds to its decoder's, under the names of all three layouts."""

    model_type: str = "llama"
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    # EAGLE-3's.
    eagle_aux_hidden_state_layer_ids: list[Index] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # DFlash's.
    target_layer_ids: list[Index] | None = None  # The layers whose outputs are read.
    aux_hidden_state_layer_ids: list[Index] | None = None  # The layers whose inputs are read.
    block_size: Annotated[int, Meta(ge=2)] | None = None
    mask_token_id: Index | None = None
    sample_from_anchor: bool = False
    use_swa: bool = False
    swa_window_size: Size | None = None
    causal: bool | None = None
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False


def drafter_method(config: Settings) -> str | None:
    """Return the speculative method that a config is for, or None if it seems to be an ordinary model's."""
    if method := config.get("speculators_model_type"):
        return str(method)
    classes = str(config.get("architectures")).lower()
    if "dflash_config" in config or "dflash" in classes or config.get("model_type") == MUSE:
        return "dflash"
    return "eagle3" if "draft_vocab_size" in config or "eagle3" in classes else None


def read_drafter(
    method: str,
    config: Settings,
    target: Architecture,
    tensors: Collection[str] | None,
    read_architecture: Callable[[Settings], Architecture],
) -> AuxDrafterSpec:
    """Describe a drafter for the model `target`.

    `tensors` names those in its files, because no config says whether it has an embedding or an LM head. If
    it is None, the usual layout is assumed.
    """
    if (found := drafter_method(config)) not in (None, method):
        advice = f"Give --speculative {found}." if found in METHOD_NAMES else "That method is not supported."
        raise InputError(f"This is a drafter for {found!s:.40}, not for {method}. {advice}")
    settings = {"vocab_size": target.vocab_size} | _flattened(config)
    own = msgspec.convert(settings, DrafterConfig)
    has_qk_norm = method == "dflash" or own.model_type == "qwen3"
    if tensors is not None:
        has_qk_norm = any(name.endswith("q_norm.weight") for name in tensors)
    arch = read_architecture(_decoder_settings(settings, has_qk_norm))
    _check_sizes(arch, own, target)

    draft_vocab_size = own.draft_vocab_size or arch.vocab_size
    is_reduced = draft_vocab_size < arch.vocab_size
    has_head = is_reduced or (method == "eagle3" if tensors is None else "lm_head.weight" in tensors)
    if has_head and draft_vocab_size > target.vocab_size:
        raise InputError(
            f"Its LM head has {draft_vocab_size} rows, but the model has {target.vocab_size} ids."
        )
    layers = [_adapted_layer(layer, index, method, own, target) for index, layer in enumerate(arch.layers)]
    has_embedding = "embed_tokens.weight" in (tensors or ())
    # A drafter that calls the model's embedding module gets Gemma's scale. `speculators` copies the table.
    is_scaled = (
        target.family.startswith("gemma") and not has_embedding and "speculators_model_type" not in config
    )
    embedding_scale = target.embedding_scale if is_scaled else 1.0
    common: Settings = {
        "arch": replace(arch, layers=tuple(layers), embedding_scale=embedding_scale),
        "first_layer": len(target.layers),
        "has_embedding": has_embedding,
        "draft_vocab_size": draft_vocab_size if has_head else 0,
        "has_vocab_map": is_reduced or (has_head and "d2t" in (tensors or ())),
    }
    spec = _eagle3(own, common) if method == "eagle3" else _dflash(own, common, target.vocab_size)
    if not 0 <= min(spec.aux_layers) <= max(spec.aux_layers) <= len(target.layers):
        raise InputError(
            f"It reads the inputs of layers {list(spec.aux_layers)}, but the model has {len(target.layers)} "
            "layers. Choose the drafter that was trained for this model."
        )
    return spec


def _flattened(config: Settings) -> Settings:
    """Merge a config's nested groups of settings into one, and refuse those that are not implemented."""
    settings: Settings = {}
    for group in (config, *map(config.get, ("transformer_layer_config", "eagle_config", "dflash_config"))):
        if not isinstance(group, dict | None):
            raise InputError(f"A group of settings must be an object, not {group!r:.60}.")
        settings |= {key: value for key, value in (group or {}).items() if value is not None}
    for key, neutral in UNSUPPORTED.items():
        if settings.get(key, neutral) != neutral:
            raise InputError(f"A drafter with {key} set to {settings[key]!r:.60} is not supported.")
    if settings.get("use_sliding_window") is False:
        settings.pop("sliding_window", None)
    return settings


def _decoder_settings(settings: Settings, has_qk_norm: bool) -> Settings:
    """Return the config of a Llama or a Qwen3 that has the drafter's layers, all with full attention."""
    decoder = {key: settings[key] for key in DECODER_KEYS if key in settings}
    decoder["model_type"] = "qwen3" if has_qk_norm else "llama"
    if has_qk_norm and settings.get("model_type") not in ("qwen3", MUSE):
        decoder.setdefault("head_dim", None)  # Otherwise Qwen3's default would apply.
    rope = decoder.get("rope_parameters")
    if isinstance(rope, dict) and "sliding_attention" in rope:  # `speculators` uses these for every layer.
        decoder["rope_parameters"] = rope["sliding_attention"]
    return decoder


def _check_sizes(arch: Architecture, own: DrafterConfig, target: Architecture) -> None:
    if target.hyper_connections:
        raise InputError(
            f"EAGLE-3 and DFlash cannot read {target.family}'s residual streams. Use --speculative ngram."
        )
    advice = "Choose the drafter that was trained for this model."
    if arch.hidden_size != target.hidden_size and own.target_hidden_size == target.hidden_size:
        raise InputError("A drafter whose hidden_size differs from its target_hidden_size is not supported.")
    if arch.hidden_size != target.hidden_size:
        raise InputError(
            f"Its hidden size is {arch.hidden_size}, and the model's {target.hidden_size}. {advice}"
        )
    if abs(arch.vocab_size - target.vocab_size) >= MAX_VOCAB_PADDING:
        raise InputError(
            f"Its vocabulary has {arch.vocab_size} ids, and the model's {target.vocab_size}. {advice}"
        )
    if own.layer_types and len(own.layer_types) < len(arch.layers):
        raise InputError(f"layer_types names {len(own.layer_types)} of its {len(arch.layers)} layers.")


def _adapted_layer(
    layer: LayerSpec, index: int, method: str, own: DrafterConfig, target: Architecture
) -> LayerSpec:
    """Give a layer its sliding window and its causality, and RoPE tables that are laid out as the model's."""
    first, *others = layer.branches
    attention = first.block
    assert isinstance(attention, AttentionSpec)
    kinds = own.layer_types or []
    is_named_sliding = bool(kinds) and kinds[index] == "sliding_attention"
    is_sliding = is_named_sliding or (own.use_swa and "sliding_attention" not in kinds)
    window = (own.swa_window_size or own.sliding_window or 0) if is_sliding else 0
    if method == "eagle3":
        is_causal = True
    elif own.model_type == MUSE:
        is_causal = False
        window += bool(window)  # Its window does not count the token itself.
    else:
        by_default = is_named_sliding and not own.sliding_window_non_causal
        is_causal = next(it for it in (own.is_causal, own.causal, by_default) if it is not None)
    rope = attention.rope.switching_after(target.long_rope_after)
    attention = structs.replace(attention, window=window, is_causal=is_causal, rope=rope)
    return replace(layer, branches=(replace(first, block=attention), *others))


def _eagle3(own: DrafterConfig, common: Settings) -> Eagle3Spec:
    if own.fc_norm and own.norm_before_fc:
        raise InputError("fc_norm and norm_before_fc cannot both be set.")
    depth = common["first_layer"]
    aux_layers = own.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3)
    return Eagle3Spec(
        **common,
        aux_layers=tuple(sorted(aux_layers)),  # In training, the states are collected as the layers run.
        norm_before_residual=own.norm_before_residual,
        aux_norm="each state" if own.fc_norm else "all states" if own.norm_before_fc else None,
        norm_output=own.norm_output,
    )


def _dflash(own: DrafterConfig, common: Settings, vocab_size: int) -> DFlashSpec:
    aux_layers = own.aux_hidden_state_layer_ids or [layer + 1 for layer in own.target_layer_ids or ()]
    if not aux_layers or own.block_size is None or own.mask_token_id is None:
        raise InputError(
            "A DFlash drafter needs block_size, mask_token_id, and target_layer_ids or "
            "aux_hidden_state_layer_ids."
        )
    if own.mask_token_id >= vocab_size:
        raise InputError(f"mask_token_id is {own.mask_token_id}, but the model has {vocab_size} ids.")
    return DFlashSpec(
        **common,
        aux_layers=tuple(aux_layers),
        block_size=own.block_size,
        mask_token_id=own.mask_token_id,
        sample_from_anchor=own.sample_from_anchor,
    )
