"""What coding agents send is taken, and their tools' calls come back in their own form."""

import json
import random

import pytest

from tests.server.agent_sessions import COMMAND, QUERY, SEARCH_TURN, claude_code_session, codex_session
from tests.server.clients import message, post, respond
from tests.server.scripted import LIMITS, scripted_server
from tests.server.scripts import ASK, HERMES_CALL, OSLO, SCHEMA, THINK, template
from tp_engine.entrypoints.server.protocols.response_tools import CustomInput

PATCH = '*** Begin\n+print("é \\ 🙂")\n'
WEATHER = {"name": "weather", "input_schema": SCHEMA}


@pytest.fixture(scope="module")
def server():
    with scripted_server(max_body_size=20_000_000) as server:
        yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events_of(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]


def ignored_in(reply):
    assert reply.status_code == 200, reply.text
    return set(reply.headers.get("x-ignored-fields", "").split(",")) - {""}


def tokens_until(llm, text, mark):
    return len(llm.tokenizer.encode(text.partition(mark)[0], add_special_tokens=False))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_codexs_tools_are_called_as_functions_and_come_back_in_their_own_form(server, is_streamed):
    body = codex_session()[SEARCH_TURN + 1]
    calls = [
        call("apply_patch", input=PATCH),
        call("goals__get_goal", query="a"),
        call("tool_search", query="b"),
        call("web__fetch", query="c"),  # The search has loaded it.
    ]
    llm = server.load(template("qwen3"), "\n".join(calls), "Done.")
    output = respond(server, is_streamed, **body).output
    patch, goal, search, fetch = output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (goal.type, goal.namespace, goal.name) == ("function_call", "goals", "get_goal")
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "b"})
    assert (fetch.namespace, fetch.name, json.loads(fetch.arguments)) == ("web", "fetch", {"query": "c"})

    respond(server, is_streamed, **body | {"input": [*body["input"], *output]})
    assert "*** Begin" in llm.prompts[0] and "web_search" not in llm.prompts[0]
    for written in calls:
        assert json.dumps(json.loads(written.split("\n")[1]), ensure_ascii=False) in llm.prompts[1]


def test_a_custom_tools_input_streams_as_plain_text_however_it_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(
            rng.choices(['"', "\\", "\n", "u", "é", "🙂", "\ud83d", "}", " "], k=rng.randint(0, 12))
        )
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.7, indent=rng.choice([None, 1]))
        cuts = sorted(rng.choices(range(len(arguments)), k=8))
        reader = CustomInput()
        pieces = [arguments[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(map(reader.push, pieces)) == text


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        ({"type": "function", "name": "get_goal"}, "goals__get_goal"),
        (
            {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "web_search"}, {"type": "tool_search"}],
            },
            "tool_search",
        ),
    ],
)
def test_tool_choice_names_any_tool_of_the_client(server, choice, name):
    arguments = {"input" if name == "apply_patch" else "query": "x"}
    server.load(template("qwen3"), call(name, **arguments), call("exec_command", command="x"))
    body = codex_session()[0] | {"tool_choice": choice}
    assert post(server, "/v1/responses", body).json()["status"] == "completed"
    assert "the grammar bars" in post(server, "/v1/responses", body).text


def test_what_only_a_hosted_service_does_is_left_out_and_named(server):
    server.load(template("qwen3"), *["Fine."] * 5)
    chat = {"messages": ASK, "tools": [{"type": "web_search"}]}
    assert ignored_in(post(server, "/v1/chat/completions", chat)) == {"tools[].web_search"}

    codex = codex_session()[-1]
    usual = {"tools[].web_search", "tools[].external_web_access", "tools[].format", "text.verbosity"}
    assert ignored_in(post(server, "/v1/responses", codex)) == usual
    codex["input"] += [{"type": "future_item"}, {"role": "user", "content": "Hi", "mood": "calm"}]
    reply = post(server, "/v1/responses", codex | {"store": True, "truncation": "auto"})
    assert ignored_in(reply) - usual == {"store", "truncation", "input[].future_item", "input[].mood"}
    assert reply.json()["store"] is False

    claude = claude_code_session()[-1]
    assert ignored_in(post(server, "/v1/messages", claude)) == {"tools[].web_search_20250305"}
    claude["messages"][0]["content"][0]["mood"] = "calm"
    assert "messages[].content[].mood" in ignored_in(post(server, "/v1/messages", claude))


