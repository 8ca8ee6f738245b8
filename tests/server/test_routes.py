"""Each route checks its key and its body, refuses in its own shape, and is logged."""

import json
import logging

import anthropic
import openai
import pytest

from tests.server.clients import (
    MODEL,
    chat,
    message,
    post,
    respond,
)
from tests.server.scripted import scripted_server
from tests.server.scripts import (
    ASK,
    TOOLS,
    template,
)
from tp_engine.entrypoints.server.logs import JsonFormatter


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def test_tokenize_gives_the_prompts_tokens_and_detokenize_its_text(server):
    llm = server.load(template("qwen3"), "Fine.")
    chat(server, False, tools=TOOLS)
    tokens = post(server, "/tokenize", {"messages": ASK, "tools": TOOLS}).json()["tokens"]
    assert post(server, "/detokenize", {"tokens": tokens}).json() == {"prompt": llm.prompts[0]}
    reply = post(server, "/tokenize", {"prompt": "in the", "return_token_strs": True}).json()
    assert (reply["count"], reply["token_strs"]) == (3, ["<s>", "in", " the"])


ROUTES = {
    "/v1/responses": {"input": "?"},
    "/v1/messages": {"messages": ASK, "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/tokenize": {"prompt": "?"},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize("path", ROUTES)
def test_each_route_checks_the_key_and_the_size_and_refuses_in_its_own_shape(server, path):
    server.load(template("switch"), "Fine.")
    body = ROUTES[path]
    assert post(server, path, body).status_code == 200
    for reply, status, anthropic_type in [
        (post(server, path, body, key="wrong"), 401, "authentication_error"),
        (post(server, path, body | {"user": "x" * 100_000}), 413, "request_too_large"),
        (post(server, path, body | {"model": "other"}), 404, "not_found_error"),
        (post(server, path, body | {"use_beam_search": True}), 400, "invalid_request_error"),
        (post(server, path, {}), 400, "invalid_request_error"),
    ]:
        error = reply.json()["error"]
        assert reply.status_code == status and error["message"]
        if path.startswith("/v1/messages"):
            assert (reply.json()["type"], error["type"]) == ("error", anthropic_type)
        else:
            assert error.keys() == {"message", "type", "param", "code"}


def test_only_probes_need_no_key(server):
    server.load(template("switch"))
    statuses = {"/live": 200, "/health": 200, "/ping": 200, "/version": 401, "/v1/responses/resp_1": 401}
    assert {path: server.http.get(path).status_code for path in statuses} == statuses
    assert (
        "access-control-allow-origin" not in server.http.get("/live", headers={"origin": "http://a"}).headers
    )


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "given", "problem"),
    [
        ("/v1/responses", {"previous_response_id": "resp_1"}, "stores no responses"),
        ("/v1/responses", {"background": True}, "stores no responses"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no responses"),
        (
            "/v1/responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "cannot run",
        ),
        ("/v1/responses", {"input": user({"type": "input_image", "image_url": "x"})}, "no images"),
        (
            "/v1/responses",
            {"input": user({"type": "input_file", "file_id": "x"})},
            "no audio, video or files",
        ),
        ("/v1/responses", {"input": [5]}, "input[0] must be"),
        ("/v1/responses", {"max_output_tokens": 0}, "max_output_tokens must be"),
        ("/v1/messages", {"messages": user({"type": "image", "source": {}})}, "neither a URL nor"),
        ("/v1/messages", {"messages": user({"type": "tool_use"})}, "lacks a field"),
        ("/v1/messages", {"tool_choice": {"type": "tool", "name": "absent"}}, "not among the tools"),
        ("/v1/messages", {"n": 2}, "n is not a parameter"),
        ("/v1/chat/completions", {"messages": user({"type": "input_audio", "input_audio": {}})}, "no audio"),
        (
            "/v1/chat/completions",
            {"messages": ASK, "chat_template_kwargs": {"tools": []}},
            "cannot set tools",
        ),
        ("/detokenize", {"tokens": [10**30]}, "must be ids"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(server, path, given, problem):
    server.load(template("switch"))
    reply = post(server, path, ROUTES.get(path, {}) | given)
    assert reply.status_code == 400 and problem in reply.json()["error"]["message"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_client_raises_when_the_engine_gives_up(server, is_streamed):
    server.load(template("switch"), *[RuntimeError("it broke")] * 3)
    with pytest.raises(openai.APIError, match="it broke"):
        chat(server, is_streamed)
    with pytest.raises(openai.APIError, match="it broke"):
        respond(server, is_streamed, input="?")
    with pytest.raises(anthropic.APIError, match="it broke"):
        message(server, is_streamed)


def test_the_access_log_has_the_requests_id_and_none_of_its_text(caplog):
    caplog.set_level(logging.INFO, "tp_engine.access")
    with scripted_server(root_path="/llm", allowed_origins=["http://app"]) as server:
        server.load(template("switch"), "Fine.", "Fine.")
        headers = {"x-request-id": "mine-1", "origin": "http://app"}
        raw = server.openai.chat.completions.with_raw_response.create(
            model=MODEL, messages=ASK, extra_headers=headers
        )
        assert (raw.parse().id, raw.headers["x-request-id"]) == ("chatcmpl-mine-1", "mine-1")
        assert raw.headers["access-control-allow-origin"] == "http://app"
        reply = post(server, "/llm/v1/chat/completions", {"messages": ASK, "request_id": "mine-2"})
        assert reply.json()["id"] == "chatcmpl-mine-2"
        post(server, "/a%0Ab?key=secret", {})
    lines = [json.loads(JsonFormatter().format(r)) for r in caplog.records if r.name == "tp_engine.access"]
    assert [(line["request_id"], line["output_tokens"]) for line in lines[:2]] == [
        ("mine-1", 5),
        ("mine-2", 5),
    ]
    assert (lines[2]["path"], lines[2]["status"]) == ("/a%0Ab", 404)
    assert not any(text in json.dumps(lines) for text in ("cold", "Fine", "secret"))
