"""Runs the CPU back end for aarch64 under `qemu-user`, with and without the dot-product instructions.

    python -m tests.manual.arm [--processors dotprod plain] [--stages kernels models job]

`kernels` checks the standard case of every kernel against float64. `models` runs a tiny model of each kind of
layer, and compares it with transformers, which runs natively. `job` converts a model, and
generates from it on two ranks through a failed step. Emulation shows what is right, and nothing of speed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.checkpoints.reference import assert_matches, reference_model
from tests.gpu_check.accuracy import Answer, check_accuracy
from tests.manual.arm_python import PROCESSORS, emulated_python
from tests.tiny import FAMILIES, tiny_model
from tests.worlds.jobs import SMALL, run_jobs
from tests.worlds.test_parity import REQUESTS, WITH_TOP_LOGPROBS

# Full and windowed attention, MoE, MLA, sparse attention, compressed attention, delta nets and Mamba-2.
EACH_LAYER = (
    "llama",
    "gemma2",
    "gpt_oss",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "qwen3_next",
    "nemotron_h",
)
QUANTIZATIONS = (None, "int8", "int4")
DOTS = {"dotprod": "ArmDotProduct", "plain": "Dots"}
CHECK_KERNELS = """
import sys
from functools import partial
from tp_engine.kernels.cases.standard import Cases, standard_cases
from tp_engine.kernels.cases.verdict import check_kernel
from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS
from tp_engine.kernels.runtime.cpu.backend import NumbaOps

assert type(HOST_DOTS).__name__ == sys.argv[1], HOST_DOTS
failures = 0
for name, build in standard_cases(Cases(partial(NumbaOps, threads=2), "float32", "bfloat16")).items():
    check = check_kernel(name, build)
    print(check, flush=True)
    failures += not check.passed
sys.exit(bool(failures))
"""


def kernels(python, processor, folder):
    subprocess.run([python, "-c", CHECK_KERNELS, DOTS[processor]], check=True)


def models(python, processor, folder):
    tiny = {name: tiny_model(folder / name, **FAMILIES[name]) for name in EACH_LAYER}
    options = SMALL | {"device": "cpu", "startup_check": False, "step_timeout": 3600}
    jobs = {name: (model, options, REQUESTS) for name, model in tiny.items()}
    for it in QUANTIZATIONS:  # Only a 16-bit model multiplies integers.
        jobs["16 bits", it] = (
            tiny["llama"],
            options | {"dtype": "bfloat16", "quantization": it},
            WITH_TOP_LOGPROBS,
        )
    outcomes = run_jobs(1, jobs, python=python, timeout=None)
    for name, model in tiny.items():
        assert_matches(reference_model(model), outcomes[name], REQUESTS)
        print(f"ok    {name} matches transformers within 1e-3", flush=True)
    for it in QUANTIZATIONS:
        pairs = zip(WITH_TOP_LOGPROBS, outcomes["16 bits", it].outputs, strict=True)
        answers = [Answer("output", prompt, output) for (prompt, _), output in pairs]
        check = check_accuracy(reference_model(tiny["llama"], it), "bfloat16", answers)
        print(check._replace(text=f"llama in {it or 'bfloat16'}: {check.text}"), flush=True)
        assert check.passed


def job(python, processor, folder):
    """The front is emulated too, and starts the ranks itself. The answer must be that of a native run."""
    model = tiny_model(folder / "job", **FAMILIES["llama"])
    cli = ["-m", "tp_engine.entrypoints.cli"]
    convert = ["convert", "--model_dir", model, "--output_dir", folder / "checkpoint", "--tp_size", "2"]
    subprocess.run([python, *cli, *convert], check=True)
    generate = ["generate", "--model", folder / "checkpoint", "--prompt", "the thing", "--device", "cpu"]
    generate += ["--temperature", "0", "--max_new_tokens", "16"]
    drill = ["--inject_fault", "kind=error,rank=1,step=3"]
    emulated = subprocess.check_output([python, *cli, *generate, *drill])
    assert emulated.strip() and emulated == subprocess.check_output([sys.executable, *cli, *generate])
    print("ok    convert and generate, through a failed step", flush=True)


def main():
    stages = {stage.__name__: stage for stage in (kernels, models, job)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processors", nargs="+", choices=PROCESSORS, default=list(PROCESSORS))
    parser.add_argument("--stages", nargs="+", choices=stages, default=list(stages))
    args = parser.parse_args()
    for processor in args.processors:
        python = emulated_python(PROCESSORS[processor])
        for stage in args.stages:
            print(f"{PROCESSORS[processor].name}: {stage}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                stages[stage](python, processor, Path(folder))


if __name__ == "__main__":
    main()
