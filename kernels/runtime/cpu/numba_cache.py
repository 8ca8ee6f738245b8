"""Numba's cache of compiled functions, made so that a full, read-only or damaged disk costs only time.

With `cache=True`, Numba raises an error if it finds no writable folder, or cannot save what it has compiled.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize, sigutils
from numba.core.ccallback import CFunc

from tp_engine.user_files.cache import read_entry, write_entry

DISK_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


def cached_njit(signature: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit(signature, cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = TolerantCache(function)
        if signature:
            dispatcher.compile(signature)
            dispatcher.disable_compile()
        return dispatcher

    return decorate


def cached_cfunc(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Like `numba.cfunc(signature, cache=True, **options)(function)`."""
    compiled: Any = CFunc(function, sigutils.normalize_signature(signature), locals={}, options=options)
    compiled._cache = TolerantCache(function)
    compiled.compile()
    return compiled


class _ReadOnly:
    """Makes a locator accept a folder that cannot be written, such as one in a container's image."""

    def ensure_cache_path(self) -> None:
        pass


class _ReadOnlyNumbaCacheDir(_ReadOnly, caching.UserProvidedCacheLocator):
    pass


class _ReadOnlyPackage(_ReadOnly, caching.InTreeCacheLocator):
    pass


class _AlwaysLocated(caching.CompileResultCacheImpl):
    _locator_classes = (*caching.CacheImpl._locator_classes, _ReadOnlyNumbaCacheDir, _ReadOnlyPackage)


class TolerantCache(caching.FunctionCache):
    """Uses Numba's own folder while that works, and otherwise the engine's cache, which never fails."""

    _impl_class = _AlwaysLocated

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(*DISK_ERRORS):
            if (compiled := super().load_overload(signature, context)) is not None:
                return compiled
        with suppress(*DISK_ERRORS):
            if entry := read_entry(self._entry_name(signature, context.codegen())):
                return self._impl.rebuild(context, pickle.loads(entry))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except DISK_ERRORS:
            # Numba writes its index first, so that may now name a file that an older source left.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()
            entry = serialize.dumps(self._impl.reduce(compiled))
            write_entry(self._entry_name(signature, compiled.codegen), entry)

    def _entry_name(self, signature: Any, codegen: Any) -> str:
        """It depends on all that Numba's own index does: the source, the types, the CPU and the versions."""
        source_stamp = self._impl.locator.get_source_stamp()
        key = (source_stamp, self._index_key(signature, codegen), numba.__version__, sys.version)
        return f"numba/{self._impl.filename_base}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
