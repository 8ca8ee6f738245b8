"""Each kernel's error and time, beside its torch peer and the limit of the device that runs it."""

import math
from collections.abc import Callable, Iterator

import torch

from tp_engine.benchmarks.compare.kernel_jobs import LLAMA_8B, TINY, Job, kernel_jobs
from tp_engine.benchmarks.compare.kernel_peers import Peers
from tp_engine.benchmarks.compare.machine import Machine
from tp_engine.benchmarks.compare.results import OURS, Cell, Row
from tp_engine.errors import EngineError
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.ops import Ops, torch_dtype
from tp_engine.kernels.sizes import Extents
from tp_engine.kernels.tuning.timing import REPEATS, Clock


def kernel_rows(
    make_ops: Callable[[Extents], Ops], device: torch.device, dtype: str, machine: Machine | None, tiny: bool
) -> Iterator[Row]:
    """A row for each kernel and peer, at Llama-3.1-8B's shapes unless `tiny`."""
    clock = Clock(device, repeats=1 if tiny else REPEATS)
    cases = Cases(make_ops, dtype, margin=0)  # As in a model. Only then is torch's fp8 matmul used.
    jobs = kernel_jobs(cases, Peers(device, torch_dtype(dtype)), TINY if tiny else LLAMA_8B)
    for job in jobs:
        ours, error = _measure(job, clock)
        limit = least_microseconds(job, machine) if machine else None
        for peer, build in job.peers.items():
            theirs = Cell()
            with theirs.catching():
                theirs.runs.append(clock.microseconds(build()))
            row = Row(f"{job.name}, against {peer}", "microseconds", lower_is_better=True, limit=limit)
            row.error = error
            row.cells[OURS] = ours
            if (
                theirs.error is None
            ):  # torch has no kernel for some cards and types, which is no fault of ours.
                row.cells["torch"] = theirs
            yield row


def least_microseconds(job: Job, machine: Machine) -> float:
    rate = machine.matmul_rate
    if job.has_fp8_operands:
        rate = machine.other_rates.get("fp8", rate)
    return 1e6 * max(job.bytes / machine.bandwidth, job.flops / rate)


def _measure(job: Job, clock: Clock) -> tuple[Cell, float | None]:
    """Our time, and our error if it is a number. A wrong result fails the cell."""
    cell = Cell()
    error = math.inf
    with cell.catching():
        case = job.build()
        error = case.error()
        if error > case.tolerance:
            raise EngineError(f"the error is above {case.tolerance:g}")
        cell.runs.append(clock.microseconds(case.run))
    return cell, error if math.isfinite(error) else None
