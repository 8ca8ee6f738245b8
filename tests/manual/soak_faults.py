"""Every feature under every kind of fault: python -m tests.manual.soak_faults [MINUTES] [SEED]

Each phase holds one engine under random load, and checks every output against a clean engine's, bit for bit.
Ranks are lost early and late in a phase, so that in between one world lives long enough to show a leak.
"""

import argparse
import logging
import signal
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from random import Random

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from tests.tiny import FAMILIES, SIZES, tiny_model
from tests.worlds.jobs import SMALL, mixed_requests
from tests.worlds.processes import newest_world, ranks_of, wait_until
from tp_engine import LLM

POISON = 295
HIDDEN = SIZES["hidden_size"]
VOCAB = SIZES["vocab_size"]
DRILLS = [
    *(f"kind={kind},rank={rank},rate=0.01" for kind in ("error", "oom", "nan") for rank in (0, 1)),
    f"kind=nan,rank=1,token={POISON}",
    "kind=kill,rank=1,step=200",
    "kind=hang,rank=0,step=400",
]
SIGNALS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL]
ALLOWED_GROWTH = 8 * 2**20


def phases(folder):
    """(model, options that fix the output, options that must not change it)"""
    models = {name: tiny_model(folder / name, **FAMILIES[name]) for name in ("llama", "gemma2", "qwen3")}
    (folder / "medusa").mkdir()
    shapes = {"0.linear.weight": (HIDDEN, HIDDEN), "0.linear.bias": (HIDDEN,), "1.weight": (VOCAB, HIDDEN)}
    heads = {f"{head}.{name}": torch.randn(shape) / 10 for head in (0, 1) for name, shape in shapes.items()}
    save_file(heads, folder / "medusa" / "medusa_lm_head.safetensors")
    medusa = {"speculative": "medusa", "draft_model": folder / "medusa", "num_draft_tokens": 2}
    return [
        (models["gemma2"], {"tp_size": 2}, {"speculative": "none", "overlap_steps": True}),
        (models["qwen3"], {"tp_size": 3, "quantization": "int4"}, {"speculative": "ngram"}),
        (
            models["llama"],
            {"tp_size": 2, "kv_cache_dtype": "fp8"},
            {"draft_model": models["llama"], "num_draft_tokens": 3},
        ),
        (
            models["llama"],
            {"tp_size": 2, "quantization": "int8"},
            medusa | {"scheduler_policy": "guaranteed_no_evict"},
        ),
    ]


def make_requests(seed, hidden):
    requests = mixed_requests(120, 80, seed)
    schema = {"type": "array", "items": {"type": "integer"}, "maxItems": 4}
    extras = [
        {"n": 3},
        {"stop": ["e", " t"]},
        {"json_schema": schema},
        {"logit_bias": {7: 5.0}},
        {"ignore_eos": False},
    ]
    requests += [
        (prompt, replace(params, **extras[i % 5])) for i, (prompt, params) in enumerate(requests[:60])
    ]
    embeddings = np.random.default_rng(seed).normal(0, 0.1, (20, hidden))
    return [*requests, ({"prompt_embeds": embeddings}, requests[1][1]), ("Some text", requests[1][1])]


def bits(output):
    return output.token_ids, output.text, output.logprobs, output.prompt_logprobs, output.finish_reason


def serve_a_wave(llm, random, requests, expected, counts):
    picks = random.choices(range(len(requests)), k=random.randint(1, 40))
    jobs = [llm.engine.prepare(*requests[pick]) for pick in picks]
    poisoned = []
    if random.random() < 0.1:
        poisoned.append(llm.engine.prepare([5, POISON, 6], requests[0][1]))
    everything = [*jobs, *poisoned]
    finished = SimpleQueue()
    llm.engine.submit(everything, on_finish=finished.put)
    for _ in range(sum(len(job.choices) for job in everything)):
        finished.get(timeout=120)
        if random.random() < 0.05:
            llm.engine.cancel([random.choice(jobs)])
    for pick, job in zip(picks, jobs, strict=True):
        for output, right in zip(job.result().outputs, expected[pick], strict=True):
            counts[output.finish_reason] += 1
            if output.finish_reason == "cancelled":
                assert output.token_ids == right.token_ids[: len(output.token_ids)]
            else:
                assert bits(output) == bits(right), (pick, output.error)
    assert all(job.result().outputs[0].finish_reason == "error" for job in poisoned)
    counts["poisoned"] += len(poisoned)
    wait_until(lambda: llm.engine.stats_logger.stats.pages_in_use == 0)


def memory():
    """Private bytes. Mapped files come and go with the pressure on the machine."""
    processes = [psutil.Process(), *ranks_of(newest_world()).values()]
    return np.array([info.rss - info.shared for info in map(psutil.Process.memory_info, processes)])


def soak(model, fixed, free, seconds, seed):
    random = Random(seed)
    counts = Counter()
    with LLM(model, device="cpu", speculative="none", **fixed) as llm:
        requests = make_requests(seed, llm.engine.spec.arch.hidden_size)
        expected = [result.outputs for result in llm.generate(*zip(*requests, strict=True), use_tqdm=False)]
    harsh = SMALL | {"inject_fault": DRILLS, "step_timeout": 3, "kv_host_cache_bytes": 10**5}
    with LLM(model, device="cpu", **harsh, **fixed, **free) as llm:

        def serve_for(share):
            end = time.monotonic() + share * seconds
            while time.monotonic() < end:
                serve_a_wave(llm, random, requests, expected, counts)

        serve_for(0.3)
        before = memory()
        serve_for(0.55)
        growth = memory() - before
        for fault in SIGNALS:
            ranks_of(newest_world())[random.randrange(fixed["tp_size"])].send_signal(fault)
            serve_for(0.05)
        stats = {name: value for name, value in llm.stats().items() if value and name != "failures"}
    print(model.name, fixed, dict(counts), stats, "growth in MiB:", (growth / 2**20).round(1), flush=True)
    assert stats["ranks_lost"] == 2 + len(SIGNALS)
    assert growth.max() < ALLOWED_GROWTH


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("minutes", nargs="?", type=float, default=20)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("tp_engine").setLevel(logging.ERROR)
    torch.manual_seed(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        plan = phases(Path(folder))
        for index, phase in enumerate(plan):
            soak(*phase, 60 * args.minutes / len(plan), args.seed + index)
    print("No wrong token, no lost request, no leaked page, and flat memory.")
