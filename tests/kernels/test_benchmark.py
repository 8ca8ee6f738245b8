"""The kernel benchmark, at tiny sizes."""

import torch

from tp_engine.benchmarks.compare.kernel_jobs import LLAMA_8B, kernel_jobs
from tp_engine.benchmarks.compare.kernel_peers import Peers
from tp_engine.benchmarks.compare.kernels import kernel_rows, least_microseconds
from tp_engine.benchmarks.compare.machine import Machine
from tp_engine.benchmarks.compare.results import OURS


def test_a_failing_kernel_is_reported_and_the_other_rows_are_measured(triton_cases, monkeypatch):
    def broken(*args):
        raise RuntimeError("no norm today")

    ops = triton_cases.start()
    monkeypatch.setattr(type(ops), "norm", broken)
    machine = Machine("any", bandwidth=1e9, matmul_rate=1e9)
    rows = list(kernel_rows(triton_cases.make_ops, ops.device, "float16", machine, tiny=True))
    norms = [row for row in rows if "and norm" in row.name]
    others = [row for row in rows if row not in norms]
    assert {row.cells[OURS].error for row in norms} == {"no norm today"}
    assert len(others) > 20
    assert [row.name for row in others if not row.share_of_limit] == []
    if ops.device.type == "cpu":  # On a GPU, some peers refuse tiny shapes or an older card.
        assert [row.name for row in others if "torch" not in row.speedups] == []


def test_fp8_rows_are_held_to_the_fp8_rate_where_the_card_has_one(triton_cases):
    jobs = {
        job.name: job for job in kernel_jobs(triton_cases, Peers(torch.device("cpu"), torch.half), LLAMA_8B)
    }
    in_fp8 = jobs["down, fp8, 2048 tokens"]
    in_int8 = jobs["down, int8, 2048 tokens"]
    hopper = Machine("any", bandwidth=3e12, matmul_rate=8e14, other_rates={"fp8": 16e14})
    ampere = Machine("any", bandwidth=3e12, matmul_rate=8e14)
    assert least_microseconds(in_fp8, hopper) == least_microseconds(in_int8, hopper) / 2
    assert least_microseconds(in_fp8, ampere) == least_microseconds(in_int8, ampere)
