"""A rank's share of the memory that outlives it. It maps what the keeper has, or makes and stores it.

A world uses kept memory only if every one of its ranks has found its part of the same set. Every method is a
collective call. The front decides which memory a world may trust, by naming its generations in `Keep`.
"""

import fcntl
import os
import pickle
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash

from tp_engine.config import EngineOptions
from tp_engine.distributed.control import Control, together
from tp_engine.engine.connections import Tell
from tp_engine.engine.handshake import NOT_KEPT, Keep, Status
from tp_engine.errors import EngineError
from tp_engine.keeper.arenas import CacheArena, WeightArena
from tp_engine.keeper.client import KeeperClient
from tp_engine.keeper.regions import new_memfd
from tp_engine.keeper.trial import objection_to_sharing
from tp_engine.kv_cache.record import record_bytes
from tp_engine.planner.plan import MemoryPlan, RankPlan
from tp_engine.planner.spare import WEIGHT_TERMS

# The front has already waited for the lost world's ranks to die, so one that still holds the cache is stuck.
FENCE_TRIES = 500
FENCE_POLL_SECONDS = 0.002
T = TypeVar("T")


class Parcel(NamedTuple):
    """What one rank stores under one name. Its label is a memfd that holds `set_id` and `description`."""

    set_id: bytes  # The same for the parcels that the ranks of one world made together.
    description: Any
    label: int
    descriptors: list[int]

    @classmethod
    def make(cls, set_id: bytes, description: object, descriptors: list[int]) -> "Parcel":
        text = pickle.dumps((set_id, description))
        label = new_memfd("label", len(text))
        with open(label, "wb", closefd=False) as file:
            file.write(text)
        return cls(set_id, description, label, descriptors)

    @classmethod
    def read(cls, label: int, *descriptors: int) -> "Parcel":
        set_id, description = pickle.loads(os.pread(label, os.fstat(label).st_size, 0))
        return cls(set_id, description, label, list(descriptors))

    def close(self) -> None:
        for descriptor in (self.label, *self.descriptors):
            os.close(descriptor)


