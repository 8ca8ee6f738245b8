"""A rank's copy of the running sequences' block tables, which each plan brings up to date."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.declarations.buffers import Limits
from tp_engine.messages import BlockTables

NO_INDICES = np.zeros(0, np.int32)


class RankTables:
    """Keeps the block tables on the host and on the device, from one step to the next.

    Each running sequence has a row, with room for its longest tables side by side. The entries past its
    context are left over from the row's earlier users.
    """

    def __init__(self, buffer: Tensor, limits: Limits) -> None:
        self.groups = limits.cache_groups
        self.device = buffer.zero_()  # [max_batch_size * row_width] int32
        self.host = np.zeros(len(buffer), np.int32)
        self.stale = NO_INDICES  # The entries that have changed on the host, and are still to be uploaded.
        widths = [group.pages_for(limits.max_seq_len) for group in self.groups]
        self._row_width = sum(widths)
        self._offsets = [sum(widths[:table]) for table in range(len(widths))]  # Of each table in a row.

    def apply(self, tables: BlockTables) -> None:
        """Apply a plan's changes to the host's copy.

        This must come before anything in a step that can fail, because the leader sends each change once.
        """
        if not tables.changes:
            return
        stale = [self.stale]
        for row, table, first, packed in tables.changes:
            pages = np.frombuffer(packed, np.int32)
            start = row * self._row_width + self._offsets[table] + first
            self.host[start : start + len(pages)] = pages
            stale.append(np.arange(start, start + len(pages), dtype=np.int32))
        self.stale = np.concatenate(stale)

    def starts(self, table: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Return the index of this table's first entry in each of these rows."""
        starts: NDArray[Any] = rows * self._row_width + self._offsets[table]
        return starts

    def slots(self, table: int, starts: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
        """Return the slot mapping of some tokens, given the start of each one's table and its position."""
        page_size = self.groups[table].page_size
        entries, offsets = np.divmod(positions, page_size)
        slots: NDArray[Any] = self.host[starts + entries] * page_size + offsets
        return slots
