"""Launches, loads and ends the worlds of one replica, each with the same settings as the first."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tp_engine.checkpoints.fingerprints import changed_files
from tp_engine.config import EngineOptions, Fault
from tp_engine.declarations.model import ModelSpec
from tp_engine.engine.handshake import (
    Fatal,
    Keep,
    PeerAccessError,
    Ready,
    Seat,
    Settled,
    Start,
    Status,
    TakeOver,
)
from tp_engine.errors import EngineError
from tp_engine.frontend.supervisor.hang_detector import timeout_in_ticks
from tp_engine.frontend.supervisor.keeper import Keeper
from tp_engine.frontend.supervisor.launched_world import LaunchedWorld
from tp_engine.frontend.supervisor.restart_policy import Trust, start_limit
from tp_engine.frontend.supervisor.spare import Spare
from tp_engine.frontend.supervisor.world import ExternalWorld, Loss, World, WorldLost
from tp_engine.launch.launcher import Launcher
from tp_engine.messages import Stats
from tp_engine.planner.spare import has_standby_room

log = logging.getLogger("tp_engine")


class WeightsChanged(EngineError):
    """A new world has loaded weight files that differ from those of the engine's first world."""


class WorldStarter:
    """Starts the worlds of one replica, and makes sure that none outlives `close`.

    With no launcher, the ranks are the user's and cannot be replaced.
    """

    def __init__(
        self,
        options: EngineOptions,
        size: int,
        *,
        number: int,
        seat: Seat,
        launcher: Launcher | None,
        spare: Spare,
        digests: dict[Path, str],
        keeper: Keeper | None = None,
    ) -> None:
        """`digests` holds the hashes of the weight files.

        All replicas share it, and the first one ready fills it. Without a `keeper`, a world's memory ends
        with it.
        """
        self.options = options
        self.size = size  # The number of ranks in a full-size world.
        self.number = number
        self._seat = seat
        self._launcher = launcher
        self._spare = spare
        self._digests = digests
        self._keeper = keeper
        self._settled: Settled | None = None  # While the keeper has this replica's memory.
        self._start: Start | None = None  # For every world after the first.
        self._room_needed = 0
        self._start_limit: float | None = None  # Seconds. The first world has none, since the user sees it.
        self._worlds: set[World] = set()
        self._endings: set[asyncio.Task[None]] = set()

    @property
    def can_restart(self) -> bool:
        return self._launcher is not None

    @property
    def has_standby(self) -> bool:
        """Whether a spare world is ready to take over the kept memory."""
        return self._spare.stands_by

    async def launch(self, size: int) -> World:
        """Return the spare world if it is ready and of this size, or else launch new ranks."""
        world = await self._spare.take() if size == self.size else None
        if world is not None:
            self._worlds.add(world)
            return world
        world = LaunchedWorld(size, self._launcher, self.options) if self._launcher else ExternalWorld(size)
        self._worlds.add(world)
        try:
            await world.launch()
        except OSError:
            await self.end(world)
            raise
        return world

    async def load_first(self, world: World, start: Start) -> tuple[World, Ready]:
        """Load the model in the replica's first world, and remember its settings for later ones.

        If GPU peer access fails, the ranks are started again without it, so the returned world may be a new
        one.
        """
        options = _with_faults(start.options, lambda fault: fault.applies_to(self.number))
        options.spare_world = options.spare_world and self.can_restart
        keep = self._new_lease()
        options.keep_memory = keep is not None
        start = replace(start, options=options, seat=self._seat, keep=keep)
        began_at = time.monotonic()
        try:
            ready = await self._load(world, start)
        except PeerAccessError as error:
            if not self.can_restart:
                raise
            log.warning("%s Starting the ranks again with that set.", error)
            await self.end(world)  # NCCL reads its settings once in a process.
            start = replace(start, without_peer_access=True)
            world, ready = await self._launch_and_load(self.size, start)
        self._start_limit = start_limit(time.monotonic() - began_at, self.options.step_timeout)
        self._start = _for_later_worlds(start, ready)
        # A default pool on a CPU takes half of the memory that is left.
        self._room_needed = max(min(it.budget, it.total + it.terms["KV pool"]) for it in ready.plan.ranks)
        await self._note_memory(start.keep, ready)
        if not ready.is_kept:  # This machine cannot do it, and the log has said so.
            self._keeper = None
        return world, ready

    async def start(
        self, size: int, stats: Stats, avoid: frozenset[str], trust: Trust
    ) -> tuple[World, Ready]:
        """Launch and load a world to replace one that has ended, without using the GPUs in `avoid`.

        Only a world of the full size keeps its memory, or takes over what `trust` allows.
        """
        assert self._start is not None
        start = replace(self._start, stats=stats, avoid=avoid)
        if size != self.size:
            return await self._launch_and_load(size, start)
        keep = await self._memory_for(trust)
        world, ready = await self._launch_and_load(size, replace(start, keep=keep, settled=self._settled))
        if self._settled is not None:
            found = (
                "the weights and the KV cache"
                if ready.has_old_cache
                else "the weights, with an empty KV cache"
            )
            log.info("the new world has taken over %s", found)
        await self._note_memory(keep, ready)
        return world, ready

    async def start_afresh(self, spec: ModelSpec, stats: Stats) -> tuple[World, Ready]:
        """Launch and load a full-size world from the files of `spec`, which all later worlds then run."""
        assert self._start is not None
        self._start = replace(self._start, spec=spec)
        return await self.start(self.size, stats, frozenset(), Trust.NOTHING)

    async def forget_memory(self) -> None:
        """Free this replica's kept memory, once no world of its own is using it."""
        if self._keeper is not None:
            self._settled = None
            self._keeper.release(self.number)
            await self._spare.stand_down()

    async def start_beside(self, is_room_shared: bool) -> tuple[World, Ready]:
        """Launch and load a full-size world, while a shrunken one may still be serving.

        With `is_room_shared`, this raises NoRoom if the ranks have their devices but too little free memory.
        """
        assert self._start is not None
        # Its steps count from 0 again, and a fault at a numbered step happens once in a job.
        options = _with_faults(self._start.options, lambda fault: fault.step is None)
        start = replace(self._start, options=options, stats=Stats())
        needs = self._room_needed if is_room_shared else 0
        keep = await self._memory_for(Trust.NOTHING)
        world, ready = await self._launch_and_load(self.size, replace(start, needs=needs, keep=keep))
        self._start = start
        await self._note_memory(keep, ready)
        return world, ready

    async def end_lost_world(self, world: World, on_cause: Callable[[Loss], None]) -> asyncio.Future[Loss]:
        """End a lost world, and return once it has freed its memory.

        The cause may take longer to learn, so it is returned as a future and also passed to `on_cause`.
        """
        cause: asyncio.Future[Loss] = asyncio.Future()

        async def explain_then_end() -> None:
            try:
                cause.set_result(await world.why_lost())
                on_cause(cause.result())
            finally:
                await world.end()

        ending = self._hand_over(world, explain_then_end())
        if not await world.kill_survivors():
            await asyncio.shield(ending)
        return cause

    async def end(self, world: World) -> None:
        await asyncio.shield(self._hand_over(world, world.end()))

    async def close(self) -> None:
        for world in list(self._worlds):
            self._hand_over(world, world.end())
        if self._endings:
            await asyncio.wait(self._endings)

    def _new_lease(self) -> Keep | None:
        return self._keeper.lease(self.number) if self._keeper else None

    async def _memory_for(self, trust: Trust) -> Keep | None:
        """Let go of whatever is not trusted, and name the memory for the next world."""
        keeper = self._keeper
        if keeper is None or self._settled is None or trust is Trust.NOTHING:
            if self._settled is not None:
                log.warning(
                    "worlds keep failing with the kept weights, so they are loaded from the files again"
                )
            await self.forget_memory()
            return self._new_lease()
        if trust is Trust.WEIGHTS:
            log.warning("a second world has failed with the kept KV cache, so it is dropped")
            return keeper.with_new_cache(self.number)
        return keeper.lease_of(self.number)

    async def _note_memory(self, keep: Keep | None, ready: Ready) -> None:
        """Remember what a full-size world has given the keeper, and have the spare map the same weights."""
        if keep is None or self._keeper is None or keep != self._keeper.lease_of(self.number):
            return
        if not ready.is_kept:
            await self.forget_memory()
            return
        assert self._start is not None
        self._settled = Settled(ready.plan, ready.has_graphs)
        if has_standby_room(ready.plan, on_cpu="cpu" in ready.devices):
            start = replace(self._start, keep=keep, settled=self._settled, stands_by=True)
            self._spare.stand_by(lambda world: self._load(world, start))

    def _hand_over(self, world: World, ending: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a world's `ending` as a task of its own, so that a cancellation leaves no ranks behind."""
        self._worlds.remove(world)
        task = asyncio.create_task(ending)
        self._endings.add(task)
        task.add_done_callback(self._endings.discard)
        return task

    async def _launch_and_load(self, size: int, start: Start) -> tuple[World, Ready]:
        with self._spare.paused():
            world = await self.launch(size)
            try:
                return world, await self._load(world, start)
            except Exception:
                await self.end(world)  # The next try needs its memory.
                if start.keep and not start.settled:  # It may have given the keeper some.
                    await self.forget_memory()
                raise

    async def _load(self, world: World, start: Start) -> Ready:
        try:
            async with timeout_in_ticks(self._start_limit):
                await world.connected()
                if world.stands_by:
                    assert start.keep is not None
                    world.send(TakeOver(start.stats, start.keep.cache))
                else:
                    world.send(start)
                while isinstance(message := await world.receive(), Status):
                    usual = logging.DEBUG if self.number or start.stands_by else logging.INFO
                    log.log(logging.WARNING if message.is_warning else usual, "%s", message.text)
        except TimeoutError:
            raise EngineError(f"The ranks were not ready after {self._start_limit:.0f} s.") from None
        except WorldLost:
            loss = await world.why_lost()
            raise EngineError(f"The ranks could not start: {loss.cause}") from None
        if isinstance(message, Fatal):
            raise message.error
        assert isinstance(message, Ready)
        self._check_same_weights(message)
        if self._start is not None:
            self._start.verdicts.update(message.verdicts)
        return message

    def _check_same_weights(self, ready: Ready) -> None:
        if not self._digests:
            self._digests.update(ready.digests)
        elif changed := changed_files(self._digests, ready.digests):
            raise WeightsChanged(
                f"{changed[0]} has changed since this job loaded it. Open requests cannot "
                "go on with other weights. Start the job again, and keep a new model in a folder of its own."
            )


def _for_later_worlds(first: Start, ready: Ready) -> Start:
    """Return the Start message for later worlds, pinned to what the first world chose."""
    gpus = [device for device in ready.devices if device != "cpu"]
    # With `auto`, ranks whose GPUs have failed would go on at a CPU's speed, and say that all is well.
    options = dataclasses.replace(first.options, device="cuda" if gpus else "cpu")
    options.spare_world = False  # The first world has settled that.
    seat = first.seat
    if seat.count > 1:
        seat = replace(seat, gpus=frozenset(gpus), memory=sum(rank.budget for rank in ready.plan.ranks))
    may_share = len(set(gpus)) < len(gpus)
    return replace(
        first, options=options, seat=seat, keep=None, may_share=may_share, verdicts=dict(ready.verdicts)
    )


def _with_faults(options: EngineOptions, keep: Callable[[Fault], bool]) -> EngineOptions:
    """Return a copy of the options with only the injected faults that `keep` accepts."""
    specs = [spec for spec, fault in zip(options.inject_fault, options.faults, strict=True) if keep(fault)]
    return dataclasses.replace(options, inject_fault=specs)
