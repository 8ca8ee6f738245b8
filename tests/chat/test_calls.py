"""Calls as models really write them: none is lost or changed, and none escapes its schema."""

import json
import os
import pickle
import random
import re

import jsonschema
import pytest

from tests.chat.published import EOS, allows
from tests.chat.test_formats import (
    OBJECT,
    WALKERS,
    as_message,
    calls_in,
    grammar_of,
    read_in_pieces,
    reply_format,
)
from tp_engine.config import StructuredOutputsParams
from tp_engine.errors import InputError
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.tool_calls import formats, harmony
from tp_engine.frontend.chat.tool_calls.call_writer import write_calls
from tp_engine.frontend.chat.tool_calls.formats import Tags
from tp_engine.frontend.chat.tool_calls.parser import AnswerSplitter, ReplyParser, parse_reply
from tp_engine.frontend.chat.tool_calls.scanner import Scanner
from tp_engine.frontend.chat.tools import read_tools
from tp_engine.frontend.grammar_builder import AddedTokens, GrammarSource, build_grammar
from tp_engine.frontend.grammars import with_argument_types

ROUNDS = int(os.environ.get("TP_ENGINE_RANDOM_CALLS", 24))  # For each format.
WALKER = WALKERS[True]
every_format = pytest.mark.parametrize("format", formats.TOOL_FORMATS, ids=lambda format: format.name)
NOT_HARMONY = [format for format in formats.TOOL_FORMATS if format is not formats.HARMONY]
TAG_FORMATS = [format for format in formats.TOOL_FORMATS if isinstance(format.arguments, Tags)]


def named(formats):
    return pytest.mark.parametrize("format", formats, ids=lambda format: format.name)


def closed_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


LOOK = closed_object(at={"enum": ["sky", "sea"]})
SKY = ("look", {"at": "sky"})


def offering(format, schema=LOOK, is_strict=True, **given):
    functions = read_tools([{"name": "look", "parameters": schema, "strict": is_strict}])
    return reply_format(format, functions=functions, **given)


def call(format, **arguments):
    return write_calls(format, as_message([("look", arguments)])["tool_calls"])


def cut_anywhere(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, 3 * len(text)])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def read(reply, text, answer=None):
    """What a reply comes to. The grammar must allow it, with its marks as tokens and spelled out."""
    grammar = grammar_of(reply, has_marks=True, answer=answer)
    assert WALKER.accepts(grammar, text), text
    assert reply.must_call or WALKER.accepts(grammar, text, is_spelled=True), text
    assert read_in_pieces(reply, text) == read_in_pieces(reply, [text])
    transcript = parse_reply(reply, text)
    assert transcript.has_whole_calls == bool(transcript.tool_calls)
    return transcript.reasoning, transcript.content, calls_in(transcript)


# Any arguments come back unchanged.

PLAIN_FRAGMENTS = [*"\n\n \t\r\"'\\<>/:=,{}[]()|;`é名😀\x01", "First Step", "a", "7", "true", "None", '"""']


def fragments_of(format):
    """The format's own marks, whole and in parts, and what tends to break a notation."""
    text = f"{format.marks} <think> </think> {harmony.MARKS if format is formats.HARMONY else ''}"
    marks = [mark for mark in re.split(r"\$[a-z]+|[~\n]|(?<=[>\]]) ", text) if mark.strip()]
    if isinstance(format.arguments, Tags):
        tags = format.arguments
        marks += [tags.close, tags.close, tags.lead, tags.end, f"\n{tags.close}\n"]
    return marks, [*PLAIN_FRAGMENTS, *(mark[:-1] for mark in marks)]


def random_text(rng, fragments):
    return "".join(rng.choice(rng.choice(fragments)) for _ in range(rng.choice([0, 1, 1, 2, 3, 5])))


def random_value(rng, fragments, depth=0):
    kind = rng.choice(["text"] * 4 + ["scalar"] + ["list", "object"] * (depth < 2))
    if kind == "list":
        return [random_value(rng, fragments, depth + 1) for _ in range(rng.randrange(3))]
    if kind == "object":
        return random_object(rng, fragments, depth + 1)
    return random_text(rng, fragments) if kind == "text" else rng.choice([None, True, False, 0, -12, 2.5e-9])


