"""Tell from heartbeats and messages that a world has hung, and which rank is the cause."""

from tp_engine.front.world import Loss
from tp_engine.launch.watchdog import BEAT_SECONDS
from tp_engine.messages import FailureKind

TICK_SECONDS = BEAT_SECONDS / 2
# However short step_timeout is, a world gets these many seconds.
MIN_STEP_SECONDS = 3 * BEAT_SECONDS
MIN_SILENCE_SECONDS = 6 * BEAT_SECONDS
MIN_LOADING_SILENCE_SECONDS = 120  # A starting rank's imports can hold up its heartbeat.


class HangDetector:
    """Time is counted in ticks, not read from a clock, so a front that was itself suspended blames no one."""

    def __init__(self, size: int, step_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._seconds_without_progress = 0.0
        self._seconds_silent = [0.0] * size  # For each rank.
        self._progress = [0] * size

    def heard_leader(self) -> None:
        self._seconds_without_progress = 0

    def heard_heartbeat(self, rank: int, progress: int) -> None:
        self._seconds_silent[rank] = 0
        self._progress[rank] = progress

    def tick(self, is_ready: bool, owes_progress: bool) -> Loss | None:
        """Call it every TICK_SECONDS."""
        self._seconds_silent = [seconds + TICK_SECONDS for seconds in self._seconds_silent]
        if owes_progress:
            self._seconds_without_progress += TICK_SECONDS
        else:
            self._seconds_without_progress = 0

        min_silence = MIN_SILENCE_SECONDS if is_ready else MIN_LOADING_SILENCE_SECONDS
        is_silent = max(self._seconds_silent) > max(self._step_timeout, min_silence)
        is_stuck = self._seconds_without_progress > max(self._step_timeout, MIN_STEP_SECONDS)
        return self._blame() if is_silent or is_stuck else None

    def _blame(self) -> Loss:
        least = min(self._progress)
        furthest = max(self._progress)
        silent = [rank for rank, seconds in enumerate(self._seconds_silent) if seconds > 2 * BEAT_SECONDS]
        behind = [rank for rank, progress in enumerate(self._progress) if progress == least < furthest]
        names = ", ".join(f"rank {rank}" for rank in silent or behind)
        if silent:
            finding = f"{names} stopped answering"
        elif behind:
            finding = f"{names} lags behind the others"
        else:
            finding = "all ranks are stuck"
        cause = f"nothing came within step_timeout, {self._step_timeout:g} s: {finding}"
        return Loss(FailureKind.HANG, silent or behind, cause)
