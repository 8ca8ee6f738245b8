"""Writes tool calls as a model would, for the templates that cannot write them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tp_engine.frontend.chat.tool_calls.formats import GEMMA_QUOTE, Notation, Tags, ToolFormat, bare_key_regex


def write_calls(format: ToolFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    """Serialize tool calls as a model with this format would write them."""
    written = [
        _fill(
            format.calls[0],
            name=call["function"]["name"],
            id=str(number),
            arguments=_write_arguments(format.arguments, call["function"]["arguments"]),
        )
        for number, call in enumerate(calls)
    ]
    sections = written if format.between is None else [_fill(format.between).join(written)]
    return "\n".join(format.openers[0] + _fill(format.start) + text + _fill(format.end) for text in sections)


def _fill(pattern: str, **slots: str) -> str:
    return re.sub(r"\$(name|id|key|arguments)", lambda slot: slots[slot[1]], pattern.replace("~", ""))


def _write_arguments(style: Notation | Tags, arguments: dict[str, Any]) -> str:
    if isinstance(style, Tags):
        return "\n".join(_write_tag(style, key, value) for key, value in arguments.items())
    if style is Notation.PYTHON:
        return "(" + ", ".join(f"{_write_key(key, '=')}={to_json(it)}" for key, it in arguments.items()) + ")"
    return _write_gemma(arguments) if style is Notation.GEMMA else to_json(arguments)


def _write_tag(tags: Tags, key: str, value: Any) -> str:
    pattern, text = (
        (tags.open, value) if isinstance(value, str) else (tags.open_json or tags.open, to_json(value))
    )
    return _fill(pattern, key=key) + tags.padding + text + tags.padding + tags.close


def _write_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{_write_key(key, ':')}:{_write_gemma(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_write_gemma, value)) + "]"
    is_raw = isinstance(value, str) and GEMMA_QUOTE not in value
    return GEMMA_QUOTE + value + GEMMA_QUOTE if is_raw else to_json(value)


def _write_key(key: str, key_end: str) -> str:
    return key if re.fullmatch(bare_key_regex(key_end), key) else to_json(key)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
