"""Rebuilds a Hugging Face config.json from the header of each supported GGUF architecture.

Where the header leaves a value out, llama.cpp assumes one by architecture, and so does this file.
"""

from collections.abc import Callable
from typing import Any

from tp_engine.checkpoints.gguf.header import ROPE_DIVISORS, Config, ModelKeys, positive_floats
from tp_engine.errors import InputError
from tp_engine.models.mamba2 import GRANITE_NAMES, NEMOTRON_NAMES

SOFTMAX, SIGMOID = 1, 2  # The values of expert_gating_func.
NOT_ROTATED = 1e20  # A RoPE frequency with a divisor this large marks a pair that is not rotated.


def _common(model: ModelKeys, model_type: str, **differences: Any) -> Config:
    """Return the config keys that every family has, overridden by `differences`."""
    config = {
        "model_type": model_type,
        "vocab_size": model.dimension("token_embd.weight", 0),
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "head_dim": model.head_dim,
        "max_position_embeddings": model.size("context_length"),
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if "rope_parameters" not in differences:
        config["rope_parameters"] = _rope(model)
    if "intermediate_size" not in differences:
        config["intermediate_size"] = model.size("feed_forward_length")
    if "num_key_value_heads" not in differences:
        config["num_key_value_heads"] = model.size("attention.head_count_kv", model.heads)
    return config | differences


def _rope(model: ModelKeys, theta: float = 10_000.0) -> Config:
    rope = model.rope(theta)
    rotated = model.size("rope.dimension_count", model.head_dim, most=model.head_dim)
    if rotated != model.head_dim:
        rope["partial_rotary_factor"] = rotated / model.head_dim
    if model.has("rope.dimension_sections"):  # Text has the same position in all of M-RoPE's sections.
        model.numbers("rope.dimension_sections", 4)
    return rope


def _biases(model: ModelKeys) -> Config:
    return {"attention_bias": model.in_layer(0, "attn_q.bias"), "mlp_bias": model.in_layer(0, "ffn_up.bias")}


def _experts(model: ModelKeys, count: str = "num_local_experts", width: str = "intermediate_size") -> Config:
    return {
        count: model.size("expert_count"),
        "num_experts_per_tok": model.size("expert_used_count"),
        width: model.dimension("ffn_down_exps.weight", -1),
    }


def _llama(model: ModelKeys) -> Config:
    window = model.optional("attention.sliding_window", int) or None
    if model.get("expert_count", int, 0):
        return _common(model, "mixtral", sliding_window=window, **_experts(model))
    if window:
        return _common(model, "mistral", sliding_window=window)
    return _common(model, "llama", **_biases(model))


def _mistral3(model: ModelKeys) -> Config:
    rope = _rope(model)
    if rope["rope_type"] != "yarn":
        return _common(model, "mistral", sliding_window=None)
    rope |= {"mscale": 1.0, "mscale_all_dim": model.get("rope.scaling.yarn_log_multiplier", float, 0.0)}
    rope["llama_4_scaling_beta"] = model.get("attention.temperature_scale", float, 0.0)
    return _common(model, "ministral3", rope_parameters=rope)


def _qwen3(model: ModelKeys, model_type: str = "qwen3") -> Config:
    return _common(model, model_type, attention_bias=model.in_layer(0, "attn_q.bias"))


def _qwen2_moe(model: ModelKeys) -> Config:
    return _common(
        model,
        "qwen2_moe",
        norm_topk_prob=model.get("expert_weights_norm", bool, False),
        shared_expert_intermediate_size=model.dimension("ffn_down_shexp.weight", -1),
        **_experts(model, "num_experts", "moe_intermediate_size"),
    )


def _qwen3_moe(model: ModelKeys, model_type: str = "qwen3_moe") -> Config:
    normalizes = model.get("expert_weights_norm", bool, True)
    experts = _experts(model, "num_experts", "moe_intermediate_size")
    return _common(model, model_type, norm_topk_prob=normalizes, **experts)


def _phi3(model: ModelKeys) -> Config:
    config = _common(model, "phi3", sliding_window=model.optional("attention.sliding_window", int) or None)
    original = model.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {"original_max_position_embeddings": original}


def _smollm3(model: ModelKeys) -> Config:
    has_rope = [layer % 4 != 3 for layer in range(model.layers)]
    if model.has("attention.rope_pattern"):
        has_rope = list(model.numbers("attention.rope_pattern", model.layers))
    return _common(model, "smollm3", no_rope_layers=[1 if it else 0 for it in has_rope], **_biases(model))


def _granite(model: ModelKeys) -> Config:
    if not model.get("rope.scaling.finetuned", bool, True):  # For Granite, this switches RoPE on.
        raise InputError("Granite without RoPE (rope.scaling.finetuned is false) is not supported.")
    multipliers = _granite_multipliers(model)
    if model.get("expert_count", int, 0):
        return _common(model, "granitemoe", **multipliers, **_biases(model), **_experts(model))
    return _common(model, "granite", **multipliers, **_biases(model))


def _granite_multipliers(model: ModelKeys) -> Config:
    return {
        "attention_multiplier": model.get("attention.scale", float, model.head_dim**-0.5),
        "embedding_multiplier": model.get("embedding_scale", float, 1.0),
        "residual_multiplier": model.get("residual_scale", float, 1.0),
        "logits_scaling": model.get("logit_scale", float, 1.0),
    }


def _gemma(model: ModelKeys, period: int) -> Config:
    window = model.optional("attention.sliding_window", int)
    return {
        "sliding_window": window or model.size("context_length"),
        "layer_types": model.layer_types(period if window else 1),
        "final_logit_softcapping": model.optional("final_logit_softcapping", float),
    }


def _query_scalar(model: ModelKeys, layers_of_27b: int) -> int:
    """Infer Gemma's query_pre_attn_scalar, which GGUF does not store. Only the 27B models differ."""
    return model.hidden_size // model.heads if model.layers == layers_of_27b else model.head_dim


def _gemma2(model: ModelKeys) -> Config:
    return _common(
        model,
        "gemma2",
        query_pre_attn_scalar=_query_scalar(model, layers_of_27b=46),
        attn_logit_softcapping=model.optional("attn_logit_softcapping", float),
        **_gemma(model, period=2),
    )


def _gemma3(model: ModelKeys) -> Config:
    return _common(
        model,
        "gemma3_text",
        query_pre_attn_scalar=_query_scalar(model, layers_of_27b=62),
        rope_parameters={"full_attention": _rope(model, 1e6), "sliding_attention": model.window_rope()},
        **_gemma(model, period=6),
    )


def _gemma4(model: ModelKeys) -> Config:
    config = _gemma(model, period=6)
    kinds = config["layer_types"]
    if set(kinds) != {"full_attention", "sliding_attention"}:
        raise InputError("Gemma 4 must have layers with a window and layers without.")
    kv_heads = dict(zip(kinds, model.numbers("attention.head_count_kv", model.layers).tolist(), strict=True))
    widths = model.numbers("feed_forward_length", model.layers).tolist()
    window_head_dim = model.size("attention.key_length_swa", most=2**12)
    if model.size("rope.dimension_count_swa", window_head_dim) != window_head_dim:
        raise InputError("gemma4.rope.dimension_count_swa must be the whole head.")
    divisors = positive_floats(model.tensors, ROPE_DIVISORS)
    rotated_share = sum(divisor < NOT_ROTATED for divisor in divisors) / len(divisors)
    full_rope = _rope(model, 1e6) | {"rope_type": "proportional", "partial_rotary_factor": rotated_share}
    first_full = kinds.index("full_attention")
    config |= {
        "head_dim": window_head_dim,
        "global_head_dim": model.head_dim,
        "num_key_value_heads": kv_heads["sliding_attention"],
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": not model.in_layer(first_full, "attn_v.weight"),
        "num_kv_shared_layers": model.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": model.get("embedding_length_per_layer_input", int, 0),
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": model.window_rope()},
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = model.dimension("per_layer_token_embd.weight", 0)
    if model.get("expert_count", int, 0):
        config |= _experts(model, "num_experts", "moe_intermediate_size")
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    return _common(model, "gemma4_text", **config)


def _gpt_oss(model: ModelKeys) -> Config:
    window = model.size("attention.sliding_window")
    return _common(
        model, "gpt_oss", sliding_window=window, layer_types=model.layer_types(2), **_experts(model)
    )


def _check_gating(model: ModelKeys, supported: int) -> None:
    if model.get("expert_gating_func", int, supported) != supported:
        name = "sigmoid" if supported == SIGMOID else "softmax"
        raise InputError(f"{model.prefix}expert_gating_func must be {supported}, the {name}.")


def _deepseek_experts(model: ModelKeys) -> Config:
    return {
        "first_k_dense_replace": model.get("leading_dense_block_count", int, 0),
        "n_shared_experts": model.get("expert_shared_count", int, 0),
        "n_group": model.get("expert_group_count", int, 1) or 1,
        "topk_group": model.get("expert_group_used_count", int, 1) or 1,
        "norm_topk_prob": model.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": model.get("expert_weights_scale", float, 1.0),
        **_experts(model, "n_routed_experts", "moe_intermediate_size"),
    }


def _minimax_m2(model: ModelKeys) -> Config:
    _check_gating(model, SIGMOID)
    return _common(model, "minimax_m2", **_experts(model))


def _with_mla(model: ModelKeys, model_type: str) -> Config:
    """Return the config of a model with MLA. Older files give the sizes of its heads under the usual keys."""
    rope = model.rope()
    if weight := model.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * weight, 6))
    rope_dim = model.size("rope.dimension_count")
    config = _common(
        model,
        model_type,
        rope_parameters=rope,
        num_key_value_heads=model.heads,
        q_lora_rank=model.optional("attention.q_lora_rank", int) or None,
        kv_lora_rank=model.size("attention.kv_lora_rank"),
        qk_nope_head_dim=model.size("attention.key_length_mla", model.head_dim) - rope_dim,
        qk_rope_head_dim=rope_dim,
        v_head_dim=model.size("attention.value_length_mla", model.size("attention.value_length")),
        **_deepseek_experts(model),
    )
    del config["head_dim"]
    return config


