"""DeepSeek V2 and V3, and the other families that use their multi-head latent attention (MLA)."""

import math
from dataclasses import replace
from typing import Any

from msgspec import structs

from tp_engine.config import check_number
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.routing import Routing
from tp_engine.errors import InputError
from tp_engine.layers.indexer.spec import IndexerSpec
from tp_engine.layers.specs import MLASpec
from tp_engine.models.common import Config, mlp, pre_normed, require
from tp_engine.models.moe import (
    deepseek_settings,
    grouped_routing,
    grouped_sigmoid_experts,
    with_shared_experts,
)
from tp_engine.models.rope import read_query_scale, read_rope

LATENT_SIZES = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
MAX_INDEXER_SIZE = 256  # Of its heads, and of each. A thread block holds all of a token's queries.
MAX_INDEX_TOPK = 2**16


def mla(config: Config, rope_head_dim: int | None = None) -> MLASpec:
    """Build an MLA spec. `rope_head_dim` is the size that any `partial_rotary_factor` is a share of."""
    for key in LATENT_SIZES:
        check_number(key, getattr(config, key), 1, whole=True)
    if config.qk_rope_head_dim % 2:
        raise InputError(f"qk_rope_head_dim must be even, not {config.qk_rope_head_dim}.")
    rope = read_rope(config, "full_attention", rope_head_dim or config.qk_rope_head_dim)
    if 2 * len(rope.frequencies) != config.qk_rope_head_dim:
        raise InputError(f"partial_rotary_factor does not give qk_rope_head_dim ({config.qk_rope_head_dim}).")
    return MLASpec(
        heads=config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * _yarn_mscale(config) ** 2,
        rope=rope,
        q_lora_rank=config.q_lora_rank or 0,
        rope_interleave=bool(getattr(config, "rope_interleave", True)),
        bias=config.attention_bias,
        query_scale=read_query_scale(config),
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


def deepseek_v2(config: Config, layer: int) -> LayerSpec:
    # With norm_topk_prob, transformers and DeepSeek's own code disagree. No published V2 model sets it.
    require(config, scoring_func="softmax", norm_topk_prob=False)
    if layer < config.first_k_dense_replace:
        return pre_normed(mla(config), mlp(config))
    if config.topk_method == "group_limited_greedy":
        routing = replace(grouped_routing(config, "softmax"), group_top_k=1)
    else:
        require(config, topk_method="greedy")
        routing = Routing(config.num_experts_per_tok, normalize=False, scale=config.routed_scaling_factor)
    return pre_normed(mla(config), with_shared_experts(config, routing))


def mistral4(config: Config, layer: int) -> LayerSpec:
    mixer = mla(config, rope_head_dim=config.qk_head_dim)
    if layer < config.first_k_dense_replace:
        return pre_normed(mixer, mlp(config))
    return pre_normed(mixer, with_shared_experts(config, grouped_routing(config, "softmax")))


def deepseek_v3(config: Config, layer: int, indexer: IndexerSpec | None = None) -> LayerSpec:
    # Published configs name the router's rule. transformers has only this one, whatever they say.
    require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    kinds = getattr(config, "mlp_layer_types", None)
    is_sparse = kinds[layer] == "sparse" if kinds else layer >= config.first_k_dense_replace
    mixer = structs.replace(mla(config), indexer=indexer)
    return pre_normed(mixer, grouped_sigmoid_experts(config) if is_sparse else mlp(config))


def deepseek_v32(config: Config, layer: int) -> LayerSpec:
    return deepseek_v3(config, layer, _indexer(config, rope_interleave=False))


def glm_moe_dsa(config: Config, layer: int) -> LayerSpec:
    kinds = config.indexer_types
    if len(kinds) < config.num_hidden_layers or kinds[0] != "full" or kinds[layer] not in ("full", "shared"):
        raise InputError(
            'indexer_types must have "full" or "shared" for each layer, and "full" for the first.'
        )
    return deepseek_v3(
        config, layer, _indexer(config, rope_interleave=True, is_shared=kinds[layer] == "shared")
    )


def _indexer(config: Config, rope_interleave: bool, is_shared: bool = False) -> IndexerSpec:
    """Build the spec of the indexer of DeepSeek Sparse Attention (DSA)."""
    # transformers fixes both kinds of RoPE for each family, whatever a config says.
    require(config, rope_interleave=True, indexer_rope_interleave=rope_interleave)
    if not config.q_lora_rank:
        raise InputError(
            f"{config.model_type} needs a q_lora_rank, since its indexer reads the query latent."
        )
    check_number("index_n_heads", config.index_n_heads, 1, MAX_INDEXER_SIZE, whole=True)
    check_number(
        "index_head_dim", config.index_head_dim, config.qk_rope_head_dim, MAX_INDEXER_SIZE, whole=True
    )
    check_number("index_topk", config.index_topk, 1, MAX_INDEX_TOPK, whole=True)
    return IndexerSpec(
        config.index_n_heads, config.index_head_dim, config.index_topk, rope_interleave, is_shared
    )


def shared_indexer_settings(config: Config) -> dict[str, Any]:
    """Return GLM-5's settings. A file may hold indexer weights for layers that do not run one."""
    settings = deepseek_settings(config)
    shared = (layer for layer in range(config.num_hidden_layers) if config.indexer_types[layer] == "shared")
    if layers := "|".join(map(str, shared)):
        settings["unused_tensors"] += (rf"model\.layers\.({layers})\.self_attn\.indexer\..*",)
    return settings
