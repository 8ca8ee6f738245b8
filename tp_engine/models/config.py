"""Turns a config.json into an Architecture.

A setting that could silently change the model's outputs, and that the engine does not implement, is refused
by name.
"""

import copy
import re
from dataclasses import fields, replace
from typing import Any

from tp_engine.config import check_number
from tp_engine.declarations.architecture import Architecture, DraftLayerSpec, LayerSpec
from tp_engine.errors import InputError
from tp_engine.models.common import Config
from tp_engine.models.registry import ALIASES, FAMILIES, NEW_DESIGNS, TOWERS, WRAPPERS, Family
from tp_engine.models.rope import check_partial_rotary, check_rope_numbers, max_positions

Settings = dict[str, Any]  # The contents of a config.json.

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
MAX_LAYERS = 1024
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
MAX_EXPERTS = 4096
# Configs carry many harmless keys. An unknown key is taken to affect the outputs only if its name matches
# this.
AFFECTS_OUTPUTS = re.compile(
    "rope|rotary|alibi|window|softcap|scal(e|ing)|multiplier|clip|norm|bias|sink|chunk|expert|moe|per_layer"
)
ROPE_SPELLINGS = ("rope_theta", "rope_scaling", "partial_rotary_factor")


def read_architecture(settings: Settings) -> Architecture:
    """Interpret a config.json. transformers supplies the defaults and reconciles the spellings."""
    if alias := ALIASES.get(str(settings.get("model_type"))):
        settings = settings | {"model_type": alias}
    _check_supported(settings)
    wrapper = WRAPPERS.get(settings["model_type"])
    if wrapper is None:
        return _read_text_model(settings)
    text_settings = settings.get("text_config") or {}
    if not isinstance(text_settings, dict):
        raise InputError(f"text_config must be an object, not {text_settings!r:.60}.")
    text_settings = text_settings | {"model_type": wrapper.text_type}
    if "tie_word_embeddings" in settings:  # The head belongs to the wrapper.
        text_settings["tie_word_embeddings"] = settings["tie_word_embeddings"]
    arch = _read_text_model(text_settings)
    return replace(arch, unused_tensors=(*arch.unused_tensors, TOWERS))


def _check_supported(settings: Settings) -> None:
    model_type = settings.get("model_type")
    if reason := NEW_DESIGNS.get(str(model_type)):
        raise InputError(f"The model_type {model_type!r} is not supported: {reason}.")
    classes = settings.get("architectures")
    model_class = str(classes[0]) if classes and isinstance(classes, list) else ""
    supported = {name: it.model_class for table in (FAMILIES, WRAPPERS) for name, it in table.items()}
    expected = supported.get(str(model_type))
    if expected is None or not re.fullmatch(f"|medusa.*|{expected}", model_class, re.IGNORECASE):
        raise InputError(
            f"The architecture {model_class or 'of this model'} (model_type {model_type!r}) is not "
            f"supported. These are: {', '.join(supported.values())}."
        )


def _read_text_model(settings: Settings) -> Architecture:
    _check_numbers(settings)
    from transformers import CONFIG_MAPPING

    family = FAMILIES[settings["model_type"]]
    config_class = CONFIG_MAPPING[settings["model_type"]]
    known = {field.name for field in fields(config_class)}
    known |= {*config_class.attribute_map, *config_class.attribute_map.values(), *family.also_known}
    _refuse_unknown_settings(settings, known)

    # transformers' layers ignore what the class does not list, such as a bias in a family that has none.
    settings = {
        key: copy.deepcopy(value)
        for key, value in settings.items()
        if key in known or key in ROPE_SPELLINGS or not AFFECTS_OUTPUTS.search(key)
    }
    scaling = settings.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("type") == "su":
        scaling["type"] = "longrope"  # Its first name, which transformers 5.17 mishandles.
    try:
        return _describe(config_class(**settings), family)
    except InputError:
        raise
    except Exception as error:  # transformers' validators share no narrower base class.
        raise InputError(f"A setting is not valid: {' '.join(str(error).split())}") from error


def _check_numbers(settings: Settings) -> None:
    for key in SIZES:
        check_number(key, settings.get(key), 1, whole=True)
    check_number("num_hidden_layers", settings.get("num_hidden_layers"), 1, MAX_LAYERS, whole=True)
    for key in EXPERT_COUNTS:
        check_number(key, settings.get(key), 0, MAX_EXPERTS, whole=True)
    min_window = 1 if settings.get("use_sliding_window", True) else 0
    check_number("sliding_window", settings.get("sliding_window"), min_window, whole=True)
    check_rope_numbers(settings)


def _refuse_unknown_settings(settings: Settings, known: set[str]) -> None:
    # "vision" lets only an image's tokens see each other.
    is_bidirectional = settings.get("use_bidirectional_attention") not in (None, False, "vision")
    if is_bidirectional or settings.get("is_causal") is False:
        raise InputError(
            "Attention that is not causal (use_bidirectional_attention, is_causal) is not supported."
        )
    for key, value in settings.items():
        is_neutral = not value or (value == 1 and value is not True)
        if AFFECTS_OUTPUTS.search(key) and key not in known and key not in ROPE_SPELLINGS and not is_neutral:
            raise InputError(
                f"The setting {key} = {value!r:.60} is not supported for {settings['model_type']} models. "
                "If it does not change the model's arithmetic, remove it."
            )


def _describe(config: Config, family: Family) -> Architecture:
    if not family.partial_rotary:
        check_partial_rotary(config)
    arch = Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=max_positions(config),
        norm_eps=config.rms_norm_eps,
        layers=tuple(family.layer(config, layer) for layer in range(config.num_hidden_layers)),
        tied=config.tie_word_embeddings,
    )
    arch = replace(arch, **family.settings(config))
    modules = family.draft(config)
    return replace(arch, draft_layer=DraftLayerSpec(_last_with_attention(arch), modules)) if modules else arch


def _last_with_attention(arch: Architecture) -> LayerSpec:
    """Return the last layer that has attention, whose structure the MTP layer copies."""
    attentions = arch.all_attentions
    return next(layer for layer in reversed(arch.layers) if layer.branches[0].block in attentions)