def _deepseek2(model: ModelKeys) -> Config:
    """Read DeepSeek V2, or V3 and its kin, such as Kimi K2 and GLM-4.7-Flash, whose routers have a bias."""
    if model.in_layer(model.layers - 1, "exp_probs_b.bias"):
        _check_gating(model, SIGMOID)
        return _with_mla(model, "deepseek_v3")
    _check_gating(model, SOFTMAX)
    config = _with_mla(model, "deepseek_v2")
    return config | {"topk_method": "group_limited_greedy" if config["n_group"] > 1 else "greedy"}


def _mistral4(model: ModelKeys) -> Config:
    _check_gating(model, SOFTMAX)
    config = _with_mla(model, "mistral4")
    config["rope_parameters"]["llama_4_scaling_beta"] = model.get("attention.temperature_scale", float, 0.0)
    return config


def _glm4_moe(model: ModelKeys) -> Config:
    _check_gating(model, SIGMOID)
    config = _common(
        model,
        "glm4_moe",
        attention_bias=model.in_layer(0, "attn_q.bias"),
        use_qk_norm=model.in_layer(0, "attn_q_norm.weight"),
        **_deepseek_experts(model),
    )
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def _hybrid(model: ModelKeys, model_type: str) -> Config:
    if model.has("attention.recurrent_layers"):
        is_linear = list(model.numbers("attention.recurrent_layers", model.size("block_count")))
    else:
        period = model.size("full_attention_interval", 4)
        is_linear = [(layer + 1) % period for layer in range(model.layers)]
    value_heads = model.size("ssm.time_step_rank")
    config: Config = {
        "layer_types": ["linear_attention" if it else "full_attention" for it in is_linear[: model.layers]],
        "attention_bias": any(model.in_layer(layer, "attn_q.bias") for layer in range(model.layers)),
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "linear_num_key_heads": model.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size") // value_heads,
    }
    if model_type != "qwen3_5_text":
        config |= _experts(model, "num_experts", "moe_intermediate_size")
        config["shared_expert_intermediate_size"] = model.dimension("ffn_down_shexp.weight", -1)
        config["intermediate_size"] = config["shared_expert_intermediate_size"]  # No layer is dense.
    config = _common(model, model_type, **config)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def _with_mamba2(model: ModelKeys, model_type: str, names: dict[str, str], **differences: Any) -> Config:
    """Return the config of a hybrid with Mamba-2 and no RoPE. `names` are the family's for the settings."""
    if model.get("rope.scaling.finetuned", bool, False):  # This switches RoPE on, as it does for Bamba.
        raise InputError(f"{model.prefix}rope.scaling.finetuned must be false in a model with Mamba-2.")
    model.ignore("rope.")
    heads = model.size("ssm.time_step_rank")
    mamba = {
        "heads": heads,
        "groups": model.size("ssm.group_count"),
        "head_dim": model.size("ssm.inner_size") // heads,
        "state_size": model.size("ssm.state_size"),
        "conv_kernel_size": model.size("ssm.conv_kernel"),
        "conv_bias": any(name.endswith("ssm_conv1d.bias") for name in model.tensors),
        "bias": any(name.endswith("ssm_in.bias") for name in model.tensors),
    }
    return _common(
        model,
        model_type,
        rope_parameters=None,
        num_key_value_heads=int(model.numbers("attention.head_count_kv", model.size("block_count")).max()),
        layer_types=[_layer_type(model, layer) for layer in range(model.layers)],
        **{names[field]: value for field, value in mamba.items()},
        **differences,
    )


