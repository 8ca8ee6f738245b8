"""Typed access to the keys of a GGUF header, and readers for those that all architectures share."""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tp_engine.checkpoints.gguf.container import GgufModel, Strings
from tp_engine.errors import InputError
from tp_engine.models.config import MAX_LAYERS

T = TypeVar("T", int, float, bool, str)


class Header:
    """The header keys under one prefix, such as `llama.` or `tokenizer.ggml.`.

    It records which keys were read, so that unsupported settings can be detected.
    """

    def __init__(self, model: GgufModel, prefix: str) -> None:
        self.prefix = prefix
        self._values = {
            key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)
        }
        self._asked: set[str] = set()

    def optional(self, key: str, kind: type[T]) -> T | None:
        """Return a key's value, or None if it is absent. An array of equal values counts as that value."""
        value = self._take(key)
        if isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
            value = value[0].item()
        if value is None:
            return None
        is_number = kind is float and type(value) in (int, float) and math.isfinite(value)
        if type(value) is not kind and not is_number:
            raise self._wrong(key, f"one {kind.__name__}")
        return kind(value)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a key's value. The key is required unless there is a default."""
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise InputError(f"Its header lacks {self.prefix}{key}.")
        return default

    def size(self, key: str, default: int | None = None, most: int = 2**31) -> int:
        """Return an integer key's value, which must be from 1 to `most`."""
        value = self.get(key, int, default)
        if not 1 <= value <= most:
            raise self._wrong(key, f"from 1 to {most:,}")
        return value

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def numbers(self, key: str, count: int) -> NDArray[Any]:
        """Return an array of `count` numbers. A single number in the header is repeated."""
        value = self._take(key)
        if isinstance(value, int | float):
            return np.full(count, value)
        if not isinstance(value, np.ndarray) or len(value) != count:
            raise self._wrong(key, f"{count:,} numbers")
        return value

    def strings(self, key: str) -> Strings:
        value = self._take(key)
        if not isinstance(value, Strings):
            raise self._wrong(key, "an array of strings")
        return value

    def has(self, key: str) -> bool:
        return key in self._values

    def ignore(self, prefix: str) -> None:
        """Count the keys that begin with `prefix` as read, because they have no effect on this model."""
        self._asked.update(key for key in self._values if key.startswith(prefix))

    def not_asked_for(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._asked}

    def _take(self, key: str) -> Any:
        self._asked.add(key)
        return self._values.get(key)

    def _wrong(self, key: str, expected: str) -> InputError:
        value = self._values.get(key)
        found = "an array" if isinstance(value, np.ndarray | Strings) else f"{value!r:.60}"
        return InputError(f"{self.prefix}{key} must be {expected}, not {found}.")


Config = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class ModelKeys(Header):
    """An architecture's header keys, together with the settings that only its tensors reveal."""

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
        """Whether this layer has a tensor of the given name."""
        return f"blk.{layer}.{name}" in self.tensors

    def dimension(self, ending: str, axis: int) -> int:
        """Return the size along `axis` of the first tensor whose name ends with `ending`."""
        shape = next((it.shape for name, it in self.tensors.items() if name.endswith(ending)), ())
        if len(shape) < 2:
            raise InputError(f"It lacks the matrix {ending}.")
        return shape[axis]

    def layer_types(self, period: int) -> list[str]:
        """Return each layer's attention type.

        By default, all but the last layer of each period use a sliding window.
        """
        key = "attention.sliding_window_pattern"
        if self.is_array(key):
            has_window = list(self.numbers(key, self.layers))
        else:
            period = self.size(key, period)
            has_window = [(layer + 1) % period for layer in range(self.layers)]
        return ["sliding_attention" if it else "full_attention" for it in has_window]

    def rope(self, theta: float = 10_000.0) -> Config:
        """Return the RoPE settings in the form of transformers' `rope_parameters`."""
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
