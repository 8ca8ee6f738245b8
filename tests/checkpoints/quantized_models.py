"""Rewrites a tiny model as the quantizers publish theirs, each by its own formula and with random codes.

Beside it goes a float32 twin that holds the numbers which those files stand for.
"""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import FAMILIES

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
# A shard's edge cuts groups of 128 at tp_size 3, and each MLP ends in a partial one.
SIZES = {
    "hidden_size": 256,
    "num_attention_heads": 8,
    "head_dim": 32,
    "intermediate_size": 320,
    "tokenizer": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192, "mlp_only_layers": [0]}
PROJECTIONS = ("_proj", "_proj_with_mqa", "indexer.wq_b", "indexer.wk")
MODELS = {
    "experts": {"family": "qwen2_moe", **SIZES, **EXPERTS, "shared_expert_intermediate_size": 96},
    "fused": {"family": "phi3", **SIZES, "num_hidden_layers": 1},
    # As in DeepSeek V3, the matrix that makes the latents ends in half a block of rows.
    "latent": {
        **FAMILIES["deepseek_v3-plain-queries"],
        **SIZES,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "q_lora_rank": 256,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 32,
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "attention_bias": False,
    },
    "gpt_oss": {"family": "gpt_oss", **SIZES, "num_local_experts": 4, "num_experts_per_tok": 2},
}
MODELS["sparse"] = MODELS["latent"] | {"family": "deepseek_v32", "index_head_dim": 128, "index_topk": 9}
del MODELS["sparse"]["rope_interleave"]


