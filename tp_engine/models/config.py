"""Turns a config.json into an Architecture.

A setting that would change the model's outputs, and that the engine does not implement, is refused by name.
"""

import json
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from tp_engine.config import check_number
from tp_engine.declarations.architecture import Architecture, DraftLayerSpec, LayerSpec
from tp_engine.declarations.pooling import Dense, Pooler
from tp_engine.errors import InputError
from tp_engine.models.common import Config
from tp_engine.models.encoders import CLASS_ENDINGS, CLASSIFIER, ENCODERS, classifier
from tp_engine.models.registry import ALIASES, FAMILIES, TOWERS, WRAPPERS, Family, Wrapper
from tp_engine.models.rope import check_partial_rotary, check_rope_numbers, max_positions
from tp_engine.models.unread_settings import Settings, declared_settings, without_unread_settings
from tp_engine.models.vision import with_vision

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
ALWAYS_READ = ("head_dim", "num_hidden_layers")  # Some config classes use these without declaring them.
HOW_TO_OVERRIDE = "If the config is wrong, --hf_overrides changes a setting."


def read_architecture(settings: Settings) -> Architecture:
    """Interpret a config.json. transformers supplies the defaults and reconciles the spellings."""
    if alias := ALIASES.get(str(settings.get("model_type"))):
        settings = settings | {"model_type": alias}
    if str(settings.get("model_type")) in ENCODERS:
        return _read_encoder(settings)
    wrapper = WRAPPERS.get(str(settings.get("model_type")))
    text_type = _text_type(wrapper, settings) if wrapper else str(settings.get("model_type"))
    _check_supported(settings, text_type)
    # Older multimodal configs, and fine-tunes of the text model alone, have its settings at the top level.
    text_settings = (settings.get("text_config") if wrapper else None) or settings
    if not isinstance(text_settings, dict):
        raise InputError(f"text_config must be an object, not {text_settings!r:.60}.")
    text_settings = text_settings | {"model_type": text_type}
    if "tie_word_embeddings" in settings:  # The head belongs to the wrapper.
        text_settings["tie_word_embeddings"] = settings["tie_word_embeddings"]
    arch = _read_text_model(text_settings, _model_class(settings))
    if wrapper or _model_class(settings).lower() in _wrapper_classes(text_type):
        arch = replace(arch, unused_tensors=(*arch.unused_tensors, TOWERS))
    return with_vision(arch, settings) if wrapper and not arch.pooler else arch


def _text_type(wrapper: Wrapper, settings: Settings) -> str:
    """Return the family of a multimodal model's text model. Only some wrappers let the config choose it."""
    text_settings = settings.get("text_config")
    named = text_settings.get("model_type") if isinstance(text_settings, dict) else None
    if not named or not wrapper.other_text_types:
        return wrapper.text_type
    if named not in wrapper.text_types:
        raise InputError(
            f"The text model {named!r:.60} is not supported in {settings['model_type']}. "
            f"These are: {', '.join(wrapper.text_types)}."
        )
    return str(named)


def _model_class(settings: Settings) -> str:
    classes = settings.get("architectures")
    name = str(classes[0]) if classes and isinstance(classes, list) else ""
    return name.replace("Kimi_K25", "KimiK25")  # transformers saves it under another name than Moonshot's.


def _wrapper_classes(text_type: str) -> list[str]:
    """Return the multimodal classes that wrap a text model, in lower case."""
    return [wrapper.model_class.lower() for wrapper in WRAPPERS.values() if text_type in wrapper.text_types]


def _check_supported(settings: Settings, text_type: str) -> None:
    """Refuse an unknown family, or a class whose head the engine lacks, such as a tagger of tokens.

    Fine-tuning tools mix the names of a multimodal wrapper and of its text model, so either class will do.
    """
    model_type = settings.get("model_type")
    model_class = _model_class(settings)
    if family := FAMILIES.get(text_type):
        accepted = "|".join(("", "medusa.*", family.model_class, *_wrapper_classes(text_type)))
        if re.fullmatch(accepted, model_class, re.IGNORECASE) or model_class in _pooling_classes(family):
            return
    usual_type = next((name for name, it in FAMILIES.items() if it.model_class == model_class), None)
    if usual_type and text_type not in FAMILIES:
        raise InputError(
            f"The model_type {model_type!r} is not supported. Its class {model_class} is that of "
            f"{usual_type}, but its defaults may differ. To run it as one, set model_type in --hf_overrides."
        )
    supported = dict.fromkeys(it.model_class for table in (FAMILIES, WRAPPERS) for it in table.values())
    supported |= {f"{it.class_prefix}Model": None for it in ENCODERS.values()}
    raise InputError(
        f"The architecture {model_class or 'of this model'} (model_type {model_type!r}) is not "
        f"supported. These are: {', '.join(supported)}."
    )


