"""Builds the grammar of a whole reply: free reasoning, then an answer or tool calls that fit their schemas.

It describes the text that the parser reads, in which a mark is the same whether the model wrote its token or
spelled it out. llguidance's lexer never backtracks: it runs every lexeme that may come next, and takes the
longest, or the first lazy one that matches. So a stretch of free text is one lazy lexeme up to a mark, and a
call that might also be prose is recognized by one lazy lexeme for its whole head.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tp_engine.errors import InputError
from tp_engine.frontend.chat.reply import Opening, ReplyFormat
from tp_engine.frontend.chat.tool_calls.formats import (
    HARMONY_THINK,
    Notation,
    Slot,
    Tags,
    ToolFormat,
    has_name_first,
    pattern_of,
    pieces_of,
)
from tp_engine.frontend.chat.tool_calls.harmony import messages_rule
from tp_engine.frontend.chat.tool_calls.notations import (
    ANY_SPACE,
    Arguments,
    GemmaRules,
    JsonArguments,
    PythonRules,
    TagRules,
    pattern_rule,
)
from tp_engine.frontend.chat.tool_calls.scanner import CALL_ID
from tp_engine.frontend.chat.tool_calls.structural_tags import FIELD, StructuralTag, StructuralTagRules
from tp_engine.structured_output.json_rules import llguidance_objection, llguidance_rule
from tp_engine.structured_output.lark import ANY_BYTES, ANY_TEXT, GAP, GAP_PATTERN, Grammar, quoted
from tp_engine.structured_output.mask_process import Header, ReasoningBudget

# Raises InputError for a grammar that cannot be used.
Check = Callable[[str], object]

# Characters of grammar after which a schema that is not strict is no longer enforced in depth. The later ones
# are tried if the grammar turns out too costly. With the last, any JSON object will do.
SIZE_LIMITS = (300_000, 30_000, 0)
SHORT_CALL_ID = "/[A-Za-z0-9]{1,12}/"
LINE_BREAKS = r"/\n{1,4}/?"
NOTATIONS = {Notation.JSON: JsonArguments, Notation.GEMMA: GemmaRules, Notation.PYTHON: PythonRules}
# The keys under which a call that is written as a JSON object has its arguments.
ARGUMENTS_KEYS = ("arguments", "parameters")
ANSWER_SUBJECT = "The schema"  # A sentence about the answer's schema begins with this.


class Schema(NamedTuple):
    """A JSON schema, and how much of it must be enforced."""

    definition: Any
    is_strict: bool
    field: str = "json_schema"  # The request's field that gave it.


# The constraint on an answer. A string is a grammar in Lark.
Answer = Schema | StructuralTag | str


def reply_grammar(
    reply: ReplyFormat,
    answer: Answer | None,
    tokens: Mapping[str, int],
    check: Check,
    on_omission: Callable[[str], object] = lambda _: None,
    budget: ReasoningBudget | None = None,
) -> str:
    """Return the Lark grammar for a reply, once `check` has accepted it.

    `tokens` maps the marks that are single tokens to their ids. `on_omission` is called with a sentence for
    each non-strict schema that is not enforced in full. If `check` refuses the grammar, such schemas are
    enforced less deeply and it is tried again.
    """
    # A budget alone must leave the model as free as it would be with no grammar.
    only_counts = budget is not None and answer is None and not reply.restricts_calls
    header = Header(tuple(tokens.values()), budget, only_counts)
    refused = None
    for size_limit in SIZE_LIMITS:
        rules = _ReplyRules(reply, Grammar(tokens), size_limit, budget)
        text = header.added_to(rules.text(answer))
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
    """Builds one reply's grammar. Its methods return Lark expressions."""

    def __init__(
        self, reply: ReplyFormat, grammar: Grammar, size_limit: int, budget: ReasoningBudget | None
    ) -> None:
        self._reply = reply
        self._grammar = grammar
        self._size_limit = size_limit
        self._end_of_budget = None if budget is None else f"<[{budget.end_token}]>"
        self.omissions: dict[str, list[str]] = {}  # For each schema that is not strict, by its subject.
        self._any_values: dict[tuple[bool, Notation | Tags], Arguments] = {}

    def text(self, answer: Answer | None) -> str:
        reply = self._reply
        grammar = self._grammar
        constrained = None if answer is None or reply.must_call else self._constrained_answer(answer)
        is_tag = isinstance(answer, StructuralTag)
        if isinstance(answer, StructuralTag) and self._describes_whole_reply(answer):
            assert constrained is not None
            return grammar.text(constrained)
        if reply.reasoning_format is HARMONY_THINK:
            arguments = {name: rules[""] for name, rules in self._arguments.items()}
            return grammar.text(messages_rule(grammar, reply, constrained, arguments, self._end_of_budget))
        is_free = constrained is None and not reply.must_call
        if is_free:
            rule = self._text_and_calls() if reply.functions else "TEXT?"
        else:
            options = [constrained, self._only_calls() if reply.functions and not is_tag else None]
            rule = grammar.rule(*filter(None, options))
        if reply.may_think:
            rule = self._with_reasoning(rule, is_free, may_begin_with_text=is_free or is_tag)
        return grammar.text(rule)

    def _describes_whole_reply(self, tag: StructuralTag) -> bool:
        """Return whether a structural tag covers the reasoning too, and not only the answer.

        It does if it contains the mark that closes the reasoning.
        """
        reply = self._reply
        if reply.must_call or any(function.is_strict for function in reply.functions.values()):
            raise InputError(
                "A structural tag decides how calls are written, so it cannot be combined with a strict "
                "tool, or with a tool_choice that requires a call.",
                FIELD,
            )
        if reply.reasoning_format is None or reply.reasoning_format.close not in tag.literals():
            return False
        if self._end_of_budget:
            raise InputError(
                "thinking_token_budget cannot limit reasoning that a structural tag describes.",
                "thinking_token_budget",
            )
        return True

    # The reasoning.

    def _with_reasoning(self, answer: str, is_free: bool, may_begin_with_text: bool) -> str:
        """The reasoning and then `answer`. `is_free` says that the answer may be any text, or none."""
        reply = self._reply
        grammar = self._grammar
        assert reply.reasoning_format is not None
        line_breaks = "" if is_free else LINE_BREAKS
        endings = [
            f"{grammar.text_until(reply.reasoning_format.close, self._free_text)} {line_breaks} {answer}"
        ]
        if self._end_of_budget:
            forced_close = f"{self._end_of_budget} {grammar.as_tokens(reply.reasoning_format.close)}"
            endings.append(f"{self._some_text}? {forced_close} {line_breaks} {answer}")
        if is_free:
            endings.append(f"{self._some_text}?")
        reasoning = grammar.rule(*endings)
        if reply.functions:
            # Only what follows a call tells a draft from a real one, so a draft must fit its schema too.
            calls = grammar.rule(*map(self._recognized_calls, self._openings_in_text))
            mentions = self._mentions_in(self._openings_in_text)
            if self._calls_end_the_reply:
                reasoning = f"{mentions}* ({reasoning} | {calls})"
            else:
                section_end = f"({pattern_rule(self._format.end)})?" if self._format.bare_opener else ""
                last_words = grammar.terminal(f"{section_end} {GAP}")
                reasoning = f"({mentions} | {calls})* ({reasoning} | {calls} {last_words}?)"
        if reply.starts_in_reasoning:
            return reasoning
        opener = grammar.lazy(
            f"{ANY_SPACE if may_begin_with_text else ''} {quoted(reply.reasoning_format.open)}"
        )
        return f"{line_breaks} ({opener} {reasoning} | {answer})"

    # The answer.

    def _constrained_answer(self, answer: Answer) -> str:
        if isinstance(answer, str):
            return self._grammar.rule(f"%lark {{\n{answer}\n}}")
        if isinstance(answer, StructuralTag):
            return StructuralTagRules(self._grammar, answer, self._json_in_tag).root()
        if self._reply.has_unmarked_strict_calls:
            answer = answer._replace(definition=_unlike_a_call(answer.definition))
        return self._value(answer, Notation.JSON, ANSWER_SUBJECT)[""]

    def _json_in_tag(self, definition: Any) -> str:
        schema = Schema(definition, is_strict=True, field=FIELD)
        return self._value(schema, Notation.JSON, "A schema of the structural tag")[""]

    def _only_calls(self) -> str:
        grammar = self._grammar
        openers = [grammar.as_tokens(mark) or '""' for mark in self._format.openers]
        if not self._reply.must_call:  # The parser takes an opener for one however it is written.
            openers += [grammar.lazy(quoted(mark)) for mark in self._format.openers if mark]
        section = f"{grammar.rule(*openers)} {self._calls_after(self._marked_openings[0])}"
        if self._reply.may_call_several and self._format.between is None:
            return f"{section} ({GAP} {section})*"
        return section

    def _text_and_calls(self) -> str:
        """Free text, in which whatever the parser takes for a call is a valid one."""
        grammar = self._grammar
        committing = [opening for opening in self._marked_openings if self._commits(opening)]
        # The text can never get past an opener that commits however it is written.
        tentative = [it for it in self._openings_in_text if it not in committing or grammar.is_token(it.mark)]
        calls = grammar.rule(*map(self._committed_calls, committing), *map(self._recognized_calls, tentative))
        mentions = self._mentions_in(tentative)
        if self._reply.may_call_several and not self._calls_end_the_reply:
            return f"({mentions} | {calls})* {self._some_text}?"
        options = [f"{mentions}* ({calls} | {self._some_text}?)"]
        if "" in self._reply.openings:
            options.append(self._recognized_calls(self._reply.openings[""]))
        return grammar.rule(*options)

    def _commits(self, opening: Opening) -> bool:
        """Return whether this mark in the answer forces a call, so that even a wrong name is prevented."""
        return opening.mark == self._format.openers[0] or self._grammar.is_token(opening.mark)

    def _committed_calls(self, opening: Opening) -> str:
        """Text, a mark that commits the model, and calls.

        Of a mark that has a token, only the token commits. If the model spells the mark out, or puts it in
        backticks, it may be only speaking of it.
        """
        grammar = self._grammar
        if not grammar.is_token(opening.mark):
            return f"{grammar.text_until(opening.mark, self._free_text)} {self._calls_after(opening)}"
        text = grammar.terminal(f'{self._some_text} & ~({ANY_TEXT} "`")')
        return f"{text}? {grammar.as_tokens(opening.mark)} {self._calls_after(opening)}"

    def _mentions_in(self, openings: Iterable[Opening]) -> str:
        """Text up to a mark that no call follows."""
        mentions = [self._grammar.text_until(opening.mark, self._free_text) for opening in openings]
        return self._grammar.rule(*mentions or ['""'])

    @cached_property
    def _free_text(self) -> str:
        """A terminal for any text that could not be taken for one more argument of a call before it."""
        tags = self._format.arguments if self._reply.functions else None
        if not isinstance(tags, Tags):
            return ANY_TEXT
        return self._grammar.terminal(f"{ANY_TEXT} & ~({ANY_SPACE} {quoted(tags.lead)} {ANY_BYTES})")

    @property
    def _some_text(self) -> str:
        return self._grammar.terminal(f"TEXT & {self._free_text}")

    # Calls.

    @property
    def _format(self) -> ToolFormat:
        assert self._reply.tools is not None
        return self._reply.tools

    @property
    def _marked_openings(self) -> list[Opening]:
        return [opening for opening in self._reply.openings.values() if opening.mark]

    @property
    def _openings_in_text(self) -> list[Opening]:
        """The marks that free text is searched for. A bare opener also finds the calls within a section."""
        return [opening for opening in self._marked_openings if opening.is_bare] or self._marked_openings

    @property
    def _calls_end_the_reply(self) -> bool:
        """Whether no text may follow calls. If calls need no opener, it could be taken for another call."""
        return "" in self._reply.openings

    def _calls_after(self, opening: Opening) -> str:
        """All that follows an opening's mark, where the model has to write a call."""
        return f"{self._any_call(opening.patterns)} {self._after_first_call(opening)}"

    def _after_first_call(self, opening: Opening) -> str:
        end = pattern_rule(self._format.end)
        if opening.is_bare:  # The model may still close the section. Where text may follow, that is text.
            return "" if self._reply.may_call_several else f"({end})?"
        separator = self._format.separator
        if separator is None or not self._reply.may_call_several:
            return end
        return f"({pattern_rule(separator)} {self._any_call(self._reply.call_patterns)})* {end}"

    def _any_call(self, patterns: Iterable[str]) -> str:
        """A call in one of these patterns, where the model has to write one."""
        grammar = self._grammar
        ways = []
        for pattern in patterns:
            head, tail = self._format.head_and_tail(pattern)
            # What all the functions share is followed only once. It ends at a gap, so no lexeme is cut.
            before_name = pieces_of(head.partition(Slot.NAME.value)[0])
            gaps = [index for index, piece in enumerate(before_name) if piece is Slot.GAP]
            count = gaps[-1] + 1 if gaps else 0
            pieces = pieces_of(head + Slot.ARGUMENTS.value + tail)
            shared, own = pattern_of(pieces[:count]), pattern_of(pieces[count:])
            calls = []
            for name, arguments in self._arguments.items():
                whole = [f"{quoted(first)} {rest}" if first else rest for first, rest in arguments.items()]
                slots = {Slot.ARGUMENTS: grammar.rule(*whole), Slot.ID: SHORT_CALL_ID}
                calls.append(pattern_rule(_named(own, name), slots))
            ways.append(f"{pattern_rule(shared)} {grammar.rule(*calls)}")
        return grammar.rule(*ways)

    def _recognized_calls(self, opening: Opening) -> str:
        """Text, an opening's mark and calls. The text stays free until the first call's head is whole."""
        grammar = self._grammar
        loose_slots = {Slot.GAP: ANY_SPACE, Slot.ID: f"/{CALL_ID.pattern}/"}
        heads_by_rest: defaultdict[str, list[str]] = defaultdict(list)
        for pattern in opening.patterns:
            head, tail = self._format.head_and_tail(pattern)
            lead, _, after_name = head.partition(Slot.NAME.value)
            for name, arguments in self._arguments.items():
                ending = pattern_rule(_named(tail, name), {Slot.ID: SHORT_CALL_ID})
                for first, rest in arguments.items():
                    parts = [lead, after_name] if has_name_first(pattern) else [lead]
                    if not first:  # A lazy lexeme cannot end with white space that may be missing.
                        parts[-1] = parts[-1].rstrip("~ \n")
                    terminals = [grammar.terminal(pattern_rule(part, loose_slots) or '""') for part in parts]
                    written = f"{f' {quoted(name)} '.join(terminals)} {quoted(first)}"
                    heads_by_rest[f"{'' if first else GAP} {rest} {ending}"].append(written)
        calls = [f"{grammar.lazy(*heads)} {rest}" for rest, heads in heads_by_rest.items()]
        text = grammar.text_until(opening.mark, self._free_text) if opening.mark else ""
        return f"{text} {grammar.rule(*calls)} {self._after_first_call(opening)}"

    # Schemas.

    @cached_property
    def _arguments(self) -> dict[str, Arguments]:
        """The rules for each function's arguments, by its name."""
        rules = {}
        for name, function in self._reply.functions.items():
            schema = Schema(function.schema, function.is_strict, "tools")
            rules[name] = self._value(schema, self._format.arguments, f"The tool {name}")
        return rules

    def _value(self, schema: Schema, notation: Notation | Tags, subject: str) -> Arguments:
        """Return the rules for a value of this schema.

        A strict schema that cannot be enforced raises InputError. For any other, the omissions are recorded.
        """
        anything = {"type": "object"} if _is_object(schema.definition) else True
        if not schema.is_strict:
            rules = self._rules(schema.definition, notation, self._size_limit)
            rule = None
            if self._grammar.size >= self._size_limit:
                rules.reader.omit("all of it, since the grammar would be too large")
            elif (rule := rules.arguments()) is None:
                rules.reader.omit("all of it, since no value fits it")
            if rules.reader.omissions:
                self.omissions[subject] = rules.reader.omissions
            return rule or self._any_value(anything, notation)
        rules = self._rules(schema.definition, notation, math.inf, is_strict=True)
        rule = rules.arguments()
        problem = "no value fits it" if rule is None else next(iter(rules.reader.omissions), None)
        if rule is not None and problem:
            objection = llguidance_objection(schema.definition)
            if objection is None and notation is Notation.JSON:
                options = {"whitespace_pattern": GAP_PATTERN} | schema.definition.get("x-guidance", {})
                return {"": self._grammar.rule(llguidance_rule(schema.definition | {"x-guidance": options}))}
            problem = objection or f"there is no support for {problem}"
        if rule is None or problem:
            raise InputError(f"{subject} is strict, but cannot be enforced: {problem}.", schema.field)
        return rule

    def _any_value(self, schema: Any, notation: Notation | Tags) -> Arguments:
        key = (schema is True, notation)
        if key not in self._any_values:
            rule = self._rules(schema, notation, math.inf).arguments()
            assert rule is not None
            self._any_values[key] = rule
        return self._any_values[key]

    def _rules(
        self, schema: Any, notation: Notation | Tags, size_limit: float, is_strict: bool = False
    ) -> JsonArguments:
        if isinstance(notation, Tags):
            return TagRules(self._grammar, schema, size_limit, notation, is_strict)
        return NOTATIONS[notation](self._grammar, schema, size_limit)


def _named(pattern: str, name: str) -> str:
    return pattern.replace(Slot.NAME.value, name)


def names_arguments(schema: Any) -> bool:
    """Whether a schema names one of `ARGUMENTS_KEYS` anywhere, so that an answer may need that key."""
    text = json.dumps(schema)
    return any(json.dumps(key) in text for key in ARGUMENTS_KEYS)


def _unlike_a_call(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema for an answer that the parser cannot take for a call with no opener.

    Such a call is an object, or the first in a list, that has one of `ARGUMENTS_KEYS`. Beside a schema that
    names one of them, calls are given an opener instead.
    """
    barred = dict.fromkeys(ARGUMENTS_KEYS, False)
    return {
        **schema,
        "allOf": [*schema.get("allOf", ()), {"properties": barred, "items": {"properties": barred}}],
    }


def _is_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"
