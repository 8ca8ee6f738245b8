"""The commands that every rank executes: the leader's side of each (like vLLM's executor), and the followers'
loop.
"""

from typing import NamedTuple

from tp_engine.distributed.control import Control
from tp_engine.engine.adapter_slots import WriteAdapter, write_adapter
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
    """Tells a rank to sample for the latest step, which paused after its forward."""


class Collect(NamedTuple):
    """Tells a rank to wait for the oldest launched step, and to vote on it."""


class Stop(NamedTuple):
    """Tells a rank to leave its loop, because the front is done with this engine."""


BetweenSteps = PageMoves | ProfilerCommand | WriteAdapter


def run_between_steps(command: BetweenSteps, runner: ModelRunner) -> Failure | None:
    """Execute a page copy, a profiler command or an adapter's load on this rank, and return any failure.

    These commands run no collective, so a rank that fails leaves no other waiting.
    """
    try:
        if isinstance(command, ProfilerCommand):
            runner.profiler.run(command)
        elif isinstance(command, WriteAdapter):
            write_adapter(command, runner.context)
        else:
            runner.cache.move([move for move in command.moves if not move.is_state])
            runner.states.move([move for move in command.moves if move.is_state])
    except Exception as error:
        return failure_of(error, runner.rank)
    return None


def follow(control: Control, runner: ModelRunner) -> None:
    """A follower's main loop: execute the leader's commands until it sends `Stop`."""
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
            case PageMoves() | ProfilerCommand() | WriteAdapter():
                control.vote(run_between_steps(command, runner))
            case _:
                raise unknown_command(command)


def unknown_command(command: object) -> RuntimeError:
    """The error that ends a rank on an unknown command, whose sender would otherwise wait for ever."""
    return RuntimeError(f"this rank does not know the command {type(command).__name__}")


class Ranks:
    """The tensor-parallel ranks of one stage, as its first rank drives them.

    Each command is broadcast before that rank does its own part.
    """

    def __init__(self, control: Control, runner: ModelRunner) -> None:
        self.control = control
        self.runner = runner

    def launch(self, plan: StepPlan, sampling: SamplingBatch) -> bool:
        """Start a step on every rank, and return whether it is replayed from a graph."""
        if self.runner.shard.tp_size > 1 and sampling.is_plain:
            plan.plain_settings = sampling.settings
        self.control.send(plan)
        return self.runner.launch(plan, sampling)

    def sample(self, sampling: SamplingBatch) -> None:
        """Sample for the latest step, which `samples_later`.

        An abandoned step may be collected without this.
        """
        self.control.send(SampleNow())
        self.runner.sample(sampling)

    def collect(self) -> StepResult | list[Failure]:
        """Wait for the oldest launched step, and return its result or the ranks' failures."""
        self.control.send(Collect())
        outcome = self.runner.collect()
        followers_failures = self._failures(own=None)
        if not isinstance(outcome, Failure):
            return followers_failures or outcome
        if followers_failures and outcome.kind is FailureKind.NAN:
            # A follower that failed still joins the all-reduces, with garbage. So the NaN is only a symptom.
            return followers_failures
        return [outcome, *followers_failures]

    def run(self, command: BetweenSteps) -> list[Failure]:
        """Execute a command between steps on every rank, and return any failures."""
        self.control.send(command)
        return self._failures(own=run_between_steps(command, self.runner))

    def rest(self) -> None:
        """Let the followers sleep until the next command."""
        self.control.rest()

    def stop(self) -> None:
        self.control.send(Stop())

    def _failures(self, own: Failure | None) -> list[Failure]:
        return [vote for vote in self.control.vote(own) if vote is not None]
