"""Each sequence's block tables (page tables), and the prefix cache lookup. See vLLM's `KVCacheManager`.

A sequence has one table for each group of layers, and all tables allocate from one pool. A full-attention
table has a page for every position, from admission on. A sliding-window table gets pages as chunks are
planned, and releases them once they lie wholly behind its window. An entry with no page holds page 0.
"""

from array import array
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import PageMove
from tp_engine.scheduler.sequence import Sequence

NO_PAGE = 0


def _key(page_hash: bytes, table: int) -> bytes:
    """The prefix cache's key for a page, which differs for each table."""
    return page_hash + b"%d" % table if table else page_hash


class PageTables:
    """Allocates pages to sequences and frees them.

    A `hit` is the number of a sequence's leading pages that can be reused from the prefix cache.
    """

    def __init__(self, limits: Limits, pool: PagePool, reuse: bool, reserve: bool) -> None:
        """`reuse` turns on prefix caching.

        With `reserve`, a sequence is admitted only if all the pages that it may need are guaranteed.
        """
        self.limits = limits
        self.pool = pool
        self.reuse = reuse
        self.reserve = reserve
        self.full_tables = [table for table, window in enumerate(limits.windows) if not window]
        self.windows = {table: window for table, window in enumerate(limits.windows) if window}
        self._window_ref_counts: Counter[int] = Counter()  # References from sliding-window tables, by page.

    def take_moves(self) -> list[PageMove]:
        """The copies to and from the host's cache that are due before the next step."""
        return self.pool.take_moves()

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache."""
        self.pool.reset_prefix_cache()

    def find_hit(self, seq: Sequence) -> tuple[int, bytes | None]:
        """Return the longest prefix cache hit, and the hash of the first page that missed, if any did.

        A token whose logits are needed is never part of a hit. It is always computed, on a page that is not
        shared.
        """
        if not self.reuse:
            return 0, None
        first_needed = len(seq.tokens) if seq.prompt.is_scored else seq.prompt.score_from
        max_hit = (first_needed - 1) // self.limits.page_size
        hashes = seq.page_hashes(max_hit, self.limits.page_size)
        hit = max_hit
        for table in self.full_tables:
            misses = (page for page in range(hit) if not self.pool.is_cached(_key(hashes[page], table)))
            hit = next(misses, hit)
        while (miss := self._window_miss(hashes, hit)) is not None:
            hit = miss
        return hit, hashes[hit] if hit < max_hit else None

    def uncached_hashes(self, seq: Sequence) -> list[bytes]:
        """The hashes of the full pages whose tokens a running sequence knows but has not yet computed."""
        whole = len(seq.tokens) // self.limits.page_size
        if not self.reuse or whole == seq.cached_pages:
            return []
        return seq.page_hashes(whole, self.limits.page_size)[seq.cached_pages : whole]

    def can_admit(self, seq: Sequence, hit: int, running: Iterable[Sequence]) -> bool:
        """Whether the pool has enough pages for a waiting sequence with this hit."""
        needed = self.limits.peak_pages(self._admitted_length(seq))
        keys = self._hit_keys(seq, hit)
        in_use = [sum(map(self.pool.is_in_use, table_keys)) for table_keys in keys]
        if needed - sum(in_use) > self.pool.available:
            return False
        if not self.reserve or not self.windows:
            return True
        # A sliding window soon moves on to unshared pages, so its hits do not reduce what is reserved.
        reserved = sum(map(self._window_pages_reserved, running)) - len(self._window_ref_counts)
        return needed - sum(in_use[table] for table in self.full_tables) <= self.pool.available - reserved

    def admit(self, seq: Sequence, hit: int) -> None:
        """Build a sequence's block tables from its hit, and allocate the rest of its full-attention pages."""
        keys = self._hit_keys(seq, hit)
        reused = iter(self.pool.reuse(list(chain.from_iterable(keys))))
        for table, table_keys in enumerate(keys):
            pages = [next(reused) for _ in table_keys]
            seq.tables.append(array("i", [NO_PAGE] * (hit - len(pages)) + pages))
            if table in self.windows:
                seq.window_starts[table] = hit - len(pages)
                self._window_ref_counts.update(pages)
        seq.cached_pages = hit
        seq.capacity = hit * self.limits.page_size
        self._lengthen(seq, self.limits.pages_for(self._admitted_length(seq)))

    def can_grow(self, seq: Sequence, tokens: int) -> bool:
        """Whether the pool has enough pages for `grow`."""
        count = self.limits.pages_for(tokens)
        for_full = len(self.full_tables) * max(0, count - len(seq.tables[0]))
        for_windows = len(self.windows) * max(0, count - self._window_end(seq))
        return for_full + for_windows <= self.pool.available

    def grow(self, seq: Sequence, tokens: int) -> None:
        """Allocate the pages that every table still lacks for the first `tokens` positions."""
        count = self.limits.pages_for(tokens)
        self._lengthen(seq, count)
        for table in self.windows:
            for entry in range(self._window_end(seq), count):
                page = self.pool.allocate()
                seq.tables[table][entry] = page
                self._window_ref_counts[page] = 1
        seq.capacity = max(seq.capacity, count * self.limits.page_size)

    def grow_for_drafts(self, seq: Sequence, max_drafts: int) -> int:
        """Allocate pages for up to `max_drafts` draft tokens, and return how many fit.

        The available pages and the sequence's maximum length limit the number.
        """
        end = seq.request.max_len - 1
        if self.limits.long_rope_after and not seq.is_long:
            end = min(end, self.limits.long_rope_after)
        for count in range(min(max_drafts, end - len(seq.tokens)), 0, -1):
            if self.can_grow(seq, len(seq.tokens) + count):
                self.grow(seq, len(seq.tokens) + count)
                return count
        return 0

    def cache_full_pages(self, seq: Sequence) -> None:
        """Add the pages that a commit has filled to the prefix cache."""
        whole = seq.computed // self.limits.page_size
        if self.reuse:
            hashes = seq.page_hashes(whole, self.limits.page_size)
            for entry in range(seq.cached_pages, whole):
                for table, pages in enumerate(seq.tables):
                    self.pool.cache(pages[entry], _key(hashes[entry], table))
        seq.cached_pages = whole

    def slide_windows(self, seq: Sequence) -> None:
        """Release the pages that no token from `computed` on attends to."""
        for table, window in self.windows.items():
            start = self._window_start(window, seq.computed)
            if start > seq.window_starts[table]:
                self.pool.release(self._take_out(seq, table, range(seq.window_starts[table], start)))
                seq.window_starts[table] = start

    def roll_back(self, seq: Sequence) -> None:
        """Release the sliding-window pages of the chunks in flight, of which there may be two."""
        if not self.windows:
            return
        end = self.limits.pages_for(seq.computed)
        for table in self.windows:
            self.pool.release(self._take_out(seq, table, range(end, self._window_end(seq))))
        seq.capacity = end * self.limits.page_size

    def release(self, seq: Sequence) -> None:
        """Release all of a sequence's pages, and clear its block tables."""
        if not seq.tables:
            return
        for table, start in seq.window_starts.items():
            self.pool.release(self._take_out(seq, table, range(start, self._window_end(seq))))
        by_position = zip(*(seq.tables[table] for table in self.full_tables), strict=True)
        self.pool.release(list(chain.from_iterable(by_position)))
        seq.tables = []
        seq.window_starts = {}
        seq.capacity = 0
        seq.cached_pages = 0

    def _admitted_length(self, seq: Sequence) -> int:
        return seq.request.max_len if self.reserve else len(seq.tokens)

    def _window_start(self, window: int, position: int) -> int:
        """The first entry that the token at this position attends to."""
        return max(0, position - window + 1) // self.limits.page_size

    def _window_end(self, seq: Sequence) -> int:
        return seq.capacity // self.limits.page_size

    def _window_pages_reserved(self, seq: Sequence) -> int:
        """The most sliding-window pages that a running sequence will hold at once from now on."""
        chunk = max(len(seq.tokens) - seq.computed, 1 + self.limits.draft_tokens)
        return sum(
            self.limits.window_pages(window, seq.request.max_len, chunk) for window in self.windows.values()
        )

    def _window_miss(self, hashes: list[bytes], hit: int) -> int | None:
        """Find an entry that a sliding window needs for this hit, and that is not cached.

        The hit must then be cut to that entry, since every length in between needs it too.
        """
        for table, window in self.windows.items():
            needed = range(self._window_start(window, hit * self.limits.page_size), hit)
            for entry in needed:
                if not self.pool.is_cached(_key(hashes[entry], table)):
                    return entry
        return None

    def _hit_keys(self, seq: Sequence, hit: int) -> list[list[bytes]]:
        """For each table, the keys of the pages that it reuses."""
        hashes = seq.page_hashes(hit, self.limits.page_size)
        keys = []
        for table, window in enumerate(self.limits.windows):
            start = self._window_start(window, hit * self.limits.page_size) if window else 0
            keys.append([_key(page_hash, table) for page_hash in hashes[start:hit]])
        return keys

    def _lengthen(self, seq: Sequence, count: int) -> None:
        """Bring every table to `count` entries. Only the full tables get pages for them."""
        added = range(len(seq.tables[0]), count)
        for table, pages in enumerate(seq.tables):
            pages.extend([NO_PAGE if table in self.windows else self.pool.allocate() for _ in added])
        if not self.windows:
            seq.capacity = len(seq.tables[0]) * self.limits.page_size

    def _take_out(self, seq: Sequence, table: int, entries: range) -> list[int]:
        """Clear these entries of a sliding-window table, and return their pages for the caller to release."""
        pages = [seq.tables[table][entry] for entry in entries]
        for entry, page in zip(entries, pages, strict=True):
            seq.tables[table][entry] = NO_PAGE
            self._window_ref_counts[page] -= 1
            if not self._window_ref_counts[page]:
                del self._window_ref_counts[page]
        return pages
