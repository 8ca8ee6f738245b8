"""Prove the GPU path on this machine's GPU: kernels, models, features, drills, memory and speed."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu_check import stages
from tests.gpu_check.jobs import Report, run_job

TIME_LIMIT = 570  # Seconds.
TINY_TIME_LIMIT = 3600  # The interpreter is slow, and nothing is timed there.
SIDE_BY_SIDE_SHARE = 0.6  # Of the time limit, at most, if speed is to follow.
WHOLE_CARD_SECONDS = 60
RECOVERY_SECONDS = 150
PROFILE_SECONDS = 90
SPECULATION_SECONDS = 120
SPEED_MARGIN = 20  # Seconds for the suite's imports and its report.
FIND_GPU = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the check itself, with no GPU")
    parser.add_argument("--stages", nargs="+", choices=stages.NAMES, default=stages.NAMES)
    parser.add_argument("--time_limit", type=float, help=f"in seconds (default: {TIME_LIMIT})")
    parser.add_argument("--output_dir", type=Path, default=Path("out/gpu-check"))
    return parser.parse_args()


def describe_gpu():
    """In another process, so that this one holds none of the card's memory."""
    probe = subprocess.run([sys.executable, "-P", "-c", FIND_GPU], capture_output=True, text=True)
    if probe.returncode != 0:
        cause = probe.stderr.strip().rpartition("\n")[2]
        sys.exit(f"torch finds no GPU ({cause})\nWith none, run: make gpu-check ARGS=--tiny")
    return probe.stdout.strip()


def main():
    args = parse_arguments()
    report = Report(args.output_dir)
    time_limit = args.time_limit or (TINY_TIME_LIMIT if args.tiny else TIME_LIMIT)
    deadline = report.started + time_limit
    report.write("Tiny sizes on the CPU: this says nothing of a GPU." if args.tiny else describe_gpu())

    jobs = []
    for name, stage in stages.SIDE_BY_SIDE.items():
        if name in args.stages:
            jobs += stage(args.tiny)
    share = SIDE_BY_SIDE_SHARE if "speed" in args.stages else 1
    with ThreadPoolExecutor(1 if args.tiny else len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda job: run_job(job, report, report.started + share * time_limit), jobs))

    if "memory" in args.stages and not args.tiny:
        run_job(stages.whole_card(), report, min(deadline, time.monotonic() + WHOLE_CARD_SECONDS))
    if "recovery" in args.stages and not args.tiny:
        run_job(stages.recovery(), report, min(deadline, time.monotonic() + RECOVERY_SECONDS))
    if "profile" in args.stages:
        run_job(
            stages.kernel_times(args.tiny),
            report,
            deadline if args.tiny else min(deadline, time.monotonic() + PROFILE_SECONDS),
        )
    if "speculation" in args.stages and not args.tiny:
        run_job(stages.speculation(), report, min(deadline, time.monotonic() + SPECULATION_SECONDS))
    if "speed" in args.stages:
        seconds = deadline - time.monotonic() - SPEED_MARGIN
        run_job(stages.speed(args.tiny, seconds, args.output_dir), report, deadline)

    report.write(f"{report.passed} passed and {report.failed} failed. See {report.path}.")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
