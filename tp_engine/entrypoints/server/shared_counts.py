"""The numbers that a server's API processes keep together: the open sequences, and the metrics' counts.

They lie in shared memory, with a row for each process. A process writes only its own row, and a reader adds
the rows up. So nothing is sent for a request, and the counts of a process outlive it.
"""

import fcntl
import mmap
import os
import threading

COLUMNS = 2048
NUMBER_BYTES = 8
# The first columns. The supervisor clears the gauges of a process that has died.
OPEN_SEQUENCES, CONNECTIONS, IS_ACCEPTING, IS_ATTACHED, IS_DRAINING, FIRST_METRIC = range(6)


class SharedCounts:
    """One process's view of the table."""

    def __init__(self, processes: int = 1, row: int = 0, descriptor: int | None = None) -> None:
        """Make a table, or with `descriptor` open that of another process."""
        size = processes * COLUMNS * NUMBER_BYTES
        self._file = os.fdopen(
            os.memfd_create("counts") if descriptor is None else descriptor, "r+b", buffering=0
        )
        self._file.truncate(size)
        numbers = memoryview(mmap.mmap(self.fileno(), size)).cast("d")
        self.rows = [numbers[start : start + COLUMNS] for start in range(0, len(numbers), COLUMNS)]
        self.own = self.rows[row]
        self._lock = threading.Lock()  # Requests are admitted on their own threads.

    def __del__(self) -> None:
        self._file.close()

    def fileno(self) -> int:
        return self._file.fileno()

    def total(self, column: int) -> float:
        return sum(row[column] for row in self.rows)

    def admit(self, sequences: int, limit: int) -> bool:
        """Count these sequences as open, unless the whole server would then have more than `limit`."""
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_EX)  # The system releases it if this process is killed.
            try:
                has_room = self.total(OPEN_SEQUENCES) + sequences <= limit
                self.own[OPEN_SEQUENCES] += sequences * has_room
                return has_room
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)

    def release(self, sequences: int) -> None:
        with self._lock:
            self.own[OPEN_SEQUENCES] -= sequences

    def has_more_than_its_share(self) -> bool:
        """Whether another process that accepts connections has fewer than this one."""
        return any(row[IS_ACCEPTING] and row[CONNECTIONS] < self.own[CONNECTIONS] for row in self.rows)

    def forget_process(self, row: int) -> None:
        """Clear the gauges of a process that has died."""
        for column in (OPEN_SEQUENCES, CONNECTIONS, IS_ACCEPTING, IS_ATTACHED):
            self.rows[row][column] = 0
