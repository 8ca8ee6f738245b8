"""What it takes to trust a helper process: it ends with its owner, has a cap on memory, and is watched."""

import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import psutil

# A helper that has work to do, and neither runs nor waits for a core for this long, has stalled.
STALL_SECONDS = 3.0
MAX_SAMPLE_SECONDS = 1.0  # A longer gap between two looks at a helper means that its watcher was held up.
CRASH_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
ACTIVE_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
# The helper takes its owner's import path, so it finds the same packages. It never imports the user's script.
BOOTSTRAP = "import importlib, sys; sys.path[:] = sys.argv[2:]; importlib.import_module(sys.argv[1]).main()"


class Lifeline:
    """A pipe that ties a process to this one. When this process ends in any way, the kernel kills the other.

    That works even if the other is stopped, or is deep in native code. Unlike PR_SET_PDEATHSIG, it does not
    depend on which thread started the process.
    """

    def __init__(self) -> None:
        """The process to be tied must inherit the descriptor `far_end`, and keep it open."""
        self.far_end, near_end = os.pipe()
        self._near_end = os.fdopen(near_end, "wb", buffering=0)
        _lifelines.add(self)

    def tie(self, pid: int, with_signal: int = signal.SIGKILL) -> None:
        """A negative `pid` names a process group. This closes our copy of `far_end`."""
        fcntl.fcntl(self.far_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(self.far_end, fcntl.F_SETSIG, with_signal)
        fcntl.fcntl(self.far_end, fcntl.F_SETFL, os.O_ASYNC)
        os.close(self.far_end)

    def cut(self) -> None:
        self._near_end.close()


def _cut_inherited_lifelines() -> None:
    """A forked child drops its copies, or it would keep its parent's helpers alive."""
    for lifeline in _lifelines:
        lifeline.cut()


_lifelines: WeakSet[Lifeline] = WeakSet()
os.register_at_fork(after_in_child=_cut_inherited_lifelines)


class StallWatch:
    """Tells a process that has stopped working from one that is slow.

    A process on a busy machine gains CPU time, or at least waits for a core or for the disk. One that is
    stopped or deadlocked does none of these.
    """

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._cpu_seconds = -1.0
        self._sampled_at = time.monotonic()
        self._idle_seconds = 0.0

    def has_stalled(self) -> bool:
        """Call this every so often, for as long as the process owes an answer."""
        used = cpu_seconds(self._process)
        now = time.monotonic()
        if used != self._cpu_seconds or has_active_thread(self._process):
            self._idle_seconds = 0.0
        else:
            self._idle_seconds += min(now - self._sampled_at, MAX_SAMPLE_SECONDS)
        self._cpu_seconds = used
        self._sampled_at = now
        return self._idle_seconds > STALL_SECONDS


def has_active_thread(process: psutil.Process, besides: int | None = None) -> bool:
    """Whether one of its threads is running, or is waiting for a core or for the disk."""
    with suppress(psutil.NoSuchProcess):
        for thread in process.threads():
            with suppress(psutil.NoSuchProcess):
                is_active = psutil.Process(thread.id).status() in ACTIVE_STATES
                if is_active and thread.id != besides:
                    return True
    return False


def cpu_seconds(process: psutil.Process) -> float:
    """The CPU time that a process has used, or 0 if it has gone."""
    with suppress(psutil.NoSuchProcess):
        times = process.cpu_times()
        return times.user + times.system
    return 0.0


class Helper:
    """A Python process that runs a module's `main`, with a socket to it as its standard input."""

    def __init__(self, module: str) -> None:
        self._lifeline = Lifeline()
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)  # In spite of any default timeout that the user's program has set.
        theirs.setblocking(True)
        with theirs:
            try:
                self.process = psutil.Popen(
                    [sys.executable, "-P", "-c", BOOTSTRAP, module, *map(str, sys.path)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    pass_fds=[self._lifeline.far_end],
                    process_group=0,  # So that Ctrl-C spares it.
                    env=os.environ | {"RUST_BACKTRACE": "0"},
                )
            except OSError:
                os.close(self._lifeline.far_end)
                raise
        self._lifeline.tie(self.process.pid)

    def close(self) -> int:
        """End the process if it still runs, and return its exit status, which is negative for a signal."""
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        status = self.process.wait()
        self._lifeline.cut()
        self.socket.close()
        return int(status or 0)


def become_expendable(niceness: int) -> socket.socket:
    """A helper's first call, which returns its socket.

    The helper then yields the cores to the model, writes no core file, and is the first process that the
    kernel kills if the machine runs out of memory.
    """
    os.nice(niceness)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # Some sandboxes have no such file.
        Path("/proc/self/oom_score_adj").write_text("1000")
    return socket.socket(fileno=sys.stdin.fileno())


def data_bytes() -> int:
    """The memory of this process that `cap_memory` counts: its heap and its threads' stacks."""
    return int(psutil.Process().memory_info().data)


def cap_memory(total_bytes: int | None) -> None:
    """Past the cap, Python raises MemoryError and native code usually aborts the process. None lifts it."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if total_bytes is None or 0 <= hard < total_bytes:  # No limit is written as -1.
        total_bytes = hard
    resource.setrlimit(resource.RLIMIT_DATA, (total_bytes, hard))
