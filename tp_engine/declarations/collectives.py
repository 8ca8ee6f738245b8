"""A step's collectives as data.

The forward pass runs the list in order, and a rank that fails runs the remainder so that its peers do not
hang.
"""

from enum import Enum, auto
from typing import NamedTuple


class Exchange(Enum):
    """The kinds of collective."""

    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    BROADCAST = auto()
    RECEIVE = auto()  # From the same TP rank of the previous pipeline stage.
    SEND = auto()  # To the same TP rank of the next pipeline stage.


class Collective(NamedTuple):
    """One collective within a pipeline stage, or a transfer between two.

    Its size depends only on the step's plan.
    """

    kind: Exchange
    buffer: str
    layer: int | None = None
    rows: int | None = None  # None means one row for each of the step's tokens.
