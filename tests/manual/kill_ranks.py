"""Kill ranks at random instants under load, and check that no answer changes: make kill-ranks

Each round kills a random rank once the spare is ready, and now and then the keeper just before it. The
model and its cache are tiny, so that requests are preempted and pages are evicted all the time. Every token
and every logprob must equal those of a run with no kill. The last line counts how the new worlds started.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from queue import SimpleQueue
from random import Random

import psutil

from tests.draft_layers import with_draft_layer
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, Outcome, answer, mixed_requests
from tests.worlds.processes import PATIENCE, keeper_of, wait_until
from tp_engine import LLM
from tp_engine.benchmarks.own_server import worlds_of

OPTIONS = SMALL | {"device": "cpu", "tp_size": 1, "spare_world": True, "max_tokens_in_paged_kvcache": 256}
# The model's family, and the engine's options. The kills are shared out evenly.
SETUPS = {
    "overlap": ("llama", {"tp_size": 2, "overlap_steps": True, "kv_host_cache_bytes": 2**17}),
    "windows": ("gemma2", {"speculative": "ngram", "num_draft_tokens": 3, "max_tokens_in_paged_kvcache": 96}),
    "states": ("qwen3_next", {"speculative": "mtp", "num_draft_tokens": 2, "overlap_steps": True}),
    "drafter": ("deepseek_v3", {"speculative": "draft", "num_draft_tokens": 2}),  # It drafts for itself.
    "stages": ("llama", {"pp_size": 2}),
}
KEEPER_SHARE = 0.1  # Of the rounds.


class TakeOvers(logging.Handler):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def emit(self, record):
        if "has taken over" in record.msg:
            self.counts[record.getMessage()] += 1


def kill_once(llm, requests, tokens, random):
    """Answer the requests, kill a rank soon after a random one of their `tokens`, and return the answers."""
    wait_until(lambda: llm.engine.ready_spares)
    front = psutil.Process()
    victim = random.choice(list(worlds_of(front)[0].values()))
    lost_before = llm.stats()["ranks_lost"]
    jobs = [llm.engine.prepare(*request) for request in requests]
    deltas = SimpleQueue()
    llm.engine.submit(jobs, on_delta=deltas.put)
    for _ in range(random.randrange(1, tokens * 3 // 4)):
        deltas.get(timeout=PATIENCE)
    if random.random() < KEEPER_SHARE:
        wait_until(lambda: keeper_of(front)).kill()
    time.sleep(random.uniform(0, 0.005))
    victim.kill()
    wait_until(lambda: all(job.choices[0].output.finish_reason for job in jobs))
    wait_until(lambda: llm.stats()["ranks_lost"] > lost_before and llm.engine.state == "ready")
    return Outcome([job.choices[0].output for job in jobs]).bits


def run_setup(name, kills, random):
    """Return the number of rounds in which an answer changed."""
    family, options = SETUPS[name]
    requests = mixed_requests(24, 40, seed=random.randrange(1000))
    changed = 0
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        if options.get("speculative") == "mtp":
            model = with_draft_layer(model, family).folder
        else:
            tiny_model(model, **FAMILIES[family])
        if options.get("speculative") == "draft":
            options = options | {"draft_model": folder}
        with LLM(model, **OPTIONS | options) as llm:
            clean = answer(llm, requests)
            tokens = sum(len(output.token_ids) for output in clean.outputs)
            for _ in range(kills):
                changed += kill_once(llm, requests, tokens, random) != clean.bits
            stats = llm.stats()
    counts = ", ".join(f"{stats[it]} {it}" for it in ("ranks_lost", "preemptions", "failed_steps"))
    print(f"{'FAIL' if changed else 'ok  '} {name}: {changed} rounds changed; {counts}", flush=True)
    return changed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    take_overs = TakeOvers()
    logging.getLogger("tp_engine").addHandler(take_overs)
    logging.getLogger("tp_engine").setLevel(logging.INFO)
    random = Random(args.seed)
    changed = sum(run_setup(name, -(-args.kills // len(args.setups)), random) for name in args.setups)
    print(dict(take_overs.counts))
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
