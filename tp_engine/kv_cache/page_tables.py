"""Each sequence's page tables, all of which draw on the one pool.

A full table holds a page for every position, from admission on. A window table gets pages as chunks are
planned, and gives them back once they lie wholly behind its window. An entry with no page names page 0.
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
    return page_hash + b"%d" % table if table else page_hash


class PageTables:
    """Gives pages to sequences and takes them back. A `hit` counts the leading pages that can be reused."""

    def __init__(self, limits: Limits, pool: PagePool, reuse: bool, reserve: bool) -> None:
        """With `reserve`, a sequence is admitted only if it is sure of all the pages that it may need."""
        self.limits = limits
        self.pool = pool
        self.reuse = reuse
        self.reserve = reserve
        self.full_tables = [table for table, window in enumerate(limits.windows) if not window]
        self.windows = {table: window for table, window in enumerate(limits.windows) if window}
        self._window_holders: Counter[int] = Counter()  # By page.

    def take_moves(self) -> list[PageMove]:
        """The copies to and from the host's cache that are due before the next step."""
        return self.pool.take_moves()

    def forget(self) -> None:
        """Empty the prefix cache."""
        self.pool.forget()

    def find_hit(self, seq: Sequence) -> tuple[int, bytes | None]:
        """The longest hit, and the hash of the page after it if that could have been part of one.

        A token whose logits are needed is always computed, on a page of the sequence's own.
        """
        if not self.reuse:
            return 0, None
        first_needed = len(seq.tokens) if seq.prompt.is_scored else seq.prompt.score_from
        most = (first_needed - 1) // self.limits.page_size
        hashes = seq.page_hashes(most, self.limits.page_size)
        hit = most
        for table in self.full_tables:
            misses = (page for page in range(hit) if not self.pool.is_cached(_key(hashes[page], table)))
            hit = next(misses, hit)
        while (miss := self._window_miss(hashes, hit)) is not None:
            hit = miss
        return hit, hashes[hit] if hit < most else None

    def unpublished_hashes(self, seq: Sequence) -> list[bytes]:
        """Of the whole pages that a running sequence knows the tokens of, and has yet to compute."""
        whole = len(seq.tokens) // self.limits.page_size
        if not self.reuse or whole == seq.published:
            return []
        return seq.page_hashes(whole, self.limits.page_size)[seq.published : whole]

    def can_admit(self, seq: Sequence, hit: int, running: Iterable[Sequence]) -> bool:
        needed = self.limits.peak_pages(self._admitted_length(seq))
        keys = self._hit_keys(seq, hit)
        held = [sum(map(self.pool.is_held, table_keys)) for table_keys in keys]
        if needed - sum(held) > self.pool.available:
            return False
        if not self.reserve or not self.windows:
            return True
        # A window moves on to pages of its own, so sharing one now saves nothing in the end.
        promised = sum(map(self._window_pages_promised, running)) - len(self._window_holders)
        return needed - sum(held[table] for table in self.full_tables) <= self.pool.available - promised

    def admit(self, seq: Sequence, hit: int) -> None:
        keys = self._hit_keys(seq, hit)
        reused = iter(self.pool.reuse(list(chain.from_iterable(keys))))
        for table, table_keys in enumerate(keys):
            pages = [next(reused) for _ in table_keys]
            seq.tables.append(array("i", [NO_PAGE] * (hit - len(pages)) + pages))
            if table in self.windows:
                seq.window_starts[table] = hit - len(pages)
                self._window_holders.update(pages)
        seq.published = hit
        seq.capacity = hit * self.limits.page_size
        self._lengthen(seq, self.limits.pages_for(self._admitted_length(seq)))

    def can_grow(self, seq: Sequence, tokens: int) -> bool:
        count = self.limits.pages_for(tokens)
        for_full = len(self.full_tables) * max(0, count - len(seq.tables[0]))
        for_windows = len(self.windows) * max(0, count - self._window_end(seq))
        return for_full + for_windows <= self.pool.available

    def grow(self, seq: Sequence, tokens: int) -> None:
        """Give every table its pages for the positions below `tokens`."""
        count = self.limits.pages_for(tokens)
        self._lengthen(seq, count)
        for table in self.windows:
            for entry in range(self._window_end(seq), count):
                page = self.pool.allocate()
                seq.tables[table][entry] = page
                self._window_holders[page] = 1
        seq.capacity = max(seq.capacity, count * self.limits.page_size)

    def grow_for_drafts(self, seq: Sequence, most: int) -> int:
        """Make room for as many of `most` drafts as the free pages and the sequence's length allow."""
        end = seq.request.max_len - 1
        if self.limits.long_rope_after and not seq.is_long:
            end = min(end, self.limits.long_rope_after)
        for count in range(min(most, end - len(seq.tokens)), 0, -1):
            if self.can_grow(seq, len(seq.tokens) + count):
                self.grow(seq, len(seq.tokens) + count)
                return count
        return 0

    def publish(self, seq: Sequence) -> None:
        """Offer the pages that a commit has filled for reuse."""
        whole = seq.computed // self.limits.page_size
        if self.reuse:
            hashes = seq.page_hashes(whole, self.limits.page_size)
            for entry in range(seq.published, whole):
                for table, pages in enumerate(seq.tables):
                    self.pool.publish(pages[entry], _key(hashes[entry], table))
        seq.published = whole

    def slide_windows(self, seq: Sequence) -> None:
        """Release the pages that no token from `computed` on attends to."""
        for table, window in self.windows.items():
            start = self._window_start(window, seq.computed)
            if start > seq.window_starts[table]:
                self.pool.release(self._take_out(seq, table, range(seq.window_starts[table], start)))
                seq.window_starts[table] = start

    def roll_back(self, seq: Sequence) -> None:
        """Release the window pages of chunks that will not commit, of which there may be two."""
        if not self.windows:
            return
        end = self.limits.pages_for(seq.computed)
        for table in self.windows:
            self.pool.release(self._take_out(seq, table, range(end, self._window_end(seq))))
        seq.capacity = end * self.limits.page_size

    def release(self, seq: Sequence) -> None:
        if not seq.tables:
            return
        for table, start in seq.window_starts.items():
            self.pool.release(self._take_out(seq, table, range(start, self._window_end(seq))))
        by_position = zip(*(seq.tables[table] for table in self.full_tables), strict=True)
        self.pool.release(list(chain.from_iterable(by_position)))
        seq.tables = []
        seq.window_starts = {}
        seq.capacity = 0
        seq.published = 0

    def _admitted_length(self, seq: Sequence) -> int:
        return seq.request.max_len if self.reserve else len(seq.tokens)

    def _window_start(self, window: int, position: int) -> int:
        """The first entry that the token at this position attends to."""
        return max(0, position - window + 1) // self.limits.page_size

    def _window_end(self, seq: Sequence) -> int:
        return seq.capacity // self.limits.page_size

    def _window_pages_promised(self, seq: Sequence) -> int:
        """The most that a running sequence will hold at once from now on."""
        chunk = max(len(seq.tokens) - seq.computed, 1 + self.limits.draft_tokens)
        return sum(
            self.limits.window_pages(window, seq.request.max_len, chunk) for window in self.windows.values()
        )

    def _window_miss(self, hashes: list[bytes], hit: int) -> int | None:
        """An entry that a window needs for this hit and lacks. No hit above it can do without it."""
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
        """Clear these entries of a window table, and return the pages that they named."""
        pages = [seq.tables[table][entry] for entry in entries]
        for entry, page in zip(entries, pages, strict=True):
            seq.tables[table][entry] = NO_PAGE
            self._window_holders[page] -= 1
            if not self._window_holders[page]:
                del self._window_holders[page]
        return pages
