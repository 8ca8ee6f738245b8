"""The leader's side of a profile: it starts the ranks' profilers, counts steps, and stops them."""

from pathlib import Path

from tp_engine.config import EngineOptions
from tp_engine.engine.ranks import Ranks
from tp_engine.messages import ProfilerAction, ProfilerCommand, Stats


class Profile:
    """One profile, from `start_profile` until `stop_profile`. It ends itself after `profiler_max_steps`."""

    def __init__(self, ranks: Ranks, stats: Stats, options: EngineOptions, stem: Path) -> None:
        """Each rank's trace is named after `stem`."""
        self.error: str | None = None
        self._ranks = ranks
        self._stats = stats
        self._stem = stem
        self._starts_after = stats.steps + options.profiler_delay_steps
        self._max_steps = options.profiler_max_steps
        self._started_at: int | None = None  # The step count at which profiling began.
        self._has_ended = False
        self.follow_steps()

    def follow_steps(self) -> None:
        """Start or stop the profilers if the step count calls for it. Call it between steps."""
        steps = self._stats.steps
        if self._started_at is not None:
            if steps >= self._started_at + self._max_steps:
                self.end()
        elif steps >= self._starts_after:
            self._started_at = steps
            self._tell_ranks(ProfilerAction.START)
            if self.error:
                self._has_ended = True
                self._tell_ranks(ProfilerAction.DISCARD)

    def end(self) -> None:
        """Stop the profilers and save their traces, or set `error` if they never started."""
        if self._started_at is None:
            self.error = "there were fewer steps than profiler_delay_steps"
        elif not self._has_ended:
            self._has_ended = True
            self._tell_ranks(ProfilerAction.SAVE)

    def _tell_ranks(self, action: ProfilerAction) -> None:
        """Send an action to every rank's profiler.

        A failure is kept in `error`, and does not affect serving.
        """
        failures = self._ranks.run(ProfilerCommand(action, self._stem))
        if failures and not self.error:
            self.error = f"on rank {failures[0].rank}, {failures[0].cause}"
