"""The supervisor, which keeps the replicas running and every open request assigned to one of them.

All of it runs on one asyncio event loop.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tp_engine.config import EngineOptions
from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.model import ModelSpec
from tp_engine.engine.handshake import NOT_KEPT, Ready, Seat, Start
from tp_engine.errors import EngineError, InputError, TpEngineError
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job
from tp_engine.frontend.replicas.dispatcher import Dispatcher
from tp_engine.frontend.replicas.gate import Gate
from tp_engine.frontend.replicas.open_requests import Bundle
from tp_engine.frontend.replicas.replica import Leaving, Replica, State
from tp_engine.frontend.stats_logger import StatsLogger
from tp_engine.frontend.supervisor.growth import grow_back
from tp_engine.frontend.supervisor.keeper import Keeper
from tp_engine.frontend.supervisor.spare import Spare
from tp_engine.frontend.supervisor.suspects import KnownCulprits
from tp_engine.frontend.supervisor.world import World
from tp_engine.frontend.supervisor.world_starter import WeightsChanged, WorldStarter
from tp_engine.launch.launcher import Launcher
from tp_engine.planner.plan import MemoryPlan
from tp_engine.planner.spare import keeps_memory

if TYPE_CHECKING:
    from tp_engine.frontend.replicas.kv_events import KvEventPublisher

__all__ = ["State", "Supervisor"]

log = logging.getLogger("tp_engine")
SETTLE_SECONDS = 3  # The longest wait in `settle`, which normally takes one step.
MAX_LOST_WRITES = 3  # The times that a world may be lost while it loads one adapter.
T = TypeVar("T")


class Supervisor:
    """Owns the replicas and their spare worlds. Every choice that it is given finishes exactly once.

    The engine fails when its last replica does. Other threads may read its properties.
    """

    def __init__(
        self, options: EngineOptions, size: int, launchers: list[Launcher | None], stats_logger: StatsLogger
    ) -> None:
        """`launchers` has an entry for each replica, and replicas on one host share a launcher.

        None stands for ranks under the user's own mpirun.
        """
        self.options = options
        self.stats_logger = stats_logger
        self.error: TpEngineError | None = None
        self.has_started = False
        self.culprits = KnownCulprits()
        self.publishers: dict[int, KvEventPublisher] = {}
        self.written_adapters: dict[int, Adapter] = {}
        self.adapter_loads: dict[int, int] = {}  # The `load_id` at each adapter id, once any has changed.
        self.read_tokenizer: Callable[[], str] = str  # The engine sets it, once it has the tokenizer.
        self.size = size
        self._launchers = launchers
        self._has_ended = False
        self._keeper = Keeper()
        self._spares: dict[Spare, int] = {}  # The number of the first replica that each one serves.
        self._dispatcher = Dispatcher()
        self.gate = Gate(self._dispatcher)
        self._tasks = asyncio.TaskGroup()
        self._replica_tasks: set[asyncio.Task[None]] = set()  # All that may start or end a replica's world.
        self._starters: list[WorldStarter] = []
        self.digests: dict[Path, str] = {}  # Of the files that the weights came from.
        spares_of_hosts = {launcher: Spare() for launcher in launchers}
        for number, launcher in enumerate(launchers):
            seat = Seat(index=launchers[:number].count(launcher), count=launchers.count(launcher))
            keeper = self._keeper if self._keeps_memory(launcher) else None
            spare = Spare() if keeper else spares_of_hosts[launcher]
            self._spares.setdefault(spare, number)
            starter = WorldStarter(
                options,
                size,
                number=number,
                seat=seat,
                launcher=launcher,
                spare=spare,
                digests=self.digests,
                keeper=keeper,
            )
            self._starters.append(starter)
            self._add_replica(starter)

    @property
    def replicas(self) -> list[Replica]:
        """All the replicas, including those that are retiring."""
        return self._dispatcher.replicas

    @property
    def state(self) -> State:
        if self.error:
            return State.FAILED
        if self._has_ended:
            return State.CLOSED
        if not self.has_started:
            return State.STARTING
        states = [replica.state for replica in self.replicas]
        if State.SLEEPING in states:
            return State.SLEEPING
        if states.count(State.READY) >= len(self._starters):
            return State.READY
        return State.DEGRADED if any(state.is_serving for state in states) else State.RECOVERING

    @property
    def plan(self) -> MemoryPlan:
        """The memory plan of the replica with the longest context."""
        return max((replica.plan for replica in self.replicas), key=lambda plan: plan.limits.max_seq_len)

    @property
    def open_sequences(self) -> int:
        return sum(replica.load for replica in self.replicas) + len(self.gate.choices)

    @property
    def can_restart(self) -> bool:
        return self._starters[0].can_restart

    @property
    def is_on_gpus(self) -> bool:
        return self.replicas[0].is_on_gpus

    @property
    def ready_spares(self) -> int:
        return sum(spare.is_ready for spare in self._spares)

    async def run(self, model: Awaitable[Start], on_ready: Callable[[], None]) -> None:
        """Serve until cancelled, or until the engine fails. `model` is awaited while the ranks start."""
        try:
            async with self._tasks:
                await self._start(model)
                on_ready()
                await asyncio.Future()  # The group must stay open while the engine sleeps.
        except ExceptionGroup as errors:
            self.error = _for_the_user(errors.exceptions[0])
        finally:
            self._has_ended = True
            self._fail_open_requests()
            await asyncio.gather(*(starter.close() for starter in self._starters))
            self._keeper.close()
            for publisher in self.publishers.values():
                publisher.close()

    # Calls from the engine client.

    def submit(self, jobs: list[Job], on_one_replica: bool = False) -> None:
        """Route jobs to the replicas, or fail them if they are known culprits or the engine has ended.

        With `on_one_replica` the jobs form one bundle. They move only together, and all fail if one is found
        to crash worlds.
        """
        bundles = [Bundle(jobs)] if on_one_replica and jobs else [Bundle([job]) for job in jobs]
        admitted = []
        for bundle in bundles:
            if error := self._why_refused(bundle):
                bundle.fail(error)
            else:
                admitted.append(bundle)
        if admitted:
            self.gate.admit(admitted)

    def cancel(self, choices: list[Choice]) -> None:
        self.gate.finish(choices, "cancelled")
        for replica in self.replicas:
            replica.requests.cancel(choices)
        for replica in self.replicas:
            replica.after_requests_changed()

    def clear_prefix_cache(self) -> None:
        for replica in self.replicas:
            replica.requests.clear_cache()

    async def settle(self) -> None:
        """Wait briefly for the leaders to report that cancelled requests have freed their KV pages."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while self.stats_logger.stats.pages_in_use and time.monotonic() < deadline:
            if self.open_sequences or not self.state.is_serving:
                return
            await asyncio.sleep(0.01)

    # Calls from the admin operations.

    async def while_running(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Return the result of `work`, or cancel it and raise if the engine ends first."""

        async def outcome() -> T | TpEngineError:
            try:
                return await work()
            except TpEngineError as error:
                return error

        try:
            task = self._spawn(outcome())
        except RuntimeError:  # The task group is ending.
            raise EngineError(self._why_ended()) from None
        await asyncio.wait([task])
        if task.cancelled():
            raise EngineError(self._why_ended())
        result = task.result()
        if isinstance(result, TpEngineError):
            raise result
        return result

    async def stop_worlds(self) -> None:
        """End every replica's world, whatever it is doing, and free all kept memory. The gate is closed."""
        for task in self._replica_tasks:
            task.cancel()
        await asyncio.gather(*self._replica_tasks, return_exceptions=True)
        for replica in self.replicas:
            is_retiring = replica.is_retiring
            replica.fall_asleep()
            if is_retiring:
                self._remove_replica(replica)
        await asyncio.gather(*(starter.close() for starter in self._starters))
        await asyncio.gather(*(starter.forget_memory() for starter in self._starters))

    async def start_worlds(self, spec: ModelSpec, is_new: bool, tries: int) -> None:
        """After `stop_worlds`, start every replica with the model `spec`, or start none and raise.

        Only a model that `is_new` may have files that were not loaded last, and no file may have changed.
        """
        known = dict(self.digests)
        for tries_left in reversed(range(tries)):
            if is_new:
                self.digests.clear()
            starts = [it.starter.start_afresh(spec, it.stats_logger.stats) for it in self.replicas]
            outcomes = await asyncio.gather(*starts, return_exceptions=True)
            error = next((it for it in outcomes if isinstance(it, BaseException)), None)
            changed = [path for path, digest in self.digests.items() if known.get(path, digest) != digest]
            if changed:
                error = WeightsChanged(f"{changed[0]} has changed since this job loaded it.")
            if error is None:
                break
            await self.stop_worlds()
            self.digests.clear()
            self.digests.update(known)
            if isinstance(error, OSError):
                error = EngineError(f"The ranks could not start: {error}")
            if not tries_left or isinstance(error, InputError | WeightsChanged):
                raise error
            log.warning("the new ranks did not start, so they are tried again: %s", error)
        self.culprits = KnownCulprits()
        self._serve_with([it for it in outcomes if not isinstance(it, BaseException)])

    def adapters_in_use(self) -> set[int]:
        open_choices = [self.gate.choices, *(replica.requests.choices for replica in self.replicas)]
        return {choice.request.adapter for choices in open_choices for choice in choices.values()}

    async def write_adapter(self, number: int, adapter: Adapter) -> None:
        """Write an adapter into a free slot of every world, and of those to come."""
        self.written_adapters.pop(number, None)
        have_it: set[World | None] = set()
        losses = 0
        while losses < MAX_LOST_WRITES:
            lacking = [it for it in self.replicas if it.world and it.world not in have_it]
            if have_it and not lacking:
                self.written_adapters[number] = adapter
                return
            worlds = [replica.world for replica in lacking]
            answers = await asyncio.gather(*(replica.write_adapter(number, adapter) for replica in lacking))
            if error := next((it.error for it in answers if it and it.error), None):
                raise InputError(f"The adapter {adapter.name} could not be loaded: {error}")
            have_it |= {world for world, answer in zip(worlds, answers, strict=True) if answer}
            losses += None in answers
            if not lacking:  # Every replica is recovering.
                await asyncio.sleep(0.05)
        raise EngineError(f"The ranks were lost {losses} times while they loaded the adapter {adapter.name}.")

    # Calls from the replicas: the `Owner` protocol.

    def tokenizer_json(self) -> str:
        return self.read_tokenizer()

    def on_change(self) -> None:
        self._dispatcher.move_held_requests()

    def on_progress(self, replica: Replica) -> None:
        if len(self.replicas) > 1:
            self._dispatcher.balance(replica)

    def on_withdrawn(self, bundles: list[Bundle]) -> None:
        self._dispatcher.place_withdrawn(bundles)

    # Starting and replacing replicas.

    async def _start(self, model: Awaitable[Start]) -> None:
        self._open_publishers()
        try:
            worlds = [await starter.launch(self.size) for starter in self._starters]
        except OSError as error:
            raise EngineError(f"The ranks could not start: {error}") from error
        self._open_keeper()
        start = await model
        loads = [
            self._spawn(starter.load_first(world, start))
            for starter, world in zip(self._starters, worlds, strict=True)
        ]
        loaded = [await load for load in loads]
        readies = [ready for _, ready in loaded]
        self._serve_with(loaded)
        self.has_started = True

        for launcher in filter(None, dict.fromkeys(self._launchers)):
            launcher.warn_if_exposed()
        for spare, number in self._spares.items():
            if (its_launcher := self._launchers[number]) and readies[number].plan.spare_bytes:
                self._spawn(spare.keep(self.size, its_launcher, self.options, readies[number].preload))

    def _serve_with(self, loaded: list[tuple[World, Ready]]) -> None:
        for replica, (world, ready) in zip(self.replicas, loaded, strict=True):
            replica.begin(world, ready)
            self._spawn_for_replica(self._run_replica(replica))
            self._spawn_for_replica(grow_back(replica, self._succeed))

    def _keeps_memory(self, launcher: Launcher | None) -> bool:
        return keeps_memory(self.options) and launcher is not None and not launcher.spans_hosts

    def _open_publishers(self) -> None:
        if config := self.options.kv_events:
            from tp_engine.frontend.replicas.kv_events import KvEventPublisher  # It imports ZeroMQ.

            for number in range(len(self._starters)):
                publisher = self.publishers[number] = KvEventPublisher(config, number)
                publisher.open()
                self._spawn(publisher.serve_replays())

    def _open_keeper(self) -> None:
        if any(map(self._keeps_memory, self._launchers)):
            self._keeper.open()
            self._spawn(self._keeper.watch())
        if keeps_memory(self.options) and any(it.spans_hosts for it in filter(None, self._launchers)):
            log.warning("%s: a world with ranks on another host has no keeper", NOT_KEPT)

    async def _run_replica(self, replica: Replica) -> None:
        try:
            await replica.run()
        except TpEngineError as error:
            if self.options.on_rank_loss == "exit" or not any(it.is_staying for it in self.replicas):
                raise
            log.error("replica %d is out of service: %s", replica.starter.number, error)
            self._dispatcher.move_held_requests()
            if not replica.is_retiring:
                await replica.starter.forget_memory()
        self._dispatcher.move_held_requests()
        if replica.is_retiring:
            self._remove_replica(replica)

    def _succeed(self, shrunken: Replica, world: World, ready: Ready) -> Replica:
        """Replace a shrunken or failed replica with a new one that runs the full-size `world`."""
        whole = self._add_replica(shrunken.starter)
        whole.begin(world, ready)
        self._spawn_for_replica(self._run_replica(whole))
        shrunken.leave(Leaving.RETIRING)
        if shrunken.state is State.FAILED:
            self._remove_replica(shrunken)
        return whole

    def _add_replica(self, starter: WorldStarter) -> Replica:
        replica = Replica(starter, self.stats_logger.add_replica(starter.number), owner=self)
        # Make a new list, since other threads may be reading the old one.
        self._dispatcher.replicas = [*self.replicas, replica]
        return replica

    def _remove_replica(self, replica: Replica) -> None:
        self._dispatcher.replicas = [other for other in self.replicas if other is not replica]
        replica.stats_logger.retire()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task in the supervisor's task group. If the task raises, the engine fails."""
        return self._tasks.create_task(work)

    def _spawn_for_replica(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._spawn(work)
        self._replica_tasks.add(task)
        task.add_done_callback(self._replica_tasks.discard)

    def _why_refused(self, bundle: Bundle) -> str | None:
        if self.error or self._has_ended:
            return self._why_ended()
        requests = (job.choices[0].request for job in bundle.jobs)
        if self.adapter_loads and any(
            self.adapter_loads.get(it.adapter, 0) != it.adapter_load for it in requests
        ):
            return "its adapter was unloaded or replaced before the request could start"
        errors = (self.culprits.error_of(job.choices[0].request) for job in bundle.jobs)
        return next(filter(None, errors), None)

    def _why_ended(self) -> str:
        return str(self.error or "the engine was closed")

    def _fail_open_requests(self) -> None:
        self.gate.finish(list(self.gate.choices.values()), "error", self._why_ended())
        for replica in self.replicas:
            replica.requests.detach()
            replica.requests.fail(replica.requests.choices, self._why_ended())


def _for_the_user(error: Exception) -> TpEngineError:
    if isinstance(error, TpEngineError):
        return error
    log.error("the supervisor failed", exc_info=error)
    return EngineError(f"the supervisor failed: {error!r}")
