"""The official clients hold conversations with reasoning and calls, on each API and in each format."""

import openai
import pydantic
import pytest

from tests.server.clients import (
    MODEL,
    chat,
    message,
    post,
    respond,
    talk_by_chat,
    talk_by_messages,
    talk_by_responses,
)
from tests.server.scripted import ScriptedLLM, scripted_server
from tests.server.scripts import (
    ANSWER,
    ASK,
    FUNCTION,
    HERMES_CALL,
    JSON_OSLO,
    OSLO,
    REASONING,
    SCHEMA,
    SCRIPTS,
    TOOLS,
    template,
)
from tp_engine import SamplingParams


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_client_finishes_a_conversation_with_a_call_and_the_model_sees_the_same_prompts(server, name):
    llm = server.load(template(name), *SCRIPTS[name] * 6)
    reasoning = REASONING if REASONING in SCRIPTS[name][0] else ""
    for talk in (talk_by_chat, talk_by_responses, talk_by_messages):
        for is_streamed in (False, True):
            assert talk(server, is_streamed) == (reasoning, "weather", OSLO, ANSWER)
    assert all(part in llm.prompts[1] for part in ("Looks outside.", "Oslo", "minus four"))
    assert len(set(llm.prompts[::2])) == 1
    if name != "mistral_nemo":  # Its prompt has the calls' ids.
        assert len(set(llm.prompts[1::2])) == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_call_that_is_cut_short_is_no_error_and_does_not_claim_to_be_whole(server, is_streamed):
    llm = server.load(template("qwen3"), *[HERMES_CALL] * 3)
    limit = len(llm.tokenizer.encode(HERMES_CALL.partition("slo")[0], add_special_tokens=False))
    (choice,) = chat(server, is_streamed, tools=TOOLS, max_tokens=limit).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "length",
        '{"city": "O',
    )
    tools = [{"type": "function", **FUNCTION}]
    response = respond(server, is_streamed, input="?", tools=tools, max_output_tokens=limit)
    assert (response.incomplete_details.reason, response.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    assert message(server, is_streamed, tools=tools, max_tokens=limit).stop_reason == "max_tokens"


class Place(pydantic.BaseModel):
    country: str
    city: str


def test_a_schema_binds_after_the_reasoning_which_is_counted(server):
    answer = '<think>hm</think>{"city": "Oslo", "country": "NO"}'
    server.load(template("switch"), *[answer] * 4, "<think>hm</think>{}", "<think>hm</think>no")
    expected = Place(country="NO", city="Oslo")
    reply = server.openai.chat.completions.parse(model=MODEL, messages=ASK, response_format=Place)
    assert (reply.choices[0].message.parsed, reply.choices[0].message.reasoning) == (expected, "hm")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    assert chat(server, True, response_format=Place).choices[0].message.parsed == expected
    response = server.openai.responses.parse(model=MODEL, input="?", text_format=Place)
    assert (response.output_parsed, response.usage.output_tokens_details.reasoning_tokens) == (expected, 4)
    assert respond(server, True, input="?", text_format=Place).output_parsed == expected
    assert chat(server, False, response_format={"type": "json_object"}).choices[0].message.content == "{}"
    choices = {"structured_outputs": {"choice": ["yes", "no"]}}
    assert chat(server, False, extra_body=choices).choices[0].message.content == "no"


def test_in_python_a_constrained_text_is_the_answer_alone():
    llm = ScriptedLLM(template("switch"))
    for params, text in [(SamplingParams(json_schema={}), "{}"), (SamplingParams(), "<think>hm</think>{}")]:
        job = llm.prepare({"messages": ASK}, params)
        llm.write(job.choices[0], "<think>hm</think>{}")
        (output,) = job.result().outputs
        assert (output.text, output.reasoning, output.content) == (text, "hm", "{}")


def test_template_options_reach_the_template(server):
    llm = server.load(template("switch"), *["Fine."] * 7)
    begun = [*ASK, {"role": "assistant", "content": "The answer is"}]
    chat(server, False, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    chat(server, False, reasoning_effort="none")
    chat(server, False, reasoning_effort="high")
    respond(server, False, input="?", reasoning={"effort": "low"})
    message(server, False, thinking={"type": "disabled"})
    chat(
        server,
        False,
        messages=begun,
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
    )
    message(server, False, messages=begun)
    assert [prompt.rpartition("assistant\n")[2] for prompt in llm.prompts] == [
        "<think></think>",
        "none<think></think>",
        "high",
        "low",
        "none<think></think>",
        "The answer is",
        "The answer is",
    ]


def test_the_servers_defaults_and_parsers_apply_unless_a_request_says_otherwise():
    settings = {"default_chat_template_kwargs": {"enable_thinking": False}, "tool_call_parser": "mistral"}
    with scripted_server(
        **settings, reasoning_parser="mistral", served_model_name=[MODEL, "alias"]
    ) as server:
        llm = server.load(
            template("switch"), "Fine.", f"[THINK]hm[/THINK][TOOL_CALLS]weather[ARGS]{JSON_OSLO}"
        )
        assert chat(server, False, model="alias").model == MODEL
        reply = chat(server, False, reasoning_effort="low", tools=TOOLS).choices[0].message
        assert (reply.reasoning, reply.tool_calls[0].function.arguments) == ("hm", JSON_OSLO)
        assert [prompt.endswith("</think>") for prompt in llm.prompts] == [True, False]
        assert [card.id for card in server.openai.models.list()] == [MODEL, "alias"]


def test_with_tool_choice_none_gpt_oss_must_answer(server):
    server.load(template("gptoss"), *SCRIPTS["gptoss"])
    with pytest.raises(openai.InternalServerError, match="the grammar bars"):
        chat(server, False, tools=TOOLS, tool_choice="none")
    assert chat(server, False, tools=TOOLS, tool_choice="none").choices[0].message.content == ANSWER


@pytest.mark.parametrize("name", sorted(SCRIPTS.keys() - {"gptoss"}))
def test_with_tool_choice_none_no_markup_reaches_the_text(server, name):
    server.load(template(name), SCRIPTS[name][0])
    reply = chat(server, False, tools=TOOLS, tool_choice="none").choices[0].message
    assert not reply.content and reply.tool_calls is None


def test_allowed_tools_narrows_the_choice(server):
    tools = [*TOOLS, {"type": "function", "function": {"name": "get_date"}}]
    date_call = '<tool_call>\n{"name": "get_date", "arguments": {}}\n</tool_call>'
    for mode, script, is_allowed in [
        ("required", date_call, True),
        ("required", HERMES_CALL, False),
        ("required", "No.", False),
        ("auto", "No.", True),
    ]:
        server.load(template("qwen3"), script)
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
        reply = post(server, "/v1/chat/completions", {"messages": ASK, "tools": tools, "tool_choice": choice})
        assert reply.status_code == 200 if is_allowed else "the grammar bars" in reply.text


def test_what_openais_clients_send_is_taken(server):
    llm = server.load(template("switch"), *["Fine."] * 4)
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    chat(server, False, messages=[*ASK, refusal, {"role": "user", "content": []}])
    assert llm.prompts[0].endswith("assistant\nNo.<|turn|>user\n<|turn|>assistant\n")
    chat(
        server,
        False,
        prediction={"type": "content", "content": "Hi"},
        prompt_cache_options={"mode": "implicit"},
    )
    server.openai.completions.create(model=MODEL, prompt=None, max_tokens=4)
    assert llm.prompts[2] == "<s>"
    stopped = message(server, True, stop_sequences=["ne"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Fi",
        "stop_sequence",
        "ne",
    )


def test_usage_may_come_with_every_chunk(server):
    server.load(template("switch"), "abc")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.openai.chat.completions.create(
        model=MODEL, messages=ASK, stream=True, stream_options=options
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 4, 4, 4]
