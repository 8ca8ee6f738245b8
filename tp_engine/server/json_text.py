"""Writes a reply as JSON. A reply may hold an iterator in place of a list that can be long.

A small reply is written in one call. A large one is written in pieces, so that all of its objects never exist
at once, and so that other threads get Python's global lock between the pieces.
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

ITEMS_IN_PIECE = 256

# It writes only ASCII, so that a message can quote text that is not valid Unicode.
to_json = json.JSONEncoder(default=list).encode


class OneByOne(map):  # type: ignore[type-arg]
    """An iterator whose items may each be large, so that each is written in pieces too."""


def without_nan(value: Any) -> Any:
    """A copy with null for NaN and the infinities, which Python's parser reads but JSON does not have."""
    return json.loads(to_json(value), parse_constant=lambda _: None)


def json_pieces(value: object) -> Iterator[str]:
    """Pieces that join up to `to_json(value)`."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{to_json(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, OneByOne):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, list | Iterator):
        items = iter(value)
        separator = ""
        yield "["
        while run := list(islice(items, ITEMS_IN_PIECE)):
            yield separator + to_json(run)[1:-1]
            separator = ", "
        yield "]"
    else:
        yield to_json(value)
