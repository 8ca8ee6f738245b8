"""However a request is built, it costs the front no more than its size and its budget allow."""

import json
import socket
import sys
import tracemalloc
from contextlib import nullcontext
from urllib.parse import urlsplit

import psutil
import pytest

from tests.chat.published import published_templates
from tests.frontend.test_requests import as_the_leader_gets
from tests.fuzz.siege import Siege
from tests.server.scripted import KEY, ScriptedLLM, scripted_server
from tests.worlds.processes import wait_until
from tp_engine.config import SamplingParams
from tp_engine.entrypoints.cli.batch_lines import BatchRequest
from tp_engine.entrypoints.server.app import GENERATION_ROUTES
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.chat.conversation import read_messages
from tp_engine.frontend.workers import WorkerPool
from tp_engine.messages import NO_TOKEN_IS_ALLOWED

ASK = [{"role": "user", "content": "Hello"}]
HEADERS = {"Authorization": f"Bearer {KEY}"}


def chain(length, link, last):
    links = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$defs": links | {f"d{length}": last}, "$ref": "#/$defs/d0"}


def tool(schema, **settings):
    return {"type": "function", "function": {"name": "f", "parameters": schema, **settings}}


DEEP_TERMINALS = "\n".join(
    ["start: T0", *(f'T{i}: {"(" * 25}T{i + 1} "a"{")" * 25}' for i in range(250)), 'T250: "a"']
)
PAIRED_REFERENCES = chain(14, lambda next: {"allOf": [next, next]}, {"enum": list(range(4000))})


@pytest.fixture(scope="module")
def scripted():
    with scripted_server(max_body_size=2**23, max_reply_size=2**20) as server:
        yield server


def post(scripted, route, **body):
    return scripted.http.post(route, json=body, headers=HEADERS, timeout=None)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"json": chain(3000, lambda next: next, {"type": "integer"})}, "crashed the process"),
        ({"grammar": DEEP_TERMINALS}, "crashed the process"),
        ({"regex": "a?" * 20_000}, "more than 512 MiB of memory"),
        ({"grammar": "start: start"}, "no text can match it"),
    ],
)
def test_a_grammar_that_would_end_a_process_gets_400(scripted, form, reason):
    scripted.load("", "7")
    refused = post(scripted, "/v1/completions", prompt="x", structured_outputs=form)
    assert refused.status_code == 400
    assert reason in refused.json()["error"]["message"]
    answered = post(scripted, "/v1/completions", prompt="x", structured_outputs={"json": PAIRED_REFERENCES})
    assert answered.json()["choices"][0]["text"] == "7"


def test_the_work_on_a_request_ends_when_its_client_leaves(scripted):
    scripted.load(
        "{% for a in messages %}{% for b in messages %}{% set c = a.role %}{% endfor %}{% endfor %}"
    )
    body = json.dumps({"messages": [*ASK, {"role": "assistant", "content": "Hi"}] * 20_000}).encode()
    head = (
        f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n"
    )
    others = set(psutil.Process().children())
    with socket.create_connection(("127.0.0.1", urlsplit(scripted.url).port)) as client:
        client.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
        (worker,) = wait_until(lambda: set(psutil.Process().children()) - others)
        # While it waits for the worker, another large body gets its turn.
        assert post(scripted, "/tokenize", prompt="x", user="x" * 2**20).status_code == 200
    used = [0]
    wait_until(lambda: not worker.is_running() or used.append(sum(worker.cpu_times()[:2])))
    assert used[-1] < RequestBudget().template_cpu_seconds / 2


def test_a_template_has_a_budget_of_time_and_of_text():
    llm = ScriptedLLM(published_templates()["gemma4"])
    turns = [*ASK, {"role": "assistant", "content": "Hi"}] * 5000
    with pytest.raises(InputError, match=r"template takes more than 0\.2 seconds of CPU time"):
        llm.chat_text({"messages": turns}, RequestBudget(template_cpu_seconds=0.2))

    schema = {"enum": [1] * 20_000}
    for _ in range(150):
        schema = {"items": schema}
    with pytest.raises(InputError, match="messages expand to 12,"):
        ScriptedLLM(published_templates()["llama3_1"]).chat_text(
            {"messages": ASK, "tools": [tool(schema)]}, RequestBudget()
        )


