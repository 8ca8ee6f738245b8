"""Carries out an injected fault on this rank."""

import os
import signal
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from tp_engine.config import Fault
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.messages import Injection


def injection_point(injection: Injection, collectives: Sequence[Collective]) -> int:
    """Choose the point in a step at which a fault is injected.

    -1 is before the inputs are loaded. Then come the indices of the step's collectives, and last the end of
    its sampling.
    """
    points = _points(injection.fault, collectives)
    return points[int(injection.draw * len(points))]


def _points(fault: Fault, collectives: Sequence[Collective]) -> Sequence[int]:
    """The points that this fault allows."""
    ends_with_send = collectives[-1].kind is Exchange.SEND  # Nothing follows that.
    last = len(collectives) - 1 if ends_with_send else len(collectives)
    layers = {index: it.layer for index, it in enumerate(collectives) if it.layer is not None}
    if fault.collective is not None:
        return [min(fault.collective, last)]
    if (wanted := fault.layer) is not None:
        nearest = min(layers.values(), key=lambda layer: abs(layer - wanted))  # Another stage may have it.
        return [index for index, layer in layers.items() if layer == nearest]
    if fault.kind == "nan":  # It goes into partial sums.
        return [index for index in layers if collectives[index].kind is Exchange.ALL_REDUCE]
    return range(-1, last + 1)


def inject_fault(kind: str, partial_sums: Tensor | None = None) -> None:
    """Fail in the way that `kind` names. A "nan" fault overwrites `partial_sums`, an all-reduce's input."""
    match kind:
        case "error":
            raise RuntimeError("injected fault")
        case "oom":
            raise torch.OutOfMemoryError("injected fault: out of memory")
        case "nan" if partial_sums is not None:
            partial_sums.fill_(torch.nan)
        case "hang":
            threading.Event().wait()
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
