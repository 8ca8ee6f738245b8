"""Remembers the requests that were found to end worlds, so that sending one again costs no restart."""

import time
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from tp_engine.messages import Request

MAX_CULPRITS = 4096
MEMORY_SECONDS = 3600  # The cause may pass, as a lack of memory does, so the request is tried again later.


class KnownCulprits:
    """Knows a request by its prompt, adapter, cache salt and settings, whatever its seed."""

    def __init__(self) -> None:
        self._verdicts: dict[bytes, tuple[float, str]] = {}  # (when it expires, the error), oldest first.

    def add(self, request: Request, error: str) -> None:
        self._verdicts[_fingerprint(request)] = (time.monotonic() + MEMORY_SECONDS, error)

    def error_of(self, request: Request) -> str | None:
        """Why this request fails, if it is known to. While there is no culprit, asking costs nothing."""
        self._forget_old_ones()
        verdict = self._verdicts.get(_fingerprint(request)) if self._verdicts else None
        return verdict[1] if verdict else None

    def _forget_old_ones(self) -> None:
        while self._verdicts:
            oldest, (expires_at, _) = next(iter(self._verdicts.items()))
            if expires_at > time.monotonic() and len(self._verdicts) <= MAX_CULPRITS:
                return
            del self._verdicts[oldest]


def _fingerprint(request: Request) -> bytes:
    # These fields differ between two copies of a request, and between the choices of one.
    content = replace(request, id=0, seed=0, prompt_id=None, group=None, score_from=None)
    return blake2b(msgspec.msgpack.encode(content, order="deterministic")).digest()
