"""`make parity`: every family in every weight format at tp_size 1 and 2, in float16 in the interpreter."""

import argparse
import sys
import time
from pathlib import Path

from tests.gpu_check.jobs import Job, Report, run_job
from tests.gpu_check.variants import PUBLISHED, QUANTIZATIONS, Variant, to_arguments
from tests.tiny import FAMILIES
from tp_engine.launch import mpirun

SECONDS_A_VARIANT = 1200  # At most.


def run_variants(tp_size, size, variants, report, module="tests.gpu_check.models"):
    """Check each variant in turn, on the ranks of one mpirun."""
    command = mpirun.command(tp_size, [module, *to_arguments(size, variants)])
    run_job(Job(f"tp_size {tp_size}", command), report, time.monotonic() + SECONDS_A_VARIANT * len(variants))


def main():
    parser = argparse.ArgumentParser(prog="make parity", description=__doc__)
    models = [*FAMILIES, *PUBLISHED]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--tp_sizes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--output_dir", type=Path, default=Path("out/parity"))
    args = parser.parse_args()
    report = Report(args.output_dir)
    variants = []
    for model in args.models:
        quantizations = [None, *QUANTIZATIONS] if model in FAMILIES else [None]
        variants += [Variant(model, {"quantization": quantization}) for quantization in quantizations]
    for tp_size in args.tp_sizes:
        run_variants(tp_size, "tiny", variants, report)
    report.write(f"{report.passed} passed and {report.failed} failed.")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
