"""Copies between host and device that never make the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device through pinned memory. On a CPU, the tensor shares the array's memory."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def upload_into(values: NDArray[Any], buffer: Tensor, start: int = 0) -> None:
    """Copy an array into a flat device buffer, from the index `start` on."""
    place = slice(start, start + len(values))
    if buffer.is_cuda:
        buffer[place].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)
    else:
        buffer.numpy()[place] = values


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It is complete once the work queued so far is done."""
    return tensor.to("cpu", non_blocking=True, copy=True)
