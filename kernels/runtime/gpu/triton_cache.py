"""Triton's cache of compiled kernels, made to work when its folder is full or read-only.

Triton loads each kernel from the files that it has just saved, so it needs some folder that it can write.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from tp_engine.errors import EngineError
from tp_engine.user_files.cache import existing_folders, usable_folders


def use_tolerant_cache() -> None:
    """Install `TolerantCacheManager`, unless the user has chosen a cache manager."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = TolerantCacheManager


class _OneFolder(FileCacheManager):
    """Triton's own manager, in a folder of our choice that is created only when a file is put there."""

    def __init__(self, folder: Path) -> None:
        self.cache_dir = str(folder)
        self.lock_path = str(folder / "lock")


class TolerantCacheManager(FileCacheManager):
    """Keeps one kernel's files in Triton's own folder, or failing that in the engine's cache."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        with suppress(OSError):  # It sets `key` and `cache_dir`, and then tries to create that folder.
            super().__init__(key, override, dump)

    def get_file(self, filename: str) -> str | None:
        return next(filter(None, (it.get_file(filename) for it in self._managers(existing_folders()))), None)

    def get_group(self, filename: str) -> dict[str, str] | None:
        return next(filter(None, (it.get_group(filename) for it in self._managers(existing_folders()))), None)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        problems = []
        for manager in self._managers(usable_folders()):
            try:
                return str(manager.put(data, filename, binary))
            except OSError as error:
                problems.append(f"{Path(manager.cache_dir).parent} ({error.strerror})")
        raise EngineError(f"Triton cannot save a kernel in {', '.join(problems)}. Set TRITON_CACHE_DIR.")

    def _managers(self, cache_folders: Iterable[Path]) -> Iterator[_OneFolder]:
        yield _OneFolder(Path(self.cache_dir))
        for folder in cache_folders:
            yield _OneFolder(folder / "triton" / self.key)
