"""Reads and checks a config's RoPE settings. Scaled frequencies come from transformers' own functions."""

import math
from functools import partial
from typing import Any

from tp_engine.config import check_number
from tp_engine.declarations.rope import QueryScale, Rope
from tp_engine.errors import InputError

# Each scaling that is supported, and the numbers that it reads beyond the common ones.
SCALINGS = {
    "default": (),
    "linear": (),
    "dynamic": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": (
        "attention_factor",
        "attn_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
    ),
    "proportional": (),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
}
COMMON = ("rope_theta", "factor", "original_max_position_embeddings")
MAY_BE_ZERO = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
NEEDS_FACTOR = ("linear", "dynamic", "llama3")

Settings = dict[str, Any]


def check_rope_numbers(settings: Settings) -> None:
    """Check the RoPE numbers in a config.json before transformers computes with them."""
    top_keys = ("rope_theta", "rope_local_base_freq", "partial_rotary_factor")
    _check_group({key: settings[key] for key in top_keys if key in settings})
    for group in rope_groups(settings):
        _check_group(group)


def rope_groups(settings: Settings) -> list[Settings]:
    """Return every group of RoPE settings in a config.json, under the old key or the new one."""
    given = (settings.get("rope_scaling"), settings.get("rope_parameters"))
    return [group for parameters in given if isinstance(parameters, dict) for group in _groups(parameters)]


def _groups(parameters: Settings) -> list[Settings]:
    """Return the RoPE settings as a list, since some families have one group per layer type."""
    return [group for group in parameters.values() if isinstance(group, dict)] or [parameters]


def _check_group(group: Settings) -> None:
    """Check one group of RoPE settings. Null is allowed wherever there is a default."""
    kind = str(group.get("rope_type", group.get("type")))
    required = {"rope_theta", *SCALINGS["llama3"]}
    if kind in NEEDS_FACTOR:
        required.add("factor")
    numeric = {"partial_rotary_factor", "rope_local_base_freq", *COMMON, *SCALINGS.get(kind, ())}
    for key in sorted(group.keys() & numeric):
        value = group[key]
        if (value is None and key not in required) or (value == 0 and key in MAY_BE_ZERO):
            continue
        is_list = isinstance(value, list) and key in ("short_factor", "long_factor")
        numbers = value if is_list else [value]
        if not all(type(number) in (int, float) and 0 < number < math.inf for number in numbers):
            raise InputError(f"The RoPE setting {key} must be a number above 0, not {value!r:.60}.")


def check_partial_rotary(config: Any) -> None:
    """Refuse a `partial_rotary_factor`, for a family that always rotates whole heads."""
    for group in _groups(_parameters(config)):
        if (share := group.get("partial_rotary_factor", 1)) != 1:
            raise InputError(f"partial_rotary_factor {share} is not supported for {config.model_type}.")


def read_rope(config: Any, layer_type: str, head_dim: int) -> Rope:
    """Compute the RoPE frequencies and scale for one type of layer.

    M-RoPE's settings have no effect here, because a text token has the same position on every axis.
    """
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    is_by_type = layer_type in config.rope_parameters
    settings = dict(config.rope_parameters[layer_type] if is_by_type else config.rope_parameters)
    kind = settings["rope_type"]
    rotated_share = settings.pop("partial_rotary_factor", 1.0)
    if kind not in SCALINGS:
        raise InputError(f"RoPE scaling {kind!r} is not supported. These are: {', '.join(SCALINGS)}.")

    if kind == "default":
        if settings.get("factor") not in (None, 1):
            raise InputError("The RoPE settings give a factor but no scaling to use it. Set rope_type.")
        width = int(head_dim * rotated_share)
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        return Rope(tuple((1.0 / settings["rope_theta"] ** exponents).tolist()))

    if not is_by_type:
        config.head_dim = head_dim  # A published null would reach the scaling function.
    compute = partial(ROPE_INIT_FUNCTIONS[kind], config, layer_type=layer_type if is_by_type else None)
    frequencies, scale = compute()
    if kind == "yarn" and settings.get("attention_factor") is None:
        scale *= settings.get("attn_factor") or 1  # The name in YaRN's own code, which transformers ignores.
    if kind != "longrope":
        return Rope(tuple(frequencies.tolist()), float(scale))
    original = settings["original_max_position_embeddings"]
    long_frequencies, _ = compute(seq_len=original + 1)
    return Rope(tuple(frequencies.tolist()), float(scale), tuple(long_frequencies.tolist()), original)


def read_query_scale(config: Any) -> QueryScale | None:
    """Read how Ministral 3 and Mistral 4 scale their queries beyond the original length."""
    settings = config.rope_parameters
    if not (beta := settings.get("llama_4_scaling_beta")):
        return None
    interval = settings.get("original_max_position_embeddings", 0)
    check_number("llama_4_scaling_beta", beta, 0)
    check_number("original_max_position_embeddings", interval or 0, 1, whole=True)
    return QueryScale(float(beta), interval)


def _parameters(config: Any) -> Settings:
    """Return a config's RoPE settings. A family that has no RoPE may have none."""
    return getattr(config, "rope_parameters", None) or {"rope_type": "default"}


def max_positions(config: Any) -> int:
    """Return the longest sequence to serve.

    For `dynamic` scaling, that is the length up to which the frequencies do not change.
    """
    declared = int(config.max_position_embeddings)
    if dual_chunks := getattr(config, "dual_chunk_attention_config", None):
        # Beyond its original length such a model needs dual chunk attention, which we lack.
        return min(declared, int(dual_chunks["original_max_position_embeddings"]))
    parameters = _parameters(config)
    settings = parameters.get("full_attention") or parameters.get("compress") or parameters
    # These two are often switched on without raising max_position_embeddings.
    if settings["rope_type"] == "yarn" and settings.get("factor"):
        return max(declared, int(settings["original_max_position_embeddings"] * settings["factor"]))
    if settings["rope_type"] == "linear":
        return max(declared, int(getattr(config, "max_sequence_length", None) or 0))
    return declared
