"""Finds the files that make up a GGUF model."""

import re
from collections.abc import Iterable
from pathlib import Path

from tp_engine.errors import InputError

MAGIC = b"GGUF"
SUFFIX = ".gguf"
SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)
COMPANION = re.compile(r"mmproj|imatrix(_\w+)?\.gguf$", re.IGNORECASE)
# Drafters for speculative decoding have these prefixes, or lie in a folder of that name.
DRAFTER = re.compile(r"(^|/)(mtp|dflash\d?|dspark|eagle3)[-_/]", re.IGNORECASE)
NAMES_SHOWN = 30


def is_gguf(path: Path) -> bool:
    """Whether a file is GGUF, by its suffix or its magic bytes.

    Some tools store these files under a hash, with no suffix.
    """
    if not path.is_file():
        return False
    if path.suffix.lower() == SUFFIX:
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def split_names(name: str) -> list[str]:
    """Return the names of all the files of a split model, given the name of any one."""
    match = SPLIT.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{SUFFIX}" for number in numbers]


def split_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in split_names(path.name)]


def models_among(names: Iterable[str]) -> list[str]:
    """Return the first file of each model, skipping vision encoders (mmproj), imatrix files and drafters.

    A drafter needs a model beside it, so with no other file its name is taken to be a model's.
    """
    firsts = {split_names(name)[0] for name in names if name.lower().endswith(SUFFIX)}
    models = sorted(name for name in firsts if not COMPANION.search(name))
    return [name for name in models if not DRAFTER.search(name)] or models


def names_in(folder: Path) -> list[str]:
    """List the GGUF files in a folder and one level below, where publishers put large split models."""
    return [str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth + SUFFIX)]


def model_in(folder: Path, file_type: str | None = None) -> Path:
    return folder / choose_model(names_in(folder), file_type, str(folder))


def choose_model(names: Iterable[str], file_type: str | None, place: str) -> str:
    """Return the one model among `names` whose name ends in `file_type`, such as Q4_K_M."""
    models = models_among(names)
    ending = rf"(^|[-._/]){re.escape(file_type)}(-\d{{5}}-of-\d{{5}})?\.gguf$" if file_type else ""
    chosen = [name for name in models if re.search(ending, name, re.IGNORECASE)]
    if (
        file_type and len(chosen) > 1
    ):  # Beside Q4_K_M there may be Unsloth's UD-Q4_K_M, which is another type.
        chosen = [name for name in chosen if f"UD-{file_type}".upper() not in name.upper()] or chosen
    if len(chosen) == 1:
        return chosen[0]
    of_type = f" of type {file_type}" if file_type else ""
    if not models:
        raise InputError(f"{place} has no GGUF model{of_type}.")
    raise InputError(
        f"{place} has {len(chosen) or 'no'} GGUF models{of_type}. Name one as {place}:TYPE or {place}/FILE, "
        f"from these: {', '.join((chosen or models)[:NAMES_SHOWN])}."
    )