def test_the_same_tools_are_built_once_and_what_is_not_enforced_is_logged_once(monkeypatch, caplog):
    llm = ScriptedLLM(published_templates()["qwen3_coder"])
    calls = []
    run = WorkerPool.run
    monkeypatch.setattr(
        WorkerPool, "run", lambda *given, **named: calls.append(given[1]) or run(*given, **named)
    )
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"not": {"const": 1}}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
    ]
    for turns in range(3):
        job = llm.prepare({"messages": ASK + turn * turns, "tools": [tool(schema)]}, SamplingParams())
    monkeypatch.setattr("tp_engine.frontend.chat.tools.SchemaReader", None)  # The front expands no schema.
    assert job.reply_format.functions["f"].types_of("a") == {"array"}
    assert [function.__name__ for function in calls].count("build_grammar") == 1
    assert caplog.messages == ["The tool f is not strict, and this is not enforced: uniqueItems; not."]


def test_the_prompts_of_a_request_share_its_settings_in_the_front_and_in_the_leader():
    llm = ScriptedLLM("")
    ids = range(llm.tokenizer.vocab_size)
    given = SamplingParams(n=2, logit_bias=dict.fromkeys(ids, 1), stop_token_ids=ids, grammar='start: "a"')
    params = llm.check_params(given)
    sent = [choice.request for prompt in ([5], [6], [7]) for choice in llm.prepare(prompt, params).choices]
    received = as_the_leader_gets(sent)
    assert received == sent
    for requests in (sent, received):
        for name in ("params", "stop_ids", "grammar"):
            assert len({id(getattr(request, name)) for request in requests}) == 1


def test_truncating_a_text_takes_little_more_memory_than_the_text(monkeypatch):
    monkeypatch.setattr("tp_engine.frontend.text.windows.WINDOW_CHARACTERS", 2**14)
    llm = ScriptedLLM("")
    text = "é😀 " * 100_000  # Seven tokens for every three characters.
    tracemalloc.start()
    job = llm.prepare(text, SamplingParams(truncate_prompt_tokens=10))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert job.prompt_token_ids == llm.tokenizer.encode(text[-30:])[-10:]
    assert peak < 5 * sys.getsizeof(text)


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/v1/chat/completions", {"messages": ASK}, "documents"),
        ("/v1/responses", {"input": "x"}, "include"),
        ("/v1/messages", {"messages": ASK, "max_tokens": 1}, "stop_sequences"),
    ],
)
def test_a_list_of_bad_items_is_refused_at_the_first(route, body, field):
    with pytest.raises(InputError, match=rf"{field}\[0\]") as refusal:
        GENERATION_ROUTES[route].parse(json.dumps(body | {field: [1] * 100}).encode())
    assert refusal.value.__cause__.error_count() == 1


@pytest.mark.parametrize("value", ["[]", "{}", "0.5", "1e300"])
def test_a_body_of_too_many_costly_values_is_refused_but_a_text_may_spell_them(value):
    values = ",".join([value] * 400_001)
    schema = GENERATION_ROUTES["/v1/completions"]
    with pytest.raises(InputError, match="more than 400,000 arrays, objects and fractional numbers"):
        schema.parse(f'{{"prompt": "x", "metadata": [{values}]}}'.encode())
    assert schema.parse(f'{{"prompt": "\\"{values}"}}'.encode()).prompt == f'"{values}'


def test_json_within_strings_has_the_same_budget():
    def holding(count):
        return '{"examples": [' + "[]," * count + "[]]}"

    for form in ("json", "structural_tag"):
        with pytest.raises(InputError, match=f"{form} has more than 400,000 arrays"):
            SamplingParams(structured_outputs={form: holding(400_000)})
    call = {"function": {"name": "f", "arguments": holding(150_000)}}
    assert read_messages([{"role": "assistant", "tool_calls": [call]}] * 2)
    with pytest.raises(InputError, match="earlier calls has more than 400,000 arrays"):
        read_messages([{"role": "assistant", "tool_calls": [call]}] * 3)


