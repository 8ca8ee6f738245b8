"""Pipeline parallelism: each stage's first rank drives that stage, as the leader drives the first."""

from typing import NamedTuple

from tp_engine.distributed.control import Control
from tp_engine.distributed.links import COMMAND_VOTE_TAG, STEP_VOTE_TAG, Links
from tp_engine.engine.adapter_slots import WriteAdapter
from tp_engine.engine.ranks import BetweenSteps, Ranks, Stop, follow, unknown_command
from tp_engine.messages import (
    Failure,
    FailureKind,
    PageMoves,
    ProfilerCommand,
    SamplingBatch,
    StepPlan,
    StepResult,
)
from tp_engine.worker.model_runner import ModelRunner


class Launch(NamedTuple):
    """Tells a stage to run a step when its hidden states arrive, and to vote without a `Collect`."""

    plan: StepPlan
    sampling: SamplingBatch  # For the last stage.


class Rest(NamedTuple):
    """Tells a stage to sleep until the next command."""


class Pipeline(Ranks):
    """All the stages, as the leader drives them. Each command is forwarded before this stage executes it."""

    def __init__(self, control: Control, runner: ModelRunner, links: Links) -> None:
        """`control` spans the first stage."""
        super().__init__(control, runner)
        self.links = links

    def launch(self, plan: StepPlan, sampling: SamplingBatch) -> bool:
        self.links.pass_on(Launch(plan, sampling))
        return super().launch(plan, sampling)

    def collect(self) -> StepResult | list[Failure]:
        outcomes: list[StepResult | list[Failure]] = [super().collect(), *self.links.votes(STEP_VOTE_TAG)]
        failures = [failure for outcome in outcomes if isinstance(outcome, list) for failure in outcome]
        # A failed stage still sends hidden states, which may be NaN. So a NaN may be only a symptom.
        causes = [failure for failure in failures if failure.kind is not FailureKind.NAN]
        return causes or failures or outcomes[-1]

    def run(self, command: BetweenSteps) -> list[Failure]:
        self.links.pass_on(command)
        own = super().run(command)
        return own + [failure for vote in self.links.votes(COMMAND_VOTE_TAG) for failure in vote]

    def rest(self) -> None:
        self.links.pass_on(Rest())
        super().rest()

    def stop(self) -> None:
        self.links.pass_on(Stop())
        super().stop()


def all_ranks(control: Control, runner: ModelRunner) -> Ranks:
    """The leader's handle on all the ranks, with or without a pipeline. `control` spans its stage."""
    links = runner.collectives.links
    return Ranks(control, runner) if links is None else Pipeline(control, runner, links)


def take_commands(control: Control, runner: ModelRunner) -> None:
    """The main loop of every rank but the leader, until it is told to stop. `control` spans its stage."""
    links = runner.collectives.links
    if links is not None and control.rank == 0:
        _drive_later_stage(Ranks(control, runner), links)
    else:
        follow(control, runner)


def _drive_later_stage(stage: Ranks, links: Links) -> None:
    """The loop of a later stage's first rank: forward each command, execute it, and vote."""
    command: object = Rest()
    while True:
        command = links.next_command(may_sleep=isinstance(command, Rest))
        links.pass_on(command)
        match command:
            case Launch(plan, sampling):
                stage.launch(plan, sampling)
                links.vote(stage.collect(), STEP_VOTE_TAG)
            case PageMoves() | ProfilerCommand() | WriteAdapter():
                links.vote(stage.run(command), COMMAND_VOTE_TAG)
            case Rest():
                stage.rest()
            case Stop():
                stage.stop()
                return
            case _:
                raise unknown_command(command)
