"""A server with two API processes is one server, and its log and traces say what happened to each request."""

import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.server.running import serving
from tests.worlds.processes import wait_until

LONG = {"prompt": "Go on", "max_tokens": 1500, "ignore_eos": True, "stream": True}
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            listening.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.bodies = []
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.fixture(scope="module")
def several(model, collector, tmp_path_factory):
    flags = (
        "--api_key first --api_server_count 2 --max_queue 6 --max_batch_size 4 --max_seq_len 2048 "
        "--max_tokens_in_paged_kvcache 2400 --max_num_tokens 128 --speculative none "
        f"--otlp_traces_endpoint http://127.0.0.1:{collector.server_port}/v1/traces"
    )
    environment = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    log = tmp_path_factory.mktemp("several") / "log"
    with serving(model, log, flags, key="first", **environment) as server:
        server.logged("serving tiny")
        yield server
    assert "Traceback" not in log.read_text()


def api_processes(server):
    children = psutil.Process(server.process.pid).children()
    return [
        it
        for it in children
        if it.status() != "zombie" and any("api_processes" in word for word in it.cmdline())
    ]


def owner_of(server, connection):
    port = connection.sock.getsockname()[1]
    owners = (it for it in api_processes(server) if any(port in c.raddr[1:] for c in it.net_connections()))
    return next(owners, None)


def log_line(server, request_id):
    return dict(word.split("=") for word in server.logged(f"request_id={request_id} (.*)\n")[1].split())


def named(request_id):
    return {"extra_headers": {"x-request-id": request_id}}


@pytest.mark.parametrize(
    "given",
    [
        {"n": 3, "temperature": 1, "seed": 4, "logprobs": 2, "echo": True},
        {"stop": ["e", "a", "o"], "max_tokens": 300, "temperature": 1, "seed": 1},
        {"extra_body": {"structured_outputs": {"regex": "[0-9]{9}"}}},
    ],
    ids=["choices and logprobs", "stop strings", "a grammar"],
)
def test_replies_are_those_of_one_process(server, several, given):
    expected = server.complete(["One prompt", "and another"], **given).choices
    assert several.complete(["One prompt", "and another"], **given).choices == expected
    texts = [""] * len(expected)
    for chunk in several.complete(["One prompt", "and another"], stream=True, **given):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in expected]
    several.idle()


def test_the_queue_and_the_metrics_are_shared_and_a_killed_process_frees_only_its_own_requests(several):
    before = several.idle()
    with several.paused():
        connections = [several.send("/v1/completions", LONG | {"max_tokens": 200}) for _ in range(6)]
        wait_until(lambda: several.metrics()["open_sequences"] == 6)
        assert several.fetch("/v1/completions", LONG)[0] == 429
        owners = [owner_of(several, connection) for connection in connections]
        assert len(set(owners)) == 2
        owners[0].kill()
        wait_until(lambda: owners[0] not in (now := api_processes(several)) and len(now) == 2)
        survivors = [it for it, owner in zip(connections, owners, strict=True) if owner != owners[0]]
        assert several.metrics()["open_sequences"] == len(survivors)
    assert all(it.getresponse().read().endswith(b"data: [DONE]\n\n") for it in survivors)
    for connection in connections:
        connection.close()
    after = several.idle()
    assert after["requests_total 200"] == before.get("requests_total 200", 0) + len(survivors)
    assert after["output_tokens_total"] - before["output_tokens_total"] < 6 * 200


def test_a_wait_in_the_queue_preemption_and_a_refusal_show_in_the_log(several):
    with ThreadPoolExecutor() as pool, several.paused():
        crowd = pool.submit(
            several.complete, [[5] * 9, [6] * 9, [7] * 9, [8] * 9], max_tokens=650, **named("crowd")
        )
        wait_until(lambda: several.metrics()["open_sequences"] == 4)
        pool.submit(several.complete, "Wait", max_tokens=1, **named("waits"))
        wait_until(lambda: several.metrics()["open_sequences"] == 5)
        several.ranks()[0].resume()
        crowd.result()
    waits = log_line(several, "waits")
    assert (waits["model"], waits["preemptions"], waits["recoveries"]) == ("tiny", "0", "0")
    assert 0 < float(waits["queue_seconds"]) <= float(waits["first_token_seconds"]) + 0.001
    assert int(log_line(several, "crowd")["preemptions"]) > 0

    with pytest.raises(openai.BadRequestError):
        several.complete([5] * 3000, **named("long"))
    assert log_line(several, "long")["reason"] == "context_length_exceeded"
    metrics = several.metrics()
    assert (
        metrics["vllm:request_queue_time_seconds_count 0 tiny"]
        == metrics["request_latency_seconds_count"]
        > 0
    )


def test_a_span_joins_the_callers_trace_and_holds_no_prompt(several, collector):
    several.complete("a secret", extra_headers={"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"})
    body = wait_until(lambda: next((it for it in collector.bodies if bytes.fromhex(TRACE) in it), None))
    spans = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    (span,) = (it for it in spans if it.trace_id.hex() == TRACE)
    attributes = {it.key: it.value for it in span.attributes}
    assert attributes["gen_ai.usage.completion_tokens"].int_value == 12
    assert "gen_ai.latency.time_in_queue" in attributes
    assert not any(b"secret" in it for it in collector.bodies)


def test_a_stream_outlives_a_rank_and_then_a_drain(server, several):
    expected = server.complete("Go on", max_tokens=1500).choices[0].text
    connection = several.send("/v1/completions", LONG | {"temperature": 0}, {"x-request-id": "lost"})
    reply = connection.getresponse()
    first = reply.readline()
    os.kill(several.ranks()[1].pid, signal.SIGKILL)
    for process in [several.process, *api_processes(several)]:
        process.terminate()
    events = re.findall(r"data: (\{.*)", (first + reply.read()).decode())
    connection.close()
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected
    assert several.process.wait() == 0
    assert log_line(several, "lost")["recoveries"] == "1"
