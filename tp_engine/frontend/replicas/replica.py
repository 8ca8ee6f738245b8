"""The life cycle of one data-parallel replica: serve until its world is lost, find the cause, and restart."""

import asyncio
import logging
import time
from enum import Enum, StrEnum, auto
from functools import partial
from typing import TYPE_CHECKING, Protocol

from tp_engine.declarations.adapters import Adapter
from tp_engine.engine.handshake import Fatal, Ready
from tp_engine.engine.recovery import Action
from tp_engine.errors import EngineError, TpEngineError
from tp_engine.frontend.replicas.open_requests import Bundle, OpenRequests
from tp_engine.frontend.stats_logger import ReplicaStatsLogger
from tp_engine.frontend.supervisor.restart_policy import Attempt, RestartPolicy, Trust
from tp_engine.frontend.supervisor.suspects import Blame, KnownCulprits
from tp_engine.frontend.supervisor.world import Loss, World, WorldLost
from tp_engine.frontend.supervisor.world_starter import WeightsChanged, WorldStarter
from tp_engine.messages import (
    AdapterAnswer,
    Began,
    FailureKind,
    LoadAdapter,
    ProfilerAnswer,
    Progress,
    Request,
    StartProfile,
    StopProfile,
    Withdrawn,
)
from tp_engine.planner.plan import MemoryPlan

if TYPE_CHECKING:
    from tp_engine.frontend.replicas.kv_events import KvEventPublisher

log = logging.getLogger("tp_engine")
PROFILE_LOST = "the ranks that held it were lost"


class State(StrEnum):
    """The state of a replica, or of the whole engine as /health reports it."""

    STARTING = "starting"
    READY = "ready"
    RECOVERING = "recovering"
    DEGRADED = "degraded"  # Serving on fewer ranks than at first.
    SLEEPING = "sleeping"  # It has no ranks, because it was put to sleep or is loading new weights.
    FAILED = "failed"
    CLOSED = "closed"

    @property
    def is_serving(self) -> bool:
        return self in (State.READY, State.DEGRADED)


class Leaving(Enum):
    """The reason why a healthy world is to end once it has finished its requests."""

    RETIRING = auto()  # Another replica has taken this one's place.
    MAKING_ROOM = auto()  # A full-size world needs its memory.


class Owner(Protocol):
    """The supervisor, as a replica sees it."""

    culprits: KnownCulprits
    publishers: dict[int, "KvEventPublisher"]  # By the replica's number, if KV events are published.
    written_adapters: dict[int, Adapter]  # By slot. Each new world needs them before any request.

    def tokenizer_json(self) -> str: ...

    def on_change(self) -> None:
        """Called when a replica starts or stops taking requests, or holds some that it cannot run."""

    def on_progress(self, replica: "Replica") -> None:
        """Called after each committed step, and when a world starts to serve."""

    def on_withdrawn(self, bundles: list[Bundle]) -> None:
        """Called with the bundles that the leader has given back for another replica to run."""


