"""Time the kernels' tile sizes on this machine's GPU, and keep the fastest in the user's cache."""

import argparse
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tp_engine.errors import InputError
from tp_engine.launch import mpirun
from tp_engine.packages import require

if TYPE_CHECKING:
    from tp_engine.kernels.runtime.gpu.target import Target

TIME_LIMIT = 480  # Seconds.
MAX_COMPILERS = 16  # Each takes most of a gigabyte.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--entries", default="", help="tune only the entries that match, such as 'gemv|decode'"
    )
    parser.add_argument(
        "--time_limit",
        type=float,
        default=TIME_LIMIT,
        help="seconds after which no new candidate is started (default: %(default)s)",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="try the tuner with no GPU, in Triton's interpreter"
    )


def run(args: argparse.Namespace, output_for: "Callable[[Target], Path] | None" = None) -> int:
    """Run the tuner. `make gpu-tune` passes `output_for`, to write a shipped file in place of the cache."""
    if mpirun.users_launch():
        raise InputError("tune times one GPU. Run it without mpirun, once on each host.")
    if not args.time_limit > 0:
        raise InputError(f"--time_limit must be a positive number of seconds, not {args.time_limit}.")
    try:
        entries = re.compile(args.entries)
    except re.error as error:
        raise InputError(f"--entries is not a regular expression: {error}") from None
    require("Tuning", "triton")
    deadline = time.monotonic() + args.time_limit

    # The compilers start first: Triton reads this variable when it is imported, and they must not have it.
    os.environ.pop("TRITON_INTERPRET", None)
    processes = 1 if args.tiny else min(MAX_COMPILERS, len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(processes) as compilers:
        if args.tiny:
            os.environ["TRITON_INTERPRET"] = "1"
        from tp_engine.kernels.tuning.tuner import tune

        return 0 if tune(compilers, entries, deadline, tiny=args.tiny, output_for=output_for) else 1
