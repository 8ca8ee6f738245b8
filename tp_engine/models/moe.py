"""The layers of the MoE families. Gemma 4, DeepSeek and Qwen3-Next have files of their own."""

from typing import Any, Literal

from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.routing import Routing
from tp_engine.errors import InputError
from tp_engine.layers.moe.spec import SWIGLU_ALPHA
from tp_engine.layers.specs import MlpSpec, MoESpec
from tp_engine.models.common import Config, activation, attention, mlp, pre_normed, require


def experts(config: Config, count: int, width: int, routing: Routing, **differences: Any) -> MoESpec:
    """Build an MoE spec, after checking that its top-k and expert groups are possible."""
    group_size, remainder = divmod(count, routing.groups)
    if routing.groups > 1 and (remainder or group_size < 2 or routing.top_groups > routing.groups):
        raise InputError(
            f"{count} experts cannot form n_group {routing.groups} equal groups of two or more, "
            f"with topk_group {routing.top_groups} of them chosen."
        )
    candidates = group_size * min(routing.top_groups, routing.groups)
    if not 1 <= routing.top_k <= candidates:
        raise InputError(
            f"A token cannot go to {routing.top_k} of {candidates} experts (num_experts_per_tok)."
        )
    if "activation" not in differences:
        differences["activation"] = activation(config)
    return MoESpec(count, width, routing, **differences)


def _mixtral_experts(config: Config, **differences: Any) -> MoESpec:
    # The softmax over the top k logits, as Granite and gpt-oss state it, is the same rule.
    routing = Routing(config.num_experts_per_tok)
    return experts(config, config.num_local_experts, config.intermediate_size, routing, **differences)


def mixtral(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer), _mixtral_experts(config))


def granitemoe(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer, scale=config.attention_multiplier), _mixtral_experts(config))


def gpt_oss(config: Config, layer: int) -> LayerSpec:
    require(config, swiglu_alpha=SWIGLU_ALPHA)
    limit = getattr(config, "swiglu_limit", 7.0)
    feed_forward = _mixtral_experts(config, activation="clamped_swiglu", limit=limit, bias=True)
    return pre_normed(attention(config, layer, has_sinks=True), feed_forward)


def qwen_feed_forward(config: Config, layer: int, **differences: Any) -> MoESpec | MlpSpec:
    is_sparse = layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
    if not is_sparse or not config.num_experts:
        return mlp(config)
    routing = Routing(config.num_experts_per_tok, normalize=getattr(config, "norm_topk_prob", True))
    return experts(config, config.num_experts, config.moe_intermediate_size, routing, **differences)


def qwen2_moe(config: Config, layer: int) -> LayerSpec:
    shared = mlp(config, config.shared_expert_intermediate_size)
    feed_forward = qwen_feed_forward(config, layer, shared=shared, has_shared_gate=True)
    return pre_normed(attention(config, layer, qkv_bias=config.qkv_bias), feed_forward)


def qwen3_moe(config: Config, layer: int) -> LayerSpec:
    return pre_normed(attention(config, layer, qk_norm="each head"), qwen_feed_forward(config, layer))


def minimax_m2(config: Config, layer: int) -> LayerSpec:
    require(config, scoring_func="sigmoid", use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True)
    routing = Routing(config.num_experts_per_tok, scoring="sigmoid")
    sparse = experts(
        config, config.num_local_experts, config.intermediate_size, routing, has_choice_bias=True
    )
    return pre_normed(attention(config, layer, qk_norm="all heads"), sparse)


def glm4_moe(config: Config, layer: int) -> LayerSpec:
    mixer = attention(config, layer, out_bias=False, qk_norm="each head" if config.use_qk_norm else None)
    is_sparse = layer >= config.first_k_dense_replace
    return pre_normed(mixer, grouped_sigmoid_experts(config) if is_sparse else mlp(config))


def grouped_sigmoid_experts(config: Config) -> MoESpec:
    """Build DeepSeek V3's MoE, with sigmoid scores and grouped top-k. GLM uses it too."""
    return with_shared_experts(config, grouped_routing(config, "sigmoid"), has_choice_bias=True)


def grouped_routing(config: Config, scoring: Literal["softmax", "sigmoid"]) -> Routing:
    return Routing(
        config.num_experts_per_tok,
        scoring=scoring,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def with_shared_experts(config: Config, routing: Routing, **differences: Any) -> MoESpec:
    """Build an MoE in DeepSeek's terms, whose shared experts run as one wide MLP."""
    width = config.moe_intermediate_size
    shared = mlp(config, width * config.n_shared_experts) if config.n_shared_experts else None
    return experts(config, config.n_routed_experts, width, routing, shared=shared, **differences)


def deepseek_settings(config: Config) -> dict[str, Any]:
    """Mark the layer after the last as unused by the model itself, since it is the MTP layer."""
    return {"unused_tensors": (rf"model\.layers\.{config.num_hidden_layers}\..*",)}
