"""Loads one engine, then times a batch for each JSON line on standard input.

It runs as a script, under a peer's own Python too, so at the top it imports only the standard library.
"""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from itertools import takewhile
from typing import Any

# From the prompts and the output length to the number of tokens made for each. Greedy, past the end of text.
Generate = Callable[[list[list[int]], int], list[int]]
OPENVINO_CACHE_GIB = 2
OPENVINO_STEP_TOKENS = 512


def load_tp_engine(**options: Any) -> Generate:
    from tp_engine.config import SamplingParams
    from tp_engine.entrypoints.llm import LLM

    llm = LLM(**options)

    def generate(prompts: list[list[int]], length: int) -> list[int]:
        params = SamplingParams(max_tokens=length, temperature=0, repetition_penalty=1, ignore_eos=True)
        outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
        for output in outputs:
            if output.error:
                raise RuntimeError(output.error)
        return [len(output.token_ids) for output in outputs]

    return generate


def load_transformers(
    model: str, device: str, dtype: str, random_weights: bool, compiler: str | None = None
) -> Generate:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig, GenerationConfig

    if random_weights:
        with torch.device(device):
            network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=dtype)
    else:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    network.eval()
    network.generation_config = GenerationConfig(do_sample=False)  # It has no token that ends a text.
    static = {}
    if compiler:
        settings = CompileConfig(backend=compiler, dynamic=False)
        settings._compile_all_devices = True  # Otherwise generate compiles only on accelerators.
        static = {"cache_implementation": "static", "compile_config": settings}

    @torch.no_grad()
    def generate(prompts: list[list[int]], length: int) -> list[int]:
        ids = torch.tensor(prompts, device=device)
        texts = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **static)
        return [len(text) - ids.shape[1] for text in texts.tolist()]

    return generate


def load_vllm(**options: Any) -> Generate:
    vllm = import_module("vllm")
    llm = vllm.LLM(**options)

    def generate(prompts: list[list[int]], length: int) -> list[int]:
        params = vllm.SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, detokenize=False)
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return generate


def load_openvino(model: str, threads: int) -> Generate:
    numpy = import_module("numpy")
    openvino = import_module("openvino")
    genai = import_module("openvino_genai")
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = OPENVINO_CACHE_GIB
    scheduler.max_num_batched_tokens = OPENVINO_STEP_TOKENS
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def run(prompts: list[list[int]], length: int) -> list[int]:
        config = genai.GenerationConfig(max_new_tokens=length, ignore_eos=True)
        inputs = [openvino.Tensor(numpy.array([ids], dtype=numpy.int64)) for ids in prompts]
        results = pipeline.generate(inputs, [config] * len(inputs))
        return [len(result.m_generation_ids[0]) for result in results]

    def generate(prompts: list[list[int]], length: int) -> list[int]:
        # Requests that arrive together share nothing, so their common prefix goes first, alone.
        columns = takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False))
        common = [ids[0] for ids in columns]
        if len(prompts) > 1 and common:
            run([common], 1)
        return run(prompts, length)

    return generate


LOADERS: dict[str, Callable[..., Generate]] = {
    "tp-engine": load_tp_engine,
    "transformers": load_transformers,
    "vllm": load_vllm,
    "openvino": load_openvino,
}


def time_batch(generate: Generate, prompts: list[list[int]], length: int) -> float | str:
    """The seconds that it took, or what went wrong."""
    start = time.perf_counter()
    try:
        counts = generate(prompts, length)
    except Exception as error:
        return traceback.format_exception_only(error)[0]
    seconds = time.perf_counter() - start
    if counts != [length] * len(prompts):
        return f"it made {sum(counts)} tokens, not {length * len(prompts)}"
    return seconds


def main(engine: str, settings: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the engine prints goes to the log.
    generate = LOADERS[engine](**json.loads(settings))
    for line in sys.stdin:
        prompts, length = json.loads(line)
        print(json.dumps(time_batch(generate, prompts, length)), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
