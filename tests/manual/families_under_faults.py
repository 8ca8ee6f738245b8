"""Checks that families keep their bits through reuse, chunking, drafts, failed steps and a killed rank.

    python -m tests.manual.families_under_faults [FAMILY ...]

The names are those in tests/tiny.py, and the default is all of them. Each tiny model runs on three ranks,
once undisturbed and once with every trouble. The undisturbed run of a 400-token prompt, which is far past any
of their windows and original lengths, must also match transformers.
"""

import sys
import tempfile
from pathlib import Path
from random import Random

from tests.checkpoints.reference import assert_matches, load_reference
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import Outcome, answer, run_jobs
from tests.worlds.test_hybrids import ON_CPU, RANKS, REQUESTS, TROUBLES
from tp_engine import LLM, SamplingParams

SCORED = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
LONG = [(Random(0).choices(range(3, 290), k=400), SCORED)]
UNDISTURBED = ON_CPU | {"enable_kv_cache_reuse": False, "max_num_tokens": 512}
DRAFTS = TROUBLES["drafts"]
TROUBLED = ON_CPU | DRAFTS | {"inject_fault": [*DRAFTS["inject_fault"], "kind=kill,rank=1,step=40"]}
MUST_HAPPEN = ("cached_tokens", "accepted_draft_tokens", "recovered_steps", "ranks_lost")


def check(model, undisturbed):
    assert_matches(load_reference(model), Outcome(undisturbed.outputs[:1], error=undisturbed.error), LONG)
    with LLM(model, tp_size=RANKS, **TROUBLED) as llm:
        troubled = answer(llm, REQUESTS)
    counts = {name: troubled.stats[name] for name in MUST_HAPPEN}
    assert all(counts.values()), counts
    assert troubled.bits == undisturbed.bits[1:], "the bits differ"
    return counts


def main(names):
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        models = {name: tiny_model(Path(folder, name), **FAMILIES[name]) for name in names}
        jobs = {name: (model, UNDISTURBED, LONG + REQUESTS) for name, model in models.items()}
        for name, undisturbed in run_jobs(RANKS, jobs).items():
            try:
                print(f"{name}: ok, with {check(models[name], undisturbed)}", flush=True)
            except AssertionError as error:
                failures += 1
                print(f"{name}: FAILED: {error!s:.500}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(FAMILIES)))
