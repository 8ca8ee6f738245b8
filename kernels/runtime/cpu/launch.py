"""Compiles CPU kernels, and encodes their launches.

A kernel is a C function of (task, its thread's scratch, arguments), and a launch is a row of integers.

Arguments are pointers, ints, floats and bools, or NamedTuples of them. The row holds them flattened, which is
also how LLVM passes a struct.
"""

import hashlib
import inspect
import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from torch import Tensor

from tp_engine.kernels.runtime.cpu.intrinsics import (
    I32,
    I64,
    LANES,
    SCALARS,
    Bytes,
    Longs,
    Rows,
    Stored,
    fields_of,
    instruction,
)
from tp_engine.kernels.runtime.cpu.numba_cache import cached_cfunc
from tp_engine.kernels.runtime.sources import reachable_bytes

# A launch: the kernel's address, its count of tasks, its integers and pointers, and the bits of its floats.
Launch = list[int]
ADDRESS = 0
TASKS = 1
MAX_INTEGERS = 26
MAX_FLOATS = 4
WIDTH = 2 + MAX_INTEGERS + MAX_FLOATS


def rows(tensor: Tensor | None) -> Rows:
    """Describe a matrix as a kernel's argument. None becomes a null pointer."""
    return Rows(tensor, 0 if tensor is None else tensor.stride(0))


class Kernel:
    """A function that is compiled on first use, for the types in its annotations.

    Calling it runs nothing: it returns the launch of so many tasks, with the arguments given by name.
    """

    def __init__(self, function: Callable[..., None], stored: Any = Bytes) -> None:
        self._function = function
        self._stored = stored
        # Numba's cache watches only the file that a function is in, and kernels inline code from others.
        self._sources = reachable_bytes(Path(function.__code__.co_filename))
        self._variants: dict[Any, Kernel] = {}
        parameters = inspect.signature(function).parameters
        self._annotations = [parameter.annotation for parameter in parameters.values()]
        self._names = list(parameters)[2:]
        self._is_float = [leaf is float for leaf in _leaves(self._annotations[2:])]
        assert self._is_float.count(True) <= MAX_FLOATS and self._is_float.count(False) <= MAX_INTEGERS

    def reading(self, stored: Any) -> "Kernel":
        """Return the variant of this kernel whose `Stored` pointers have this type."""
        if stored == self._stored:
            return self
        if stored not in self._variants:
            self._variants[stored] = Kernel(self._function, stored)
        return self._variants[stored]

    def compiled_for(self) -> list[Any]:
        """Return the `stored` type of each variant that this process has used."""
        return [it._stored for it in (self, *self._variants.values()) if "compiled" in vars(it)]

    @cached_property
    def compiled(self) -> Any:
        # The name picks the cache file. With one each, ranks that compile at once cannot mix them up.
        digest = hashlib.sha256(self._sources + f"{self._stored} {LANES}".encode()).hexdigest()
        function = FunctionType(self._function.__code__, self._function.__globals__)
        function.__qualname__ = f"{self._function.__name__}_{digest[:12]}"
        signature = types.void(*map(self._numba_type, self._annotations))
        return cached_cfunc(function, signature, error_model="numpy")

    def _numba_type(self, annotation: Any) -> Any:
        if fields := fields_of(annotation):
            # Never a NamedUniTuple. That is an LLVM array, which Arm does not pass field by field.
            return types.NamedTuple([self._numba_type(field) for field in fields], annotation)
        return self._stored if annotation is Stored else SCALARS.get(annotation, annotation)

    def __call__(self, tasks: int, **arguments: Any) -> Launch:
        values: list[Any] = []
        for name in self._names:
            argument = arguments[name]
            values += argument if isinstance(argument, tuple) else [argument]
        integers = []
        floats = []
        for value, is_float in zip(values, self._is_float, strict=True):
            if is_float:
                floats.append(int.from_bytes(struct.pack("<f", value), "little"))
            elif isinstance(value, int):
                integers.append(value)
            else:
                integers.append(0 if value is None else value.data_ptr())
        integers += [0] * (MAX_INTEGERS - len(integers))
        floats += [0] * (MAX_FLOATS - len(floats))
        return [self.compiled.address, tasks, *integers, *floats]


def _leaves(annotations: list[Any]) -> Iterator[Any]:
    for annotation in annotations:
        yield from fields_of(annotation) or [annotation]


def call_kernel(b: Any, address: Any, arguments: list[Any]) -> None:
    """Emit a call of the compiled kernel at `address`."""
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(address, kind.as_pointer()), arguments)


@instruction(types.void, Longs, int, int)
def invoke(b: Any, launch: Any, task: Any, scratch: Any) -> None:
    """Run one task of a launch."""
    # x86-64 and Arm pass integers and floats in separate sequences and let a callee ignore the extra ones,
    # so one call serves every signature.
    words = [b.load(b.gep(launch, [I64(index)])) for index in range(WIDTH)]
    floats = [b.bitcast(b.trunc(word, I32), ir.FloatType()) for word in words[-MAX_FLOATS:]]
    call_kernel(b, words[ADDRESS], [task, scratch, *words[2:-MAX_FLOATS], *floats])
