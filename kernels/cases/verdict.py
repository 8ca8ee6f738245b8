"""Decides whether a kernel passes a case, for the start-up check, the tuner and `make gpu-check`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tp_engine.errors import TpEngineError
from tp_engine.kernels.cases.case import Case


class Check(NamedTuple):
    """The result of one check, which `tp-engine doctor` prints as one line."""

    passed: bool
    text: str
    share_of_tolerance: float = 0.0  # For a kernel: its error over the error that is allowed.

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAIL':<6}{self.text}"


def check_kernel(name: str, build: Callable[[], Case], runs: int = 2) -> Check:
    """Measure a case against the reference. A race shows as a difference between the runs."""
    try:
        return _check(name, build, runs)
    except (TpEngineError, MemoryError, torch.OutOfMemoryError):  # These are no fault of the kernel.
        raise
    except Exception as error:  # The other kernels are still worth checking.
        return Check(False, f"{name}: {describe(error)}")


def _check(name: str, build: Callable[[], Case], runs: int) -> Check:
    case = build()
    case.run()
    error, first = case.measure()
    text = f"{name}: error {error:.1e}, of {case.tolerance:.0e} allowed"
    if error > case.tolerance:
        return Check(False, text)
    for _ in range(runs - 1):
        case = build()
        case.run()
        if not torch.equal(first, case.out[: len(first)]):
            return Check(False, f"{text}, but two runs on the same inputs differ")
    return Check(True, text, error / case.tolerance if case.tolerance else 0.0)


def describe(error: Exception) -> str:
    """Describe an exception on one line. The end is kept, since Triton's compiler puts the cause last."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
