"""The front's processor time for a chat token: python -m tp_engine.benchmarks.front_cost [API_PROCESSES ...]

The model is one tiny random layer, so its ranks answer almost at once. It has a real tokenizer, and its
replies pass through the reasoning and tool parsers. Two runs differ only in their lengths, which tells a
token's cost from a request's.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil

from tp_engine.benchmarks.own_server import OwnServer, own_server

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1024,
}
FLAGS = [
    *("--random_weights", "--tokenizer", TOKENIZER, "--speculative", "none", "--no_spare_world"),
    *("--max_batch_size", "256", "--reasoning_parser", "qwen3", "--tool_call_parser", "hermes"),
]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
NO_EOS = {"2": -100}  # `ignore_eos` does not hold where a grammar guards the tool calls.
STREAMS = 256
SHORT = 8
LONG = 208
ROUNDS = 3


async def chat(url: str, body: dict[str, object]) -> None:
    """Send one request and read its reply as bytes, so that the client takes little of the machine."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    data = json.dumps(body).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    writer.write(
        f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    reply = await reader.read()
    writer.close()
    if b'"finish_reason": "length"' not in reply:
        raise RuntimeError(f"A request failed: {reply[-500:]!r}")


def seconds_for_each_request(
    server: OwnServer, front: list[psutil.Process], tokens: int, stream: bool
) -> list[float]:
    """Return the processor time of each of the front's processes."""
    body = {"tools": TOOLS, "max_tokens": tokens, "temperature": 1, "logit_bias": NO_EOS, "stream": stream}
    bodies = [
        body | {"messages": [{"role": "user", "content": f"{seed}"}], "seed": seed} for seed in range(STREAMS)
    ]

    async def run() -> None:
        await asyncio.gather(*(chat(server.url, body) for body in bodies))

    before = [sum(process.cpu_times()[:2]) for process in front]
    asyncio.run(run())
    return [(sum(it.cpu_times()[:2]) - start) / STREAMS for it, start in zip(front, before, strict=True)]


def measure(server: OwnServer, stream: bool) -> str:
    helpers = [
        it for it in server.process.children() if any("api_processes" in word for word in it.cmdline())
    ]
    front = [server.process, *helpers]
    seconds_for_each_request(server, front, SHORT, stream)
    rounds = []
    for _ in range(ROUNDS):
        short, long = (seconds_for_each_request(server, front, tokens, stream) for tokens in (SHORT, LONG))
        for_a_token = [(more - less) / (LONG - SHORT) for more, less in zip(long, short, strict=True)]
        rounds.append((sum(for_a_token), for_a_token[0], sum(short) - SHORT * sum(for_a_token)))
    token, supervisor, request = map(median, zip(*rounds, strict=True))
    share = f", of which {1e6 * supervisor:.1f} in the supervisor" if helpers else ""
    return f"{1e6 * token:.1f} µs a token{share}; {1e3 * request:.1f} ms a request"


def main(counts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(CONFIG))
        for count in counts:
            with own_server(model, [*FLAGS, "--api_server_count", count]) as server:
                for name, stream in (("streamed", True), ("whole", False)):
                    print(f"--api_server_count {count}, {name}: {measure(server, stream)}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["1", "2"])
