"""The front's exact copy of which pages a replica's prefix cache holds. The router and KV events read it."""

from typing import Protocol

from tp_engine.messages import CacheChanges, CachedPage


class MirrorListener(Protocol):
    """Is told of every change to a mirror."""

    def changed(self, mirror: "CacheMirror", left: list[CachedPage], arrived: list[CachedPage]) -> None:
        """These pages have left their tiers, and those have arrived in theirs. One that moved is in both."""

    def cleared(self, mirror: "CacheMirror") -> None:
        """The cache is empty."""


class CacheMirror:
    """The cached pages of one replica by prefix hash, as its leader last reported them.

    It outlives a world, because the next one may take over the cache.
    """

    def __init__(self) -> None:
        self.pages: dict[bytes, CachedPage] = {}
        self.listeners: list[MirrorListener] = []

    def apply(self, changes: CacheChanges) -> None:
        reported = changes.pages
        if changes.is_whole:
            gone = self.pages.keys() - {page.hash for page in reported}
            reported = [*(CachedPage(hash, None) for hash in gone), *reported]
        left = []
        arrived = []
        for page in reported:
            before = self.pages.get(page.hash)
            if page.tier == (before.tier if before else None):
                continue
            if before:
                left.append(self.pages.pop(page.hash))
                page.contents = before.contents or page.contents
            if page.tier:
                self.pages[page.hash] = page
                arrived.append(page)
        for listener in self.listeners:
            listener.changed(self, left, arrived)

    def clear(self) -> None:
        self.pages.clear()
        for listener in self.listeners:
            listener.cleared(self)
