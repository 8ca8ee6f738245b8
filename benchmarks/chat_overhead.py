"""What HTTP costs with reasoning and tool parsing on, and how the parser's time grows with a reply.

    python -m tp_engine.benchmarks.chat_overhead MODEL

Both engines stay loaded, and take turns.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import httpx2

from tp_engine.config import SamplingParams
from tp_engine.entrypoints.llm import LLM
from tp_engine.errors import EngineError
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls.formats import HERMES, THINK
from tp_engine.frontend.chat.tool_calls.parser import ReplyParser
from tp_engine.frontend.chat.tools import read_tools

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves.", "parameters": SCHEMA}}]
OPTIONS: dict[str, Any] = {"speculative": "none", "max_seq_len": 1024, "max_tokens_in_paged_kvcache": 16384}
REASONING_PARSER = "qwen3"


def conversations(count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": f"Tell a long story about {n + 2} cats."}] for n in range(count)]


def in_process(llm: LLM, requests: int, tokens: int, tools: list[Any]) -> int:
    """Each of the contenders returns the number of tokens that it generated."""
    params = SamplingParams(temperature=0, max_tokens=tokens, min_tokens=tokens)
    results = llm.chat(conversations(requests), params, False, tools, reasoning_parser=REASONING_PARSER)
    return sum(len(result.outputs[0].token_ids) for result in results)


def over_http(client: httpx2.Client, requests: int, tokens: int) -> int:
    """A thread for each stream takes every chunk as it comes, on the cores that the engine uses."""

    def stream(messages: list[dict[str, str]]) -> int:
        reply = client.post("/chat/completions", json=_body(messages, tokens))
        return _output_tokens(reply.raise_for_status().text)

    with ThreadPoolExecutor(requests) as pool:
        return sum(pool.map(stream, conversations(requests)))


def over_http_read_in_turn(url: httpx2.URL, requests: int, tokens: int) -> int:
    """The server does the same work, but the client takes almost no time, as if it were on another host."""
    with ExitStack() as opened:
        connections = []
        for messages in conversations(requests):
            connection = opened.enter_context(closing(HTTPConnection(url.host, url.port)))
            body = json.dumps(_body(messages, tokens))
            connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
            connections.append(connection)
        return sum(_output_tokens(connection.getresponse().read().decode()) for connection in connections)


def _body(messages: list[dict[str, str]], tokens: int) -> dict[str, Any]:
    sampling = {"temperature": 0, "max_tokens": tokens, "min_tokens": tokens}
    return {
        "messages": messages,
        "tools": TOOLS,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sampling,
    }


def _output_tokens(stream: str) -> int:
    *_, usage, _done = stream.split("data: ")
    return int(json.loads(usage)["usage"]["completion_tokens"])


@contextmanager
def served(model: str) -> Iterator[httpx2.Client]:
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    flags += ["--port=0", "--no_spare_world", f"--reasoning_parser={REASONING_PARSER}"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "tp_engine.entrypoints.cli", "serve", model, *flags], stderr=log
        )
        try:
            while not (found := re.search(r" at (http://\S+/v1)", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise EngineError(f"The server did not start: {Path(log.name).read_text()}")
                time.sleep(0.1)
            with httpx2.Client(base_url=found[1], timeout=None, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            process.wait()


def race(contenders: dict[str, Callable[[], int]], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # The first round warms up.
        for name, run in contenders.items():
            began_at = time.perf_counter()
            tokens = run()
            rates[name].append(tokens / (time.perf_counter() - began_at))
    baseline = next(iter(rates.values()))[1:]
    for name, (_, *own) in rates.items():
        ratios = [rate / base for rate, base in zip(own, baseline, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(own):.0f} tokens/s, {statistics.median(ratios):.2f}x ({spread})")


def parser_microseconds(tokens: int) -> float:
    """For each token of a reply that is reasoning, content and a call, in equal parts."""
    words = ["word "] * (tokens // 3)
    call = '<tool_call>{"name": "save", "arguments": {"text": "'
    pieces = ["<think>", *words, "</think>", *words, call, *words, '"}}</tool_call>']
    parser = ReplyParser(ReplyFormat(reasoning_format=THINK, tools=HERMES, functions=read_tools(TOOLS)))
    began_at = time.perf_counter()
    for piece in pieces:
        parser.push(piece, tokens=1)
    return (time.perf_counter() - began_at) / len(pieces) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for tokens in (1_000, 10_000, 100_000):
        print(f"parsing {tokens} tokens: {parser_microseconds(tokens):.1f} µs each", flush=True)
    with LLM(args.model, **OPTIONS) as llm, served(args.model) as client:
        size = {"requests": args.requests, "tokens": args.tokens}
        contenders: dict[str, Callable[[], int]] = {
            "in process": partial(in_process, llm, tools=TOOLS, **size),
            "over HTTP": partial(over_http, client, **size),
            "over HTTP, read in turn": partial(over_http_read_in_turn, client.base_url, **size),
            "in process, with no tools": partial(in_process, llm, tools=[], **size),
        }
        race(contenders, args.rounds)


if __name__ == "__main__":
    main()
