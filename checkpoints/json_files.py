"""Reads JSON files in any common encoding, and writes them atomically."""

import json
from pathlib import Path
from typing import Any

from tp_engine.errors import InputError
from tp_engine.user_files.cache import replace_file


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Repair or replace the file.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def write_json(path: Path, value: Any) -> None:
    replace_file(path, [json.dumps(value, indent=1).encode(), b"\n"])
