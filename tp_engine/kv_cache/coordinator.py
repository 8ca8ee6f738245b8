"""The scheduler's one interface to all of a model's caches, like vLLM's `KVCacheCoordinator`."""

from array import array
from collections.abc import Collection, Iterable
from itertools import chain, cycle, islice
from typing import NamedTuple

from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.managers import MANAGERS, MAX_LOOKAHEAD, CacheManager, CachePolicy
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.state_manager import StateManager
from tp_engine.messages import PageMove
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Chunk


class Hit(NamedTuple):
    """The result of looking a sequence up in the prefix cache."""

    pages: int  # The leading pages after which every cache can resume.
    paged: int  # The same for the paged caches alone. It is more if a recurrent state has no snapshot there.
    next_hash: bytes | None  # The hash of the first page that missed, if any did.


class Holdings(NamedTuple):
    """What a sequence held in the caches when its leader was lost."""

    computed: int
    tables: list[list[int]]  # The pages of each block table's `held_entries`.
    state_slot: int


class CacheCoordinator:
    """Drives one manager for each kind of cache, and takes the longest prefix that all of them have.

    A model may have any number of cache groups, with or without recurrent states, or no cache at all.
    """

    def __init__(self, limits: Limits, pool: PagePool, policy: CachePolicy, host_state_slots: int) -> None:
        self.limits = limits
        self.pool = pool
        groups = limits.cache_groups
        self.policy = policy if groups or limits.state_slots else policy._replace(reuse=False)
        tables = {group: [table for table, it in enumerate(groups) if it == group] for group in groups}
        # One manager for each KV cache group, such as full attention or a sliding window. See managers.py.
        self.paged = [MANAGERS[group.kind](own, limits, pool, policy) for group, own in tables.items()]
        self.states = StateManager(limits, policy.reuse, host_state_slots) if limits.state_slots else None
        self.managers: list[CacheManager] = [*self.paged, *filter(None, [self.states])]
        self._free_rows = list(reversed(range(limits.max_batch_size)))  # Unused rows of the block tables.

    @property
    def states_in_use(self) -> int:
        return self.states.slots_in_use if self.states else 0

    def take_moves(self) -> list[PageMove]:
        """Return the copies to and from the host's cache that are due before the next step."""
        return self.pool.take_moves() + (self.states.take_moves() if self.states else [])

    def reset_prefix_cache(self) -> None:
        self.pool.reset_prefix_cache()
        if self.states:
            self.states.reset_prefix_cache()

    def find_hit(self, seq: Sequence) -> Hit:
        """Look a waiting sequence up in the prefix cache.

        A token whose logits are needed is never part of a hit. It is always computed, on a page that is not
        shared.
        """
        if not (self.policy.reuse and seq.may_reuse):
            return Hit(0, 0, None)
        first_needed = len(seq.tokens) if seq.prompt.is_scored else seq.prompt.score_from
        max_hit = (first_needed - 1) // self.limits.page_size
        hashes = seq.page_hashes(max_hit, self.limits.page_size)
        # Full attention has every prefix of its hit too, so it is asked only once. A sliding window may not.
        hit = _common_hit([it for it in self.paged if not it.group.window], hashes, max_hit)
        windows = [it for it in self.paged if it.group.window]
        hit = paged = _common_hit(windows, hashes, hit)
        if self.states:
            hit = _common_hit([self.states, *windows], hashes, paged)
        return Hit(hit, paged if self.paged else hit, hashes[hit] if hit < max_hit else None)

    def uncached_hashes(self, seq: Sequence) -> list[bytes]:
        """Return the hashes of the full pages whose tokens a running sequence knows but has not computed."""
        whole = seq.hashable_pages(self.limits.page_size)
        if not self.policy.reuse or whole == seq.cached_pages:
            return []
        return seq.page_hashes(whole, self.limits.page_size)[seq.cached_pages : whole]

    def can_admit(self, seq: Sequence, hit: Hit, running: Collection[Sequence]) -> bool:
        """Whether there are enough pages and state slots for a waiting sequence with this hit."""
        if self.states and not self.states.can_admit():
            return False
        return sum(it.pages_to_admit(seq, hit.pages, running) for it in self.paged) <= self.pool.available

    def admit(self, seq: Sequence, hit: Hit) -> None:
        """Give a sequence its block tables and its state, starting from its hit."""
        seq.table_row = self._free_rows.pop()
        seq.tables = [array("i") for _ in self.limits.cache_groups]
        # All the reused pages are claimed at once, because an allocation may evict any that is not.
        keys = [manager.hit_keys(seq, hit.pages) for manager in self.paged]
        reused = iter(self.pool.reuse(list(chain.from_iterable(keys))))
        for manager, own in zip(self.paged, keys, strict=True):
            manager.admit(seq, list(islice(reused, len(own))), hit.pages)
        if self.states:
            self.states.admit(seq, hit.pages, shared=hit.paged)
        seq.cached_pages = hit.pages
        seq.commit_due = 0
        self._update_capacity(seq)

    def held_entries(self, computed: int) -> list[range]:
        """Return, for each block table, the entries that a sequence needs to go on from this position."""
        by_table = {table: it.held_entries(computed) for it in self.paged for table in it.tables}
        return [by_table[table] for table in range(len(by_table))]

    def resume(self, seq: Sequence, held: Holdings) -> None:
        """Give a sequence what it held under an earlier leader, and room for the rest as `admit` does."""
        seq.table_row = self._free_rows.pop()
        seq.tables = [array("i") for _ in self.limits.cache_groups]
        length = self.policy.admitted_length(seq)
        for manager in self.paged:
            manager.resume(seq, held.tables, held.computed)
            if not manager.group.window and manager.pages_to_grow(seq, length) <= self.pool.available:
                manager.allocate(seq, length)
        if self.states:
            self.states.resume(seq, held.computed, held.state_slot)
        seq.cached_pages = held.computed // self.limits.page_size
        seq.commit_due = 0
        self._update_capacity(seq)

    def allocate(self, seq: Sequence, tokens: int) -> bool:
        """Allocate the pages that a sequence lacks for its first `tokens` positions, if there are enough."""
        if tokens <= seq.capacity:
            return True
        if sum([manager.pages_to_grow(seq, tokens) for manager in self.paged]) > self.pool.available:
            return False
        for manager in self.paged:
            manager.allocate(seq, tokens)
        self._update_capacity(seq)
        return True

    def position_limit(self, seq: Sequence) -> int:
        """Return the first position that a running sequence will never compute with its present caches."""
        return min(seq.request.max_len - 1, seq.rope_limit)

    def allocate_for_drafts(self, seq: Sequence, tokens: int) -> bool:
        """Like `allocate`, but never take more pages than were reserved for the sequence."""
        is_within_promise = tokens - seq.computed <= min(MAX_LOOKAHEAD, self.limits.max_num_tokens)
        may_allocate = tokens <= seq.capacity or is_within_promise or not self.policy.reserve
        return may_allocate and self.allocate(seq, tokens)

    def grow_for_drafts(self, chunk: Chunk, max_drafts: int) -> int:
        """Allocate pages for up to `max_drafts` draft tokens after a chunk, and return how many fit.

        The available pages and the sequence's maximum length limit the number.
        """
        for count in range(min(max_drafts, self.position_limit(chunk.seq) - chunk.end), 0, -1):
            if self.allocate_for_drafts(chunk.seq, chunk.end + count):
                return count
        return 0

    def move_back(self, chunk: Chunk, positions: int) -> None:
        """Move a chunk in flight to earlier positions, because the step before it has rejected drafts."""
        chunk.start -= positions
        chunk.end -= positions
        if self.states:
            self.states.move_back(chunk, positions)

    def assign_states(self, chunks: list[Chunk], waiting: Iterable[Sequence]) -> None:
        """Give each of a step's chunks the state slots that it reads and writes, if the model has any."""
        if self.states:
            self.states.assign_slots(chunks, waiting)

    def commit(self, chunk: Chunk) -> None:
        """Commit a chunk to every cache, after its sequence's `computed` has advanced."""
        seq = chunk.seq
        if self.states:
            self.states.commit(chunk)
        if seq.computed >= seq.commit_due:  # Most decode steps neither fill a page nor leave one behind.
            seq.commit_due = min([it.commit(chunk) for it in self.paged], default=seq.computed + 1)
            seq.cached_pages = seq.computed // self.limits.page_size

    def roll_back(self, seq: Sequence) -> None:
        """Undo the allocations for a sequence's chunks in flight.

        A plan that is abandoned may never have reached the ranks, so the next one carries the whole tables.
        """
        for manager in self.managers:
            manager.roll_back(seq)
        seq.table_changes = [(table, 0, len(entries)) for table, entries in enumerate(seq.tables)]
        self._update_capacity(seq)

    def release(self, seq: Sequence) -> None:
        """Release all that a running sequence holds."""
        # Sliding windows are the last groups. Their pages are freed first, so that they are evicted first.
        for manager in reversed(self.managers):
            manager.release(seq)
        self._free_rows.append(seq.table_row)
        seq.tables = []
        seq.table_changes = []
        seq.capacity = 0
        seq.cached_pages = 0

    def _update_capacity(self, seq: Sequence) -> None:
        seq.capacity = min([it.capacity(seq) for it in self.paged], default=self.limits.max_seq_len)


def _common_hit(managers: Collection[CacheManager], hashes: list[bytes], max_hit: int) -> int:
    """Return the longest hit, of at most `max_hit` pages, that every manager accepts.

    A window or a snapshot that serves one length may not serve a shorter one, so whenever a manager shortens
    the hit, the others are asked again.
    """
    hit = max_hit
    agreed = 0
    for manager in cycle(managers):
        own = manager.find_hit(hashes, hit)
        agreed = agreed + 1 if own == hit else 1
        hit = own
        if agreed == len(managers):
            break
    return hit
