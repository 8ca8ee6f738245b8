"""A scanner for streamed text, whose methods are generators that yield when they need more input.

A parser built on it reads like one for a whole text, and cannot tell where the chunks were cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tp_engine.frontend.chat.tool_calls.formats import Piece, Slot

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

# The grammar is built from the next two as well, so they use only what Python and Rust read alike.
SPACE = re.compile(r"[ \t\r\n]*")
CALL_ID = re.compile(r"[A-Za-z0-9_]*")
SLOT_TEXT = {Slot.GAP: SPACE, Slot.NAME: re.compile(r"[\w.-]*"), Slot.ID: CALL_ID}


class EndOfText(Exception):
    """The text has ended, and a step needs more."""


class Checkpoint(NamedTuple):
    """A place in the text that a scanner can go back to."""

    depth: int  # How many earlier checkpoints are still open.
    offset: int
    first_piece: int  # Among the pieces that the scanner has kept.


class Scanner:
    """A cursor with backtracking. It keeps only the undecided text, so its work is linear in the length."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._length = 0  # The number of characters fed so far.
        self._is_closed = False
        self._checkpoints: list[Checkpoint] = []
        self._kept: list[str] = []  # What has been taken since the first of the checkpoints.

    @property
    def offset(self) -> int:
        """The number of characters consumed so far."""
        return self._length - len(self._text) + self._position

    @property
    def decided(self) -> int:
        """The number of characters consumed before the oldest open checkpoint, which cannot be rewound."""
        return self._checkpoints[0].offset if self._checkpoints else self.offset

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._length += len(text)
        self._is_closed = is_last

    def checkpoint(self) -> Checkpoint:
        """Remember this place, until `commit` or `rewind`. Those also close any later checkpoints."""
        self._checkpoints.append(Checkpoint(len(self._checkpoints), self.offset, len(self._kept)))
        return self._checkpoints[-1]

    def taken_since(self, place: Checkpoint) -> str:
        return "".join(self._kept[place.first_piece :])

    def commit(self, place: Checkpoint) -> None:
        del self._checkpoints[place.depth :]
        if not self._checkpoints:
            self._kept.clear()

    def rewind(self, place: Checkpoint) -> None:
        taken = self.taken_since(place)
        del self._kept[place.first_piece :]
        del self._checkpoints[place.depth :]
        if len(taken) <= self._position:
            self._position -= len(taken)
        else:
            self._text = taken + self._text[self._position :]
            self._position = 0

    def until(self, marks: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emit the text before the next of `marks`, then consume and return that mark.

        Text that could be the start of a mark is held back.
        """
        finder = _finder(marks)
        while True:
            found = finder.search(self._text, self._position)
            if found and found["mark"]:
                emit(self._take_to(found.start()))
                return self._take_to(found.end())
            decided = found.start() if found and not self._is_closed else len(self._text)
            emit(self._take_to(decided))
            yield from self._more()

    def rest(self, emit: Emit) -> Reading[None]:
        """Emit all the remaining text. This ends only by raising EndOfText."""
        while True:
            emit(self._take_to(len(self._text)))
            yield from self._more()

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take the longest run, perhaps empty, that a pattern such as `\\s*` matches."""
        run = []
        while True:
            found = characters.match(self._text, self._position)
            assert found is not None
            run.append(self._take_to(found.end()))
            if self._position < len(self._text):
                return "".join(run)
            yield from self._more()

    def sees(self, mark: str) -> Reading[bool]:
        """Whether `mark` comes next."""
        while True:
            ahead = self._text[self._position : self._position + len(mark)]
            if ahead == mark or not mark.startswith(ahead):
                return ahead == mark
            yield from self._more()

    def accept(self, mark: str) -> Reading[bool]:
        """Take `mark` if it comes next."""
        is_next = yield from self.sees(mark)
        if is_next:
            self._take_to(self._position + len(mark))
        return is_next

    def accept_any(self, marks: Iterable[str]) -> Reading[str | None]:
        """Take the first of `marks` that comes next, if one does."""
        for mark in marks:
            if (yield from self.accept(mark)):
                return mark
        return None

    def match(self, pieces: tuple[Piece, ...]) -> Reading[dict[Slot, str] | None]:
        """Consume a pattern, and return the text in each of its slots.

        On a mismatch this returns None, and the part that did match stays consumed.
        """
        slots = {}
        for piece in pieces:
            if isinstance(piece, Slot):
                slots[piece] = yield from self.run(SLOT_TEXT[piece])
            elif not (yield from self.accept(piece)):
                return None
        return slots

    def attempt(self, pieces: tuple[Piece, ...]) -> Reading[dict[Slot, str] | None]:
        """Like `match`, except that nothing is consumed on a mismatch."""
        place = self.checkpoint()
        slots = yield from self.match(pieces)
        if slots is None:
            self.rewind(place)
        else:
            self.commit(place)
        return slots

    def skip(self, pieces: tuple[Piece, ...]) -> Reading[bool]:
        """Consume a pattern if all of it comes next. Unlike `attempt`, this never raises EndOfText."""
        place = self.checkpoint()
        try:
            is_next = (yield from self.match(pieces)) is not None
        except EndOfText:
            is_next = False
        if is_next:
            self.commit(place)
        else:
            self.rewind(place)
        return is_next

    def _more(self) -> Reading[None]:
        if self._is_closed:
            raise EndOfText
        yield

    def _take_to(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        if self._checkpoints:
            self._kept.append(text)
        return text


@lru_cache(maxsize=256)
def _finder(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Return a regex that finds a mark, or the beginning of one at the end of the text."""
    whole = "|".join(map(re.escape, marks))
    beginnings = sorted({mark[:length] for mark in marks for length in range(1, len(mark))})
    begun = "|".join(map(re.escape, beginnings)) or "(?!)"
    initials = re.escape("".join(mark[0] for mark in marks))
    return re.compile(rf"(?=[{initials}])(?:(?P<mark>{whole})|(?:{begun})\Z)")
