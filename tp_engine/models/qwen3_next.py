"""Qwen3-Next and Qwen3.5, hybrids with Gated DeltaNet in most layers and gated attention in the rest."""

from typing import Any

from tp_engine.config import check_number
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.routing import Routing
from tp_engine.errors import InputError
from tp_engine.layers.recurrent import MAX_CONV_KERNEL_SIZE, MAX_STATE_ROWS
from tp_engine.layers.specs import AttentionSpec, DeltaNetSpec, MlpSpec, MoESpec
from tp_engine.models.common import Config, activation, attention, mlp, pre_normed
from tp_engine.models.moe import experts, qwen_feed_forward


def hybrid(config: Config, layer: int) -> LayerSpec:
    is_linear = config.layer_types[layer] == "linear_attention"
    mixer = delta_net(config) if is_linear else gated_attention(config, layer)
    return pre_normed(mixer, feed_forward(config, layer))


def hybrid_settings(config: Config) -> dict[str, Any]:
    if not getattr(config, "attn_output_gate", True):
        raise InputError("attn_output_gate = false is not supported.")
    return {"norm_offset": 1.0, "unused_tensors": (r"mtp\..*",)}


def gated_attention(config: Config, layer: int) -> AttentionSpec:
    return attention(config, layer, qk_norm="each head", has_output_gate=True)


def delta_net(config: Config) -> DeltaNetSpec:
    for key in ("linear_num_key_heads", "linear_num_value_heads"):
        check_number(key, getattr(config, key), 1, whole=True)
    for key in ("linear_key_head_dim", "linear_value_head_dim"):
        check_number(key, getattr(config, key), 1, MAX_STATE_ROWS, whole=True)
    check_number("linear_conv_kernel_dim", config.linear_conv_kernel_dim, 2, MAX_CONV_KERNEL_SIZE, whole=True)
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise InputError(
            f"linear_num_value_heads ({config.linear_num_value_heads}) is not a multiple of "
            f"linear_num_key_heads ({config.linear_num_key_heads})."
        )
    if activation(config) != "silu":
        raise InputError(f"hidden_act {config.hidden_act!r} is not supported in a delta net. Only silu is.")
    return DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
    )


def feed_forward(config: Config, layer: int) -> MoESpec | MlpSpec:
    if config.model_type == "qwen3_5_text":
        return mlp(config)
    shared = {"shared": mlp(config, config.shared_expert_intermediate_size), "has_shared_gate": True}
    if config.model_type == "qwen3_next":
        return qwen_feed_forward(config, layer, **shared)
    routing = Routing(config.num_experts_per_tok)
    return experts(config, config.num_experts, config.moe_intermediate_size, routing, **shared)
