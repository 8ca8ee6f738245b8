"""Cache specs, with which a layer declares what it keeps from one step to the next on one rank.

A paged cache grows with the sequence, and is found through a block table. A recurrent state has a fixed size.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from tp_engine.quantization.formats import ITEM_BYTES

FULL = "full"
SLIDING_WINDOW = "sliding_window"
MAIN_CACHE = "kv"  # The name of a layer's cache, unless the layer gives another.


class CacheId(NamedTuple):
    """Identifies one of a model's paged caches."""

    layer: int
    name: str = MAIN_CACHE


class CacheGroup(NamedTuple):
    """The rules of one block table, which all the caches in that table share. See vLLM's KV cache groups."""

    kind: str  # The key of its manager in `managers.MANAGERS`.
    window: int  # The most positions that a token reads, itself included, or 0 if it reads them all.
    page_size: int  # The tokens that a page covers. It divides `Limits.page_size`.

    def pages_for(self, tokens: int) -> int:
        """Return the number of block table entries that cover this many tokens."""
        return -(-tokens // self.page_size)

    def peak_pages(self, tokens: int, chunk: int) -> int:
        """Return the most pages held at once for a sequence of `tokens`, computed `chunk` at a time."""
        if not self.window:
            return self.pages_for(tokens)
        reach = self.window - 1 + chunk
        return min(self.pages_for(tokens), 1 + self.pages_for(reach - 1))


@dataclass(frozen=True, kw_only=True)
class CacheSpec(ABC):
    """The base class of the specs of paged caches. The core knows a cache only through these members."""

    window: int = 0  # As in `CacheGroup`. Pages that lie wholly behind a window are freed.
    tokens_per_entry: int = 1  # A power of two. A compressed cache has one entry for several tokens.

    @abstractmethod
    def page_shapes(self, page_size: int) -> tuple[tuple[int, ...], ...]:
        """Return the shape of each of the cache's tensors within a page that covers `page_size` tokens."""

    @property
    def kind(self) -> str:
        """The key of the manager that allocates this cache's pages and finds its prefix cache hits."""
        return SLIDING_WINDOW if self.window else FULL

    @property
    def takes_small_pages(self) -> bool:
        """Whether its kernels work as well with pages of fewer tokens than `Limits.page_size`."""
        return False

    @property
    def scales_shape(self) -> tuple[int, ...] | None:
        """The shape of the scales that the cache needs if `Limits.has_kv_scales`, or None if it has none."""
        return None

    def stored_dtype(self, kv_dtype: str) -> str:
        """Return the type of the cache's elements, given the engine's `kv_cache_dtype`."""
        return kv_dtype

    def tensor_bytes(self, page_size: int, kv_dtype: str) -> list[int]:
        """Return the size of each of the cache's tensors within one page."""
        item_bytes = ITEM_BYTES[self.stored_dtype(kv_dtype)]
        return [math.prod(shape) * item_bytes for shape in self.page_shapes(page_size)]


@dataclass(frozen=True)
class PagedKV(CacheSpec):
    """The keys and the values of an attention layer, each [pages, kv_heads, page_size, head_dim]."""

    kv_heads: int
    head_dim: int

    def page_shapes(self, page_size: int) -> tuple[tuple[int, ...], ...]:
        return ((self.kv_heads, page_size, self.head_dim),) * 2

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """There is one scale for each channel of the keys, and then of the values."""
        return 2, self.kv_heads, self.head_dim


@dataclass(frozen=True)
class PagedLatent(CacheSpec):
    """The latents of an MLA layer, [pages, page_size, width]. Each serves as both key and value."""

    width: int

    def page_shapes(self, page_size: int) -> tuple[tuple[int, ...], ...]:
        return ((page_size, self.width),)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return (self.width,)


@dataclass(frozen=True)
class PagedEntries(CacheSpec):
    """One unscaled vector for every `tokens_per_entry` tokens, [pages, entries in a page, width].

    An indexer's keys and a compressor's inputs are such caches. The slot mapping counts tokens, so the entry
    that a token belongs to is at its slot // tokens_per_entry.
    """

    width: int
    dtype: str

    def page_shapes(self, page_size: int) -> tuple[tuple[int, ...], ...]:
        return ((page_size // self.tokens_per_entry, self.width),)

    @property
    def takes_small_pages(self) -> bool:
        return True

    def stored_dtype(self, kv_dtype: str) -> str:
        return self.dtype


class RecurrentState(NamedTuple):
    """The state of a recurrent layer, such as Gated DeltaNet or Mamba-2. The layer chooses its layout."""

    floats: int  # The number of float32 values.
