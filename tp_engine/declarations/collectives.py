"""A step's collectives, as data. The forward consumes the list, and a failed rank plays out the rest."""

from enum import Enum, auto
from typing import NamedTuple


class Exchange(Enum):
    """The kinds of collective."""

    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    BROADCAST = auto()
    RECEIVE = auto()  # From the like rank of the stage before.
    SEND = auto()  # To the like rank of the next stage.


class Collective(NamedTuple):
    """One exchange within a stage or between two. Its size follows from the step's plan alone."""

    kind: Exchange
    buffer: str
    layer: int | None = None
    rows: int | None = None  # None is a row for each of the step's tokens.
