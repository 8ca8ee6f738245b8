"""The leader's side of the KV events: it notes how the prefix cache changes between two reports.

Only the pages of the first cache group are reported, since their keys are the prefix hashes themselves.
"""

from typing import TYPE_CHECKING

from tp_engine.messages import CacheChanges, CachedPage, PageContents
from tp_engine.scheduler.sequence import HASH_BYTES, Sequence

if TYPE_CHECKING:
    from tp_engine.kv_cache.page_pool import PagePool


class ChangeLog:
    """The prefix hashes whose pages have been cached, moved or evicted since the last `take`.

    It reports where each page is at that moment and not how it got there, so a page that changed several
    times in a step is sent once.
    """

    def __init__(self, pool: "PagePool", with_contents: bool) -> None:
        self._pool = pool
        self._with_contents = with_contents
        self._changed: dict[bytes, PageContents | None] = {}
        self._is_whole = False

    def touch(self, key: bytes) -> None:
        """Note that the page with this key has entered or left the device's cache or the host's."""
        if len(key) == HASH_BYTES:
            self._changed.setdefault(key)

    def describe(self, seq: Sequence, hashes: list[bytes], page: int, page_size: int) -> None:
        """Note what a sequence's page holds, after it has been cached."""
        if self._with_contents and hashes[page] in self._changed:
            tokens = seq.tokens[page * page_size : (page + 1) * page_size].tobytes()
            del self._changed[hashes[page]]  # It must come after its parent.
            parent = hashes[page - 1] if page else None
            self._changed[hashes[page]] = PageContents(parent, tokens, seq.request.adapter_name)

    def resend_all(self) -> None:
        """Make the next report list every cached page, as it must after a cache has been taken over."""
        self._is_whole = True
        for key in self._pool.cached_keys():
            self.touch(key)

    def take(self) -> CacheChanges | None:
        """Return and clear the changes, if there are any."""
        if not (self._changed or self._is_whole):
            return None
        pages = [CachedPage(key, self._pool.tier_of(key), it) for key, it in self._changed.items()]
        changes = CacheChanges(pages, self._is_whole)
        self._changed = {}
        self._is_whole = False
        return changes
