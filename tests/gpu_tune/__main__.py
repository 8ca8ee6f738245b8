"""Sweep tile sizes on this machine's GPU, and write the best to its file in kernels/gpu/tile_sizes."""

import argparse
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

TIME_LIMIT = 480  # Seconds.
MOST_COMPILERS = 16  # Each takes most of a gigabyte.
TINY_OUTPUT = Path("out/gpu-tune/sm_80.json")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-tune", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the tuner itself, with no GPU")
    parser.add_argument("--entries", type=re.compile, default="", help="a pattern, such as 'gemv|decode'")
    parser.add_argument(
        "--time_limit", type=float, default=TIME_LIMIT, help="in seconds (default: %(default)s)"
    )
    parser.add_argument("--output", type=Path, help="another file to write")
    return parser.parse_args()


def main():
    args = parse_arguments()
    deadline = time.monotonic() + args.time_limit
    # The compilers start first: Triton reads this variable when it is imported, and they must not have it.
    os.environ.pop("TRITON_INTERPRET", None)
    processes = 1 if args.tiny else min(MOST_COMPILERS, len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(processes) as compilers:
        if args.tiny:
            from tests.interpreter import use_interpreter

            use_interpreter()
        return tune(args, compilers, deadline)


def tune(args, compilers, deadline):
    import torch

    from tests.gpu_tune.screen import Screen
    from tests.gpu_tune.search import Search
    from tests.gpu_tune.tile_file import TileFile
    from tests.gpu_tune.workloads import FULL, TINY, Workloads
    from tp_engine.benchmarks.kernels import REPEATS, Clock
    from tp_engine.kernels.gpu.target import Target
    from tp_engine.kernels.gpu.tiles import FOLDER, file_for

    if not args.tiny and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. With none, run: make gpu-tune ARGS=--tiny")
    device = torch.device("cpu" if args.tiny else "cuda")
    target = Target.of(device)
    card = "Triton's interpreter" if args.tiny else torch.cuda.get_device_name()
    output = args.output or (TINY_OUTPUT if args.tiny else FOLDER / f"sm_{target.capability}.json")
    workloads = Workloads(device, target, TINY if args.tiny else FULL)
    names = [name for name in workloads.names() if args.entries.search(name)]
    if not names:
        sys.exit(f"No entry matches {args.entries.pattern!r}. They are: {'; '.join(workloads.names())}")

    print(f"Tuning {len(names)} entries on {card}, into {output}.", flush=True)
    search = Search(
        workloads=workloads,
        screen=Screen(compilers, target, deadline),
        clock=Clock(device, repeats=1 if args.tiny else REPEATS),
        file=TileFile(file_for(target.capability), output, card),
        deadline=deadline,
    )
    search.run(names)
    print(search.summary(names))
    return 1 if search.failed or not search.timed else 0


if __name__ == "__main__":
    sys.exit(main())
