"""The messages that begin and end a world."""

from pathlib import Path
from typing import Self

from msgspec import Struct, field

from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import EngineError, InputError, TpEngineError
from tp_engine.messages import Message, Stats, printable
from tp_engine.planner.plan import MemoryPlan
from tp_engine.startup_check.verdicts import Verdict


class Seat(Struct, frozen=True):
    """A replica's part of its host, which has `count` of them."""

    index: int = 0
    count: int = 1
    # What its first world had. Later ones cannot divide the host afresh, since the others are using it.
    gpus: frozenset[str] | None = None
    memory: int | None = None  # Over all its ranks.


class Preload(Message):
    """The code that a world has loaded. It is a spare's first message, and `Start` is then the second."""

    modules: frozenset[str] = frozenset()
    kernels: frozenset[tuple[str, str, bytes]] = frozenset()  # (module, name, a variant's pickled type)


class Start(Message):
    """The front's first message to a leader, which passes it on to the other ranks."""

    options: EngineOptions
    spec: ModelSpec
    draft: ModelSpec | None
    stats: Stats  # Of the worlds before this one.
    avoid: frozenset[str] = frozenset()  # GPUs not to use, by UUID.
    may_share: bool = True  # Whether ranks may share a GPU if there are too few.
    seat: Seat = Seat()
    needs: int = 0  # Free bytes for each rank. With fewer, the world ends with NoRoom before it loads.
    without_peer_access: bool = False  # NCCL has failed with it.
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # Of the start-up check, in an earlier world.


class Status(Message):
    """What a starting world is busy with, or has found."""

    text: str
    is_warning: bool = False


class Ready(Message):
    """Every rank has loaded its shard, and run a step with it."""

    plan: MemoryPlan
    devices: list[str]  # For each rank: its GPU's UUID, or "cpu".
    digests: dict[Path, str]  # Of the files that the weights came from.
    preload: Preload = field(default_factory=Preload)
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # Every rank's, of the start-up check.


class NoRoom(EngineError):
    """Every rank has its device, but another world holds the memory."""


class PeerAccessError(EngineError):
    """NCCL has hung or given wrong results, and may work if the GPUs do not access each other's memory."""


class Fatal(Message):
    """The world ends by agreement, because it cannot start or cannot go on."""

    cause: str
    is_bad_input: bool
    lacks_room: bool = False
    blames_peer_access: bool = False

    @classmethod
    def of(cls, error: TpEngineError) -> Self:
        kinds = (InputError, NoRoom, PeerAccessError)
        return cls(printable(str(error)), *(isinstance(error, kind) for kind in kinds))

    @property
    def error(self) -> TpEngineError:
        if self.lacks_room:
            return NoRoom(self.cause)
        if self.blames_peer_access:
            return PeerAccessError(self.cause)
        return InputError(self.cause) if self.is_bad_input else EngineError(self.cause)
