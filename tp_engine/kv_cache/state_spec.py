"""The cache spec of a recurrent layer, whose state has a fixed size and is kept in slots.

A slot holds the states of all of a rank's layers, as they are after one token of one sequence. A step reads
one slot and writes others, so a failed step damages none, and any slot can serve as a snapshot.
"""

from itertools import count
from typing import NamedTuple

from tp_engine.declarations.sharding import round_up

VALUE_UNIT = 64  # A head's values are padded to whole strips of any back end.
LINE_FLOATS = 16  # Each layer's part of a slot starts on a cache line.

SLOTS_PER_SEQUENCE = 2  # One for its current state, and one for the state that a step is writing.
MIN_SPARE_SLOTS = 2
MIN_SLOTS = SLOTS_PER_SEQUENCE + MIN_SPARE_SLOTS


class RecurrentState(NamedTuple):
    """The shape of a Gated DeltaNet layer's state on one rank. It is always float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def channels(self) -> int:
        """The number of channels of the causal convolution: all of Q, then all of K, then all of V."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def head_floats(self) -> int:
        """The size of one value head's state matrix. Each back end chooses the layout within it."""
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
    """The number of slots that even a full batch leaves for snapshots."""
    return max(MIN_SPARE_SLOTS, slots // 8)


def slots_for(sequences: int) -> int:
    """The fewest slots with which this many sequences can run at once."""
    return next(slots for slots in count(MIN_SLOTS) if max_sequences(slots) >= sequences)


def max_sequences(slots: int) -> int:
    """The number of sequences that can run at once with this many slots."""
    return (slots - spare_slots(slots)) // SLOTS_PER_SEQUENCE


def useful_slots(sequences: int) -> int:
    """The most slots worth allocating for this many sequences.

    Each can then have two steps in flight and a snapshot, and some slots remain for unused prefixes.
    """
    return (SLOTS_PER_SEQUENCE + 2) * sequences + 16
