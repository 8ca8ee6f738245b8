"""Prefix-aware routing: a request goes to the replica with its longest cached prefix, unless that is busy."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tp_engine.declarations.buffers import Limits
from tp_engine.frontend.replicas.cache_mirror import CacheMirror
from tp_engine.messages import CachedPage, Request
from tp_engine.scheduler.sequence import Sequence as SequenceState

# A conversation continues each of its prefixes once. One that has had this many continuations is common to
# many requests, as a system prompt is, and is worth computing on another replica too.
COMMON_AFTER = 2
OWN_PREFIX_SLACK = 8  # In sequences. See `is_much_busier`.


class Match(NamedTuple):
    """The longest prefix of a prompt that a replica has, or soon will have."""

    pages: int = 0
    is_common: bool = False


class Candidate(NamedTuple):
    """A replica's prefix match and load."""

    match: Match
    load: int  # The number of its open sequences.


def choose(candidates: Sequence[Candidate]) -> int:
    """Return the index of the replica with the longest prefix match, or of the least loaded if that is too
    busy.
    """
    warmest = max(candidates, key=lambda it: (it.match.pages, -it.load))
    lightest = min(candidates, key=lambda it: (it.load, -it.match.pages))
    if warmest.match.is_common:
        is_too_busy = warmest.load > lightest.load + lightest.load // 4
    else:
        is_too_busy = is_much_busier(warmest.load, lightest.load)
    return candidates.index(lightest if is_too_busy else warmest)


def is_much_busier(load: int, other_load: int) -> bool:
    """Return whether a difference in load outweighs a prefix that only the busier replica has cached."""
    return load > 2 * other_load + OWN_PREFIX_SLACK


def prefix_hashes(request: Request, limits: Limits) -> list[bytes]:
    """Return the hashes under which a leader with these limits caches the full pages of a request."""
    seq = SequenceState(request)
    seq.apply_limits(limits)
    return seq.page_hashes(seq.hashable_pages(limits.page_size), limits.page_size)


class PrefixIndex:
    """The prefixes of one replica: those in its cache, and those of the open requests that were routed to it.

    The latter may not have been computed yet, but a request that follows them there will find them.
    """

    def __init__(self) -> None:
        self.mirror = CacheMirror()
        self.mirror.listeners.append(self)
        self._prompts: dict[int, list[bytes]] = {}  # The hashes of each routed prompt, by its choice's id.
        self._expected: Counter[bytes] = Counter()
        self._continuations: Counter[bytes] = Counter()  # How many prompts' matches have ended at a page.

    def match(self, hashes: list[bytes]) -> Match:
        pages = sum(1 for _ in takewhile(self._has, hashes))
        if not pages:
            return Match()
        return Match(pages, is_common=self._continuations[hashes[pages - 1]] >= COMMON_AFTER)

    def add_prompt(self, id: int, hashes: list[bytes]) -> None:
        """Record a prompt that was routed here, and count it as a continuation of its matched prefix."""
        if pages := self.match(hashes).pages:
            self._continuations[hashes[pages - 1]] += 1
        self._prompts[id] = hashes
        self._expected.update(hashes)

    def remove_prompt(self, id: int) -> None:
        """Expect nothing more of a choice that has ended or left. Its cached pages still count."""
        for hash in self._prompts.pop(id, ()):
            self._expected[hash] -= 1
            if not self._expected[hash]:
                del self._expected[hash]
                self._forget_if_gone(hash)

    def changed(self, mirror: CacheMirror, left: list[CachedPage], arrived: list[CachedPage]) -> None:
        for page in left:
            self._forget_if_gone(page.hash)

    def cleared(self, mirror: CacheMirror) -> None:
        self._continuations.clear()

    def _has(self, hash: bytes) -> bool:
        return hash in self.mirror.pages or hash in self._expected

    def _forget_if_gone(self, hash: bytes) -> None:
        if not self._has(hash):
            self._continuations.pop(hash, None)
