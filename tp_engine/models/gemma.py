"""The layers and model-wide settings of Gemma 2, 3 and 4."""

from typing import Any

from tp_engine.declarations.architecture import Branch, LayerSpec
from tp_engine.declarations.routing import Routing
from tp_engine.layers.specs import AnyBlockSpec, LayerEmbeddingSpec, LayerInputSpec, MlpAndMoESpec
from tp_engine.models.common import Config, attention, mlp, sandwich_normed
from tp_engine.models.moe import experts


def gemma2(config: Config, layer: int) -> LayerSpec:
    scale = config.query_pre_attn_scalar**-0.5
    mixer = attention(config, layer, scale=scale, softcap=config.attn_logit_softcapping or 0.0)
    return sandwich_normed(mixer, mlp(config))


def gemma3(config: Config, layer: int) -> LayerSpec:
    mixer = attention(config, layer, scale=config.query_pre_attn_scalar**-0.5, qk_norm="each head")
    return sandwich_normed(mixer, mlp(config))


def gemma_settings(config: Config) -> dict[str, Any]:
    return {
        "norm_offset": 1.0,
        "embedding_scale": config.hidden_size**0.5,
        "logit_softcap": config.final_logit_softcapping or 0.0,
    }


def gemma4(config: Config, layer: int) -> LayerSpec:
    cache_owner = _cache_owner(config, layer)
    mixer = attention(
        config,
        layer,
        scale=1.0,
        qk_norm="each head",
        normalizes_values=True,
        values_from_keys=config.attention_k_eq_v and config.layer_types[layer] == "full_attention",
        reads_cache_of=cache_owner,
    )
    is_double_wide = config.use_double_wide_mlp and cache_owner is not None
    dense = mlp(config, 2 * config.intermediate_size if is_double_wide else config.intermediate_size)
    feed_forward: AnyBlockSpec = dense
    if getattr(config, "enable_moe_block", False):
        routing = Routing(config.top_k_experts)
        sparse = experts(
            config, config.num_experts, config.moe_intermediate_size, routing, has_expert_scales=True
        )
        feed_forward = MlpAndMoESpec(dense, sparse)

    branches = sandwich_normed(mixer, feed_forward).branches
    if width := _per_layer_input_size(config):
        branches += (Branch("input", LayerInputSpec(width), output_norm="post_per_layer_input_norm"),)
    return LayerSpec(branches, has_output_scale=True)


def gemma4_settings(config: Config) -> dict[str, Any]:
    layers = config.num_hidden_layers
    settings = gemma_settings(config) | {"norm_offset": 0.0}
    settings["unused_tensors"] = tuple(
        rf"model\.layers\.{layer}\.self_attn\.(k_proj|v_proj|k_norm)\..*"
        for layer in range(layers - config.num_kv_shared_layers, layers)
    )
    if width := _per_layer_input_size(config):
        settings["input_blocks"] = (LayerEmbeddingSpec(layers, width, config.vocab_size_per_layer_input),)
    return settings


def _per_layer_input_size(config: Config) -> int:
    """Return the width of the per-layer embeddings, which the unified model's config never has."""
    return getattr(config, "hidden_size_per_layer_input", None) or 0


def _cache_owner(config: Config, layer: int) -> int | None:
    """Return the layer whose KV cache this one shares, or None if it has its own.

    The last `num_kv_shared_layers` layers each read the last non-sharing layer of the same attention type.
    """
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    if layer < first_sharing:
        return None
    kinds = config.layer_types
    return max(earlier for earlier in range(first_sharing) if kinds[earlier] == kinds[layer])
