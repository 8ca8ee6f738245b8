"""The page record: what the cache pools hold, written where it outlives the leader.

It has a directory of the prefix cache's keys for each pool, and a row for each running sequence with the
pages and the state slot that it holds. From those, a new leader rebuilds the prefix cache, and resumes each
open request at its last committed token.

The leader may die between any two writes, and its followers may then still finish the steps in flight. So
the record never names what a launched step or copy may write to:

- A key or a row is erased before its pages can be given to another owner, and so before they are written.
- A key or a row is written only after every rank has voted for the step that filled its pages. Steps in
  flight write only from a sequence's `computed` on, and never over a recurrent state.
- A sequence's row is brought up to date after each commit, before the next launch can reuse the window pages
  and the state slot that the commit has released. The commit's new keys follow the rows, so a sequence that
  resumes never writes to a page of the prefix cache.
- A key counts only once its length is written, and a row only if its checksum fits the request's tokens.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count

import numpy as np
from xxhash import xxh3_64

from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.coordinator import CacheCoordinator, Holdings
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.state_manager import NO_SLOT
from tp_engine.messages import Stats
from tp_engine.scheduler.sequence import Sequence

RESETS = struct.Struct("q")  # The number of the last `ClearCache` that was carried out.
ENTRY_BYTES = 40  # A key's length in one byte, or 0 if there is none, and then the key.
STAMP_BYTES = 8
ROW = struct.Struct("qiiq")  # The request's id, `computed`, the state slot, and the checksum.
PAGE_NUMBER_BYTES = 4


def record_bytes(limits: Limits, pages: int, host_pages: int, host_state_slots: int) -> int:
    """Return the size of the record of pools of these sizes."""
    return sum(_section_bytes(limits, [pages, host_pages, limits.state_slots, host_state_slots]))


def _section_bytes(limits: Limits, tiers: list[int]) -> list[int]:
    """The sizes of a record's sections: its header, the directories, the rows, and the rows' block tables."""
    directories = [size * (STAMP_BYTES + ENTRY_BYTES) for size in tiers]
    tables = _table_starts(limits)[-1] * PAGE_NUMBER_BYTES
    return [RESETS.size, *directories, limits.max_batch_size * ROW.size, limits.max_batch_size * tables]


def _table_starts(limits: Limits) -> list[int]:
    """Where each block table starts among a row's entries, and then where the last one ends."""
    return list(accumulate((it.pages_for(limits.max_seq_len) for it in limits.cache_groups), initial=0))


