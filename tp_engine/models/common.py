"""The building blocks of model families: Llama's attention and MLP, and three placements of the norms."""

from typing import Any

from tp_engine.declarations.architecture import Branch, LayerSpec
from tp_engine.errors import InputError
from tp_engine.layers.specs import AnyBlockSpec, AttentionSpec, MlpSpec
from tp_engine.models.rope import read_rope

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
LAYER_TYPES = ("full_attention", "sliding_attention")

Config = Any  # transformers' config of a text model.


def attention(config: Config, layer: int, **differences: Any) -> AttentionSpec:
    """Build Llama's attention with this layer's sliding window and RoPE, overridden by `differences`."""
    kind = layer_type(config, layer)
    sizes = config.per_layer_config[layer] if config.model_type.startswith("gemma4") else config
    heads = config.num_attention_heads
    kv_heads = sizes.num_key_value_heads
    if heads % kv_heads:
        raise InputError(
            f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})."
        )
    head_dim = getattr(sizes, "head_dim", None) or config.hidden_size // heads
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    has_bias = getattr(config, "attention_bias", False)
    defaults = {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "scale": head_dim**-0.5,
        "window": window or 0,
        "qkv_bias": has_bias,
        "out_bias": has_bias,
    }
    if "rope" not in differences:
        defaults["rope"] = read_rope(config, kind, head_dim)
    return AttentionSpec(**defaults | differences)


def layer_type(config: Config, layer: int) -> str:
    """Return whether a layer has full or sliding attention.

    If the config has no `layer_types`, its sliding window, if any, applies to every layer.
    """
    kinds = getattr(config, "layer_types", None)
    kind: str = kinds[layer] if kinds else "sliding_attention"
    if kind not in LAYER_TYPES:
        raise InputError(f"layer_types {kind} is not supported. These are: {', '.join(LAYER_TYPES)}.")
    return kind


def activation(config: Config) -> str:
    key = "hidden_activation" if config.model_type.startswith("gemma") else "hidden_act"
    name = getattr(config, key)
    if name not in ACTIVATIONS:
        raise InputError(f"{key} {name!r} is not supported. These are: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def require(config: Config, **supported: Any) -> None:
    """Refuse a config that gives any of these settings another value than the one that is implemented."""
    for key, value in supported.items():
        if (given := getattr(config, key, value)) != value:
            raise InputError(f"{key} {given!r:.60} is not supported. It must be {value!r}.")


def mlp(config: Config, width: int | None = None) -> MlpSpec:
    return MlpSpec(width or config.intermediate_size, activation(config), getattr(config, "mlp_bias", False))


def pre_normed(mixer: AnyBlockSpec, feed_forward: AnyBlockSpec) -> LayerSpec:
    """A norm before each branch, as in Llama."""
    first = Branch("attention", mixer, "input_layernorm")
    second = Branch("mlp", feed_forward, "post_attention_layernorm")
    return LayerSpec((first, second))


def sandwich_normed(mixer: AnyBlockSpec, feed_forward: AnyBlockSpec) -> LayerSpec:
    """A norm before and after each branch, as in Gemma."""
    first = Branch("attention", mixer, "input_layernorm", "post_attention_layernorm")
    second = Branch("mlp", feed_forward, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return LayerSpec((first, second))


def post_normed(mixer: AnyBlockSpec, feed_forward: AnyBlockSpec) -> LayerSpec:
    """A norm after each branch, as in OLMo 2."""
    first = Branch("attention", mixer, output_norm="post_attention_layernorm")
    second = Branch("mlp", feed_forward, output_norm="post_feedforward_layernorm")
    return LayerSpec((first, second))
