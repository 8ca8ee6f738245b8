"""The engine client, through which the CLI, `LLM` and the HTTP server submit requests from any thread."""

import asyncio
import atexit
import json
import logging
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.declarations.model import ModelSpec
from tp_engine.engine.handshake import Start
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.admin.operations import Admin
from tp_engine.frontend.api_processes.relay import Relay
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import CheckedParams, InputProcessor, Job, Prompt
from tp_engine.frontend.models import check_files, resolve, stats_output, world_size
from tp_engine.frontend.outputs import CompletionOutput
from tp_engine.frontend.pooling.processor import PoolingJobs, PoolingProcessor, PoolingRequest
from tp_engine.frontend.profiles import Profiles
from tp_engine.frontend.stats_logger import EngineCounts, StatsLogger
from tp_engine.frontend.supervisor.supervisor import State, Supervisor
from tp_engine.frontend.text import load_tokenizer
from tp_engine.frontend.workers import WorkerPool
from tp_engine.launch import external_mpirun
from tp_engine.launch.launcher import Launcher, launchers_of_replicas
from tp_engine.messages import Stats
from tp_engine.planner.plan import MemoryPlan

log = logging.getLogger("tp_engine")

# Up to this many ranks are launched while the model is still being resolved, to save start-up time. A larger
# world waits until its size has been checked against the model.
MAX_EAGER_RANKS = 4
T = TypeVar("T")


