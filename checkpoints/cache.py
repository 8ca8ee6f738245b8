"""A disk cache of the configs and tokenizers that transformers has processed.

It lets later starts skip importing transformers, which takes seconds.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tp_engine.user_files.cache import read_entry, write_entry


def cached(
    inputs: Iterable[bytes], code: Iterable[Path], compute: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Return the result of `compute`, from the cache if possible.

    The result may depend only on `inputs`, the source files in `code`, and the versions of transformers and
    tokenizers.
    """
    libraries = [version(name).encode() for name in ("transformers", "tokenizers")]
    parts = [*inputs, *(file.read_bytes() for file in code), *libraries]
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
    name = f"{key}.json"
    with suppress(ValueError):  # An entry that is absent or damaged is made again.
        if isinstance(entry := json.loads(read_entry(name) or b""), dict):
            return entry
    result = compute()
    write_entry(name, json.dumps(result).encode())
    return result
