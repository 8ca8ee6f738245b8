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
from tests.gpu_check.schedule import SHARES, SPEED_MARGIN, Schedule

TIME_LIMIT = 580  # Seconds.
TINY_TIME_LIMIT = 3600  # The interpreter is slow, and nothing is timed there.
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


def run_side_by_side(args, report, schedule):
    """The candidates are queued first, so they have the cores before any other check does."""
    jobs = []
    if "candidates" in schedule.stages:
        candidates = stages.candidates(args.tiny, args.output_dir)
        jobs += [("candidates", job, schedule.candidates_end) for job in candidates]
    for stage, jobs_of in stages.SIDE_BY_SIDE.items():
        if stage in schedule.stages:
            jobs += [(stage, job, schedule.checks_end) for job in jobs_of(args.tiny)]
    with ThreadPoolExecutor(1 if args.tiny else len(os.sched_getaffinity(0))) as pool:
        runs = [pool.submit(run_job, job, report, report.started + end, stage) for stage, job, end in jobs]
    for run in runs:
        run.result()


def run_alone(args, report, schedule):
    """Run what is timed or measured, one stage after another."""
    tiny, folder = args.tiny, args.output_dir
    # Each is made only when its turn comes, since it depends on the ranking and on the time that is left.
    job_within = {
        "candidates": lambda _: stages.ranking(tiny, folder),
        "speed": lambda seconds: stages.speed(tiny, seconds - SPEED_MARGIN, folder),
        "recovery": lambda _: None if tiny else stages.recovery(folder),
        "speculation": lambda _: None if tiny else stages.speculation(folder),
        "memory": lambda _: None if tiny else stages.whole_card(),
        "profile": lambda _: stages.kernel_times(tiny),
    }
    for stage in (name for name in SHARES if name in schedule.stages):
        now = time.monotonic() - report.started
        end = schedule.end_of(stage, now)
        if job := job_within[stage](end - now):
            run_job(job, report, report.started + end, stage)


def main():
    args = parse_arguments()
    report = Report(args.output_dir)
    time_limit = args.time_limit or (TINY_TIME_LIMIT if args.tiny else TIME_LIMIT)
    schedule = Schedule(time_limit, tuple(args.stages or stages.NAMES))
    report.write("Tiny sizes on the CPU: this says nothing of a GPU." if args.tiny else describe_gpu())
    (args.output_dir / stages.SELECTION_FILE).unlink(missing_ok=True)
    run_side_by_side(args, report, schedule)
    run_alone(args, report, schedule)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
