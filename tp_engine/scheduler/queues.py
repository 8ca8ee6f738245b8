"""The running and waiting queues, with the fair order for admission and preemption.

Fairness is between groups. A group is the sequences that one caller submitted together. The group with the
fewest running sequences is admitted first, and the one with the most is preempted first. Priority breaks
ties, and then age does. So requests of one sequence each are served in order of priority and arrival.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

from tp_engine.kv_cache.coordinator import CacheCoordinator, Hit, Holdings
from tp_engine.kv_cache.record import PageRecord
from tp_engine.messages import Stats
from tp_engine.scheduler.sequence import Sequence

Group = tuple[int, int]  # (priority, id)
GroupQueue = OrderedDict[int, Sequence]  # One group's waiting sequences, by id.


class Queues:
    """Holds every unfinished sequence. A running one has block tables, and a waiting one has none."""

    def __init__(self, caches: CacheCoordinator, stats: Stats, record: PageRecord | None = None) -> None:
        self.caches = caches
        self.record = record
        self.stats = stats
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self.waiting: dict[int, Sequence] = {}
        self.preempted: list[int] = []  # The ids that the front has yet to hear of.
        self._running_counts: Counter[Group] = Counter()  # Each group's number of running sequences.
        # By priority, and then in order of arrival.
        self._queues: dict[int, OrderedDict[Group, GroupQueue]] = {}

    def add(self, seq: Sequence, first: bool = False) -> None:
        """Put a sequence in the waiting queue: at the back, or with `first` at the front."""
        priority, _ = seq.group
        queues = self._queues.setdefault(priority, OrderedDict())
        queue = queues.setdefault(seq.group, OrderedDict())
        queue[seq.id] = seq
        self.waiting[seq.id] = seq
        if first:
            queue.move_to_end(seq.id, last=False)
            queues.move_to_end(seq.group, last=False)

    def remove(self, id: int) -> None:
        """Finish a sequence, if it is still here. Any result that a step in flight has for it is dropped."""
        if seq := self.running.get(id):
            self._stop(seq)
        elif seq := self.waiting.get(id):
            self._dequeue(seq)
        else:
            return
        seq.is_over = True

    def admit(self, seq: Sequence, hit: Hit) -> None:
        """Move a sequence from waiting to running, reusing its hit in the prefix cache."""
        self._start(seq)
        self.caches.admit(seq, hit)
        seq.computed = hit.pages * self.caches.limits.page_size
        seq.planned = seq.computed

    def resume(self, seq: Sequence, held: Holdings) -> None:
        """Move a sequence from waiting to running, where it was when an earlier leader was lost."""
        self._start(seq)
        self.caches.resume(seq, held)
        seq.computed = held.computed
        seq.planned = held.computed

    def restart(self, seq: Sequence) -> None:
        """Free a running sequence's pages, and put it at the front of the waiting queue.

        It keeps its tokens, and their KV is recomputed when it is admitted again.
        """
        self._stop(seq)
        self.add(seq, first=True)

    def preempt(self, seq: Sequence) -> None:
        """Preempt a sequence by recomputation, and count the preemption."""
        self.restart(seq)
        self.stats.preemptions += 1
        self.preempted.append(seq.id)

    def preemption_victim(self) -> Sequence:
        """The sequence to preempt next: of the largest group, then the least urgent, then the newest."""

        def rank(seq: Sequence) -> tuple[int, int]:
            priority, _ = seq.group
            return self._running_counts[seq.group], priority

        return max(reversed(self.running.values()), key=rank)

    @property
    def is_shared_evenly(self) -> bool:
        """Whether every group has at most one running sequence, so that fairness preempts none."""
        return len(self._running_counts) == len(self.running)

    def is_below_fair_share(self, seq: Sequence) -> bool:
        """Whether fairness calls for preempting another group's sequence to admit this one.

        It does if the largest group would afterwards still have as many running as this one's.
        """
        return max(self._running_counts.values(), default=0) > self._running_counts[seq.group] + 1

    def candidates(self, limit: int) -> Iterator[Sequence]:
        """Yield up to `limit` waiting sequences in fair order, assuming that each in turn is admitted."""
        by_priority = (self._queues[priority].items() for priority in sorted(self._queues))
        queues = islice(chain.from_iterable(by_priority), len(self._running_counts) + limit)
        heap = [(self._running_counts[group], order, queue) for order, (group, queue) in enumerate(queues)]
        heapq.heapify(heap)
        # These iterate over copies, because admission removes sequences from their queues.
        offered: dict[int, Iterator[Sequence]] = {}
        while heap and limit:
            count, order, queue = heapq.heappop(heap)
            if order not in offered:
                offered[order] = iter(list(islice(queue.values(), limit)))
            if seq := next(offered[order], None):
                yield seq
                limit -= 1
                heapq.heappush(heap, (count + 1, order, queue))

    def _dequeue(self, seq: Sequence) -> None:
        priority, _ = seq.group
        queues = self._queues[priority]
        del self.waiting[seq.id]
        del queues[seq.group][seq.id]
        if not queues[seq.group]:
            del queues[seq.group]
        if not queues:
            del self._queues[priority]

    def _start(self, seq: Sequence) -> None:
        self._dequeue(seq)
        self.running[seq.id] = seq
        self._running_counts[seq.group] += 1

    def _stop(self, seq: Sequence) -> None:
        if self.record:
            self.record.released(seq)
        del self.running[seq.id]
        self._running_counts[seq.group] -= 1
        if not self._running_counts[seq.group]:
            del self._running_counts[seq.group]
        self.caches.release(seq)
        seq.computed = 0
        seq.planned = 0
        seq.drafted = 0
        seq.pending = None
        seq.drafts = []
        seq.later_drafts = []
