"""An engine that stays loaded in a child process, which `runner.py` runs."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tp_engine.benchmarks.compare.workloads import Prompts, Workload
from tp_engine.errors import EngineError

WARM_UP_TOKENS = 8
BATCH_TIMEOUT = 3600.0  # Seconds, loading included.
EXIT_TIMEOUT = 10.0


def last_error(log: str) -> str:
    """The line of a dead process's log that most likely says why."""
    lines = log.strip().splitlines() or ["it printed nothing"]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1]).strip()


@dataclass
class Process:
    """A contender that starts on first use. It is sent a JSON line for each batch, and answers with one."""

    label: str
    engine: str  # A key of runner.LOADERS.
    settings: dict[str, Any]
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)
    deadline: float = math.inf  # On the monotonic clock.

    def __post_init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self._warm: set[Workload] = set()
        self._cannot_load: str | None = None
        self._has_answered = False

    def skips(self, workload: Workload) -> bool:
        """transformers has no prefix cache."""
        return self.engine == "transformers" and (workload.prefix_len > 0 or workload.kind == "decode")

    def seconds(self, workload: Workload, prompts: Prompts, decoys: Prompts) -> float:
        if workload.kind == "launch":
            return self._time_launch(prompts, decoys)
        if workload not in self._warm:
            # A static cache is compiled for one length, so it must warm up at that length.
            longest = workload.output_len if self.settings.get("compiler") else WARM_UP_TOKENS
            self._time(decoys, min(workload.output_len, longest))
            self._warm.add(workload)
        if workload.kind == "decode":
            self._time(prompts, 1)
        if workload.kind == "turn":
            self._time([prompts[0][: workload.prefix_len]], 1)
        return self._time(prompts, workload.output_len)

    def cpu_seconds(self) -> float:
        if self._child is None:
            return 0.0
        try:
            root = psutil.Process(self._child.pid)
            times = [process.cpu_times() for process in [root, *root.children(recursive=True)]]
        except psutil.Error:  # One of them has just ended.
            return 0.0
        return sum(each.user + each.system for each in times)

    def remarks(self) -> list[str]:
        return []

    def close(self) -> None:
        child = self._child
        if child is None:
            return
        self._child = None
        self._warm.clear()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=EXIT_TIMEOUT)  # The end of its input tells it to exit.
        _kill(child)
        child.wait()
        self._log.close()

    def _time_launch(self, prompts: Prompts, decoys: Prompts) -> float:
        if not self._has_answered:  # The first launch fills the caches of kernels and files.
            self._time(decoys, 1)
        self.close()
        start = time.perf_counter()
        self._time(prompts, 1)
        seconds = time.perf_counter() - start
        self.close()
        return seconds

    def _time(self, prompts: Prompts, length: int) -> float:
        if self._cannot_load:
            raise EngineError(self._cannot_load)
        end = min(self.deadline, time.monotonic() + BATCH_TIMEOUT)
        if time.monotonic() >= end:
            raise EngineError("out of time")
        line = self._exchange(json.dumps([prompts, length]), end)
        if not line:
            raise EngineError(self._close_dead_child(end))
        reply = json.loads(line)
        if isinstance(reply, str):
            raise EngineError(reply)
        self._has_answered = True
        return float(reply)

    def _exchange(self, request: str, end: float) -> str:
        """The child's answer, or nothing if it dies. It is killed at `end`."""
        if self._child is None:
            self._child = self._start()
        child = self._child
        assert child.stdin and child.stdout
        timer = threading.Timer(end - time.monotonic(), _kill, [child])
        timer.start()
        try:
            with suppress(BrokenPipeError):
                print(request, file=child.stdin, flush=True)
            return str(child.stdout.readline())
        except KeyboardInterrupt:
            _kill(child)
            raise
        finally:
            timer.cancel()

    def _close_dead_child(self, end: float) -> str:
        """Returns why it died."""
        self._log.seek(0)
        problem = "out of time" if time.monotonic() >= end else f"it exited: {last_error(self._log.read())}"
        if not self._has_answered:
            self._cannot_load = problem
        self.close()
        return problem

    def _start(self) -> subprocess.Popen[str]:
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        # -P keeps our folders off the path, where `kernels` and `datasets` would hide Hugging Face's.
        runner = [self.python, "-P", str(Path(__file__).with_name("runner.py"))]
        return subprocess.Popen(
            [*runner, self.engine, json.dumps(self.settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | self.environment,
            start_new_session=True,
        )


def _kill(child: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
