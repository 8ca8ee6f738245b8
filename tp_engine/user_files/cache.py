"""The engine's cache on disk: files that only save time, so no state of the disk may cause an error.

Entries live in `$XDG_CACHE_HOME/tp-engine`, by default `~/.cache/tp-engine`. If that is full or read-only,
they go to a temporary folder that only this user can enter. If that fails too, they are not kept.
"""

import logging
import os
import stat
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

log = logging.getLogger("tp_engine")

SYSTEM_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def cache_folder() -> Path:
    """The user's cache folder for this engine. It may not exist, and may not be writable."""
    # pathlib would raise an error for a user who has no home, as in a container with an arbitrary user id.
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")  # noqa: PTH111
    return Path("/nonexistent" if home.startswith("~") else home, "tp-engine")


def read_entry(name: str) -> bytes | None:
    """What `write_entry` last saved under this name, or None if there is nothing that can be read."""
    copies = []
    for folder in existing_folders():
        with suppress(OSError):
            path = folder / name
            copies.append((path.stat().st_mtime_ns, path.read_bytes()))
    return max(copies)[1] if copies else None


def write_entry(name: str, data: bytes) -> Path | None:
    """Save an entry atomically, and return its path, or None if no folder could take it. It never raises.

    `name` is a relative path, such as "tiles/h100.json".
    """
    for folder in usable_folders():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, [data])
        except OSError as error:
            _log_unwritable(folder, error.strerror)
        else:
            return path
    return None


def existing_folders() -> list[Path]:
    """The cache folder, and those of its private fallbacks that have been created."""
    return [cache_folder(), *filter(_is_private, _fallback_folders())]


def usable_folders() -> Iterator[Path]:
    """The cache folder, and then its private fallbacks, each of which is created when its turn comes."""
    yield cache_folder()
    for folder in _fallback_folders():
        with suppress(OSError):
            folder.mkdir(mode=stat.S_IRWXU)
        if _is_private(folder):
            yield folder


def temporary_folders() -> list[Path]:
    """The folders in which temporary files may go, best first. Any of them may be full or read-only."""
    chosen = (os.environ.get(variable) for variable in ("TMPDIR", "TEMP", "TMP"))
    return [Path(name).absolute() for name in dict.fromkeys([*chosen, *SYSTEM_TEMPORARY_FOLDERS]) if name]


def replace_file(path: Path, parts: Iterable[bytes]) -> None:
    """Write a file so that a reader sees the old contents or the new, never a part. It may raise OSError."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fallback_folders() -> list[Path]:
    """Each stands in for one cache folder of one user."""
    name = f"tp-engine-cache-{os.geteuid()}-{zlib.crc32(bytes(cache_folder())):08x}"
    return [parent / name for parent in temporary_folders()]


def _is_private(folder: Path) -> bool:
    """Anyone can make a name in a temporary folder first, and the cache holds code that will be run."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not is_open_to_others


@cache  # Once for each folder.
def _log_unwritable(folder: Path, reason: str | None) -> None:
    log.info("Cannot write to %s (%s), so later starts may be slower.", folder, reason)
