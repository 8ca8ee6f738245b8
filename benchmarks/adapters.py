"""What a batch that mixes LoRA adapters costs: python -m tp_engine.benchmarks.adapters MODEL"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.compare.workloads import Workload
from tp_engine.checkpoints.hf.adapters import CONFIG, WEIGHT_FILES, adaptable_matrices
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.architecture import Architecture

NAMES = ("first", "second", "third", "fourth")
RANK = 16
RUNS = 3
BATCH = Workload("batch", sequences=32, input_len=32, output_len=32)


def write_random_adapter(folder: Path, arch: Architecture) -> Path:
    tensors = {}
    for matrix, (outputs, inputs) in adaptable_matrices(arch).items():
        module = f"base_model.model.{matrix.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(RANK, inputs)
        tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, RANK)
    folder.mkdir()
    save_file(tensors, folder / WEIGHT_FILES[0])
    (folder / CONFIG).write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return folder


def tokens_a_second(llm: LLM, draw: int) -> float:
    """The engine's adapters, if it has any, take the requests in turn."""
    names = [adapter.name for adapter in llm.engine.spec.adapters]
    params = [
        SamplingParams(
            max_tokens=BATCH.output_len,
            temperature=0,
            ignore_eos=True,
            lora=names[index % len(names)] if names else None,
        )
        for index in range(BATCH.sequences)
    ]
    prompts = BATCH.prompts(llm.engine.spec, draw)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return BATCH.figure(time.perf_counter() - started)


def main(model: str) -> None:
    arch = resolve_model(model).arch
    with tempfile.TemporaryDirectory() as folder:
        modules = {name: write_random_adapter(Path(folder, name), arch) for name in NAMES}
        with (
            LLM(model, speculative="none") as base,
            LLM(model, speculative="none", lora_modules=modules) as mixed,
        ):
            runs = [(tokens_a_second(base, draw), tokens_a_second(mixed, draw)) for draw in range(1 + RUNS)]
    base_speed, mixed_speed = (median(speeds) for speeds in zip(*runs[1:], strict=True))
    print(f"{BATCH}: {base_speed:.0f} tokens/s without adapters")
    print(f"With them: {mixed_speed:.0f} tokens/s, or {mixed_speed / base_speed:.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
