"""Grammar rules for a call's arguments in each notation. `arguments.py` reads the same notations."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from tp_engine.frontend.chat.tool_calls.formats import (
    GEMMA_QUOTE,
    MAX_SPACE_AFTER_CLOSE,
    Slot,
    Tags,
    bare_key_regex,
    can_be_bare,
    pieces_of,
)
from tp_engine.frontend.chat.tool_calls.scanner import SPACE
from tp_engine.frontend.chat.tools import find_argument_types
from tp_engine.structured_output.json_rules import COLON, COMMA, ESCAPE, JsonRules, MemberRule
from tp_engine.structured_output.lark import (
    ANY_BYTES,
    ANY_TEXT,
    COUNTER,
    GAP,
    MAX_UNLISTED_BEFORE_REQUIRED,
    Grammar,
    Members,
    quoted,
)
from tp_engine.structured_output.schemas import NUMBER_KEYWORDS, STRING_KEYWORDS, Plain, SchemaReader

# A call's arguments: for each text that they can begin with, an expression for the rest of them.
Arguments = dict[str, str]

# White space with no bound, for where the text is free anyway. It is what the parser skips.
ANY_SPACE = f"/{SPACE.pattern}/"
SPACE_AFTER_CLOSE = rf"/[ \t\r\n]{{0,{MAX_SPACE_AFTER_CLOSE}}}/"
MAX_RAW_MIN_LENGTH = 1000
BRACKETS = {"array": "[", "object": "{"}
# The keywords that constrain each type other than a string, beside `enum`.
KEYWORDS_BY_TYPE = {
    "boolean": (),
    "integer": tuple(NUMBER_KEYWORDS),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
# Python's strings may hold line breaks as they are, and a backslash before any character.
PYTHON_STRING = " | ".join(
    rf"/(?s:{q}([^{q}\\]|\\.)*{q}|{q}{{3}}({q}{{0,2}}([^{q}\\]|\\.))*{q}{{3}})/" for q in "'\""
)


class JsonArguments(JsonRules):
    """Rules for arguments written as JSON: `{"city": "Oslo", "days": 3}`."""

    def arguments(self) -> Arguments | None:
        """Return the rules for the arguments, or None if no arguments fit the schema."""
        root = self.root()
        return None if root is None else {"": root}


class _PythonValues(JsonArguments):
    """The base of the other notations, which accept values in JSON or Python, since models mix the two."""

    def spellings(self, scalar: Any) -> list[str]:
        if scalar is None or isinstance(scalar, str | bool):
            return [*super().spellings(scalar), quoted(repr(scalar))]
        return super().spellings(scalar)

    def string(self, plain: Plain) -> str:
        if plain.keys() & STRING_KEYWORDS:
            return super().string(plain)
        return self._grammar.terminal(PYTHON_STRING)

    def any_key(self) -> str:
        """Return a terminal for any key in double or single quotes.

        Most of Python's escapes are left out, since with them a listed key could pass for another.
        """
        return self._grammar.terminal(super().any_key(), r"/'([^'\\\x00-\x1F]|\\[\\ntr])*'/")

    def _root_members(
        self, member: MemberRule, spell: Callable[[str], list[str]], any_key: str
    ) -> list[Members]:
        """The members of each kind of object that the arguments can be."""
        objects = [plain for plain in self.reader.alternatives(self.reader.root) if "object" in plain["type"]]
        found = [self.members(plain, member, spell, any_key) for plain in objects]
        return [members for members in found if members is not None]

    def _bracketed(
        self, brackets: str, key_end: str, spell: Callable[[str], list[str]], any_key: str
    ) -> Arguments | None:
        """Arguments between two brackets, with commas between them and perhaps after the last."""

        def member(key: str, schema: Any) -> str | None:
            value = self.value(schema)
            return None if value is None else f"{key} {key_end} {value}"

        grammar = self._grammar
        kinds = [grammar.in_any_order(it, COMMA) or '""' for it in self._root_members(member, spell, any_key)]
        if not kinds:
            return None
        return {brackets[0]: f"{GAP} {grammar.rule(*kinds)} ({COMMA} | {GAP}) {quoted(brackets[1])}"}

    def _raw_lengths(self, plain: Plain) -> tuple[int, int | None]:
        """The bounds on the length of a string that has no escapes. Its other constraints cannot hold."""
        for keyword in ("pattern", "format"):
            if keyword in plain:
                self.reader.omit(f"a string's {keyword} in this model's notation")
        least = max(plain.get("minLength", 0), 0)
        most = plain.get("maxLength")
        if not least <= (least if most is None else most) < 2**31:
            self.reader.omit("a string's length")
            return 0, None
        if least > MAX_RAW_MIN_LENGTH:
            self.reader.omit(f"a minLength over {MAX_RAW_MIN_LENGTH} in this model's notation")
        return min(least, MAX_RAW_MIN_LENGTH), most

    def _raw_string(
        self, plain: Plain, ending: str, any_ending: str, padding: str = "", barred_starts: Sequence[str] = ()
    ) -> str:
        """One lexeme for a string that has no escapes, and its `ending`.

        The parser ends the string at the first match of `any_ending`, and takes `padding` off both sides.
        So neither may count towards a `minLength`. The string begins with none of `barred_starts`.
        """
        least, most = self._raw_lengths(plain)
        body = ANY_TEXT if most is None else f"{padding} /(?s:.){{0,{most}}}/ {padding}"
        barred = list(barred_starts)
        if least:
            barred.append(f"{padding} /(?s:.){{0,{least - 1}}}/ {padding} {any_ending}")
        exclusion = f" & ~(({' | '.join(barred)}) {ANY_BYTES})" if barred else ""
        return self._grammar.lazy(f"({body} {ending}){exclusion}")


def _bare_spellings(key: str, key_end: str) -> list[str]:
    return [f'{quoted(key)} " "?'] if can_be_bare(key, key_end) else []


def _any_bare_key(key_end: str) -> str:
    """Return a regex for any key without quotes.

    A space may follow the key. It is in the same lexeme, since more of the key could have followed it.
    """
    return f"/{bare_key_regex(key_end)} ?/"


class PythonRules(_PythonValues):
    """Rules for arguments written as a Python call: `(city='Oslo', days=3)`."""

    def arguments(self) -> Arguments | None:
        def spell(key: str) -> list[str]:
            return [*_bare_spellings(key, "="), *self.spellings(key)]

        any_key = self._grammar.terminal(_any_bare_key("="), self.any_key())
        return self._bracketed("()", '" "? "=" " "?', spell, any_key)


class GemmaRules(_PythonValues):
    """Rules for arguments in Gemma's notation: `{city:<|"|>Oslo<|"|>,days:3}`."""

    def arguments(self) -> Arguments | None:
        return self._bracketed("{}", COLON, self.key_spellings, self.any_key())

    def spellings(self, scalar: Any) -> list[str]:
        if isinstance(scalar, str) and GEMMA_QUOTE not in scalar:
            return [quoted(GEMMA_QUOTE + scalar + GEMMA_QUOTE), *super().spellings(scalar)]
        return super().spellings(scalar)

    def string(self, plain: Plain) -> str:
        quote = quoted(GEMMA_QUOTE)
        return self._grammar.rule(f"{quote} {self._raw_string(plain, quote, quote)}", super().string(plain))

    def key_spellings(self, key: str) -> list[str]:
        return [*_bare_spellings(key, ":"), *self.spellings(key)]

    def any_key(self) -> str:
        quote = quoted(GEMMA_QUOTE)
        in_quotes = f"{quote} ({ANY_TEXT} & ~({ANY_TEXT} {quote} {ANY_TEXT})) {quote}"
        return self._grammar.terminal(_any_bare_key(":"), in_quotes, super().any_key())


