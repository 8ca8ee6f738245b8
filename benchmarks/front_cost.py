"""The front's processor time for a token: python -m tp_engine.benchmarks.front_cost MODEL [FLAGS]

The model matters only for its tokenizer. Two runs differ only in their lengths, which tells a token's cost
from a request's.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tp_engine.benchmarks.own_server import OwnServer, own_server

STREAMS = 64
SHORT = 4
LONG = 100


def front_seconds(server: OwnServer, tokens: int, is_streamed: bool) -> float:
    """For each request."""

    def run(index: int) -> None:
        prompt = Random(index).choices(range(100, 250), k=8)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": index}
        if is_streamed:
            list(server.stream(**body))
        else:
            server.complete(**body)

    before = sum(server.process.cpu_times()[:2])
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(run, range(STREAMS)))
    return (sum(server.process.cpu_times()[:2]) - before) / STREAMS


def main(model: str, flags: list[str]) -> None:
    with own_server(model, ["--speculative", "none", "--no_spare_world", *flags]) as server:
        for name, is_streamed in (("streamed", True), ("whole", False)):
            front_seconds(server, SHORT, is_streamed)
            short = front_seconds(server, SHORT, is_streamed)
            token = (front_seconds(server, LONG, is_streamed) - short) / (LONG - SHORT)
            print(f"{name}: {1e6 * token:.0f} µs a token, {1e3 * (short - SHORT * token):.1f} ms a request")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
