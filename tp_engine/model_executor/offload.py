"""CPU offloading of weights.

Offloaded layers are prefetched in turn into a few staging slots on the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tp_engine.declarations.offload import SLOT_ALIGNMENT, STAGING_SLOTS
from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.ops import Matrix, Ops
from tp_engine.model_executor.pinned import pinned_empty


def to_host(tensor: Tensor) -> Tensor:
    """Copy a device tensor to pinned host memory. A CPU tensor is returned as it is."""
    if tensor.device.type == "cpu":
        return tensor
    return pinned_empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)


class LayerStaging:
    """Prefetches offloaded layers into staging slots on a side stream.

    A layer always uses the same slot, so its blocks hold fixed views of it and need not know about
    offloading.
    """

    def __init__(self, on_host: dict[int, dict[str, Matrix]], ops: Ops) -> None:
        """`on_host` has the packed matrices of each offloaded layer, by name."""
        self._layers = sorted(on_host)
        self._runtime = torch.get_device_module(ops.device)
        self._copy_stream = self._runtime.Stream() if on_host else None
        self._copies: dict[int, list[tuple[Tensor, Tensor]]] = {}  # By layer: (in the slot, on the host)
        self.matrices: dict[str, Matrix] = {}  # As they lie in the slots.

        slot_bytes = max((_staged_bytes(matrices) for matrices in on_host.values()), default=0)
        slots = [ops.empty((slot_bytes,), torch.uint8) for _ in self._layers[:STAGING_SLOTS]]
        for turn, layer in enumerate(self._layers):
            self._lay_out(layer, on_host[layer], slots[turn % STAGING_SLOTS])

    def in_turn(self, layers: range) -> Iterator[int]:
        """Yield each layer's index once its weights are on the device.

        They stay there until the next layer is requested.
        """
        fetching = {layer: self._fetch(layer) for layer in self._layers[:STAGING_SLOTS]}
        waiting = iter(self._layers[STAGING_SLOTS:])
        for layer in layers:
            copied = fetching.pop(layer, None)
            if copied is None:
                yield layer
                continue
            copied.wait()
            yield layer
            if (following := next(waiting, None)) is not None:
                fetching[following] = self._fetch(following)

    def _lay_out(self, layer: int, matrices: dict[str, Matrix], slot: Tensor) -> None:
        copies = self._copies.setdefault(layer, [])
        used = 0

        def place(on_host: Tensor) -> Tensor:
            nonlocal used
            staged = slot[used : used + on_host.nbytes].view(on_host.dtype).view(on_host.shape)
            used += round_up(on_host.nbytes, SLOT_ALIGNMENT)
            copies.append((staged, on_host))
            return staged

        for name, matrix in matrices.items():
            self.matrices[name] = matrix.with_planes(place)

    def _fetch(self, layer: int) -> torch.Event:
        """Start copying a layer into its slot, once the kernels queued so far are done with that slot."""
        assert self._copy_stream is not None
        self._copy_stream.wait_stream(self._runtime.current_stream())
        with self._runtime.stream(self._copy_stream):
            for staged, on_host in self._copies[layer]:
                staged.copy_(on_host, non_blocking=True)
            copied: torch.Event = self._runtime.Event()
            copied.record()
        return copied


def _staged_bytes(matrices: dict[str, Matrix]) -> int:
    planes = (plane for matrix in matrices.values() for plane in matrix.planes.values())
    return sum(round_up(plane.nbytes, SLOT_ALIGNMENT) for plane in planes)