def _layer_type(model: ModelKeys, layer: int) -> str:
    """Return transformers' name for the first block of a hybrid's layer."""
    marks = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}
    return next((kind for module, kind in marks.items() if model.in_layer(layer, f"{module}.weight")), "mlp")


def _granite_hybrid(model: ModelKeys) -> Config:
    if model.get("expert_count", int, 0):
        mlps = _experts(model) | {"shared_intermediate_size": model.dimension("ffn_down_shexp.weight", -1)}
    else:
        mlps = {"num_local_experts": 0, "shared_intermediate_size": model.dimension("ffn_down.weight", -1)}
    return _with_mamba2(
        model,
        "granitemoehybrid",
        GRANITE_NAMES,
        mamba_expand=model.size("ssm.inner_size") // model.hidden_size,
        **_granite_multipliers(model),
        **mlps,
    )


def _nemotron_h(model: ModelKeys) -> Config:
    has_mlps = any(name.endswith("ffn_down.weight") for name in model.tensors)
    mlps: Config = {"intermediate_size": model.dimension("ffn_down.weight", -1) if has_mlps else 1}
    model.ignore("expert_")  # The converter writes defaults for these even if no layer has experts.
    if any(name.endswith("ffn_gate_inp.weight") for name in model.tensors):
        _check_gating(model, SIGMOID)
        mlps |= _deepseek_experts(model)
        mlps["moe_shared_expert_intermediate_size"] = model.dimension("ffn_down_shexp.weight", -1)
        mlps["moe_latent_size"] = model.optional("moe_latent_size", int) or None
    config = _with_mamba2(model, "nemotron_h", NEMOTRON_NAMES, **mlps)
    return config | {"layer_norm_epsilon": config.pop("rms_norm_eps")}


# By general.architecture.
ARCHITECTURES: dict[str, Callable[[ModelKeys], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "mistral4": _mistral4,
    "qwen2": lambda model: _common(model, "qwen2"),
    "qwen3": _qwen3,
    "qwen2moe": _qwen2_moe,
    "qwen3moe": _qwen3_moe,
    "qwen2vl": lambda model: _common(model, "qwen2_5_vl_text"),
    "qwen3vl": lambda model: _qwen3(model, "qwen3_vl_text"),
    "qwen3vlmoe": lambda model: _qwen3_moe(model, "qwen3_vl_moe_text"),
    "qwen3next": lambda model: _hybrid(model, "qwen3_next"),
    "qwen35": lambda model: _hybrid(model, "qwen3_5_text"),
    "qwen35moe": lambda model: _hybrid(model, "qwen3_5_moe_text"),
    "phi3": _phi3,
    "olmo2": lambda model: _common(model, "olmo2"),
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite_hybrid,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "glm4moe": _glm4_moe,
    "minimax-m2": _minimax_m2,
    "deepseek2": _deepseek2,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
}
