"""No published template refuses a conversation or loses a text of it, and usual ones are left as they are."""

import json
import random
import re
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.conversations import (
    DESCRIPTIONS,
    NAMES,
    REQUESTS,
    chat_of,
    chat_request,
    random_conversation,
    shared_length,
)
from tests.chat.published import make_tokenizer, published_templates
from tests.server.agent_sessions import ANSWER_TURNS, claude_code_session, codex_session
from tests.server.scripts import OWN_TEMPLATES
from tp_engine.frontend.chat import templates
from tp_engine.frontend.chat.inlined_schemas import MAX_INLINED_CHARACTERS
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest

CONVERSATIONS_A_TEMPLATE = 12
TEXT = re.compile(r"text-\d+-end")


@cache
def all_templates():
    settings = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json")
    granite = json.loads(Path(settings).read_text())["chat_template"]
    return published_templates() | {"granite3_1": granite, "kimi": OWN_TEMPLATES["kimi"]}


@cache
def processor(name):
    return ChatProcessor(make_tokenizer(all_templates()[name]))


def prompt_of(name, chat, **options):
    return processor(name).prepare(ChatRequest.from_mapping(chat | options)).text


def conversation(shape, has_tools=False):
    """A request with a turn for each word: a role, `call`, `calls`, `text+call` or `result`."""
    messages = []
    waiting = []
    for place, word in enumerate(shape.split()):
        text = f"text-{place}-end"
        if word == "result":
            messages.append({"role": "tool", "tool_call_id": waiting.pop(0), "content": text})
        elif "call" in word:
            calls = []
            for number in range(2 if word == "calls" else 1):
                function = {"name": NAMES[number], "arguments": {"path": f"text-{place}0{number}-end"}}
                calls.append({"id": f"call_{place:02}_{number}", "type": "function", "function": function})
            waiting += [call["id"] for call in calls]
            messages.append(
                {"role": "assistant", "content": text if "text" in word else "", "tool_calls": calls}
            )
        else:
            messages.append({"role": word, "content": text})
    return chat_request(messages, has_tools)


def by_transformers(name, chat):
    """Empty if the template refuses."""
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    try:
        rendered, _ = render_jinja_template(
            [chat["messages"]], chat["tools"] or None, chat_template=all_templates()[name], **variables
        )
    except Exception:
        return ""
    return rendered[0]


@pytest.mark.parametrize("api", REQUESTS)
def test_any_order_of_roles_calls_and_results_is_taken_with_all_its_texts(api):
    assert len(all_templates()) >= 120
    for name in all_templates():
        rng = random.Random(f"{api} {name}")
        for _ in range(CONVERSATIONS_A_TEMPLATE):
            messages, texts = random_conversation(rng, length=rng.randint(1, 8))
            messages.insert(rng.randint(0, len(messages)), {"role": "user", "content": "Go on."})
            has_tools = rng.random() < 0.7
            prompt = prompt_of(name, chat_of(api, REQUESTS[api](messages, has_tools)))
            prompt = prompt.replace("< |", "<|")  # Muse Spark's templates escape the marks in a text.
            texts += ["Go on.", *(DESCRIPTIONS.values() if has_tools else ())]
            assert [text for text in texts if text not in prompt] == [], (name, messages)


@pytest.mark.parametrize(
    "shape",
    [
        "system user assistant user",
        "system system user",
        "user user",
        "assistant user",
        "user assistant system user",
        "system user call result call result assistant user",
        "user calls result result user",
    ],
)
def test_a_conversation_that_a_template_takes_in_order_gets_the_prompt_of_transformers(shape):
    request = conversation(shape, has_tools="call" in shape)
    wanted = TEXT.findall(json.dumps(request["messages"]))
    compared = 0
    for name in all_templates():
        expected = by_transformers(name, request)
        knows_tools = (
            not request["tools"]
            or processor(name)._probe(all_templates()[name], None).tool_support.lists_tools
        )
        if TEXT.findall(expected) == wanted and knows_tools and name != "kimi":  # Its ids are rewritten.
            assert prompt_of(name, request) == expected, name
            compared += 1
    assert compared > 45