def test_the_calls_of_hosted_tools_in_a_history_are_kept(server):
    llm = server.load(template("gptoss"), *["<|channel|>final<|message|>Fine."] * 2)
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "asked-1"}}
    remote = {"type": "mcp_call", "id": "mcp_1", "name": "look", "arguments": "asked-2", "output": "found-1"}
    respond(server, False, input=[*ASK, search, remote, *ASK])
    assert all(text in llm.prompts[0] for text in ("asked-1", "asked-2", "found-1"))
    blocks = [
        {"type": "server_tool_use", "id": "s_1", "name": "web_search", "input": {"query": "asked-1"}},
        {"type": "web_search_tool_result", "tool_use_id": "s_1", "content": [{"title": "found-1"}]},
        {"type": "text", "text": "said-1"},
    ]
    message(server, False, messages=[*ASK, {"role": "assistant", "content": blocks}, *ASK])
    assert all(text in llm.prompts[1] for text in ("asked-1", "found-1", "said-1"))


def test_the_billing_header_is_left_out_and_nothing_else_is(server):
    llm = server.load(template("qwen3"), *["Fine."] * 3)
    header = "x-anthropic-billing-header: cch=1f;"
    for system in (
        "Be brief.",
        f"{header}\nBe brief.",
        [{"type": "text", "text": text} for text in (header, "Be brief.")],
    ):
        message(server, False, system=system)
    assert len(set(llm.prompts)) == 1


def test_documents_search_results_and_loaded_tools_are_put_in_words(server):
    llm = server.load(template("qwen3"), call("Fetch", query="a"), call("Late", command="b"))
    body = claude_code_session()[SEARCH_TURN + 1]
    found = {"source": "https://a.test", "title": "A title", "content": [{"type": "text", "text": "A hit"}]}
    blocks = [
        {"type": "document", "source": {"type": "text", "data": "A page"}, "context": "A context"},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "A chunk"}]}},
        {"type": "search_result", **found},
    ]
    late = {"type": "tool_definition", "definition": {"name": "Late", "input_schema": COMMAND}}
    body["messages"] += [
        {"role": "user", "content": blocks},
        {"role": "system", "content": [{"type": "tool_addition", "tool": late}]},
    ]
    assert [post(server, "/v1/messages", body).json()["content"][0]["name"] for _ in "12"] == [
        "Fetch",
        "Late",
    ]
    listed, _, rest = llm.prompts[0].partition("Mend it.")
    assert "Gets a page." not in listed
    wanted = (
        "Gets a page.",
        "A page",
        "A context",
        "A chunk",
        "https://a.test",
        "A title",
        "A hit",
        '"Late"',
    )
    assert all(text in rest for text in wanted)
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    body["messages"].append({"role": "user", "content": [pdf]})
    assert "only text" in post(server, "/v1/messages", body).json()["error"]["message"]


def test_a_deferred_tool_that_no_search_can_load_is_listed(server):
    llm = server.load(template("qwen3"), "Fine.", "Fine.")
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "search"}
    deferred = {"name": "deferred", "defer_loading": True}
    message(server, False, tools=[WEATHER, hosted, deferred | {"input_schema": QUERY}])
    functions = [{"type": "function", "name": "weather"}, {"type": "function", **deferred}]
    respond(server, False, input="?", tools=[*functions, {"type": "tool_search"}])
    assert all('"deferred"' in prompt for prompt in llm.prompts)


