"""Checks that overlapped speculation gives the bits of plain decoding, whatever goes wrong.

    python -m tests.manual.overlapped_speculation

Every tiny family verifies n-gram drafts on one rank, through failed steps and preemption. Then n-grams, MTP
and a draft model each also lose a rank, at tp_size 1 and 3.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, answer, mixed_requests, run_jobs
from tp_engine import LLM

MIXED = mixed_requests(8, 30)
# A text of two tokens repeats itself, so some of its n-gram drafts are accepted.
REQUESTS = MIXED + [(prompt, replace(params, allowed_token_ids=[5, 6])) for prompt, params in MIXED]
PLAIN = SMALL | {
    "device": "cpu",
    "max_seq_len": 96,
    "max_tokens_in_paged_kvcache": 192,
    "speculative": "none",
}
MUST_HAPPEN = ("accepted_draft_tokens", "overlapped_steps", "recovered_steps")


def troubled(method, *faults):
    faults = ["kind=error,rank=0,rate=0.04", "kind=nan,rank=0,rate=0.02", *faults]
    return PLAIN | {
        "speculative": method,
        "num_draft_tokens": 3,
        "overlap_steps": True,
        "inject_fault": faults,
    }


def passes(label, outcome, plain, must_happen):
    counts = {name: outcome.stats.get(name) for name in dict.fromkeys([*must_happen, "preemptions"])}
    is_right = not outcome.error and outcome.bits == plain.bits and all(map(counts.get, must_happen))
    print(f"{label}: {'ok' if is_right else 'FAILED'}, with {counts} {outcome.error or ''}", flush=True)
    return is_right


def every_family(folder):
    jobs = {}
    for name, settings in FAMILIES.items():
        model = tiny_model(folder / name, **settings)
        # Some caches keep one entry for several tokens, and need the default pages.
        pages = (
            {"tokens_per_block": None, "max_tokens_in_paged_kvcache": 512} if name == "deepseek_v4" else {}
        )
        jobs[name, "plain"] = model, PLAIN | pages, REQUESTS
        jobs[name, "troubled"] = model, troubled("ngram") | pages, REQUESTS
    outcomes = run_jobs(1, jobs)
    return [
        passes(name, outcomes[name, "troubled"], outcomes[name, "plain"], MUST_HAPPEN) for name in FAMILIES
    ]


def lost_ranks(folder, ranks):
    models = {
        "ngram": folder / "gpt_oss",
        "mtp": with_draft_layer(folder / f"mtp{ranks}", "qwen3_next").folder,
        "draft": folder / "llama",  # It drafts for itself, in int8.
    }
    plain = run_jobs(ranks, {method: (model, PLAIN, REQUESTS) for method, model in models.items()})
    results = []
    for method, model in models.items():
        options = troubled(
            method, f"kind=error,rank={ranks - 1},rate=0.04", f"kind=kill,rank={ranks - 1},step=25"
        )
        with LLM(model, tp_size=ranks, draft_model=model if method == "draft" else None, **options) as llm:
            outcome = answer(llm, REQUESTS)
        must_happen = (*MUST_HAPPEN, "ranks_lost", "preemptions")
        results.append(passes(f"{method} on {ranks}", outcome, plain[method], must_happen))
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        results = [*every_family(Path(name)), *lost_ranks(Path(name), 1), *lost_ranks(Path(name), 3)]
    sys.exit(not all(results))
