"""Structural tags in both of vLLM's shapes, and the budget for reasoning, under the real grammar."""

import json
import pickle
import random

import pytest

from tests.chat.published import allows
from tests.chat.test_calls import NEXT, WALKER, call, follow, offering
from tests.chat.test_formats import calls_in
from tp_engine.config import StructuredOutputsParams
from tp_engine.errors import InputError
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls import formats
from tp_engine.frontend.chat.tool_calls.parser import parse_reply
from tp_engine.frontend.grammar_builder import AddedTokens, GrammarSource, build_grammar

TOKENIZER = WALKER.tokenizer
PLAIN = ReplyFormat()
THINKING = ReplyFormat(reasoning_format=formats.THINK)
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
JSON = {"type": "json_schema", "json_schema": COUNT}
TEXT = {"type": "any_text"}
ONE = '<f=one>{"n": 1}</f>'
TWO = "<f=two>any < text</f>"


def built(reply=PLAIN, budget=None, **form):
    marks = ChatProcessor(TOKENIZER)._mark_tokens(reply)
    form = StructuredOutputsParams(**form) if form else None
    source = GrammarSource("structured_outputs", form, True, reply, marks, budget)
    added = AddedTokens(TOKENIZER.added_tokens, TOKENIZER.vocab_size)
    return build_grammar(pickle.dumps(source), pickle.dumps(added)).text


def grammar_of(format, reply=PLAIN, budget=None):
    return built(reply, budget, structural_tag={"type": "structural_tag", "format": format})


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def const(value):
    return {"type": "const_string", "value": value}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


TAGS = [tag("<f=one>", JSON, "</f>"), tag("<f=two>", TEXT, "</f>")]
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS}
SEPARATED = {"type": "tags_with_separator", "tags": TAGS, "separator": ","}
PYTHON_TAG = {"type": "token", "token": TOKENIZER.added_tokens["<|python_tag|>"]}


@pytest.mark.parametrize(
    ("format", "valid", "invalid"),
    [
        (TRIGGERED, ["", "a <f b", f"a{ONE}b{TWO}{ONE}"], ["<f=three>", "<f=one>{}</f>", "<f=two>open"]),
        (TRIGGERED | {"at_least_one": True}, [ONE, f"{ONE} and {TWO}."], ["", "No.", f"a{ONE}"]),
        (TRIGGERED | {"stop_after_first": True}, ["No.", f"a{ONE}"], [f"{ONE}.", ONE + ONE]),
        (TRIGGERED | {"excludes": ["bad"]}, ["ba d", "<f=two>bad</f>"], ["too bad"]),
        (tag("[", TRIGGERED, ["]", ")"]), [f"[a{ONE}b]", "[)"], ["[a", "[a]b", "[<f=]"]),
        (SEPARATED, ["", f"{ONE},{TWO},{ONE}"], [f"{ONE},", ONE + TWO, "a"]),
        (SEPARATED | {"at_least_one": True, "stop_after_first": True}, [TWO], ["", f"{ONE},{ONE}"]),
        (sequence(TEXT, TAGS[0], TEXT), [f"a{ONE}b", ONE], ["a", "a<f=one>{}</f>"]),
        (sequence({"type": "regex", "pattern": "[a-z]+"}, const("end"), JSON), ['xend{"n":2}'], ["1end"]),
        (sequence({"type": "optional", "content": const("a")}, const("b")), ["ab", "b"], ["a", "aab"]),
        (
            {"type": "repeat", "min": 2, "max": 3, "content": const("ab")},
            ["abab", "ab" * 3],
            ["ab", "ab" * 4],
        ),
        (sequence(TEXT, {"type": "plus", "content": TAGS[0]}), [f"a{ONE}{ONE}"], ["a", f"{ONE}a"]),
        ({"type": "or", "elements": [const("no"), JSON]}, ["no", '{"n": 1}'], ["yes", "{}"]),
        (tag("<", {"type": "grammar", "grammar": 'root ::= "a" | "b"'}, ">"), ["<a>"], ["<c>"]),
        (tag("<", TEXT | {"max_chars": 2}, ">"), ["<éé>"], ["<abc>"]),
        ({"type": "dispatch", "rules": [["n=", JSON]]}, ['a n={"n": 1} n={"n": 2}'], ["n=1"]),
        (sequence(TEXT, tag(PYTHON_TAG, JSON, "<|end|>")), ['a<|python_tag|>{"n": 1}<|end|>'], ["<|end|>"]),
    ],
)
def test_a_tag_allows_what_it_describes_and_nothing_else(format, valid, invalid):
    grammar = grammar_of(format)
    for is_spelled in (False, True):
        assert [text for text in valid + invalid if WALKER.accepts(grammar, text, is_spelled)] == valid


def test_a_tag_may_end_with_the_token_that_ends_the_text():
    grammar = grammar_of(sequence(const("a</s>"), tag("<", JSON, "</s>")))
    assert WALKER.accepts(grammar, 'a</s><{"n": 1}', is_spelled=True)
    assert not WALKER.accepts(grammar, "a")