@pytest.mark.parametrize(
    ("route", "item", "count"),
    [("/v1/messages", 0, 100_000), ("/v1/messages", "", 20_000), ("/v1/chat/completions", "", 300_000)],
)
def test_a_long_list_of_content_costs_a_few_pointers_for_each_item(route, item, count):
    raw = json.dumps({"messages": [{"role": "user", "content": [item] * count}], "max_tokens": 1}).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"content\[0\]") if item == 0 else nullcontext():
            GENERATION_ROUTES[route].parse(raw).generation()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * count


@pytest.mark.parametrize(
    ("error", "status", "kind", "code"),
    [
        (NO_TOKEN_IS_ALLOWED, 400, "invalid_request_error", "invalid_request"),
        ("a rank died", 500, "server_error", "server_error"),
    ],
)
def test_a_request_that_fails_by_its_own_fault_is_told_so(scripted, error, status, kind, code):
    llm = scripted.load("", *[Exception(error)] * 3)
    assert post(scripted, "/v1/completions", prompt="x").status_code == status
    assert kind in post(scripted, "/v1/completions", prompt="x", stream=True).text
    line = {"url": "/v1/completions", "body": {"prompt": "x"}}
    request = BatchRequest(llm, line, "0", {}, ServerSettings(served_model_name=["scripted"]))
    request.jobs[0].choices[0].finish("error", error)
    assert request.result()["error"] == {"code": code, "message": error}


def test_a_reply_that_is_sure_to_be_too_large_is_refused_before_any_work(scripted):
    llm = scripted.load("")
    refused = post(scripted, "/v1/completions", prompt=[5] * 1000, n=64, echo=True, logprobs=20)
    assert refused.status_code == 400
    assert "--max_reply_size" in refused.json()["error"]["message"]
    assert llm.prompts == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_grows_too_large_is_ended(scripted, stream, monkeypatch):
    monkeypatch.setattr("tp_engine.entrypoints.server.reply_size.BYTES_PER_TOKEN", 2**20 // 100)
    llm = scripted.load("", *["~" * 40] * 8)
    reply = post(scripted, "/v1/completions", prompt="x", n=8, max_tokens=50, stream=stream)
    assert reply.status_code == (200 if stream else 400)
    assert "--max_reply_size" in reply.text[-400:]
    assert len(llm.script) == 5


def test_a_large_reply_in_pieces_is_what_small_replies_add_up_to(server):
    body = {"prompt": list(range(5, 285)), "echo": True, "logprobs": 20, "max_tokens": 2, "temperature": 0}
    connection = server.send("/v1/completions", body | {"n": 2})
    reply = connection.getresponse()
    assert reply.headers["Transfer-Encoding"] == "chunked"
    large = json.load(reply)["choices"]
    _, stream = server.fetch("/v1/completions", body | {"stream": True})
    first_chunk = json.loads(stream.split("\n\n")[0].removeprefix("data: "))["choices"][0]
    small = server.fetch("/v1/completions", body | {"logprobs": 1})[1]["choices"][0]
    for choice in (*large, first_chunk):
        logprobs = choice["logprobs"]
        assert logprobs["tokens"][:281] == small["logprobs"]["tokens"][:281]
        assert logprobs["token_logprobs"][1:281] == pytest.approx(small["logprobs"]["token_logprobs"][1:281])
        assert {len(top) for top in logprobs["top_logprobs"][1:]} <= {20, 21}


def test_hostile_requests_harm_neither_the_server_nor_a_bystander(server):
    """The long form is `make fuzz`."""
    found = Siege(server, seed=0, max_size=300).run(range(200))
    assert found.faults == []
    assert min(found.statuses[200], found.statuses[400]) > 30
    server.idle()
