"""A converted checkpoint's manifest, and the last step of a conversion, which puts it in place."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tp_engine.checkpoints.json_files import read_json, write_json
from tp_engine.checkpoints.native.format1 import upgrade_architecture, upgrade_sampling_defaults
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.weights import Precision
from tp_engine.errors import InputError

FORMAT = "tp-engine checkpoint"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
# A conversion is written to PARTIAL, inside the checkpoint's folder. Renaming that to READY commits it.
PARTIAL = ".partial"
READY = ".ready"


def shard_name(rank: int) -> str:
    return f"rank{rank}.safetensors"


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. Its architecture and precision determine every shard's tensors."""

    source: str  # The model that was converted.
    conversion_id: str  # Also in the header of each shard.
    tp_size: int
    precision: Precision
    arch: Architecture
    eos_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    random_weights: bool
    files: dict[str, int]  # Bytes in each file that the conversion wrote.
    checksums: list[dict[str, int]]  # For each rank, by tensor.

    def write(self, folder: Path) -> None:
        header = {"format": FORMAT, "format_version": FORMAT_VERSION}
        write_json(folder / MANIFEST, header | msgspec.to_builtins(self))

    def damaged(self, path: Path, problem: str) -> InputError:
        """Return an error about one of the checkpoint's files, with the command that repairs it."""
        command = ["tp-engine", "convert", "--model_dir", self.source, "--output_dir", str(path.parent)]
        command += ["--tp_size", str(self.tp_size), "--dtype", self.precision.dtype]
        if self.precision.quantization:
            command += ["--quantization", self.precision.quantization]
        if self.random_weights:
            command.append("--random_weights")
        return InputError(f"{path} {problem}. Copy it again, or run: {shlex.join(command)}")

    def check_size(self, path: Path) -> None:
        if not path.is_file():
            raise self.damaged(path, "is missing")
        if (size := path.stat().st_size) != (expected := self.files[path.name]):
            raise self.damaged(path, f"has {size:,} bytes, not {expected:,}: it is truncated or foreign")


def is_checkpoint(folder: Path) -> bool:
    """Whether this folder should be read as a converted checkpoint, even an incomplete one."""
    if (folder / "config.json").exists():
        return (folder / MANIFEST).exists() and any(folder.glob("rank*.safetensors"))
    return any((folder / name).exists() for name in (MANIFEST, shard_name(0), PARTIAL, READY))


def check_format(path: Path, saved: dict[str, Any], format: str) -> int:
    """Check and remove the two fields that every version of a format begins with. Returns the version."""
    name = saved.pop("format", None)
    version = saved.pop("format_version", None)
    if name != format or not isinstance(version, int) or version < 1:
        raise InputError(f"{path} does not describe a {format}. Check the path, or make it again.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this tp-engine reads up to {FORMAT_VERSION}. "
            "Upgrade tp-engine, or run tp-engine convert and build again with this version."
        )
    return version


def read_manifest(folder: Path) -> Manifest:
    finish_publishing(folder)
    path = folder / MANIFEST
    repair = "Run tp-engine convert again."
    if not path.exists():
        raise InputError(f"{path} is missing: the conversion or the copy did not finish. {repair}")
    try:
        saved = read_json(path)
    except InputError as error:
        raise InputError(f"{path} is unreadable ({error.__cause__ or error}). {repair}") from error
    version = check_format(path, saved, FORMAT)
    try:
        if version == 1:
            saved["arch"] = upgrade_architecture(saved["arch"])
            saved["sampling_defaults"] = upgrade_sampling_defaults(saved["sampling_defaults"])
        manifest = msgspec.convert(saved, Manifest, str_keys=True)
        listed = {name for name in manifest.files if re.fullmatch(r"rank\d+\.safetensors", name)}
        if listed != set(map(shard_name, range(len(manifest.checksums)))) or len(listed) != manifest.tp_size:
            raise ValueError("its shards do not match its tp_size")
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged ({error!r}). {repair}") from error
    return manifest


def listed_files(folder: Path) -> set[str] | None:
    """Return the file names in the manifest in `folder`, of any format version, or None without one."""
    with suppress(InputError):
        saved = read_json(folder / MANIFEST)
        if saved.get("format") == FORMAT and isinstance(saved.get("files"), dict):
            return {MANIFEST, *saved["files"]}
    return None


def finish_publishing(folder: Path) -> None:
    """Move a committed conversion over the old one, the manifest last.

    Any process may do this, and several at once, so a converter that is killed here has still succeeded.
    """
    ready = folder / READY
    if (new := listed_files(ready)) is None:
        return
    stale = (listed_files(folder) or set()) - new
    try:
        for path in [path for path in folder.iterdir() if path.name in stale]:
            path.unlink(missing_ok=True)
        with suppress(FileNotFoundError):  # Another process has finished.
            for path in sorted(ready.iterdir(), key=lambda path: path.name == MANIFEST):
                with suppress(FileNotFoundError):
                    path.replace(folder / path.name)
            ready.rmdir()
    except OSError as error:
        raise InputError(f"Cannot move the conversion in {ready} into place: {error.strerror}.") from error
