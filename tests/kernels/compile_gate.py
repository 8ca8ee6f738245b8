"""Compile a real model runner's launches for real cards, with no GPU, and inspect the machine code.

By default it compiles every kernel for at least one card, and with --every_card for each of them. With --all
it takes every family, every model in benchmarks/model_shapes and every weight format, so a new family joins
by being in the table of families, and a new kernel by being launched. Each run also checks the counts of
launch_report.py.
TRITON_INTERPRET is read at import, so this needs a process of its own.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from unittest import mock

import torch
import triton

from tests.kernels import launch_report
from tests.kernels.model_launches import (
    META,
    SHAPES,
    TOWERS,
    Model,
    build_runner,
    image_launches,
    launches_of,
)
from tp_engine.declarations.shapes import Shape, warm_up_shapes
from tp_engine.kernels.all_reduce.gpu import OneShot
from tp_engine.kernels.attention.gpu.cudnn_attention import CudnnPrefill
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import Crossover, MatmulTile
from tp_engine.kernels.runtime.gpu.workspace import SMALL_BATCH
from tp_engine.kernels.tuning.launches import Launch, record_launches
from tp_engine.kernels.tuning.machine_code import inspect
from tp_engine.models import FAMILIES
from tp_engine.models.encoders import ENCODERS

A100 = Target(80, num_sms=108)
A10G = Target(86, num_sms=80)
L40S = Target(89, num_sms=142)
H100 = launch_report.H100
B200 = Target(100, num_sms=148)
RTX_5090 = Target(120, num_sms=170)
CARDS = (A100, A10G, L40S, H100, B200, RTX_5090)
# Steps that the warm-up does not run, and whose kernels it must have met all the same.
ODD_SHAPES = [Shape(3, 3, 1), Shape(45, 9, 5), Shape(48, 48, 1), Shape(161, 161, 1), Shape(777, 17, 761)]
PTXAS_WITHOUT_THE_HAZARD = (13, 3)


@dataclass(frozen=True)
class Job:
    target: Target
    model: Model
    kernels: str = ""  # A pattern for the names of those to compile.

    def __str__(self) -> str:
        return f"sm_{self.target.capability} {self.model}"


SUBSET = [
    Job(H100, Model("gpt_oss", "mxfp4")),
    Job(H100, Model("llama-3.2-1b", "fp8"), kernels="^matmul|quantize|norm_gemv"),
    Job(H100, Model("llama-3.2-1b", "int4"), kernels="pair"),
    Job(H100, Model("qwen3_moe", "iq4_xs"), kernels="^gemv"),
    Job(A100, Model("gemma4_text", cache="fp8"), kernels="rope|context|add"),
    Job(A100, Model("olmo2", "act-order", tp_size=2), kernels="square|norm_by|gather|^gemv"),
    Job(B200, Model("qwen2_moe"), kernels="context|gate|epilogue"),
    Job(H100, Model("deepseek-v3", tp_size=8), kernels="latent|absorbed|decompressed|head_matmul|prompts"),
    Job(H100, Model("glm-5", "fp8", tp_size=8), kernels="index|sparse"),
    Job(H100, Model("deepseek_v4"), kernels="entries|compress_|streams|store_rows|rotate"),
    Job(H100, Model("qwen3.5-27b", tp_size=3), kernels="delta"),
    Job(H100, Model("ministral3"), kernels="scale_by_position"),
    Job(H100, Model("nemotron_h", tp_size=3), kernels="mamba"),
    Job(H100, Model("modernbert"), kernels="layer_norm|activate|encoder|pool"),
    Job(H100, Model("qwen3_vl", tp_size=3), kernels="encoder"),
]


def every_card() -> Iterator[Job]:
    """The subset on each card, with what it takes to meet each head size and each width of weights."""
    for target in CARDS:
        yield from (replace(job, target=target) for job in SUBSET)
        yield Job(target, Model("llama-3.1-8b"), kernels="attention|^matmul|^gemv")
        yield Job(target, Model("llama-3.1-8b", "int4", cache="fp8"), kernels="attention|^matmul")
        yield Job(target, Model("qwen3_moe", "fp8"), kernels="expert")
        yield Job(target, Model("gemma4_text"), kernels="attention")


def every_job() -> Iterator[Job]:
    for target in CARDS:
        for name in (*FAMILIES, *ENCODERS, *TOWERS, *sorted(folder.name for folder in SHAPES.iterdir())):
            yield Job(target, Model(name))
        yield Job(target, Model("llama-3.1-70b", tp_size=8))
        for name in ("llama-3.1-8b", "gemma4_text"):
            yield Job(target, Model(name, dtype="float16"))
            yield Job(target, Model(name, dtype="float32"))
            yield Job(target, Model(name, "fp8", cache="fp8"))
        yield Job(target, Model("bert", dtype="float32", tp_size=5))
        yield Job(target, Model("qwen3.5-27b", dtype="float16", tp_size=3), kernels="delta")
        yield Job(target, Model("nemotron_h", dtype="float16", tp_size=12), kernels="mamba")
        for format in ("int8", "int4", "fp8", *GROUPED_FORMATS):  # This model has dense matrices and experts.
            yield Job(target, Model("qwen3_moe", format))
    yield from (Job(H100, model) for model in launch_report.MODELS)


def _kind_of(launch: Launch) -> tuple:
    """A quick run compiles one launch of each kind. Of a matmul's tiles, it takes a small and a large one."""
    tile = launch.arguments.get("TILE")
    if isinstance(tile, MatmulTile):
        options = [launch.arguments.get(name) is None for name in ("x_scales", "scale", "add")]
        return launch.name, tile.tokens > SMALL_BATCH, *options
    return launch.name, tile, launch.arguments.get("FUSED")


