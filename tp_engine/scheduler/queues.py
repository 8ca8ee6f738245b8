"""The running and waiting queues, with the fair order for admission and preemption.

Fairness is between groups. A group is the sequences that one caller submitted together. The group with the
fewest running sequences is admitted first, and the one with the most is preempted first. Priority breaks
ties, and then age does. So requests of one sequence each are served in order of priority and arrival.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain, islice

from tp_engine.kv_cache.page_tables import PageTables
from tp_engine.messages import Stats
from tp_engine.scheduler.sequence import Sequence

Group = tuple[int, int]  # (priority, id)
Line = OrderedDict[int, Sequence]  # One group's waiting sequences, by id.


class Queues:
    """Holds every unfinished sequence. A running one has block tables, and a waiting one has none."""

    def __init__(self, tables: PageTables, stats: Stats) -> None:
        self.tables = tables
        self.stats = stats
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self.waiting: dict[int, Sequence] = {}
        self._shares: Counter[Group] = Counter()  # Each group's number of running sequences.
        self._lines: dict[int, OrderedDict[Group, Line]] = {}  # By priority, and then in order of arrival.

    def add(self, seq: Sequence, first: bool = False) -> None:
        """Put a sequence in the waiting queue: at the back, or with `first` at the front."""
        priority, _ = seq.group
        lines = self._lines.setdefault(priority, OrderedDict())
        line = lines.setdefault(seq.group, OrderedDict())
        line[seq.id] = seq
        self.waiting[seq.id] = seq
        if first:
            line.move_to_end(seq.id, last=False)
            lines.move_to_end(seq.group, last=False)

    def remove(self, id: int) -> None:
        """Finish a sequence, if it is still here. Any result that a step in flight has for it is dropped."""
        if seq := self.running.get(id):
            self._stop(seq)
        elif seq := self.waiting.get(id):
            self._leave_line(seq)
        else:
            return
        seq.is_over = True

    def admit(self, seq: Sequence, hit: int) -> None:
        """Move a sequence from waiting to running, reusing its first `hit` pages from the prefix cache."""
        self._leave_line(seq)
        self.running[seq.id] = seq
        self._shares[seq.group] += 1
        self.tables.admit(seq, hit)
        seq.computed = hit * self.tables.limits.page_size
        seq.planned = seq.computed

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

    def preemption_victim(self) -> Sequence:
        """The sequence to preempt next: of the largest group, then the least urgent, then the newest."""

        def rank(seq: Sequence) -> tuple[int, int]:
            priority, _ = seq.group
            return self._shares[seq.group], priority

        return max(reversed(self.running.values()), key=rank)

    @property
    def is_shared_evenly(self) -> bool:
        """Whether every group has at most one running sequence, so that fairness preempts none."""
        return len(self._shares) == len(self.running)

    def is_owed_a_place(self, seq: Sequence) -> bool:
        """Whether fairness calls for preempting another group's sequence to admit this one.

        It does if the largest group would afterwards still have as many running as this one's.
        """
        return max(self._shares.values(), default=0) > self._shares[seq.group] + 1

    def candidates(self, limit: int) -> Iterator[Sequence]:
        """Yield up to `limit` waiting sequences in fair order, assuming that each in turn is admitted."""
        by_priority = (self._lines[priority].items() for priority in sorted(self._lines))
        lines = islice(chain.from_iterable(by_priority), len(self._shares) + limit)
        heap = [(self._shares[group], place, line) for place, (group, line) in enumerate(lines)]
        heapq.heapify(heap)
        # These iterate over copies, because admission removes sequences from their lines.
        offered: dict[int, Iterator[Sequence]] = {}
        while heap and limit:
            share, place, line = heapq.heappop(heap)
            if place not in offered:
                offered[place] = iter(list(islice(line.values(), limit)))
            if seq := next(offered[place], None):
                yield seq
                limit -= 1
                heapq.heappush(heap, (share + 1, place, line))

    def _leave_line(self, seq: Sequence) -> None:
        priority, _ = seq.group
        lines = self._lines[priority]
        del self.waiting[seq.id]
        del lines[seq.group][seq.id]
        if not lines[seq.group]:
            del lines[seq.group]
        if not lines:
            del self._lines[priority]

    def _stop(self, seq: Sequence) -> None:
        del self.running[seq.id]
        self._shares[seq.group] -= 1
        if not self._shares[seq.group]:
            del self._shares[seq.group]
        self.tables.release(seq)
        seq.computed = 0
        seq.planned = 0
        seq.drafted = 0
        seq.drafts = []
