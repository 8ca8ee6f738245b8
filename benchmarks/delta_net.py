"""Qwen3.5's layers at their real sizes, on the CPU: python -m tp_engine.benchmarks.delta_net [MODEL_SHAPE]

It runs one period of the model (three delta nets and one attention) with random weights. The vocabulary is
cut in the same proportion as the layers, so that the head keeps its share of the time.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.compare import machine
from tp_engine.benchmarks.compare.workloads import Prompts, Workload
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.backends import make_ops
from tp_engine.kernels.cases.standard import Cases

SHAPES = Path(__file__).parent / "model_shapes"
PERIOD = 4  # Layers.
RUNS = 3
STREAM = Workload("decode", sequences=1, input_len=8, output_len=17, kind="decode")
PROMPT = Workload("prefill", sequences=1, input_len=256, output_len=1, kind="prefill")
CHUNK = 512  # Tokens in a step of the long sequence.
POSITIONS = (1024, 32768)


def one_period(shape: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((SHAPES / shape / "config.json").read_text())["text_config"]
    return config | {
        "vocab_size": config["vocab_size"] * PERIOD // config["num_hidden_layers"],
        "num_hidden_layers": PERIOD,
        "eos_token_id": None,
    }


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def generate(llm: LLM, workload: Workload, prompts: Prompts) -> float:
    params = SamplingParams(max_tokens=workload.output_len, temperature=0, ignore_eos=True)
    return seconds_of(lambda: llm.generate(prompts, params, use_tqdm=False))


def stream_rate(llm: LLM, draw: int) -> float:
    """Tokens a second, after the first."""
    spec = llm.engine.spec
    first = generate(llm, replace(STREAM, output_len=1), STREAM.prompts(spec, RUNS + draw))
    return (STREAM.output_len - 1) / (generate(llm, STREAM, STREAM.prompts(spec, draw)) - first)


def matmul_seconds(dtype: torch.dtype) -> float:
    """For giving transformers the type that is faster on this processor."""
    weights = torch.ones(2048, 2048, dtype=dtype)
    return min(seconds_of(lambda: weights[: PROMPT.input_len] @ weights.T) for _ in range(RUNS))


def transformers_prompt_rate(config: dict[str, Any], dtype: torch.dtype) -> float:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model = model.to(dtype).to_empty(device="cpu")
    noise = 0.02 * torch.randn(config["hidden_size"], dtype=dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.copy_(noise if tensor.shape[-1] == len(noise) else noise[0].abs())
    prompt = torch.arange(PROMPT.input_len)[None]
    with torch.inference_mode():
        model(prompt[:, :2])
        return PROMPT.figure(seconds_of(lambda: model(prompt, logits_to_keep=1)))


def layer_seconds(method: Callable[..., Any], shape: object) -> dict[int, tuple[float, float]]:
    """By position, what a token takes in a prompt and in decoding, as one sequence grows.

    `method` is the one of `Cases` that builds a recurrent layer of this `shape`.
    """
    cases = Cases(lambda extents: make_ops(torch.device("cpu"), False, extents, machine.cores()), "float32")
    case = method(cases, shape, [Span(1, CHUNK)])
    x, batch, net, out = case.run.args
    batch.saves.fill_(-1)
    one_token = replace(batch, query_starts=cases.integers([0, 1]), saves=cases.integers([-1]))
    seconds = {}
    for step, position in enumerate(range(CHUNK, max(POSITIONS) + 1, CHUNK)):
        batch.sources[0] = step % 2
        batch.saves[-1] = (step + 1) % 2
        case.run()
        if position in POSITIONS:
            one_token.saves[0] = batch.saves[-1]
            prompt = min(seconds_of(case.run) for _ in range(10)) / CHUNK
            decode = min(seconds_of(lambda: case.run.func(x[:1], one_token, net, out)) for _ in range(200))
            seconds[position] = prompt, decode
            case.run()
    assert out.isfinite().all()
    return seconds


def main(shape: str = "qwen3.5-27b") -> None:
    config = one_period(shape)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        spec = resolve_model(folder, random_weights=True)
        with LLM(folder, random_weights=True, device="cpu", speculative="none", max_seq_len=2048) as llm:
            stream = median(stream_rate(llm, draw) for draw in range(RUNS))
            prompt = PROMPT.figure(
                min(generate(llm, PROMPT, PROMPT.prompts(spec, draw)) for draw in range(2))
            )
    limits = machine.in_own_process(60, machine.measure, "cpu", False)
    most = STREAM.limit(spec, spec.precision.dtype, limits.bandwidth, limits.matmul_rate)
    print(limits)
    print(f"One stream: {stream:.2f} tokens/s, {stream / most:.0%} of what the bandwidth allows")

    torch.set_num_threads(machine.cores())
    dtype = min((torch.bfloat16, torch.float32), key=matmul_seconds)
    theirs = transformers_prompt_rate(config, dtype)
    print(f"A prompt: {prompt:.1f} tokens/s, {prompt / theirs:.2f}x transformers in {dtype}", flush=True)

    state = spec.arch.delta_nets[0].shape(tp_size=1, rank=0)
    for position, (in_prompt, decoded) in layer_seconds(Cases.delta_net, state).items():
        print(
            f"A delta net without its matmuls, at {position:,} tokens: "
            f"{in_prompt * 1e6:.1f} us a token in a prompt, {decoded * 1e6:.0f} us in decoding"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
