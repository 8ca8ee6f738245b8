"""Checks and ranks every candidate implementation, at the shapes of the benchmark's headline rows.

This is the start-up check in two parts. `check` proves the candidates, which is mostly compiling, and so runs
beside the other jobs. `rank` times them with the card to itself, and saves the selection that `speed` runs.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import msgspec
import torch

from tests.gpu_check.stages import CANDIDATE_PARTS, SELECTION_FILE
from tests.interpreter import use_interpreter
from tp_engine.benchmarks.compare import gpu_suite
from tp_engine.config import EngineOptions
from tp_engine.frontend.models import resolve
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.cases.verdict import Check
from tp_engine.kernels.implementations import Operation, Selection
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.startup_check import probes, trial
from tp_engine.startup_check.judge import judge
from tp_engine.startup_check.messages import Faster, Finished, Job, Subject, Timed

H100 = Device("cuda", total=80 * 2**30, free=78 * 2**30)
TINY_OPTIONS = gpu_suite.TINY_LIMITS | {
    "dtype": "float16",
    "max_num_tokens": 4,
    "hf_overrides": gpu_suite.TINY_SHAPE,
}
TINY_PROBES = 2


class Everything(frozenset):
    """The calls that `check` has proved."""

    def __contains__(self, item):
        return True


def job_of(race, is_tiny, selection):
    settings = race.options | (TINY_OPTIONS if is_tiny else {})
    options, spec, *_ = resolve(EngineOptions(model=str(gpu_suite.SHAPES / race.model), **settings), 1)
    subject = Subject(spec.arch, spec.precision, plan_memory(spec, None, options, [H100]).limits)
    backend = Backend(torch.device("cpu" if is_tiny else "cuda"), triton=True, selection=selection)
    return Job((subject,), backend, may_time=True, runs_in_rank=True)


def only_probes(is_wanted, is_tiny):
    """Narrow the start-up check down to some of its probes."""
    probes_of = probes.probes_of

    def narrowed(*arguments):
        return [probe for probe in probes_of(*arguments) if is_wanted(probe)][
            : TINY_PROBES if is_tiny else None
        ]

    return mock.patch.object(probes, "probes_of", narrowed)


def check(is_tiny, folder, index, part):
    """Prove one part of one model's candidates, and leave the rejections for `rank`."""
    job = job_of(gpu_suite.HEADLINES[int(index)], is_tiny, Selection())

    def part_of(probe):
        return probe.operation if probe.operation in CANDIDATE_PARTS else CANDIDATE_PARTS[-1]

    with only_probes(lambda probe: part_of(probe) == part, is_tiny):
        if part != CANDIDATE_PARTS[-1]:
            probes.long_prompt_probes = lambda *_: []
        verdict = judge(job, timeout=0)
    for line in verdict.passed_lines():
        print(Check(True, line))
    for name, reason in verdict.selection.rejected.items():
        print(Check(False, f"{name}: {reason}"))
    (folder / f"rejected-{index}-{part}.json").write_bytes(msgspec.json.encode(verdict.selection.rejected))


def rank(is_tiny, folder):
    """Print each model's candidates from the fastest to the slowest, and save the choices."""
    selection = Selection()
    for path in folder.glob("rejected-*.json"):
        selection.rejected.update(msgspec.json.decode(path.read_bytes()))
        path.unlink()
    seen = set()

    def is_timed(probe):
        has_rivals = probe.operation is Operation.GEMM and probe.is_contiguous
        suits_humming = probe.humming_group and probe.tokens.bit_count() == 1
        return (has_rivals or suits_humming) and probe.name not in seen

    for race in gpu_suite.HEADLINES[: 1 if is_tiny else None]:
        job = replace(job_of(race, is_tiny, selection), proved=Everything())
        with only_probes(is_timed, is_tiny):
            *reports, last = trial.reports_in_this_process(job)
        print_ranking(race.label, [report for report in reports if isinstance(report, Timed)])
        assert isinstance(last, Finished), last
        seen |= {report.probe for report in reports if isinstance(report, Timed)}
        for report in reports:
            if isinstance(report, Faster):
                selection.fastest[report.gemm] = report.implementation
                print(f"- {report.implementation} is chosen for {report.gemm}")
        (folder / SELECTION_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(selection)))


def print_ranking(title, timings):
    by_probe = defaultdict(dict)
    for timing in timings:
        by_probe[timing.probe][timing.implementation] = timing.microseconds
    print(f"\n{title}\n\n| Call | Candidates, in microseconds |\n| --- | --- |")
    for probe, times in by_probe.items():
        ranked = "; ".join(f"{name} {times[name]:.1f}" for name in sorted(times, key=times.get))
        print(f"| {probe} | {ranked} |", flush=True)
    print()


def main(action, size, folder, *arguments):
    if size == "tiny":
        use_interpreter()
    {"check": check, "rank": rank}[action](size == "tiny", Path(folder), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
