"""Restores a replica that has shrunk to fewer ranks, or has given up, to its full size."""

import asyncio
import logging
import time
from collections.abc import Callable

from tp_engine.engine.handshake import NoRoom, Ready
from tp_engine.errors import TpEngineError
from tp_engine.frontend.replicas.replica import Leaving, Replica, State
from tp_engine.frontend.supervisor.world import World

log = logging.getLogger("tp_engine")

FIRST_PAUSE = 10  # Seconds before a try. It doubles with each, so a card that keeps failing costs little.
MAX_PAUSE = 600  # The pause is reset once the replica has been at full size for this long.
POLL_SECONDS = 1


async def grow_back(replica: Replica, succeed: Callable[[Replica, World, Ready], Replica]) -> None:
    """Keep trying to start a full-size world whenever the replica needs one, until cancelled.

    `succeed` replaces the given replica with one that runs the new world. That world starts beside the
    shrunken one, which then finishes its own streams. So no stream pauses, and none changes its numerics half
    way.
    """
    pause = FIRST_PAUSE
    while True:
        whole_since = time.monotonic()
        while not _needs_to_grow(replica):
            await asyncio.sleep(POLL_SECONDS)
        if time.monotonic() - whole_since > MAX_PAUSE:
            pause = FIRST_PAUSE
        await asyncio.sleep(pause)
        pause = min(2 * pause, MAX_PAUSE)
        if not _needs_to_grow(replica):
            continue
        try:
            world, ready = await replica.starter.start_beside(is_room_shared=replica.state.is_serving)
        except NoRoom:
            if _needs_to_grow(replica):
                log.info("a whole world will start once the shrunken one, whose memory it needs, is idle")
                replica.leave(Leaving.MAKING_ROOM)
        except (OSError, TpEngineError) as error:
            log.warning("no whole world yet, and the next try is in %g s: %s", pause, error)
        else:
            replica = succeed(replica, world, ready)


def _needs_to_grow(replica: Replica) -> bool:
    return replica.state is State.FAILED or (replica.state is State.DEGRADED and not replica.is_leaving)