class Replica:
    """One copy of the model: its current world, its open requests and its restart policy.

    It has at most one world at a time.
    """

    def __init__(self, starter: WorldStarter, stats_logger: ReplicaStatsLogger, owner: Owner) -> None:
        self.starter = starter
        self.stats_logger = stats_logger
        self.state = State.STARTING
        self._policy = RestartPolicy(starter.options.on_rank_loss if starter.can_restart else "exit")
        self.requests = OpenRequests(starter.options, self._policy, owner.tokenizer_json)
        self._owner = owner
        self._world: World | None = None  # While it serves.
        self._ready: Ready | None = None  # The latest world's Ready message.
        self._avoid: frozenset[str] = frozenset()  # The GPUs of the ranks dropped when shrinking.
        self._leaving: Leaving | None = None
        self._has_left = False
        self._has_failed_to_start = False
        # Whether a spare is about to go on with the lost world's cache, so that its requests should wait.
        self.resumes_at_once = False
        self._took_requests = False  # `takes_requests` when the owner was last notified.
        self._profiler_answer: asyncio.Future[str | None] | None = None  # Of the last command.
        self._adapter_answer: asyncio.Future[AdapterAnswer | None] | None = None

    @property
    def plan(self) -> MemoryPlan:
        assert self._ready is not None
        return self._ready.plan

    @property
    def is_on_gpus(self) -> bool:
        assert self._ready is not None
        return "cpu" not in self._ready.devices

    @property
    def world(self) -> World | None:
        return self._world

    @property
    def world_size(self) -> int:
        return self._world.size if self._world else 0

    @property
    def load(self) -> int:
        return len(self.requests.choices)

    @property
    def takes_requests(self) -> bool:
        """Whether a new request would be sent to the world at once, with no suspects on trial there."""
        return self.state.is_serving and self._leaving is None and not self._policy.suspects.has_trials

    @property
    def is_leaving(self) -> bool:
        return self._leaving is not None

    @property
    def is_retiring(self) -> bool:
        return self._leaving is Leaving.RETIRING

    @property
    def is_staying(self) -> bool:
        """Whether this replica has a world or will try to start one, so that it may hold requests."""
        return not self.is_retiring and self.state not in (State.FAILED, State.CLOSED)

    @property
    def is_down(self) -> bool:
        """Whether no world is expected soon, because a start has failed or the replica is not staying."""
        return self._has_failed_to_start or not self.is_staying

    def begin(self, world: World, ready: Ready) -> None:
        """Adopt a world that has loaded the model. `run` then handles its messages."""
        plan = ready.plan
        mirror = self.requests.prefixes.mirror
        if publisher := self._owner.publishers.get(self.starter.number):
            publisher.follow(mirror, plan.limits.page_size)
        if not ready.has_old_cache:
            mirror.clear()
        self._world = world
        self._ready = ready
        self._has_failed_to_start = False
        self.resumes_at_once = False
        self.state = State.READY if world.size == self.starter.size else State.DEGRADED
        world.mark_ready()
        self.stats_logger.begin_world(ready)
        if written := self._owner.written_adapters:
            world.send([LoadAdapter(number, adapter, is_replay=True) for number, adapter in written.items()])
        self.requests.attach(world, plan.limits)

    async def run(self) -> None:
        """Serve and replace lost worlds until the replica retires. Raises if a world cannot be replaced."""
        try:
            while True:
                loss = await self._serve()
                if self.is_retiring:
                    self.state = State.CLOSED
                    return
                self._leaving = None
                await self._replace_world(loss)
        except TpEngineError:
            self.state = State.FAILED
            self.requests.prefixes.mirror.clear()
            raise
        finally:  # The engine may be closing.
            self._settle_profiler_answer(PROFILE_LOST)

    def leave(self, why: Leaving) -> None:
        """Drain the replica: take no request that another can run, and end the world once it is idle."""
        self._leaving = why
        self._report_change()
        self.after_requests_changed()

    def fall_asleep(self) -> None:
        """Let go of the world, once `run` has been cancelled. `begin` wakes the replica again."""
        if self._world:
            self._stop_serving()
        self.state = State.SLEEPING
        self.requests.prefixes.mirror.clear()
        self._leaving = None
        self._avoid = frozenset()

    def after_requests_changed(self) -> None:
        """Release held requests, report any change of state, and end a draining world that is idle.

        Call it whenever requests have ended, since others may have been waiting for them.
        """
        self.requests.release()
        if self.takes_requests != self._took_requests:
            self._report_change()
        if self._leaving and self._world and not self.load:
            self._has_left = True
            self._stop_serving().hang_up()

    def ask_profiler(self, command: StartProfile | StopProfile) -> asyncio.Future[str | None]:
        """Send the leader a profiler command, and return a future of its error or None.

        Only one command may be outstanding at a time.
        """
        answer = self._profiler_answer = asyncio.Future()
        if self._world:
            self._world.send([command])
        else:
            self._settle_profiler_answer(PROFILE_LOST)
        return answer

    def write_adapter(self, number: int, adapter: Adapter) -> asyncio.Future[AdapterAnswer | None]:
        """Have the world write an adapter into a slot. The result is None if the world is lost first."""
        assert self._world is not None
        self._adapter_answer = asyncio.Future()
        self._world.send([LoadAdapter(number, adapter)])
        return self._adapter_answer

    def _settle_adapter_answer(self, answer: AdapterAnswer | None) -> None:
        if self._adapter_answer and not self._adapter_answer.done():
            self._adapter_answer.set_result(answer)

    def _settle_profiler_answer(self, error: str | None) -> None:
        if self._profiler_answer and not self._profiler_answer.done():
            self._profiler_answer.set_result(error)

    async def _serve(self) -> asyncio.Future[Loss]:
        """Serve until the world has ended and freed its memory.

        Returns a future of the cause, which may take longer to learn.
        """
        world = self._world
        assert world is not None
        ready_at = time.monotonic()
        self._has_left = False
        self._report_change()
        self.after_requests_changed()
        self._owner.on_progress(self)
        fatal = await self._take_messages(world)
        if self._has_left:
            self._policy.grow(world.size, self.starter.size)
            await self.starter.end(world)
            return _known(Loss(FailureKind.ERROR, [], "the shrunken world made room for a whole one"))

        # Assign blame before any await, since requests may come and go while mpirun reports the cause.
        self._stop_serving()
        first_account = Loss(FailureKind.ERROR, [], fatal.cause) if fatal else world.first_account()
        blame = self._policy.world_lost(
            world.size, time.monotonic() - ready_at, is_stalled=fatal is not None, origin=first_account.origin
        )
        record = self.stats_logger.record_loss(first_account, blame)
        is_same_size = self._policy.next_attempt == Attempt(self.starter.size)
        self.resumes_at_once = is_same_size and self._policy.trust is Trust.ALL and self.starter.has_standby
        self._report_change()
        if fatal:
            loss = _known(first_account)
            self.stats_logger.explain(record, first_account)
            await self.starter.end(world)
        else:
            loss = await self.starter.end_lost_world(
                world, on_cause=partial(self.stats_logger.explain, record)
            )
        await self._act_on(blame, loss, fatal)
        return loss

    def _report_change(self) -> None:
        self._took_requests = self.takes_requests
        self._owner.on_change()

    def _stop_serving(self) -> World:
        world = self._world
        assert world is not None
        self._world = None
        self.state = State.RECOVERING
        world.is_ready = False
        self.requests.detach()
        self._settle_profiler_answer(PROFILE_LOST)
        self._settle_adapter_answer(None)
        self.stats_logger.end_world()
        return world

    async def _take_messages(self, world: World) -> Fatal | None:
        """Handle the leader's messages until the world ends, and return its Fatal message if it sent one."""
        try:
            while world is self._world:
                match await world.receive():
                    case _ if world is not self._world:
                        break
                    case Progress() as progress:
                        self.apply(progress)
                    case Began(step, ids):
                        self.stats_logger.stats.steps = step
                        self.requests.began(ids)
                    case Withdrawn(ids):
                        self._owner.on_withdrawn(self.requests.take_withdrawn(ids))
                        self.after_requests_changed()
                    case AdapterAnswer() as answer:
                        self._settle_adapter_answer(answer)
                    case ProfilerAnswer(error):
                        self._settle_profiler_answer(error)
                    case Fatal() as fatal:
                        return fatal
        except WorldLost:
            pass
        return None

    def apply(self, progress: Progress) -> None:
        """Record a committed step, and hand its tokens to the requests."""
        self.stats_logger.record(progress)
        self.requests.apply(progress)
        self.after_requests_changed()
        self._owner.on_progress(self)

    async def _act_on(self, blame: Blame, loss: asyncio.Future[Loss], fatal: Fatal | None) -> None:
        """Fail the guilty request, or raise if the restart policy has given up."""
        if blame.action not in (Action.FAIL, Action.GIVE_UP):
            return
        # The culprit's client may leave while the cause is learned.
        culprit = self.requests.choices.get(blame.requests[0]) if blame.action is Action.FAIL else None
        cause = (await asyncio.shield(loss)).cause
        if blame.action is Action.FAIL:
            if culprit:
                self._fail_culprit(culprit.request, f"this request ends every world that runs it: {cause}")
            return
        error = fatal.error if fatal else EngineError(f"{cause}, and {self._why_no_restart()}.")
        self.requests.fail(self._policy.suspects.likely_culprits(), str(error))
        raise error

    def _fail_culprit(self, request: Request, error: str) -> None:
        """Fail a request that crashes worlds, and its copies, whether they wait here or are sent later."""
        culprits = self._owner.culprits
        culprits.add(request, error)
        copies = [id for id, choice in self.requests.choices.items() if culprits.error_of(choice.request)]
        self.requests.fail(copies, error)

    def _why_no_restart(self) -> str:
        if not self.starter.can_restart:
            return "ranks under your own mpirun cannot be replaced"
        return "on_rank_loss is exit" if self.starter.options.on_rank_loss == "exit" else "worlds keep dying"

    async def _replace_world(self, loss: asyncio.Future[Loss]) -> None:
        """Try the sizes that the policy names, until a world starts."""
        assert self._ready is not None
        devices = self._ready.devices
        problem: Exception | None = None
        while attempt := self._policy.next_attempt:
            await asyncio.sleep(attempt.pause)
            avoid = self._avoid if attempt.size <= len(devices) else frozenset()
            if attempt.size < len(devices):
                avoid |= {devices[rank] for rank in (await asyncio.shield(loss)).ranks}
                await self.starter.forget_memory()  # A smaller world has other shards, and needs the room.
            try:
                world, ready = await self.starter.start(
                    attempt.size, self.stats_logger.stats, avoid, self._policy.trust
                )
            except WeightsChanged as error:
                raise EngineError(f"{(await asyncio.shield(loss)).cause}, and {error}") from None
            except OSError as error:
                problem = error
                self._policy.launch_failed()
            except TpEngineError as error:
                problem = error
                self._policy.start_failed()
            else:
                self._avoid = avoid
                self.begin(world, ready)
                return
            log.warning("no world of %d ranks: %s", attempt.size, problem)
            self._has_failed_to_start = True
            self.resumes_at_once = False
            self._report_change()
        cause = (await asyncio.shield(loss)).cause
        raise EngineError(f"{cause}, and no new world would start: {problem}")


def _known(loss: Loss) -> asyncio.Future[Loss]:
    future: asyncio.Future[Loss] = asyncio.Future()
    future.set_result(loss)
    return future
