"""The start-up check of shared memory: whether this machine can keep a rank's memory after its death."""

import os
import socket
from contextlib import ExitStack

import torch

from tp_engine.keeper.arenas import CacheArena
from tp_engine.keeper.regions import CudaRegion, HostRegion, new_memfd
from tp_engine.processes import Helper

DYING_RANK = "tp_engine.keeper.cuda_driver"
MAX_ERROR_BYTES = 4096


def objection_to_sharing(device: torch.device, host_bytes: int, timeout: float) -> str | None:
    """Return why memory cannot be kept on this machine, or None if it can.

    `host_bytes` is the most host memory that the rank will share, since a limit on files' sizes applies.
    """
    try:
        os.close(new_memfd("trial", host_bytes))
        region = HostRegion("trial", 1)
        with os.fdopen(region.allocate(), "rb") as memory:
            region.map_read_only(memory.fileno())
        return _objection_on_gpu(device, timeout) if device.type == "cuda" else None
    except (OSError, ImportError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def _objection_on_gpu(device: torch.device, timeout: float) -> str | None:
    """Read what a killed process has written, as kept weights and as a cache that replaces a stand-in."""
    from tp_engine.keeper.cuda_driver import TRIAL_BYTE

    with ExitStack() as cleanup:
        helper = Helper(DYING_RANK)
        try:
            helper.socket.settimeout(timeout)
            helper.socket.sendall(b"%d" % device.index)
            answer, descriptors, _, _ = socket.recv_fds(helper.socket, MAX_ERROR_BYTES, 1)
        finally:
            helper.close()
        if not descriptors:
            return f"a second process cannot allocate on the GPU: {answer.decode() or 'it died'}"
        cleanup.callback(os.close, descriptors[0])

        weights = CudaRegion(device, 1)
        weights.map_read_only(descriptors[0])
        cleanup.callback(weights.unmap)
        if not bool((weights.as_tensor() == TRIAL_BYTE).all()):
            return "the GPU's memory did not outlive the process that had written it"

        arena = CacheArena(device)
        pool = arena.empty((1024,), torch.uint8)
        cleanup.callback(arena.unmap)
        pool.fill_(0)
        arena.attach(descriptors)
        pool += 1
        if not bool((weights.as_tensor()[:1024] == TRIAL_BYTE + 1).all()):
            return "a tensor on the GPU did not follow the memory that was mapped behind it"
    return None