def random_object(rng, fragments, depth=0):
    return {random_text(rng, fragments): random_value(rng, fragments, depth) for _ in range(rng.randrange(4))}


def type_of(value):
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return {"type": names.get(type(value), "number")}


def can_express(format, key, value, is_typed):
    """The limits that docs/tools.md states. Only the formats with tags have any."""
    tags = format.arguments
    if not isinstance(tags, Tags):
        return True
    if "\n" in key or (key + tags.key_end).index(tags.key_end) < len(key):
        return False
    is_typed = is_typed or tags.open_json
    if not isinstance(value, str) and is_typed:
        return True
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if re.search(rf"{re.escape(tags.close)}\s{{,40}}({re.escape(tags.lead)}|{re.escape(tags.end)})", text):
        return False
    return is_typed or not isinstance(value, str) or not spells_another_type(value)


def spells_another_type(text):
    try:
        return text.strip() in ("True", "False", "None") or not isinstance(json.loads(text), str)
    except ValueError:
        return False


@every_format
def test_any_arguments_come_back_unchanged_through_the_grammar_and_the_parser(format):
    rng = random.Random(format.name)
    fragments = fragments_of(format)
    written = kept = 0
    for round in range(ROUNDS):
        is_typed = round % 2 == 0
        drawn = random_object(rng, fragments) | {"code": random_value(rng, fragments)}
        arguments = {key: value for key, value in drawn.items() if can_express(format, key, value, is_typed)}
        written += len(drawn)
        kept += len(arguments)
        schema = closed_object(**{key: type_of(value) for key, value in arguments.items()})
        reply = offering(format, schema if is_typed else {"type": "object"}, must_call=round % 3 == 0)
        text = call(format, **arguments)
        is_spelled = not reply.must_call and rng.random() < 0.3
        assert WALKER.accepts(grammar_of(reply, has_marks=True), text, is_spelled), text
        ((_, name, streamed),) = read_in_pieces(reply, cut_anywhere(text, rng))
        # As text, since 0 == False in Python.
        assert (name, json.dumps(json.loads(streamed))) == ("look", json.dumps(arguments)), text
    assert kept > 0.6 * written


@named(TAG_FORMATS)
@pytest.mark.parametrize("shape", ['end = "{}"', "{}", "a\n{}\nb", "{0}{0}\n</other>", "x{}\n"])
def test_a_string_may_hold_its_own_closing_tag(format, shape):
    text = shape.format(format.arguments.close)
    arguments = {"code": text, "lines": [text, "b"], "last": text}
    reply = offering(format, closed_object(**{key: type_of(value) for key, value in arguments.items()}))
    assert read(reply, call(format, **arguments)) == ("", "", [("look", arguments)])


def test_a_string_may_hold_the_end_of_a_call():
    arguments = {"code": "a\n</function>\n</tool_call>\n<tool_call>\n<function=look>\nb"}
    reply = offering(formats.QWEN3_CODER, closed_object(code={"type": "string"}))
    assert read(reply, call(formats.QWEN3_CODER, **arguments)) == ("", "", [("look", arguments)])


