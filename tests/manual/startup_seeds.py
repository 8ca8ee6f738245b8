"""Runs the start-up check of a sound engine with many seeds, and shows how near each came to a false alarm.

    python -m tests.manual.startup_seeds --seeds 50 [--kernels triton] [MODEL ...]

A MODEL is a tiny family's name, a folder or a hub id. With none, the seeds go round the tiny families.
They go round the weight formats, the KV cache's types and the tp_sizes too.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from tests.interpreter import use_interpreter
from tests.startup_check.subjects import INTERPRETER, NUMBA, job_for
from tests.tiny import FAMILIES, tiny_config
from tp_engine.startup_check.messages import Finished
from tp_engine.startup_check.trial import reports_of
from tp_engine.startup_check.verdicts import Proof

FORMATS = (None, "int8", "int4", "fp8", None)
CACHES = ("auto", "auto", "fp8")
TP_SIZES = (1, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--kernels", choices=("auto", "triton"), default="auto")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.kernels == "triton":
        use_interpreter()
    backend = INTERPRETER if args.kernels == "triton" else NUMBA
    nearest = defaultdict(lambda: (0.0, ""))
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(args.seeds):
            name = model = args.models[seed % len(args.models)]
            if name in FAMILIES:
                model = Path(scratch, name)
                tiny_config(**FAMILIES[name]).save_pretrained(model)
            settings = {
                "quantization": FORMATS[seed % len(FORMATS)],
                "kv_cache_dtype": CACHES[seed % len(CACHES)],
                "tp_size": TP_SIZES[seed // len(args.models) % len(TP_SIZES)],
            }
            *reports, last = reports_of(job_for(model, backend, seed, **settings))
            proofs = [report for report in reports if isinstance(report, Proof)]
            for proof in proofs:
                nearest[proof.operation] = max(
                    nearest[proof.operation], (proof.share_of_tolerance, proof.probe)
                )
            failures += not isinstance(last, Finished)
            print(f"seed {seed}: {name} {settings}: {len(proofs)} calls, {last}", flush=True)
    for operation, (share, probe) in nearest.items():
        print(f"{operation}: {share:.0%} of the tolerance, at {probe}")
    print(f"{args.seeds - failures} passed, {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(min(main(), 1))