@pytest.mark.parametrize(
    ("api", "requests"), [("messages", claude_code_session()), ("responses", codex_session())], ids=["m", "r"]
)
def test_within_a_run_of_calls_each_prompt_begins_with_the_one_before(api, requests):
    chats = [chat_of(api, body) for body in requests[: ANSWER_TURNS[0] + 1]]
    # These keep the reasoning of only the last reply, so they rewrite the one before it themselves.
    for name in all_templates().keys() - {"lfm2_2_5_v4", "lfm2_2_5_vl_v2"}:
        prompts = [prompt_of(name, chat) for chat in chats]
        for before, after in pairwise(prompts):
            *_, last_text = re.finditer(r"Mend it|/src|Output \d|Notice \d|Gets a page|web__fetch", before)
            assert shared_length(before, after) >= last_text.end(), name


@pytest.mark.parametrize("name", ["gptoss", "smollm3", "deepseek_r1_distill", "qwen3_5_think", "gemma3"])
def test_a_late_system_turn_stays_in_its_place(name):
    prompt = prompt_of(name, conversation("system developer user assistant system user"))
    assert TEXT.findall(prompt) == [f"text-{place}-end" for place in range(6)]


@pytest.mark.parametrize("name", ["gemma3", "mistral_nemo"])
def test_two_user_turns_in_a_row_are_joined(name):
    joined = {"messages": [{"role": "user", "content": "text-0-end\n\ntext-1-end"}], "tools": []}
    assert prompt_of(name, conversation("user user")) == by_transformers(name, joined)


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_where_a_turn_has_one_call_each_is_followed_by_its_own_result(name):
    request = conversation("user calls result result")
    question, calling, first, second = request["messages"]
    one, two = (calling | {"tool_calls": [call]} for call in calling["tool_calls"])
    expected = by_transformers(name, request | {"messages": [question, one, first, two, second]})
    assert prompt_of(name, request, messages=[question, calling, second, first]) == expected


def test_where_only_their_order_tells_results_apart_it_is_that_of_the_calls():
    request = conversation("user calls result result")
    question, calling, first, second = request["messages"]
    assert prompt_of("qwen3", request, messages=[question, calling, second, first]) == by_transformers(
        "qwen3", request
    )
    only_second = prompt_of("qwen3", request, messages=[question, calling, second])
    assert re.findall("<tool_response>\n(.*)", only_second) == ["No result has come.", "text-3-end"]


def test_text_beside_a_call_leaves_gemma_4_in_an_open_turn():
    for name in filter(re.compile("gemma4").match, all_templates()):
        prompt = prompt_of(name, conversation("user text+call result"))
        assert prompt.rpartition("<turn|>\n")[2].startswith("<|turn>model\n"), name


def test_kimis_earlier_calls_have_ids_in_its_own_form():
    request = conversation("user call result calls result result")
    request["messages"][1]["tool_calls"][0]["id"] = request["messages"][2]["tool_call_id"] = (
        "functions_read_0"
    )
    request["messages"][3]["tool_calls"][1]["id"] = "functions.list_files:7"
    ids = re.findall(r"<\|tool_call_begin\|>(.*?)<", prompt_of("kimi", request))
    assert ids == ["functions.read:0", "functions.read:1", "functions.list_files:7"]


def test_a_template_that_writes_calls_only_beside_null_content_has_its_own_format():
    request = conversation("user call result")
    as_published = json.loads(json.dumps(request))
    calling = as_published["messages"][1]
    calling["content"] = None
    calling["tool_calls"][0]["function"]["arguments"] = '{"path": "text-100-end"}'
    assert prompt_of("deepseekv3_v3", request) == by_transformers("deepseekv3_v3", as_published)
    offer = ChatRequest(**conversation("user", has_tools=True))
    assert processor("deepseekv3_v3").prepare(offer).reply.tools.name == "deepseek_v3"


def test_a_role_that_the_template_would_skip_becomes_the_users():
    assert "<|im_start|>user\ntext-0-end\n\ncritic: text-1-end" in prompt_of(
        "qwen3", conversation("user critic")
    )
    assert "ipython<|end_header_id|>" in prompt_of("llama3_1", conversation("user assistant ipython"))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen3_8", {"reasoning_effort": "high"}, "effort is set to xhigh"),
        ("qwen3_8", {"reasoning_effort": "minimal"}, "effort is set to low"),
        ("qwen3_8", {"reasoning_effort": "none"}, "<think>\n\n</think>"),
        ("qwen3_8", {"chat_template_kwargs": {"reasoning_effort": "max"}}, "effort is set to xhigh"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"enable_thinking": True}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"reasoning_effort": "none"}, '"reasoning_effort": "none"'),
        ("gptoss", {"reasoning_effort": "none"}, "Reasoning: low"),
        ("gptoss", {"enable_thinking": False}, "Reasoning: low"),
        ("gptoss", {"enable_thinking": True}, "Reasoning: medium"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("glm5_2", {"reasoning_effort": "low"}, "Effort: High"),  # The template alone would take Max.
        ("glm5_2", {"reasoning_effort": "max"}, "Effort: Max"),
    ],
)
def test_an_effort_level_that_the_template_lacks_becomes_the_nearest(name, options, expected):
    assert expected in prompt_of(name, conversation("user"), **options)


