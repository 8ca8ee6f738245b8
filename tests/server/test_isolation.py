"""No request, however bad, slow or large, changes the output of a healthy stream beside it."""

import json
import math
import socket

import openai
import pytest

from tests.server.running import wait_for

pytestmark = pytest.mark.usefixtures("healthy_stream")

HELLO = [{"role": "user", "content": "hello"}]
LONG = {"prompt": "x", "max_tokens": 1900, "ignore_eos": True}


def tools(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


BAD_COMPLETIONS = [
    *[("prompt", value) for value in ("", [], [[]], [301], [-1], [1.5], [True], 5, {"prompt": "x"})],
    *[("prompt", value) for value in (["fine", ""], [5] * 2048, "x" * 150_000, [10**30])],
    *[("temperature", value) for value in (math.nan, math.inf, -1, 1e300, "hot", True)],
    *[("max_tokens", value) for value in (0, -1, 10**30, 1.5)],
    *[("logit_bias", value) for value in ({"301": 1}, {"a": 1}, {"5": math.nan}, {"5": 101}, [1])],
    *[("stop", value) for value in (5, [""], [5], ["x"] * 65)],
    *[("n", value) for value in (0, -1, 129)],
    ("top_p", 2),
    ("top_k", -2),
    ("seed", 2**64),
    ("logprobs", 21),
    ("presence_penalty", 3),
    ("stop_token_ids", [301]),
    ("best_of", 3),
    ("suffix", "end"),
    ("stream_options", {"include_usage": True}),
    ("response_format", {"type": "json_schema"}),
    (
        "response_format",
        {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}, "strict": True}},
    ),
]
BAD_CHATS = [
    ("messages", []),
    ("messages", [{"role": "wizard", "content": "x"}]),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "user", "content": "x" * 3000}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
    ("max_completion_tokens", 0),
    ("max_completion_tokens", -1),
    ("top_logprobs", 2),
    ("tools", tools(name='a"b')),
    ("tools", tools() * 2),
    ("tools", tools(parameters={"$ref": "#/nowhere"}, strict=True)),
    ("tool_choice", "required"),
    ("audio", {"voice": "alloy"}),
]


