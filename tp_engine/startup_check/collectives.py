"""Tries each kind of collective on numbers that differ by rank, and compares the results with the true ones.

This runs at every start, since it depends on the links between the devices. It also makes NCCL allocate the
buffers of each algorithm, so that the memory plan can count them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tp_engine.distributed.links import Links
from tp_engine.distributed.transports import Transport

GPU_SIZES = (2**8, 2**16, 2**22)  # Elements. NCCL takes another algorithm as messages grow.
CPU_SIZES = (2**8, 2**16 + 4)  # MPI's sums go in pieces, of which this has two.


def objection_to_collectives(
    transport: Transport | None, links: Links | None, rank: int, tp_size: int, like: Tensor
) -> str | None:
    """What this rank got wrong, or None. Every rank of the world calls this at once.

    `like` has the device and the type of the activations. Every call is made whatever the last one gave,
    since the other ranks wait in it.
    """
    first = rank // tp_size * tp_size  # Of this rank's stage.
    wrong = []
    for size in GPU_SIZES if like.device.type == "cuda" else CPU_SIZES:

        def numbers_of(rank: int, size: int = size) -> Tensor:
            """Whole numbers so small that no type, and no order of adding, rounds their sums."""
            places = torch.arange(size, dtype=torch.int32, device=like.device)
            return ((places % 251 * (rank + 2) + rank) % 251 % 5 - 2).float()

        results: dict[str, tuple[Tensor, Tensor]] = {}
        if transport is not None:
            parts = torch.stack([numbers_of(first + peer) for peer in range(tp_size)])
            own = parts[rank - first]
            for dtype in dict.fromkeys([like.dtype, torch.float32]):
                summed = own.to(dtype, copy=True)
                transport.all_reduce(summed)()
                results[f"an all-reduce in {str(dtype).removeprefix('torch.')}"] = (
                    summed.float(),
                    parts.sum(0),
                )
            received = own.clone()
            transport.broadcast(received)()
            results["a broadcast"] = received, parts[0]
            gathered = torch.full_like(parts, torch.nan)
            transport.all_gather(own.clone(), gathered)()
            results["an all-gather"] = gathered, parts
        if links is not None:
            relayed = numbers_of(rank)
            links.relay(relayed)
            results["a send between stages"] = relayed, numbers_of(rank % tp_size)
        wrong += [f"{name} of {size} elements" for name, pair in results.items() if not torch.equal(*pair)]
    return f"{wrong[0]} is wrong on rank {rank}" if wrong else None


@contextmanager
def deadline(seconds: float, give_up: Callable[[], None]) -> Iterator[None]:
    """Call `give_up` on another thread if the block takes too long. Nothing can interrupt a collective."""
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
