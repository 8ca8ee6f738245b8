"""Pinned (page-locked) host memory, which a GPU can read and write while it computes."""

import math
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

PORTABLE_AND_MAPPED = 0x01 | 0x02  # cudaHostRegister's flags: any context may use it, and kernels may too.


def pinned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate a pinned tensor of exactly the size that the memory plan counts.

    `pin_memory=True` would round the size up to a power of two.
    """
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    # CUDA locks whole pages, and refuses to lock one twice, so each tensor has a mapping of its own.
    memory = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    address = memory.ctypes.data
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(address, size, PORTABLE_AND_MAPPED))
    unlock = weakref.finalize(memory, runtime.cudaHostUnregister, address)
    unlock.atexit = False  # The process's end frees it.
    return torch.from_numpy(memory).view(dtype).view(shape)
