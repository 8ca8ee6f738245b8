"""Which replica gets a request: the one that has most of its prompt cached, unless that is much busier."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tp_engine.frontend.choice import Choice
from tp_engine.messages import Request

MAX_REMEMBERED_PAGES = 2**17  # For each replica, at about 100 bytes each.
# A conversation continues each of its prefixes once. One that has had this many continuations is common to
# many requests, as a system prompt is, and is worth computing on another replica too.
COMMON_AFTER = 2
OWN_PREFIX_SLACK = 8  # Sequences.


class Match(NamedTuple):
    """The longest prefix of a prompt that a replica has seen."""

    pages: int = 0
    is_common: bool = False


class Offer(NamedTuple):
    """What a replica has to say for itself."""

    match: Match
    load: int  # Its open sequences.


def choose(offers: Sequence[Offer]) -> int:
    """The place of the best offer."""
    warmest = max(offers, key=lambda offer: (offer.match.pages, -offer.load))
    lightest = min(offers, key=lambda offer: (offer.load, -offer.match.pages))
    if warmest.match.is_common:
        is_too_busy = warmest.load > lightest.load + lightest.load // 4
    else:
        is_too_busy = is_much_busier(warmest.load, lightest.load)
    return offers.index(lightest if is_too_busy else warmest)


def is_much_busier(load: int, other_load: int) -> bool:
    """Whether that outweighs a prefix that only the busier replica has."""
    return load > 2 * other_load + OWN_PREFIX_SLACK


def page_keys(request: Request, tokens: list[int], page_size: int) -> list[int]:
    """One for each full page, which stands for all tokens up to its end. A collision costs only speed."""
    if request.embeddings is not None:
        return []
    keys = []
    key = hash(request.cache_salt)
    for end in range(page_size, len(tokens) + 1, page_size):
        key = hash((key, *tokens[end - page_size : end]))
        keys.append(key)
    return keys


class PrefixIndex:
    """The front's guess at one world's prefix cache: the pages that it was given last, as many as it holds.

    With no pages it remembers nothing and costs nothing, which suits a lone replica.
    """

    def __init__(self, pages: int = 0, page_size: int = 1) -> None:
        self.capacity = min(pages, MAX_REMEMBERED_PAGES)
        self.page_size = page_size
        self._continuations: OrderedDict[int, int] = OrderedDict()  # By key, least recently used first.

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
        if pages := self.match(keys).pages:
            self._continuations[keys[pages - 1]] += 1
        self._touch(keys)

    def add_answer(self, choice: Choice) -> None:
        """A conversation's next prompt begins with it."""
        if choice.output.token_ids:
            self._touch(self.keys_of(choice))

    def clear(self) -> None:
        self._continuations.clear()

    def _touch(self, keys: list[int]) -> None:
        for key in reversed(keys):  # As in the page pool, a prefix's end is forgotten before its start.
            self._continuations[key] = self._continuations.pop(key, 0)
        while len(self._continuations) > self.capacity:
            self._continuations.popitem(last=False)
