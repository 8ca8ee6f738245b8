"""The quality suite: what each format costs in accuracy, and what it gains in size and speed.

The divergence is from transformers' float32 to the logits of the engine's own kernels.
"""

import logging
import re
from dataclasses import replace
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.benchmarks.bench.datasets import Sample
from tp_engine.benchmarks.bench.harness import EngineTarget, drive, warm_up
from tp_engine.benchmarks.compare.engine_logits import engine_logits
from tp_engine.benchmarks.compare.machine import in_own_process
from tp_engine.benchmarks.compare.peers.process import BATCH_TIMEOUT
from tp_engine.benchmarks.compare.race import Track
from tp_engine.benchmarks.compare.results import Row
from tp_engine.benchmarks.compare.workloads import Workload
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision
from tp_engine.entrypoints.llm import LLM
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.text import load_tokenizer
from tp_engine.kernels.ops import torch_dtype
from tp_engine.quantization.formats import total_bytes
from tp_engine.quantization.policy import rounded_precision

log = logging.getLogger("tp_engine")
TOPICS = ("execmodel", "types", "formatstrings", "debugger")  # Of Python's documentation.
TOKENS_A_TOPIC = 256
TINY_TOKENS = 32
ROWS_AT_A_TIME = 1024
Q4_0_GROUP = 32
NOT_ROUNDED = re.compile(r"router|\.gate\.|shared_expert_gate|bias$")  # By its name in transformers' model.


class Column(NamedTuple):
    """One of the formats that the suite compares."""

    quantization: str | None = None
    kv_dtype: str | None = None  # None is the engine's default.
    is_llama_cpps: bool = False  # Its Q4_0 takes the place of our rounding, and the engine does not run it.


FORMATS = {
    "16-bit": Column(),
    "int8": Column("int8"),
    "fp8": Column("fp8"),
    "int4": Column("int4"),
    "Q4_0": Column("int4", is_llama_cpps=True),
    "fp8-kv": Column(kv_dtype="fp8"),
}


def run(
    track: Track, options: EngineOptions, spec: ModelSpec, stream: Workload, formats: list[str], tiny: bool
) -> None:
    ids = texts(spec, TINY_TOKENS if tiny else TOKENS_A_TOPIC)
    results = track.results
    size = results.add(Row("size", "bytes", lower_is_better=True))
    divergence = results.add(Row("KL divergence from float32", "nats a token", lower_is_better=True))
    speed = results.add(Row(str(stream), "tokens/s"))
    results.notes += [
        f"The divergence is over the whole vocabulary, on {ids.numel():,} tokens of Python's documentation, "
        "from transformers in float32 to the engine's own kernels on one rank.",
        "Q4_0 is llama.cpp's rounding of every matrix, the head included, with float32 arithmetic.",
    ]
    log.info("running float32")
    exact = reference_logits(spec, ids)
    dtype = "bfloat16" if torch_dtype(spec.precision.dtype).itemsize > 2 else spec.precision.dtype
    for name in formats:
        log.info("running %s", name)
        column = FORMATS[name]
        if column.is_llama_cpps:
            size.cell(name).runs.append(_size(spec, Precision(dtype, column.quantization)))
            with divergence.cell(name).catching():
                divergence.cell(name).runs.append(
                    kl_divergence(exact, reference_logits(spec, ids, q4_0=True))
                )
            continue
        size.cell(name).runs.append(_size(spec, rounded_precision(spec.arch, dtype, column.quantization)))
        kv_dtype = column.kv_dtype or "auto"
        ours = replace(options, dtype=dtype, quantization=column.quantization, kv_cache_dtype=kv_dtype)
        with divergence.cell(name).catching():
            logits = in_own_process(
                BATCH_TIMEOUT, engine_logits, replace(ours, tp_size=1, pp_size=1), ids.tolist()
            )
            divergence.cell(name).runs.append(kl_divergence(exact, torch.from_numpy(logits)))
        with speed.cell(name).catching(), LLM(ours) as llm:
            speed.cell(name).runs += _stream_speeds(llm, stream, track.runs)


def kl_divergence(exact: Tensor, rounded: Tensor) -> float:
    """The mean over tokens, from two sets of logits [texts, tokens, vocabulary]."""
    total = 0.0
    for exact_text, rounded_text in zip(exact, rounded, strict=True):
        log_p = exact_text.double().log_softmax(-1)
        log_q = rounded_text.double().log_softmax(-1)
        total += float((log_p.exp() * (log_p - log_q)).sum(-1).mean())
    return total / len(exact)


def round_as_q4_0(weights: Tensor) -> Tensor:
    """A group's step is its weight of largest magnitude over -8, and a half rounds up."""
    rows, columns = weights.shape
    groups = torch.nn.functional.pad(weights, (0, -columns % Q4_0_GROUP)).reshape(-1, Q4_0_GROUP)
    steps = groups.take_along_dim(groups.abs().argmax(1, keepdim=True), 1) / -8
    codes = (groups * steps.reciprocal().nan_to_num(0, 0, 0) + 8.5).floor().clamp(max=15) - 8
    return (codes * steps.half()).view(rows, -1)[:, :columns]


def _size(spec: ModelSpec, precision: Precision) -> int:
    return sum(total_bytes(weight.tensors()) for weight in Shard(spec.arch, precision).stored_weights())


def texts(spec: ModelSpec, length: int) -> Tensor:
    """[topics, length] token ids"""
    tokenizer = load_tokenizer(spec)
    if spec.kind != "published" or spec.precision.published or not spec.path.is_dir() or not tokenizer:
        raise InputError(
            "The quality suite needs an unquantized Hugging Face model, with its weights and its tokenizer."
        )
    return torch.tensor([tokenizer.encode(topics[topic][: 32 * length])[:length] for topic in TOPICS])


@torch.no_grad()
def reference_logits(spec: ModelSpec, ids: Tensor, q4_0: bool = False) -> Tensor:
    """[texts, tokens, vocabulary]. The model is loaded each time, so that only one copy is in memory."""
    import transformers

    transformers.logging.disable_progress_bar()
    # Only the eager attention applies Gemma's soft cap.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        spec.path, dtype="float32", attn_implementation="eager"
    )
    if q4_0:
        _round_matrices(model)
    logits: Tensor = model(ids).logits
    return logits


def _round_matrices(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dim() < 2 or NOT_ROUNDED.search(name):
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        values = parameter.mT if getattr(owner, "is_transposed", False) else parameter
        matrices = values.unbind() if values.dim() == 3 else [values]  # Experts are stacked.
        for matrix in matrices:
            for rows in matrix.split(ROWS_AT_A_TIME):
                rows.copy_(round_as_q4_0(rows))


def _stream_speeds(llm: LLM, stream: Workload, runs: int) -> list[float]:
    target = EngineTarget(llm.engine)
    samples = [Sample(stream.prompts(llm.engine.spec, turn)[0], stream.output_len) for turn in range(runs)]
    warm_up(target, samples, 1)
    trials = drive(target, samples, concurrency=1)
    for trial in trials:
        if trial.error:
            raise EngineError(trial.error)
    return [stream.figure(trial.ended - trial.sent) for trial in trials]
