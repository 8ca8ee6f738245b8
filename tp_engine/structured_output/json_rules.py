"""Turns a JSON schema into grammar rules that take an object's keys in any order.

llguidance's own translation fixes the order, and so changes answers that were valid. It is used for strings
and numbers with constraints, and for a strict schema that only it can enforce.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tp_engine.structured_output.lark import GAP, MAX_TRACKED_MEMBERS, Grammar, Members, quoted
from tp_engine.structured_output.schemas import (
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    Plain,
    SchemaReader,
    exactly,
    json_type,
    objects_in,
    property_schema,
    types_in,
)

HEX = "[0-9a-fA-F]"
# \u takes any code unit but half of a surrogate pair, or a whole pair.
ESCAPE = (
    rf'\\(["\\\/bfnrt]|u([0-9a-cA-Ce-fE-F]{HEX}{{3}}|[dD][0-7]{HEX}{{2}}'
    rf"|[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}}))"
)
STRING = rf'/"([^"\\\x00-\x1F]|{ESCAPE})*"/'
INTEGER = "/-?(0|[1-9][0-9]*)/"
NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
COMMA = f'" "? "," {GAP}'
COLON = f'" "? ":" {GAP}'
# A key of these characters has one spelling, unless it escapes printable ASCII, which nothing needs.
PLAIN_KEY = re.compile(r"[ !#-&(-.0-\[\]-~]*")
HAS_ESCAPED_ASCII = rf"/(?s:.*)\\u00([2-6]{HEX}|7[0-9a-eA-E])(?s:.*)/"
SHORT_ESCAPES = dict(zip("\"'\\/\b\f\n\r\t", "\"'\\/bfnrt", strict=True))
SCALAR_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}


class ExclusiveBound(NamedTuple):
    """The side of an exclusive bound on which the valid numbers lie, and the keywords that end that side."""

    direction: int
    opposites: tuple[str, str]


EXCLUSIVE_BOUNDS = {
    "exclusiveMinimum": ExclusiveBound(+1, ("maximum", "exclusiveMaximum")),
    "exclusiveMaximum": ExclusiveBound(-1, ("minimum", "exclusiveMinimum")),
}
NUDGE = 1e-9  # A bound that llguidance would let through moves inwards by this much.

MAX_DEPTH = 48
MAX_REQUIRED_KEYS = 2000  # In one object. llguidance's own translation takes time that grows as their square.
# A row of llguidance's Earley parser holds only so many items, and a member takes two or three.
MAX_KINDS_OF_PROPERTY = 500  # In one object.
MAX_MEMBERS_IN_UNION = 500
MAX_CONSTRAINED_SCALARS = 500  # Each takes a millisecond to check.
MAX_COUNT = 100_000  # Of an array's items.

# Writes an object's member, given a terminal for its key and the schema of its value. None if nothing fits.
MemberRule = Callable[[str, Any], str | None]


class JsonRules:
    """Translates one JSON schema to Lark rules. Subclasses write the same values in other notations."""

    def __init__(self, grammar: Grammar, schema: Any, size_limit: float) -> None:
        """Once the grammar is longer than `size_limit`, the values that remain may be anything."""
        self.reader = SchemaReader(schema)
        self._grammar = grammar
        self._size_limit = size_limit
        self._rules: dict[str, str | None] = {}  # By the schema's text.
        self._reused: set[str] = set()
        self._depth = 0
        self._constrained_scalars = 0

    def root(self) -> str | None:
        return self.value(self.reader.root)

    def value(self, schema: Any) -> str | None:
        """Return a rule for the values that fit `schema`, or None if there are none."""
        is_too_much = self._depth > MAX_DEPTH or (self._depth and self._grammar.size > self._size_limit)
        if is_too_much and schema is not True:
            self.reader.omit("a schema this large or this deep")
            schema = True
        key = json.dumps(_without_notes(schema), sort_keys=True)
        if key in self._rules:
            self._reused.add(key)
            return self._rules[key]
        name = self._grammar.new_name()
        self._rules[key] = name  # Before it is defined, for a schema that refers to itself.
        self._depth += 1
        options = [option for plain in self._alternatives(schema) for option in self.options(plain)]
        self._depth -= 1
        self._grammar.define(name, *options or ['"null"'])
        if not options:
            self._rules[key] = None
            if key in self._reused:  # Other rules already take its name for a rule that can be met.
                self.reader.omit("a part that refers to itself, and that no value fits")
        return self._rules[key]

    def _alternatives(self, schema: Any) -> list[Plain]:
        """Return the schema's alternatives, or only their types if the union is too broad.

        Until a key tells the objects of a union apart, the parser has to follow the members of them all.
        """
        alternatives = self.reader.alternatives(schema)
        if sum(map(_breadth, alternatives)) <= MAX_MEMBERS_IN_UNION:
            return alternatives
        self.reader.omit("a union of this many objects and arrays")
        return [{"type": frozenset().union(*map(types_in, alternatives))}]

    def options(self, plain: Plain) -> list[str]:
        """An expression for each kind of value that `plain` allows."""
        if "enum" in plain:
            return self._enum(plain)
        types = plain["type"]
        options: list[str | None] = []
        if "null" in types:
            options.append(self._grammar.terminal(*self.spellings(None)))
        if "boolean" in types:
            options.append(self._grammar.terminal(*self.spellings(True), *self.spellings(False)))
        if "integer" in types:
            options.append(self._number(plain))
        if "string" in types:
            options.append(self.string(plain))
        if "array" in types:
            options.append(self._array(plain))
        if "object" in types:
            options.append(self._object(plain))
        return [option for option in options if option is not None]

    # The methods that other notations override.

    def spellings(self, scalar: Any) -> list[str]:
        """The literals for a constant."""
        forms = {json.dumps(scalar, ensure_ascii=False), json.dumps(scalar)}
        return [quoted(form) for form in sorted(forms)]

    def strings(self, values: list[str]) -> str:
        return self._grammar.terminal(*(form for value in values for form in self.spellings(value)))

    def string(self, plain: Plain) -> str:
        return self._constrained("string", plain, STRING_KEYWORDS) or self._grammar.terminal(STRING)

    def key_spellings(self, key: str) -> list[str]:
        return self.spellings(key)

    def any_key(self) -> str:
        return self._grammar.terminal(STRING)

    # The methods that all notations share.

    def members(
        self, plain: Plain, member: MemberRule, spell: Callable[[str], list[str]], any_key: str
    ) -> Members | None:
        """An object's members, or None if a required one is impossible."""
        required = list(dict.fromkeys(plain.get("required", ())))
        keys = list(dict.fromkeys([*required, *plain.get("properties", ())]))
        if len(required) > MAX_TRACKED_MEMBERS:
            self.reader.omit(f"more than {MAX_TRACKED_MEMBERS} required properties")

        def terminal(keys: list[str]) -> str:
            return self._grammar.terminal(*(form for key in keys for form in spell(key)))

        tracked = [member(terminal([key]), property_schema(plain, key)) for key in keys[:MAX_TRACKED_MEMBERS]]
        if None in tracked[: len(required)]:
            return None
        groups = self._grouped(plain, keys[MAX_TRACKED_MEMBERS:])
        untracked = [member(terminal(group), schema) for group, schema in groups]
        unlisted = None
        if (additional := plain.get("additionalProperties", True)) is not False:
            other_key = self._other_key(any_key, keys, terminal(keys)) if keys else any_key
            unlisted = member(other_key, additional)
        return Members(
            required=list(filter(None, tracked[: len(required)])),
            optional=list(filter(None, tracked[len(required) :])),
            untracked=list(filter(None, untracked)),
            unlisted=unlisted,
        )

    def _other_key(self, any_key: str, keys: list[str], listed: str) -> str:
        """A terminal for a key that is none of `keys`, however it is spelled.

        Otherwise "\\u0061" would count as unlisted, and give the key "a" a value that its schema bars.
        """
        respelled = [_every_spelling(key) for key in keys if not PLAIN_KEY.fullmatch(key)]
        barred = self._grammar.terminal(listed, HAS_ESCAPED_ASCII, *respelled)
        return self._grammar.terminal(f"{any_key} & ~{barred}")

    def _grouped(self, plain: Plain, keys: list[str]) -> list[tuple[list[str], Any]]:
        """Group the keys that have the same schema, and return each group with its schema."""
        groups: dict[str, list[str]] = defaultdict(list)
        for key in keys:
            text = json.dumps(_without_notes(property_schema(plain, key)), sort_keys=True)
            if text not in groups and len(groups) >= MAX_KINDS_OF_PROPERTY:
                self.reader.omit(f"more than {MAX_KINDS_OF_PROPERTY} kinds of property in one object")
                text = "true"
            groups[text].append(key)
        return [(group, json.loads(text)) for text, group in groups.items()]

    def _object(self, plain: Plain) -> str | None:
        def member(key: str, schema: Any) -> str | None:
            value = self.value(schema)
            return None if value is None else f"{key} {COLON} {value}"

        members = self.members(plain, member, self.key_spellings, self.any_key())
        if members is None:
            return None
        return f'"{{" {GAP} {self._grammar.in_any_order(members, COMMA)} {GAP} "}}"'

    def _array(self, plain: Plain) -> str | None:
        least = max(plain.get("minItems", 0), 0)
        most = plain.get("maxItems")
        prefix = plain.get("prefixItems", [])[:most]
        if max(least, most or 0) > MAX_COUNT or len(prefix) > MAX_DEPTH:
            self.reader.omit("an array this long")
            return self._array({})
        leading = [self.value(schema) for schema in prefix]
        item = self.value(plain.get("items", True))
        if None in leading:
            leading = leading[: leading.index(None)]
            item = None
        if item is None:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            return None
        if not leading and most != 0:
            leading = [item]
        # Built from the end: each item is followed by the rest, and is optional once there are enough.
        rest = ""
        if most is None or most > len(leading):
            upper = "" if most is None else most - len(leading)
            rest = f"({COMMA} {item}){{{max(least - len(leading), 0)},{upper}}}"
        for index in reversed(range(len(leading))):
            rule = self._grammar.rule(f"{COMMA if index else ''} {leading[index]} {rest}")
            rest = rule if index < least else f"{rule}?"
        return f'"[" {GAP} {rest} {GAP} "]"'

    def _number(self, plain: Plain) -> str:
        kind, unconstrained = ("number", NUMBER) if "number" in plain["type"] else ("integer", INTEGER)
        for keyword, bound in _leaky_bounds([plain]):
            plain = plain | {keyword: bound + EXCLUSIVE_BOUNDS[keyword].direction * NUDGE}
        return self._constrained(kind, plain, NUMBER_KEYWORDS) or self._grammar.terminal(unconstrained)

    def _constrained(self, kind: str, plain: Plain, keywords: dict[str, Any]) -> str | None:
        """Return llguidance's rule for a scalar, with the constraints it supports, or None if none apply."""
        wanted = {keyword: plain[keyword] for keyword in keywords if keyword in plain}
        if not wanted:
            return None
        self._constrained_scalars += 1
        if self._constrained_scalars > MAX_CONSTRAINED_SCALARS:
            self.reader.omit(f"more than {MAX_CONSTRAINED_SCALARS} constrained strings and numbers")
            return None
        schema = {"type": kind, "x-guidance": SCALAR_OPTIONS}
        if llguidance_objection(schema | wanted) is None:
            return self._grammar.rule(llguidance_rule(schema | wanted))
        for keyword, value in wanted.items():
            if llguidance_objection(schema | {keyword: value}) is None:
                schema[keyword] = value
            else:
                self.reader.omit(f"{keyword} {value!r:.60}")
        return self._grammar.rule(llguidance_rule(schema)) if schema.keys() & wanted else None

    def _enum(self, plain: Plain) -> list[str]:
        if plain.keys() - {"type", "enum"}:
            self.reader.omit("other constraints beside enum or const")
        values = [value for value in plain["enum"] if json_type(value) in plain["type"]]
        options: list[str | None] = []
        if strings := [value for value in values if isinstance(value, str)]:
            options.append(self.strings(strings))
        if scalars := [value for value in values if not isinstance(value, str | list | dict)]:
            options.append(self._grammar.terminal(*(form for s in scalars for form in self.spellings(s))))
        options += [self._array(exactly(value)) for value in values if isinstance(value, list)]
        options += [self._object(exactly(value)) for value in values if isinstance(value, dict)]
        return [option for option in options if option is not None]


