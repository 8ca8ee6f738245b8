"""Prefix-aware routing: a request goes to the replica with its longest cached prefix, unless that is busy."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tp_engine.frontend.choice import Choice
from tp_engine.messages import Request

MAX_REMEMBERED_PAGES = 2**17  # For each replica, at about 100 bytes each.
# A conversation continues each of its prefixes once. One that has had this many continuations is common to
# many requests, as a system prompt is, and is worth computing on another replica too.
COMMON_AFTER = 2
OWN_PREFIX_SLACK = 8  # In sequences. See `is_much_busier`.


class Match(NamedTuple):
    """The longest prefix of a prompt that a replica has seen."""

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


def page_keys(request: Request, tokens: list[int], page_size: int) -> list[int]:
    """Return a chained prefix hash for each full page of `tokens`.

    A collision only misroutes a request, so Python's own hash is good enough.
    """
    span_hashes: defaultdict[int, list[bytes]] = defaultdict(list)  # By the page in which each begins.
    for span in request.spans:
        span_hashes[span.offset // page_size].append(span.content_hash)
    keys: list[int] = []
    key = hash(request.cache_salt)
    for end in range(page_size, len(tokens) + 1, page_size):
        key = hash((key, *tokens[end - page_size : end]))
        if len(keys) in span_hashes:
            key = hash((key, *span_hashes[len(keys)]))
        keys.append(key)
    return keys


class PrefixIndex:
    """The frontend's estimate of one replica's prefix cache: an LRU set of the page hashes sent to it.

    It holds as many pages as the replica's cache, up to a limit. With a capacity of 0 it costs nothing, which
    is how a single replica uses it.
    """

    def __init__(self, pages: int = 0, page_size: int = 1) -> None:
        self.capacity = min(pages, MAX_REMEMBERED_PAGES)
        self.page_size = page_size
        self._continuations: OrderedDict[int, int] = OrderedDict()  # A count by page hash, in LRU order.

    def keys_of(self, choice: Choice) -> list[int]:
        if not self.capacity:
            return []
        return page_keys(choice.request, choice.request.tokens + choice.output.token_ids, self.page_size)

    def match(self, keys: list[int]) -> Match:
        pages = 0
        while pages < len(keys) and keys[pages] in self._continuations:
            pages += 1
        if not pages:
            return Match()
        return Match(pages, is_common=self._continuations[keys[pages - 1]] >= COMMON_AFTER)

    def add_prompt(self, keys: list[int]) -> None:
        """Record a prompt that was routed here, and count it as a continuation of its matched prefix."""
        if pages := self.match(keys).pages:
            self._continuations[keys[pages - 1]] += 1
        self._touch(keys)

    def add_answer(self, choice: Choice) -> None:
        """Record a finished sequence, since the conversation's next prompt will begin with it."""
        if choice.output.token_ids:
            self._touch(self.keys_of(choice))

    def clear(self) -> None:
        self._continuations.clear()

    def _touch(self, keys: list[int]) -> None:
        for key in reversed(keys):  # As in the page pool, a prefix's end is forgotten before its start.
            self._continuations[key] = self._continuations.pop(key, 0)
        while len(self._continuations) > self.capacity:
            self._continuations.popitem(last=False)
