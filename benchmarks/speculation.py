"""Speculation beside plain decoding: python -m tp_engine.benchmarks.speculation MODEL [DRAFT_MODEL]

It compares the default method, and any draft model, with no speculation. The engines take turns on each
prompt, after one untimed call each. The texts to edit are from Python's documentation.
"""

import sys
import time
from contextlib import ExitStack
from pydoc_data.topics import topics
from queue import SimpleQueue
from typing import Any, NamedTuple

from tp_engine.benchmarks.compare.peers_suite import WORKLOADS
from tp_engine.config import SamplingParams
from tp_engine.entrypoints.llm import LLM
from tp_engine.frontend.choice import Choice

EDITS = {
    "truth": "Repeat this text exactly, but write 'item' wherever it says 'object':",
    "pass": "Quote this text word for word:",
    "while": "Correct any spelling mistakes in this text, and return all of it:",
    "del": "Copy this text, and remove the quotation marks:",
}
QUESTIONS = (
    "Why is the sky blue?",
    "Give me some advice for a first job interview.",
    "Write a short story about a lighthouse keeper.",
    "What is the difference between a process and a thread?",
)
# The worst case for n-grams: the pattern keeps recurring, and what follows it never does.
LISTS = (
    "Write 40 random numbers, separated by commas.",
    "List 30 animals, each on a line that starts with 'The animal is'.",
)
NEW_TOKENS = 128
BATCH = 16  # Sequences of random tokens, which leave a CPU no time to spare for drafts.
WARM_UP = "Say hello in three languages."
OPTIONS: dict[str, Any] = {"max_seq_len": 1024, "max_tokens_in_paged_kvcache": 8192}


class Call(NamedTuple):
    """Prompts that are sent together."""

    prompts: list[Any]
    params: SamplingParams


class Timing(NamedTuple):
    """How one engine did on one call."""

    decoding_seconds: float  # From the first token.
    all_seconds: float
    token_ids: list[list[int]]


def ask(text: str, temperature: float = 0, max_tokens: int = NEW_TOKENS) -> Call:
    prompt = {"messages": [{"role": "user", "content": text}]}
    return Call([prompt], SamplingParams(temperature=temperature, seed=0, max_tokens=max_tokens))


def workloads(llm: LLM) -> dict[str, list[Call]]:
    texts = {topic: " ".join(topics[topic].split())[:500] for topic in EDITS}
    batch = next(workload for workload in WORKLOADS if workload.name == "batch")
    fixed_length = SamplingParams(temperature=0, max_tokens=batch.output_len, ignore_eos=True)
    return {
        "editing": [ask(f"{order}\n\n{texts[topic]}") for topic, order in EDITS.items()],
        "chat": [ask(question) for question in QUESTIONS],
        "lists": [ask(order, temperature=1) for order in LISTS],
        "batch": [Call(batch.prompts(llm.engine.spec, draw=0)[:BATCH], fixed_length)],
    }


def time_call(llm: LLM, call: Call) -> Timing:
    began = time.monotonic()
    jobs = [llm.engine.prepare(prompt, call.params) for prompt in call.prompts]
    choices = [job.choices[0] for job in jobs]
    finished: SimpleQueue[Choice] = SimpleQueue()
    for choice in choices:
        choice.on_finish = finished.put
    llm.engine.submit(jobs)
    ended = max(finished.get().finished_at for _ in choices)
    first_token_at = min(choice.first_token_at for choice in choices)
    return Timing(ended - first_token_at, ended - began, [choice.output.token_ids for choice in choices])


def report(label: str, plain: list[Timing], speculating: list[Timing]) -> None:
    if [each.token_ids for each in plain] != [each.token_ids for each in speculating]:
        print(f"{label}: the outputs differ")
    decoding = sum(each.decoding_seconds for each in plain) / sum(
        each.decoding_seconds for each in speculating
    )
    in_all = sum(each.all_seconds for each in plain) / sum(each.all_seconds for each in speculating)
    print(f"{label}: {decoding:.2f}x decoding, {in_all:.2f}x in all", flush=True)


def main(model: str, draft: str | None = None) -> None:
    with ExitStack() as stack:
        methods: dict[str, dict[str, Any]] = {"none": {"speculative": "none"}, "default": {}}
        if draft:
            methods["draft"] = {"draft_model": draft}
        llms = {method: stack.enter_context(LLM(model, **OPTIONS, **it)) for method, it in methods.items()}
        for llm in llms.values():
            time_call(llm, ask(WARM_UP, max_tokens=16))
        for workload, calls in workloads(llms["none"]).items():
            timings: dict[str, list[Timing]] = {method: [] for method in llms}
            for call in calls:
                for method, llm in llms.items():
                    timings[method].append(time_call(llm, call))
            plain = timings.pop("none")
            for method, speculating in timings.items():
                report(f"{workload}, {method}", plain, speculating)


if __name__ == "__main__":
    main(*sys.argv[1:])