Q = formats.GEMMA_QUOTE
QWEN_SKY = "<function=look>\n<parameter=at>\nsky\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("format", "text", "arguments"),
    [
        (formats.GEMMA4, "{First Step:1,größe (cm):{a,b:2}}", {"First Step": 1, "größe (cm)": {"a,b": 2}}),
        (formats.GEMMA4, f"{{{Q}xml:lang{Q}:{Q}en{Q}}}", {"xml:lang": "en"}),
        (formats.GEMMA4, """{"a": "x", b: ['y', None]}""", {"a": "x", "b": ["y", None]}),
        (formats.LFM2, "(First Step='it\\'s', b = {'c': True},)", {"First Step": "it's", "b": {"c": True}}),
        (formats.LFM2, "(a='\\d+\n\\x41', b='''x 'y' z''')", {"a": "\\d+\nA", "b": "x 'y' z"}),
        (formats.QWEN3_CODER, "<parameter=First Step>1</parameter>", {"First Step": 1}),
        (formats.QWEN3_CODER, "<parameter=list>\n['a', True]\n</parameter>", {"list": ["a", True]}),
        (formats.GLM, "<arg_key>a <b></arg_key><arg_value>x</arg_value>", {"a <b>": "x"}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_keys_and_values_are_taken_as_the_model_spells_them(format, text, arguments):
    reply = offering(format, {"properties": {"list": {"type": "array"}}, "additionalProperties": True})
    empty = call(format)
    written = re.sub(r"\{\}|\(\)|(?<=\n)(?=\n</)", lambda _: text, empty)
    assert read(reply, written) == ("", "", [("look", arguments)])


def test_gemma_may_write_a_listed_key_that_holds_a_colon():
    reply = offering(formats.GEMMA4, closed_object(**{"og:title": {"type": "boolean"}}))
    text = "<|tool_call>call:look{og:title:true}<tool_call|>"
    assert read(reply, text) == ("", "", [("look", {"og:title": True})])


# Where a call may stand.


@named([format for format in formats.TOOL_FORMATS if format.bare_opener])
def test_a_call_needs_no_section_around_it(format):
    whole = call(format, at="sky")
    with_end = whole[whole.index(format.bare_opener) :]
    bare = with_end.removesuffix(format.end.replace("~", ""))
    reply = offering(format)
    assert read(reply, f"Let me see.\n{bare}") == ("", "Let me see.", [SKY])
    assert read(reply, f"{bare}\n{with_end}") == ("", "", [SKY, SKY])
    assert read(offering(format, may_call_several=False), with_end) == ("", "", [SKY])
    assert not WALKER.accepts(grammar_of(reply, has_marks=True), bare.replace("sky", "mud"))


def test_qwen_may_put_two_functions_in_one_section():
    text = f"<tool_call>\n{QWEN_SKY}\n{QWEN_SKY}\n</tool_call>"
    assert read(offering(formats.QWEN3_CODER), text) == ("", "", [SKY, SKY])


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=other> for that.",
        "Write <function=look> or <function=",
        "A `<tool_call>` tag.",
        "A `<tool_call>",
    ],
)
def test_a_mention_in_the_answer_stays_text(text):
    assert read(offering(formats.QWEN3_CODER), text) == ("", text, [])


def marked_call(format, **arguments):
    text = call(format, **arguments)
    return text if format.openers[0] else format.openers[1] + text


@named(NOT_HARMONY)
def test_a_call_that_ends_the_reply_within_the_reasoning_is_a_call(format):
    made = marked_call(format, at="sky")
    for given, answer in [({}, None), ({"must_call": True}, None), ({"answer_is_constrained": True}, OBJECT)]:
        reply = offering(format, **given)
        assert read(reply, f"<think>\nI will look.\n{made}", answer) == ("I will look.", "", [SKY])
        grammar = grammar_of(reply, has_marks=True, answer=answer)
        assert not WALKER.accepts(grammar, f"<think>I will look.{made.replace('sky', 'mud')}")
    cut_short = f"I will look.\n{made[: made.index('sky')]}"
    transcript = parse_reply(offering(format, starts_in_reasoning=True), cut_short)
    assert (transcript.reasoning, transcript.tool_calls) == (cut_short.rstrip(), [])


@named(NOT_HARMONY)
def test_a_mention_or_a_draft_in_the_reasoning_stays_reasoning(format):
    reply = offering(format, starts_in_reasoning=True)
    mark = format.openers[0] or format.openers[1]
    for reasoning in (f"I could write {mark} here.", f"It begins with {mark}", f"{mark}{mark}\nlook no."):
        assert read(reply, reasoning) == (reasoning, "", [])
        assert read(reply, f"{reasoning}</think>No.") == (reasoning, "No.", [])
    if "" in format.openers:  # Nothing may follow the calls of these formats.
        return
    made, draft = call(format, at="sky"), call(format, at="sea")
    assert read(reply, f"Say\n{draft}\n</think>\n\nNo.") == (f"Say\n{draft}", "No.", [])
    assert read(reply, f"{draft} Or not.</think>{made}") == (f"{draft} Or not.", "", [SKY])
    assert read(reply, f"{draft} Or:\n{made}\n{made}\n") == (f"{draft} Or:", "", [SKY, SKY])
    assert read(reply, f"So:\n{made}\n</think>\n\n") == ("So:", "", [SKY])


