"""Expendable worker processes, for work whose cost a request controls.

The front holds every open request and has no recovery, so it does not expand a schema, compile a grammar or
render a complex conversation itself. It calls `WorkerPool.run`, which takes any importable function. A crash
there, or a call that goes over its request's budget, fails only that request.
"""

import os
import pickle
import select
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.budget import POLL_SECONDS, RequestBudget
from tp_engine.processes import (
    CRASH_SIGNALS,
    Helper,
    StallWatch,
    become_expendable,
    cap_memory,
    cpu_seconds,
    data_bytes,
)

Result = TypeVar("Result")

# Quick and slow calls have separate concurrency limits. Every call starts as a quick one. After
# QUICK_CPU_SECONDS, which is more than real requests use, it must move to one of the places for slow calls.
# So an ordinary request never waits for a costly one to finish.
QUICK_PLACES = 4
SLOW_PLACES = 2
QUICK_CPU_SECONDS = 0.5
# A worker that has grown beyond this is not kept for another call. One that has been given a larger call,
# such as an image, may keep a quarter of that call's memory, since it holds libraries that load slowly.
MAX_IDLE_BYTES = 128 * 2**20
MAX_ATTEMPTS = 3  # For a call whose workers are killed or stopped from outside.
NICENESS = 5
LENGTH_BYTES = 8  # A message is its length, and then a pickle.
READ_BYTES = 2**20


class WorkerFailure(Exception):
    """A call exceeded its budget or crashed its worker.

    The message is a predicate, such as "is nested too deeply". The caller puts the subject before it.
    """


class _WorkerLost(Exception):
    """The worker was killed or stopped from outside, which says nothing about the call."""


class _NoSlowPlace(Exception):
    """The call has turned out to be slow, and the limit of concurrent slow calls is reached."""


class _Call(NamedTuple):
    """The message that the frontend sends a worker."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    cpu_seconds: float
    memory_bytes: int


class _Outcome(NamedTuple):
    """The worker's reply to a call."""

    value: Any
    error: Exception | None
    is_reusable: bool


