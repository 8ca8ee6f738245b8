"""The keys of a GGUF header that all architectures spell alike."""

from typing import Any

import numpy as np

from tp_engine.checkpoints.gguf.container import GgufModel
from tp_engine.checkpoints.gguf.header import Header
from tp_engine.errors import InputError
from tp_engine.models.config import MAX_LAYERS

Config = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class ModelKeys(Header):
    """An architecture's keys, and what only its tensors show."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        super().__init__(model, f"{architecture}.")
        self.tensors = model.tensors
        self.layers = self.size("block_count", most=MAX_LAYERS) - self.get("nextn_predict_layers", int, 0)
        if not 1 <= self.layers <= MAX_LAYERS:
            raise InputError(f"{architecture}.nextn_predict_layers leaves {self.layers} layers.")
        self.hidden_size = self.size("embedding_length")
        self.heads = self.size("attention.head_count")
        self.head_dim = self.size("attention.key_length", self.hidden_size // self.heads, most=2**12)

    def in_layer(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.tensors

    def dimension(self, ending: str, axis: int) -> int:
        """Of the first tensor whose name ends so."""
        shape = next((it.shape for name, it in self.tensors.items() if name.endswith(ending)), ())
        if len(shape) < 2:
            raise InputError(f"It lacks the matrix {ending}.")
        return shape[axis]

    def layer_types(self, period: int) -> list[str]:
        """By default, all but the last layer of each period have a window."""
        key = "attention.sliding_window_pattern"
        if self.is_array(key):
            has_window = list(self.numbers(key, self.layers))
        else:
            period = self.size(key, period)
            has_window = [(layer + 1) % period for layer in range(self.layers)]
        return ["sliding_attention" if it else "full_attention" for it in has_window]

    def rope(self, theta: float = 10_000.0) -> Config:
        kind = self.get("rope.scaling.type", str, "linear")
        factor = self.optional("rope.scaling.factor", float) or self.optional("rope.scale_linear", float)
        original = self.optional("rope.scaling.original_context_length", int)
        self.optional("rope.scaling.finetuned", bool)
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", float, theta)}
        if "rope_factors_long.weight" in self.tensors:
            original = self.size("rope.scaling.original_context_length")
            return rope | {
                "rope_type": "longrope",
                "factor": self.size("context_length") / original,
                "original_max_position_embeddings": original,
                "attention_factor": self.optional("rope.scaling.attn_factor", float),
                "long_factor": positive_floats(self.tensors, "rope_factors_long.weight"),
                "short_factor": positive_floats(self.tensors, "rope_factors_short.weight"),
            }
        if kind == "none" or (kind == "linear" and factor in (None, 1.0)):
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            given = {ours: self.optional(f"rope.scaling.{key}", float) for key, ours in YARN_KEYS.items()}
            rope |= {name: value for name, value in given.items() if value is not None}
            rope["original_max_position_embeddings"] = original or self.size("context_length")
            rope["truncate"] = self.get("rope.scaling.yarn_truncate", bool, self.prefix != "gpt-oss.")
        return rope

    def window_rope(self) -> Config:
        return {"rope_type": "default", "rope_theta": self.get("rope.freq_base_swa", float, 10_000.0)}


def positive_floats(tensors: dict[str, Any], name: str) -> list[float]:
    if name not in tensors or tensors[name].type.name != "F32" or len(tensors[name].shape) != 1:
        raise InputError(f"{name} must be a vector of F32.")
    values = tensors[name].data.view("<f4")
    if not (np.isfinite(values) & (values > 0)).all():
        raise InputError(f"{name} must hold numbers above 0.")
    return list(values.tolist())
