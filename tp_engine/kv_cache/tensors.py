"""One rank's cache tensors: the paged caches, the recurrent states, and their offload to host memory."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels.ops import torch_dtype
from tp_engine.kv_cache.layout import CacheLayout
from tp_engine.kv_cache.spec import MAIN_CACHE, CacheId, CacheSpec, RecurrentState
from tp_engine.kv_cache.state_slots import slot_parts
from tp_engine.messages import PageMove
from tp_engine.model_executor.pinned import pinned_empty

Empty = Callable[[tuple[int, ...], torch.dtype], Tensor]  # Allocates a tensor.


class HostCache:
    """Host memory for `count` pages or state slots that the prefix cache has evicted.

    The pages or slots must lie along the first dimension of `pool`.
    """

    def __init__(self, pool: Tensor, count: int, on_host: Empty | None = None) -> None:
        """`on_host` allocates its memory, if that is not to be the process's own."""
        self._pool = pool
        shape = (count, *pool.shape[1:])
        if on_host is not None:
            self._host = on_host(shape, pool.dtype)
        elif pool.is_cuda:
            self._host = pinned_empty(shape, pool.dtype)
        else:
            self._host = torch.empty(shape, dtype=pool.dtype)

    def move(self, moves: list[PageMove]) -> None:
        """Enqueue the copies between the device and the host, in order."""
        for move in moves:
            if move.to_host:
                self._host[move.host_page].copy_(self._pool[move.page], non_blocking=True)
            else:
                self._pool[move.page].copy_(self._host[move.host_page], non_blocking=True)


class LayerCache(NamedTuple):
    """One paged cache, as its layer uses it."""

    table: int  # The index of its block table, and so of its `Batch` in a step's inputs.
    # Each is [pages, *shape] for one of the spec's `page_shapes`. A page is contiguous, but pages may be
    # further apart than their size.
    tensors: tuple[Tensor, ...]


class KVCache:
    """One rank's paged caches, which are views of a single pool of bytes that all the block tables index."""

    def __init__(
        self,
        specs: Mapping[CacheId, CacheSpec],
        layout: CacheLayout,
        kv_dtype: str,
        pool: Tensor,
        host_pages: int,
        on_host: Empty | None = None,
    ) -> None:
        self.specs = specs
        self.layout = layout
        self.kv_dtype = kv_dtype
        self.pool = pool  # [pages * layout.page_bytes] uint8
        self.pages = len(pool) // max(1, layout.page_bytes)
        self._hosts = [
            HostCache(self._lanes(*slab).movedim(1, 0), host_pages, on_host) for slab in layout.slabs()
        ]

    def of(self, layer: int, name: str = MAIN_CACHE) -> LayerCache:
        """Return the cache that a layer declared under this name."""
        spec = self.specs[CacheId(layer, name)]
        table, regions = self.layout.places[CacheId(layer, name)]
        page_size = self.layout.groups[table].page_size
        sizes = spec.tensor_bytes(page_size, self.kv_dtype)
        dtype = torch_dtype(spec.stored_dtype(self.kv_dtype))
        tensors = []
        for region, size, shape in zip(regions, sizes, spec.page_shapes(page_size), strict=True):
            (lane,) = self._lanes(region.lane_start, 1, region.lane_bytes)
            tensors.append(lane.narrow(1, region.offset, size).view(dtype).unflatten(1, shape))
        return LayerCache(table, tuple(tensors))

    def move(self, moves: list[PageMove]) -> None:
        for host in self._hosts:
            host.move(moves)

    def _lanes(self, start: int, count: int, width: int) -> Tensor:
        """Return a view of `count` equally wide lanes as [count, pages, width] bytes."""
        lanes = self.pool.narrow(0, start * self.pages, count * self.pages * width)
        return lanes.view(count, self.pages, width)


class StatePool:
    """One rank's recurrent states. Each slot has a part for every recurrent layer.

    The scheduler decides which sequence or cached prefix a slot belongs to.
    """

    def __init__(
        self,
        states: Mapping[int, RecurrentState],
        pool: Tensor,
        host_slots: int,
        on_host: Empty | None = None,
    ) -> None:
        self.pool = pool  # [slots, floats]
        parts = slot_parts(states)
        self._parts = dict(zip(parts, pool.split_with_sizes(list(parts.values()), dim=1), strict=True))
        self._host = HostCache(pool, host_slots, on_host)

    def of_layer(self, layer: int) -> Tensor:
        """Return a view of one layer's states, [slots, at least the layer's floats]."""
        return self._parts[layer]

    def move(self, moves: list[PageMove]) -> None:
        self._host.move(moves)