class WorkerPool:
    """A thread-safe pool of worker processes, which are started on demand."""

    def __init__(self) -> None:
        self._quick_places = threading.Semaphore(QUICK_PLACES)
        self._slow_places = threading.Semaphore(SLOW_PLACES)
        self._lock = threading.Lock()
        self._idle: list[Helper] = []
        self._is_closed = False

    def run(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        budget: RequestBudget,
        cpu_seconds: float,
        memory_bytes: int | None = None,
    ) -> Result:
        """Return `function(*arguments)`, computed in a worker.

        The function, its arguments and its result must be picklable, and the call may be retried.

        An InputError passes through. This raises WorkerFailure for a crash or a spent budget, and Abandoned
        if the request ends first.
        """
        call = _Call(function, arguments, cpu_seconds, memory_bytes or budget.worker_bytes)
        is_slow = False
        losses = 0
        while losses < MAX_ATTEMPTS:
            try:
                outcome = self._attempt(call, budget, is_slow)
            except _NoSlowPlace:
                is_slow = True
            except _WorkerLost:
                losses += 1
                self._close_idle()  # Whatever killed or stopped one worker may have reached them all.
            else:
                if outcome.error:
                    raise outcome.error
                result: Result = outcome.value
                return result
        raise EngineError(f"The process that checks the request was killed {losses} times in a row.")

    def close(self) -> None:
        """End the idle workers. A call that is running fails within a moment, and ends its own."""
        self._is_closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.close()

    def _attempt(self, call: _Call, budget: RequestBudget, is_slow: bool) -> _Outcome:
        with ExitStack() as place:
            place.enter_context(budget.holding(self._slow_places if is_slow else self._quick_places))
            message = _frame(call)
            exchange = _Exchange(self._take_worker(), message)
            try:
                for used_seconds in exchange.wait():
                    budget.check_wanted()
                    self._check_open()
                    if not is_slow and used_seconds > QUICK_CPU_SECONDS:
                        if not self._slow_places.acquire(blocking=False):
                            raise _NoSlowPlace
                        place.close()
                        place.callback(self._slow_places.release)
                        is_slow = True
                outcome = exchange.outcome(call)
            except BaseException:
                exchange.worker.close()
                raise
            self._put_back(exchange.worker, outcome.is_reusable)
            return outcome

    def _check_open(self) -> None:
        if self._is_closed:
            raise EngineError("The engine is closed.")

    def _take_worker(self) -> Helper:
        with self._lock:
            self._check_open()
            if self._idle:
                return self._idle.pop()
        try:
            return Helper(__name__)
        except OSError as error:
            raise EngineError(f"Cannot start a process to check the request: {error}.") from error

    def _put_back(self, worker: Helper, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and not self._is_closed and len(self._idle) < QUICK_PLACES:
                self._idle.append(worker)
                return
        worker.close()


class _Exchange:
    """One call in flight to one worker.

    Neither sending nor receiving blocks, since the worker may be stopped in the middle of a message.
    """

    def __init__(self, worker: Helper, message: bytes) -> None:
        self.worker = worker
        self._unsent = memoryview(message)
        self._received = bytearray()

    def wait(self) -> Iterator[float]:
        """Wait until the worker has answered or ended, periodically yielding the CPU seconds it has used."""
        watch = StallWatch(self.worker.process)
        cpu_at_start = cpu_seconds(self.worker.process)
        poller = select.poll()
        while not self._is_answered():
            poller.register(self.worker.socket, select.POLLOUT if self._unsent else select.POLLIN)
            if poller.poll(1000 * POLL_SECONDS):
                if not self._transfer():
                    return
            elif watch.has_stalled():
                raise _WorkerLost
            else:
                yield cpu_seconds(self.worker.process) - cpu_at_start

    def outcome(self, call: _Call) -> _Outcome:
        """Return the worker's reply, or raise the error that its exit status stands for."""
        if self._is_answered():
            outcome: _Outcome = pickle.loads(memoryview(self._received)[LENGTH_BYTES:])
            return outcome
        status = self.worker.close()
        if status == -signal.SIGPROF:
            raise WorkerFailure(f"takes more than {call.cpu_seconds:g} seconds of CPU time to process")
        if status == -signal.SIGABRT:  # This is how Rust and C++ react to a failed allocation.
            raise WorkerFailure(_needs_too_much_memory(call.memory_bytes))
        if -status in CRASH_SIGNALS:
            name = signal.Signals(-status).name
            raise WorkerFailure(f"crashed the process that checked it ({name}), and may be nested too deeply")
        if status < 0:
            raise _WorkerLost
        raise EngineError(f"A process that checks requests exited with status {status}. See the log.")

    def _is_answered(self) -> bool:
        return len(self._received) >= LENGTH_BYTES + int.from_bytes(self._received[:LENGTH_BYTES])

    def _transfer(self) -> bool:
        """Send or receive what the socket is ready for. Returns False if the worker has ended."""
        with suppress(ConnectionError):
            if self._unsent:
                self._unsent = self._unsent[self.worker.socket.send(self._unsent, socket.MSG_DONTWAIT) :]
                return True
            data = self.worker.socket.recv(READ_BYTES)
            self._received += data
            return bool(data)
        return False


def _frame(message: _Call | _Outcome) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


def _needs_too_much_memory(limit: int) -> str:
    return f"takes more than {limit // 2**20} MiB of memory to process"


def main() -> None:
    """The worker process, which answers calls until the front closes the socket."""
    connection = become_expendable(NICENESS)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    idle_bytes = MAX_IDLE_BYTES
    with suppress(ConnectionError), connection.makefile("rb") as calls:
        while length := int.from_bytes(calls.read(LENGTH_BYTES)):
            call = pickle.loads(calls.read(length))
            idle_bytes = max(idle_bytes, call.memory_bytes // 4)
            connection.sendall(_frame(_answer(call, idle_bytes)))
            del call
    os._exit(0)


def _answer(call: _Call, idle_bytes: int) -> _Outcome:
    value = None
    error: Exception | None = None
    try:
        with _caps(call):
            value = call.function(*call.arguments)
    except InputError as refusal:
        error = refusal
    except MemoryError:
        error = WorkerFailure(_needs_too_much_memory(call.memory_bytes))
    except RecursionError:
        error = WorkerFailure("is nested too deeply")
    except BaseException as failure:  # A panic in Rust is no Exception.
        traceback.print_exc(limit=-20)
        error = WorkerFailure(f"could not be checked: {failure!r:.200}")
    is_reusable = not isinstance(error, WorkerFailure) and data_bytes() < idle_bytes
    return _Outcome(value, error, is_reusable)


@contextmanager
def _caps(call: _Call) -> Iterator[None]:
    """Limit the call's memory and CPU time.

    The operating system enforces both limits, so they hold in native code too. Waiting for a core on a busy
    machine does not count as CPU time.
    """
    cap_memory(data_bytes() + call.memory_bytes)
    signal.setitimer(signal.ITIMER_PROF, call.cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        cap_memory(None)
