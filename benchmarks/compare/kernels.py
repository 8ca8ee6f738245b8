"""Each kernel's error and time, beside torch's and cuDNN's best, and the limit of the device that runs it."""

import logging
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

log = logging.getLogger("tp_engine")


def kernel_rows(
    make_ops: Callable[[Extents], Ops], device: torch.device, dtype: str, machine: Machine | None, tiny: bool
) -> Iterator[Row]:
    """A row for each kernel, at Llama-3.1-8B's shapes unless `tiny`."""
    clock = Clock(device, repeats=1 if tiny else REPEATS)
    cases = Cases(make_ops, dtype, margin=0)  # As in a model. Only then is torch's fp8 matmul used.
    jobs = kernel_jobs(cases, Peers(device, torch_dtype(dtype)), TINY if tiny else LLAMA_8B)
    for job in jobs:
        ours, error = _measure(job, clock)
        limit = least_microseconds(job, machine) if machine else None
        best = _best_peers(job, clock)
        against = f", against {' and '.join(peer for _, peer in best.values())}" if best else ""
        row = Row(job.name + against, "microseconds", lower_is_better=True, limit=limit, error=error)
        row.cells = {OURS: ours} | {library: Cell([time]) for library, (time, _) in best.items()}
        yield row


def _best_peers(job: Job, clock: Clock) -> dict[str, tuple[float, str]]:
    """The time and the name of the fastest way that torch has, and of cuDNN's, where they have one."""
    best: dict[str, tuple[float, str]] = {}
    for peer, build in job.peers.items():
        library = "cuDNN" if "cuDNN" in peer else "torch"
        try:
            result = clock.microseconds(build()), peer
        except Exception as error:  # torch has no kernel for some cards and types, which is no fault of ours.
            log.info("%s cannot run %s: %s", peer, job.name, error)
        else:
            best[library] = min(result, best.get(library, result))
    return best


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