ANALYSIS = "<|channel|>analysis<|message|>Hm."
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "header",
    [
        f"{NEXT}<|channel|>analysis to=functions.look <|constrain|>json",
        f"{NEXT}<|channel|>analysis to=functions.look code",
        f"{NEXT} to=functions.look<|channel|>analysis",
        f"{NEXT}<|channel|>commentary to=functions.look<|channel|>commentary<|constrain|>json",
        "<|start|>assistant<|channel|>commentary to=functions.look",
        "<|channel|>commentary to=functions.look json",
    ],
)
def test_gpt_oss_may_call_on_either_channel_and_from_unclosed_reasoning(header):
    text = f'{ANALYSIS}{header}<|message|>{{"at": "sky"}}'
    for must_call in (False, True):
        reply = offering(formats.HARMONY, must_call=must_call)
        assert read(reply, text) == ("Hm.", "", [SKY])
        assert not WALKER.accepts(grammar_of(reply, has_marks=True), text.replace("sky", "mud"))


def test_gpt_oss_may_speak_of_its_marks_in_an_answer():
    reply = offering(formats.HARMONY)
    text = f"{ANALYSIS}{NEXT}<|channel|>final<|message|>Use <|end|> there."
    assert read(reply, text) == ("Hm.", "Use <|end|> there.", [])
    assert read(reply, text + NEXT + call(formats.HARMONY, at="sky")) == ("Hm.", "Use <|end|> there.", [SKY])


@named(NOT_HARMONY)
def test_with_tool_choice_none_only_the_call_is_left_out(format):
    mark = format.openers[0] or format.openers[1]
    text = f"{mark} is a mark.\n{marked_call(format, at='sky')} And so on."
    transcript = parse_reply(reply_format(format, functions={}), text)
    assert (transcript.content, transcript.tool_calls) == (f"{mark} is a mark. And so on.", [])


# The grammar and the parser agree.


def follow(grammar, tokens, rng):
    """The tokens of a model that wants to write `tokens`. Where one is barred, it writes others at random."""
    matcher = WALKER.start(grammar)
    wanted = [EOS, *reversed(tokens)]
    written = []
    while len(written) < len(tokens) + 300:
        mask = matcher.mask()
        assert not matcher.inner.is_error(), matcher.inner.get_error()
        token = wanted[-1]
        if not allows(mask, token):
            token = rng.choice([token for token in range(WALKER.tokenizer.vocab_size) if allows(mask, token)])
        if token == EOS:
            return WALKER.tokenizer.decode(written, skip_special_tokens=False)
        if len(wanted) > 1 and (token == wanted[-1] or rng.random() < 0.5):
            wanted.pop()
        matcher.consume(token)
        written.append(token)
    return None


@every_format
@pytest.mark.parametrize("has_marks", [False, True])
def test_a_call_that_is_spelled_from_ordinary_tokens_is_held_to_its_schema(format, has_marks):
    reply = offering(format)
    grammar = grammar_of(reply, has_marks)
    writers = [call] if format is formats.HARMONY else [call, marked_call]
    for write in writers:
        assert WALKERS[has_marks].accepts(grammar, write(format, at="sky"), is_spelled=True)
        assert not WALKERS[has_marks].accepts(grammar, write(format, at="mud"), is_spelled=True)