def test_the_older_shape_works_as_an_object_or_as_its_json():
    structures = [{"begin": "<f=one>", "schema": COUNT, "end": "</f>"}]
    older = {"type": "structural_tag", "structures": structures, "triggers": ["<f="]}
    for given in (older, json.dumps(older)):
        grammar = built(structural_tag=given)
        assert WALKER.accepts(grammar, f"a{ONE}b") and not WALKER.accepts(grammar, "<f=one>{}</f>")


def test_a_tag_holds_the_answer_unless_it_describes_the_reasoning_too():
    grammar = grammar_of(TRIGGERED | {"excludes": ["</think>"]}, THINKING)
    assert WALKER.accepts(grammar, f"\n<think>Not <f=three>.</think>\n\n{ONE}")
    assert not WALKER.accepts(grammar, "<think></think><f=three>")
    grammar = grammar_of(sequence(tag("<think>", const("Hm."), "</think>"), JSON), THINKING)
    assert WALKER.accepts(grammar, '<think>Hm.</think>{"n": 1}')
    assert not WALKER.accepts(grammar, '<think>No.</think>{"n": 1}')


@pytest.mark.parametrize(
    ("format", "reply", "cause"),
    [
        ({"type": "colour"}, PLAIN, "type is unknown"),
        (TRIGGERED | {"triggers": ["<g="]}, PLAIN, "exactly one trigger"),
        (TRIGGERED | {"tags": [7]}, PLAIN, "where a string"),
        (sequence(TEXT, JSON), PLAIN, "free text whose end nothing marks"),
        (JSON | {"style": "qwen_xml"}, PLAIN, "style is 'qwen_xml'"),
        (JSON | {"json_schema": {"not": {}}}, PLAIN, "cannot be enforced"),
        ({"type": "repeat", "min": 3, "max": 2, "content": JSON}, PLAIN, "not in order"),
        (TRIGGERED, offering(formats.HERMES), "strict tool"),
    ],
)
def test_a_tag_that_cannot_be_enforced_is_refused_with_the_cause(format, reply, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        grammar_of(format, reply)
    assert refusal.value.field == "structured_outputs"


def write_under_budget(grammar, text):
    """The text of a model that wants to write `text`, up to the answer that it is then made to begin."""
    matcher = WALKER.start(grammar)
    written = []
    wanted = WALKER.encode(text)
    while wanted:
        mask = matcher.mask()
        allowed = [token for token in range(TOKENIZER.vocab_size + 1) if allows(mask, token)]
        if wanted[0] not in allowed:
            wanted = [max(allowed, key=lambda token: len(TOKENIZER.piece(token)))]
        written.append(wanted.pop(0))
        assert matcher.consume(written[-1])
    return TOKENIZER.decode(written, skip_special_tokens=False), matcher


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("reasoning_format", [formats.THINK, formats.MISTRAL_THINK, formats.GEMMA4_THINK])
@pytest.mark.parametrize("form", [{}, {"choice": ["yes"]}])
def test_the_reasoning_is_closed_after_exactly_its_budget(reasoning_format, budget, form):
    for is_open in (False, True):
        opener = "" if is_open else reasoning_format.open
        grammar = built(
            ReplyFormat(reasoning_format=reasoning_format, starts_in_reasoning=is_open), budget, **form
        )
        text, matcher = write_under_budget(grammar, f"{opener}0123456789")
        assert text == f"{opener}{'0123456789'[:budget]}{reasoning_format.close}"
        assert all(map(matcher.consume, WALKER.encode("yes"))) and matcher.inner.is_accepting()


def test_a_budget_does_not_touch_reasoning_that_is_short_enough_or_the_answer():
    for text in ("<think>012</think>0123456789", "0123456789 <think>0123456789"):
        assert WALKER.accepts(built(THINKING, budget=3), text)


def test_after_its_budget_gpt_oss_cannot_reason_again():
    grammar = built(offering(formats.HARMONY), budget=3)
    analysis = "<|channel|>analysis<|message|>"
    assert WALKER.accepts(grammar, f"{analysis}012{NEXT}<|channel|>final<|message|>0123456789")
    assert WALKER.accepts(grammar, f"{analysis}012{NEXT}{call(formats.HARMONY, at='sky')}")
    assert not WALKER.accepts(grammar, f"{analysis}0123")
    assert not WALKER.accepts(grammar, f"{analysis}012{NEXT}{analysis}")


def test_a_budget_that_ends_within_a_call_waits_for_the_call():
    reply = offering(formats.QWEN3_CODER, {"properties": {"code": {"type": "string"}}})
    text = f"<think>Hm.\n{call(formats.QWEN3_CODER, code='0123456789' * 9)}"
    written = follow(
        built(reply, budget=60), WALKER.encode(text.removesuffix("\n</tool_call>")), random.Random(0)
    )
    assert written.endswith("</function></think>")
    assert calls_in(parse_reply(reply, written)) == [("look", {"code": "0123456789" * 9})]
