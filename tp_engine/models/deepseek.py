"""DeepSeek V3, and the other families that use its multi-head latent attention (MLA)."""

import math
from typing import Any

from tp_engine.config import check_number
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.errors import InputError
from tp_engine.layers.specs import MLASpec
from tp_engine.models.common import Config, mlp, pre_normed
from tp_engine.models.moe import deepseek_settings, grouped_sigmoid_experts
from tp_engine.models.rope import max_positions, read_rope

LATENT_SIZES = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
# Published configs name the router's rule. transformers has only this one, whatever they say.
ROUTER_RULE = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def mla(config: Config) -> MLASpec:
    for key in LATENT_SIZES:
        check_number(key, getattr(config, key), 1, whole=True)
    if config.qk_rope_head_dim % 2:
        raise InputError(f"qk_rope_head_dim must be even, not {config.qk_rope_head_dim}.")
    return MLASpec(
        heads=config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * _yarn_mscale(config) ** 2,
        rope=read_rope(config, "full_attention", config.qk_rope_head_dim),
        q_lora_rank=config.q_lora_rank or 0,
        rope_interleave=bool(getattr(config, "rope_interleave", True)),
        bias=config.attention_bias,
    )


def _yarn_mscale(config: Config) -> float:
    """Return YaRN's mscale for whole queries and keys.

    The RoPE table's scale affects only their RoPE part.
    """
    settings = config.rope_parameters
    weight = settings.get("mscale_all_dim")
    if not weight:
        return 1.0
    return float(1 + 0.1 * weight * math.log(max(1, settings["factor"])))


def deepseek_v3(config: Config, layer: int) -> LayerSpec:
    for key, supported in ROUTER_RULE.items():
        if (value := getattr(config, key, supported)) != supported:
            raise InputError(f"{key} {value!r:.60} is not supported. It must be {supported!r}.")
    kinds = getattr(config, "mlp_layer_types", None)
    is_sparse = kinds[layer] == "sparse" if kinds else layer >= config.first_k_dense_replace
    return pre_normed(mla(config), grouped_sigmoid_experts(config) if is_sparse else mlp(config))


def indexer_settings(config: Config) -> dict[str, Any]:
    """Return the settings of a model with DeepSeek Sparse Attention (DSA), which runs here as dense MLA.

    Its indexer picks `index_topk` keys per query, so dense attention is exact up to that length, and the
    context is limited to it.
    """
    check_number("index_topk", config.index_topk, 1, whole=True)
    if not getattr(config, "rope_interleave", True):
        raise InputError(f"rope_interleave false is not supported for {config.model_type}.")
    settings = deepseek_settings(config)
    settings["unused_tensors"] += (r"model\.layers\.\d+\.self_attn\.indexer\..*",)
    if config.index_topk < max_positions(config):
        settings["max_positions"] = config.index_topk
        settings["length_limit_reason"] = (
            f"Beyond {config.index_topk} tokens (index_topk), {config.model_type} attends only to the keys "
            "that its sparse indexer picks, which tp-engine does not run."
        )
    return settings
