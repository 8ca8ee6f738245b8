"""Compiles a request's JSON schema, regex, choices, grammar or tools into one validated Lark grammar.

All of this runs in a worker process, since the request decides what it costs. `grammars.py` is the front's
side. This module imports little, so that a worker starts quickly.
"""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from tp_engine.config import StructuredOutputsParams
from tp_engine.errors import InputError
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls.formats import REASONING_FORMATS, TOOL_FORMATS, Tags
from tp_engine.frontend.chat.tool_calls.grammar import (
    ANSWER_SUBJECT,
    Answer,
    Schema,
    names_arguments,
    reply_grammar,
)
from tp_engine.frontend.chat.tool_calls.structural_tags import StructuralTag
from tp_engine.frontend.chat.tools import ArgumentTypes, find_argument_types
from tp_engine.structured_output.lark import quoted
from tp_engine.structured_output.mask_process import Header, ReasoningBudget, parser_limits, short_error

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_CHARACTERS = 2**20
UNMARKED_CALL_STARTS = "{[ \t\r\n"  # The characters with which a call that has no opener can begin.


class GrammarSource(NamedTuple):
    """Everything in a request that its grammar depends on."""

    field: str  # The request's field that gave `form`.
    form: StructuredOutputsParams | None  # None if only tools constrain the output.
    is_strict: bool
    reply: ReplyFormat
    mark_tokens: Mapping[str, int]
    reasoning_budget: int | None = None

    @property
    def blamed_field(self) -> str:
        """The field that an error in the whole grammar names."""
        return "tools" if self.reply.functions else self.field


class BuiltGrammar(NamedTuple):
    """A grammar that llguidance can compile, and what was learned from its schemas while building it."""

    text: str
    omissions: list[str]  # For each schema that is not strict and not enforced in full, what is left out.
    argument_types: dict[str, ArgumentTypes]  # By function, if the parser needs them.
    shown_ids: frozenset[int] = frozenset()  # The added tokens that it reads as text.
    only_counts: bool = False  # It limits the reasoning, and constrains nothing else.
    requires_opener: bool = False  # The answer could pass for a call with no opener, so calls must have one.


class AddedTokens(NamedTuple):
    """The part of a vocabulary that a grammar can name."""

    ids: Mapping[str, int]
    vocab_size: int


def build_grammar(pickled_source: bytes, pickled_tokens: bytes) -> BuiltGrammar:
    """Build and validate the grammar for a pickled `GrammarSource` and pickled `AddedTokens`.

    In a chat, the grammar leaves the text of the reasoning unconstrained.
    """
    source: GrammarSource = pickle.loads(pickled_source)
    reply = _with_known_formats(source.reply)
    added, vocabulary = _small_vocabulary(pickled_tokens)
    answer = None if source.form is None else _answer(source.field, source.form, source.is_strict, added)
    if isinstance(answer, str):
        # It is checked alone first, so that an error's line numbers are the user's.
        _check_lark(source.field, vocabulary, answer)
        if not (reply.may_think or reply.restricts_calls):
            return BuiltGrammar(answer, [], {})
    tokens = source.mark_tokens
    if isinstance(answer, StructuralTag):
        literals = answer.literals()
        in_tag = {text: id for text, id in added.ids.items() if text in literals}
        tokens = {**tokens, **in_tag}
    budget = None
    if source.reasoning_budget is not None:
        budget = ReasoningBudget(source.reasoning_budget, end_token=added.vocab_size)
    omissions: list[str] = []
    check = partial(_check_lark, source.blamed_field, vocabulary)
    requires_opener = reply.has_unmarked_strict_calls and _may_pass_for_a_call(answer, vocabulary)
    if not requires_opener:
        text = reply_grammar(reply, answer, tokens, check, omissions.append, budget)
        # What was left out of the answer's schema may be the part that tells it from a call.
        is_loose = any(omission.startswith(ANSWER_SUBJECT) for omission in omissions)
        requires_opener = reply.has_unmarked_strict_calls and is_loose
    if requires_opener:
        omissions.clear()
        text = reply_grammar(reply.requiring_opener(), answer, tokens, check, omissions.append, budget)
    shown_ids = frozenset(tokens.values())
    only_counts = Header.of(text).only_counts
    return BuiltGrammar(text, omissions, _argument_types(reply), shown_ids, only_counts, requires_opener)


