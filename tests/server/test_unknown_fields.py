"""The fields of other servers' clients. One that is unknown is ignored, and named in a header and the log."""

import logging

import pytest

from tests.server.clients import post
from tests.server.scripted import KEY, scripted_server
from tests.server.scripts import ASK, FUNCTION, template

CHAT = "/v1/chat/completions"
BODIES = {
    "/v1/completions": {"prompt": "a"},
    CHAT: {"messages": ASK},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": ASK, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def ignored(server, path, given, script="Fine."):
    server.load(template("qwen3"), script)
    reply = post(server, path, BODIES[path] | given)
    assert reply.status_code == 200, reply.text
    return reply.headers.get("x-ignored-fields")


@pytest.mark.parametrize("path", BODIES)
def test_every_route_ignores_and_names_an_unknown_field(server, path, caplog):
    caplog.set_level(logging.WARNING, "tp_engine")
    name = f"new{path.replace('/', '_')}"
    assert ignored(server, path, {"user": "me", "absent": None}) is None
    assert ignored(server, path, {name: {"a": "secret"}}) == name
    assert name in caplog.text and "secret" not in caplog.text
    if "token" not in path:
        assert ignored(server, path, {name: 1, "stream": True}) == name


@pytest.mark.parametrize(
    ("path", "given", "names"),
    [
        (CHAT, {"stream": True, "stream_options": {"new": 1}}, "stream_options.new"),
        (CHAT, {"messages": [ASK[0] | {"new": 1}] * 3}, "messages[].new"),
        (CHAT, {"tools": [{"type": "function", "function": FUNCTION | {"new": 1}}]}, "tools[].function.new"),
        (CHAT, {"response_format": {"type": "text", "new": 1}}, "response_format.new"),
        (CHAT, {"structured_outputs": {"regex": ".*", "new": 1}}, "structured_outputs.new"),
        (CHAT, {"store": True, "verbosity": "low"}, "store,verbosity"),
        (CHAT, {"store": False, "chat_template_kwargs": {"new": 1}, "metadata": {"new": 1}}, None),
        ("/v1/responses", {"reasoning": {"effort": "low", "new": 1}}, "reasoning.new"),
        ("/v1/messages", {"thinking": {"type": "adaptive", "new": 1}}, "thinking.new"),
    ],
)
def test_nested_fields_are_named_by_their_path(server, path, given, names):
    assert ignored(server, path, given) == names


def test_the_names_are_escaped_and_bounded(server):
    assert ignored(server, CHAT, {"a\r\nb: é,": 1}) == "a%0D%0Ab:%20%C3%A9%2C"
    half_a_character = b'{"\\ud83d": 1, "tokens": [5]}'
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    reply = server.http.post("/detokenize", content=half_a_character, headers=headers)
    assert reply.headers["x-ignored-fields"] == "%3F"
    header = ignored(server, CHAT, {f"{index}{'é' * 100}": 1 for index in range(100)})
    assert len(header) < 2048 and header.endswith(",...")


@pytest.mark.parametrize(
    "given",
    [{"use_beam_search": True}, {"grammar": "start: /a/"}, {"lora": "a"}, {"chat_template": "{{ 1 }}"}],
)
def test_a_known_field_that_cannot_be_honoured_is_refused(server, given):
    server.load(template("qwen3"))
    reply = post(server, CHAT, BODIES[CHAT] | given)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *given)


def test_the_servers_flag_puts_usage_in_every_chunk():
    with scripted_server(enable_force_include_usage=True) as server:
        server.load(template("switch"), "abc")
        chunks = server.openai.chat.completions.create(model="scripted", messages=ASK, stream=True)
        assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 4, 4, 4]


def test_vllms_earlier_names_still_constrain_the_text(server):
    server.load(template("switch"), "maybe")
    assert "the grammar bars" in post(server, CHAT, BODIES[CHAT] | {"guided_choice": ["yes", "no"]}).text
