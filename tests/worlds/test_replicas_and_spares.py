"""Replicas and the spare world on real ranks. Each world has one rank, to save imports."""

import os
from dataclasses import replace
from queue import SimpleQueue

import psutil

from tests.worlds.jobs import SMALL, answer, mixed_requests
from tests.worlds.processes import PATIENCE, is_gone, shared_files, wait_until
from tp_engine import LLM
from tp_engine.benchmarks.adapters import write_random_adapter
from tp_engine.checkpoints.resolve import resolve_model

OPTIONS = SMALL | {"device": "cpu", "speculative": "none", "spare_world": True}


def bits(outputs):
    return [(o.token_ids, o.logprobs, o.prompt_logprobs, o.text, o.finish_reason) for o in outputs]


def test_replicas_share_out_cores_and_requests_and_a_spare_replaces_the_one_that_is_lost(tiny, tmp_path):
    adapter = write_random_adapter(tmp_path / "adapter", resolve_model(str(tiny)).arch)
    extras = [{}, {"lora": "tuned"}, {"json_schema": {"type": "array", "items": {"type": "integer"}}}]
    requests = [
        (prompt, replace(it, **extras[i % 3])) for i, (prompt, it) in enumerate(mixed_requests(30, 24))
    ]
    with LLM(tiny, dp_size=2, lora_modules={"tuned": adapter}, **OPTIONS) as llm:
        clean = answer(llm, requests).outputs
        assert all(replica["output_tokens"] for replica in llm.stats()["replicas"])
        wait_until(lambda: llm.engine.ready_spares == 2)
        worlds = [it for it in psutil.Process().children() if "tp_engine.launch.rank" in it.cmdline()]
        first, second, *spares = worlds = sorted(worlds, key=lambda it: (it.create_time(), it.pid))[-4:]
        (weights,) = {frozenset(shared_files(it, "weights")) for it in worlds}
        cache = shared_files(first, "cache")
        assert weights and cache.isdisjoint(shared_files(second, "cache"))
        cores = first.cpu_affinity()
        assert set(cores).isdisjoint(second.cpu_affinity()) or psutil.cpu_count(logical=False) == 1

        jobs = [llm.engine.prepare(*request) for request in requests]
        kills = [first.kill]
        finished = SimpleQueue()
        llm.engine.submit(jobs, on_delta=lambda _: kills and kills.pop()(), on_finish=finished.put)
        for _ in jobs:
            finished.get(timeout=PATIENCE)
        assert bits(job.choices[0].output for job in jobs) == bits(clean)
        wait_until(lambda: llm.stats()["ranks_lost"] and llm.engine.state == "ready")
        (spare,) = [it for it in spares if shared_files(it, "cache") == cache]
        assert spare.cpu_affinity() == cores
        assert {os.getpriority(os.PRIO_PROCESS, it.id) for it in spare.threads()} == {os.nice(0)}
    (record,) = llm.stats()["failures"]
    assert (record["replica"], record["cause"]) == (0, "rank 0 died on signal 9 (Killed)")
    assert all(map(is_gone, worlds))
