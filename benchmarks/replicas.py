"""Two replicas on a core each, against one on one core: python -m tp_engine.benchmarks.replicas MODEL

Both engines are held at once and take turns, so the machine's drift falls on both.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import median

from tp_engine import LLM, SamplingParams
from tp_engine.benchmarks.compare.workloads import Workload

RUNS = 3
BATCH = Workload("batch", sequences=32, input_len=128, output_len=64)
CONVERSATIONS = 12
TURNS = 5
SYSTEM_TOKENS = 64
OPTIONS = {"device": "cpu", "speculative": "none", "max_tokens_in_paged_kvcache": 2**14}


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, repetition_penalty=1, ignore_eos=True)


def tokens_a_second(llm: LLM, workload: Workload, draw: int) -> float:
    prompts = workload.prompts(llm.engine.spec, draw)
    began = time.perf_counter()
    llm.generate(prompts, greedy(workload.output_len), use_tqdm=False)
    return workload.figure(time.perf_counter() - began)


def cache_hits(llm: LLM) -> int:
    """In tokens, over conversations that share a system prompt and go at their own paces."""
    vocab = range(100, llm.engine.spec.arch.vocab_size)
    system = Random(-1).choices(vocab, k=SYSTEM_TOKENS)

    def converse(user: int) -> int:
        random = Random(user + 2)
        prompt = system
        hits = 0
        for _ in range(TURNS):
            prompt = prompt + random.choices(vocab, k=random.randint(8, 40))
            (result,) = llm.generate([prompt], greedy(random.randint(4, 24)), use_tqdm=False)
            prompt += result.outputs[0].token_ids
            hits += result.outputs[0].cached_tokens
        return hits

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        return sum(pool.map(converse, range(CONVERSATIONS)))


def on_cores(count: int, model: str) -> LLM:
    """A replica for each core. The engine's thread, and so its ranks, keep the cores that it began with."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        return LLM(model, dp_size=count, **OPTIONS)
    finally:
        os.sched_setaffinity(0, cores)


def main(model: str) -> None:
    with on_cores(1, model) as one, on_cores(2, model) as two:
        for llm in (one, two):
            tokens_a_second(llm, BATCH.shrunk(), draw=RUNS)
        ratios = []
        for draw in range(RUNS):
            alone = tokens_a_second(one, BATCH, draw)
            together = tokens_a_second(two, BATCH, draw)
            ratios.append(together / alone)
            print(f"{BATCH}: {alone:.0f} tokens/s on one replica, {together:.0f} on two", flush=True)
        print(f"throughput: {median(ratios):.2f}x", flush=True)
        print(f"cache hits on conversations: {cache_hits(two) / cache_hits(one):.1%} of one replica's")


if __name__ == "__main__":
    main(sys.argv[1])
