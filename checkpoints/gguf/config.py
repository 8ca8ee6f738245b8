"""Translates a GGUF header into Hugging Face configs, so that the same model families serve both formats."""

import re
import struct
from dataclasses import replace

import msgspec
import numpy as np

from gguf import GGUFValueType
from tp_engine.checkpoints.gguf.architectures import ARCHITECTURES
from tp_engine.checkpoints.gguf.container import LENGTH, GgufModel
from tp_engine.checkpoints.gguf.header import ROPE_DIVISORS, Config, Header, ModelKeys, positive_floats
from tp_engine.declarations.architecture import Architecture, Branch
from tp_engine.errors import InputError
from tp_engine.layers.specs import AttentionSpec

AFFECTS_OUTPUTS = re.compile("rope|alibi|window|softcap|scal|clamp|gating|pooling|weights_norm")
NEUTRAL = ("0", "0.0", "1.0", "False", "none", "")
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def architecture_in(start: bytes) -> str | None:
    """Find `general.architecture` in the first bytes of a file. Converters write that key first."""
    key = b"general.architecture"
    _, found, rest = start.partition(LENGTH.pack(len(key)) + key + struct.pack("<I", GGUFValueType.STRING))
    if not found or len(rest) < LENGTH.size:
        return None
    (length,) = LENGTH.unpack_from(rest)
    name = rest[LENGTH.size : LENGTH.size + length]
    return name.decode(errors="replace") if len(name) == length else None


def check_architecture(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"The architecture {architecture!r:.60} is not supported. These are: {', '.join(ARCHITECTURES)}."
        )


def read_config(file: GgufModel) -> Config:
    """Return the equivalent config.json, refusing any unread key that could change the model's outputs."""
    general = Header(file, "general.")
    architecture = general.get("architecture", str)
    if general.get("type", str, "model") != "model":
        raise InputError(f"It holds no model: its general.type is {general.get('type', str):.60}.")
    check_architecture(architecture)
    model = ModelKeys(file, architecture)
    config = ARCHITECTURES[architecture](model)
    if not model.get("attention.causal", bool, True):
        raise InputError("Attention that is not causal (attention.causal) is not supported.")
    for key, value in model.not_asked_for().items():
        if AFFECTS_OUTPUTS.search(key) and str(value) not in NEUTRAL:
            raise InputError(f"The setting {architecture}.{key:.60} = {value!s:.60} is not supported.")
    return config


def read_generation_settings(file: GgufModel) -> Config:
    """Return the header's sampling defaults, under the names that generation_config.json uses."""
    sampling = Header(file, "general.sampling.")
    settings: Config = {"top_k": sampling.optional("top_k", int)}
    for key, name in SAMPLING_KEYS.items():
        value = sampling.optional(key, float)
        settings[name] = None if value is None else float(f"{value:.6g}")  # It was stored as a float32.
    return settings


def natural_dtype(file: GgufModel, family: str) -> str:
    """Choose the default dtype, which follows the file's unquantized tensors and is otherwise bfloat16.

    Gemma never gets float16, which its activations overflow.
    """
    types = {tensor.type.name for tensor in file.tensors.values()}
    if types == {"F32"}:
        return "float32"
    return "float16" if "F16" in types and not family.startswith("gemma") else "bfloat16"


def as_the_tensors_have_it(arch: Architecture, file: GgufModel) -> Architecture:
    """Adjust the architecture for what llama.cpp's converter bakes into the tensors.

    It adds Gemma's 1 to the norm weights, and stores Llama 3's RoPE scaling as a tensor.
    """
    arch = replace(arch, norm_offset=0.0)
    if ROPE_DIVISORS not in file.tensors or arch.family == "gemma4_text":
        return arch
    divisors = positive_floats(file.tensors, ROPE_DIVISORS)

    def scaled(branch: Branch) -> Branch:
        if not isinstance(branch.block, AttentionSpec) or not any(branch.block.rope.frequencies):
            return branch
        rope = branch.block.rope
        if len(divisors) != len(rope.frequencies):
            raise InputError(f"{ROPE_DIVISORS} has {len(divisors)} numbers, not {len(rope.frequencies)}.")
        frequencies = np.divide(rope.frequencies, divisors, dtype=np.float32)
        rope = replace(rope, frequencies=tuple(frequencies.tolist()))
        return replace(branch, block=msgspec.structs.replace(branch.block, rope=rope))

    layers = (replace(layer, branches=tuple(map(scaled, layer.branches))) for layer in arch.layers)
    return replace(arch, layers=tuple(layers))
