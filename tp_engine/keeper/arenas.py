"""Allocators that put a rank's weights and KV cache in shared memory, so that they survive a crash.

A world is one launch of all the MPI ranks. The keeper process holds the memory's file descriptors, so the
world that replaces a lost one maps the same memory and loads nothing. regions.py does the mapping.
"""

import io
import math
import os
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_engine.declarations.sharding import round_up
from tp_engine.keeper import CACHE_STAND_IN_BYTES
from tp_engine.keeper.regions import HUGE_PAGE_BYTES, CudaRegion, HostRegion, PinnedRegion, Region, new_region

ALIGNMENT = 256  # Each tensor is aligned to this many bytes, as with cudaMalloc.
PADDING_BYTES = 2**14 * ALIGNMENT  # Room for aligning a model's tensors, which the plan does not count.
OVERREAD_BYTES = 256  # A CPU kernel reads whole vectors, also at the end of a tensor.


class Place(NamedTuple):
    """Where a tensor lies in an arena."""

    region: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Mapped(NamedTuple):
    region: Region
    descriptor: int
    on_host: bool
    bytes: Tensor  # uint8 [region.size]


def _view(memory: Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class WeightArena:
    """The shared memory of one rank's packed weights.

    One rank fills it with `empty`, and `save`s the object that holds the tensors. Any rank can then `restore`
    that object from the description and the descriptors, without copying a weight.
    """

    def __init__(self, device: torch.device, device_bytes: int = 0, host_bytes: int = 0) -> None:
        """The sizes are those that the plan expects. A further region takes whatever does not fit."""
        self._device = device
        self._expected = {False: device_bytes + PADDING_BYTES, True: host_bytes + PADDING_BYTES}
        self._regions: list[_Mapped] = []
        self._next: dict[bool, tuple[int, int]] = {}  # By `on_host`: a region, and its first unused byte.

    @property
    def descriptors(self) -> list[int]:
        return [mapped.descriptor for mapped in self._regions]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, on_host: bool = False) -> Tensor:
        """Allocate a tensor on the device, or with `on_host` in host memory that the device can read."""
        size = round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
        index, offset = self._next.get(on_host, (None, 0))
        if index is None or offset + size + OVERREAD_BYTES > self._regions[index].region.size:
            index, offset = len(self._regions), 0
            wanted = max(size, self._expected[on_host]) + OVERREAD_BYTES
            self._expected[on_host] = HUGE_PAGE_BYTES << index
            region = new_region("weights", wanted, self._device, on_host)
            descriptor = region.allocate()
            region.map(descriptor)
            self._regions.append(_Mapped(region, descriptor, on_host, region.as_tensor()))
        self._next[on_host] = index, offset + size
        self._regions[index].region.prepare_to_fill(offset + size)
        return _view(self._regions[index].bytes, offset, shape, dtype)

    def keep(self, tensor: Tensor, on_host: bool = False) -> Tensor:
        """Return the tensor if it lies in this arena, and otherwise a copy that does."""
        if self._place_of(tensor) is not None:
            return tensor
        strides = torch.empty_like(tensor, device="meta").stride()  # A back end may have chosen their order.
        return (
            self.empty((tensor.numel(),), tensor.dtype, on_host)
            .as_strided(tensor.shape, strides)
            .copy_(tensor)
        )

    def save(self, contents: object) -> bytes:
        """Make the weights read-only, and describe `contents`.

        A tensor in the arena is described by its place. Any other is copied into the description.
        """
        for mapped in self._regions:
            mapped.region.map_read_only(mapped.descriptor)
        description = io.BytesIO()
        pickle.dump([(mapped.region.size, mapped.on_host) for mapped in self._regions], description)
        pickler = pickle.Pickler(description)
        pickler.persistent_id = self._place_of  # type: ignore[method-assign]
        pickler.dump(contents)
        return description.getvalue()

    def restore(self, description: bytes, descriptors: list[int]) -> Any:
        """Map the weights that another rank has saved, and return its `contents`."""
        stream = io.BytesIO(description)
        for (size, on_host), descriptor in zip(pickle.load(stream), descriptors, strict=True):
            region = new_region("weights", size, self._device, on_host)
            region.map_read_only(descriptor)
            self._regions.append(_Mapped(region, descriptor, on_host, region.as_tensor()))
        unpickler = pickle.Unpickler(stream)
        unpickler.persistent_load = self._tensor_at  # type: ignore[method-assign]
        return unpickler.load()

    def _place_of(self, value: object) -> Place | None:
        if isinstance(value, Tensor):
            for index, mapped in enumerate(self._regions):
                offset = value.data_ptr() - mapped.bytes.data_ptr()
                if 0 <= offset < mapped.region.size:
                    return Place(index, offset, tuple(value.shape), value.stride(), value.dtype)
        return None

    def _tensor_at(self, place: Place) -> Tensor:
        items = self._regions[place.region].bytes[place.offset :].view(place.dtype)
        return items.as_strided(place.shape, place.strides)


class CacheArena:
    """The shared memory of one rank's cache pools, each in a region of its own.

    At first the pools' addresses are backed by throwaway "stand-in" memory. A spare world, which is a hot
    standby, can therefore warm up and capture its CUDA graphs at the final addresses, without touching the
    cache that the serving world uses. `attach` later maps the real memory at the same addresses.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._regions: list[Region] = []
        self._stand_in: int | None = None  # The descriptor of a GPU's stand-in memory.

    @property
    def sizes(self) -> list[int]:
        return [region.size for region in self._regions]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, on_host: bool = False) -> Tensor:
        """Allocate a pool on the device, or with `on_host` in host memory that the device can copy to."""
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device="cpu" if on_host else self._device)
        region = new_region("cache", size + OVERREAD_BYTES, self._device, on_host)
        if isinstance(region, CudaRegion):
            if self._stand_in is None:
                self._stand_in = CudaRegion(self._device, CACHE_STAND_IN_BYTES).allocate()
            region.map_stand_in(self._stand_in)
        self._regions.append(region)
        return _view(region.as_tensor(), 0, shape, dtype)

    def host_bytes(self, size: int) -> memoryview:
        """Allocate host memory that lives and dies with the pools. It is zero when they are new."""
        region = HostRegion("page record", size)
        self._regions.append(region)
        return region.view[:size]

    def attach(self, descriptors: list[int] | None) -> list[int]:
        """Map real memory behind the pools, and return its file descriptors.

        `descriptors` are those of an earlier world's cache. If it is None, new memory is allocated.
        """
        self.unmap()
        if descriptors is None:
            descriptors = [region.allocate() for region in self._regions]
        for region, descriptor in zip(self._regions, descriptors, strict=True):
            region.map(descriptor)
            if self._device.type == "cpu" and isinstance(region, HostRegion):
                region.merge_pages_when_written(descriptor)
        return descriptors

    def lock_host_pools(self, descriptors: list[int]) -> None:
        """Map and pin a GPU's host cache early, so that `attach` can skip that slow work.

        The serving world may still be using that memory, but this world's warm-up steps never write to it.
        """
        for region, descriptor in zip(self._regions, descriptors, strict=True):
            if isinstance(region, PinnedRegion):
                region.map(descriptor)

    def unmap(self) -> None:
        """Let go of the GPU memory behind the pools, which must not be used until the next `attach`."""
        for region in self._regions:
            if isinstance(region, CudaRegion):
                region.unmap()
        if self._stand_in is not None:
            os.close(self._stand_in)
            self._stand_in = None
