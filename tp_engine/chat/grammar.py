"""The grammar of a whole reply: a free thought, and then an answer or calls that fit their schemas."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tp_engine.chat.formats import HARMONY_THINK, Notation, Slot, Tags, ToolFormat
from tp_engine.chat.harmony import messages_rule
from tp_engine.chat.json_rules import JsonRules, llguidance_objection, llguidance_rule
from tp_engine.chat.lark import ANY_TEXT, GAP, GAP_PATTERN, Grammar, quoted
from tp_engine.chat.notations import GemmaRules, PythonRules, TagRules, pattern_rule
from tp_engine.chat.reply import ReplyFormat
from tp_engine.errors import InputError

# Raises InputError for a grammar that cannot be used.
Check = Callable[[str], object]

# Characters of grammar after which a schema that is not strict is no longer enforced in depth. The later ones
# are tried if the grammar turns out too costly. With the last, any JSON object will do.
SIZE_LIMITS = (300_000, 30_000, 0)
# Until a call's name has come, the parser follows the schemas of all the functions at once.
MAX_PROPERTIES_BEFORE_NAME = 200
MAX_CALL_PATTERNS = 800  # Summed over the functions.
CALL_ID = "/[A-Za-z0-9]{1,12}/"
LINE_BREAKS = r"/\n{1,4}/?"
NOTATIONS = {Notation.JSON: JsonRules, Notation.GEMMA: GemmaRules, Notation.PYTHON: PythonRules}


class Schema(NamedTuple):
    """A JSON schema, and how much of it must be enforced."""

    definition: Any
    is_strict: bool
    field: str = "json_schema"  # The request's field that gave it.


def reply_grammar(
    reply: ReplyFormat,
    answer: Schema | str | None,
    tokens: Mapping[str, int],
    check: Check,
    on_omission: Callable[[str], object] = lambda _: None,
) -> str:
    """A checked grammar. `answer` is a schema or a Lark grammar; `tokens` are the marks that are tokens.

    `on_omission` gets a sentence for each schema that is not strict, and that is not enforced in full.
    """
    refused = None
    for size_limit in SIZE_LIMITS:
        rules = _ReplyRules(reply, Grammar(tokens), size_limit)
        text = rules.text(answer)
        if refused is not None and text == refused[0]:
            continue
        try:
            check(text)
        except InputError as error:
            refused = (text, error)
        else:
            for subject, omissions in rules.omissions.items():
                on_omission(f"{subject} is not strict, and this is not enforced: {'; '.join(omissions)}.")
            return text
    assert refused is not None
    raise refused[1]


class _ReplyRules:
    def __init__(self, reply: ReplyFormat, grammar: Grammar, size_limit: int) -> None:
        self._reply = reply
        self._grammar = grammar
        self._size_limit = size_limit
        self.omissions: dict[str, list[str]] = {}  # For each schema that is not strict, by its subject.
        self._any_values: dict[tuple[bool, Notation | Tags], str] = {}

    def text(self, answer: Schema | str | None) -> str:
        reply = self._reply
        answer_rule = None if answer is None or reply.must_call else self._answer(answer)
        if reply.thought is HARMONY_THINK:
            call = self._any_call if reply.functions else None
            final = None if reply.must_call else answer_rule or "TEXT?"
            return self._grammar.text(messages_rule(self._grammar, reply, final, call))
        options = [] if answer_rule is None else [answer_rule]
        if reply.functions and (reply.must_call or answer is not None):
            options.append(self._only_calls())
        elif reply.functions:
            options.append(self._text_and_calls())
        return self._grammar.text(f"{self._thought()} {self._grammar.rule(*options)}")

    def _thought(self) -> str:
        thought = self._reply.thought
        if thought is None or self._reply.starts_in_answer:
            return ""
        rest = f"{self._grammar.text_until(thought.close)} {LINE_BREAKS}"
        if self._reply.starts_in_thought:
            return rest
        return f"{LINE_BREAKS} ({self._grammar.literal(thought.open)} {rest})?"

    def _answer(self, answer: Schema | str) -> str:
        if isinstance(answer, str):
            return self._grammar.rule(f"%lark {{\n{answer}\n}}")
        return self._value(answer, Notation.JSON, "The schema")

    @property
    def _format(self) -> ToolFormat:
        assert self._reply.tools is not None
        return self._reply.tools

    def _only_calls(self) -> str:
        opener = self._grammar.rule(*(self._grammar.literal(mark) or '""' for mark in self._format.openers))
        section = f"{opener} {self._section()}"
        if self._reply.may_call_several and self._format.between is None:
            return f"{section} ({GAP} {section})*"
        return section

    def _text_and_calls(self) -> str:
        """Free text, in which an opener commits the model to valid calls."""
        grammar = self._grammar
        marks = [opener for opener in self._format.openers if opener]
        section = self._section()
        if "" in self._format.openers:
            return self._text_or_unmarked_calls(marks, section)
        marked = grammar.rule(*(f"{grammar.text_until(mark)} {section}" for mark in marks))
        if self._reply.may_call_several:
            return f"{marked}* TEXT?"
        return grammar.rule(marked, "TEXT?")

    def _text_or_unmarked_calls(self, marks: list[str], section: str) -> str:
        """With no opener, the model commits to a call by writing its lead and a function's name.

        The lexer is greedy, so each stretch of free text must end wherever a call could go on.
        """
        grammar = self._grammar
        spelled = [quoted(mark) for mark in marks if not grammar.has_token(mark)]
        opening = f"{GAP} ({grammar.terminal(*spelled)} {GAP})?" if spelled else GAP
        calls_by_lead: dict[str, list[str]] = defaultdict(list)
        for pattern in filter(_has_name_first, self._patterns):
            before, _, after = pattern.partition(Slot.NAME.value)
            lead = pattern_rule(grammar, (self._format.start + before).lstrip("~"), {})
            calls_by_lead[grammar.terminal(f"{opening} {lead}")] += self._calls(Slot.NAME.value + after)

        end_of_name = quoted("(" if self._format.arguments is Notation.PYTHON else '"')
        other_name = self._text_without(
            f"{grammar.terminal(*map(quoted, self._reply.functions))} {end_of_name}"
        )
        options = [
            f"{lead} ({grammar.rule(*calls)} {self._section_end()} | {other_name}?)"
            for lead, calls in calls_by_lead.items()
        ]
        beginnings = list(calls_by_lead)
        thought = self._reply.thought
        if thought is not None and not grammar.has_token(thought.open):
            beginnings.append(quoted(thought.open))
        text = self._text_without(grammar.terminal(*beginnings))
        # Only an opener that is a token counts after text. A lexeme for another would hide the leads.
        options += [f"{text}? {grammar.literal(mark)} {section}" for mark in marks if grammar.has_token(mark)]
        return grammar.rule(*options, f"{text}?")

    def _text_without(self, beginning: str) -> str:
        return self._grammar.terminal(f"TEXT & ~({beginning} {ANY_TEXT})")

    def _section(self) -> str:
        """All of a section that follows its opener."""
        start = pattern_rule(self._grammar, self._format.start, {})
        return self._grammar.rule(f"{start} {self._any_call} {self._section_end()}")

    def _section_end(self) -> str:
        end = pattern_rule(self._grammar, self._format.end, {})
        if self._format.between is None or not self._reply.may_call_several:
            return end
        return f"({pattern_rule(self._grammar, self._format.between, {})} {self._any_call})* {end}"

    @cached_property
    def _any_call(self) -> str:
        return self._grammar.rule(*(call for pattern in self._patterns for call in self._calls(pattern)))

    def _calls(self, pattern: str) -> list[str]:
        """An expression for each function's call in `pattern`."""
        return [
            pattern_rule(
                self._grammar,
                pattern.replace(Slot.NAME.value, name),
                {Slot.ARGUMENTS: arguments, Slot.ID: CALL_ID},
            )
            for name, arguments in self._arguments.items()
        ]

    @cached_property
    def _patterns(self) -> list[str]:
        """The ways to write a call, or the commonest of them if there are many functions."""
        functions = self._reply.functions.values()
        patterns = list(self._format.calls)
        listed = [function.schema.get("properties") for function in functions]
        if sum(1 + len(keys) for keys in listed if isinstance(keys, dict)) > MAX_PROPERTIES_BEFORE_NAME:
            patterns = list(filter(_has_name_first, patterns))
        return patterns[: MAX_CALL_PATTERNS // len(functions)]

    @cached_property
    def _arguments(self) -> dict[str, str]:
        """The rule for each function's arguments, by its name."""
        rules = {}
        for name, function in self._reply.functions.items():
            schema = Schema(function.schema, function.is_strict, "tools")
            rules[name] = self._value(schema, self._format.arguments, f"The tool {name}")
        return rules

    def _value(self, schema: Schema, notation: Notation | Tags, subject: str) -> str:
        anything = {"type": "object"} if _is_object(schema.definition) else True
        if not schema.is_strict:
            rules = self._rules(schema.definition, notation, self._size_limit)
            rule = None
            if self._grammar.size >= self._size_limit:
                rules.reader.omit("all of it, since the grammar would be too large")
            elif (rule := rules.root()) is None:
                rules.reader.omit("all of it, since no value fits it")
            if rules.reader.omissions:
                self.omissions[subject] = rules.reader.omissions
            return rule or self._any_value(anything, notation)
        rules = self._rules(schema.definition, notation, math.inf)
        rule = rules.root()
        problem = "no value fits it" if rule is None else next(iter(rules.reader.omissions), None)
        if rule is not None and problem:
            objection = llguidance_objection(schema.definition)
            if objection is None and notation is Notation.JSON:
                options = {"whitespace_pattern": GAP_PATTERN} | schema.definition.get("x-guidance", {})
                return self._grammar.rule(llguidance_rule(schema.definition | {"x-guidance": options}))
            problem = objection or f"there is no support for {problem}"
        if rule is None or problem:
            raise InputError(f"{subject} is strict, but cannot be enforced: {problem}.", schema.field)
        return rule

    def _any_value(self, schema: Any, notation: Notation | Tags) -> str:
        key = (schema is True, notation)
        if key not in self._any_values:
            rule = self._rules(schema, notation, math.inf).root()
            assert rule is not None
            self._any_values[key] = rule
        return self._any_values[key]

    def _rules(self, schema: Any, notation: Notation | Tags, size_limit: float) -> JsonRules:
        if isinstance(notation, Tags):
            return TagRules(self._grammar, schema, size_limit, notation)
        return NOTATIONS[notation](self._grammar, schema, size_limit)


def _has_name_first(pattern: str) -> bool:
    return pattern.index(Slot.NAME.value) < pattern.index(Slot.ARGUMENTS.value)


def _is_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"
