"""What each rank runs for `tp-engine doctor`. Rank 0 prints a line for each check."""

import json
import socket
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch
from mpi4py import MPI

from tp_engine.config import EngineOptions
from tp_engine.distributed.control import Control
from tp_engine.distributed.transports import Transport
from tp_engine.engine.startup import Placement, connect, together
from tp_engine.errors import TpEngineError
from tp_engine.kernels.checks import Cases, standard_cases
from tp_engine.kernels.verdict import Check, check_kernel
from tp_engine.launch.placement import place
from tp_engine.launch.rank import join_world
from tp_engine.planner.plan import show_bytes
from tp_engine.worker.build import make_ops

ALL_REDUCE_SIZES = (2**10, 2**17)  # float32 elements
TIMED_CALLS = 50


def _check_kernels(control: Control, options: EngineOptions, placement: Placement) -> Iterator[Check]:
    device = placement.device
    triton = device.type == "cuda" or options.kernels == "triton"
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    model_dtype = dtype if triton else "bfloat16"  # Which makes the CPU's matmuls integer ones.
    cases = Cases(partial(make_ops, device, triton, threads=placement.share.threads), dtype, model_dtype)
    advice = f"Clear the kernel cache and update {'triton' if triton else 'numba'}"
    for name, build in standard_cases(cases).items():
        own = together(control, partial(check_kernel, name, build))
        failed = [check for check in control.agree(own) if not check.passed]
        yield Check(False, f"{failed[0].text}. {advice}") if failed else own


def _check_all_reduce(control: Control, transport: Transport, device: torch.device, size: int) -> Check:
    x = torch.full((size,), control.rank + 1.0, device=device)
    all_reduce = transport.all_reduce(x)
    all_reduce()
    expected = sum(range(1, control.size + 1))
    is_right = all(control.agree(bool((x == expected).all())))

    x.zero_()
    control.comm.Barrier()
    started = time.perf_counter()
    for _ in range(TIMED_CALLS):
        all_reduce()
    torch.get_device_module(device).synchronize()
    microseconds = (time.perf_counter() - started) / TIMED_CALLS * 1e6

    text = f"all-reduce of {show_bytes(x.nbytes)} on {type(transport).__name__}: {microseconds:.0f} µs"
    if not is_right:
        text += ". The sum is wrong: try NCCL_P2P_DISABLE=1, or --collectives mpi"
    return Check(is_right, text)


def _describe(placement: Placement) -> str:
    if placement.device.type == "cuda":
        device = torch.cuda.get_device_name(placement.device)
    else:
        device = f"CPU, {placement.share.threads} threads"
    return f"{socket.gethostname()}: {device}, {show_bytes(placement.share.free)} free"


def _checks(world_size: int, options: EngineOptions) -> Iterator[Check]:
    control = join_world(world_size)
    library, release = MPI.get_vendor()
    yield Check(True, f"MPI: {world_size} ranks on {library} {'.'.join(map(str, release))}")

    placement = place(control, options)
    for rank, description in enumerate(control.agree(_describe(placement))):
        yield Check(True, f"rank {rank} on {description}")

    names = control.agree(placement.name)
    transport = together(control, lambda: connect(control, options.collectives, placement.device, names))
    if transport is not None:
        for size in ALL_REDUCE_SIZES:
            yield _check_all_reduce(control, transport, placement.device, size)
        transport.close()

    yield from _check_kernels(control, options, placement)


def _show(check: Check) -> None:
    if MPI.COMM_WORLD.rank == 0:
        print(check, flush=True)


def main(world_size: int, options: EngineOptions) -> int:
    all_passed = True
    try:
        for check in _checks(world_size, options):
            _show(check)
            all_passed = all_passed and check.passed
    except TpEngineError as error:
        _show(Check(False, str(error)))
        return 1
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), EngineOptions(model="none", **json.loads(sys.argv[2]))))
