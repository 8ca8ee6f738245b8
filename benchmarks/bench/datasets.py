"""Benchmark datasets: reading the four forms that TensorRT-LLM has used, and drawing synthetic ones."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tp_engine.config.values import plain_float, plain_int
from tp_engine.errors import InputError
from tp_engine.user_files.records import read_records, whole_numbers
from tp_engine.user_files.replacing import FileKind

DATASET = FileKind(
    "a dataset that tp-engine wrote",
    rb'\{"metadata": \{"workload_type": "[\w-]+", "tokenizer_vocabsize": \d+, "num_requests"',
)
MAX_FILE_GIB = 2
MAX_DELAY = 86_400  # Seconds.


@dataclass(frozen=True, slots=True)
class Sample:
    """One request of a benchmark."""

    prompt: list[int] | str
    output_len: int
    delay: float = 0.0  # Seconds between sending this sample and the next.


def read_dataset(path: Path) -> list[Sample]:
    samples = []
    for record in read_records(path, "sample", MAX_FILE_GIB, list_key="samples"):
        try:
            samples.append(_sample(record.value()))
        except InputError as error:
            raise InputError(f"{path}, {record.place}: {error}") from error
    if not samples:
        raise InputError(f"{path} holds no samples. tp-engine dataset writes some.")
    return samples


def _sample(record: Any) -> Sample:
    if not isinstance(record, dict):
        raise InputError("a sample must be a JSON object.")
    prompt_key = _first_present(record, "input_ids", "logits", "prompt")
    prompt = whole_numbers(record[prompt_key])
    if prompt_key == "prompt":
        if not prompt or not isinstance(prompt, str):
            raise InputError("prompt must be a text that is not empty.")
    elif not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise InputError(f"{prompt_key} must be a list of one or more whole-number token ids.")
    length_key = _first_present(record, "output_len", "output_tokens")
    output_len = plain_int(length_key, record[length_key], 1)
    if record.get("delay") is None:
        return Sample(prompt, output_len)
    return Sample(prompt, output_len, plain_float("delay", record["delay"], 0, MAX_DELAY))


def _first_present(record: dict[str, Any], *keys: str) -> str:
    for key in keys:
        if record.get(key) is not None:
            return key
    raise InputError(f"a sample needs {' or '.join(keys)}.")


def synthesize(
    rng: np.random.Generator,
    vocab_size: int,
    lengths: Iterable[tuple[int, int]],
    *,
    prefix_len: int = 0,
    avoid: Collection[int] = (),
) -> list[Sample]:
    """A sample for each (input, output) length: one common prefix, then that many uniform ids of its own."""
    ids = np.setdiff1d(np.arange(vocab_size), list(avoid))
    prefix = rng.choice(ids, prefix_len).tolist()
    return [
        Sample(prefix + rng.choice(ids, input_len).tolist(), int(output_len))
        for input_len, output_len in lengths
    ]


def to_json(samples: list[Sample], metadata: dict[str, Any]) -> str:
    """gptManagerBenchmark's form, a sample a line."""
    records = (
        {
            "input_len": len(sample.prompt),
            "input_ids": sample.prompt,
            "output_len": sample.output_len,
            "task_id": -1,
        }
        for sample in samples
    )
    lines = ",\n".join(map(json.dumps, records))
    return f'{{"metadata": {json.dumps(metadata)}, "samples": [\n{lines}\n]}}\n'


def to_json_lines(samples: list[Sample]) -> str:
    """trtllm-bench's form."""
    return "".join(
        json.dumps({"task_id": index, "input_ids": sample.prompt, "output_tokens": sample.output_len}) + "\n"
        for index, sample in enumerate(samples)
    )
