"""What clients really put into conversations is taken on every API, and reaches the prompt."""

import json

import pytest

from tests.server.clients import post
from tests.server.scripted import scripted_server
from tests.server.scripts import ASK, template
from tp_engine.entrypoints.server.json_text import to_json

CHAT = "/v1/chat/completions"
CUT = "a\ud83d b"
MENDED = "a\ufffd b"
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits files."}}


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def send(server, path, body):
    """The client's own encoder would refuse half of a surrogate pair."""
    headers = {"authorization": "Bearer key", "content-type": "application/json"}
    return server.http.post(path, content=json.dumps(body), headers=headers)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": CUT, "echo": True}),
        (CHAT, {"messages": [{"role": "user", "content": CUT}]}),
        (CHAT, {"messages": ASK, "tools": [{"name": "f", "description": CUT}]}),
        (CHAT, {"messages": ASK, "documents": [{"text": CUT}]}),
        ("/v1/responses", {"input": "Hi", "instructions": CUT}),
        ("/v1/responses", {"input": "Hi", "instructions": CUT, "stream": True}),
        ("/v1/messages", {"messages": [{"role": "user", "content": CUT}], "max_tokens": 16}),
    ],
)
def test_half_of_a_surrogate_pair_is_replaced_in_the_prompt_and_the_reply(server, path, body):
    llm = server.load(template("qwen3"), "Fine.")
    reply = send(server, path, body)
    assert reply.status_code == 200, reply.text
    assert MENDED in llm.prompts[0] and "\\ud83d" not in reply.text


def test_a_reply_keeps_whole_pairs_and_text_that_only_looks_like_an_escape():
    assert json.loads(to_json(["🙂\ud83d🙂\ude42", "\\ud83d", "\\\ud83d"])) == [
        "🙂\ufffd🙂\ufffd",
        "\\ud83d",
        "\\\ufffd",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_takes_a_custom_tool_and_gives_its_calls_in_that_form(server, stream):
    written = json.dumps({"name": "patch", "arguments": {"input": 'new "text"\n'}})
    llm = server.load(template("qwen3"), f"<tool_call>\n{written}\n</tool_call>")
    earlier = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "old text"}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [earlier]}, {"role": "tool", "content": "Done."}]
    choice = {"type": "custom", "custom": {"name": "patch"}}
    reply = post(
        server, CHAT, {"messages": messages, "tools": [PATCH], "tool_choice": choice, "stream": stream}
    )
    if stream:
        chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    else:
        calls = reply.json()["choices"][0]["message"]["tool_calls"]
    assert (calls[0]["type"], calls[0]["custom"]["name"]) == ("custom", "patch")
    assert "".join(call["custom"]["input"] for call in calls) == 'new "text"\n'
    assert '{"input": "old text"}' in llm.prompts[0] and "Edits files." in llm.prompts[0]


def test_thinking_parts_tool_references_and_refusals_reach_the_prompt(server):
    llm = server.load(template("qwen3"), "Fine.")
    parts = [{"type": "thinking", "thinking": "A thought."}, {"type": "text", "text": "An answer."}]
    messages = [
        *ASK,
        {"role": "assistant", "content": "", "refusal": "I will not."},
        {"role": "user", "content": [{"type": "tool_reference", "name": "fetch"}]},
        {"role": "assistant", "content": parts},
    ]
    assert post(server, CHAT, {"messages": messages}).status_code == 200
    for text in ("I will not.", "The function fetch can", "<think>\nA thought.\n</think>\n\nAn answer."):
        assert text in llm.prompts[0]


def test_a_compaction_is_read_and_other_edits_of_the_context_are_named(server):
    llm = server.load(template("qwen3"), "Fine.")
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "A summary."}]}
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    body = {"messages": [*ASK, summary, *ASK], "max_tokens": 16, "context_management": {"edits": edits}}
    reply = post(server, "/v1/messages", body)
    assert reply.headers["x-ignored-fields"] == "context_management.edits[].clear_tool_uses_20250919"
    assert "A summary." in llm.prompts[0]


def test_an_answer_that_is_begun_cannot_be_held_to_json(server):
    server.load(template("qwen3"), "{}")
    begun = [*ASK, {"role": "assistant", "content": '{"city": '}]
    chat = {"continue_final_message": True, "response_format": {"type": "json_object"}}
    format = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    for path, body in ((CHAT, chat), ("/v1/messages", {"output_config": format, "max_tokens": 16})):
        reply = post(server, path, body | {"messages": begun})
        assert reply.status_code == 400 and "continue_final_message" in reply.text
    only_reasoning = [*ASK, {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\n"}]
    assert post(server, CHAT, chat | {"messages": only_reasoning}).status_code == 200
