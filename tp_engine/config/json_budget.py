"""Refuses JSON that would cost far more memory and time than its length suggests, before it is parsed."""

import re
from collections.abc import Sequence
from itertools import chain, islice

from tp_engine.errors import InputError

# JSON may have this many arrays, objects and fractional numbers, or one for every 20 bytes if that is more.
MAX_COSTLY_VALUES = 400_000
BYTES_PER_COSTLY_VALUE = 20
# Skips strings and all else that is cheap, and captures the next costly value unless the text ends first.
NEXT_COSTLY_VALUE = re.compile(
    rb"""
    (?: "(?:[^"\\]++|\\.)*+"? | [^"\[{.eE]++ | (?<![0-9])[eE] )*+
    ( [\[{eE] | \.[0-9eE]* )?
    """,
    re.DOTALL | re.VERBOSE,
)


def check_costly_values(
    texts: Sequence[str | bytes | bytearray], subject: str, field: str | None = None
) -> None:
    """Raise InputError if the JSON texts together hold too many arrays, objects and fractional numbers.

    Parsing or copying JSON holds the GIL, and these values cost far more than others. `subject` names the
    texts in the error.
    """
    length = sum(map(len, texts))
    limit = max(MAX_COSTLY_VALUES, length // BYTES_PER_COSTLY_VALUE)
    if length <= 2 * limit:  # Each of them takes two bytes at least.
        return
    encoded = (text.encode(errors="replace") if isinstance(text, str) else text for text in texts)
    matches = chain.from_iterable(map(NEXT_COSTLY_VALUE.finditer, encoded))
    values = (match for match in matches if match[1])
    if next(islice(values, limit, None), None):
        raise InputError(f"{subject} has more than {limit:,} arrays, objects and fractional numbers.", field)
