"""One rank's cache tensors: the paged KV cache, the recurrent states, and their offload to host memory."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from tp_engine.kv_cache.spec import CacheLayout, Paged, PagedKV
from tp_engine.kv_cache.state_spec import RecurrentState
from tp_engine.messages import PageMove
from tp_engine.model_executor.pinned import pinned_empty


class HostCache:
    """Host memory for `count` pages or state slots that the prefix cache has evicted.

    The pages or slots must lie along the first dimension of `pool`.
    """

    def __init__(self, pool: Tensor, count: int) -> None:
        self._pool = pool
        shape = (count, *pool.shape[1:])
        self._host = pinned_empty(shape, pool.dtype) if pool.is_cuda else torch.empty(shape, dtype=pool.dtype)

    def move(self, moves: list[PageMove]) -> None:
        """Enqueue the copies between the device and the host, in order."""
        for move in moves:
            if move.to_host:
                self._host[move.host_page].copy_(self._pool[move.page], non_blocking=True)
            else:
                self._pool[move.page].copy_(self._host[move.host_page], non_blocking=True)


class KVCache:
    """One rank's paged KV cache: a single tensor that all the block tables index.

    A page belongs to one table at a time.
    """

    def __init__(self, layout: CacheLayout, pool: Tensor, host_pages: int) -> None:
        self.layout = layout
        self.pool = pool  # [layers_per_page, planes, pages, page_size * token_items]
        self.page_size = pool.shape[3] // layout.token_items
        self._host = HostCache(pool.view(torch.uint8).movedim(2, 0), host_pages)

    def keys_and_values(self, layer: int, kind: Paged) -> tuple[Tensor, Tensor]:
        """Views of a layer's key cache and value cache, each [pages, kv_heads, page_size, head_dim].

        A layer that is narrower than the widest uses only the start of its part of each page.
        """
        assert isinstance(kind, PagedKV)
        page_size = self.page_size
        blocks = self.pool[self.layout.places[layer].offset]
        used = blocks.narrow(2, 0, kind.kv_heads * page_size * kind.head_dim)
        keys, values = used.unflatten(2, (kind.kv_heads, page_size, kind.head_dim))
        return keys, values

    def latents(self, layer: int, width: int) -> Tensor:
        """A view of an MLA layer's latent cache, [pages, page_size, width]."""
        blocks = self.pool[self.layout.places[layer].offset, 0]
        return blocks.narrow(1, 0, self.page_size * width).view(-1, self.page_size, width)

    def move(self, moves: list[PageMove]) -> None:
        self._host.move(moves)


class StatePool:
    """One rank's recurrent states. Each slot has a part for every recurrent layer.

    The scheduler decides which sequence or cached prefix a slot belongs to.
    """

    def __init__(self, states: Mapping[int, RecurrentState], pool: Tensor, host_slots: int) -> None:
        self.states = states  # By layer.
        self.pool = pool  # [slots, floats]
        starts = accumulate((state.floats for state in states.values()), initial=0)
        self._starts = dict(zip(states, starts, strict=False))
        self._host = HostCache(pool, host_slots)

    def of_layer(self, layer: int) -> Tensor:
        """A view of one layer's states, [slots, the layer's floats]."""
        return self.pool.narrow(1, self._starts[layer], self.states[layer].floats)

    def move(self, moves: list[PageMove]) -> None:
        self._host.move(moves)