@every_format
def test_whatever_the_model_tries_a_strict_tool_gets_only_valid_arguments(format):
    rng = random.Random(format.name)
    schema = closed_object(
        at={"enum": ["sky", "sea"]}, why={"type": "string", "minLength": 2, "maxLength": 6}
    )
    marks, plain = fragments_of(format)
    calls_seen = 0
    for _ in range(ROUNDS):
        reply = offering(format, schema, may_call_several=rng.random() < 0.8)
        pieces = []
        for _ in range(rng.randrange(1, 4)):
            arguments = {"at": rng.choice(["sky", "mud"]), "why": random_text(rng, [marks, plain]), "x": 1}
            text = call(format, **{key: value for key, value in arguments.items() if rng.random() < 0.7})
            text = text.replace("\n", rng.choice(["\n", "", " \n\n\n\t"]))
            start = rng.choice([0, 0, 0, len(format.openers[0])])
            pieces += [random_text(rng, [marks, plain]) * (rng.random() < 0.6), text[start:]]
        tokens = WALKER.encode(rng.choice(["", "<think>"]) + "".join(pieces), is_spelled=rng.random() < 0.5)
        if (written := follow(grammar_of(reply, has_marks=True), tokens, rng)) is None:
            continue
        calls = calls_in(parse_reply(reply, written))
        assert len(calls) <= 1 or reply.may_call_several, written
        for _, arguments in calls:
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), written
        calls_seen += len(calls)
    assert calls_seen


@named(TAG_FORMATS)
def test_a_model_that_ends_too_early_or_too_late_keeps_its_string_whole(format):
    tags = format.arguments
    reply = offering(format, closed_object(code={"type": "string"}, why={"type": "string"}))
    whole = call(format, code="x", why="y")
    second = whole.rindex(tags.lead)
    too_early = f"{whole[:second]}{tags.end}\n{whole[second:]}"
    too_late = whole.replace(tags.end, f"{tags.lead}\n{tags.end}")
    for text in (too_early, too_late):
        assert read(reply, text) == ("", "", [("look", {"code": "x", "why": "y"})])
    assert not WALKER.accepts(grammar_of(reply, has_marks=True), call(format, code="x"))


@named([formats.QWEN3_CODER, formats.GLM])
def test_a_strict_argument_that_may_be_a_string_is_held_to_its_other_types_too(format):
    def either(other):
        return offering(format, closed_object(at={"anyOf": [{"type": "string"}, other]}))

    reply = either({"type": "array", "items": {"type": "integer"}})
    for value in ("a [b]", [1, 2]):
        assert read(reply, call(format, at=value)) == ("", "", [("look", {"at": value})])
    assert not WALKER.accepts(grammar_of(reply, has_marks=True), call(format, at=["a"]))
    with pytest.raises(InputError, match="may also be any string"):
        grammar_of(either({"type": "integer", "minimum": 5}), has_marks=True)


def strings(**bounds):
    return {"type": "array", "items": {"type": "string", **bounds}}


@named([formats.QWEN3_CODER, formats.GLM])
@pytest.mark.parametrize(
    "schema",
    [
        closed_object(at={"anyOf": [{"type": "string"}, strings()]}),
        closed_object(at={"anyOf": [{"type": "string"}, strings(minLength=1, maxLength=99)]}),
        closed_object(at={"anyOf": [{"enum": ["sky"]}, {"type": "array"}]}),
        {"anyOf": [closed_object(at={"enum": ["sky"]}), closed_object(at=strings())]},
    ],
)
def test_an_array_that_may_be_a_string_cannot_smuggle_in_arguments(format, schema):
    tags = format.arguments
    reply = offering(format, schema)
    harmless = ["a", f"{tags.close} é"]
    assert read(reply, call(format, at=harmless)) == ("", "", [("look", {"at": harmless})])
    grammar = grammar_of(reply, has_marks=True)
    for ending in (f"{tags.close}{tags.lead}x{tags.key_end}", f"{tags.close} {tags.end}"):
        for value in ([ending], [{ending: 1}]):
            assert not WALKER.accepts(grammar, call(format, at=value))
            assert not WALKER.accepts(grammar, call(format, at=value), is_spelled=True)


