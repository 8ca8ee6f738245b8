"""The frontend's side of profiling: it tells each leader to start and stop, and names the traces."""

import asyncio
import logging
import re
import secrets
import time
from pathlib import Path

from tp_engine.config import EngineOptions
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.replicas.replica import Replica
from tp_engine.messages import StartProfile, StopProfile, trace_path

log = logging.getLogger("tp_engine")
PREFIX = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class Profiles:
    """Runs one profile at a time, on the supervisor's event loop."""

    def __init__(self, options: EngineOptions) -> None:
        self._folder = Path(options.profiler_dir).expanduser().absolute() if options.profiler_dir else None
        self._has_replicas = options.dp_size > 1
        self._traces: dict[Replica, list[Path]] = {}  # The trace paths of the running profile.
        self._lock = asyncio.Lock()

    async def start(self, replicas: list[Replica], prefix: str | None) -> None:
        """Profile the replicas that are serving now."""
        if self._folder is None:
            raise InputError("Profiling is off. Start the engine with profiler_dir, a folder for the traces.")
        if prefix is not None and not (isinstance(prefix, str) and PREFIX.fullmatch(prefix)):
            raise InputError(
                "profile_prefix must be up to 100 letters, digits, dots, dashes and underscores."
            )
        # The random part keeps a trace from ever replacing another.
        name = f"{prefix or 'tp-engine'}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        async with self._lock:
            if self._traces:
                raise InputError("A profile has been started already. Call stop_profile first.")
            starts = []
            for replica in replicas:
                if replica.state.is_serving and not replica.is_retiring:
                    own_name = f"{name}-replica{replica.starter.number}" if self._has_replicas else name
                    stem = self._folder / own_name
                    self._traces[replica] = [trace_path(stem, rank) for rank in range(replica.world_size)]
                    starts.append(replica.ask_profiler(StartProfile(stem)))
            if not starts:
                raise EngineError("The profile could not start: no replica is serving now.")
            if error := next(filter(None, await asyncio.gather(*starts)), None):
                await self._stop_each()
                raise EngineError(f"The profile could not start: {error}.")

    async def stop(self) -> list[Path]:
        """Wait until every rank has written its trace, and return their paths."""
        async with self._lock:
            if not self._traces:
                raise InputError("No profile has been started. Call start_profile first.")
            traces = [path for paths in self._traces.values() for path in paths]
            if error := await self._stop_each():
                raise EngineError(f"The profile is incomplete: {error}.")
        log.info("wrote %s", ", ".join(map(str, traces)))
        return traces

    async def _stop_each(self) -> str | None:
        """Stop the profiler in every replica, and return the first error, if any."""
        stops = [replica.ask_profiler(StopProfile()) for replica in self._traces]
        self._traces = {}
        return next(filter(None, await asyncio.gather(*stops)), None)
