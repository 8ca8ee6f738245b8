"""KV cache specs: what each layer caches for a token, and how a model's layers share one pool of pages."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

MAX_TABLES = 8  # Each table costs the scheduler a list of pages for every sequence.


class PagedKV(NamedTuple):
    """The KV cache spec of an attention layer on one rank. Pages behind a sliding window are freed."""

    kv_heads: int
    head_dim: int
    window: int = 0

    @property
    def planes(self) -> int:
        """The number of cached tensors: one of keys and one of values."""
        return 2

    @property
    def token_items(self) -> int:
        """The number of elements that one token takes in each plane."""
        return self.kv_heads * self.head_dim

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """The shape of a scaled cache's scales: one for each channel of the keys, and then of the values."""
        return 2, self.kv_heads, self.head_dim


class PagedLatent(NamedTuple):
    """The KV cache spec of an MLA layer: one latent vector for each token, used as both key and value."""

    token_items: int
    window: int = 0
    planes: int = 1

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return (self.token_items,)


Paged = PagedKV | PagedLatent


class CachePlace(NamedTuple):
    """A layer's block table, and its position within that table's pages."""

    table: int
    offset: int  # The layer's index among the layers that share a page.


@dataclass(frozen=True)
class CacheLayout:
    """The grouping of layers into block tables, like vLLM's KV cache groups.

    A page has one part for each layer of the table that it belongs to. All pages are equally large, so any
    table can take any free page, and all share one memory budget.
    """

    windows: tuple[int, ...]  # Each table's sliding window, or 0 for a table that keeps every page.
    places: dict[int, CachePlace]  # By layer.
    layers_per_page: int  # The number of layers that a page has room for.
    token_items: int  # The elements that one token takes in a plane of the widest layer.
    planes: int  # 1 if all the layers keep latents.

    @classmethod
    def of(cls, caches: Mapping[int, Paged], max_positions: int, frees_pages: bool) -> "CacheLayout":
        """Group the layers, given each one's spec by layer number.

        The tables depend only on the windows, so they are the same on every rank.
        """
        layers_by_window: dict[int, list[int]] = {}
        for layer, cache in caches.items():
            window = cache.window if frees_pages and cache.window < max_positions else 0
            layers_by_window.setdefault(window, []).append(layer)
        layer_counts = {window: len(it) for window, it in layers_by_window.items()}
        layers_per_page = _best_layers_per_page(layer_counts, max_positions)

        windows: list[int] = []
        places = {}
        for window, layers in sorted(layers_by_window.items()):
            for first in range(0, len(layers), layers_per_page):
                for offset, layer in enumerate(layers[first : first + layers_per_page]):
                    places[layer] = CachePlace(len(windows), offset)
                windows.append(window)
        token_items = max(cache.token_items for cache in caches.values())
        planes = max(cache.planes for cache in caches.values())
        return cls(tuple(windows), places, layers_per_page, token_items, planes)

    def held_by(self, layers: Collection[int]) -> "CacheLayout":
        """The layout of a pipeline stage that has only these layers: the same tables, with minimal pages."""
        layers_by_window: dict[int, list[int]] = {}
        for layer in sorted(layers):
            layers_by_window.setdefault(self.windows[self.places[layer].table], []).append(layer)
        places = {}
        for window, alike in layers_by_window.items():
            for index, layer in enumerate(alike):
                offset, table = divmod(index, self.windows.count(window))
                places[layer] = CachePlace(self.windows.index(window) + table, offset)
        layers_per_page = 1 + max((place.offset for place in places.values()), default=0)
        return replace(self, places=places, layers_per_page=layers_per_page)

    def pool_shape(self, pages: int, page_size: int) -> tuple[int, int, int, int]:
        """The shape of the KV pool: [layers_per_page, planes, pages, page_size * token_items]."""
        return self.layers_per_page, self.planes, pages, page_size * self.token_items


def _best_layers_per_page(layer_counts: dict[int, int], max_positions: int) -> int:
    """Choose the number of layers per table with which a full context takes the least memory.

    A table with fewer layers than that wastes the rest of each page.
    """

    def tables(size: int) -> dict[int, int]:
        return {window: -(-count // size) for window, count in layer_counts.items()}

    def memory(size: int) -> int:
        return size * sum(count * (window or max_positions) for window, count in tables(size).items())

    max_tables = max(MAX_TABLES, len(layer_counts))
    largest_first = range(max(layer_counts.values()), 0, -1)
    return min((size for size in largest_first if sum(tables(size).values()) <= max_tables), key=memory)
