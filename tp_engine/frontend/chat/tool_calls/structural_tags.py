"""Turns a structural tag into grammar rules.

A structural tag is XGrammar's description of an output that mixes free text with constrained parts, and vLLM
takes it as it is. It is a tree of formats, or in the older shape a list of `structures` and their `triggers`.

llguidance's lexer must know what ends a stretch of free text. So each format is translated together with what
follows it, which is given as the literal texts that can come next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tp_engine.errors import InputError
from tp_engine.structured_output.lark import ANY_BYTES, ANY_TEXT, Grammar, quoted

FIELD = "structured_outputs"
MAX_REPEATS = 100_000
# The keys of a format under which it has text that the output may hold.
LITERAL_KEYS = ("value", "begin", "end", "separator", "token", "triggers", "trigger_tokens", "rules")
SCHEMA_KEYS = ("schema", "json_schema")


class StructuralTag(NamedTuple):
    """A request's structural tag, with what is needed to read it."""

    definition: Mapping[str, Any]
    added_tokens: Mapping[int, str]  # By id.
    as_lark: Callable[[str], str]  # Converts a grammar in GBNF.

    def literals(self) -> str:
        """All the text that the tag spells out, in which to look for marks."""
        return "\n".join(self._literals(self.definition, is_literal=False))

    def _literals(self, value: Any, is_literal: bool) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                if key not in SCHEMA_KEYS:
                    yield from self._literals(item, key in LITERAL_KEYS)
        elif isinstance(value, list):
            for item in value:
                yield from self._literals(item, is_literal)
        elif is_literal:
            yield self.added_tokens.get(value, "") if isinstance(value, int) else str(value)


class Way(NamedTuple):
    """One way to continue the output: a literal, perhaps empty, and a Lark expression for the rest."""

    literal: str
    rest: str


END_OF_OUTPUT = [Way("", "")]
UNKNOWN = [Way("", '""')]  # Something follows, but no literal marks its start.


