"""How much one caller holds up another: python -m tp_engine.benchmarks.isolation MODEL

A bystander streams while each kind of heavy request runs, and a short request arrives in the middle of it.
"""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from itertools import pairwise
from random import Random
from statistics import median
from string import ascii_lowercase

from tp_engine import AsyncLLM, SamplingParams
from tp_engine.frontend.grammar_builder import MAX_GRAMMAR_CHARACTERS
from tp_engine.frontend.outputs import CompletionOutput

LONG = 8000  # Tokens.
SECONDS = 8.0  # Of each load.
CHOICES = 128
STREAM = SamplingParams(temperature=1, seed=0, ignore_eos=True)
SHORT = SamplingParams(max_tokens=1)

Load = Callable[[AsyncLLM], Awaitable[None]]


async def no_load(_llm: AsyncLLM) -> None:
    await asyncio.sleep(SECONDS)


async def many_choices(llm: AsyncLLM, prompt_len: int, max_tokens: int) -> None:
    random = Random(0)
    params = SamplingParams(n=CHOICES, max_tokens=max_tokens, temperature=1, ignore_eos=True)
    prompts = [random.choices(range(100, 200), k=prompt_len) for _ in range(3)]
    await asyncio.gather(*(llm.generate(prompt, params) for prompt in prompts))


def most_words(seed: int) -> list[str]:
    random = Random(seed)
    count = MAX_GRAMMAR_CHARACTERS // 20  # Each takes 19 characters of a grammar.
    return ["".join(random.choices(ascii_lowercase, k=10)) for _ in range(count)]


async def largest_enum(llm: AsyncLLM, n: int) -> None:
    words = await asyncio.to_thread(most_words, seed=n)  # Not those of a grammar that is compiled already.
    await llm.generate("A word:", SamplingParams(n=n, temperature=1, json_schema={"enum": words}))


async def many_properties(llm: AsyncLLM) -> None:
    schema = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(2000)}}
    await llm.generate("JSON:", SamplingParams(n=CHOICES, temperature=1, max_tokens=50, json_schema=schema))


LOADS: dict[str, Load] = {
    "nothing else": no_load,
    "the largest enum": partial(largest_enum, n=1),
    "the largest enum, n 128": partial(largest_enum, n=CHOICES),
    "2,000 optional properties, n 128": many_properties,
    "3 x 128 outputs of 8,000 tokens": partial(many_choices, prompt_len=8, max_tokens=LONG),
    "3 x 128 prompts of 8,000 tokens": partial(many_choices, prompt_len=LONG, max_tokens=100),
}


async def note_times(stream: AsyncGenerator[CompletionOutput, None], times: list[float]) -> None:
    async with aclosing(stream):
        async for _ in stream:
            times.append(time.perf_counter())


async def measure(llm: AsyncLLM, load: Load) -> str:
    times: list[float] = []
    bystander = asyncio.create_task(note_times(llm.stream("Once upon a time", STREAM), times))
    while not times:
        await asyncio.sleep(0.01)
    steps_before = llm.stats()["steps"]
    heavy = asyncio.ensure_future(load(llm))
    await asyncio.sleep(SECONDS / 2)
    asked = time.perf_counter()
    await llm.generate("Hello", SHORT)
    newcomer = time.perf_counter() - asked
    await asyncio.sleep(max(0, SECONDS / 2 - newcomer))
    steps = llm.stats()["steps"] - steps_before
    pauses = [later - earlier for earlier, later in pairwise(times)]
    if heavy.done():
        heavy.result()
    heavy.cancel()
    bystander.cancel()
    await asyncio.wait([heavy, bystander])
    await llm.generate("Hello", SHORT)  # The cancellations have now reached the leader.
    return (
        f"the stream had a token in {len(pauses)} of {steps} steps, its median pause was "
        f"{1000 * median(pauses):.0f} ms and its longest {1000 * max(pauses):.0f} ms; "
        f"the short request took {newcomer:.2f} s"
    )


async def main(model: str) -> None:
    async with AsyncLLM(model, max_seq_len=LONG + 192, speculative="none") as llm:
        print(llm.engine.plan.summary())
        for name, load in LOADS.items():
            print(f"{name}: {await measure(llm, load)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
