"""Nemotron-H and Granite 4, hybrids with Mamba-2 in most layers and attention in a few."""

import math
from typing import Any

from msgspec.structs import replace

from tp_engine.config import check_number
from tp_engine.declarations.architecture import Branch, LayerSpec
from tp_engine.declarations.rope import NO_ROPE
from tp_engine.declarations.routing import Routing
from tp_engine.errors import InputError
from tp_engine.layers.recurrent import MAX_CONV_KERNEL_SIZE, MAX_STATE_ROWS
from tp_engine.layers.specs import AnyBlockSpec, Mamba2Spec, MlpSpec, MoESpec
from tp_engine.models.common import Config, attention, mlp, pre_normed, require
from tp_engine.models.dense import granite_settings
from tp_engine.models.moe import experts, grouped_routing

# For each field of `Mamba2Spec`, the name of its setting in each family's config.
NEMOTRON_NAMES = {
    "heads": "mamba_num_heads",
    "groups": "n_groups",
    "head_dim": "mamba_head_dim",
    "state_size": "ssm_state_size",
    "conv_kernel_size": "conv_kernel",
    "conv_bias": "use_conv_bias",
    "bias": "use_bias",
}
GRANITE_NAMES = {
    "heads": "mamba_n_heads",
    "groups": "mamba_n_groups",
    "head_dim": "mamba_d_head",
    "state_size": "mamba_d_state",
    "conv_kernel_size": "mamba_d_conv",
    "conv_bias": "mamba_conv_bias",
    "bias": "mamba_proj_bias",
}
SIZE_LIMITS = {
    "heads": (1, math.inf),
    "groups": (1, math.inf),
    "head_dim": (1, math.inf),
    "state_size": (1, MAX_STATE_ROWS),
    "conv_kernel_size": (2, MAX_CONV_KERNEL_SIZE),
}
MAX_FLOAT32 = 3.4e38  # JSON has no infinity, so some configs give a larger number than this instead.


def mamba2(config: Config, names: dict[str, str]) -> Mamba2Spec:
    settings = {field: getattr(config, name) or False for field, name in names.items()}
    for field, (low, high) in SIZE_LIMITS.items():
        check_number(names[field], settings[field] or 0, low, high, whole=True)
    spec = Mamba2Spec(**settings)
    if spec.heads % spec.groups:
        raise InputError(
            f"{names['heads']} ({spec.heads}) is not a multiple of {names['groups']} ({spec.groups})."
        )
    # transformers applies these limits to a prompt but not in decoding, and no published model has any.
    low, high = config.time_step_limit or (0, math.inf)
    if low > 0 or high < MAX_FLOAT32:
        raise InputError(f"time_step_limit {[low, high]} is not supported. It must be from 0 to infinity.")
    return spec


def nemotron_h(config: Config, layer: int) -> LayerSpec:
    """Build a layer of Nemotron-H or Nemotron 3, which has only one branch."""
    require(config, mamba_hidden_act="silu", mlp_hidden_act="relu2")
    match config.layer_types[layer]:
        case "linear_attention":
            return _one_branch("attention", mamba2(config, NEMOTRON_NAMES))
        case "moe":
            return _one_branch("mlp", _nemotron_experts(config))
        case "mlp":
            return _one_branch("mlp", MlpSpec(config.intermediate_size, "relu2", config.mlp_bias))
    return _one_branch("attention", attention(config, layer, rope=NO_ROPE))


def _one_branch(name: str, block: AnyBlockSpec) -> LayerSpec:
    return LayerSpec((Branch(name, block, input_norm="norm"),))


def _nemotron_experts(config: Config) -> MoESpec:
    for key in ("moe_latent_size", "moe_shared_expert_intermediate_size"):
        check_number(key, getattr(config, key), 1, whole=True)
    return experts(
        config,
        config.n_routed_experts,
        config.moe_intermediate_size,
        grouped_routing(config, "sigmoid"),
        activation="relu2",
        has_choice_bias=True,
        shared=MlpSpec(config.moe_shared_expert_intermediate_size, "relu2", config.mlp_bias),
        latent_size=config.moe_latent_size or 0,
    )


def nemotron_settings(config: Config) -> dict[str, Any]:
    return {"unused_tensors": (r"mtp\..*",)}


def granite4(config: Config, layer: int) -> LayerSpec:
    """Build a layer of Granite 4, which always has a shared MLP and may have routed experts beside it."""
    mixer: AnyBlockSpec
    if config.layer_types[layer] == "linear_attention":
        require(config, hidden_act="silu")
        mixer = mamba2(config, GRANITE_NAMES)
    else:
        positions = {} if config.position_embedding_type == "rope" else {"rope": NO_ROPE}
        mixer = attention(config, layer, scale=config.attention_multiplier, **positions)

    check_number("shared_intermediate_size", config.shared_intermediate_size, 1, whole=True)
    shared = mlp(config, config.shared_intermediate_size)
    if not config.num_local_experts:
        return pre_normed(mixer, replace(shared, module="mlp.shared_expert"))
    routing = Routing(config.num_experts_per_tok)
    sparse = experts(config, config.num_local_experts, config.intermediate_size, routing, shared=shared)
    return pre_normed(mixer, sparse)


def granite4_settings(config: Config) -> dict[str, Any]:
    return granite_settings(config)
