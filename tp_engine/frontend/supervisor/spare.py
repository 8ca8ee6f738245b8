"""The warm spare: a world that has done its imports and sleeps until it replaces a lost one.

It holds no device memory.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tp_engine.config import EngineOptions
from tp_engine.engine.handshake import Preload
from tp_engine.frontend.supervisor.launched_world import LaunchedWorld
from tp_engine.frontend.supervisor.world import World, WorldLost
from tp_engine.launch.launcher import Launcher

log = logging.getLogger("tp_engine")

# Seconds between a world's start and the spare's, so that the streams which waited for that world come first.
FIRST_PAUSE = 1
MAX_PAUSE = 300  # The pause doubles with each spare that fails.


class Spare:
    """Keeps at most one spare world for the replicas of one host, for as long as `keep` runs."""

    def __init__(self) -> None:
        self._asleep: World | None = None
        self._was_taken = asyncio.Event()
        self._starting_worlds = 0

    @property
    def is_ready(self) -> bool:
        return self._asleep is not None and not self._asleep.is_lost.is_set()

    def take(self) -> World | None:
        """Hand over the spare world, or return None if none is asleep and healthy.

        A spare that is still importing is not taken. It imports at a low priority, which only root could
        raise.
        """
        world = self._asleep
        if world is None or not self.is_ready:
            return None
        if not world.seems_sound():
            log.warning("the spare world is not answering, so a new world starts instead")
            return None
        world.is_asleep = False
        self._asleep = None
        self._was_taken.set()
        return world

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
            try:
                await _put_to_sleep(world, preload)
                pause = FIRST_PAUSE
                await self._offer(world)
            except OSError as error:
                pause = min(2 * pause, MAX_PAUSE)
                log.warning("the spare world could not be launched: %s", error)
            except WorldLost:
                pause = min(2 * pause, MAX_PAUSE)
                log.warning("the spare world has ended: %s", (await world.why_lost()).cause)
            finally:
                self._asleep = None
                if not self._was_taken.is_set():
                    await asyncio.shield(world.end())

    async def _wait_for_calm(self, seconds: float) -> None:
        """Sleep for `seconds`, again and again until no world was starting either before or after."""
        while True:
            was_calm = not self._starting_worlds
            await asyncio.sleep(seconds)
            if was_calm and not self._starting_worlds:
                return

    async def _offer(self, world: World) -> None:
        """Offer the world to `take`, and return once it is taken. Raises WorldLost if it ends first."""
        self._asleep = world
        world.is_asleep = True
        log.info("a spare world is ready")
        waits = [asyncio.create_task(event.wait()) for event in (self._was_taken, world.is_lost)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        if not self._was_taken.is_set():
            raise WorldLost


async def _put_to_sleep(world: World, preload: Preload) -> None:
    await world.launch()
    await world.connected()
    world.send(preload)
    await world.receive()
