"""The settings of compressed-tensors, which llmcompressor writes."""

from dataclasses import replace

import msgspec
from msgspec import Struct

from tp_engine.checkpoints.quantized.scheme import (
    HEAD,
    MXFP4,
    NVFP4,
    Rule,
    Scheme,
    Settings,
    choose,
    exclusions,
    in_blocks,
    named_modules,
    refuse_if_set,
)
from tp_engine.errors import InputError
from tp_engine.quantization.encodings import WHOLE, Encoding, Packing


class _CompressedWeights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None


class _CompressedGroup(Struct):
    targets: list[str]
    weights: _CompressedWeights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _Compressed(Struct):
    config_groups: dict[str, _CompressedGroup] = {}
    format: str = "dense"
    sparsity_config: _Sparsity | None = None


# The packing of each of compressed-tensors' formats, and the codes that it may hold.
COMPRESSED_FORMATS = {
    "pack-quantized": (Packing.WORDS, {"int4": "int4", "int8": "int8"}),
    "int-quantized": (Packing.BYTES, {"int4": "int8", "int8": "int8"}),
    "float-quantized": (Packing.BYTES, {"float8": "fp8"}),
    "naive-quantized": (Packing.BYTES, {"int4": "int8", "int8": "int8", "float8": "fp8"}),
    "mxfp8-quantized": (Packing.BYTES, {"float8": "fp8"}),
    "nvfp4-pack-quantized": (Packing.NIBBLES, {"float4": "e2m1"}),
    "mxfp4-pack-quantized": (Packing.NIBBLES, {"float4": "e2m1"}),
}


def read_compressed_tensors(settings: Settings) -> Scheme:
    refuse_if_set(settings, "transform_config", "moe_sparsity_config")
    compressed = msgspec.convert(settings, _Compressed)
    if compressed.sparsity_config:
        choose("sparsity_config's format", compressed.sparsity_config.format, {"dense": None})
    default = None
    rules = [exclusions(settings)]
    for group in compressed.config_groups.values():
        if group.weights is None:
            continue
        encoding = _compressed_encoding(group.weights, group.format or compressed.format)
        names = ["embed_tokens" if target == "Embedding" else target for target in group.targets]
        rules.append(Rule(named_modules(names), encoding))
        if "Linear" in group.targets:
            default = encoding
    rules.append(Rule(HEAD, default))
    return Scheme("compressed-tensors", default, tuple(rules))


def _compressed_encoding(weights: _CompressedWeights, format: str) -> Encoding:
    packing, codes = choose("format", format, COMPRESSED_FORMATS)
    encoding = Encoding(
        packing,
        choose(f"In {format}, the type", f"{weights.type}{weights.num_bits}", codes),
        has_zeros=not weights.symmetric,
        is_act_order=weights.actorder in (True, "group", "dynamic"),
    )
    by_group = replace(encoding, group=WHOLE if weights.group_size == -1 else weights.group_size or WHOLE)
    strategies = {
        "tensor": replace(encoding, group_rows=WHOLE),
        "channel": encoding,
        "group": by_group,
        "tensor_group": by_group,
        "block": encoding,
    }
    encoding = choose("strategy", weights.strategy, strategies)
    if weights.strategy == "block":
        encoding = in_blocks("block_structure", encoding, weights.block_structure or (0, 0))
    if weights.type == "float" and (encoding.has_zeros or encoding.is_act_order):
        raise InputError("Float weights are supported only if they are symmetric, with no actorder by group.")
    if encoding.codes == "e2m1" and encoding not in (NVFP4, MXFP4):
        raise InputError("4-bit floats are supported only with a group_size of 16 or 32.")
    return encoding
