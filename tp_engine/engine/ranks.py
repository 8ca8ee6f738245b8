"""The commands that every rank carries out: the leader's side of each, and the follower's loop."""

from typing import NamedTuple

from tp_engine.distributed.control import Control
from tp_engine.messages import (
    Failure,
    FailureKind,
    PageMoves,
    ProfilerCommand,
    SamplingBatch,
    StepPlan,
    StepResult,
)
from tp_engine.worker.model_runner import ModelRunner, failure_of


class SampleNow(NamedTuple):
    """Finish the latest step, which stopped after its forward."""


class Collect(NamedTuple):
    """Vote on the oldest launched step."""


class Stop(NamedTuple):
    """The front is done with this engine."""


def run_between_steps(command: PageMoves | ProfilerCommand, runner: ModelRunner) -> Failure | None:
    """These commands run no collective, so a rank that fails leaves no one waiting."""
    try:
        if isinstance(command, ProfilerCommand):
            runner.profiler.run(command)
        else:
            runner.cache.move([move for move in command.moves if not move.is_state])
            runner.states.move([move for move in command.moves if move.is_state])
    except Exception as error:
        return failure_of(error, runner.rank)
    return None


def follow(control: Control, runner: ModelRunner) -> None:
    """Do what the leader says, until it says to stop."""
    while True:
        command = control.receive()
        match command:
            case StepPlan():
                runner.launch(command)
            case SampleNow():
                runner.sample()
            case Collect():
                outcome = runner.collect()
                control.vote(outcome if isinstance(outcome, Failure) else None)
            case Stop():
                return
            case PageMoves() | ProfilerCommand():
                control.vote(run_between_steps(command, runner))
            case _:
                raise unknown_command(command)


def unknown_command(command: object) -> RuntimeError:
    """The error that ends a rank. If it went on, the sender would wait for its answer for ever."""
    return RuntimeError(f"this rank does not know the command {type(command).__name__}")


class Ranks:
    """A stage's ranks, as its first drives them. Each command goes out before that rank does its own part."""

    def __init__(self, control: Control, runner: ModelRunner) -> None:
        self.control = control
        self.runner = runner

    def launch(self, plan: StepPlan, sampling: SamplingBatch) -> bool:
        """Start a step, and say whether a graph replays it."""
        if self.runner.shard.tp_size > 1 and sampling.is_plain:
            plan.plain_settings = sampling.settings
        self.control.send(plan)
        return self.runner.launch(plan, sampling)

    def sample(self, sampling: SamplingBatch) -> None:
        """Finish the latest step, which `samples_later`. One that is abandoned may be collected without."""
        self.control.send(SampleNow())
        self.runner.sample(sampling)

    def collect(self) -> StepResult | list[Failure]:
        """The oldest launched step's result, or the votes against it."""
        self.control.send(Collect())
        outcome = self.runner.collect()
        followers_failures = self._failures(own=None)
        if not isinstance(outcome, Failure):
            return followers_failures or outcome
        if followers_failures and outcome.kind is FailureKind.NAN:
            # What a failed follower drained into the sums may well be NaN. That is not the cause.
            return followers_failures
        return [outcome, *followers_failures]

    def run(self, command: PageMoves | ProfilerCommand) -> list[Failure]:
        self.control.send(command)
        return self._failures(own=run_between_steps(command, self.runner))

    def rest(self) -> None:
        """Let the others sleep until the next command."""
        self.control.rest()

    def stop(self) -> None:
        self.control.send(Stop())

    def _failures(self, own: Failure | None) -> list[Failure]:
        return [vote for vote in self.control.vote(own) if vote is not None]
