"""The spare: a world that sleeps until it replaces a lost one.

It has done its imports. Where memory is kept, it also stands by: it has mapped the weights, connected its
ranks and captured its graphs, and lacks only the cache.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from tp_engine.config import EngineOptions
from tp_engine.engine.handshake import Preload
from tp_engine.errors import TpEngineError
from tp_engine.frontend.supervisor.launched_world import LaunchedWorld
from tp_engine.frontend.supervisor.world import World, WorldLost
from tp_engine.launch.launcher import Launcher

log = logging.getLogger("tp_engine")

# Seconds between a world's start and the spare's, so that the streams which waited for that world come first.
FIRST_PAUSE = 1
MAX_PAUSE = 300  # The pause doubles with each spare that fails.
MAX_FAILED_LOADS = 3  # In a row. A GPU that admits only one process fails every one.


Load = Callable[[World], Awaitable[object]]  # Makes a world stand by, or raises.


class Spare:
    """Keeps at most one spare world, for as long as `keep` runs.

    It belongs to one replica if memory is kept, and otherwise to all the replicas of a host.
    """

    def __init__(self) -> None:
        self._asleep: World | None = None
        self._was_taken = asyncio.Event()
        self._starting_worlds = 0
        self._load: Load | None = None
        self._may_load = asyncio.Event()  # It is set while there is a `_load`.
        self._failed_loads = 0  # In a row.
        self._loading: asyncio.Future[object] | None = None
        self._life: asyncio.Task[bool] | None = None  # Of the current spare, from its launch to its end.
        self._has_weights = False  # Whether the current spare has begun to map them.

    @property
    def is_ready(self) -> bool:
        return self._asleep is not None and not self._asleep.is_lost.is_set()

    @property
    def stands_by(self) -> bool:
        return self.is_ready and self._has_weights

    async def take(self) -> World | None:
        """Hand over the spare world, or return None if none is asleep and healthy.

        A spare that is still importing is not taken. It imports at a low priority, which only root could
        raise. One that is loading is waited for, since a new world would have to do the same and more.
        """
        if self._loading is not None:
            await asyncio.wait([self._loading])
        world = self._asleep
        if world is None or not self.is_ready:
            return None
        if not world.seems_sound():
            log.warning("the spare world is not answering, so a new world starts instead")
            return None
        world.is_asleep = False
        self._asleep = None
        self._has_weights = False
        self._was_taken.set()
        return world

    def stand_by(self, load: Load) -> None:
        """Have this spare, and each later one, `load` the model ahead of need."""
        self._load = load
        self._failed_loads = 0
        self._may_load.set()

    async def stand_down(self) -> None:
        """Undo `stand_by`, and end any spare that has mapped the weights, so that they are freed."""
        self._stop_loading()
        if self._life is not None and self._has_weights:
            self._life.cancel()
            await asyncio.wait([self._life])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Launch no spare within this context, so that it does not compete with a world that is starting."""
        self._starting_worlds += 1
        try:
            yield
        finally:
            self._starting_worlds -= 1

    async def keep(self, size: int, launcher: Launcher, options: EngineOptions, preload: Preload) -> None:
        """Start a spare whenever there is none, until cancelled."""
        pause = FIRST_PAUSE
        while True:
            await self._wait_for_calm(pause)
            self._was_taken.clear()
            world = LaunchedWorld(size, launcher, options, is_spare=True)
            life = self._life = asyncio.create_task(self._live(world, preload))
            try:
                await asyncio.wait([life])
            finally:
                if life.cancel():  # The engine is closing.
                    await asyncio.wait([life])
            has_failed = not life.cancelled() and not life.result()
            pause = min(2 * pause, MAX_PAUSE) if has_failed else FIRST_PAUSE

    async def _live(self, world: World, preload: Preload) -> bool:
        """Run one spare until it is taken or has ended, and return whether it was ever ready."""
        was_ready = False
        self._has_weights = False
        try:
            await _put_to_sleep(world, preload)
            while self._load is None and not self._was_taken.is_set():
                was_ready = True
                await self._offer(world, self._may_load)
            if self._load is not None and not self._was_taken.is_set():
                await self._load_ahead(world, self._load)
                was_ready = True
                await self._offer(world)
        except OSError as error:
            log.warning("the spare world could not be launched: %s", error)
        except WorldLost:
            self._asleep = None
            log.warning("the spare world has ended: %s", (await world.why_lost()).cause)
        except TpEngineError as error:
            log.warning("the spare world could not load the model ahead of need: %s", error)
            self._failed_loads += 1
            if self._failed_loads == MAX_FAILED_LOADS:
                log.warning("the next spare world will load the model only after a rank is lost")
                self._stop_loading()
        finally:
            self._asleep = None
            if not self._was_taken.is_set():
                await asyncio.shield(world.end())
        return was_ready

    async def _load_ahead(self, world: World, load: Load) -> None:
        self._asleep = None
        self._has_weights = True
        world.is_asleep = False
        loading = self._loading = asyncio.Future()
        try:
            await load(world)
        finally:
            self._loading = None
            loading.set_result(None)  # `take` goes on only after the world has been offered.
        world.stands_by = True
        self._failed_loads = 0

    def _stop_loading(self) -> None:
        self._load = None
        self._may_load.clear()

    async def _wait_for_calm(self, seconds: float) -> None:
        """Sleep for `seconds`, again and again until no world was starting either before or after."""
        while True:
            was_calm = not self._starting_worlds
            await asyncio.sleep(seconds)
            if was_calm and not self._starting_worlds:
                return

    async def _offer(self, world: World, *others: asyncio.Event) -> None:
        """Offer the world to `take` until it is taken or another event comes. Raises WorldLost if it ends."""
        self._asleep = world
        world.is_asleep = True
        log.info("a spare world is ready")
        waits = [asyncio.create_task(event.wait()) for event in (self._was_taken, world.is_lost, *others)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        if world.is_lost.is_set() and not self._was_taken.is_set():
            raise WorldLost


async def _put_to_sleep(world: World, preload: Preload) -> None:
    await world.launch()
    await world.connected()
    world.send(preload)
    await world.receive()
