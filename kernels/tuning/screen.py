"""Compiles a candidate's kernels on every core and inspects their machine code, before any of them runs.

Comparing results cannot replace this, since a race on a `wgmma`'s registers may give right ones by luck. The
compilers share Triton's cache with the process that times, which therefore compiles nothing again.
"""

import importlib
import multiprocessing
import time
from collections.abc import Hashable
from multiprocessing.pool import AsyncResult, Pool

from tp_engine.kernels.cases.verdict import describe
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.tuning.launches import Launch
from tp_engine.kernels.tuning.machine_code import inspect

MAX_WAIT = 60  # Seconds, for one variant. A compiler that crashes never answers.


class Screen:
    """Compiles and inspects each kernel variant once, in a pool of processes."""

    def __init__(self, compilers: Pool, target: Target, deadline: float) -> None:
        self.compilers = compilers
        self.target = target
        self.deadline = deadline
        self.answers: dict[Hashable, AsyncResult[list[str]]] = {}  # By variant.

    def submit(self, launches: list[Launch]) -> None:
        """Start compiling those of these launches' variants that are new."""
        for launch in launches:
            if launch.variant not in self.answers:
                arguments = (launch.kernel.fn.__module__, launch._replace(kernel=None), self.target)
                self.answers[launch.variant] = self.compilers.apply_async(_problems_of, arguments)

    def problems(self, launches: list[Launch]) -> list[str]:
        """Wait for the compilers, and return what is wrong with these launches' machine code."""
        self.submit(launches)
        found = []
        for launch in launches:
            seconds = min(MAX_WAIT, max(0, self.deadline - time.monotonic()))
            try:
                found += [f"{launch.name} {problem}" for problem in self.answers[launch.variant].get(seconds)]
            except multiprocessing.TimeoutError:
                return [f"{launch.name} was not compiled in time"]
        return found


def _problems_of(module: str, launch: Launch, target: Target) -> list[str]:
    kernel = getattr(importlib.import_module(module), launch.name)
    try:
        return inspect(launch._replace(kernel=kernel), target).problems
    except Exception as error:  # Triton refuses some tiles, and that rules out only those.
        return [f"does not compile: {describe(error)}"]
