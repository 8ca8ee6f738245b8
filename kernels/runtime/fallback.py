"""What the plain torch fallback of every operation is built from.

A fallback is slow, it allocates, and it waits for the device, so no CUDA graph can hold it. Its work is cut
into slices, so that its temporary tensors stay within `implementations.reference_workspace_bytes`.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from tp_engine.kernels.implementations import REFERENCE_SLICE

Arguments = ParamSpec("Arguments")
Fallback = TypeVar("Fallback", bound="TorchFallback")
Call = Callable[[], None]


class TorchFallback:
    """The base of each subject's fallback. It orders their calls among those of the back end."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, enqueue: Callable[[Call], None] | None = None
    ) -> None:
        self.device = device
        self._dtype = dtype
        self._enqueue = enqueue

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def enqueue(self, call: Call) -> None:
        if self._enqueue is None:
            call()
        else:
            self._enqueue(call)

    def bind(self, calls: Call) -> Call:
        return calls

    def capture(self, forward: Call) -> Call:
        return forward


def enqueued(
    method: Callable[Concatenate[Fallback, Arguments], None],
) -> Callable[Concatenate[Fallback, Arguments], None]:
    """Make a method run in order with the back end's kernels, which on a CPU may be recorded for later."""

    @wraps(method)
    def enqueue(self: Fallback, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self.enqueue(partial(method, self, *args, **kwargs))

    return enqueue


def slices(count: int, width: int) -> list[slice]:
    """Cut `count` rows of `width` elements into slices of about REFERENCE_SLICE elements."""
    step = max(1, REFERENCE_SLICE // width)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