class KeptMemory:
    """One rank's weights and cache pools in shared memory."""

    def __init__(self, control: Control, keep: Keep, device: torch.device, tell: Tell) -> None:
        self.pools = CacheArena(device)
        self.record: memoryview | None = None  # The memory of the leader's `PageRecord`.
        self.is_kept = True  # Whether the keeper has been given all of it.
        self.has_old_cache = False  # Whether the pools hold what an earlier world left in them.
        self._control = control
        self._keep = keep
        self._device = device
        self._tell = tell
        self._keeper = KeeperClient(keep.folder)

    def passes_trial(self, plan: RankPlan, options: EngineOptions) -> bool:
        """Check that this machine can keep memory, and say so in the log if it cannot."""
        on_cpu = self._device.type == "cpu"
        host_bytes = max(plan.total if on_cpu else 0, plan.offloaded_bytes, options.kv_host_cache_bytes)
        timeout = options.startup_check_timeout
        own = together(self._control, lambda: objection_to_sharing(self._device, host_bytes, timeout))
        return not self._gave_up(own)

    def weights(self, layout: object, plan: RankPlan, load: Callable[[WeightArena], T], may_load: bool) -> T:
        """Return the kept weights, or else `load` them into an arena and have them kept.

        Worlds whose `layout` is equal share one copy. Of those that start together, the first loads it while
        the others wait.
        """
        control = self._control
        generation = self._keep.weights
        signature = xxhash.xxh3_128_hexdigest(repr(layout).encode())
        name = f"weights {signature} {control.rank}"
        on_device = sum(plan.terms.get(name, 0) for name in WEIGHT_TERMS)
        arena = WeightArena(self._device, on_device, plan.offloaded_bytes)
        with ExitStack() as turn:
            if control.rank == 0:
                with suppress(OSError):  # The keeper's folder has gone, which storing will report.
                    turn.enter_context(self._keeper.lock(f"{generation}-{signature}"))
            control.agree(None)
            parcel = self._whole_set(self._fetch(generation, name))
            if parcel is not None:
                found = parcel
                weights: T = together(control, lambda: arena.restore(found.description, found.descriptors))
            elif may_load:
                weights = load(arena)
                parcel = self._new_parcel(lambda: (arena.save(weights), arena.descriptors))
            else:
                raise EngineError("the keeper no longer has the weights")
            self._store(generation, name, parcel)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # Each matrix was packed in torch's own memory, which the pools need.
        return weights

    def add_record(self, plan: MemoryPlan) -> None:
        """Give the leader's pools the memory of their record, which is attached and dropped with them."""
        if self._control.rank == 0:
            size = record_bytes(plan.limits, plan.pages, plan.host_pages, plan.host_state_slots)
            self.record = self.pools.host_bytes(size)

    def attach_cache(self, generation: int | None = None) -> None:
        """Put the kept memory behind the cache pools, or new memory if it is not all there.

        A world that has stood by is told the `generation` when it takes over.
        """
        control = self._control
        generation = self._keep.cache if generation is None else generation
        name = f"cache {control.rank}"
        parcel = self._fetch(generation, name)
        if parcel is not None and not (parcel.description == self.pools.sizes and _fence(parcel)):
            parcel.close()
            parcel = None
        if parcel := self._whole_set(parcel):
            descriptors = parcel.descriptors
            together(control, lambda: self.pools.attach(descriptors))
            self.has_old_cache = True
        else:
            parcel = self._new_parcel(lambda: (self.pools.sizes, self.pools.attach(None)))
            if self._gave_up(None if _fence(parcel) else "the cache cannot be locked"):
                return
        self._store(generation, name, parcel)

    def prepare_to_take_over(self) -> None:
        """Do ahead of need the only part of `attach_cache` that takes longer for a larger cache."""
        parcel = self._fetch(self._keep.cache, f"cache {self._control.rank}")

        def lock_host_pools() -> None:
            if parcel is not None:
                if parcel.description == self.pools.sizes:
                    self.pools.lock_host_pools(parcel.descriptors)
                parcel.close()

        together(self._control, lock_host_pools)

    def _fetch(self, generation: int, name: str) -> Parcel | None:
        def fetch() -> Parcel | None:
            with suppress(OSError):  # Storing the replacement will report it.
                if descriptors := self._keeper.fetch(generation, name):
                    return Parcel.read(*descriptors)
            return None

        return together(self._control, fetch)

    def _whole_set(self, own: Parcel | None) -> Parcel | None:
        """Return this rank's parcel if every rank has one, and if one world made them all."""
        set_ids = set(self._control.agree(own.set_id if own else None))
        if own is not None and len(set_ids) > 1:
            own.close()
            return None
        return own

    def _new_parcel(self, make: Callable[[], tuple[object, list[int]]]) -> Parcel:
        set_id = self._control.agree(secrets.token_bytes(16))[0]
        return together(self._control, lambda: Parcel.make(set_id, *make()))

    def _store(self, generation: int, name: str, parcel: Parcel) -> None:
        """Store a parcel, even one that came from the keeper, so that a keeper's successor gets it too."""
        objection = None
        try:
            self._keeper.store(generation, name, [parcel.label, *parcel.descriptors])
        except OSError as error:
            objection = f"the keeper cannot be reached: {error}"
        self._gave_up(objection)

    def _gave_up(self, own: str | None) -> bool:
        """Return whether any rank has a reason why memory cannot be kept, and log the first such reason."""
        objection = next(filter(None, self._control.agree(own)), None)
        if objection and self.is_kept:
            self.is_kept = False
            self._tell(Status(f"{NOT_KEPT}: {objection}", is_warning=True))
        return objection is not None


def _fence(cache: Parcel) -> bool:
    """Lock a cache for the rest of this process's life, and return whether that succeeded.

    The kernel frees the lock only when its holder has died. So no rank of a lost world, however long it has
    been stopped or stuck, can write to a cache that a new world is using.
    """
    try:  # A lock belongs to one opening of a file, and all the keeper's descriptors share one.
        own = os.open(f"/proc/self/fd/{cache.label}", os.O_RDONLY)
    except OSError:
        return False
    for _ in range(FENCE_TRIES):
        with suppress(OSError):
            fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(FENCE_POLL_SECONDS)
    os.close(own)
    return False
