"""Parses the quantization configs of GPTQ, AWQ, AutoRound, FP8, MXFP4, ModelOpt and compressed-tensors."""

import re
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from tp_engine.checkpoints.quantized.scheme import (
    EXPERTS,
    FP8_BY_BLOCK,
    FP8_BY_ROW,
    FP8_BY_TENSOR,
    HEAD,
    MXFP4,
    MXFP8,
    NVFP4,
    Modules,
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

INTEGER_CODES = {2: "int2", 3: "int3", 4: "int4", 8: "int8"}


class _Gptq(Struct):
    bits: int
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # The groups stay contiguous, even with desc_act.
    lm_head: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # The newer name.
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any] | bool] | None = None  # Other settings, by module.


def read_gptq(settings: Settings) -> Scheme:
    refuse_if_set(settings, "is_marlin_format", "rotation", "adapter")
    gptq = msgspec.convert(settings, _Gptq)
    default = _gptq_encoding(gptq)
    rules = [exclusions(settings)]
    for pattern, changes in (gptq.dynamic or {}).items():
        encoding = None
        if isinstance(changes, dict) and not pattern.startswith("-:"):
            encoding = _gptq_encoding(msgspec.convert({**settings, **changes}, _Gptq))
        modules = Modules(regexes=[pattern.removeprefix("-:").removeprefix("+:")])
        rules.append(Rule(modules, encoding, only_layer_matrices=True))
    if gptq.lm_head:  # An entry in `dynamic` changes how a module is quantized, and never whether it is.
        rules.append(Rule(HEAD, next((it.encoding for it in rules if "lm_head" in it.modules), default)))
    return Scheme("gptq", default, tuple(rules))


def _gptq_encoding(gptq: _Gptq) -> Encoding:
    choose("pack_dtype", gptq.pack_dtype, {"int32": None})
    packings = {"gptq": Packing.GPTQ, "gptq_v2": Packing.GPTQ_V2}
    return Encoding(
        choose("checkpoint_format", (gptq.checkpoint_format or gptq.format).lower(), packings),
        choose("bits", gptq.bits, INTEGER_CODES),
        group=WHOLE if gptq.group_size == -1 else gptq.group_size,
        has_zeros=not gptq.sym,
        is_act_order=gptq.desc_act and not gptq.static_groups,
    )