def _every_spelling(key: str) -> str:
    """A regex for a quoted key, in which each character may be written as it is or with any escape."""
    characters = []
    for character in key:
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        forms = [rf"\x{{{ord(character):x}}}", "".join(rf"\\u(?i:{unit})" for unit in units)]
        if character in SHORT_ESCAPES:
            forms.append(rf"\\\x{{{ord(SHORT_ESCAPES[character]):x}}}")
        characters.append(f"({'|'.join(forms)})")
    return f"""/["']{"".join(characters)}["']/"""


def _breadth(plain: Plain) -> int:
    """About how many members the parser expects at once, at the start of such a value."""
    if "enum" in plain:
        return sum(1 + len(value) for value in plain["enum"] if isinstance(value, dict | list))
    if plain["type"].isdisjoint({"object", "array"}):
        return 0
    return 1 + min(len(plain.get("properties", ())), MAX_TRACKED_MEMBERS)


def _without_notes(schema: Any) -> Any:
    """Drop annotations such as `description`, so that schemas which differ only in them share a rule."""
    if not isinstance(schema, dict):
        return schema
    notes = ("title", "description", "default", "examples")
    return {keyword: value for keyword, value in schema.items() if keyword not in notes} or True


def llguidance_rule(schema: Any) -> str:
    """Return a `%json` expression, which leaves the schema to llguidance's own translation."""
    if schema.get("type") not in ("string", "number", "integer"):
        # In an object, a listed key that is written with \u would pass for an unlisted one.
        options = schema.get("x-guidance", {}) | {"json_allowed_escapes": 'nrbtf\\"'}
        schema = schema | {"x-guidance": options}
    return f"%json {json.dumps(schema)}"


