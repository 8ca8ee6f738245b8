"""The cache manager for recurrent states and their snapshots, like vLLM's `MambaManager`.

A step never overwrites a state. It reads the slot of a chunk's start, and saves the state after the chunk's
last token, and after each draft, in fresh slots. A commit keeps the state after the last accepted token, and
a rollback frees all the new slots. So a failed step loses only its own work.

A snapshot is a state at a page boundary (an edge) that is kept in the prefix cache, under that page's hash. A
prefix can be reused only up to a snapshot, so snapshots are taken where another sequence is likely to
diverge.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice

from tp_engine.declarations.buffers import Limits
from tp_engine.kv_cache.managers import CacheManager
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.state_slots import max_sequences, spare_slots
from tp_engine.messages import PageMove
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import CannotPlanAhead, Chunk

NO_SLOT = -1
TEMPLATE_TAIL = 8  # Tokens. A chat's next turn may lack the end of this one's prompt, such as `<think>`.
GUESS_RATIO = 3  # Guesses lie 1, 3, 9 and so on pages before the snapshot at a prompt's end.
GUESS_SHARE = 1 / 4  # Once guesses fill this fraction of the slots, they are evicted first.
WAITERS_COMPARED = 16  # How many waiting sequences are checked for a prefix shared with a running one.


class Snapshot(Enum):
    """The reason for keeping a snapshot.

    A snapshot with no such reason is replaced when its sequence passes the next page boundary.
    """

    SHARED = auto()  # Another sequence is known to diverge here.
    PROMPT = auto()  # The prompt ends just after it.
    GUESS = auto()  # A system prompt may end here.


@dataclass(slots=True)
class States:
    """One running sequence's state slots and planned snapshots.

    A state's position is the number of tokens that it has seen.
    """

    slots: dict[int, int] = field(default_factory=dict)  # By position: `computed`, and those in flight.
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # By position: those to take on the way.
    latest: bytes | None = None  # The hash of the snapshot that the next will replace.


class StateManager(CacheManager):
    """Allocates the slots of recurrent states, from a pool of their own.

    Between steps, each running sequence holds at most one slot, and a second is guaranteed to be available.
    """

    def __init__(self, limits: Limits, reuse: bool, host_slots: int = 0) -> None:
        self.limits = limits
        self.reuse = reuse
        self.slots = PagePool(limits.state_slots, host_slots)
        self.states: dict[Sequence, States] = {}
        self._guesses: dict[bytes, None] = {}  # Hashes, oldest first.
        # The slots of the most recently used shared prefixes, by hash. A reference keeps each from eviction.
        self._pinned: dict[bytes, int] = {}
        self._replaceable: set[bytes] = set()  # Each `latest` that no other sequence has reused.
        # The hashes of the snapshots at the end of a user's turn, oldest first.
        self._user_turns: dict[bytes, None] = {}
        self._max_user_turns = limits.state_slots + host_slots

    @property
    def slots_in_use(self) -> int:
        return self.slots.in_use - len(self._pinned)

    def take_moves(self) -> list[PageMove]:
        return [move._replace(is_state=True) for move in self.slots.take_moves()]

    def reset_prefix_cache(self) -> None:
        self.slots.release(list(self._pinned.values()))
        self._pinned.clear()
        self.slots.reset_prefix_cache()
        self._guesses.clear()
        self._user_turns.clear()

    def find_hit(self, hashes: list[bytes], max_hit: int) -> int:
        return next((hit for hit in range(max_hit, 0, -1) if self.slots.is_cached(hashes[hit - 1])), 0)

    def can_admit(self) -> bool:
        return len(self.states) < max_sequences(self.slots.size) and self.slots.available > 1

    def admit(self, seq: Sequence, hit: int, shared: int) -> None:
        """Start a sequence from the snapshot after `hit` pages, and plan the snapshots that it will take.

        `shared` is the number of pages that it is known to have in common with an earlier sequence.
        """
        size = self.limits.page_size
        states = States()
        self.states[seq] = states
        if self.reuse:
            states.snapshots = self._snapshots_in_prompt(seq, hit)
            if shared > hit:
                states.snapshots[shared * size] = Snapshot.SHARED
            self._keep_latest_user_turn(seq)
        if hit:
            page_hash = seq.page_hashes(hit, size)[hit - 1]
            (states.slots[hit * size],) = self.slots.reuse([page_hash])
            self._pin(page_hash)

    def resume(self, seq: Sequence, computed: int, slot: int) -> None:
        """Start a sequence from its state after `computed` tokens, whose slot the pool already counts."""
        snapshots = self._snapshots_in_prompt(seq, computed // self.limits.page_size) if self.reuse else {}
        self.states[seq] = States({computed: slot}, snapshots)

    def current_slot(self, seq: Sequence) -> int:
        return self.states[seq].slots[seq.computed]

    def assign_slots(self, chunks: list[Chunk], waiting: Iterable[Sequence]) -> None:
        """Give each chunk the slot that it reads and those that it writes.

        Snapshots and drafts get only the slots that are left over.
        """
        if len(chunks) > self.slots.available:  # Only when steps in flight hold the spare ones.
            raise CannotPlanAhead
        for chunk in chunks:
            chunk.state_source = self.states[chunk.seq].slots[chunk.start] if chunk.start else NO_SLOT
            self._save(chunk, chunk.end)
        for chunk in chunks:
            if self.reuse and chunk.end > chunk.start + 1:
                self._save_snapshots(chunk, waiting)
        for chunk in chunks:
            if chunk.drafts:
                del chunk.drafts[self.slots.available :]
                for count in range(1, len(chunk.drafts) + 1):
                    self._save(chunk, chunk.end + count)

    def commit(self, chunk: Chunk) -> int:
        """Keep the state at `computed`, cache any snapshots, and release the chunk's other slots."""
        seq = chunk.seq
        slots = self.states[seq].slots
        if chunk.start:
            self.slots.release([slots.pop(chunk.start)])
        for position, slot in sorted(chunk.state_saves):
            if self.reuse and position <= seq.computed and position % self.limits.page_size == 0:
                self._cache_snapshot(seq, position, slot)
            if position != seq.computed:
                self.slots.release([slots.pop(position)])
        return seq.computed + 1

    def move_back(self, chunk: Chunk, positions: int) -> None:
        """Give the states that a chunk in flight saves the positions that they turn out to have."""
        slots = self.states[chunk.seq].slots
        chunk.state_saves = tuple((it - positions, slots.pop(it)) for it, _ in chunk.state_saves)
        slots.update(chunk.state_saves)

    def roll_back(self, seq: Sequence) -> None:
        slots = self.states[seq].slots
        self.slots.release([slots.pop(position) for position in list(slots) if position > seq.computed])

    def release(self, seq: Sequence) -> None:
        states = self.states.pop(seq)
        self.slots.release(list(states.slots.values()))
        if states.latest is not None:
            self._replaceable.discard(states.latest)

    def _keep_latest_user_turn(self, seq: Sequence) -> None:
        """Keep the snapshot at the end of the user's latest turn for as long as the conversation goes on.

        When the user next speaks, many templates drop the reasoning since that turn, so the prompt changes
        from there on. By then an agent's many calls would have pushed that snapshot out of the cache.
        """
        hashes = seq.page_hashes(self._last_prompt_edge(seq), self.limits.page_size)
        for page in reversed(range(self._last_prompt_edge(seq))):
            page_hash = hashes[page]
            if seq.request.ends_with_user_turn or page_hash in self._user_turns:
                self._user_turns.pop(page_hash, None)
                self._user_turns[page_hash] = None
                self.slots.refresh(page_hash)
                break
        if len(self._user_turns) > self._max_user_turns:
            del self._user_turns[next(iter(self._user_turns))]

    def _last_prompt_edge(self, seq: Sequence) -> int:
        """The last page boundary, in pages, that the conversation's next prompt is sure to share."""
        return max(0, seq.request.prompt_len - TEMPLATE_TAIL) // self.limits.page_size

    def _snapshots_in_prompt(self, seq: Sequence, hit: int) -> dict[int, Snapshot]:
        """Choose the positions in the prompt at which to take snapshots."""
        size = self.limits.page_size
        last_edge = self._last_prompt_edge(seq)
        snapshots = {last_edge * size: Snapshot.PROMPT}
        distance = 1
        while last_edge - distance > hit:
            snapshots[(last_edge - distance) * size] = Snapshot.GUESS
            distance *= GUESS_RATIO
        return snapshots

    def _save_snapshots(self, chunk: Chunk, waiting: Iterable[Sequence]) -> None:
        """Allocate slots for the snapshots inside a chunk, while any are available. Guesses come last."""
        size = self.limits.page_size
        edges = range(chunk.start // size + 1, chunk.end // size + 1)  # In pages.
        if not edges:
            return
        snapshots = self.states[chunk.seq].snapshots
        for other in islice(waiting, WAITERS_COMPARED):
            if edge := self._divergence_edge(chunk.seq, other, edges):
                snapshots[edge * size] = Snapshot.SHARED
        wanted = [position for position, reason in snapshots.items() if reason is not Snapshot.GUESS]
        for position in dict.fromkeys([*wanted, edges[-1] * size, *snapshots]):
            if chunk.start < position < chunk.end and self.slots.available:
                self._save(chunk, position)

    def _divergence_edge(self, seq: Sequence, other: Sequence, edges: range) -> int | None:
        """The number of pages that `other` could reuse from `seq`, if that is one of `edges`."""
        size = self.limits.page_size
        count = min(edges.stop, seq.hashable_pages(size), (len(other.tokens) - 1) // size)
        own = seq.page_hashes(count, size)
        others = other.page_hashes(count, size)
        shared = bisect_left(range(count), True, key=lambda page: own[page] != others[page])
        return shared if shared in edges else None

    def _save(self, chunk: Chunk, position: int) -> None:
        """Allocate a slot in which the chunk saves its state at this position."""
        while not self.slots.has_free and len(self._guesses) > GUESS_SHARE * self.slots.size:
            oldest = next(iter(self._guesses))
            del self._guesses[oldest]
            self.slots.evict(oldest)
        slot = self.slots.allocate()
        self.states[chunk.seq].slots[position] = slot
        chunk.state_saves += ((position, slot),)

    def _cache_snapshot(self, seq: Sequence, position: int, slot: int) -> None:
        """Add a committed state to the prefix cache, in place of the sequence's last temporary snapshot."""
        size = self.limits.page_size
        states = self.states[seq]
        page_hash = seq.page_hashes(position // size, size)[position // size - 1]
        reason = states.snapshots.pop(position, None)
        if self.slots.is_cached(page_hash):  # Two sequences have passed here.
            if reason is not None:
                self._keep(page_hash)
            return
        self.slots.cache(slot, page_hash)
        if reason is Snapshot.SHARED:
            self._pin(page_hash)
        if reason is Snapshot.GUESS:
            self._guesses[page_hash] = None
            return
        if states.latest in self._replaceable:
            self._replaceable.remove(states.latest)
            self.slots.evict(states.latest)
        states.latest = None
        if reason is None:
            states.latest = page_hash
            self._replaceable.add(page_hash)

    def _pin(self, page_hash: bytes) -> None:
        """Protect a snapshot from eviction, and unpin the oldest if too many are pinned.

        The snapshot must be on the device, not offloaded.
        """
        self._keep(page_hash)
        if page_hash in self._pinned:
            slot = self._pinned.pop(page_hash)
        else:
            (slot,) = self.slots.reuse([page_hash])
        self._pinned[page_hash] = slot
        if len(self._pinned) > spare_slots(self.slots.size) // 2:
            self.slots.release([self._pinned.pop(next(iter(self._pinned)))])

    def _keep(self, page_hash: bytes) -> None:
        """Make a snapshot an ordinary cache entry, which only LRU eviction removes."""
        self._guesses.pop(page_hash, None)
        self._replaceable.discard(page_hash)
