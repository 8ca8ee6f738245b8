"""Turns a multimodal model's config.json into a VisionSpec, with a function for each kind of tower."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from tp_engine.config import check_number
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.vision import COLOURS, VisionSpec
from tp_engine.errors import InputError
from tp_engine.models.common import Config

# transformers' names, and the kernels'.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "relu": "relu",
}
MAX_LAYERS = 256
MAX_HEAD_DIM = 256
# The defaults of towers that take images of any size. --mm_processor_kwargs can raise them.
QWEN_MAX_TOKENS = 4096
GEMMA4_MAX_TOKENS = 280


def with_vision(arch: Architecture, settings: dict[str, Any]) -> Architecture:
    """Add a multimodal model's vision tower. If that cannot run, the text model says why, and still does."""
    from transformers import CONFIG_MAPPING

    model_type = settings["model_type"]
    if not settings.get("vision_config"):
        return arch
    if model_type not in TOWER_READERS:
        return replace(arch, no_vision_reason=f"The vision tower of {model_type} is not supported.")
    try:
        config = CONFIG_MAPPING[model_type](**deepcopy(settings))
        if getattr(config.vision_config, "num_channels", COLOURS) != COLOURS:
            raise InputError("Its images are not RGB.")
        vision = TOWER_READERS[model_type](config, arch)
        _check(vision, arch)
    except Exception as error:  # transformers' validators share no narrower base class.
        problem = " ".join(str(error).split())
        return replace(arch, no_vision_reason=f"The vision tower of {model_type} cannot run. {problem}")
    return replace(arch, vision=vision)


def _check(vision: VisionSpec, arch: Architecture) -> None:
    for name in ("patch_size", "merge_size", "max_tokens", "width", "mlp_width", "heads", "kv_heads"):
        check_number(name, getattr(vision, name), 1, whole=True)
    check_number("layers", vision.layers, 1, MAX_LAYERS, whole=True)
    check_number("head_dim", vision.head_dim, 1, MAX_HEAD_DIM, whole=True)
    if vision.image_size // vision.patch_size % vision.merge_size:
        raise InputError("An image's patches do not divide evenly among its tokens.")
    if len(vision.deepstack) > len(arch.layers):
        raise InputError("It has more deepstack levels than the decoder has layers.")


def _activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise InputError(f"The activation {name!r:.40} is not supported.")
    return ACTIVATIONS[name]


def _transformer(tower: Config) -> dict[str, Any]:
    """Read the sizes that all towers have, under transformers' usual names."""
    heads = tower.num_attention_heads
    return {
        "patch_size": tower.patch_size,
        "layers": tower.depth if hasattr(tower, "depth") else tower.num_hidden_layers,
        "width": tower.hidden_size,
        "mlp_width": tower.intermediate_size,
        "heads": heads,
        "kv_heads": getattr(tower, "num_key_value_heads", None) or heads,
        "head_dim": getattr(tower, "head_dim", None) or tower.hidden_size // heads,
    }


def _siglip(tower: Config) -> dict[str, Any]:
    side = tower.image_size // tower.patch_size
    return _transformer(tower) | {
        "image_size": tower.image_size,
        "max_patches": side**2,
        "position_side": side,
        "activation": _activation(tower.hidden_act),
        "norm_eps": tower.layer_norm_eps,
    }


def _idefics3(config: Config, _: Architecture) -> VisionSpec:
    tower = _siglip(config.vision_config)
    return VisionSpec("idefics3", config.image_token_id, merge_size=config.scale_factor, **tower)


def _gemma3(config: Config, _: Architecture) -> VisionSpec:
    tower = _siglip(config.vision_config)
    return VisionSpec(
        "gemma3",
        config.image_token_id,
        merge_size=tower["position_side"] // math.isqrt(config.mm_tokens_per_image),
        projector_eps=tower["norm_eps"],
        bidirectional="all",
        **tower,
    )


def _qwen3_vl(config: Config, arch: Architecture) -> VisionSpec:
    tower = config.vision_config
    if tower.out_hidden_size != arch.hidden_size:
        raise InputError("Its out_hidden_size is not the text model's hidden_size.")
    if arch.long_rope_after:
        raise InputError("M-RoPE does not work with LongRoPE.")
    has_deepstack = config.model_type.startswith("qwen3_vl")
    default_section = (24, 20, 20) if has_deepstack else (11, 11, 10)
    return VisionSpec(
        "qwen3_vl",
        config.image_token_id,
        merge_size=tower.spatial_merge_size,
        max_patches=QWEN_MAX_TOKENS * tower.spatial_merge_size**2,
        activation=_activation(tower.hidden_act),
        rope_theta=float(tower.rope_parameters["rope_theta"]),
        position_side=math.isqrt(tower.num_position_embeddings),
        frames=tower.temporal_patch_size,
        deepstack=tuple(tower.deepstack_visual_indexes) if has_deepstack else (),
        mrope_section=tuple(config.text_config.rope_parameters.get("mrope_section", default_section)),
        **_transformer(tower),
    )


def _mistral3(config: Config, arch: Architecture) -> VisionSpec:
    tower = config.vision_config
    if tower.model_type != "pixtral" or config.vision_feature_layer != -1:
        raise InputError("Only the last layer of a Pixtral tower is supported (vision_feature_layer).")
    merge_size = config.spatial_merge_size
    side = math.ceil(tower.image_size / (tower.patch_size * merge_size)) * merge_size
    return VisionSpec(
        "pixtral",
        config.image_token_id,
        merge_size=merge_size,
        max_patches=side**2,
        activation=_activation(tower.hidden_act),
        norm_eps=1e-5,
        rope_theta=float(tower.rope_parameters["rope_theta"]),
        projector_activation=_activation(config.projector_hidden_act),
        projector_bias=config.multimodal_projector_bias,
        projector_eps=arch.norm_eps,
        **_transformer(tower),
    )


def _gemma4(config: Config, _: Architecture) -> VisionSpec:
    tower, text = config.vision_config, config.text_config
    tokens = getattr(config, "vision_soft_tokens_per_image", None) or GEMMA4_MAX_TOKENS
    return VisionSpec(
        "gemma4",
        config.image_token_id,
        merge_size=tower.pooling_kernel_size,
        max_patches=tokens * tower.pooling_kernel_size**2,
        activation=_activation(tower.hidden_activation),
        norm_eps=tower.rms_norm_eps,
        rope_theta=float(tower.rope_parameters["rope_theta"]),
        position_side=tower.position_embedding_size,
        is_clipped=tower.use_clipped_linears,
        is_standardized=tower.standardize,
        projector_eps=tower.rms_norm_eps,
        bidirectional="window" if text.use_bidirectional_attention == "vision" else "none",
        stand_in_id=text.pad_token_id,
        **_transformer(tower),
    )


TOWER_READERS: dict[str, Callable[[Config, Architecture], VisionSpec]] = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3_vl),
}