class StructuralTagRules:
    """Translates one structural tag. Its methods take `then`, the continuations after their format."""

    def __init__(self, grammar: Grammar, tag: StructuralTag, json_rule: Callable[[Any], str]) -> None:
        """`json_rule` gives the rule for a JSON schema."""
        self._grammar = grammar
        self._tag = tag
        self._json_rule = json_rule

    def root(self) -> str:
        match self._tag.definition:
            case {"structures": [*structures], "triggers": triggers}:
                tags = list(map(_tag_of_structure, structures))
                format = {"type": "triggered_tags", "triggers": triggers, "tags": tags}
            case {"format": format}:
                pass
            case _:
                raise _refusal("needs a format, or else structures and triggers")
        return self._rule(self._ways(format, END_OF_OUTPUT))

    def _rule(self, ways: list[Way]) -> str:
        options = [f"{quoted(literal) if literal else ''} {rest}".strip() or '""' for literal, rest in ways]
        return self._grammar.rule(*options)

    def _ways(self, format: Any, then: list[Way]) -> list[Way]:
        """Return the continuations that write `format` and then one of `then`."""
        match format:
            case {"type": "sequence", "elements": [*elements]}:
                for element in reversed(elements):
                    then = self._ways(element, then)
                return then
            case {"type": "or", "elements": [_, *_] as elements}:
                return [way for element in elements for way in self._ways(element, then)]
            case {"type": "optional", "content": content}:
                return [*self._ways(content, then), *then]
            case {"type": "star" | "plus" as kind, "content": content}:
                return self._repeated(self._ways(content, UNKNOWN), int(kind == "plus"), -1, then)
            case {"type": "repeat", "content": content, "min": int(least), "max": int(most)}:
                return self._repeated(self._ways(content, UNKNOWN), least, most, then)
            case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str(separator)}:
                return self._separated_tags(format, tags, separator, then)
            case {"type": "triggered_tags" | "token_triggered_tags", "tags": [_, *_] as tags}:
                return self._triggered_tags(format, tags, then)
            case {"type": "dispatch" | "token_dispatch", "rules": [*rules]} if all(map(_is_pair, rules)):
                triggered = [(self._text_of(trigger), content) for trigger, content in rules]
                return self._dispatch(triggered, self._excludes(format), format.get("loop", True), then)
            case {"begin": begin, "content": content, "end": end} if format.get("type", "tag") == "tag":
                ends = end if isinstance(end, list) and end else [end]
                after_content = [way for end in ends for way in self._literal(self._text_of(end), then)]
                return self._literal(self._text_of(begin), self._ways(content, after_content))
        return self._leaf(format, then)

    def _leaf(self, format: Any, then: list[Way]) -> list[Way]:
        """As `_ways`, for the formats that hold no others."""
        match format:
            case {"type": "const_string", "value": str(text)}:
                return self._literal(text, then)
            case {"type": "token"}:
                return self._literal(self._text_of(format), then)
            case {"type": "any_text" | "any_tokens"}:
                _refuse_settings(format, max_tokens=None)
                return self._text(self._body(self._excludes(format), format.get("max_chars")), then)
            case {"type": "regex", "pattern": str(pattern)}:
                return self._regex(pattern, then)
            case {"type": "json_schema", "json_schema": dict() | bool() as schema}:
                _refuse_settings(format, style="json", excludes=[])
                return [Way("", f"{self._json_rule({} if schema is True else schema)} {self._rule(then)}")]
            case {"type": "grammar", "grammar": str(text)}:
                nested = self._grammar.rule(f"%lark {{\n{self._tag.as_lark(text)}\n}}")
                return [Way("", f"{nested} {self._rule(then)}")]
            case {"type": "exclude_token" | "qwen_xml_parameter" as kind}:
                raise _refusal(f"has a format of the type {kind}, which is not supported")
        raise _refusal(f"has a format whose type is unknown, or whose fields are wrong: {format!r:.120}")

    def _literal(self, text: str, then: list[Way]) -> list[Way]:
        return [Way(text, self._rule(then))] if text else then

    def _repeated(self, once: list[Way], least: int, most: int, then: list[Way]) -> list[Way]:
        """Repeat `once` from `least` to `most` times. `most` is -1 if there is no limit."""
        if not 0 <= least <= (MAX_REPEATS if most == -1 else most) <= MAX_REPEATS:
            raise _refusal(f"has a repeat whose min and max are not in order, or are over {MAX_REPEATS:,}")
        if most == 0:
            return then
        bounds = f"{max(least - 1, 0)},{'' if most == -1 else most - 1}"
        more = "" if most == 1 else f"{self._rule(once)}{{{bounds}}}"
        ways = [Way(literal, f"{rest} {more} {self._rule(then)}") for literal, rest in once]
        return ways if least else [*ways, *then]

    def _separated_tags(
        self, format: Mapping[str, Any], tags: Sequence[Any], separator: str, then: list[Way]
    ) -> list[Way]:
        once = self._ways({"type": "or", "elements": tags}, UNKNOWN)
        most = 0 if format.get("stop_after_first") else -1
        after_first = self._rule(self._repeated(self._literal(separator, once), 0, most, then))
        ways = [Way(literal, f"{rest} {after_first}") for literal, rest in once]
        return ways if format.get("at_least_one") else [*ways, *then]

    def _triggered_tags(self, format: Mapping[str, Any], tags: Sequence[Any], then: list[Way]) -> list[Way]:
        triggers = self._texts_of(format.get("triggers", format.get("trigger_tokens")))
        triggered = []
        for tag in tags:
            begin = self._text_of(tag.get("begin") if isinstance(tag, dict) else tag)
            own = [trigger for trigger in triggers if begin.startswith(trigger)]
            if len(own) != 1 or not isinstance(tag, dict):
                raise _refusal(f"needs exactly one trigger that the tag {begin!r:.60} begins with")
            triggered.append((own[0], tag | {"begin": begin.removeprefix(own[0])}))
        unused = set(triggers) - {trigger for trigger, _ in triggered}
        excludes = [*self._excludes(format), *sorted(unused)]
        loops = not format.get("stop_after_first")
        if not format.get("at_least_one"):
            return self._dispatch(triggered, excludes, loops, then)
        # The first tag has no text before it.
        after_first = self._dispatch(triggered, excludes, loops, then) if loops else then
        return self._ways({"type": "or", "elements": tags}, after_first)

    def _dispatch(
        self, triggered: list[tuple[str, Any]], excludes: list[str], loops: bool, then: list[Way]
    ) -> list[Way]:
        """Free text, in which each trigger is followed by one of its formats."""
        body = self._body(excludes, most=None)
        if not triggered:
            return self._text(body, then)
        if not all(trigger for trigger, _ in triggered):
            raise _refusal("has an empty trigger")
        after = UNKNOWN if loops else then
        ways = [Way(trigger, self._rule(self._ways(format, after))) for trigger, format in triggered]
        if not loops:
            return self._text(body, [*ways, *then])
        return [Way("", f"{self._rule(self._text(body, ways))}* {self._rule(self._text(body, then))}")]

    def _body(self, excludes: list[str], most: object) -> str:
        """A terminal for free text that holds none of `excludes`, and has at most `most` characters."""
        if most is not None and not (isinstance(most, int) and 0 <= most < 2**31):
            raise _refusal("has a max_chars that is not a count")
        body = ANY_TEXT if most is None else f"/(?s:.){{0,{most}}}/"
        if barred := [quoted(text) for text in excludes if text]:
            return self._grammar.terminal(f"{body} & ~({ANY_TEXT} ({' | '.join(barred)}) {ANY_BYTES})")
        return body

    def _text(self, body: str, then: list[Way]) -> list[Way]:
        """Free text, up to the first place where one of the literals that may follow it does."""
        if any(rest and not literal for literal, rest in then):
            raise _refusal(
                "has free text whose end nothing marks. A constant string, a tag's begin or end, or the end "
                "of the output must follow it"
            )
        return self._up_to_literals(body, then)

    def _regex(self, pattern: str, then: list[Way]) -> list[Way]:
        from llguidance import regex_to_lark

        return self._up_to_literals(f"/{regex_to_lark(pattern, '')}/", then)

    def _up_to_literals(self, terminal: str, then: list[Way]) -> list[Way]:
        grammar = self._grammar
        return [
            Way("", f"{grammar.text_until(literal, terminal) if literal else terminal} {rest}")
            for literal, rest in then
        ]

    def _excludes(self, format: Mapping[str, Any]) -> list[str]:
        return self._texts_of(format.get("excludes") or format.get("exclude_tokens") or [])

    def _texts_of(self, given: Any) -> list[str]:
        if not isinstance(given, list):
            raise _refusal(f"has {given!r:.60} where a list of strings is needed")
        return list(map(self._text_of, given))

    def _text_of(self, given: Any) -> str:
        """Return the text of a string or an added token, since a reply's grammar reads tokens as text."""
        match given:
            case str():
                return given
            case {"type": "token", "token": token}:
                return self._text_of(token)
            case int() if given in self._tag.added_tokens:
                return self._tag.added_tokens[given]
        raise _refusal(f"has {given!r:.60} where a string, or the id of an added token, is needed")


def _tag_of_structure(structure: Any) -> dict[str, Any]:
    """Convert an entry of the legacy `structures` list to a tag of the current format."""
    if not isinstance(structure, dict):
        raise _refusal("has a structure that is not an object")
    content = {"type": "json_schema", "json_schema": structure.get("schema") or True}
    return {"begin": structure.get("begin"), "content": content, "end": structure.get("end")}


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _refuse_settings(format: Mapping[str, Any], **supported: Any) -> None:
    for name, value in supported.items():
        if format.get(name) not in (None, value):
            raise _refusal(f"has a format whose {name} is {format[name]!r:.60}, which is not supported")


def _refusal(problem: str) -> InputError:
    return InputError(f"The structural tag {problem}.", FIELD)