def test_every_template_takes_every_effort_level():
    for name in all_templates():
        for level in templates.EFFORT_LEVELS:
            assert "text-0-end" in prompt_of(name, conversation("user"), reasoning_effort=level), name


def test_every_template_takes_the_schemas_that_real_tools_have():
    properties = {
        "count": {"type": "integer", "enum": [1, 2], "default": 1},
        "either": {"oneOf": [{"type": "integer"}, {"type": "string"}], "default": None},
        "anything": True,
        "rows": {"type": "array", "items": True},
    }
    tools = [{"type": "function", "function": {"name": "odd", "parameters": {"properties": properties}}}]
    for name in all_templates():
        assert "either" in prompt_of(name, conversation("user"), tools=tools), name


def test_a_template_is_probed_once(monkeypatch):
    request = conversation(
        "system system user user text+call result calls result result system", has_tools=True
    )
    first = prompt_of("gptoss", request, reasoning_effort="none")
    monkeypatch.setattr(templates, "render_chat", None)
    assert prompt_of("gptoss", request, reasoning_effort="none") == first


def answered(content, **fields):
    request = conversation("user assistant user")
    request["messages"][1] |= {"content": content, **fields}
    return request


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *[
            (name, "<think>\nHidden.\n</think>\n\nSaid.")
            for name in ("qwen3", "qwen3_6", "glm4_7", "deepseekv3")
        ],
        ("qwen3_6", "Hidden.\n</think>\n\nSaid."),  # The prompt had the opening mark.
        ("deepseek_r1_distill", "Hidden.\n</think>\n\nSaid."),
        ("glm4_7", "Hidden.</think>Said."),
        ("gemma4", "<|channel>thought\nHidden.<channel|>Said."),
    ],
)
def test_reasoning_that_is_sent_back_in_the_content_gets_the_prompt_of_transformers(name, content):
    prompt = prompt_of(name, answered(content))
    assert prompt == by_transformers(name, answered(content)) and "Hidden." not in prompt
    assert "Said. It ends with </think> or <channel|>." in prompt_of(
        name, answered(f"{content} It ends with </think> or <channel|>.")
    )


def test_every_template_takes_a_result_as_the_only_turn_of_the_user():
    wrapped = "<tool_response>x</tool_response>"
    for name in all_templates():
        assert wrapped in prompt_of(name, {"messages": [{"role": "user", "content": wrapped}]}), name


def test_every_template_shows_documents_once():
    documents = [{"title": "A title", "text": "text-9-end"}]
    for name in all_templates():
        assert prompt_of(name, conversation("user"), documents=documents).count("text-9-end") == 1, name


def tool_with(definitions, **properties):
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    return [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}}]


def test_every_template_shows_what_a_schema_refers_to():
    node = {"$ref": "#/$defs/Node"}
    definitions = {
        "Node": {"type": "object", "properties": {"label": {"type": "string"}, "next": node}},
        "Colour": {"type": "string", "enum": ["crimson"]},
    }
    tools = tool_with(
        definitions, tree=node, colour={"anyOf": [{"$ref": "#/$defs/Colour"}, {"type": "null"}]}
    )
    for name in all_templates():
        prompt = prompt_of(name, conversation("user"), tools=tools)
        assert "label" in prompt and "crimson" in prompt, name
    request = conversation("user") | {"tools": tools}
    assert prompt_of("qwen3", request) == by_transformers("qwen3", request)


def test_references_that_multiply_are_expanded_only_so_far():
    definitions = {
        f"D{level}": {
            "type": "object",
            "properties": {key: {"$ref": f"#/$defs/D{level + 1}"} for key in "abcdefgh"},
        }
        for level in range(40)
    }
    tools = tool_with(definitions, x={"$ref": "#/$defs/D0"})
    assert len(prompt_of("gemma4", conversation("user"), tools=tools)) < 2 * MAX_INLINED_CHARACTERS
