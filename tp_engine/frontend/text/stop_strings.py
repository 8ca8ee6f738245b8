"""Finds stop strings in a text that arrives in pieces, where special tokens may be hidden.

A stop string matches the text that is shown. It also matches where it spells the whole name of a hidden
token, so `<|im_start|>user` stops at that token and `user`, and `|` does not.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from tp_engine.frontend.text.tokenizer import Tokenizer

# A hidden token's name is put between two lone surrogates, which no decoded text holds.
OPEN = "\ud800"
CLOSE = "\ud801"
HIDDEN_NAME = re.compile(f"{OPEN}.*?{CLOSE}", re.DOTALL)


class Match(NamedTuple):
    """A stop string that has been found."""

    from_end: int  # Shown characters between the start of the match and the end of the text.
    stop: str


class StopStrings:
    """Holds back streamed text for as long as it could be the start of a stop string.

    Once `found` is set, no more text is released.
    """

    def __init__(self, stops: tuple[str, ...], tokenizer: Tokenizer, include_stop: bool) -> None:
        self.found: str | None = None
        self.are_ignored = False  # While this holds, a stop string may begin but does not end the text.
        self._include_stop = include_stop
        self._held = ""
        self._in_shown_text = _Search({stop: stop for stop in stops})
        self._with_hidden_tokens = _Search(_mark_special_tokens(stops, tokenizer))

    def push(self, text: str) -> str:
        """Add visible text, and return the text that is now safe to show."""
        if self.found is not None:
            return ""
        self._held += text
        return self._release(
            self._in_shown_text.push(text, self.are_ignored),
            self._with_hidden_tokens.push(text, self.are_ignored),
        )

    def push_hidden(self, name: str) -> str:
        """Add a skipped special token by its name, and return the text that is now safe to show."""
        marked = OPEN + name + CLOSE
        if self.found is not None or not self._with_hidden_tokens.mentions(marked):
            return ""
        return self._release(self._with_hidden_tokens.push(marked, self.are_ignored))

    def flush(self) -> str:
        """Return the text that is held back. No stop string will match across this point."""
        rest = self._held
        self._held = ""
        self._in_shown_text.tail = ""
        self._with_hidden_tokens.tail = ""
        return rest

    def _release(self, *matches: Match | None) -> str:
        text = self._held
        if any(matches):
            earliest = max(filter(None, matches), key=lambda match: match.from_end)
            self.found = earliest.stop
            self._held = ""
            before = text[: len(text) - earliest.from_end]
            return before + earliest.stop if self._include_stop else before
        undecided = max(len(self._in_shown_text.tail), _shown_length(self._with_hidden_tokens.tail))
        safe = len(text) - undecided
        self._held = text[safe:]
        return text[:safe]


class _Search:
    """An incremental search for several strings.

    `tail` is the longest suffix of the text so far that is a prefix of one of them.
    """

    def __init__(self, stops: Mapping[str, str]) -> None:
        self.tail = ""
        self._stops = stops  # From what to look for, to the stop string as it was given.
        self._initials = {sought[0] for sought in stops}

    def mentions(self, text: str) -> bool:
        return any(text in sought for sought in self._stops)

    def push(self, new_text: str, ignore_matches: bool) -> Match | None:
        if not self.tail and self._initials.isdisjoint(new_text):
            return None
        text = self.tail + new_text
        matches = [] if ignore_matches else list(self._new_matches(text))
        if matches:
            start, sought = min(matches)
            return Match(_shown_length(text[start:]), self._stops[sought])
        self.tail = self._longest_beginning(text)
        return None

    def _new_matches(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield the first position of each stop string that ends beyond `tail`."""
        for sought in self._stops:
            start = text.find(sought, max(0, len(self.tail) - len(sought) + 1))
            if start >= 0:
                yield start, sought

    def _longest_beginning(self, text: str) -> str:
        for start, letter in enumerate(text):
            if letter in self._initials and any(sought.startswith(text[start:]) for sought in self._stops):
                return text[start:]
        return ""


def _shown_length(text: str) -> int:
    return len(HIDDEN_NAME.sub("", text)) if OPEN in text else len(text)


@lru_cache(maxsize=16)  # The choices of a request share their stops.
def _mark_special_tokens(stops: tuple[str, ...], tokenizer: Tokenizer) -> dict[str, str]:
    """For each stop string that names a special token, map its form with OPEN and CLOSE to the original."""
    marked = {tokenizer.special_names.sub(f"{OPEN}\\g<0>{CLOSE}", stop): stop for stop in stops}
    return {sought: stop for sought, stop in marked.items() if sought != stop}
