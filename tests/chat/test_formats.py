"""Each format's calls, as published templates write them, pass the grammar and are read back."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.published import Walker, make_tokenizer, published_templates
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.request import ChatRequest
from tp_engine.frontend.chat.tool_calls import formats
from tp_engine.frontend.chat.tool_calls.call_writer import write_calls
from tp_engine.frontend.chat.tool_calls.grammar import Schema, reply_grammar
from tp_engine.frontend.chat.tool_calls.parser import ReplyParser, parse_reply
from tp_engine.frontend.chat.tools import MAX_TOOLS, read_tools

WALKERS = {has_marks: Walker(has_marks) for has_marks in (False, True)}


def tool(name, required=(), **properties):
    described = {key: {"description": "A value.", **schema} for key, schema in properties.items()}
    schema = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Helps.", "parameters": schema}}


EDIT = tool(
    "edit",
    ["code"],
    line={"type": "integer"},
    code={"type": "string"},
    version={"type": "string"},
    mode={"type": "string", "enum": ["fast", "safe"]},
    force={"type": "boolean"},
    where={"type": "object", "properties": {"rows": {"type": "array", "items": {"type": "number"}}}},
)
TOOLS = [EDIT, tool("edit_all")]
CODE = '    if a < b:\n        print("é {x}\\n", [1])'
ARGUMENTS = {
    "code": CODE,
    "force": True,
    "line": 3,
    "mode": "safe",
    "version": "12",
    "where": {"rows": [1.5, 2]},
}
CALLS = [("edit", ARGUMENTS), ("edit_all", {})]
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Mend it."}]

# The format of each published template whose name begins so. The longest match counts.
EXPECTED = {
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv3_v6": "deepseek_v31",
    "deepseekv4": "deepseek_v41",
    "diffusion_gemma": "gemma4",
    "gemma4": "gemma4",
    "glm": "glm",
    "gptoss": "harmony",
    "laguna": "glm",
    "lfm2_2": "lfm2",
    "lfm2_v2": "lfm2",
    "lfm3": "qwen3_coder",
    "llama3_1": "llama",
    "llama3_1_v2": None,
    "llama3_2": "llama",
    "minicpmv4": "qwen3_coder",
    "mistral_7b": "mistral_list",
    "mistral_large": "mistral",
    "mistral_medium": "mistral",
    "mistral_nemo": "mistral_list",
    "nemotron": "qwen3_coder",
    "olmo3_instruct": "olmo3",
    "qwen2_5": "hermes",
    "qwen2_5_vl": None,
    "qwen3": "hermes",
    **dict.fromkeys(["qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder"], "qwen3_coder"),
    "smollm3": "hermes",
}


def templates_with_tools():
    for name, template in published_templates().items():
        format = EXPECTED.get(max((key for key in EXPECTED if name.startswith(key)), key=len, default=""))
        if format:
            yield name, template, format


def as_message(calls, ids=("abcdefgh0", "abcdefgh1")):
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", "content": None, "tool_calls": made}


def as_sent_over_http(message):
    return as_message(
        [
            (call["function"]["name"], json.dumps(call["function"]["arguments"]))
            for call in message["tool_calls"]
        ]
    )


def by_transformers(template, messages, **variables):
    without_nulls = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True} | variables
    return render_jinja_template([without_nulls], TOOLS, chat_template=template, **variables)[0][0]


def calls_in(transcript):
    return [(call.name, json.loads(call.arguments)) for call in transcript.tool_calls]


def reply_format(format, **given):
    reasoning_format = formats.HARMONY_THINK if format is formats.HARMONY else formats.THINK
    usual = {"reasoning_format": reasoning_format, "functions": read_tools(TOOLS), "may_call_several": True}
    return ReplyFormat(tools=format, **usual | given)


def grammar_of(reply, has_marks, answer=None):
    walker = WALKERS[has_marks]
    tokens = ChatProcessor(walker.tokenizer)._mark_tokens(reply)
    return reply_grammar(reply, answer, tokens, walker.check)


def test_published_templates_keep_their_own_prompt_and_format():
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "done"}
    checked = []
    for name, template, format in templates_with_tools():
        processor = ChatProcessor(make_tokenizer(template))
        prompt = processor.prepare(ChatRequest(messages=ASK, tools=TOOLS))
        assert prompt.reply.tools.name == format, name
        made = as_message(CALLS[:1])
        later = processor.prepare(ChatRequest(messages=[*ASK, as_sent_over_http(made), result], tools=TOOLS))
        assert all(part in later.text for part in ("Helps.", "safe", "done")), name
        if name.startswith("deepseekv3"):  # These have no place for the list of tools.
            continue
        assert prompt.text == by_transformers(template, ASK), name
        # These two lose a system turn once a result follows, so it joins the user's.
        ask = [{"role": "user", "content": "Be brief.\n\nMend it."}] if format == "mistral_list" else ASK
        if not name.startswith("smollm3"):  # These drop earlier calls.
            assert later.text == by_transformers(template, [*ask, made | {"content": ""}, result]), name
        checked.append(name)
    assert len(checked) > 70


def test_a_users_turn_may_follow_a_result_and_ids_may_be_long():
    made = as_message([("edit_all", "{}")], ids=["call_with_a_long_id"])
    result = {"role": "tool", "tool_call_id": "call_with_a_long_id", "content": "12:00"}
    messages = [ASK[1], made, result, {"role": "user", "content": "Thanks"}]
    for name in ("gemma", "gemma3", "mistral_nemo", "mistral_medium_3_5", "qwen3"):
        processor = ChatProcessor(make_tokenizer(published_templates()[name]))
        prompt = processor.prepare(ChatRequest(messages=messages))
        assert all(part in prompt.text for part in ("edit_all", "12:00", "Thanks")), name


# For each format, a template that writes it, and the text that follows the calls there.
WRITERS = {
    "qwen3": "<|im_end|>",
    "qwen3_6": "<|im_end|>",
    "qwen3_coder_v2": "<|im_end|>",
    "glm4moe": "<|observation|>",
    "glm5": "<|observation|>",
    "llama3_1": "<|eot_id|>",
    "mistral_7b_v0_3": "</s>",
    "mistral_medium_3_5": "</s>",
    "gemma4_v5": "<|tool_response>",
    "gptoss": "<|call|>",
    "deepseekv3_v4": "<｜end▁of▁sentence｜>",
    "deepseekv3_v5": "<｜end▁of▁sentence｜>",
    "deepseekv4_1_flash": "<｜end▁of▁sentence｜>",
    "olmo3_instruct": "<|im_end|>",
    "lfm2_2_5_v4": "<|im_end|>",
}


def as_the_model_writes(name):
    """A reply in the words of a published template, its format, and its calls."""
    template = published_templates()[name]
    processor = ChatProcessor(make_tokenizer(template))
    prompt = processor.prepare(ChatRequest(messages=ASK, tools=TOOLS))
    calls = CALLS if prompt.reply.may_call_several else CALLS[:1]
    if name == "qwen3_coder_v2":  # It writes values with Python's str, which is JSON only for these.
        calls = [("edit", {"code": CODE, "force": True})]
    made = as_message(calls) | {"reasoning_content": "Let me see."}
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "done"}
    whole = processor.prepare(ChatRequest(messages=[*ASK, made, result], tools=TOOLS)).text
    start = prompt.text[prompt.text.rindex("Mend it.") :]
    text = whole[whole.rindex("Mend it.") :]
    assert text.startswith(start)
    return text.removeprefix(start).partition(WRITERS[name])[0], prompt.reply, calls


def own_writing(format):
    """For the formats of which no published template is at hand."""
    text = write_calls(format, as_message(CALLS)["tool_calls"])
    return f"<think>\nLet me see.\n</think>\n\n{text}", reply_format(format), CALLS


KIMI_REPLY = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:0<|tool_call_argument_begin|>"
    f"{json.dumps(ARGUMENTS)}<|tool_call_end|><|tool_calls_section_end|>"
)
HARMONY_REPLY = (
    "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}"
)
MINIMAX_REPLY = (
    'Let me see.\n</think>\n\n<minimax:tool_call>\n<invoke name="edit">\n'
    f'<parameter name="code">{CODE}</parameter>\n<parameter name="version">12</parameter>\n'
    '<parameter name="line">3</parameter>\n</invoke>\n'
    '<invoke name="edit_all">\n</invoke>\n</minimax:tool_call>'
)
MINIMAX_CALLS = [("edit", {"code": CODE, "version": "12", "line": 3}), CALLS[1]]
OTHERS = {
    "minimax_m2": lambda: (f"<think>\n{MINIMAX_REPLY}", reply_format(formats.MINIMAX_M2), MINIMAX_CALLS),
    "granite": lambda: own_writing(formats.GRANITE),
    "deepseek_v32": lambda: own_writing(formats.DEEPSEEK_V32),
    "deepseek_v4": lambda: own_writing(formats.DEEPSEEK_V4),
    "nemotron_json": lambda: own_writing(formats.NEMOTRON),
    "pythonic": lambda: own_writing(formats.PYTHONIC),
    "kimi": lambda: (KIMI_REPLY, reply_format(formats.KIMI), CALLS[:1]),
    "harmony": lambda: (HARMONY_REPLY, reply_format(formats.HARMONY), CALLS[:1]),
    "granite with no opener": lambda: (
        '[{"name": "edit", "arguments": {"code": "x"}}]',
        reply_format(formats.GRANITE),
        [("edit", {"code": "x"})],
    ),
    "name last": lambda: (
        '<tool_call>\n{"arguments": {"code": "x"}, "name": "edit"}\n</tool_call>',
        reply_format(formats.HERMES),
        [("edit", {"code": "x"})],
    ),
}


@pytest.fixture(params=[*WRITERS, *OTHERS])
def written(request):
    return OTHERS[request.param]() if request.param in OTHERS else as_the_model_writes(request.param)


def test_a_template_that_writes_minimaxs_calls_gets_that_format():
    template = (
        "{{ tools | tojson }}{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}"
        "{% if turn.tool_calls %}<minimax:tool_call>{% for call in turn.tool_calls %}"
        '<invoke name="{{ call.function.name }}">{% for key, it in call.function.arguments.items() %}'
        '<parameter name="{{ key }}">{{ it if it is string else it | tojson }}</parameter>{% endfor %}'
        "</invoke>{% endfor %}</minimax:tool_call>{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    prompt = ChatProcessor(make_tokenizer(template)).prepare(ChatRequest(messages=ASK, tools=TOOLS))
    assert prompt.reply.tools is formats.MINIMAX_M2


def read_in_pieces(reply, pieces):
    parser = ReplyParser(reply)
    deltas = [delta for piece in pieces for delta in parser.push(piece)] + parser.push("", is_last=True)
    streamed = []
    for delta in deltas:
        if delta.opens_part:
            streamed.append([delta.part.kind, delta.part.name, ""])
        streamed[-1][2] += delta.text
    assert streamed == [[part.kind, part.name, part.text] for part in parser.transcript.parts]
    return streamed


def test_calls_are_read_the_same_however_the_stream_is_cut_and_wherever_it_ends(written):
    text, reply, calls = written
    transcript = parse_reply(reply, text)
    assert (calls_in(transcript), transcript.content, transcript.has_whole_calls) == (calls, "", True)
    assert transcript.reasoning == ("Let me see." if "Let me see." in text else "")
    rng = random.Random(0)
    for end in [*rng.sample(range(len(text)), 40), len(text)]:
        cuts = sorted(rng.choices(range(end + 1), k=rng.choice([2, 20, 200])))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, end], strict=True)]
        assert read_in_pieces(reply, pieces) == read_in_pieces(reply, [text[:end]])
        cut_short = parse_reply(reply, text[:end])
        if cut_short.has_whole_calls:
            assert calls_in(cut_short) == calls[: len(cut_short.tool_calls)]


@pytest.mark.parametrize("has_marks", [False, True])
def test_the_grammar_takes_the_models_own_calls_and_no_wrong_ones(written, has_marks):
    text, reply, _ = written
    accepts = WALKERS[has_marks].accepts
    for must_call in (False, True):
        grammar = grammar_of(ReplyFormat(**vars(reply) | {"must_call": must_call}), has_marks)
        assert accepts(grammar, text)
        for wrong in (text.replace("safe", "bold"), text.replace("code", "other")):
            assert wrong == text or not accepts(grammar, wrong)


@pytest.mark.parametrize("format", formats.TOOL_FORMATS, ids=lambda format: format.name)
def test_any_call_that_the_grammar_allows_is_read_as_a_valid_one(format):
    lamp = tool(
        "lamp", ["on"], on={"type": "boolean"}, level={"enum": [1, "1x", None]}, at={"type": "integer"}
    )
    reply = reply_format(format, functions=read_tools([lamp]), must_call=True)
    grammar = grammar_of(reply, has_marks=True)
    rng = random.Random(1)
    texts = [text for _ in range(8) if (text := WALKERS[True].sample(grammar, rng))]
    assert texts
    for text in texts:
        transcript = parse_reply(reply, text)
        assert transcript.has_whole_calls, text
        for _, arguments in calls_in(transcript):
            assert isinstance(arguments.pop("on"), bool) and isinstance(arguments.pop("at", 0), int), text
            assert arguments.pop("level", 1) in (1, "1x", None) and not arguments, text


ALL = '<tool_call>\n{"name": "edit_all", "arguments": {}}\n</tool_call>'
OBJECT = Schema({"type": "object"}, is_strict=True)


@pytest.mark.parametrize("has_marks", [False, True])
@pytest.mark.parametrize(
    ("given", "answer", "text", "is_allowed"),
    [
        ({}, None, "It is <b>cold</b>.", True),
        ({}, None, f"<think>Hm.</think>Wait.\n{ALL}\nAnd:\n{ALL} Done.", True),
        ({}, None, ALL.replace("edit_all", "other"), False),
        ({}, None, "<tool_call> and then prose", False),
        ({"may_call_several": False}, None, f"{ALL}\n{ALL}", False),
        ({"must_call": True}, None, "No.", False),
        ({"must_call": True}, None, f"<think>No.</think>\n\n{ALL}", True),
        ({}, OBJECT, '{"a": 1}', True),
        ({}, OBJECT, ALL, True),
        ({}, OBJECT, "No.", False),
        ({"functions": {}}, OBJECT, "<think>hm</think>{}", True),
        ({"functions": {}}, OBJECT, "<think>hm", False),
        ({"functions": {}, "starts_in_reasoning": True}, OBJECT, "hm\n</think>\n\n{}", True),
        ({"functions": {}, "starts_in_reasoning": True}, OBJECT, "{}", False),
        ({"functions": {}, "starts_in_answer": True}, OBJECT, "<think>hm</think>{}", False),
        ({"functions": {}}, 'start: "yes" | "no"', "<think>hm</think>\nno", True),
        ({"functions": {}}, 'start: "yes" | "no"', "yes", True),
        ({"functions": {}}, 'start: "a" "b"\n%ignore " "', "a b", True),
    ],
)
def test_the_grammar_allows_reasoning_and_then_only_answers_and_valid_calls(
    has_marks, given, answer, text, is_allowed
):
    grammar = grammar_of(reply_format(formats.HERMES, **given), has_marks, answer)
    assert WALKERS[has_marks].accepts(grammar, text) == is_allowed


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 3}', '{"name": "editor"}', "{", "[1]", " so {x}", ""]
)
@pytest.mark.parametrize("format", [formats.LLAMA, formats.PYTHONIC, formats.GRANITE])
def test_where_calls_have_no_opener_other_text_is_content(format, text):
    reply = reply_format(format)
    assert WALKERS[True].accepts(grammar_of(reply, has_marks=True), text)
    assert parse_reply(reply, text).content == text


@pytest.mark.parametrize("format", [formats.HERMES, formats.LLAMA, formats.HARMONY, formats.GLM])
def test_the_most_tools_that_a_request_may_have_can_be_called(format):
    many = [tool(f"f{index}", ["key"], key={"enum": [index]}) for index in range(MAX_TOOLS)]
    grammar = grammar_of(reply_format(format, functions=read_tools(many)), has_marks=True)
    for value, is_valid in [(200, True), (3, False)]:
        text = write_calls(format, as_message([("f200", {"key": value})])["tool_calls"])
        assert WALKERS[True].accepts(grammar, text) == is_valid


def test_llama_may_answer_in_json_or_call():
    grammar = grammar_of(reply_format(formats.LLAMA, answer_is_constrained=True), True, OBJECT)
    for text in ('{"name": "Ada"}', '<|python_tag|>{"name": "edit_all", "parameters": {}}'):
        assert WALKERS[True].accepts(grammar, text)


@pytest.mark.parametrize(
    ("given", "text", "content", "calls"),
    [
        ({}, f"1 <tool 2\n{ALL}\nAfter.", "1 <tool 2After.", 1),
        ({}, "Write <tool_call> to call. ", "Write <tool_call> to call. ", 0),
        ({}, "  <thin", "  <thin", 0),
        ({}, "a <think>b</think>", "a <think>b</think>", 0),
        ({}, "<think>a</think>\n\n    code", "    code", 0),
        ({"functions": {}}, f"Sure.\n{ALL}", "Sure.", 0),
        ({"answer_is_constrained": True}, json.dumps([ALL]), json.dumps([ALL]), 0),
        ({"answer_is_constrained": True}, ALL, "", 1),
    ],
)
def test_only_whole_marks_in_their_place_are_markup(given, text, content, calls):
    reply = reply_format(formats.HERMES, **given)
    transcript = parse_reply(reply, text)
    assert (transcript.content, len(transcript.tool_calls)) == (content, calls)
    assert read_in_pieces(reply, text) == read_in_pieces(reply, [text])


def test_arguments_stream_and_the_parser_holds_no_more_as_the_reply_grows():
    for format in (formats.HERMES, formats.QWEN3_CODER, formats.GEMMA4):
        call = write_calls(format, as_message([("edit", {"code": "word " * 2000})])["tool_calls"])
        parser = ReplyParser(reply_format(format))
        deltas = 0
        for word in f"<think>{'hm ' * 2000}</think>{'so ' * 2000}{call}".split(" "):
            deltas += len(parser.push(f"{word} "))
            assert len(parser._scanner._text) < 100
        assert deltas >= 6000
