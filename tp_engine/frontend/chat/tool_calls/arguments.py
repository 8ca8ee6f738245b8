"""Reads a call's arguments in the model's notation, and emits them as JSON while they arrive.

`notations.py` has the grammar rules for the same notations.
"""

import json
import re
import sys
from collections.abc import Callable

from tp_engine.frontend.chat.tool_calls.formats import (
    CONSTANTS,
    GEMMA_QUOTE,
    MAX_SPACE_AFTER_CLOSE,
    WORD,
    Notation,
    Slot,
    Tags,
    pieces_of,
)
from tp_engine.frontend.chat.tool_calls.scanner import SPACE, Emit, Reading, Scanner
from tp_engine.structured_output.schemas import ALL_TYPES, json_type

# The JSON types that a function's schema allows for a key.
TypesOf = Callable[[str], frozenset[str]]

ONLY_STRING = frozenset({"string"})
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
PYTHON_QUOTES = ('"""', "'''", '"', "'")
PYTHON_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
ESCAPED_CHARACTERS = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
# Brackets in Gemma's and Python's notations, and JSON's for them.
OPENERS = {"{": "{", "(": "{", "[": "["}
CLOSERS = {"}": "}", ")": "}", "]": "]"}
KEY_ENDS = {"{": ":", "(": "="}  # By the bracket that the key is in.
BARE_WORD = re.compile(r"[^,)}\]]*")


def read_arguments(scanner: Scanner, style: Notation | Tags, types_of: TypesOf, emit: Emit) -> Reading[None]:
    """Read one call's arguments in the given notation, and emit them as JSON."""
    if isinstance(style, Tags):
        return _read_tags(scanner, style, types_of, emit)
    if style is Notation.JSON:
        return read_json(scanner, emit)
    return _read_literal(scanner, emit)


