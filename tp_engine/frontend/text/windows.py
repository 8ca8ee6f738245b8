"""Tokenizes a long text in overlapping windows, since `tokenizers` takes 150 bytes for each character.

Where a text is cut changes the tokens near the cut. So two windows are joined only in the middle of their
overlap, and only if both agree with the tokens that the overlap has by itself: the first window on its later
part, which has the same end, and the second on its earlier part, which has the same start.

BPE decides from the left, so this gives the whole text's tokens. Unigram scores a word as a whole, and in one
word that is longer than a window it may break a tie in another way.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenizers import Encoding

from tp_engine.errors import InputError

WINDOW_CHARACTERS = 2**17
OVERLAP_CHARACTERS = 2**11
MAX_WINDOW_CHARACTERS = 2**21
# In a run of one character, the overlap must start in step with the tokens, so several starts are tried.
MAX_SHIFT = 256
MIN_OVERLAP_TOKENS = 8


class Window(NamedTuple):
    """A stretch of a text, tokenized by itself."""

    start: int  # In characters of the whole text.
    encoding: Encoding
    kept: slice  # Its tokens that are the whole text's, and that no other window gives.


def windows_of(text: str, encode: Callable[[str], Encoding]) -> Iterator[Window]:
    """Yield windows whose kept tokens, concatenated, are the tokens of `encode(text)`."""
    start = 0
    first_kept = 0
    size = WINDOW_CHARACTERS
    encoding = encode(text[:size])
    while (end := start + size) < len(text):
        if joint := _find_joint(text, end, encoding.ids, encode):
            yield Window(start, encoding, slice(first_kept, len(encoding) - joint.tokens_after))
            start, encoding, first_kept = joint.start, joint.encoding, joint.tokens_before
            size = WINDOW_CHARACTERS
            continue
        size *= 2
        if size > MAX_WINDOW_CHARACTERS:
            raise InputError(
                f"prompt has over {MAX_WINDOW_CHARACTERS:,} characters with no break between tokens.",
                "prompt",
            )
        encoding = encode(text[start : start + size])
    yield Window(start, encoding, slice(first_kept, None))


class _Joint(NamedTuple):
    """The next window, and the point in the overlap at which it takes over."""

    start: int
    encoding: Encoding
    tokens_before: int  # The overlap's tokens before that point, and below, those after it.
    tokens_after: int


def _find_joint(text: str, end: int, ids: list[int], encode: Callable[[str], Encoding]) -> _Joint | None:
    """Find where the next window can take over from one that has `ids` and ends at character `end`."""
    for shift in range(MAX_SHIFT):
        start = end - OVERLAP_CHARACTERS - shift
        overlap = encode(text[start:end]).ids
        if len(overlap) < MIN_OVERLAP_TOKENS:
            return None
        compared = len(overlap) * 3 // 4
        if ids[-compared:] == overlap[-compared:]:
            following = encode(text[start : start + WINDOW_CHARACTERS])
            if following.ids[:compared] != overlap[:compared]:
                return None
            before = len(overlap) // 2
            return _Joint(start, following, before, len(overlap) - before)
    return None
