"""The messages between the front and the leader at the start and the end of a world (one set of ranks)."""

from pathlib import Path
from typing import Self

from msgspec import Struct, field

from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import EngineError, InputError, TpEngineError
from tp_engine.messages import Message, Stats, printable
from tp_engine.planner.plan import MemoryPlan
from tp_engine.startup_check.verdicts import Verdict

NOT_KEPT = (
    "the weights and the KV cache will not outlive a rank, so a new world will load and compute them again"
)


class Seat(Struct, frozen=True):
    """A data-parallel replica's share of its host, which runs `count` replicas."""

    index: int = 0
    count: int = 1
    # What the replica's first world had. Later worlds keep it, since other replicas are using the rest.
    gpus: frozenset[str] | None = None
    memory: int | None = None  # Over all its ranks.


class Preload(Message):
    """The modules and kernels that a world has loaded, for a spare world to load in advance.

    It is a spare's first message. `Start` is the second, and a world that stands by then gets `TakeOver`.
    """

    modules: frozenset[str] = frozenset()
    kernels: frozenset[tuple[str, str, bytes]] = frozenset()  # (module, name, a variant's pickled type)


class Keep(Struct, frozen=True):
    """Where the keeper is, and which generations of its memory a world is to use.

    The front stops trusting memory by naming a new generation, of which the keeper has nothing yet.
    """

    folder: Path
    weights: int
    cache: int


class Settled(Struct, frozen=True):
    """What the world that made the kept memory has decided, which every world that maps it must follow."""

    plan: MemoryPlan
    has_graphs: bool  # Whether its graphs passed the start-up check, which needs a cache of its own.


class Start(Message):
    """The front's first message to a leader, which passes it on to the other ranks."""

    options: EngineOptions
    spec: ModelSpec
    draft: ModelSpec | None
    stats: Stats  # The counters so far, from earlier worlds.
    avoid: frozenset[str] = frozenset()  # GPUs not to use, by UUID.
    may_share: bool = True  # Whether ranks may share a GPU if there are too few.
    seat: Seat = Seat()
    needs: int = 0  # Free bytes for each rank. With fewer, the world ends with NoRoom before it loads.
    without_peer_access: bool = False  # Set after NCCL has failed with GPU peer access (P2P).
    # The start-up check's verdicts from an earlier world.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    keep: Keep | None = None  # None if this world's memory is to end with it.
    settled: Settled | None = None  # None if the weights and the cache are new.
    stands_by: bool = False  # Whether it is a spare, which loads all but the cache and waits for `TakeOver`.


class TakeOver(Message):
    """Tells a world that stands by to map the cache and serve. It answers with `Ready` again."""

    stats: Stats
    cache: int  # In place of `Keep.cache`.


class Status(Message):
    """A progress line or a warning from a world that is starting."""

    text: str
    is_warning: bool = False


class Ready(Message):
    """Tells the front that every rank has loaded its shard and run a step with it."""

    plan: MemoryPlan
    devices: list[str]  # For each rank: its GPU's UUID, or "cpu".
    digests: dict[Path, str]  # The digests of the files that the weights came from.
    preload: Preload = field(default_factory=Preload)
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # All ranks' start-up check verdicts.
    has_graphs: bool = True
    is_kept: bool = False  # Whether the keeper has its weights and its cache.
    has_old_cache: bool = False  # Whether it has taken over a lost world's cache.


class NoRoom(EngineError):
    """Raised when every rank has its device, but another world still holds the memory."""


class PeerAccessError(EngineError):
    """NCCL has hung or given wrong results, and may work if the GPUs do not access each other's memory."""


class Fatal(Message):
    """Tells the front why the world is ending: it cannot start, or cannot continue."""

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