def read_json(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Read a JSON object, and emit it exactly as it is written."""
    depth = 0
    while True:
        mark = yield from scanner.until(('"', "{", "}"), emit)
        emit(mark)
        if mark == '"':
            yield from _read_quoted(scanner, mark, emit)
            continue
        depth += 1 if mark == "{" else -1
        if depth == 0:
            return


def _read_quoted(scanner: Scanner, quote: str, emit: Emit) -> Reading[None]:
    """Emit the rest of a string as it is written, with its closing quote."""
    mark = None
    while mark != quote:
        mark = yield from scanner.until((quote, f"\\{quote[0]}", "\\\\"), emit)
        emit(mark)


# Gemma's and Python's notations. Models mix them with JSON, so one reader takes all three.


def _read_literal(scanner: Scanner, emit: Emit) -> Reading[None]:
    """Read a bracketed value in JSON, Gemma's or Python's notation, and emit it as JSON."""
    brackets: list[str] = []
    while True:
        # Here a value comes next.
        yield from scanner.run(SPACE)
        separator = ", "
        if opener := (yield from scanner.accept_any(OPENERS)):
            emit(OPENERS[opener])
            brackets.append(opener)
            separator = ""
        elif not (yield from _read_string(scanner, emit)):
            emit(_typed((yield from scanner.run(BARE_WORD)).strip(), ALL_TYPES))

        while closer := (yield from _read_closer(scanner)):
            emit(CLOSERS[closer])
            brackets.pop()
            separator = ", "
            if not brackets:
                return
        emit(separator)
        if brackets[-1] in KEY_ENDS:
            yield from _read_key(scanner, KEY_ENDS[brackets[-1]], emit)


def _read_closer(scanner: Scanner) -> Reading[str | None]:
    """Take any comma, and then a closing bracket if one comes next."""
    yield from scanner.attempt((Slot.GAP, ","))
    yield from scanner.run(SPACE)
    return (yield from scanner.accept_any(CLOSERS))


def _read_key(scanner: Scanner, key_end: str, emit: Emit) -> Reading[None]:
    is_quoted = yield from _read_string(scanner, emit)
    bare_key: list[str] = []
    yield from scanner.until((key_end,), bare_key.append)
    while not (is_quoted or (yield from _may_see_value(scanner))):  # As in xml:lang.
        bare_key.append(key_end)
        yield from scanner.until((key_end,), bare_key.append)
    if not is_quoted:
        emit(_quoted("".join(bare_key).rstrip(" ")))
    emit(": ")


def _may_see_value(scanner: Scanner) -> Reading[bool]:
    start = scanner.checkpoint()
    word = yield from scanner.run(WORD)
    scanner.rewind(start)
    return not word or word in CONSTANTS


def _read_string(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Read a string if one comes next, and say whether it did."""
    quote = yield from scanner.accept_any((GEMMA_QUOTE, *PYTHON_QUOTES))
    if quote == GEMMA_QUOTE:
        emit('"')
        yield from scanner.until((quote,), lambda text: emit(_escaped(text)))
        emit('"')
    elif quote:
        written = [quote]
        yield from _read_quoted(scanner, quote, written.append)
        emit(_python_string_as_json("".join(written), quote))
    return quote is not None


def _python_string_as_json(written: str, quote: str) -> str:
    if _json_type_of(written) == "string":
        return written
    return json.dumps(PYTHON_ESCAPE.sub(_unescaped, written[len(quote) : -len(quote)]))


def _unescaped(escape: re.Match[str]) -> str:
    """As in Python, an escape that means nothing keeps its backslash."""
    code = escape[1]
    if len(code) > 1 and int(code[1:], 16) <= sys.maxunicode:
        return chr(int(code[1:], 16))
    return ESCAPED_CHARACTERS.get(code, escape[0])


# Arguments between tags.


def _read_tags(scanner: Scanner, tags: Tags, types_of: TypesOf, emit: Emit) -> Reading[None]:
    """Read arguments written between tags, and the `end` mark after them. See `TagRules` for the format."""
    separator = ""
    emit("{")
    mark = yield from scanner.accept_any((tags.lead, tags.end))
    while mark == tags.lead or (yield from scanner.skip((Slot.GAP, tags.lead))):
        if (yield from scanner.accept(f"\n{tags.end}")):
            break
        key, types = yield from _read_opening_tag(scanner, tags, types_of)
        emit(f"{separator}{_quoted(key)}: ")
        separator = ", "
        mark = yield from _read_tag_value(scanner, tags, types, emit)
    emit("}")


def _read_opening_tag(scanner: Scanner, tags: Tags, types_of: TypesOf) -> Reading[tuple[str, frozenset[str]]]:
    """Read the rest of an opening tag, and return the argument's key and the types its value may have."""
    pieces: list[str] = []
    yield from scanner.until((tags.key_end,), pieces.append)
    key = "".join(pieces)
    if tags.open_json and (yield from scanner.attempt(pieces_of(tags.after_key(tags.open_json)))) is not None:
        return key, ALL_TYPES - ONLY_STRING
    yield from scanner.attempt(pieces_of(tags.after_key(tags.open)))
    return key, ONLY_STRING if tags.open_json else types_of(key)


def _read_tag_value(scanner: Scanner, tags: Tags, types: frozenset[str], emit: Emit) -> Reading[str]:
    """Read a value and its closing tag, and return the next mark: `tags.lead` or `tags.end`."""
    yield from scanner.accept(tags.padding)
    if types == ONLY_STRING:
        emit('"')
        mark = yield from _read_raw_text(scanner, tags, lambda text: emit(_escaped(text)))
        emit('"')
        return mark
    if "string" not in types and (yield from _sees_bracket(scanner)):
        # Its strings have quotes, so they may hold any tag.
        yield from _read_literal(scanner, emit)
        return (yield from _read_raw_text(scanner, tags, lambda _: None))
    pieces: list[str] = []
    mark = yield from _read_raw_text(scanner, tags, pieces.append)
    emit(_typed("".join(pieces), types))
    return mark


def _sees_bracket(scanner: Scanner) -> Reading[bool]:
    yield from scanner.run(SPACE)
    return (yield from scanner.sees("[")) or (yield from scanner.sees("{"))


def _read_raw_text(scanner: Scanner, tags: Tags, emit: Emit) -> Reading[str]:
    """Emit the text up to the first closing tag that `lead` or `end` follows, and return that mark."""
    while True:
        close = yield from scanner.until((tags.padding + tags.close, tags.close), emit)
        after_close = scanner.checkpoint()
        space = yield from scanner.run(SPACE)
        mark = yield from scanner.accept_any((tags.lead, tags.end))
        if mark and len(space) <= MAX_SPACE_AFTER_CLOSE:
            scanner.commit(after_close)
            return mark
        scanner.rewind(after_close)
        emit(close)


def _typed(text: str, types: frozenset[str]) -> str:
    """Return as JSON the value that `text` spells if it has one of `types`, and otherwise the text itself."""
    spelled = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    return spelled if _json_type_of(spelled) in types - ONLY_STRING else _quoted(text)


def _json_type_of(text: str) -> str | None:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json_type(json.loads(text, parse_constant=refuse))
    except (ValueError, RecursionError):
        return None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    """Escape text for use inside a JSON string."""
    return _quoted(text)[1:-1]
