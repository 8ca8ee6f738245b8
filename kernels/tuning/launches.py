"""Record the Triton back end's launches as a given card would see them, and run none of them."""

import contextlib
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

from tp_engine.kernels.runtime.gpu.target import Target


class Launch(NamedTuple):
    """One call of a Triton kernel, with all that is needed to compile it."""

    name: str
    variant: Hashable  # What Triton looks a compiled kernel up by: equal variants share one.
    grid: tuple[int, ...]
    kernel: triton.JITFunction
    arguments: dict[str, Any]  # With a `Pointer` for each tensor.


class LibraryCall(NamedTuple):
    """A call of a torch operation that writes to the device."""

    name: str


class Pointer:
    """A stand-in for a tensor argument. It keeps the size, and the type and alignment that Triton specialises
    on.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.shape = tuple(tensor.shape)
        self.nbytes = tensor.nbytes
        self.offset = int(tensor.storage_offset()) * tensor.element_size()

    def data_ptr(self) -> int:
        return self.offset


def gpu_target(target: Target) -> GPUTarget:
    return GPUTarget("cuda", target.capability, 32)


@contextlib.contextmanager
def record_launches(target: Target) -> Iterator[list[Launch]]:
    """Record Triton launches in the list that this yields, without running them.

    A back end that is built within the block takes `target` for its card. This works in the interpreter too.
    """
    launches: list[Launch] = []

    def record(kernel: Any, *, grid: tuple[int, ...], warmup: bool, **arguments: Any) -> None:
        arguments = {name: _with_pointers(value) for name, value in arguments.items()}
        _, specialisation, options = _binder(kernel, target)(**arguments)
        name = kernel.fn.__name__
        launches.append(Launch(name, (name, str(specialisation), str(options)), grid, kernel, arguments))

    with (
        mock.patch.object(Target, "of", lambda device: target),
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch.object(InterpretedFunction, "run", record),
    ):
        yield launches


def _with_pointers(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Pointer(value)
    if isinstance(value, tuple):
        return type(value)(*map(_with_pointers, value))
    return value


@cache
def _binder(kernel: Any, target: Target) -> Any:
    """Triton's own function from a launch's arguments to what it specialises on."""
    if isinstance(kernel, InterpretedFunction):
        kernel = triton.JITFunction(kernel.fn, do_not_specialize=kernel.kwargs["do_not_specialize"])
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(gpu_target(target)))
