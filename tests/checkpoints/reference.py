"""Loads a rank's weights, and gives independent references to check them against."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor

from tp_engine.checkpoints.hf import published
from tp_engine.checkpoints.quantized.codecs import decode
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.declarations.shard import Shard
from tp_engine.kernels.ops import torch_dtype

Tensors = dict[str, Tensor]
LLAMA_CPPS = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}
NEVER_ROUNDED = re.compile(
    r"bias$|router|\.gate\.|shared_expert_gate|kv_b_proj|indexer\.wk|weights_proj|"
    r"vision|projector|conv1d|in_proj_(a|b|ba)\."
)
TABLES = re.compile(r"embed_tokens|model\.embeddings\.|lm_head")


def load(model: Path, tp_size: int = 1, rank: int = 0, **options: Any) -> Tensors:
    spec = resolve_model(str(model), **options)
    source = open_source(spec)
    shard = Shard(spec.arch, spec.precision, tp_size, rank)
    table = shard.stored_weights()
    return {name: tensor for weight in table for name, tensor in source.read(weight, shard).items()}


def assert_same(actual: Tensors, expected: Tensors) -> None:
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(tensor.view(torch.uint8), expected[name].view(torch.uint8)), name


def dequantize(data: Tensor, scales: Tensor | None = None) -> Tensor:
    if scales is None:
        return data.float()
    if data.dtype != torch.uint8:
        return data.float() * scales.float().repeat_interleave(data.shape[1] // scales.shape[1], dim=1)
    codes = torch.stack([data % 16, data // 16], dim=-1).flatten(1).float() - 8
    return codes * scales.float().repeat_interleave(32, dim=1)


def rounded(weight: Tensor, format: str) -> Tensor:
    """[..., outputs, inputs] as it comes back from one of the engine's own formats."""
    rows = weight.reshape(-1, weight.shape[-1])
    if kind := LLAMA_CPPS.get(format):
        padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 32)).numpy()
        restored = torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))
        return restored[:, : rows.shape[1]].reshape(weight.shape)
    scale = rows.abs().amax(1, keepdim=True) / (448 if format == "fp8" else 127)
    codes = (rows / scale).to(torch.float8_e4m3fn).float() if format == "fp8" else (rows / scale).round()
    return (codes * scale).reshape(weight.shape)


def load_reference(path):
    """transformers' model in float32. Only its eager code has soft caps, sinks and experts of any width."""
    config = transformers.AutoConfig.from_pretrained(path)
    is_for_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_for_text else transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if model.config.model_type == "gpt_oss":  # transformers 5.17 clamps at 7, whatever the config says.
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(model.config, "swiglu_limit", 7.0)
    return model


@cache
def reference_model(path, quantization=None):
    """No test may change it."""
    return load_rounded(path, quantization)


def load_rounded(path, quantization):
    """On weights that are rounded as --quantization rounds them."""
    model = load_reference(path)
    for name, weight in model.named_parameters() if quantization else ():
        if weight.dim() < 2 or NEVER_ROUNDED.search(name):
            continue
        format = "int8 by row" if quantization == "fp8" and TABLES.search(name) else quantization
        is_head = weight is model.get_output_embeddings().weight
        if quantization == "int4" and (is_head or ".v_proj" in name):
            format = "int8 by row"
        if quantization == "int4" and "qkv_proj" in name:
            value_rows = model.config.num_key_value_heads * model.model.layers[0].self_attn.head_dim
            queries_and_keys, values = weight.data.tensor_split([-value_rows])
            weight.data = torch.cat([rounded(queries_and_keys, "int4"), rounded(values, "int8 by row")])
        elif weight.dim() == 3 and model.config.model_type == "gpt_oss":
            weight.data = rounded(weight.data.mT, format).mT.contiguous()
        else:
            weight.data = rounded(weight.data, format)
    return model


def is_rounded_to_fp8(name):
    """Whether --quantization fp8 stores the matrix of this name in fp8."""
    return not NEVER_ROUNDED.search(name) and not TABLES.search(name)


def assert_matches(model, outcome, requests):
    """Greedy tokens equal those of transformers' `model`, and logprobs are within 1e-3."""
    assert outcome.error is None
    for (prompt, params), output in zip(requests, outcome.outputs, strict=True):
        assert len(output.token_ids) == params.max_tokens, output.error
        tokens = torch.tensor(prompt + output.token_ids)
        with torch.no_grad():
            logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1)
        assert output.token_ids == logprobs[len(prompt) - 1 :].argmax(-1).tolist()
        ours = torch.tensor([it.value for it in (output.prompt_logprobs or [None])[1:] + output.logprobs])
        theirs = logprobs.gather(1, tokens[1:, None])[-len(ours) :, 0]
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
        assert output.prompt_logprobs is None or len(output.prompt_logprobs) == len(prompt)


def edit_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder: Path) -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def assert_holds(
    model: Path, twin: Path, tp_size: int, expert_split: str | None = None, tolerance: float = 3e-7
) -> None:
    """Every rank gets the numbers of the same rows and columns of `twin`, an unquantized folder."""
    original = resolve_model(str(twin))
    expected = published.checked_tensors(published.list_tensors(twin), original.arch, twin)
    spec = resolve_model(str(model), dtype="float32")
    source = open_source(spec)
    arch = spec.arch.with_expert_split(expert_split, tp_size)
    for shard in Shard.all_ranks(arch, spec.precision, tp_size):
        for weight in shard.stored_weights():
            tensors = source.read(weight, shard)
            for name, (_, dtype) in weight.tensors().items():
                assert tensors[name].dtype == torch_dtype(dtype), name
            whole = [expected[part.source].load()[part.rows.start : part.rows.stop] for part in weight.parts]
            wanted = torch.cat(whole)
            if weight.columns:
                actual = decode(tuple(tensors.values()), weight.format)[:, weight.used_columns]
                wanted = wanted[:, weight.columns.used.start : weight.columns.used.stop]
            else:
                actual = tensors[weight.name] + weight.offset
                if re.search(r"(?<!linear_attn\.)norm\.weight$", weight.parts[0].source):
                    wanted = wanted + original.arch.norm_offset
            assert torch.allclose(actual, wanted, rtol=tolerance, atol=1e-8), weight.name
