"""How ranks come to one selection, and what a cached verdict depends on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numba
import pytest
import torch

from tests.startup_check.subjects import NUMBA, job_for
from tp_engine.errors import EngineError, InputError
from tp_engine.kernels.implementations import Selection
from tp_engine.launch import placement
from tp_engine.startup_check import judge, trial, verdicts
from tp_engine.startup_check.messages import Finished
from tp_engine.startup_check.verdicts import Verdict, Verdicts


def on_ranks(count, work):
    """Run `work(control)` on a thread for each rank."""
    barrier = threading.Barrier(count, timeout=60)
    values = [None] * count

    def control_of(rank):
        def agree(value):
            values[rank] = value
            barrier.wait()
            agreed = list(values)
            barrier.wait()
            return agreed

        return SimpleNamespace(rank=rank, agree=agree)

    with ThreadPoolExecutor(count) as ranks:
        return list(ranks.map(work, map(control_of, range(count))))


def test_what_one_rank_rejects_all_reject_and_each_proves_what_takes_its_place(
    config_of, empty_cache, monkeypatch
):
    job = job_for(config_of("llama"), NUMBA)
    runs = []

    def scripted(job, timeout):
        rejected = job.backend.selection.rejected
        runs.append((job.seed, sorted(rejected)))
        own = {"Numba sampler": "wrong"} if job.seed == 2 else {}
        return Verdict(Selection(rejected | own, fastest={"a GEMM": f"the choice of rank {job.seed}"}))

    def rank(control):
        """Ranks 0 and 1 have the same job on the same device. Rank 2 has another."""
        subject = replace(job.subjects[0], rank=control.rank // 2)
        own = replace(job, subjects=(subject,), seed=control.rank)
        return judge.agree_on_selection(control, own, "cpu", Verdicts({}), 60, status=print)[0]

    monkeypatch.setattr(judge, "judge", scripted)
    agreed = Selection({"Numba sampler": "wrong"}, {"a GEMM": "the choice of rank 0"})
    assert on_ranks(3, rank) == [agreed] * 3
    assert sorted(runs) == [(0, []), (0, ["Numba sampler"]), (2, [])]
    assert on_ranks(3, rank) == [agreed] * 3 and len(runs) == 3  # From the cache.


def test_a_verdict_holds_only_for_its_shapes_its_libraries_and_its_source(config_of, monkeypatch):
    def key(family="llama", **settings):
        return judge.key_of_job(job_for(config_of(family), NUMBA, **settings))

    usual = key()
    assert key(max_tokens_in_paged_kvcache=2048) == usual  # As when the free memory differs.
    others = [
        key("qwen3"),
        key(quantization="int8"),
        key(tp_size=2),
        key(kv_cache_dtype="fp8"),
        key(max_batch_size=2),
    ]
    for owner, name, value in (
        (numba, "__version__", "0.99"),
        (torch, "__version__", "9.9"),
        (verdicts, "source_digest", lambda: "edited"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            others.append(key())
    assert len({usual, *others}) == 1 + len(others)


def test_a_child_that_is_killed_from_outside_blames_no_kernel(config_of, monkeypatch):
    jobs = []

    def reports(job, timeout, kills):
        jobs.append(job)
        if len(jobs) <= kills:
            raise judge.LacksMemory("was killed")
        yield Finished()

    job = job_for(config_of("llama"), NUMBA)
    monkeypatch.setattr(judge, "_reports", lambda *arguments: reports(*arguments, kills=1))
    assert judge.judge(job, 60).selection.rejected == {}
    assert [job.is_frugal for job in jobs] == [False, True]
    monkeypatch.setattr(judge, "_reports", lambda *arguments: reports(*arguments, kills=99))
    with pytest.raises(EngineError, match=r"was killed 3 times.*--no_startup_check"):
        judge.judge(job, 60)


def test_a_gpu_that_admits_one_process_is_checked_in_its_rank(config_of, monkeypatch):
    def child(job, timeout):
        error = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        with mock.patch.object(trial, "make_ops", side_effect=error):
            return list(map(judge._unless_fatal, trial.reports_of(job)))

    monkeypatch.setattr(judge, "_reports_of_child", child)
    verdict = judge.judge(job_for(config_of("llama"), NUMBA), 60)
    assert verdict.selection.rejected == {} and "Numba integer tiles" in verdict.passed["GEMM"]


def test_amds_cards_and_those_before_ampere_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7, minor=5)
    )
    with pytest.raises(InputError, match=r"need sm_80 \(Ampere\) or newer, and T4 is sm_75"):
        placement._create_context(torch.device("cuda", 0))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(InputError, match="AMD's are not supported"):
        placement._usable_gpus("auto", (), placement.WHOLE_HOST)
