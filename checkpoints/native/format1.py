"""Reads the manifests of checkpoint format 1, in which all layers were alike. Its shards load as they are."""

from typing import Any

import msgspec

from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.rope import Rope
from tp_engine.layers.specs import AttentionSpec, MlpSpec
from tp_engine.models.common import pre_normed, sandwich_normed

UNCHANGED = (
    "family",
    "vocab_size",
    "hidden_size",
    "max_positions",
    "norm_eps",
    "tied",
    "norm_offset",
    "embedding_scale",
    "logit_softcap",
    "medusa_heads",
    "medusa_depth",
)


def upgrade_architecture(old: dict[str, Any]) -> Any:
    """Convert a format 1 architecture to the current manifest's JSON."""
    arrange = sandwich_normed if old["sandwich_norms"] else pre_normed
    mlp = MlpSpec(old["mlp_size"], old["activation"], old["mlp_bias"])
    layers = tuple(arrange(_attention(old, window), mlp) for window in old["windows"])
    return msgspec.to_builtins(Architecture(layers=layers, **{name: old[name] for name in UNCHANGED}))


def upgrade_sampling_defaults(old: dict[str, Any]) -> dict[str, Any]:
    """Drop a default temperature of 0, which format 1 stored whenever a config did not set `do_sample`."""
    return {name: value for name, value in old.items() if (name, value) != ("temperature", 0)}


def _attention(old: dict[str, Any], window: int) -> AttentionSpec:
    return AttentionSpec(
        heads=old["heads"],
        kv_heads=old["kv_heads"],
        head_dim=old["head_dim"],
        scale=old["attention_scale"],
        rope=msgspec.convert(old["rope"], Rope),
        window=window,
        softcap=old["attention_softcap"],
        qkv_bias=old["qkv_bias"],
        out_bias=old["out_bias"],
        qk_norm="each head" if old["qk_norm"] else None,
    )