@named([formats.LLAMA, formats.GRANITE, formats.PYTHONIC])
@pytest.mark.parametrize(
    ("form", "requires_opener"),
    [
        ({"regex": ".*"}, True),
        ({"grammar": "start: /[{\\[]/ /[^!]+/"}, True),
        ({"json": {"properties": {"arguments": {}, "parameters": {}}}}, True),
        ({"json": {"not": {"type": "null"}}}, True),
        ({"json_object": True}, False),
        ({"choice": ["yes", "no"]}, False),
    ],
)
def test_calls_need_their_opener_beside_an_answer_that_could_pass_for_one(format, form, requires_opener):
    reply = offering(format, answer_is_constrained=True)
    marks = ChatProcessor(WALKER.tokenizer)._mark_tokens(reply)
    source = GrammarSource("structured_outputs", StructuredOutputsParams(**form), False, reply, marks)
    added = AddedTokens(WALKER.tokenizer.added_tokens, WALKER.tokenizer.vocab_size)
    built = build_grammar(pickle.dumps(source), pickle.dumps(added))
    reply = with_argument_types(reply, built)

    def calls_from(text):
        return calls_in(parse_reply(reply, text)) if WALKER.accepts(built.text, text) else []

    def unmarked(at):
        return call(format, at=at).removeprefix(format.openers[0])

    assert calls_from(marked_call(format, at="sky")) == [SKY]
    assert calls_from(marked_call(format, at="mud")) == []
    assert calls_from(unmarked("sky")) == ([] if requires_opener else [SKY])
    assert calls_from(unmarked("mud")) == []


@named([formats.LLAMA, formats.GRANITE])
def test_a_json_answer_cannot_pass_for_a_strict_tools_call(format):
    reply = offering(format, answer_is_constrained=True)
    grammar = grammar_of(reply, has_marks=True, answer=OBJECT._replace(definition={}))
    for value, is_valid in [("sky", True), ("mud", False)]:
        assert WALKER.accepts(grammar, call(format, at=value).removeprefix(format.openers[0])) == is_valid
    assert WALKER.accepts(grammar, '[{"name": "look"}]')


@named([formats.HERMES, formats.QWEN3_CODER, formats.GLM, formats.GEMMA4, formats.HARMONY])
def test_the_work_of_parsing_grows_only_with_the_length_of_the_reply(format, monkeypatch):
    copied = []
    feed, take_to = Scanner.feed, Scanner._take_to
    monkeypatch.setattr(
        Scanner, "feed", lambda self, *new: (feed(self, *new), copied.append(len(self._text)))
    )
    monkeypatch.setattr(
        Scanner, "_take_to", lambda self, end: copied.append(1 + end - self._position) or take_to(self, end)
    )
    marks, _ = fragments_of(format)

    def work(size):
        near_misses = "".join(f"{mark}{' ' * size}?" + f"{mark} ?" * size for mark in marks)
        drafts = f"{call(format, code=near_misses.replace(Q, ''))} or " + f"{call(format)}\n" * size
        text = f"<think>{near_misses.replace('</think>', '')}{drafts}no</think>{near_misses}{drafts}"
        copied.clear()
        parser = ReplyParser(offering(format, {"type": "object"}))
        for start in range(0, len(text), 5):
            parser.push(text[start : start + 5])
        return sum(copied) / len(text)

    assert work(80) < 1.2 * work(10)


# The answer, apart from the reasoning.


@pytest.mark.parametrize(
    ("format", "before", "answer"),
    [
        (formats.HERMES, "\n<think>\nHm.\n</think>\n\n", "Yes <think>."),
        (formats.HERMES, "", "<thin air"),
        (formats.HERMES, f"<think>{call(formats.HERMES, at='sky')}</think>", "Yes."),
        (formats.HERMES, "<think>Never closed.", ""),
        (formats.HARMONY, f"{ANALYSIS}{NEXT}<|channel|>final<|message|>", "Yes."),
        (formats.HARMONY, f"{ANALYSIS}{NEXT} to=functions.look<|message|>", '{"at": "sky"}'),
    ],
)
def test_the_splitter_keeps_all_the_text_and_knows_which_is_the_answer(format, before, answer):
    rng = random.Random(0)
    for _ in range(10):
        splitter = AnswerSplitter(offering(format))
        stretches = [it for piece in cut_anywhere(before + answer, rng) for it in splitter.push(piece)]
        stretches += splitter.push("", is_last=True)
        flags = [is_answer for text, is_answer in stretches for _ in text]
        assert "".join(text for text, _ in stretches) == before + answer
        assert flags == [False] * len(before) + [True] * len(answer)