def test_a_bad_request_is_refused_by_the_name_of_its_parameter(server):
    for path, base, cases in (
        ("/v1/completions", {"prompt": "x"}, BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": HELLO}, BAD_CHATS),
    ):
        for name, value in cases:
            status, reply = server.fetch(path, base | {name: value})
            assert status == 400, (name, value)
            assert reply["error"]["param"].startswith(name), reply
            assert reply["error"]["type"] == "invalid_request_error"
    assert server.metrics()["failed_steps_total"] == 0


def test_a_body_that_is_not_a_request_is_refused(server):
    for body in (b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000):
        assert server.fetch("/v1/completions", body)[0] == 400
    assert server.fetch("/v1/completions", {"prompt": "x"}, {"Content-Type": "text/plain"})[0] == 415
    assert server.fetch("/v1/moderations", {})[1]["error"]["message"] == "Not Found: POST /v1/moderations"
    assert (
        "generates text, and cannot embed"
        in server.fetch("/v1/embeddings", {"input": "a"})[1]["error"]["message"]
    )


def test_more_tokens_than_the_context_holds_run_to_its_end(server):
    reply = server.complete([5] * 2040, max_tokens=32_000)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (8, "length")
    with pytest.raises(openai.BadRequestError, match="would keep nothing of the prompt"):
        server.complete([5] * 2040, max_tokens=32_000, extra_body={"truncate_prompt_tokens": -1})


def test_what_can_never_fit_is_refused_at_admission(server):
    with pytest.raises(openai.BadRequestError, match="2049 tokens > 2048 maximum") as refusal:
        server.complete([5] * 2000, max_tokens=49, extra_body={"min_tokens": 49})
    assert refusal.value.code == "context_length_exceeded"
    assert server.fetch("/v1/completions", {"prompt": ["x"] * 301})[0] == 413
    body = json.dumps({"prompt": "x" * 210_000}).encode()
    assert server.fetch("/v1/completions", body)[0] == 413
    assert server.fetch("/v1/completions", iter([body]))[0] == 413  # Chunked, so its length is not stated.


def test_a_full_queue_answers_429_until_there_is_room(server):
    with server.paused():
        hog = server.send("/v1/completions", LONG | {"prompt": ["x"] * 4})
        wait_for(lambda: server.metrics()["open_sequences"] >= 4)
        with pytest.raises(openai.RateLimitError):
            server.complete(["y"] * 297, max_tokens=1)
        hog.close()
    wait_for(lambda: server.metrics()["open_sequences"] <= 1)
    assert len(server.complete(["y"] * 297, max_tokens=1).choices) == 297


def test_scoring_a_prompt_of_many_steps_works(server):
    scores = server.complete([7, 9] * 500, echo=True, logprobs=20, max_tokens=0).choices[0].logprobs
    assert len(scores.token_logprobs) == 1000
    assert all(len(top) >= 20 for top in scores.top_logprobs[1:])


def test_a_prompt_that_is_wholly_cached_gives_the_same_output(server):
    first, second = (server.complete(list(range(40, 72))) for _ in range(2))
    assert first.choices == second.choices
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 28 <= second.usage.prompt_tokens_details.cached_tokens < 32


def test_one_key_never_hits_the_cache_of_another(server):
    def cached(key, **extra):
        reply = server.complete(list(range(80, 113)), server.client.copy(api_key=key), extra_body=extra)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("first"), cached("second"), cached("second"), cached("first")] == [0, 0, 32, 32]
    assert cached("first", cache_salt="own") == 0
    with pytest.raises(openai.AuthenticationError):
        cached("third")
    statuses = [server.fetch(path, None, {"Authorization": ""})[0] for path in ("/metrics", "/v1/models")]
    assert statuses == [401, 401]
    assert server.fetch("/health", None, {"Authorization": ""}) == (200, {"status": "ready"})


def test_preempted_streams_resume_with_the_same_tokens(server):
    prompts = [[10 + i] * 200 for i in range(10)]  # They fit the pool at first, and then outgrow it.
    before = server.metrics()["preemptions_total"]
    streamed = [[] for _ in prompts]
    # Greedy text repeats itself, so drafts would finish the first prompts before the last ones had begun.
    settings = {"max_tokens": 80, "temperature": 2, "seed": 1}
    for chunk in server.complete(prompts, stream=True, **settings):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert server.metrics()["preemptions_total"] > before
    halves = [server.complete(half, **settings).choices for half in (prompts[:5], prompts[5:])]
    assert streamed == [choice.token_ids for half in halves for choice in half]


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_work(server, stream):
    def departures():
        return server.metrics().get("requests_total 499", 0)

    before = departures()
    with server.paused():
        connection = server.send("/v1/completions", LONG | {"stream": stream, "n": 4})
        wait_for(lambda: server.metrics()["open_sequences"] >= 4)
        connection.close()
        wait_for(lambda: departures() == before + 1)
    server.complete("The leader takes this after the cancellation.", max_tokens=1)
    after = server.metrics()
    assert after["running"] + after["waiting"] <= 1  # The healthy stream.


def test_a_reader_that_stops_reading_stalls_nobody_and_loses_nothing(server):
    request = {"n": 64, "max_tokens": 24, "ignore_eos": True, "logprobs": 20, "stream": True}
    request |= {"prompt": [5] * 150, "echo": True}  # Megabytes, which is more than the sockets hold.
    before = server.metrics()["output_tokens_total"]
    connection = server.send("/v1/completions", request)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    wait_for(
        lambda: (now := server.metrics())["output_tokens_total"] > before + 64 * 24 and now["running"] < 2
    )
    assert server.complete("meanwhile").usage.completion_tokens == 12
    assert server.metrics()["open_sequences"] >= 64
    assert connection.getresponse().read().count(b'"finish_reason": "length"') == 64
    connection.close()
