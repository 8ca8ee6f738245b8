"""Writes a reply as JSON. A reply may hold an iterator in place of a list that can be long.

A small reply is written in one call. A large one is written in pieces, so that all of its objects never exist
at once, and so that other threads get the GIL between the pieces.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

ITEMS_IN_PIECE = 256

# In JSON's text: an escaped backslash or a whole surrogate pair, which are kept, or else half of a pair.
SURROGATE_ESCAPE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")

_encode = json.JSONEncoder(default=list).encode


def to_json(value: object) -> str:
    """Serialize to ASCII JSON. A lone surrogate becomes U+FFFD, because many clients refuse it."""
    text = _encode(value)
    return SURROGATE_ESCAPE.sub(lambda found: found[1] or r"\ufffd", text) if r"\ud" in text else text


class OneByOne(map):  # type: ignore[type-arg]
    """An iterator whose items may each be large, so that each is written in pieces too."""


def without_nan(value: Any) -> Any:
    """A copy with null for NaN and the infinities, which Python's parser reads but JSON does not have."""
    return json.loads(to_json(value), parse_constant=lambda _: None)


def json_pieces(value: object) -> Iterator[str]:
    """Serialize incrementally. The pieces concatenate to `to_json(value)`."""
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
