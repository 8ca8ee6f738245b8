"""The pool of KV cache pages (vLLM's `BlockPool`), with reference counts and LRU eviction.

The pool is also the prefix cache: a cached page that no sequence uses keeps its contents until it is evicted.
"""

from collections import Counter, OrderedDict
from typing import Literal, Protocol

from tp_engine.kv_cache.events import ChangeLog
from tp_engine.messages import PageMove

KeyedPages = list[tuple[int, bytes]]  # Pages with their keys, the least recently used first.


class PoolListener(Protocol):
    """Is told of every change to the prefix cache on the device, or to that on the host."""

    def cached(self, page: int, key: bytes, is_copy: bool) -> None:
        """The page has entered the prefix cache.

        If it `is_copy`, its contents arrive only with the next of `take_moves`.
        """

    def evicted(self, page: int, key: bytes) -> None:
        """The page has left the prefix cache, and may be overwritten from now on."""

    def used(self, page: int) -> None:
        """The page has become the last to be evicted."""


class PagePool:
    """Allocates pages, counts the references to them, and finds cached pages by key.

    A full page's key is its prefix hash, which covers all tokens up to its end. A page is in one of three
    states: in use (its reference count is positive), evictable (unused, but cached) or free. An evicted page
    is offloaded to host memory, if there are `host_pages`. `StateManager` uses a second pool for the slots of
    recurrent states.
    """

    def __init__(self, pages: int, host_pages: int = 0) -> None:
        self.size = pages
        self.host_size = host_pages
        self.listener: PoolListener | None = None
        self.host_listener: PoolListener | None = None
        self.changes: ChangeLog | None = None  # For the router and the KV events.
        self._moves: list[PageMove] = []
        self._ref_counts: Counter[int] = Counter()
        # Pages from this number on have never been used, so on a CPU they take no physical memory yet.
        self._untouched = 0
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._on_host: OrderedDict[bytes, int] = OrderedDict()  # Host pages by key, in LRU order.
        self._host_free = list(range(host_pages))

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        """The number of pages that can be allocated: the free ones and the evictable ones."""
        return self.size - len(self._ref_counts)

    @property
    def has_free(self) -> bool:
        """Whether the next allocation will evict nothing."""
        return bool(self._free) or self._untouched < self.size

    @property
    def is_empty(self) -> bool:
        return not (self._ref_counts or self._page_of or self._on_host)

    def is_cached(self, key: bytes) -> bool:
        return key in self._page_of or key in self._on_host

    def tier_of(self, key: bytes) -> Literal["device", "host"] | None:
        if key in self._page_of:
            return "device"
        return "host" if key in self._on_host else None

    def cached_keys(self) -> list[bytes]:
        return [*self._page_of, *self._on_host]

    def is_in_use(self, key: bytes) -> bool:
        """Whether the page with this key is in use, so that reusing it leaves `available` unchanged."""
        return self._page_of.get(key) in self._ref_counts

    def take_moves(self) -> list[PageMove]:
        """Return and clear the copies to and from the host that must run, in order, before the next step."""
        moves = self._moves
        self._moves = []
        return moves

    def allocate(self) -> int:
        """Return a page with a reference count of 1. If none is free, evict the least recently used."""
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            self._evict_to_host(page)
        self._ref_counts[page] = 1
        return page

    def reuse(self, keys: list[bytes]) -> list[int]:
        """Take a reference to each cached page with these keys, and reload any that were offloaded."""
        # Claim all of them first, because reloading one from the host may evict others.
        returning = {}
        for key in keys:
            if key in self._page_of:
                self._evictable.pop(self._page_of[key], None)
                self._ref_counts[self._page_of[key]] += 1
            else:
                returning[key] = self._take_from_host(key)
        for key, host_page in returning.items():
            page = self.allocate()
            self._moves.append(PageMove(to_host=False, page=page, host_page=host_page))
            self._host_free.append(host_page)
            self.cache(page, key, is_copy=True)
        return [self._page_of[key] for key in keys]

    def cache(self, page: int, key: bytes, is_copy: bool = False) -> None:
        """Add a full, committed page to the prefix cache, unless a page with this key is there already."""
        if key in self._page_of:
            return
        self._page_of[key] = page
        self._key_of[page] = key
        if self.listener:
            self.listener.cached(page, key, is_copy)
        if self.changes:
            self.changes.touch(key)
        if key in self._on_host:
            self._host_free.append(self._take_from_host(key))

    def release(self, pages: list[int]) -> None:
        """Drop one reference to each page.

        At zero, a cached page becomes evictable and any other is freed.
        """
        for page in reversed(pages):  # A prefix's end is evicted before its start, which more requests share.
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._key_of:
                self._evictable[page] = None
                if self.listener:
                    self.listener.used(page)
            else:
                self._free.append(page)

    def refresh(self, key: bytes) -> None:
        """Mark a page as most recently used, if it is still cached, so that it is evicted last."""
        if key in self._on_host:
            self._on_host.move_to_end(key)
        elif self._page_of.get(key) in self._evictable:
            self._evictable.move_to_end(self._page_of[key])

    def evict(self, key: bytes) -> None:
        """Remove one page from the prefix cache, if it is still there, without offloading it."""
        if key in self._on_host:
            self._host_free.append(self._take_from_host(key))
        elif key in self._page_of:
            page = self._page_of[key]
            self._uncache(page)
            if page in self._evictable:
                del self._evictable[page]
                self._free.append(page)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Pages that are in use stay allocated."""
        self._free += self._evictable
        self._host_free += [self._take_from_host(key) for key in list(self._on_host)]
        self._evictable.clear()
        for page in list(self._key_of):
            self._uncache(page)

    def evict_pages(self, pages: list[int]) -> None:
        """Remove whichever of these pages are in the prefix cache."""
        for page in pages:
            if page in self._key_of:
                self.evict(self._key_of[page])

    def restore(self, cached: KeyedPages, on_host: KeyedPages, in_use: list[int]) -> None:
        """Fill a new pool with what an earlier one held. `in_use` lists a page once for each reference."""
        self._ref_counts.update(in_use)
        self._key_of = dict(cached)
        self._page_of = {key: page for page, key in cached}
        self._evictable = OrderedDict.fromkeys(page for page in self._key_of if page not in self._ref_counts)
        taken = self._key_of.keys() | self._ref_counts.keys()
        self._untouched = max(taken, default=-1) + 1
        if len(self._page_of) < len(self._key_of) or self._untouched > self.size or min(taken, default=0) < 0:
            raise ValueError("The record of the kept cache is damaged.")
        self._free = [page for page in reversed(range(self._untouched)) if page not in taken]
        self._on_host = OrderedDict((key, page) for page, key in on_host)
        self._host_free = sorted(set(self._host_free).difference(self._on_host.values()))

    def _take_from_host(self, key: bytes) -> int:
        """Remove a page from the host's cache, and return its number there."""
        host_page = self._on_host.pop(key)
        if self.host_listener:
            self.host_listener.evicted(host_page, key)
        if self.changes:
            self.changes.touch(key)
        return host_page

    def _uncache(self, page: int) -> bytes:
        """Remove a page from the device's prefix cache, and return its key."""
        key = self._key_of.pop(page)
        del self._page_of[key]
        if self.listener:
            self.listener.evicted(page, key)
        if self.changes:
            self.changes.touch(key)
        return key

    def _evict_to_host(self, page: int) -> None:
        """Remove a page from the device's prefix cache, and offload it if there is a host cache."""
        key = self._uncache(page)
        if self._host_free:
            host_page = self._host_free.pop()
        elif self._on_host:
            host_page = self._take_from_host(next(iter(self._on_host)))
        else:
            return
        self._on_host[key] = host_page
        if self.host_listener:
            self.host_listener.cached(host_page, key, is_copy=True)
        self._moves.append(PageMove(to_host=True, page=page, host_page=host_page))
