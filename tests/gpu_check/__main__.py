"""Prove the GPU path on this machine's GPU: kernels, models, features, drills, memory and speed."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.gpu_check import stages
from tests.gpu_check.jobs import Report, run_job

TIME_LIMIT = 570  # Seconds.
TINY_TIME_LIMIT = 3600  # The interpreter is slow, and nothing is timed there.
SIDE_BY_SIDE_SHARE = 0.5  # Of the time limit, at most, if speed is to follow.
WHOLE_CARD_SECONDS = 60
RANKING_SECONDS = 90
SPEED_SECONDS = 400  # For the headline rows and the kernels, if other stages are to follow.
RECOVERY_SECONDS = 150
PROFILE_SECONDS = 90
SPECULATION_SECONDS = 120
SPEED_MARGIN = 20  # Seconds for the suite's imports and its report.
FIND_GPU = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the check itself, with no GPU")
    parser.add_argument("--stages", nargs="+", choices=stages.NAMES)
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

    are_named = args.stages is not None
    args.stages = args.stages or stages.NAMES
    (args.output_dir / stages.SELECTION_FILE).unlink(missing_ok=True)

    jobs = stages.candidates(args.tiny, args.output_dir) if "candidates" in args.stages else []
    for name, stage in stages.SIDE_BY_SIDE.items():
        if name in args.stages:
            jobs += stage(args.tiny)
    share = SIDE_BY_SIDE_SHARE if "speed" in args.stages else 1
    with ThreadPoolExecutor(1 if args.tiny else len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda job: run_job(job, report, report.started + share * time_limit), jobs))

    def run_alone(job, seconds):
        run_job(job, report, deadline if args.tiny else min(deadline, time.monotonic() + seconds))

    if "memory" in args.stages and not args.tiny:
        run_alone(stages.whole_card(), WHOLE_CARD_SECONDS)
    if "candidates" in args.stages:
        run_alone(stages.ranking(args.tiny, args.output_dir), RANKING_SECONDS)
    later = {"profile": (stages.kernel_times(args.tiny), PROFILE_SECONDS)}
    if not args.tiny:
        later = {
            "recovery": (stages.recovery(), RECOVERY_SECONDS),
            "speculation": (stages.speculation(), SPECULATION_SECONDS),
            **later,
        }
    later = {name: stage for name, stage in later.items() if name in args.stages}
    if "speed" in args.stages:
        left = deadline - time.monotonic() - SPEED_MARGIN
        spare = left - sum(seconds for _, seconds in later.values())
        run_job(
            stages.speed(args.tiny, min(left, max(SPEED_SECONDS, spare)), args.output_dir), report, deadline
        )
    for name, (job, seconds) in later.items():
        if not are_named and deadline - time.monotonic() < seconds:
            job = replace(job, skipped_because=f'There was no time left. Run it with ARGS="--stages {name}"')
        run_alone(job, seconds)

    report.write(f"{report.passed} passed and {report.failed} failed. See {report.path}.")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
