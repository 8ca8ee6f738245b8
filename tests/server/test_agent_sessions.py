"""A coding agent's whole session finds its earlier turns in the prefix cache of a real server.

The model is the hardest case: a hybrid, which can reuse a prefix only up to a snapshot of its recurrent
state, and which drafts with its own layer.
"""

import json

import pytest

from tests.chat.conversations import chat_of, shared_length
from tests.chat.published import published_templates
from tests.draft_layers import with_draft_layer
from tests.server.agent_sessions import ANSWER_TURNS, claude_code_session, codex_session
from tests.server.running import serving
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest
from tp_engine.frontend.text import load_tokenizer
from tp_engine.kv_cache.state_manager import TEMPLATE_TAIL

PAGE = 4  # Tokens, as `serving` sets it.
SLACK = TEMPLATE_TAIL + PAGE  # How far before a prompt's end its snapshot may lie.
CONTEXT = 8192


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = with_draft_layer(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text").folder
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    (folder / "chat_template.jinja").write_text(published_templates()["qwen3_6"])
    return folder


@pytest.fixture(scope="module")
def server(hybrid):
    flags = f"--tp_size 1 --speculative mtp --num_draft_tokens 3 --max_seq_len {CONTEXT} --max_batch_size 4"
    with serving(hybrid, hybrid.parent / "log", flags) as server:
        server.logged("serving tiny")
        yield server
        assert server.metrics()["accepted_draft_tokens_total"] > 0


def run(server, path, requests, limit_name):
    """The number of tokens in each prompt, and how many of them were found in the cache."""
    for body in requests:
        status, reply = server.fetch(path, body | {limit_name: 8, "temperature": 0})
        assert status == 200, reply
        usage = reply["usage"]
        if path == "/v1/messages":
            cached = usage["cache_read_input_tokens"]
            yield usage["input_tokens"] + cached, cached
        else:
            yield usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("path", "requests", "limit_name"),
    [
        ("/v1/messages", claude_code_session(), "max_tokens"),
        ("/v1/responses", codex_session(context="all_turns"), "max_output_tokens"),
    ],
    ids=["Claude Code", "Codex"],
)
def test_from_the_second_turn_on_only_the_new_text_is_computed(server, path, requests, limit_name):
    lengths, hits = zip(*run(server, path, requests, limit_name), strict=True)
    assert all(hit > earlier - SLACK for earlier, hit in zip(lengths, hits[1:], strict=False)), (
        lengths,
        hits,
    )


def test_when_the_template_drops_earlier_reasoning_all_that_comes_before_it_is_reused(server, hybrid):
    requests = [body | {"cache_salt": "apart"} for body in codex_session()]
    tokenizer = load_tokenizer(resolve_model(str(hybrid)))
    processor = ChatProcessor(tokenizer)
    texts = [
        processor.prepare(ChatRequest.from_mapping(chat_of("responses", body))).text for body in requests
    ]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    hits = [hit for _, hit in run(server, "/v1/responses", requests, "max_output_tokens")]
    for turn in range(1, len(requests)):
        shared = shared_length(prompts[turn - 1], prompts[turn])
        assert (shared < len(prompts[turn - 1])) == (turn - 1 in ANSWER_TURNS)
        assert shared >= hits[turn] > shared - SLACK, turn