class EngineClient:
    """A thread-safe handle on one engine, which owns the tokenizer and the supervisor's event loop.

    A request is first checked by `prepare` and then started by `submit`. A forked child cannot use the
    client.
    """

    _admin: Admin | None = None  # Until it is first needed.

    def __init__(self, options: EngineOptions) -> None:
        """Check the options and the model. The ranks go on loading; `wait_until_ready` waits for them."""
        external_size = external_mpirun.take_place()
        size = world_size(options, external_size)
        if external_size and options.dp_size > 1:
            raise InputError("Each replica needs an mpirun of its own. With dp_size, leave out mpirun.")
        check_files(options)
        launchers: list[Launcher | None] = [None]
        if not external_size:
            launchers = list(launchers_of_replicas(options, size))

        self.options = options
        self.stats_logger = StatsLogger(options.dp_size)
        self._stats_path = Path(options.stats).expanduser().absolute() if options.stats else None
        self._pid = os.getpid()
        self._lock = threading.RLock()  # So that nothing reaches the loop after `close`.
        self._is_closed = False
        self._unstarted: WeakSet[Choice] = WeakSet()  # The first choice of each prepared job.
        self._model: Future[Start] = Future()
        self._has_started = threading.Event()  # Also set if start-up fails.
        self._supervisor = Supervisor(options, size, launchers, self.stats_logger)
        self._workers = WorkerPool()
        self._relay: Relay | None = None  # Only a server with several API processes has one.
        self._profiles = Profiles(options)
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._supervise())
        self._thread = threading.Thread(target=self._loop.run_forever, name="supervisor", daemon=True)
        atexit.register(self.close)
        try:
            is_eager = size * options.dp_size <= MAX_EAGER_RANKS
            if is_eager:
                self._thread.start()
            self.options, self.spec, draft = resolve(options, size)
            self._model.set_result(Start(self.options, self.spec, draft, Stats()))
            if not is_eager:
                self._thread.start()
            self.tokenizer = load_tokenizer(self.spec)
            self._inputs = InputProcessor(self.spec, self.tokenizer, self.options, self._workers)
            self._supervisor.read_tokenizer = lambda: self._inputs.tokenizer("grammar").to_json()
        except BaseException:
            self.close()
            raise

    @property
    def state(self) -> State:
        return self._supervisor.state

    @property
    def error(self) -> Exception | None:
        """The error that ended the engine, or None."""
        return self._supervisor.error

    @property
    def open_sequences(self) -> int:
        return self._supervisor.open_sequences

    @property
    def serving_replicas(self) -> int:
        return len({it.starter.number for it in self._supervisor.replicas if it.state.is_serving})

    @property
    def ready_spares(self) -> int:
        return self._supervisor.ready_spares

    @property
    def plan(self) -> MemoryPlan:
        """The memory plan. Reading it blocks until the engine is ready."""
        self.wait_until_ready()
        return self._supervisor.plan

    @property
    def admin(self) -> Admin:
        """The operations that change the running engine. Reading it blocks until the engine is ready."""
        self.wait_until_ready()
        with self._lock:
            if self._admin is None:
                self._admin = Admin(
                    self._supervisor, self._run_on_loop, self.options, self.spec, self._use_spec
                )
            return self._admin

    def administer(self, method: str, *arguments: Any) -> Any:
        """Call a method of `admin` by its name, as an API process can."""
        return getattr(self.admin, method)(*arguments)

    def counts(self) -> EngineCounts:
        logger = self.stats_logger
        return EngineCounts(logger.stats, logger.stats_by_replica, self.serving_replicas, self.ready_spares)

    def relay_to(self, link: socket.socket) -> Future[None]:
        """Run the requests of the API process at the other end of `link`. The future ends when that does."""
        with self._lock:
            self._relay = self._relay or Relay(self, self._supervisor, self._task)
            return asyncio.run_coroutine_threadsafe(self._relay.serve(link), self._loop)

    def wait_until_ready(self) -> None:
        """Block until the model is loaded, or raise the error that prevented it."""
        self._refuse_forked_child()
        self._has_started.wait()
        if not self._supervisor.has_started:
            raise self._supervisor.error or EngineError("The engine was closed before it was ready.")

    def chat_text(self, chat: Mapping[str, Any], budget: RequestBudget) -> str:
        """Render a conversation with the chat template, without checking that it fits the context."""
        return self._inputs.chat_text(chat, budget)

    def check_params(self, params: SamplingParams | None) -> CheckedParams:
        """Validate sampling parameters once, so that several prompts can share the result."""
        return self._inputs.check_params(SamplingParams() if params is None else params)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | CheckedParams | None = None,
        cache_salt: str = "",
        budget: RequestBudget | None = None,
    ) -> Job:
        """Tokenize and validate a request, or raise InputError.

        Requests share cached prefixes only if their `cache_salt` is equal.
        """
        if params is None:
            params = SamplingParams()
        job = self._inputs.prepare(prompt, params, self.plan.limits, cache_salt, budget)
        with self._lock:
            self._unstarted.add(job.choices[0])
        return job

    @cached_property
    def _pooling(self) -> PoolingProcessor:
        return PoolingProcessor(self.spec, self._inputs)

    def prepare_pooling(self, request: PoolingRequest) -> PoolingJobs:
        """Tokenize and validate a request to embed, classify or score, or raise InputError."""
        prepared = self._pooling.prepare(request, self.plan.limits)
        with self._lock:
            self._unstarted.update(job.choices[0] for job in prepared.jobs)
        return prepared

    def submit(
        self,
        jobs: Iterable[Job],
        *,
        on_delta: Callable[[CompletionOutput], None] | None = None,
        on_finish: Callable[[Choice], None] | None = None,
        on_one_replica: bool = False,
    ) -> None:
        """Start all of the jobs, or none. The scheduler gives them one fair share of the batch together.

        Each choice finishes exactly once. Callbacks run on the supervisor's thread, and those given here
        apply to every choice. The server sets `on_one_replica` for the prompts of one HTTP request, so that
        however many of them crash a rank, the other replicas keep serving.
        """
        self._refuse_forked_child()
        jobs = list(jobs)
        first_choices = {job.choices[0] for job in jobs}
        with self._lock:
            if self._is_closed:
                raise EngineError("The engine is closed.")
            if len(first_choices) < len(jobs) or not all(map(self._unstarted.__contains__, first_choices)):
                raise InputError(
                    "This job has been started already, or was prepared by another engine. "
                    "A job runs once: prepare the request again."
                )
            self._unstarted -= first_choices
            for job in jobs:
                for choice in job.choices:
                    choice.request.group = jobs[0].choices[0].request.group
                    choice.on_delta = on_delta or choice.on_delta
                    choice.on_finish = on_finish or choice.on_finish
            self._loop.call_soon_threadsafe(self._supervisor.submit, jobs, on_one_replica)

    def cancel(self, jobs: Iterable[Job]) -> None:
        unfinished = [choice for job in jobs for choice in job.open_choices]
        if unfinished:
            self._call_unless_closed(self._supervisor.cancel, unfinished)

    def clear_prefix_cache(self) -> None:
        self._call_unless_closed(self._supervisor.clear_prefix_cache)

    def start_profile(self, prefix: str | None = None) -> None:
        """Profile the steps from now on, in every rank. The traces' names begin with `prefix`."""
        self.wait_until_ready()
        self._run_on_loop(lambda: self._profiles.start(self._supervisor.replicas, prefix))

    def stop_profile(self) -> list[Path]:
        """End the profile, and return the path of each rank's Chrome trace once all are written."""
        return self._run_on_loop(self._profiles.stop)

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Profile the enclosed work if `profiler_dir` is set.

        If the traces cannot be written, the error is only logged, so that the command keeps its results.
        """
        if not self.options.profiler_dir:
            yield
            return
        self.start_profile()
        try:
            yield
        finally:
            try:
                self.stop_profile()
            except EngineError as error:
                log.error("%s", error)

    def close(self) -> None:
        """End the ranks, fail any open request, and write the statistics. In a forked child, do nothing."""
        if self._is_in_forked_child():
            return
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        atexit.unregister(self.close)
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        else:
            self._task.cancel()
            self._loop.run_until_complete(asyncio.wait([self._task]))
        self._loop.close()
        self._workers.close()
        if self._admin:
            self._admin.close()
        if self._stats_path and self._supervisor.has_started:
            self._write_stats(self._stats_path)

    def _use_spec(self, spec: ModelSpec) -> None:
        self._inputs.spec = spec
        self.spec = spec

    def _write_stats(self, path: Path) -> None:
        """Write the statistics to `path`, or log them if that fails.

        A full disk must not cost the caller its results.
        """
        stats = self.stats_logger.to_json()
        try:
            stats_output(str(path)).write(json.dumps(stats, indent=1) + "\n")
        except OSError as error:
            log.error("Cannot write %s (%s). The statistics are: %s", path, error.strerror, json.dumps(stats))

    def _is_in_forked_child(self) -> bool:
        """A forked child has a copy of this object, but not the supervisor's thread."""
        return os.getpid() != self._pid

    def _refuse_forked_child(self) -> None:
        if self._is_in_forked_child():
            raise EngineError(
                "This engine belongs to the process that made it, and cannot be used after a fork. "
                "Use threads, make an engine in the child, or send requests to `tp-engine serve`."
            )

    def _run_on_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._refuse_forked_child()
        with self._lock:
            if self._is_closed or self.error:
                raise self.error or EngineError("The engine is closed.")
            future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        return future.result()

    def _call_unless_closed(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._is_in_forked_child():
            return
        with self._lock:
            if not self._is_closed:
                self._loop.call_soon_threadsafe(function, *arguments)

    async def _supervise(self) -> None:
        try:
            await self._supervisor.run(asyncio.wrap_future(self._model), self._has_started.set)
        finally:
            self._has_started.set()

    async def _shut_down(self) -> None:
        await self._supervisor.settle()
        self._task.cancel()
        # Ending the world is shielded from the cancellation, as a task of its own.
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.wait(others | {self._task})