class _ValuesWithinRawText(_PythonValues):
    """Values between tags that the parser reads as raw text, because they might also have been strings.

    The parser ends that text at the first closing tag that `lead` or `end` follows, even within quotes, and
    would read the rest as more arguments. So no string or key in these values may hold such an ending.
    """

    def __init__(self, grammar: Grammar, reader: SchemaReader, size_limit: float, tags: Tags) -> None:
        super().__init__(grammar, reader.root, size_limit)
        self.reader = reader  # So that all the tool's omissions are in one place.
        self._close = tags.close
        self._any_ending = _any_ending(tags)

    def spellings(self, scalar: Any) -> list[str]:
        if isinstance(scalar, str) and self._close in scalar:
            self.reader.omit(f"a constant that holds {self._close} in a value that may also be a string")
        return super().spellings(scalar)

    def string(self, plain: Plain) -> str:
        least, most = self._raw_lengths(plain)
        if (least, most) == (0, None):
            return self._without_ending(super().string({}))
        count = f"{{{least},{'' if most is None else most}}}"
        return self._without_ending(rf'/"([^"\\\x00-\x1F]|{ESCAPE}){count}"/')

    def any_key(self) -> str:
        return self._without_ending(super().any_key())

    def _without_ending(self, terminal: str) -> str:
        return self._grammar.terminal(f"{terminal} & ~({ANY_TEXT} {self._any_ending} {ANY_BYTES})")


