"""Finds a place for temporary files on a machine where the usual one may be full or read-only."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tp_engine.user_files.cache import cache_folder, temporary_folders

AMPLE_BYTES = 2**26  # Enough for mpirun's session files, a tokenizer or a compiler's intermediate files.


def temporary_folder() -> Path:
    """The first of $TMPDIR, /tmp and some others that has ample room, or else the first that has any."""
    candidates = [*temporary_folders(), cache_folder()]
    for needed in (AMPLE_BYTES, 1):
        for folder in candidates:
            if has_room(folder, needed):
                return folder
    names = ", ".join(map(str, candidates))
    raise OSError(errno.ENOSPC, f"no temporary file can be written in any of {names}. Set TMPDIR")


def has_room(folder: Path, needed: int) -> bool:
    """Whether a file can be written there now, and its file system has this many bytes free."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        os.write(file.fileno(), b"\0")  # A quota does not show in the free space.
        return shutil.disk_usage(folder).free >= needed
    return False


@contextmanager
def socket_address(folder: Path, name: str) -> Iterator[str]:
    """Yield a short path to a Unix socket, through a descriptor of its folder.

    A Unix socket's address can hold only 107 bytes.
    """
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
