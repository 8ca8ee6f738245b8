"""Writes a model as GGUF, for llama.cpp to be timed on. The file has no vocabulary or RoPE scaling."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from torch import Tensor

from tp_engine.checkpoints.sources import Source, open_source
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import EXPERT, Precision, Role, Weight
from tp_engine.errors import InputError
from tp_engine.layers.specs import MlpSpec, MoESpec

DTYPES = {"F16": "float16", "BF16": "bfloat16"}
# llama.cpp's architecture for each of our families that can be written.
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
EXPERT_STACK = re.compile(rf"model\.layers\.(\d+)\.mlp\.experts\.{re.escape(EXPERT)}\.(\w+)_proj\.weight")


def write_gguf(spec: ModelSpec, path: Path, file_type: str) -> None:
    arch = replace(spec.arch, medusa_heads=0)
    if arch.family not in ARCHITECTURES or any(attention.window for attention in arch.attentions):
        raise InputError(
            f"only these families are written as GGUF, without sliding windows: {', '.join(ARCHITECTURES)}"
        )
    architecture = ARCHITECTURES[arch.family]
    file = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)
    _describe(file, arch)

    precision = Precision(DTYPES[file_type])
    source = open_source(replace(spec, precision=precision))
    whole = Shard(arch.without_vision(""), precision)
    names = gguf.TensorNameMap(architecture, len(arch.layers))
    for weight in whole.weights:
        is_float32 = weight.columns is None or weight.role is Role.ROUTER  # As llama.cpp's converter has it.
        for published_name, values in _published_tensors(source, weight, whole):
            stored = (values.float() if is_float32 else values).contiguous()
            file.add_tensor(
                _gguf_name(published_name, names),
                stored.view(torch.uint8).numpy(),
                raw_dtype=gguf.GGMLQuantizationType["F32" if is_float32 else file_type],
            )
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _describe(file: gguf.GGUFWriter, arch: Architecture) -> None:
    attention = arch.attentions[0]
    feed_forward = arch.layers[0].branches[1].block
    assert isinstance(feed_forward, MlpSpec | MoESpec)
    file.add_tokenizer_model("none")
    file.add_vocab_size(arch.vocab_size)
    file.add_context_length(arch.max_positions)
    file.add_block_count(len(arch.layers))
    file.add_embedding_length(arch.hidden_size)
    file.add_feed_forward_length(feed_forward.width)
    file.add_head_count(attention.heads)
    file.add_head_count_kv(attention.kv_heads)
    file.add_key_length(attention.head_dim)
    file.add_value_length(attention.head_dim)
    file.add_layer_norm_rms_eps(arch.norm_eps)
    file.add_rope_dimension_count(attention.head_dim)
    file.add_rope_freq_base(attention.rope.frequencies[1] ** (-attention.head_dim / 2))
    if isinstance(feed_forward, MoESpec):
        file.add_expert_count(feed_forward.count)
        file.add_expert_used_count(feed_forward.routing.top_k)
    if ARCHITECTURES[arch.family] != gguf.MODEL_ARCH.LLAMA:
        file.add_attention_scale(attention.scale)
        file.add_embedding_scale(arch.embedding_scale)
        file.add_residual_scale(arch.residual_scale)
        file.add_logit_scale(arch.logit_divisor)


def _published_tensors(source: Source, weight: Weight, whole: Shard) -> Iterator[tuple[str, Tensor]]:
    """A fused weight's parts: [rows], [rows, columns], or for experts [experts, rows, columns]."""
    each = [source.read(one, whole)[one.name] for one in weight.each()]
    heights = [part.height for part in weight.parts]
    split = torch.stack(each).split(heights, dim=1) if weight.experts else each[0].split(heights)
    for part, values in zip(weight.parts, split, strict=True):
        if part.source.split(".")[-2] in ("q_proj", "k_proj"):
            # We pair element i of a head with i + head_dim / 2, and llama.cpp pairs neighbours.
            half = whole.arch.attentions[0].head_dim // 2
            values = values.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        yield part.source, values


def _gguf_name(published_name: str, names: gguf.TensorNameMap) -> str:
    if stack := EXPERT_STACK.fullmatch(published_name):
        layer, projection = stack.groups()
        return f"blk.{layer}.ffn_{projection}_exps.weight"
    name = names.get_name(published_name, try_suffixes=(".weight", ".bias"))
    if name is None:
        raise InputError(f"GGUF has no name for {published_name}")
    return name
