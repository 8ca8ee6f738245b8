"""DeepSeek V4: compressed attention, hyper-connections, and an MoE whose first layers route by token id."""

from typing import Any

from tp_engine.config import check_number
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.routing import Routing
from tp_engine.errors import InputError
from tp_engine.layers.compressed_attention.spec import (
    CompressedAttentionSpec,
    CompressorSpec,
    PooledIndexerSpec,
)
from tp_engine.layers.hyper_connections.spec import HyperConnections
from tp_engine.layers.specs import MlpSpec, MoESpec
from tp_engine.models.common import Config, activation, pre_normed
from tp_engine.models.moe import experts
from tp_engine.models.rope import read_rope

SIZES = (
    "q_lora_rank",
    "o_groups",
    "o_lora_rank",
    "sliding_window",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
)
MAX_STREAMS = 8
MAX_RATIO = 1024
SCORINGS = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
SPARSE = "compressed_sparse_attention"


def deepseek_v4(config: Config, layer: int) -> LayerSpec:
    return pre_normed(_attention(config, config.layer_types[layer]), _experts(config, layer))


def settings(config: Config) -> dict[str, Any]:
    check_number("hc_mult", config.hc_mult, 1, MAX_STREAMS, whole=True)
    check_number("hc_sinkhorn_iters", config.hc_sinkhorn_iters, 1, 1000, whole=True)
    if not config.hc_eps > 0:
        raise InputError(f"hc_eps must be above 0, not {config.hc_eps}.")
    return {
        "hyper_connections": HyperConnections(config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps),
        "unused_tensors": (r"(model\.)?mtp\..*",),
    }


def _attention(config: Config, kind: str) -> CompressedAttentionSpec:
    for key in SIZES:
        check_number(key, getattr(config, key), 1, whole=True)
    if config.num_attention_heads % config.o_groups:
        raise InputError(f"num_attention_heads is not a multiple of o_groups ({config.o_groups}).")
    narrowest = min(config.head_dim, config.index_head_dim)
    if any(size % 2 for size in (config.qk_rope_head_dim, config.head_dim, config.index_head_dim)):
        raise InputError("qk_rope_head_dim, head_dim and index_head_dim must be even.")
    check_number("qk_rope_head_dim", config.qk_rope_head_dim, 2, narrowest, whole=True)

    compressor = indexer = None
    if kind != "sliding_attention":
        ratio = config.compress_rates[kind]
        check_number("compress_rates", ratio, 1, MAX_RATIO, whole=True)
        if ratio.bit_count() > 1:
            raise InputError(f"compress_rates must be powers of two, and one is {ratio}.")
        compressor = CompressorSpec(config.head_dim, ratio, overlaps=kind == SPARSE)
        if kind == SPARSE:
            keys = CompressorSpec(config.index_head_dim, ratio, overlaps=True)
            indexer = PooledIndexerSpec(config.index_n_heads, config.index_topk, keys)
    return CompressedAttentionSpec(
        heads=config.num_attention_heads,
        head_dim=config.head_dim,
        q_lora_rank=config.q_lora_rank,
        o_groups=config.o_groups,
        o_lora_rank=config.o_lora_rank,
        window=config.sliding_window,
        rope=read_rope(config, "compress" if compressor else "main", config.head_dim),
        compressor=compressor,
        indexer=indexer,
    )


def _experts(config: Config, layer: int) -> MoESpec:
    if config.scoring_func not in SCORINGS:
        raise InputError(
            f"scoring_func {config.scoring_func!r:.60} is not supported. These are: {', '.join(SCORINGS)}."
        )
    if activation(config) != "silu" or not config.swiglu_limit > 0:
        raise InputError("deepseek_v4 is supported only with hidden_act silu and a swiglu_limit above 0.")
    scoring: Any = SCORINGS[config.scoring_func]
    routing = Routing(config.num_experts_per_tok, scoring, scale=config.routed_scaling_factor)
    is_hashed = config.mlp_layer_types[layer] == "hash_moe"
    clamped: dict[str, Any] = {"activation": "clamped_silu", "limit": float(config.swiglu_limit)}
    return experts(
        config,
        config.n_routed_experts,
        config.moe_intermediate_size,
        routing,
        has_choice_bias=not is_hashed,
        hashed_tokens=config.vocab_size if is_hashed else 0,
        shared=MlpSpec(config.moe_intermediate_size, bias=config.mlp_bias, **clamped),
        **clamped,
    )