def _any_ending(tags: Tags) -> str:
    """An expression for whatever ends a value that the parser reads as raw text."""
    return f"{quoted(tags.close)} {SPACE_AFTER_CLOSE} ({quoted(tags.lead)} | {quoted(tags.end)})"


class TagRules(_PythonValues):
    """Rules for arguments between tags: `<parameter=city>Oslo</parameter></function>`.

    A value ends only with the mark after its closing tag: the `lead` of another argument, or the `end`. If
    the grammar barred the wrong one of these, the model's attempt at it would become part of its string.
    So both are always allowed, and a wrong one is taken back. An `end` that comes before a required argument
    must be followed by a `lead`, and a `lead` with no argument to give by a line break and the `end`.
    """

    def __init__(self, grammar: Grammar, schema: Any, size_limit: float, tags: Tags, is_strict: bool) -> None:
        super().__init__(grammar, schema, size_limit)
        self._is_strict = is_strict
        self._tags = tags

    def arguments(self) -> Arguments | None:
        tags = self._tags
        key_end = quoted(tags.key_end)
        any_key = self._grammar.terminal(rf"(/[^\n]*/ {key_end}) & ~({ANY_TEXT} {key_end} TEXT)")
        before_lead, before_end = (
            self._root_members(partial(self._member, mark), self._spell_key, any_key)
            for mark in (tags.lead, tags.end)
        )
        kinds = [self._in_any_order(*pair) for pair in zip(before_lead, before_end, strict=True)]
        if not kinds:
            return None
        return {mark: self._grammar.rule(*(kind[mark] for kind in kinds)) for mark in (tags.lead, tags.end)}

    def _spell_key(self, key: str) -> list[str]:
        if "\n" in key or self._tags.key_end in key:
            self.reader.omit(f"the key {key!r:.40} in this model's notation")
            key = ""
        return [quoted(key + self._tags.key_end)]

    def _in_any_order(self, before_lead: Members, before_end: Members) -> Arguments:
        """The rules for one kind of object, given its members as they are written before each mark.

        As in `Grammar.in_any_order`, a rule's parameter has a bit for each tracked member that has come.
        """
        grammar = self._grammar
        tags = self._tags
        after_lead = grammar.new_name()
        after_end = grammar.new_name()
        required = len(before_lead.required)
        is_complete = f"is_ones([0:{required}])" if required else "true"
        may_go_on = f"and(not({is_complete}), lt({COUNTER}, {MAX_UNLISTED_BEFORE_REQUIRED}))"

        steps = [f"{quoted(chr(10) + tags.end)} %if {is_complete}"]
        for members, then in ((before_lead, after_lead), (before_end, after_end)):
            for bit, member in enumerate([*members.required, *members.optional]):
                steps.append(f"{member} {then}::set_bit({bit}) %if bit_clear({bit})")
            if members.untracked:
                steps.append(f"{grammar.rule(*members.untracked)} {then}::_")
            if members.unlisted:
                steps.append(f"{members.unlisted} {then}::_ %if {is_complete}")
                steps.append(f"{members.unlisted} {then}::incr({COUNTER}) %if {may_go_on}")
        if len(steps) == 1:  # The function takes no arguments.
            return {tags.lead: quoted(f"\n{tags.end}"), tags.end: '""'}
        grammar.define(f"{after_lead}::_", *steps)
        grammar.define(
            f"{after_end}::_",
            f'"" %if {is_complete}',
            f"{GAP} {quoted(tags.lead)} {after_lead}::_ %if not({is_complete})",
        )
        return {tags.lead: f"{after_lead}::0x0", tags.end: f"{after_end}::0x0"}

    def _member(self, next_mark: str, key: str, schema: Any) -> str | None:
        """An argument, from its key to the mark that follows its closing tag."""
        grammar = self._grammar
        tags = self._tags
        padding = f"{quoted(tags.padding)}?" if tags.padding else ""
        ending = f"{quoted(tags.close)} {SPACE_AFTER_CLOSE} {quoted(next_mark)}"
        any_ending = _any_ending(tags)
        texts = []
        values = []
        is_any_text = False
        alternatives = self.reader.alternatives(schema)
        brackets = self._brackets_that_bind(alternatives)
        value_rules = self._value_rules(alternatives)
        for plain in alternatives:
            values += value_rules.options(plain | {"type": plain["type"] - {"string"}})
            if "string" not in plain["type"]:
                continue
            if "enum" not in plain:
                is_any_text |= self._raw_lengths(plain) == (0, None) and not brackets
                texts.append(self._raw_string(plain, ending, any_ending, padding, brackets))
            elif strings := [value for value in plain["enum"] if isinstance(value, str)]:
                choices = grammar.terminal(*map(quoted, strings))
                texts.append(grammar.terminal(f"{padding} {choices} {padding} {ending}"))
        options = []
        if texts:
            options.append(f"{pattern_rule(tags.after_key(tags.open))} {grammar.rule(*texts)}")
        if values and (tags.open_json or not is_any_text):  # Otherwise any text includes them.
            tag = pattern_rule(tags.after_key(tags.open_json or tags.open))
            options.append(f"{tag} {GAP} {grammar.rule(*values)} {GAP} {ending}")
        return f"{key} {grammar.rule(*options)}" if options else None

    def _value_rules(self, alternatives: list[Plain]) -> JsonRules:
        """The rules for those values of an argument that are not strings."""
        if not self._is_strict or self._tags.open_json:
            return self
        may_be_string = any("string" in plain["type"] for plain in alternatives)
        return self._within_raw_text if may_be_string or self._mixes_types_across_objects else self

    @cached_property
    def _within_raw_text(self) -> JsonRules:
        return _ValuesWithinRawText(self._grammar, self.reader, self._size_limit, self._tags)

    @cached_property
    def _mixes_types_across_objects(self) -> bool:
        """Whether a key may be a string in one kind of object, and an array or an object in another."""
        if len(self.reader.alternatives(self.reader.root)) < 2:
            return False
        listed, unlisted = find_argument_types(self.reader.root)
        return any("string" in types and types & BRACKETS.keys() for types in (*listed.values(), unlisted))

    def _brackets_that_bind(self, alternatives: list[Plain]) -> list[str]:
        """Return terminals for the brackets that may not begin a string, as they begin a constrained value.

        If a value may be any string, the parser still takes it for another allowed type that it spells. Only
        a strict tool is worth barring some strings to enforce that other type's schema.
        """
        has_free_string = any("string" in plain["type"] and "enum" not in plain for plain in alternatives)
        if self._tags.open_json or not has_free_string:
            return []
        constrained = {
            kind
            for plain in alternatives
            for kind in plain["type"] & KEYWORDS_BY_TYPE.keys()
            if plain.keys() & {"enum", *KEYWORDS_BY_TYPE[kind]}
        }
        if constrained - BRACKETS.keys() or (constrained and not self._is_strict):
            self.reader.omit("constraints on a value that may also be any string, in this model's notation")
        if not self._is_strict:
            return []
        return [f"{ANY_SPACE} {quoted(BRACKETS[kind])}" for kind in BRACKETS if kind in constrained]


def pattern_rule(pattern: str, slots: Mapping[Slot, str] | None = None) -> str:
    """Return a Lark expression for a pattern, given one for each of its slots. A gap defaults to `GAP`."""
    slots = {Slot.GAP: GAP, **(slots or {})}
    expressions: list[str] = []
    for piece in pieces_of(pattern):
        if isinstance(piece, str):
            # Cut as the rules for JSON cut it, or the longer lexeme would hide theirs.
            expressions += map(quoted, filter(None, re.split(r'("[\w.-]+")', piece)))
        else:
            expressions.append(slots[piece])
    return " ".join(expressions)
