"""What each API makes of reasoning: calls within it, stop strings, its budget, and hiding it."""

import json

import anthropic
import pytest

from tests.server.clients import (
    MODEL,
    chat,
    message,
    respond,
    talk_by_chat,
    talk_by_messages,
    talk_by_responses,
)
from tests.server.scripted import ScriptedLLM, scripted_server
from tests.server.scripts import (
    ANSWER,
    ASK,
    HARMONY_REASONING,
    HERMES_CALL,
    JSON_OSLO,
    OSLO,
    REASONING,
    SCHEMA,
    THINK,
    TOOLS,
    template,
)
from tp_engine import SamplingParams
from tp_engine.frontend.choice import Choice
from tp_engine.messages import Logprob

# For a template, what its model writes before its answer.
BEFORE_ANSWER = {
    "qwen3": THINK,
    "qwen3_6": f"{REASONING}\n</think>\n\n",
    "mistral_medium_3_5": f"[THINK]{REASONING}[/THINK]",
    "gemma4_v5": f"<|channel>thought\n{REASONING}\n<channel|>",
    "gptoss": f"{HARMONY_REASONING}<|channel|>final<|message|>",
}
BARE_CALL = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def in_python(name, text, params, **given):
    """What `LLM.chat` returns."""
    llm = ScriptedLLM(template(name))
    job = llm.prepare({"messages": ASK, **given}, params)
    llm.write(job.choices[0], text)
    return job.result().outputs[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", f"<think>\n{REASONING}\n{HERMES_CALL}"),
        ("qwen3_6", f"{REASONING}\n</think>\n\n{BARE_CALL}"),
        ("qwen3_6", f"{REASONING}\n\n{BARE_CALL}\n</tool_call>"),
        ("gptoss", f"{HARMONY_REASONING}<|channel|>analysis to=functions.weather code<|message|>{JSON_OSLO}"),
    ],
)
def test_a_call_out_of_its_usual_place_is_a_call_on_every_api(server, name, text):
    server.load(template(name), *[text, BEFORE_ANSWER[name] + ANSWER] * 6)
    for talk in (talk_by_chat, talk_by_responses, talk_by_messages):
        for is_streamed in (False, True):
            assert talk(server, is_streamed) == (REASONING, "weather", OSLO, ANSWER)
    output = in_python(name, text, SamplingParams(), tools=TOOLS)
    assert (output.reasoning, [json.loads(call.arguments) for call in output.tool_calls]) == (
        REASONING,
        [OSLO],
    )


@pytest.mark.parametrize("name", BEFORE_ANSWER)
def test_stop_strings_apply_to_the_answer_and_not_to_the_reasoning(server, name):
    text = f"{BEFORE_ANSWER[name]}Yes, I should say."
    stops = ["should", "\n", "think", "<|"]
    server.load(template(name), *[text] * 6)
    for is_streamed in (False, True):
        (choice,) = chat(server, is_streamed, stop=stops).choices
        assert (choice.message.reasoning, choice.message.content) == (REASONING, "Yes, I ")
        assert respond(server, is_streamed, input="?", extra_body={"stop": stops}).output_text == "Yes, I "
        reply = message(server, is_streamed, stop_sequences=stops)
        assert (reply.content[0].thinking, reply.content[1].text) == (REASONING, "Yes, I ")
        assert reply.stop_sequence == "should"
    output = in_python(name, text, SamplingParams(stop=stops))
    assert (output.reasoning, output.content, output.stop_reason) == (REASONING, "Yes, I ", "should")


def test_a_stop_string_may_begin_an_answer_that_has_no_reasoning():
    assert in_python("qwen3", "<thin air", SamplingParams(stop="<thin ")).text == ""


@pytest.mark.parametrize("stop", [None, ["Yes, é -5"]])
@pytest.mark.parametrize("name", BEFORE_ANSWER)
def test_hidden_reasoning_is_not_in_the_logprobs_or_the_token_ids(server, name, stop, monkeypatch):
    add = Choice.add
    monkeypatch.setattr(
        Choice, "add", lambda self, token, _: add(self, token, Logprob(-1.0, [(token, -1.0)]))
    )
    llm = server.load(template(name), *[BEFORE_ANSWER[name] + ANSWER] * 2)
    body = {"messages": ASK, "include_reasoning": False, "logprobs": True, "return_token_ids": True}
    body |= {"model": MODEL, "top_logprobs": 1, "stop": stop}
    headers = {"Authorization": "Bearer key"}
    for is_streamed in (False, True):
        text = server.http.post(
            "/v1/chat/completions", json=body | {"stream": is_streamed}, headers=headers
        ).text
        chunks = [line.removeprefix("data: ") for line in text.splitlines() if "{" in line]
        choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
        ids = [id for choice in choices for id in choice["token_ids"]]
        scored = [
            entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]
        ]
        assert llm.tokenizer.decode(ids, skip_special_tokens=False) == f"{ANSWER}</s>"
        assert b"".join(bytes(entry["bytes"]) for entry in scored).decode() == f"{ANSWER}</s>"
        assert "reasoning_content" not in text


def test_every_api_takes_a_budget(server):
    """The scripted model fails if it is stopped from writing its script."""
    llm = server.load(template("qwen3"))
    length = len(llm.tokenizer.encode(f"\n{REASONING}\n", add_special_tokens=False))
    for budget, status in [(length, 200), (length - 1, 500), (-1, 200), (-2, 400), (1.5, 400)]:
        bodies = {
            "/v1/chat/completions": {"messages": ASK, "thinking_token_budget": budget},
            "/v1/completions": {"prompt": "?", "max_tokens": 99, "thinking_token_budget": budget},
            "/v1/responses": {"input": "?", "thinking_token_budget": budget},
            "/v1/messages": {
                "messages": ASK,
                "max_tokens": 99,
                "thinking": {"type": "enabled", "budget_tokens": budget},
            },
        }
        for path, body in bodies.items():
            llm.script = [THINK + ANSWER]
            response = server.http.post(path, json=body, headers={"Authorization": "Bearer key"})
            assert response.status_code == status, (path, response.text)
            assert status != 500 or "the grammar bars" in response.text


def test_a_model_that_does_not_reason_needs_no_budget(server):
    llm = server.load(template("gemma3"), ANSWER)
    for mark in ("<think>", "[THINK]"):  # The tests' tokenizer has every model's marks.
        del llm.tokenizer.added_tokens[mark]
    reply = message(server, False, thinking={"type": "enabled", "budget_tokens": 0})
    assert reply.content[0].text == ANSWER
    with pytest.raises(anthropic.BadRequestError, match=r"thinking\.budget_tokens"):
        message(server, False, thinking={"type": "enabled", "budget_tokens": -2})


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_structural_tag_may_hold_the_calls_of_a_chat(server, is_streamed):
    server.load(template("qwen3"), f"{THINK}Wait.\n{HERMES_CALL}")
    begin, end = HERMES_CALL.split(JSON_OSLO)
    tag = {"structures": [{"begin": begin, "schema": SCHEMA, "end": end}], "triggers": ["<tool_call>"]}
    extra = {"response_format": {"type": "structural_tag", **tag}}
    (choice,) = chat(server, is_streamed, tools=TOOLS, extra_body=extra).choices
    assert (choice.message.reasoning, choice.message.content) == (REASONING, "Wait.")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == OSLO
