"""The paged KV pool of one rank, and the host memory that evicted prefix pages go to."""

import torch
from torch import Tensor

from tp_engine.kv_cache.host_cache import HostCache
from tp_engine.kv_cache.spec import CacheLayout, Paged, PagedKV
from tp_engine.messages import PageMove


class KVCache:
    """One pool for all of a model's page tables. A page belongs to one table at a time."""

    def __init__(self, layout: CacheLayout, pool: Tensor, host_pages: int) -> None:
        self.layout = layout
        self.pool = pool  # [slots, planes, pages, the items of a block]
        self.page_size = pool.shape[3] // layout.token_items
        self._host = HostCache(pool.view(torch.uint8).movedim(2, 0), host_pages)

    def keys_and_values(self, layer: int, kind: Paged) -> tuple[Tensor, Tensor]:
        """Each is [pages, kv_heads, page_size, head_dim]. A narrow layer uses the start of its blocks."""
        assert isinstance(kind, PagedKV)
        page_size = self.page_size
        blocks = self.pool[self.layout.places[layer].slot]
        used = blocks.narrow(2, 0, kind.kv_heads * page_size * kind.head_dim)
        keys, values = used.unflatten(2, (kind.kv_heads, page_size, kind.head_dim))
        return keys, values

    def latents(self, layer: int, width: int) -> Tensor:
        """[pages, page_size, width]"""
        blocks = self.pool[self.layout.places[layer].slot, 0]
        return blocks.narrow(1, 0, self.page_size * width).view(-1, self.page_size, width)

    def move(self, moves: list[PageMove]) -> None:
        self._host.move(moves)
