"""Whether a kernel passes, as `tp-engine doctor` and `make gpu-check` print it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tp_engine.errors import TpEngineError
from tp_engine.kernels.checks import Case


class Check(NamedTuple):
    """One line of what `doctor` prints."""

    passed: bool
    text: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAIL':<6}{self.text}"


def check_kernel(name: str, build: Callable[[], Case], runs: int = 2) -> Check:
    """Measure a case against the reference. A race shows as a difference between the runs."""
    errors = []
    outputs = []
    try:
        for _ in range(runs):
            case = build()
            errors.append(case.error())
            outputs.append(case.out[: len(case.expected())])
    except TpEngineError:
        raise
    except Exception as error:  # The other kernels are still worth checking.
        return Check(False, f"{name}: {describe(error)}")
    text = f"{name}: error {max(errors):.1e}, of {case.tolerance:.0e} allowed"
    if max(errors) > case.tolerance:
        return Check(False, text)
    if not all(torch.equal(outputs[0], other) for other in outputs[1:]):
        return Check(False, f"{text}, but two runs on the same inputs differ")
    return Check(True, text)


def describe(error: Exception) -> str:
    """On one line. Triton's compiler puts the cause last, after the kernel's source."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