class _Awq(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"  # The newer name.


def read_awq(settings: Settings) -> Scheme:
    old_names = {"w_bit": "bits", "q_group_size": "group_size"}
    awq = msgspec.convert({old_names.get(key, key): value for key, value in settings.items()}, _Awq)
    if settings.get("backend") == "llm-awq":
        raise InputError("backend llm-awq is not supported: it packs its weights in another order.")
    encoding = Encoding(
        choose("version", (awq.version or awq.format).lower(), {"gemm": Packing.AWQ}),
        choose("bits", awq.bits, {4: "int4"}),
        group=WHOLE if awq.group_size == -1 else awq.group_size,
        has_zeros=awq.zero_point,
    )
    return Scheme("awq", encoding, (exclusions(settings),))


class _AutoRound(Struct):
    bits: int = 4
    group_size: int | tuple[int, int] = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str | None = None
    backend: str = "auto"  # Older files name their packing only here.
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None  # Other settings, by module or by pattern.


def read_auto_round(settings: Settings) -> Scheme:
    """Read Intel's AutoRound, which chooses the codes itself and stores them in other methods' layouts."""
    refuse_if_set(settings, "rotation_config", "hadamard_config", "transform_config")
    auto_round = msgspec.convert(settings, _AutoRound)
    common = {key: value for key, value in settings.items() if key != "extra_config"}
    by_encoding: dict[Encoding | None, list[str]] = {}
    for name, changes in (auto_round.extra_config or {}).items():
        encoding = _auto_round_encoding(msgspec.convert(common | changes, _AutoRound))
        by_encoding.setdefault(encoding, []).append(name)
    rules = [exclusions(settings)]
    for encoding, names in by_encoding.items():
        patterns = {name: f".*(?:{name})" for name in names if re.search(r"[*+?^$()\[\]{}|\\]", name)}
        rules.append(Rule(Modules([it for it in names if it not in patterns], patterns.values()), encoding))
    default = _auto_round_encoding(auto_round)
    if not (blocks := auto_round.block_name_to_quantize):
        return Scheme("auto-round", default, tuple(rules))
    quantized = Modules([name.strip() for name in (blocks.split(",") if isinstance(blocks, str) else blocks)])
    return Scheme("auto-round", None, (*rules, Rule(quantized, default, only_layer_matrices=True)))


def _auto_round_encoding(it: _AutoRound) -> Encoding | None:
    if it.bits >= 16:
        return None
    if isinstance(it.group_size, tuple):
        encoding = choose("data_type", it.data_type, dict.fromkeys(("fp", "fp8"), FP8_BY_TENSOR))
        return in_blocks("group_size", encoding, it.group_size)
    if it.data_type != "int":
        kind = re.sub(r"^(mx_fp|nv_fp).*", r"\1", it.data_type) + str(it.bits)
        return choose("data_type", kind, {"mx_fp4": MXFP4, "mx_fp8": MXFP8, "nv_fp4": NVFP4})
    packings = {
        **dict.fromkeys(("auto", "auto_gptq", "gptq"), Packing.GPTQ),
        **dict.fromkeys(("auto_round", "gptqmodel", "exllamav2"), Packing.GPTQ_V2),
        **dict.fromkeys(("auto_awq", "awq"), Packing.AWQ),
    }
    name = (it.packing_format or it.backend).removeprefix("auto_round:").partition(":")[0]
    packing = choose("packing_format", name, packings)
    return Encoding(
        packing,
        choose("bits", it.bits, {4: "int4"} if packing is Packing.AWQ else INTEGER_CODES),
        group=WHOLE if it.group_size == -1 else it.group_size,
        has_zeros=not it.sym,
    )


class _Fp8(Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[int, int] | None = None
    # DeepSeek V4's experts are 4-bit, by its own setting or by that of NVIDIA's conversion.
    expert_dtype: str | None = None
    moe_quant_algo: str | None = None


# The matrices that DeepSeek V4 leaves unquantized, though its config does not list them.
V4_UNQUANTIZED = Modules(["compressor", "indexer.kv_proj", "indexer.gate_proj", "indexer.weights_proj"])


def read_fp8(settings: Settings) -> Scheme:
    fp8 = msgspec.convert(settings, _Fp8)
    encoding = choose("fmt", fp8.fmt, dict.fromkeys(("e4m3", "float8_e4m3fn"), FP8_BY_TENSOR))
    if fp8.weight_block_size:
        encoding = in_blocks("weight_block_size", encoding, fp8.weight_block_size)
    if fp8.moe_quant_algo:  # Its exclusions are those of that conversion, and the rest is still FP8.
        experts = choose("moe_quant_algo", fp8.moe_quant_algo, {"NVFP4": NVFP4})
        return Scheme("fp8", encoding, (Rule(EXPERTS, experts), Rule(V4_UNQUANTIZED, None)))
    experts = choose("expert_dtype", fp8.expert_dtype or "fp8", {"fp8": encoding, "fp4": MXFP4})
    return Scheme("fp8", encoding, (exclusions(settings), Rule(EXPERTS, experts), Rule(V4_UNQUANTIZED, None)))


def read_fbgemm_fp8(settings: Settings) -> Scheme:
    return Scheme("fbgemm_fp8", FP8_BY_ROW, (exclusions(settings),))


def read_mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", None, (exclusions(settings), Rule(EXPERTS, MXFP4)))


def read_mxfp8(settings: Settings) -> Scheme:
    refuse_if_set(settings, "moe_quant_algo")
    return Scheme("mxfp8", MXFP8, (exclusions(settings),))


class _ModeloptLayer(Struct):
    quant_algo: str | None = None


class _Modelopt(_ModeloptLayer):
    quantized_layers: dict[str, _ModeloptLayer] = {}


def read_modelopt(settings: Settings) -> Scheme:
    settings = msgspec.convert(settings.get("quantization", settings), dict[str, Any])
    refuse_if_set(settings, "pre_quant_scale")
    modelopt = msgspec.convert(settings, _Modelopt)
    algorithms = {
        "NVFP4": NVFP4,
        "W4A16_NVFP4": NVFP4,
        "FP8": FP8_BY_TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
        "FP8_PB_WO": FP8_BY_BLOCK,
        "FP8_BLOCK_SCALES": FP8_BY_BLOCK,
        "MXFP8": MXFP8,
        "MIXED_PRECISION": None,
        None: None,  # Only the KV cache has scales.
    }

    def encoding_of(layer: _ModeloptLayer) -> Encoding | None:
        return choose("quant_algo", layer.quant_algo and layer.quant_algo.upper(), algorithms)

    by_encoding: dict[Encoding | None, list[str]] = {}
    for name, layer in modelopt.quantized_layers.items():
        by_encoding.setdefault(encoding_of(layer), []).append(name)
    rules = [Rule(Modules(names), encoding) for encoding, names in by_encoding.items()]
    default = encoding_of(modelopt)
    return Scheme("modelopt", default, (exclusions(settings), *rules))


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
