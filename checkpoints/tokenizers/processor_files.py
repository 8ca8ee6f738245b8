"""Reads the files of a vision model's processor, which lie beside its tokenizer's."""

import json
from pathlib import Path
from typing import Any

from tp_engine.checkpoints.json_files import read_json
from tp_engine.declarations.model import ModelSpec

IMAGE_SETTINGS = "preprocessor_config.json"
PROCESSOR_SETTINGS = "processor_config.json"  # Since transformers 5 it holds the image processor's too.
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (IMAGE_SETTINGS, PROCESSOR_SETTINGS, PROCESSOR_TEMPLATE)


def image_settings(spec: ModelSpec) -> dict[str, Any] | None:
    """Return the settings of the model's image processor that are not null, or None if it has none."""
    for folder in filter(None, (spec.path, spec.tokenizer_path)):
        nested = _read(folder / PROCESSOR_SETTINGS).get("image_processor")
        if settings := nested if isinstance(nested, dict) else _read(folder / IMAGE_SETTINGS):
            return {name: value for name, value in settings.items() if value is not None}
    return None


def converted_processor_files(spec: ModelSpec) -> dict[str, str]:
    """Return what a converted checkpoint keeps of the processor, by file name."""
    settings = image_settings(spec) if spec.arch.vision else None
    return {IMAGE_SETTINGS: json.dumps(settings, indent=1)} if settings else {}


def processor_template(folder: Path) -> str | None:
    """Return the template in chat_template.json. It is where older vision models keep theirs."""
    template = _read(folder / PROCESSOR_TEMPLATE).get("chat_template")
    return template if isinstance(template, str) else None


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
