"""The cache kind that does not grow with a sequence: a recurrent state, kept in slots.

A slot holds the states of all of a rank's layers, as they are after one token of one sequence. A step reads
one slot and writes others, so a failed step damages none, and any slot can serve as a snapshot.
"""

from itertools import count
from typing import NamedTuple

from tp_engine.declarations.sharding import round_up

VALUE_UNIT = 64  # A head's values are padded to whole strips of any back end.
LINE_FLOATS = 16  # Each layer's part of a slot starts on a cache line.

SLOTS_A_SEQUENCE = 2  # Its state, and the one that a step is writing.
MIN_SPARE_SLOTS = 2
MIN_SLOTS = SLOTS_A_SEQUENCE + MIN_SPARE_SLOTS


class RecurrentState(NamedTuple):
    """The cache kind of a delta net on one rank. It is always float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def channels(self) -> int:
        """Those that are convolved: all of Q, then all of K, then all of V."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def head_floats(self) -> int:
        """Of one value head's matrix. The order within it is the back end's own."""
        return self.key_dim * round_up(self.value_dim, VALUE_UNIT)

    @property
    def matrix_floats(self) -> int:
        return self.value_heads * self.head_floats

    @property
    def floats(self) -> int:
        """The size of this layer's part of a slot.

        It holds the matrices, and then the convolution's last inputs as [conv_kernel_size - 1, channels],
        oldest first.
        """
        return round_up(self.matrix_floats + (self.conv_kernel_size - 1) * self.channels, LINE_FLOATS)


def spare_slots(slots: int) -> int:
    """Those that even a full batch leaves to snapshots."""
    return max(MIN_SPARE_SLOTS, slots // 8)


def slots_for(sequences: int) -> int:
    """The fewest with which so many can run at once."""
    return next(slots for slots in count(MIN_SLOTS) if most_sequences(slots) >= sequences)


def most_sequences(slots: int) -> int:
    """How many can run at once."""
    return (slots - spare_slots(slots)) // SLOTS_A_SEQUENCE


def useful_slots(sequences: int) -> int:
    """Enough for each to have two steps in flight and a snapshot, and for some prefixes that no one holds."""
    return (SLOTS_A_SEQUENCE + 2) * sequences + 16