def llguidance_objection(schema: Any) -> str | None:
    """Return the reason why llguidance cannot enforce a schema, or None if it can."""
    from llguidance import LLMatcher

    if flaw := _llguidance_flaw(schema):
        return flaw
    problem = LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
    return problem.partition("\n")[0][:200] if problem else None


def _llguidance_flaw(schema: Any) -> str | None:
    """Find a part of a schema that llguidance would accept, but not enforce or take too long over."""
    parts = list(objects_in(schema))
    for part in parts:
        if part is schema.get("x-guidance") and (part.get("lenient") or part.get("coerce_one_of")):
            return "x-guidance asks for parts of it to be ignored"
        # It counts a key as often as it is written, so one key written twice would pass for two.
        required = part.get("required")
        sure_keys = max(1, len(required) if isinstance(required, list) else 0)
        if sure_keys > MAX_REQUIRED_KEYS:
            return f"an object may have {MAX_REQUIRED_KEYS:,} required keys at most"
        if any(least > sure_keys for least in _numbers([part], "minProperties")):
            return "minProperties may be at most 1, or the number of required keys"
    for keyword, bound in _leaky_bounds(parts):
        return f"{keyword} {bound} is within 1 of the opposite bound"
    return None


def _leaky_bounds(parts: list[Plain]) -> Iterator[tuple[str, float]]:
    """Yield the exclusive bounds that llguidance would treat as inclusive.

    That happens to an integer bound if the opposite bound has the same integer part.
    """
    for keyword, (direction, opposites) in EXCLUSIVE_BOUNDS.items():
        # Each fractional opposite bound, rounded to the whole number on the exclusive bound's side of it.
        at_risk = {direction * (direction * other // 1) for other in _numbers(parts, *opposites) if other % 1}
        yield from ((keyword, bound) for bound in _numbers(parts, keyword) if bound in at_risk)


def _numbers(parts: list[Plain], *keywords: str) -> list[float]:
    return [
        part[keyword] for part in parts for keyword in keywords if type(part.get(keyword)) in (int, float)
    ]
