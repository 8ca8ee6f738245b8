"""A bump allocator over the scratch buffer that all kernels share."""

import math

import torch
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.workspace import ALIGNMENT


class Scratch:
    """Hands out aligned tensors from the front of a buffer of bytes."""

    def __init__(self, buffer: Tensor) -> None:
        self.rest = buffer

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken = self.rest[:size].view(dtype).view(shape)
        self.rest = self.rest[cdiv(size, ALIGNMENT) * ALIGNMENT :]
        return taken
