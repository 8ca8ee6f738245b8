"""A manager for each kind of paged cache, like vLLM's `SingleTypeKVCacheManager`s.

A manager runs on the leader, and fills in the block tables of the cache groups of its kind. A prefix is
measured in hashed pages, which have `Limits.page_size` tokens. A `hit` is a number of those.
"""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from tp_engine.config import MAX_DRAFT_TOKENS
from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import FULL, SLIDING_WINDOW
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Chunk

# The most positions past the committed ones that speculation writes to: two steps in flight, and new drafts.
MAX_LOOKAHEAD = 3 * (1 + MAX_DRAFT_TOKENS)
NO_PAGE = 0  # What a block table holds in place of a page that has been released.


class CachePolicy(NamedTuple):
    """The options that the managers follow."""

    reuse: bool  # Whether prefix caching is on.
    reserve: bool  # Whether a sequence is admitted only if all the pages that it may need are guaranteed.

    def admitted_length(self, seq: Sequence) -> int:
        """Return the number of tokens that must have room before a sequence is admitted."""
        return seq.request.max_len if self.reserve else len(seq.tokens)


class CacheManager(ABC):
    """What the coordinator asks of every kind of cache, be it paged or a recurrent state."""

    @abstractmethod
    def find_hit(self, hashes: list[bytes], max_hit: int) -> int:
        """Return the longest prefix, of at most `max_hit` pages, from which this cache can resume."""

    @abstractmethod
    def commit(self, chunk: Chunk) -> int:
        """Add what a committed chunk completed to the prefix cache, and release what is no longer read.

        It is called after `computed` has advanced. It returns the value that `computed` must reach before
        another call has anything to do.
        """

    @abstractmethod
    def roll_back(self, seq: Sequence) -> None:
        """Undo the allocations for a sequence's chunks in flight, of which there may be several."""

    @abstractmethod
    def release(self, seq: Sequence) -> None:
        """Release all that a sequence holds. Whatever is in the prefix cache stays there until evicted."""


