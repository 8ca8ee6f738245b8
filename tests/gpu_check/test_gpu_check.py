"""`make gpu-check` at tiny sizes."""

import json
import re
import subprocess
import sys
import time

import pytest

from tests.absent import absent_on_a_gpu_machine, without
from tests.gpu_check import stages
from tests.gpu_check.__main__ import TIME_LIMIT
from tests.gpu_check.environment import ROOT
from tests.gpu_check.jobs import UNFINISHED, Job, Report, run_job
from tests.gpu_check.schedule import SHARES, Schedule
from tp_engine.benchmarks.compare.results import OURS

A_NORM_WITHOUT_EPSILON = """
right_norm = TritonOps.norm
TritonOps.norm = lambda ops, x, weight, eps, *others: right_norm(ops, x, weight, 0.0, *others)
"""
THREE_CASES_ONLY = """
all_cases = standard_cases
standard_cases = lambda cases: {name: all_cases(cases)[name] for name in ("embed", "norm", "sample, greedy")}
"""


def gpu_check(checkout, output_dir, environment=None, flags=""):
    arguments = f"ARGS=--tiny --output_dir {output_dir} {flags}"
    command = ["make", "-C", checkout, "gpu-check", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done, (output_dir / "report.txt").read_text()


@pytest.mark.slow
def test_the_tiny_form_passes_every_stage_without_the_servers_packages(tmp_path):
    environment = without(absent_on_a_gpu_machine() - {"numba"}, tmp_path)  # `speed` takes the CPU's kernels.
    done, report = gpu_check(ROOT, tmp_path, environment)
    assert done.returncode == 0, done.stdout + done.stderr
    for stage in ("kernels, standard", "models 1", "two ranks over torch", "memory, none", "speed"):
        assert f"s  {stage}: " in report
    assert "s  candidates, llama-3.1-8b bf16, GEMM: GEMM: Triton GEMV" in report
    assert re.search(r"\| GEMM of .* 1 tokens \| .+ [\d.]+; .+ [\d.]+ \|", report)
    assert json.loads((tmp_path / "selection.json").read_text())["rejected"] == {}
    assert "bf16, one stream\n\n| Kernel | Launches" in report and "| gated_linear | " in report

    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert all(OURS in row["medians"] for row in rows)
    assert {column for row in rows for column in row["speedups"]} == {
        "torch",
        "transformers bfloat16, compiled",
    }
    for wanted in (
        "prefill",
        "int4, one stream",
        "fp8 KV cache, offline 128/128",
        "turn",
        "decode, shared",
        "launch",
    ):
        assert any(wanted in row["name"] for row in rows)


def test_one_wrong_kernel_fails_it_and_the_other_checks_still_run(tmp_path):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    subprocess.run(
        ["cp", "-rL", "Makefile", "pyproject.toml", "tests", "tp_engine", checkout], cwd=ROOT, check=True
    )
    with (checkout / "tp_engine/kernels/runtime/gpu/backend.py").open("a") as backend:
        backend.write(A_NORM_WITHOUT_EPSILON)
    with (checkout / "tp_engine/kernels/cases/standard.py").open("a") as checks:
        checks.write(THREE_CASES_ONLY)

    done, report = gpu_check(checkout, tmp_path, flags="--stages kernels")
    assert done.returncode != 0
    failures = [line for line in report.splitlines() if line.startswith("FAIL")]
    assert len(failures) == 1
    assert "kernels, standard: norm: error" in failures[0]
    assert "sample, greedy" in report.partition(failures[0])[2]


@pytest.mark.parametrize(
    ("program", "seconds", "passed", "verdict"),
    [
        ("print('ok    first', flush=True); raise SystemExit('no device')", 600, 1, "no device"),
        ("print('a warning')", 600, 0, "it checked nothing"),
        ("import time; time.sleep(600)", 0.2, 0, "time"),
    ],
    ids=["crash", "silence", "hang"],
)
def test_a_part_that_does_not_finish_its_checks_fails(tmp_path, program, seconds, passed, verdict):
    report = Report(tmp_path)
    run_job(Job("part", [sys.executable, "-c", program]), report, time.monotonic() + seconds)
    assert (report.passed, report.failed) == (passed, 1)
    assert verdict in report.path.read_text().splitlines()[-1]


def test_stages_that_lack_time_are_named_and_keep_the_run_from_passing(tmp_path):
    report = Report(tmp_path)
    run_job(Job("models 3", []), report, report.started, "models")
    run_job(Job("cpu", [], skipped_because="Numba is missing"), report, report.started, "cpu")
    assert report.finish() == UNFINISHED
    for words in ("Not finished in models: models 3.", '--stages models"', "Skipped on this machine: cpu."):
        assert words in report.path.read_text()


@pytest.mark.parametrize("are_candidates_slow", [False, True])
def test_no_stage_can_take_the_time_of_a_more_important_one(are_candidates_slow):
    """Every stage here runs until its deadline."""
    schedule = Schedule(TIME_LIMIT, tuple(stages.NAMES))
    now = schedule.candidates_end if are_candidates_slow else schedule.checks_end
    served = []
    for stage, share in SHARES.items():
        end = schedule.end_of(stage, now)
        served += [stage] * (end - now >= share)
        now = end
    assert served == ["candidates", "speed", *["recovery", "speculation"] * (not are_candidates_slow)]
    assert now == TIME_LIMIT < 600


def test_a_stage_that_runs_alone_gets_all_the_time():
    assert Schedule(TIME_LIMIT, ("models",)).checks_end == TIME_LIMIT
    assert all(Schedule(TIME_LIMIT, (stage,)).end_of(stage, now=3) == TIME_LIMIT for stage in SHARES)
