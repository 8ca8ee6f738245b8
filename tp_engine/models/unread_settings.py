"""Decides what to do with the settings of a config.json that transformers does not read for its family.

Configs are full of such settings: notes of the training run, second spellings and hints for other engines.
The model's reference implementation runs without them, so they cannot change its outputs and are ignored.
The exceptions are listed here, because the publisher's own code or another engine is known to act on them.
"""

import copy
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from tp_engine.errors import InputError
from tp_engine.models.rope import rope_groups

Settings = dict[str, Any]  # The contents of a config.json.

# The settings that are known to change the arithmetic without adding a tensor, each with the value at which
# it does nothing. Null and false do nothing either. A setting that adds a tensor needs no entry, because a
# left-over tensor is refused.
KNOWN_TO_MATTER: dict[str, Any] = {
    # Positions
    "alibi": False,
    "layer_rope_theta": None,
    "llama_4_scaling": None,
    "rope_interleaved": False,
    "rope_ratio": 1,
    "rotary_pct": 1,
    # What attention sees
    "attention_chunk_size": None,
    "clip_qkv": None,
    "sliding_window": None,
    # Soft caps, and the multipliers of Granite, Command R and MiniCPM
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_multiplier": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
    "scale_depth": None,
    "scale_emb": 1,
    # Which layers have experts, how much the experts count, and sizes that differ by layer
    "moe_layer_freq": 1,
    "routed_scaling_factor": 1,
    "per_layer_config": None,
}
# The same for the settings inside `rope_parameters` or `rope_scaling`.
KNOWN_TO_MATTER_IN_ROPE: dict[str, Any] = {
    "alpha": 1,
    "extrapolation_factor": 1,
    "llama_4_scaling_beta": 0,
    "long_mscale": None,
    "short_mscale": None,
    "use_fope": False,
}
# The builders that families share look for these in any config, so a family that lacks one must not see it.
READ_BY_SHARED_BUILDERS = ("attention_bias", "mlp_bias", "rope_interleave")


def declared_settings(config_class: Any) -> set[str]:
    """Return the names of the settings that one of transformers' config classes declares."""
    aliases = config_class.attribute_map
    return {*(field.name for field in fields(config_class)), *aliases, *aliases.values()}


def without_unread_settings(settings: Settings, read: Collection[str]) -> Settings:
    """Return a copy of the settings, without those that the engine would act on and transformers would not.

    `read` names the settings that the family does read. One that it does not read, and that is known to
    matter, is refused.
    """
    family = settings["model_type"]
    for key, neutral in KNOWN_TO_MATTER.items():
        if key not in read and _has_effect(settings, key, neutral):
            raise InputError(
                f"The setting {key} = {settings[key]!r:.60} is not supported for {family} models, and other "
                f"engines act on it. To run without it, as transformers does, give --hf_overrides "
                f"'{{\"{key}\": null}}'."
            )
    for group in rope_groups(settings):
        for key, neutral in KNOWN_TO_MATTER_IN_ROPE.items():
            if key not in read and _has_effect(group, key, neutral):
                raise InputError(
                    f"The RoPE setting {key} = {group[key]!r:.60} is not supported for {family} models, and "
                    "other engines act on it. To run without it, as transformers does, give the other RoPE "
                    "settings as rope_parameters in --hf_overrides."
                )
    hidden = {*KNOWN_TO_MATTER, *READ_BY_SHARED_BUILDERS} - set(read)
    return {key: copy.deepcopy(value) for key, value in settings.items() if key not in hidden}


def _has_effect(settings: Settings, key: str, neutral: Any) -> bool:
    value = settings.get(key)
    if not value or value == neutral:
        return False
    if key == "sliding_window":
        length = settings.get("max_position_embeddings")
        spans_the_context = isinstance(value, int) and isinstance(length, int) and value >= length
        return bool(settings.get("use_sliding_window", True)) and not spans_the_context
    return True