class PagedManager(CacheManager):
    """The base class of the managers of paged caches.

    One manager has all the block tables whose groups are equal, and keeps them equally long. It must record
    in `Sequence.table_changes` any entry that it writes, since the ranks are sent only those.
    """

    def __init__(self, tables: list[int], limits: Limits, pool: PagePool, policy: CachePolicy) -> None:
        self.tables = tables  # Indices into `Limits.cache_groups` and `Sequence.tables`.
        self.group = limits.cache_groups[tables[0]]
        self.limits = limits
        self.pool = pool
        self.policy = policy
        self.pages_per_hash = limits.page_size // self.group.page_size

    @abstractmethod
    def pages_to_admit(self, seq: Sequence, hit: int, running: Collection[Sequence]) -> int:
        """Return the number of available pages that a waiting sequence with this hit needs."""

    @abstractmethod
    def admit(self, seq: Sequence, reused: list[int], hit: int) -> None:
        """Start a sequence's block tables with the pages that the pool has found for `hit_keys`."""

    @abstractmethod
    def hit_keys(self, seq: Sequence, hit: int) -> list[bytes]:
        """Return the prefix cache's keys for the pages that a sequence reuses with this hit."""

    def held_entries(self, computed: int) -> range:
        """Return the entries whose pages a sequence needs in order to go on from this position."""
        return range(self.group.pages_for(computed))

    def resume(self, seq: Sequence, held: list[list[int]], computed: int) -> None:
        """Start a sequence's block tables with each one's `held_entries`, which the pool already counts."""
        for table in self.tables:
            self._append(seq, table, [NO_PAGE] * self.held_entries(computed).start + held[table])

    def capacity(self, seq: Sequence) -> int:
        """Return the first position that has no page yet."""
        return len(seq.tables[self.tables[0]]) * self.group.page_size

    def pages_to_grow(self, seq: Sequence, tokens: int) -> int:
        """Return the number of pages that `allocate` would take."""
        return len(self.tables) * max(0, self.group.pages_for(tokens) - len(seq.tables[self.tables[0]]))

    def allocate(self, seq: Sequence, tokens: int) -> None:
        """Allocate the pages that the tables still lack for the first `tokens` positions."""
        added = range(len(seq.tables[self.tables[0]]), self.group.pages_for(tokens))
        for table in self.tables if added else ():
            self._append(seq, table, [self.pool.allocate() for _ in added])

    def _append(self, seq: Sequence, table: int, pages: list[int]) -> None:
        entries = seq.tables[table]
        seq.table_changes.append((table, len(entries), len(entries) + len(pages)))
        entries.extend(pages)

    def _keys(self, hashes: list[bytes], entries: range) -> list[bytes]:
        """Return the keys for these entries of the first table, then of the second, and so on."""
        return [self._key(hashes, table, entry) for table in self.tables for entry in entries]

    def _key(self, hashes: list[bytes], table: int, entry: int) -> bytes:
        """Return a page's key in the prefix cache: its hashed page's hash, its table and its part of it."""
        hashed_page, part = divmod(entry, self.pages_per_hash)
        return hashes[hashed_page] + b"%d.%d" % (table, part) if table or part else hashes[hashed_page]

    def _cache(self, seq: Sequence, hashes: list[bytes], entries: range) -> None:
        for entry in entries:
            for table in self.tables:
                self.pool.cache(seq.tables[table][entry], self._key(hashes, table, entry))
            if self.pool.changes and self.tables[0] == 0:
                self.pool.changes.describe(seq, hashes, entry // self.pages_per_hash, self.limits.page_size)

    def _pages(self, seq: Sequence, start: int) -> list[int]:
        """Return the pages from this entry on, by position, so that a prefix is evicted from its end."""
        return list(chain.from_iterable(zip(*(seq.tables[it][start:] for it in self.tables), strict=True)))


class FullManager(PagedManager):
    """The manager for full attention. A sequence gets the pages of all its known tokens at admission."""

    def find_hit(self, hashes: list[bytes], max_hit: int) -> int:
        hit = max_hit
        for table in self.tables:
            misses = (page for page in range(hit) if not self.pool.is_cached(self._key(hashes, table, page)))
            hit = next(misses, hit)
        return hit

    def hit_keys(self, seq: Sequence, hit: int) -> list[bytes]:
        return self._keys(seq.page_hashes(hit, self.limits.page_size), range(hit))

    def pages_to_admit(self, seq: Sequence, hit: int, running: Collection[Sequence]) -> int:
        needed = len(self.tables) * self.group.pages_for(self.policy.admitted_length(seq))
        return needed - sum(map(self.pool.is_in_use, self.hit_keys(seq, hit)))

    def admit(self, seq: Sequence, reused: list[int], hit: int) -> None:
        for index, table in enumerate(self.tables):
            self._append(seq, table, reused[index * hit : (index + 1) * hit])
        self.allocate(seq, self.policy.admitted_length(seq))

    def commit(self, chunk: Chunk) -> int:
        seq = chunk.seq
        size = self.limits.page_size
        whole = seq.computed // size
        if self.policy.reuse:
            self._cache(seq, seq.page_hashes(whole, size), range(seq.cached_pages, whole))
        return (whole + 1) * size

    def roll_back(self, seq: Sequence) -> None:
        """Keep the pages. What the chunks wrote lies past `computed`, so it is never read."""

    def release(self, seq: Sequence) -> None:
        self.pool.release(self._pages(seq, 0))


class SlidingWindowManager(PagedManager):
    """The manager for a sliding window.

    A sequence gets pages as its chunks are planned, and releases them once they lie wholly behind its window.
    A subclass may define another shape of window with `first_read`.
    """

    def __init__(self, tables: list[int], limits: Limits, pool: PagePool, policy: CachePolicy) -> None:
        super().__init__(tables, limits, pool, policy)
        self.starts: dict[Sequence, int] = {}  # The first entry that still has a page.
        self._ref_counts: Counter[int] = Counter()  # The references from these tables, by page.

    def first_read(self, position: int) -> int:
        """Return the earliest position that the token at `position`, or any later one, reads."""
        return max(0, position - self.group.window + 1)

    def find_hit(self, hashes: list[bytes], max_hit: int) -> int:
        hit = max_hit
        # Every shorter prefix that includes a missing page needs it too, so the hit is cut to before it.
        while (missing := self._first_missing(hashes, hit)) is not None:
            hit = missing // self.pages_per_hash
        return hit

    def hit_keys(self, seq: Sequence, hit: int) -> list[bytes]:
        return self._keys(seq.page_hashes(hit, self.limits.page_size), self._entries_for(hit))

    def pages_to_admit(self, seq: Sequence, hit: int, running: Collection[Sequence]) -> int:
        length = self.policy.admitted_length(seq)
        peak = self._peak_pages(length, length)
        needed = peak - sum(map(self.pool.is_in_use, self.hit_keys(seq, hit)))
        if not self.policy.reserve:
            return needed
        # A window soon moves on to unshared pages, so its hits do not reduce what is reserved.
        promised = sum(map(self._pages_promised, running)) - len(self._ref_counts)
        return max(needed, peak + promised)

    def admit(self, seq: Sequence, reused: list[int], hit: int) -> None:
        entries = self._entries_for(hit)
        self.starts[seq] = entries.start
        self._ref_counts.update(reused)
        for index, table in enumerate(self.tables):
            own = reused[index * len(entries) : (index + 1) * len(entries)]
            self._append(seq, table, [NO_PAGE] * entries.start + own)

    def held_entries(self, computed: int) -> range:
        return range(self._first_entry(computed), self.group.pages_for(computed))

    def resume(self, seq: Sequence, held: list[list[int]], computed: int) -> None:
        super().resume(seq, held, computed)
        self.starts[seq] = self._first_entry(computed)
        self._ref_counts.update(self._pages(seq, self.starts[seq]))

    def allocate(self, seq: Sequence, tokens: int) -> None:
        length = len(seq.tables[self.tables[0]])
        if tokens > length * self.group.page_size:
            super().allocate(seq, tokens)
            self._ref_counts.update(self._pages(seq, length))

    def commit(self, chunk: Chunk) -> int:
        seq = chunk.seq
        size = self.limits.page_size
        whole = seq.computed // size
        for hit in range(seq.cached_pages + 1, whole + 1) if self.policy.reuse else ():
            # Of the hashed page that ends here, only the part that a hit here would read is worth keeping.
            entries = self._entries_for(hit)
            self._cache(seq, seq.page_hashes(hit, size), entries[-self.pages_per_hash :])
        self._slide(seq)
        # The next call is due when another page has left the window, or when the hashed page is full.
        return bisect_right(range((whole + 1) * size), self.starts[seq], seq.computed, key=self._first_entry)

    def roll_back(self, seq: Sequence) -> None:
        end = self.group.pages_for(seq.computed)
        self._release(self._pages(seq, end))
        for table in self.tables:
            del seq.tables[table][end:]

    def release(self, seq: Sequence) -> None:
        self._release(self._pages(seq, self.starts.pop(seq)))

    def _first_entry(self, position: int) -> int:
        return self.first_read(position) // self.group.page_size

    def _entries_for(self, hit: int) -> range:
        """Return the entries that a sequence reads when it resumes after `hit` hashed pages."""
        return range(self._first_entry(hit * self.limits.page_size), hit * self.pages_per_hash)

    def _first_missing(self, hashes: list[bytes], hit: int) -> int | None:
        for entry in self._entries_for(hit):
            if not all(self.pool.is_cached(self._key(hashes, table, entry)) for table in self.tables):
                return entry
        return None

    def _slide(self, seq: Sequence) -> None:
        """Release the pages that no token from `computed` on reads."""
        start = self.starts[seq]
        stop = self.starts[seq] = max(start, self._first_entry(seq.computed))
        for table in self.tables if stop > start else ():
            entries = seq.tables[table]
            self._release(entries[start:stop].tolist())
            entries[start:stop] = array("i", [NO_PAGE] * (stop - start))
            seq.table_changes.append((table, start, stop))

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
        self.pool.release(pages)

    def _peak_pages(self, tokens: int, chunk: int) -> int:
        return len(self.tables) * self.group.peak_pages(tokens, min(chunk, self.limits.max_num_tokens))

    def _pages_promised(self, seq: Sequence) -> int:
        """Return the most pages that a running sequence will hold at once from now on."""
        chunk = max(len(seq.tokens) - seq.computed, MAX_LOOKAHEAD if self.limits.draft_tokens else 1)
        return self._peak_pages(seq.request.max_len, chunk)


# The manager for each `CacheSpec.kind`. A new kind of cache adds its own.
MANAGERS: dict[str, type[PagedManager]] = {FULL: FullManager, SLIDING_WINDOW: SlidingWindowManager}
