"""Measures each field of each API at one size and at ten times that size.

    python -m tests.manual.request_scaling [--size 10000] [--only TEXT] [--template qwen3_5_think]

Every list, text and object in the example bodies is grown in turn, and every other field that a route knows
is given a text, lists and an object. The request goes through the real routes to a scripted model. CPU time
counts the front and its workers. Memory is the front's peak as tracemalloc sees it, so it leaves out native
code. A case that looks worse than linear is measured five more times, and the best times count.
"""

import argparse
import asyncio
import gc
import json
import logging
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from tqdm import tqdm

from tests.chat.published import published_templates
from tests.fuzz.fields import EXAMPLES, absent_fields, paths_in, value_at, with_value
from tests.server.scripted import KEY, LIMITS, ScriptedLLM
from tp_engine.entrypoints.server.access import Access
from tp_engine.entrypoints.server.app import Service
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.messages import Logprob

MAX_RATIO = 12
NAMING_KEYS = ("name", "id", "call_id", "tool_call_id", "tool_use_id")

Grower = Callable[[int], Any]  # Makes a value of about this many bytes of JSON.


class Case(NamedTuple):
    name: str
    route: str
    body: Grower


class Cost(NamedTuple):
    status: int
    seconds: float
    bytes: int


def repeated(items: list, is_distinct: bool) -> Grower:
    def numbered(value: Any, number: int, is_name: bool = True) -> Any:
        if isinstance(value, dict):
            return {key: numbered(item, number, key in NAMING_KEYS) for key, item in value.items()}
        if isinstance(value, list):
            return [numbered(item, number, is_name=False) for item in value]
        return f"{value}{number:06}" if is_distinct and is_name and isinstance(value, str) else value

    unit = len(json.dumps(numbered(items, 0)))
    return lambda size: [numbered(item, number) for number in range(size // unit) for item in items]


def keyed(value: Any, key: str = "key{:06}") -> Grower:
    return lambda size: {key.format(number): value for number in range(size // (13 + len(json.dumps(value))))}


def growers_of(value: Any) -> dict[str, Grower]:
    if isinstance(value, str) and value.startswith("start:"):
        return {"options": lambda size: "start: ANY\nANY: " + " | ".join(map(json.dumps, keyed(1)(size)))}
    if isinstance(value, str):
        return {"words": lambda size: "some words " * (size // 11), "one word": lambda size: "a" * size}
    if isinstance(value, dict):
        return {"keys": lambda size: value | keyed(next(iter(value.values())))(size)}
    if not isinstance(value, list):
        return {}
    growers = {"all": repeated(value, is_distinct=True), "copies": repeated(value, is_distinct=False)}
    for index, item in enumerate(value if len(value) > 1 else []):
        grow = repeated([item], is_distinct=True)
        growers[f"item {index}"] = lambda size, index=index, grow=grow: (
            value[:index] + grow(size) + value[index:]
        )
    return growers


ANY_FIELD = {
    "text": lambda size: "some words " * (size // 11),
    "texts": repeated(["word"], is_distinct=True),
    "ids": repeated([5], is_distinct=False),
    "objects": repeated([{"type": "text", "text": "word"}], is_distinct=False),
    "keys": keyed(1),
}


def cases() -> Iterator[Case]:
    seen = set()
    for route, body in EXAMPLES:
        places = [(path, growers_of(value_at(body, path))) for path in paths_in(body)]
        places += [((), {"unknown keys": lambda size, body=body: body | keyed(1)(size)})]
        for path in absent_fields(route, body):
            field = (route, *(key for key in path if isinstance(key, str)))
            places += [] if field in seen else [(path, ANY_FIELD)]
            seen.add(field)
        for path, growers in places:
            for shape, grow in growers.items():
                name = f"{route} {'.'.join(map(str, path))} ({shape})"
                yield Case(name, route, lambda size, a=body, b=path, c=grow: with_value(a, b, c(size)))


class OneTokenLLM(ScriptedLLM):
    """Every choice ends after one token, with any logprobs that were asked for."""

    async def stream_batches(self, jobs, shortcut=None):
        score = Logprob(-1.0, [(5, -1.0), (6, -2.0)])
        for job in jobs:
            job.choices[0].add_prompt_scores([score] * (len(job.prompt_token_ids) - 1))
            for choice in job.choices:
                outputs = []
                choice.on_delta = outputs.append
                choice.add(50, score)
                choice.finish("length")
                yield outputs


class Bench:
    def __init__(self, template: str) -> None:
        LIMITS.max_seq_len = LIMITS.max_num_tokens = 10**7
        settings = ServerSettings(served_model_name=["scripted"], access_log=False)
        service = Service(settings, Access([KEY], allow_no_api_key=False))
        self._llm = service.llm = OneTokenLLM(template)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        transport = httpx2.ASGITransport(service.app(), raise_app_exceptions=False)
        self._client = httpx2.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)

    async def warm_up(self, case: Case) -> None:
        """Or the start of a worker would count against the smaller size."""
        await self._client.post(case.route, content=json.dumps(case.body(1000)))

    async def cost(self, case: Case, size: int, tries: int) -> Cost:
        body = json.dumps(case.body(size)).encode()
        grammars = self._llm._processor._grammars._entry_for
        misses = grammars.cache_info().misses

        async def post() -> int:
            if grammars.cache_info().misses != misses or tries > 1:  # This body has a grammar of its own.
                grammars.cache_clear()
            reply = await self._client.post(case.route, content=body)
            return reply.status_code if reply.content.endswith(b"}") else 500  # It broke off.

        seconds = []
        for _ in range(tries):
            started_at = cpu_seconds()
            status = await post()
            seconds.append(cpu_seconds() - started_at)
        tracemalloc.start()
        await post()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return Cost(status, min(seconds), peak)


def cpu_seconds() -> float:
    """Of this process and of its children, whether they still run or not."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    children = [
        pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()
    ]
    nanoseconds = sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in children)
    return time.process_time() + ended.ru_utime + ended.ru_stime + nanoseconds / 1e9


async def ratios(bench: Bench, case: Case, size: int, tries: int) -> tuple[float, float, Cost, Cost]:
    await bench.warm_up(case)
    small = await bench.cost(case, size, tries)
    large = await bench.cost(case, 10 * size, tries)
    return large.seconds / small.seconds, large.bytes / small.bytes, small, large


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000, help="the smaller size, in bytes")
    parser.add_argument("--only", default="", help="measure the cases whose names have this text")
    parser.add_argument("--template", default="qwen3_5_think", choices=published_templates())
    flags = parser.parse_args()
    logging.getLogger("tp_engine").setLevel(logging.ERROR)
    bench = Bench(published_templates()[flags.template])
    gc.freeze()  # As in the server.

    results = []
    for case in tqdm([case for case in cases() if flags.only in case.name], mininterval=30, miniters=1):
        cpu, memory, small, large = await ratios(bench, case, flags.size, tries=1)
        if max(cpu, memory) > MAX_RATIO:
            cpu, memory, small, large = await ratios(bench, case, flags.size, tries=5)
        is_fault = max(cpu, memory) > MAX_RATIO or max(small.status, large.status) >= 500
        results.append((cpu, memory, is_fault, large.status == 200))
        if is_fault:
            statuses = f"statuses {small.status} and {large.status}"
            print(
                f"{case.name}: {cpu:.1f}x CPU ({large.seconds:.3f} s), {memory:.1f}x memory, {statuses}",
                flush=True,
            )
    cpus, memories, faults, answered = zip(*results, strict=True)
    print(f"{len(results)} cases, of which {sum(answered)} got 200 and {sum(faults)} are listed.")
    print(f"The highest ratios: {max(cpus):.1f}x CPU time, {max(memories):.1f}x memory.")
    return 1 if any(faults) else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