def words(fields, bits, order=None):
    """Packs the last axis into int32, from the lowest bits."""
    if bits == 3:  # One stream of bits, in which some fields cross from a word into the next.
        fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % 32))
        return words((fields[..., None] >> torch.arange(3) & 1).flatten(-2), 1)
    count = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    fields = fields if order is None else fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def nibbles(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def random_scales(shape, size, dtype):
    return ((0.5 + torch.rand(shape)) * size).to(dtype)


def random_integers(shape, bits, group, symmetric, dtype, order_seed=None, lowest_zero=0):
    """Unsigned codes and zeros, the scales, each column's group, and the weights."""
    rows, columns = shape
    group_of = torch.arange(columns) // (group or columns)
    if order_seed is not None:
        group_of = group_of[torch.randperm(columns, generator=torch.Generator().manual_seed(order_seed))]
    grid = (rows, int(group_of.max()) + 1)
    codes = torch.randint(2**bits, shape)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(lowest_zero, 2**bits, grid)
    scales = random_scales(grid, 3 / 2**bits / math.sqrt(columns), dtype)
    return codes, zeros, scales, group_of, (codes - zeros[:, group_of]) * scales.double()[:, group_of]


def gptq(shape, bits=4, group=128, symmetric=False, version=1, order_seed=None, lowest_zero=0):
    """Libraries disagree on how version 1 stores a zero of 0. This is GPTQModel's way."""
    codes, zeros, scales, group_of, weights = random_integers(
        shape, bits, group, symmetric, torch.float16, order_seed, lowest_zero
    )
    qzeros = words(zeros.T, bits)
    if version == 1 and bits == 3:
        qzeros = words((zeros.T - 1) % 8, bits)
    elif version == 1:
        qzeros = (qzeros.long() - words(torch.ones(32 // bits), bits)).int()
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group_of.int()}
    return tensors, weights


def awq(shape, group=128):
    codes, zeros, scales, _, weights = random_integers(shape, 4, group, False, torch.float16)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, weights


def packed(shape, bits=4, group=128, symmetric=True, order_seed=None):
    codes, zeros, scales, group_of, weights = random_integers(
        shape, bits, group, symmetric, torch.bfloat16, order_seed
    )
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    if order_seed is not None:
        tensors["weight_g_idx"] = group_of.int()
    return tensors, weights


def int8(shape, symmetric=True):
    codes, zeros, scales, _, weights = random_integers(shape, 8, 0, symmetric, torch.bfloat16)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}
    if not symmetric:
        tensors["weight_zero_point"] = (zeros - 128).to(torch.int8)
    return tensors, weights


def fp8(shape, block=None, name="weight_scale", as_exponents=False):
    """A block of None is the whole tensor, and 0 in one is all its rows or columns."""
    block_rows, block_columns = (size or whole for size, whole in zip(block or (0, 0), shape, strict=True))
    grid = (math.ceil(shape[0] / block_rows), math.ceil(shape[1] / block_columns))
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = random_scales(grid, 0.01 / math.sqrt(shape[1]), torch.float32)
    stored = scales if block else scales.reshape(())
    if as_exponents:
        stored = (scales.log2().round() + 127).to(torch.uint8)
        scales = 2.0 ** (stored.double() - 127)
    by_weight = scales.double().repeat_interleave(block_rows, 0).repeat_interleave(block_columns, 1)
    return {"weight": codes, name: stored}, codes.double() * by_weight[: shape[0], : shape[1]]


def nvfp4(shape, compressed=False):
    codes = torch.randint(16, shape)
    scales = random_scales((shape[0], shape[1] // 16), 100, torch.float8_e4m3fn)
    factor = random_scales((), 0.004 / math.sqrt(shape[1]), torch.float32)
    weights = E2M1[codes] * scales.double().repeat_interleave(16, 1)
    tensors = {"weight_scale": scales, "input_scale": torch.ones(())}
    if compressed:
        divisor = (1 / factor).reshape(1)
        return tensors | {"weight_packed": nibbles(codes), "weight_global_scale": divisor}, weights / divisor
    return tensors | {"weight": nibbles(codes), "weight_scale_2": factor}, weights * factor


def mxfp4(shape):
    codes = torch.randint(16, shape)
    scales = torch.randint(120, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    weights = E2M1[codes] * (2.0 ** (scales.double() - 127)).repeat_interleave(32, -1)
    return {"weight_packed": nibbles(codes), "weight_scale": scales}, weights


@dataclass
class Recipe:
    """A quantization_config, and a writer for each module. None leaves a module as it is."""

    settings: dict
    writer_for: Callable
    model: str = "experts"


def everywhere(settings, writer, model="experts", **keywords):
    def is_quantized(module):
        return module.endswith(PROJECTIONS) and not module.endswith("indexer.weights_proj")

    return Recipe(
        settings, lambda module: partial(writer, **keywords) if is_quantized(module) else None, model
    )


def gptq_settings(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False} | changes


def compressed_group(format, targets=("Linear",), **weights):
    return {"format": format, "targets": list(targets), "weights": weights}


def compressed(*groups, ignore=("lm_head", "re:.*gate$")):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": list(ignore)}


INT4_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 128}
FP8_ROWS = {"type": "float", "strategy": "channel"}
NVFP4_GROUPS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def mixed_writer(module):
    """Q, K and V differ, as do a gate and its up, and the experts. The head and a router are quantized."""
    if module.endswith(("v_proj", "experts.1.down_proj", "experts.2.up_proj", "shared_expert_gate")):
        return None
    if module.endswith(("k_proj", "0.mlp.up_proj", "mlp.gate")) or "experts.3." in module:
        return partial(fp8, block=(1, 0))
    if module.endswith("o_proj"):
        return partial(nvfp4, compressed=True)
    return packed


def own_orders_writer(module):
    """Of the matrices that read one input, some have an order of their own."""
    differs = module.endswith(("v_proj", "0.mlp.up_proj", "experts.1.up_proj"))
    return partial(gptq, order_seed=2 if differs else 1) if module.endswith("_proj") else None


def auto_round_writer(module):
    if not module.endswith("_proj") or "shared_expert" in module:
        return None
    bits, group = (8, 128) if module == "model.layers.0.self_attn.o_proj" else (2, 64)
    return partial(gptq, bits=bits, group=group, symmetric=True)


def modelopt_blocks(shape):
    tensors, weights = fp8(shape, block=(128, 128))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, weights


AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "bits": 2,
    "group_size": 64,
    "sym": True,
    "block_name_to_quantize": "model.layers",
    "extra_config": {
        "model.layers.0.self_attn.o_proj": {"bits": 8, "group_size": 128},
        ".*shared_expert.*": {"bits": 16, "data_type": "float"},
    },
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
RECIPES = {
    "gptq": everywhere(gptq_settings(), gptq, lowest_zero=1),
    "gptq-symmetric": everywhere(
        gptq_settings(sym=True, group_size=32), gptq, "fused", group=32, symmetric=True
    ),
    "gptq-v2-by-row": everywhere(
        gptq_settings(checkpoint_format="gptq_v2", group_size=-1), gptq, group=0, version=2
    ),
    "gptq-8": everywhere(gptq_settings(bits=8, group_size=256), gptq, bits=8, group=256),
    "gptq-8-by-row": everywhere(
        gptq_settings(bits=8, group_size=-1, sym=True), gptq, bits=8, group=0, symmetric=True
    ),
    "gptq-3": everywhere(gptq_settings(bits=3), gptq, bits=3),
    "gptq-3-act-order": everywhere(gptq_settings(bits=3, desc_act=True), gptq, "fused", bits=3, order_seed=1),
    "gptq-dynamic": everywhere(
        gptq_settings(dynamic={"lm_head": {}, "model.embed_tokens": {}, r"+:.*\.1\.mlp": {}}), gptq
    ),
    "auto-round": Recipe(AUTO_ROUND, auto_round_writer),
    "auto-round-asymmetric": everywhere(
        {"quant_method": "auto-round", "bits": 4, "sym": False, "packing_format": "auto_round"},
        gptq,
        "fused",
        version=2,
    ),
    "modelopt-mxfp8": everywhere(
        {"quant_method": "modelopt", "quant_algo": "MXFP8"}, fp8, "fused", block=(1, 32), as_exponents=True
    ),
    "modelopt-blocks": everywhere(
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, modelopt_blocks, "fused"
    ),
    "gptq-act-order": everywhere(gptq_settings(desc_act=True), gptq, "fused", order_seed=1),
    "gptq-own-orders": Recipe(gptq_settings(desc_act=True), own_orders_writer),
    "awq": everywhere(AWQ, awq),
    "awq-fused": everywhere(AWQ | {"group_size": 64}, awq, "fused", group=64),
    "packed": everywhere(compressed(compressed_group("pack-quantized", **INT4_GROUPS)), packed),
    "packed-act-order": everywhere(
        compressed(compressed_group("pack-quantized", **INT4_GROUPS, symmetric=False, actorder="group")),
        packed,
        symmetric=False,
        order_seed=1,
    ),
    "int8": everywhere(compressed(compressed_group("int-quantized", strategy="channel")), int8),
    "int8-zeros": everywhere(
        compressed(compressed_group("int-quantized", strategy="channel", symmetric=False)),
        int8,
        symmetric=False,
    ),
    "fp8-by-row": everywhere(compressed(compressed_group("float-quantized", **FP8_ROWS)), fp8, block=(1, 0)),
    "fp8-by-tensor": everywhere({"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "fp8-by-block": everywhere(FP8_BLOCKS, fp8, block=(128, 128), name="weight_scale_inv"),
    "latent-fp8": everywhere(FP8_BLOCKS, fp8, "latent", block=(128, 128), name="weight_scale_inv"),
    "sparse-fp8": everywhere(FP8_BLOCKS, fp8, "sparse", block=(128, 128), name="weight_scale_inv"),
    "latent-act-order": everywhere(gptq_settings(desc_act=True), gptq, "latent", order_seed=1),
    "fp8-exponents": everywhere(
        FP8_BLOCKS, fp8, "fused", block=(128, 128), name="weight_scale_inv", as_exponents=True
    ),
    "nvfp4": everywhere(
        compressed(compressed_group("nvfp4-pack-quantized", **NVFP4_GROUPS)), nvfp4, compressed=True
    ),
    "modelopt": everywhere({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, nvfp4),
    "mxfp4": Recipe({"quant_method": "mxfp4"}, lambda module: None, "gpt_oss"),
    "mixed": Recipe(
        compressed(
            compressed_group(
                "float-quantized", ["re:.*(k_proj|0.mlp.up_proj|mlp.gate|experts.3.*)$"], **FP8_ROWS
            ),
            compressed_group("nvfp4-pack-quantized", ["re:.*o_proj"], **NVFP4_GROUPS),
            compressed_group("pack-quantized", **INT4_GROUPS),
            ignore=["re:.*v_proj", "model.layers.1.mlp.experts.1.down_proj", "re:.*experts.2.up_proj"],
        ),
        mixed_writer,
    ),
}


def write_quantized(original: Path, folder: Path, recipe: Recipe) -> tuple[Path, Path]:
    """The quantized model and its twin, in two new folders under `folder`."""
    torch.manual_seed(0)
    stored = {}
    meant = load_file(original / "model.safetensors")
    for name, tensor in meant.items():
        module = name.removesuffix(".weight")
        is_linear = tensor.dim() == 2 and module != name and "embed_tokens" not in name
        if is_linear and (writer := recipe.writer_for(module)):
            tensors, meant[name] = writer(tensor.shape)
            stored |= {f"{module}.{suffix}": it for suffix, it in tensors.items()}
        elif tensor.dim() == 3 and recipe.model == "gpt_oss":  # Its unquantized experts have inputs first.
            tensors, weights = mxfp4(tensor.mT.shape)
            meant[name] = weights.mT
            stored[f"{name}_blocks"] = tensors["weight_packed"].unflatten(-1, (-1, 16))
            stored[f"{name}_scales"] = tensors["weight_scale"]
        else:
            stored[name] = tensor

    config = json.loads((original / "config.json").read_text())
    quantized = shutil.copytree(original, folder / "quantized")
    twin = shutil.copytree(original, folder / "twin")
    (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": recipe.settings}))
    save_file({name: it.contiguous() for name, it in stored.items()}, quantized / "model.safetensors")
    save_file({name: it.float().contiguous() for name, it in meant.items()}, twin / "model.safetensors")
    return quantized, twin