class Gate:
    """Compiles each variant once for each card, and prints a line for it."""

    def __init__(self, every_variant: bool) -> None:
        self.every_variant = every_variant  # If not, one for each `_kind_of` launch in a job.
        self.compiled = set()
        self.failures = 0

    def run(self, job: Job) -> None:
        runner = build_runner(job.model, job.target)
        launches = launches_of(runner, warm_up_shapes(runner.limits)) + image_launches(runner)
        variants = {launch.variant for launch in launches}
        unmet = {launch.name for launch in launches_of(runner, ODD_SHAPES) if launch.variant not in variants}
        for name in sorted(unmet):
            self._report(f"{job} {name}:", ["has a variant that the warm-up does not meet"])

        if not self.every_variant:
            launches = {_kind_of(launch): launch for launch in launches}.values()
        for launch in launches:
            if re.search(job.kernels, launch.name):
                self._check(job, launch)

    def count_launches(self) -> None:
        for model in launch_report.MODELS:
            self._report(f"{model} fills an H100, in few launches", launch_report.problems_of(model))

        unfused = {"fused dequantization": Crossover(64), "fused decode": Crossover(1)}
        with (
            mock.patch.dict(H100.tiles, unfused),
            mock.patch("tp_engine.kernels.gemm.gpu.matmul.K_SPLITS", 1),
        ):
            problems = launch_report.problems_of(Model("llama-3.1-8b", "int4"))
        kinds = ("does not fill", "takes over", "expands")
        missed = [kind for kind in kinds if not any(kind in problem for problem in problems)]
        self._report("wasteful launches are caught", missed)

    def compile_the_all_reduce(self, target: Target) -> None:
        """The runners here have no peers, so they never launch it. These are Llama-3.1-70B's on 8 cards."""
        x = torch.empty(4, 8192, dtype=torch.bfloat16, device=META)
        with record_launches(target) as launches:
            one_shot = OneShot([0] * 8, rank=1, device=META)
            one_shot.all_reduce(x)
            one_shot.all_reduce_and_norm(InputNorm(x, x[0].float(), 1e-5, x), x)
        for launch in launches:
            self._check(Job(target, Model("llama-3.1-70b", tp_size=8)), launch)

    def compile_for_cudnn(self, target: Target) -> None:
        """Our kernels around cuDNN run only where the start-up check has chosen it."""
        job = Job(target, Model("llama-3.1-8b"))
        with (
            mock.patch.object(CudnnPrefill, "is_chosen", return_value=True),
            mock.patch.object(CudnnPrefill, "_build", return_value=mock.Mock()),
        ):
            launches = launches_of(build_runner(job.model, target), [Shape(2048, 1, 2048)])
        for launch in launches:
            if "taken" in launch.arguments:
                self._check(job, launch)

    def try_a_hazardous_kernel(self) -> None:
        """Without its wait, the int8 matmul has the race. A check that does not see it is worth nothing."""
        if tuple(map(int, triton.knobs.nvidia.ptxas.version.split("."))) >= PTXAS_WITHOUT_THE_HAZARD:
            return
        runner = build_runner(Model("llama-3.2-1b", "int8"), H100)
        launch = next(each for each in launches_of(runner, [Shape(4, 4, 1)]) if each.name == "matmul_kernel")
        without_wait = launch.arguments | {"TILE": launch.arguments["TILE"]._replace(has_wgmma=False)}
        problems = inspect(launch._replace(arguments=without_wait), H100).problems
        is_caught = any("wgmma in flight" in problem for problem in problems)
        self._report("a matmul that does not wait is caught", [] if is_caught else ["it is not"])

    def _check(self, job: Job, launch: Launch) -> None:
        if (job.target.capability, launch.variant) in self.compiled:
            return
        self.compiled.add((job.target.capability, launch.variant))
        found = inspect(launch, job.target)
        usage = f"{found.registers} registers, {found.shared_bytes} bytes shared"
        self._report(f"{job} {launch.name}: {usage}", found.problems)

    def _report(self, subject: str, problems: list[str]) -> None:
        print("FAIL" if problems else "ok  ", subject, *problems, sep="  ", flush=True)
        if problems:
            self.failures += 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.kernels.compile_gate", description=__doc__)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--every_card", action="store_true")
    extent.add_argument("--all", action="store_true")
    parser.add_argument(
        "--quick", action="store_true", help="with --all, only a variant or two of each kernel"
    )
    parser.add_argument("--only", default="", help="a pattern for the jobs to run, such as 'sm_90 gemma'")
    args = parser.parse_args()
    jobs = every_job() if args.all else every_card() if args.every_card else SUBSET
    jobs = [job for job in jobs if re.search(args.only, str(job))]
    if not jobs:
        parser.error(f"no job matches {args.only!r}")
    gate = Gate(every_variant=args.all and not args.quick)
    gate.try_a_hazardous_kernel()
    gate.count_launches()
    for target in dict.fromkeys(job.target for job in jobs):
        gate.compile_the_all_reduce(target)
    gate.compile_for_cudnn(H100)
    for job in jobs:
        gate.run(job)
    print(f"Triton {triton.__version__}: {len(gate.compiled)} kernels, {gate.failures} failures")
    return 1 if gate.failures else 0


if __name__ == "__main__":
    sys.exit(main())
