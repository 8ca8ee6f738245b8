"""How many slots of recurrent states the engine needs, and how layers share a slot.

A slot holds the states of all of a rank's layers, as they are after one token of one sequence. A step reads
one slot and writes others, so a failed step damages none, and any slot can serve as a snapshot.
"""

from collections.abc import Mapping
from itertools import count

from tp_engine.declarations.sharding import round_up
from tp_engine.kv_cache.spec import RecurrentState

LINE_FLOATS = 16  # Each layer's part of a slot starts on a cache line.

SLOTS_PER_SEQUENCE = 2  # One for its current state, and one for the state that a step is writing.
MIN_SPARE_SLOTS = 2
MIN_SLOTS = SLOTS_PER_SEQUENCE + MIN_SPARE_SLOTS


def slot_parts(states: Mapping[int, RecurrentState]) -> dict[int, int]:
    """Return the number of floats that each layer takes in a slot."""
    return {layer: round_up(state.floats, LINE_FLOATS) for layer, state in states.items()}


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