def _may_pass_for_a_call(answer: Answer | None, vocabulary: "LLTokenizer") -> bool:
    """Return whether the parser could mistake a valid answer for a tool call with no opening mark.

    No grammar would have constrained the arguments of such a call.
    """
    from llguidance import LLMatcher

    if not isinstance(answer, str):
        return isinstance(answer, Schema) and names_arguments(answer.definition)
    matcher = LLMatcher(vocabulary, answer, log_level=0, limits=parser_limits())
    return any(matcher.validate_tokens(vocabulary.tokenize_str(first)) for first in UNMARKED_CALL_STARTS)


def _with_known_formats(reply: ReplyFormat) -> ReplyFormat:
    """Replace unpickled formats with the module's own objects, since formats are compared by identity."""
    tools = next((known for known in TOOL_FORMATS if known == reply.tools), reply.tools)
    reasoning_format = next(
        (known for known in REASONING_FORMATS if known == reply.reasoning_format), reply.reasoning_format
    )
    return replace(reply, tools=tools, reasoning_format=reasoning_format)


def _argument_types(reply: ReplyFormat) -> dict[str, ArgumentTypes]:
    """Return the argument types of each function, if the parser needs them.

    It does only for formats that write arguments between tags, where the text does not show the type.
    """
    if reply.tools is None or not isinstance(reply.tools.arguments, Tags):
        return {}
    return {name: find_argument_types(function.schema) for name, function in reply.functions.items()}


def _answer(field: str, form: StructuredOutputsParams, is_strict: bool, added: AddedTokens) -> Answer:
    """Convert the request's constraint to a structural tag, a JSON schema or the text of a Lark grammar."""
    from llguidance import regex_to_lark

    if isinstance(form.structural_tag, Mapping):
        names = {id: name for name, id in added.ids.items()}
        return StructuralTag(form.structural_tag, names, partial(_from_gbnf_or_lark, field))
    if form.grammar is not None:
        return _from_gbnf_or_lark(field, form.grammar)
    if form.regex is not None:
        return f"start: /{regex_to_lark(form.regex, '')}/"
    if form.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, form.choice))}"
    return Schema(form.json if isinstance(form.json, Mapping) else {"type": "object"}, is_strict, field)


def _from_gbnf_or_lark(field: str, grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    _check_size(field, grammar)
    if "::=" not in grammar or is_lark_syntax(grammar):
        return grammar
    try:
        return gbnf_to_lark(grammar)
    except MemoryError:
        raise
    except Exception as error:  # The converter raises plain Exceptions.
        raise InputError(f"{field} cannot be used: {short_error(str(error))}", field) from error


def _check_size(field: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(
            f"{field} makes a grammar of {len(text):,} characters. The limit is {MAX_GRAMMAR_CHARACTERS:,}.",
            field,
        )


def _check_lark(field: str, vocabulary: "LLTokenizer", lark: str) -> None:
    """Raise InputError, with a short reason, for a grammar that is wrong or too large.

    Parsing a grammar shows little of what it costs, so this compiles it and computes its first mask.
    """
    from llguidance import LLMatcher

    _check_size(field, lark)
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()
    if matcher.is_error():
        raise InputError(f"{field} cannot be used: {short_error(matcher.get_error())}", field)


class _BytesAndAddedTokens:
    """A stand-in vocabulary that llguidance loads quickly: the added tokens, and one token per byte."""

    bos_token_id = None

    def __init__(self, added: AddedTokens) -> None:
        by_id = {id: name.encode() for name, id in added.ids.items()}
        by_id[added.vocab_size] = b"<end of budget>"
        free_ids = (id for id in count() if id not in by_id)
        self.eos_token_id = next(free_ids)
        by_id[self.eos_token_id] = b"<end of text>"
        self.special_token_ids = list(by_id)
        self._byte_ids = [next(free_ids) for _ in range(256)]
        by_id |= {id: bytes([byte]) for byte, id in enumerate(self._byte_ids)}
        self.tokens = [by_id.get(id, b"") for id in range(max(by_id) + 1)]

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in text]


@lru_cache(maxsize=1)
def _small_vocabulary(pickled_tokens: bytes) -> tuple[AddedTokens, "LLTokenizer"]:
    from llguidance import LLTokenizer, TokenizerWrapper

    added: AddedTokens = pickle.loads(pickled_tokens)
    return added, LLTokenizer(TokenizerWrapper(_BytesAndAddedTokens(added)), slices=[])
