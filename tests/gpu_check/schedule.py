"""How the stages of `make gpu-check` share its time limit.

The candidates, their ranking and the headline rows come first. Nothing else may take the time that the last
two need, and only the candidates may take the shares of `recovery` and `speculation`.
"""

from dataclasses import dataclass

from tp_engine.benchmarks.compare import gpu_suite

SPEED_MARGIN = 20  # Seconds for the suite's imports and its report.
SUITE_SECONDS = 15  # For its measurement of the card, and for ending its last engine.
# The stages that need the card to themselves, in their order, with an estimate of their seconds on an H100.
SHARES = {
    "candidates": 60,  # Their ranking.
    "speed": sum(race.seconds for race in gpu_suite.HEADLINES) + SUITE_SECONDS + SPEED_MARGIN,
    "recovery": 50,
    "speculation": 50,
    "memory": 30,
    "profile": 90,
}
ESSENTIAL = ("candidates", "speed")
RESERVED = (*ESSENTIAL, "recovery", "speculation")  # The others get only time that is left over.


@dataclass(frozen=True)
class Schedule:
    """The deadlines of one run's stages, in seconds from its start."""

    time_limit: float
    stages: tuple[str, ...]

    @property
    def candidates_end(self):
        return self._leaving(ESSENTIAL)

    @property
    def checks_end(self):
        """When the other checks that run side by side must end."""
        return self._leaving(RESERVED)

    def end_of(self, stage, now):
        """When a stage that has the card to itself, and starts now, must end.

        It gets its own share if that much is left, and any time that the stages after it do not need. Only
        the headline rows' share is ever kept from it. `speed` fills any time, so it leaves every later share.
        """
        later = list(SHARES)[list(SHARES).index(stage) + 1 :]
        kept = later if stage == "speed" else [name for name in later if name in RESERVED]
        wanted = max(now + SHARES[stage], self._leaving(kept, least=0))
        return min(wanted, self._leaving([name for name in later if name in ESSENTIAL]))

    def _leaving(self, stages, least=0.25):
        """The time from which these stages' shares remain, but no earlier than `least` of the limit."""
        shares = sum(SHARES[name] for name in stages if name in self.stages)
        return max(self.time_limit - shares, least * self.time_limit)
