"""Check what a caller passes, and copy it into built-in types.

The copies hold no subclass, NumPy scalar or lone surrogate, and nothing that the caller can change later.
"""

import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tp_engine.errors import InputError

MAX_INT32 = 2**31 - 1

SURROGATE = re.compile("[\ud800-\udfff]")


def parse_bytes(size: str | int) -> int:
    """Read a size such as 24GiB, 4762MiB, 1.5GB or 1000000."""
    without_separators = re.sub(r"_|,(?=\d{3})", "", str(size))
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", without_separators.upper())
    if not match:
        raise InputError(f"{size!r:.60} is not a size. Write it like 24GiB, 500MB or 1000000.")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = " KMGT".index(prefix or " ")
    return int(float(number) * base**power)


def check_number(name: str, value: object, low: float, high: float = math.inf, whole: bool = False) -> None:
    """Refuse a value that is set but is not a finite number from `low` to `high`."""
    if value is None:
        return
    if isinstance(value, int | float) and not isinstance(value, bool):
        in_range = low <= value <= high and value != math.inf
        if in_range and (isinstance(value, int) or not whole):
            return
    kind = "an integer" if whole else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InputError(f"{name} must be {kind} {bounds}, not {_show(value)}.", name)


def plain_int(name: str, value: object, low: int, high: float = MAX_INT32) -> int:
    """Validate an integer in a range. A float such as 3.0 counts, since many JSON writers produce one."""
    number = _scalar(name, value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    check_number(name, number, low, high, whole=True)
    return int(number)


def plain_float(name: str, value: object, low: float, high: float) -> float:
    number = _scalar(name, value)
    check_number(name, number, low, high)
    return float(number)


def plain_bool(name: str, value: object) -> bool:
    switch = _scalar(name, value)
    if not isinstance(switch, bool):
        raise InputError(f"{name} must be true or false, not {_show(value)}.", name)
    return switch


def plain_str(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {_show(value)}.", name)
    try:
        return str.encode(value).decode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InputError(
            f"{name} is not valid Unicode: {half!a} is half of a surrogate pair.", name
        ) from error


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, such as half of a truncated emoji, with U+FFFD."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def plain_prompt(name: str, value: object) -> str:
    return plain_str(name, replace_surrogates(value) if isinstance(value, str) else value)


def plain_strings(name: str, values: object, most: int, longest: int) -> tuple[str, ...]:
    """Validate one string or a collection: at most `most` strings, of 1 to `longest` characters each."""
    items = [values] if isinstance(values, str) else values
    if isinstance(items, list | tuple | set | frozenset) and len(items) <= most:
        strings = tuple(plain_str(name, item) for item in items)
        if all(0 < len(string) <= longest for string in strings):
            return strings
    raise InputError(f"{name} must be up to {most} strings of 1 to {longest} characters.", name)


def plain_token_ids(name: str, values: Any) -> list[int]:
    """Copy token ids from a list, an array or a tensor. They are checked against the vocabulary later."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, Iterable) and hasattr(values, "__len__") and not isinstance(values, str | bytes):
        ids = list(values)
        if not set(map(type, ids)) <= {int}:
            ids = [_scalar(name, id) for id in ids]
        if set(map(type, ids)) <= {int} and not isinstance(values, Mapping):
            return ids
    raise InputError(f"{name} must be given as whole-number token ids.", name)


def plain_json(name: str, value: object, is_for_prompt: bool = False) -> Any:
    """A deep copy that holds only JSON's types. Half of a surrogate pair is refused, except in a prompt."""

    def unwrap(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"it holds {_show(item)}")

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=unwrap)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}.", name) from error
    return json.loads(replace_surrogates(text) if is_for_prompt else plain_str(name, text))


def plain_object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a JSON object or a dictionary, not {_show(value)}.", name)
    return dict(plain_json(name, value))


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into a copy of `base`, recursing into the objects that both have."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if is_nested else value
    return result


def _scalar(name: str, value: Any) -> Any:
    """The bool, int or float that a value stands for, or else the value as it is."""
    if value is None:
        raise InputError(f"{name} cannot be None.", name)
    if getattr(value, "ndim", None) == 0:  # A scalar of NumPy's or torch's.
        return value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _show(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:  # Python refuses to print the largest.
        return "one so large"
    return f"{value!r:.60}".encode(errors="backslashreplace").decode()
