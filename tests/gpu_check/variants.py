"""A model to check, as it is named on a job's command line."""

import json
from typing import NamedTuple

QUANTIZATIONS = ("int8", "int4", "fp8")
GGUF = "gguf"
# Published files that between them hold each kernel format. All but GGUF are keys of `RECIPES`.
PUBLISHED = ("gptq", "gptq-act-order", "int8-zeros", "fp8-by-block", "nvfp4", "mxfp4", GGUF)
ADAPTER = "tuned"  # Any `lora_modules` gets a random adapter of this name.


class Variant(NamedTuple):
    model: str  # A key of tests.tiny.FAMILIES, or a published format.
    options: dict  # For LLM.
    size: str = ""  # A key of `models.SIZES`, if it is not the job's.
    fault: str = ""  # The name of a function in faults.py.

    def __str__(self):
        settings = [f"{name}={value}" for name, value in self.options.items() if value]
        return " ".join(filter(None, [self.model, *settings, self.size, self.fault]))


def to_arguments(size, variants):
    return [size, *map(json.dumps, variants)]


def from_arguments(size, *variants):
    return size, [Variant(*json.loads(variant)) for variant in variants]
