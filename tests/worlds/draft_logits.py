"""Runs jobs as `jobs.py` does, and adds the logits of each of the drafter's heads to their statistics.

The ranks assemble whole rows only when some request needs them, so the jobs must ask for logprobs.
"""

import runpy

from tp_engine import LLM
from tp_engine.worker.sampler import SamplingHead

assemble, generate, stats = SamplingHead._assemble, LLM.generate, LLM.stats
rows = []


def assemble_and_record(head, own_logits, vocab_spans):
    assemble(head, own_logits, vocab_spans)
    if head._tokens == "guessed":
        rows.extend(head._whole_logits(len(own_logits)).tolist())


def generate_afresh(*arguments, **options):
    rows.clear()
    return generate(*arguments, **options)


if __name__ == "__main__":
    SamplingHead._assemble = assemble_and_record
    LLM.generate = generate_afresh
    LLM.stats = lambda llm: stats(llm) | {"draft_logits": rows.copy()}
    runpy.run_module("tests.worlds.jobs", run_name="__main__")