def _pooling_classes(family: Family) -> tuple[str, ...]:
    """Return the classes in which a decoder has no head, and in which it has a classifier's."""
    prefix = family.model_class.removesuffix("ForCausalLM")
    return (f"{prefix}Model", prefix + CLASSIFIER) if prefix != family.model_class else ()


def _read_encoder(settings: Settings) -> Architecture:
    family = ENCODERS[settings["model_type"]]
    classes = [family.class_prefix + ending for ending in CLASS_ENDINGS]
    model_class = _model_class(settings) or classes[0]
    if model_class not in classes:
        raise InputError(
            f"The architecture {model_class:.80} is not supported. These are: {', '.join(classes)}."
        )
    settings = {key: value for key, value in settings.items() if key != "is_causal"}
    # transformers saves ModernBERT's `sliding_window`, which follows from its `local_attention`.
    settings.pop("sliding_window", None)
    return _interpret(settings, (), lambda config: family.describe(config, model_class.endswith(CLASSIFIER)))


def _read_text_model(settings: Settings, model_class: str) -> Architecture:
    """Describe a decoder. `model_class` is that of the whole model, which decides what head it has."""
    family = FAMILIES[settings["model_type"]]

    def describe(config: Config) -> Architecture:
        arch = _describe(config, family)
        if model_class not in _pooling_classes(family):
            return arch
        if not model_class.endswith(CLASSIFIER):
            return arch.with_pooler(Pooler("embed", "last"))
        return arch.with_pooler(classifier(config, "last", Dense("score", config.num_labels, bias=False)))

    return _interpret(settings, family.also_known, describe)


def _interpret(
    settings: Settings, also_known: Collection[str], describe: Callable[[Config], Architecture]
) -> Architecture:
    """Check the settings, build transformers' config from them, and describe that."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[settings["model_type"]]
    read = declared_settings(config_class) | set(also_known)
    settings = without_unread_settings(settings, read)
    settings = json.loads(json.dumps(settings), object_hook=_with_infinity)
    scaling = settings.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("type") == "su":
        scaling["type"] = "longrope"  # Its first name, which transformers 5.17 mishandles.
    try:
        _check_numbers({key: it for key, it in settings.items() if key in read or key in ALWAYS_READ})
        check_rope_numbers(settings)
        _check_causal(settings)
        return describe(config_class(**settings))
    except InputError as error:
        raise InputError(f"{error} {HOW_TO_OVERRIDE}") from error
    except Exception as error:  # transformers' validators share no narrower base class.
        problem = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"A setting is not valid: {problem}. {HOW_TO_OVERRIDE}") from error


def _with_infinity(value: Settings) -> Settings | float:
    """Decode the object that transformers saves in place of infinity, which JSON lacks."""
    return math.inf if value == {"__float__": "Infinity"} else value


def _check_numbers(settings: Settings) -> None:
    for key in SIZES:
        check_number(key, settings.get(key), 1, whole=True)
    check_number("num_hidden_layers", settings.get("num_hidden_layers"), 1, MAX_LAYERS, whole=True)
    for key in EXPERT_COUNTS:
        check_number(key, settings.get(key), 0, MAX_EXPERTS, whole=True)
    min_window = 1 if settings.get("use_sliding_window", True) else 0
    check_number("sliding_window", settings.get("sliding_window"), min_window, whole=True)


def _check_causal(settings: Settings) -> None:
    # "vision" lets only an image's tokens see each other.
    is_bidirectional = settings.get("use_bidirectional_attention") not in (None, False, "vision")
    if is_bidirectional or settings.get("is_causal") is False:
        raise InputError(
            "Attention that is not causal (use_bidirectional_attention, is_causal) is not supported."
        )


def _describe(config: Config, family: Family) -> Architecture:
    if not family.partial_rotary:
        check_partial_rotary(config)
    arch = Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=max_positions(config),
        norm_eps=getattr(config, family.norm_eps_setting),
        layers=tuple(family.layer(config, layer) for layer in range(config.num_hidden_layers)),
        tied=getattr(config, "tie_word_embeddings", False),
    )
    arch = replace(arch, **family.settings(config))
    modules = family.draft(config) if arch.all_attentions else None
    return replace(arch, draft_layer=DraftLayerSpec(_last_with_attention(arch), modules)) if modules else arch


def _last_with_attention(arch: Architecture) -> LayerSpec:
    """Return the last layer that has attention, whose structure the MTP layer copies.

    The MTP layer runs alone, so it takes the last attention that needs nothing from the layer before it.
    """
    attentions = arch.all_attentions
    layers = [layer for layer in reversed(arch.layers) if layer.branches[0].block in attentions]
    attention = next(it.branches[0] for it in layers if not it.branches[0].block.carried_buffers)
    return replace(layers[0], branches=(attention, *layers[0].branches[1:]))
