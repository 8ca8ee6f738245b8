"""The dense families. Each function builds one decoder layer, or a family's model-wide settings."""

from typing import Any

from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.rope import NO_ROPE
from tp_engine.models.common import Config, attention, mlp, post_normed, pre_normed
from tp_engine.models.rope import read_query_scale


def llama(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer), mlp(config))


def ministral3(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer, query_scale=read_query_scale(config)), mlp(config))


def qwen2(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer, qkv_bias=True), mlp(config))


def qwen3(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer, qk_norm="each head"), mlp(config))


def olmo2(config: Config, layer: int) -> LayerSpec:
    return post_normed(attention(config, layer, qk_norm="all heads"), mlp(config))


def smollm3(config: Config, layer: int) -> LayerSpec:
    has_rope = config.no_rope_layers[layer]  # Despite the name, 1 means that the layer has RoPE.
    mixer = attention(config, layer) if has_rope else attention(config, layer, rope=NO_ROPE)
    return pre_normed(mixer, mlp(config))


def granite(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer, scale=config.attention_multiplier), mlp(config))


def granite_settings(config: Config) -> dict[str, Any]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_divisor": config.logits_scaling,
    }