class Directory:
    """The keys of the pages of one pool, on the device or on the host. It is that pool's `PoolListener`."""

    def __init__(self, memory: memoryview, stats: Stats) -> None:
        """`stats.steps` must be the number of the step that was launched last."""
        size = len(memory) // (STAMP_BYTES + ENTRY_BYTES)
        self._stamps = memory[: size * STAMP_BYTES].cast("q")  # The order in which the pages were last used.
        self._entries = memory[size * STAMP_BYTES :]
        self._stats = stats
        self._clock = count(1)
        # The keys that are still to be written, by page, each with the first step whose commit allows that.
        self._pending: dict[int, tuple[bytes, int]] = {}

    def cached(self, page: int, key: bytes, is_copy: bool) -> None:
        # A GPU copies in the background. A step that is launched after the copy also ends after it.
        self.used(page)
        self._pending[page] = key, self._stats.steps + 1 if is_copy else 0

    def evicted(self, page: int, key: bytes) -> None:
        self._entries[page * ENTRY_BYTES] = 0
        self._pending.pop(page, None)

    def used(self, page: int) -> None:
        self._stamps[page] = next(self._clock)

    def write_pending(self, committed_step: int) -> None:
        for page, (key, step) in list(self._pending.items()):
            if step <= committed_step:
                del self._pending[page]
                start = page * ENTRY_BYTES
                self._entries[start : start + ENTRY_BYTES][1 : 1 + len(key)] = key
                self._entries[start] = len(key)

    def read(self) -> list[tuple[int, bytes]]:
        """Return the cached pages with their keys, the least recently used first."""
        entries = bytes(self._entries)
        pages = np.flatnonzero(np.frombuffer(entries, np.uint8)[::ENTRY_BYTES])
        stamps = np.asarray(self._stamps)
        pages = pages[np.argsort(stamps[pages], kind="stable")]
        stamps[pages] = range(1, len(pages) + 1)
        self._clock = count(len(pages) + 1)
        starts = (pages * ENTRY_BYTES).tolist()
        return [(at // ENTRY_BYTES, entries[at + 1 : at + 1 + entries[at]]) for at in starts]

    def erase(self) -> None:
        np.asarray(self._entries)[::ENTRY_BYTES] = 0


@dataclass(slots=True)
class _Row:
    """How much of a running sequence its row has."""

    tokens_hash: xxh3_64  # Of the first `computed` tokens.
    computed: int = 0
    covered: int = 0  # The positions whose pages are in the row's block tables.


class PageRecord:
    """Keeps the record of one leader's caches, in memory that is all zeros or holds an earlier leader's."""

    def __init__(self, memory: memoryview, caches: CacheCoordinator, stats: Stats) -> None:
        self.is_restored = False
        self.has_inherited = False  # Whether the caches hold anything that an earlier leader has left.
        self._caches = caches
        self._limits = caches.limits
        self._pools = [caches.pool, caches.states.slots if caches.states else PagePool(0)]
        sizes = _section_bytes(caches.limits, [n for it in self._pools for n in (it.size, it.host_size)])
        ends = list(accumulate(sizes))
        sections = [memory[end - size : end] for size, end in zip(sizes, ends, strict=True)]
        self._header, *directories, self._rows, tables = sections
        self._directories = [Directory(section, stats) for section in directories]
        self._tables = tables.cast("i")
        self._table_starts = _table_starts(caches.limits)
        self._written: dict[Sequence, _Row] = {}

    def restore(self, waiting: Iterable[Sequence]) -> dict[Sequence, Holdings]:
        """Rebuild the prefix cache, and return what each of these sequences holds, if it can resume.

        It must be called once, before anything is allocated. Each of those sequences must then be resumed.
        """
        self.is_restored = True
        resumed = dict(self._resumable({seq.id: seq for seq in waiting}))
        self._rows[:] = bytes(len(self._rows))  # The pages of all the other rows are now free.
        pages = [page for held in resumed.values() for table in held.tables for page in table]
        slots = [held.state_slot for held in resumed.values() if held.state_slot != NO_SLOT]
        tiers = iter(self._directories)
        for pool, in_use in zip(self._pools, (pages, slots), strict=True):
            pool.listener = on_device = next(tiers)
            pool.host_listener = on_host = next(tiers)
            pool.restore(on_device.read(), on_host.read(), in_use)
        self.has_inherited = bool(resumed) or not all(pool.is_empty for pool in self._pools)
        return resumed

    def committed(self, sequences: Iterable[Sequence], step: int) -> None:
        """Record the commit of a step of these sequences. No step or copy may have been launched since.

        Call it after the step's tokens have been sent, since a row that is ahead of the front is of no use.
        """
        self.write_rows(sequences)
        for directory in self._directories:
            directory.write_pending(step)

    def write_rows(self, sequences: Iterable[Sequence]) -> None:
        states = self._caches.states
        for seq in sequences:
            computed = seq.computed
            if not computed:  # It has finished or been preempted.
                continue
            row = self._written.get(seq)
            if row is None:
                row = self._written[seq] = _Row(xxh3_64())
            if computed > row.covered:
                self._write_tables(seq, row)
            row.tokens_hash.update(seq.tokens[row.computed : computed])
            row.computed = computed
            slot = states.current_slot(seq) if states else NO_SLOT
            checksum = hash((seq.id, computed, slot, seq.rope_offset, row.tokens_hash.intdigest()))
            ROW.pack_into(self._rows, seq.table_row * ROW.size, seq.id, computed, slot, checksum)

    def released(self, seq: Sequence) -> None:
        """Erase a sequence's row, before its pages are released."""
        if self._written.pop(seq, None):
            ROW.pack_into(self._rows, seq.table_row * ROW.size, 0, 0, 0, 0)

    def reset(self, number: int) -> bool:
        """Erase every key and return True, unless this `ClearCache` has been carried out already."""
        if RESETS.unpack(self._header) == (number,):
            return False
        for directory in self._directories:
            directory.erase()
        RESETS.pack_into(self._header, 0, number)
        return True

    def _write_tables(self, seq: Sequence, row: _Row) -> None:
        """Add the entries that the committed positions have reached.

        None is written twice. A window may have just let go of one that the row's old `computed` still needs.
        """
        covered = [self._limits.max_seq_len]
        for table, group in enumerate(self._limits.cache_groups):
            first = group.pages_for(row.computed)
            end = group.pages_for(seq.computed)
            start = self._table_start(seq.table_row, table)
            self._tables[start + first : start + end] = seq.tables[table][first:end]
            covered.append(end * group.page_size)
        row.covered = min(covered)

    def _table_start(self, row: int, table: int) -> int:
        return row * self._table_starts[-1] + self._table_starts[table]

    def _resumable(self, waiting: dict[int, Sequence]) -> Iterator[tuple[Sequence, Holdings]]:
        for row, (id, computed, slot, checksum) in enumerate(ROW.iter_unpack(self._rows)):
            seq = waiting.get(id)
            if seq is None or not _may_resume(seq, computed):
                continue
            tokens_hash = xxh3_64(seq.tokens[:computed]).intdigest()
            if checksum != hash((id, computed, slot, seq.rope_offset, tokens_hash)):
                continue
            tables = []
            for table, entries in enumerate(self._caches.held_entries(computed)):
                start = self._table_start(row, table)
                tables.append(self._tables[start + entries.start : start + entries.stop].tolist())
            del waiting[id]
            yield seq, Holdings(computed, tables, slot)


def _may_resume(seq: Sequence, computed: int) -> bool:
    """Whether a sequence can go on from here: every token whose logits it needs is still to be computed."""
    first_needed = len(seq.tokens) if seq.prompt.is_scored else seq.prompt.score_from
    # A prefill that is running already does not wait for its grammar's first mask.
    return 0 < computed < first_needed and not (seq.has_grammar and computed + 1 < len(seq.tokens))