def test_a_long_namespace_is_refused_before_it_is_copied_into_its_tools(server):
    server.load(template("qwen3"))
    tools = [{"type": "namespace", "name": "n" * 1000, "tools": [{"type": "function", "name": "f"}]}]
    assert "A namespace's name" in post(server, "/v1/responses", {"input": "?", "tools": tools}).text


def test_a_request_may_have_hundreds_of_tools(server):
    server.load(template("qwen3"), call("tool_399", query="a"))
    tools = [{"name": f"tool_{number}", "input_schema": QUERY} for number in range(400)]
    assert message(server, False, tools=tools).content[0].name == "tool_399"


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("mark", ['{"city', "slo"])
def test_on_messages_a_call_that_is_cut_short_is_left_out(server, is_streamed, mark):
    llm = server.load(template("qwen3"), f"{HERMES_CALL}\n{HERMES_CALL}")
    limit = tokens_until(llm, f"{HERMES_CALL}\n", "\0") + tokens_until(llm, HERMES_CALL, mark)
    reply = message(server, is_streamed, tools=[WEATHER], max_tokens=limit)
    assert (reply.stop_reason, [block.input for block in reply.content]) == ("max_tokens", [OSLO])


def test_on_messages_a_tool_may_ask_for_its_input_as_it_is_written(server):
    llm = server.load(template("qwen3"), HERMES_CALL, HERMES_CALL)
    body = {"messages": ASK, "stream": True, "max_tokens": tokens_until(llm, HERMES_CALL, "slo")}
    held = events_of(post(server, "/v1/messages", body | {"tools": [WEATHER]}))
    assert {event["type"] for event in held} == {"message_start", "ping", "message_delta", "message_stop"}
    eager = events_of(
        post(server, "/v1/messages", body | {"tools": [WEATHER | {"eager_input_streaming": True}]})
    )
    assert "".join(event.get("delta", {}).get("partial_json", "") for event in eager) == '{"city": "O'


def test_a_custom_call_that_is_cut_short_is_never_done(server):
    written = call("apply_patch", input=PATCH)
    llm = server.load(template("qwen3"), written)
    body = codex_session()[0] | {"stream": True, "max_output_tokens": tokens_until(llm, written, "print")}
    events = events_of(post(server, "/v1/responses", body))
    assert "".join(event.get("delta", "") for event in events) == "*** Begin\n+"
    assert not any(event["type"].endswith(".done") for event in events)
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["incomplete"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_response_may_leave_out_the_reasoning(server, is_streamed):
    server.load(template("qwen3"), f"{THINK}Fine.")
    response = respond(server, is_streamed, input="?", extra_body={"include_reasoning": False})
    assert [item.type for item in response.output] == ["message"] and response.output_text == "Fine."


def test_a_response_is_json_whatever_numbers_it_repeats(server):
    server.load(template("qwen3"), "Fine.")
    body = '{"input": "?", "metadata": {"a": NaN, "b": [-Infinity, 1e999, 1.5]}}'
    headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
    reply = server.http.post("/v1/responses", content=body, headers=headers)
    assert json.loads(reply.text, parse_constant=pytest.fail)["metadata"] == {
        "a": None,
        "b": [None, None, 1.5],
    }


@pytest.mark.parametrize("characters", [200, 20_000])
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_look_for(
    server, monkeypatch, characters
):
    server.load(template("switch"))
    monkeypatch.setattr(LIMITS, "max_seq_len", 100)
    turns = [{"role": "user", "content": "x" * characters}]
    for path, body in [
        ("/v1/chat/completions", {"messages": turns}),
        ("/v1/responses", {"input": turns}),
        ("/v1/messages", {"messages": turns, "max_tokens": 32_000}),
    ]:
        reply = post(server, path, body)
        words = reply.json()["error"]["message"]
        assert reply.status_code == 400
        assert "prompt is too long" in words and "This model's maximum context length is 100 tokens" in words
