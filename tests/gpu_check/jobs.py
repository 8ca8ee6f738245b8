"""Runs each part of the check in a process of its own, so that a crash or a hang costs only that part."""

import contextlib
import re
import subprocess
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

VERDICT = re.compile(r"(ok|FAIL) {2,}(.*)")  # As `Check` prints itself.
LOG_TAIL = 600  # Characters.
FAILED, UNFINISHED = 1, 2  # Exit statuses.


@dataclass(frozen=True)
class Job:
    """A command that prints a verdict on a line for each thing that it checks."""

    name: str
    command: list[str]
    shows_output: bool = False  # It prints figures, and its exit status is the verdict.
    skipped_because: str = ""  # What this machine lacks for it.


class Report:
    """Prints each result as it comes, and appends it to a file. Each job's whole output goes beside it."""

    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.path = folder / "report.txt"
        self.path.write_text("")
        self.passed = 0
        self.failed = 0
        self.skipped = []  # The names of the jobs that this machine cannot run.
        self.unfinished = defaultdict(list)  # The names of the jobs that lacked time, by their stage.
        self.started = time.monotonic()
        self._lock = threading.RLock()

    def write(self, line):
        with self._lock, self.path.open("a", encoding="utf-8") as file:
            print(line, flush=True)
            print(line, file=file)

    def add(self, job, passed, text):
        with self._lock:
            if passed:
                self.passed += 1
            else:
                self.failed += 1
            self._write_result("ok" if passed else "FAIL", job, text)

    def add_unfinished(self, job, stage, text):
        with self._lock:
            self.unfinished[stage].append(job.name)
            self._write_result("LATE", job, text)

    def finish(self):
        """Sum up, name everything that was not checked, and return the exit status."""
        if self.skipped:
            self.write(f"Skipped on this machine: {'; '.join(self.skipped)}.")
        for stage, names in self.unfinished.items():
            self.write(f"Not finished in {stage}: {'; '.join(names)}.")
        if self.unfinished:
            self.write(f'To finish them, run it again with ARGS="--stages {" ".join(self.unfinished)}".')
        late = sum(map(len, self.unfinished.values()))
        self.write(f"{self.passed} passed, {self.failed} failed and {late} lacked time. See {self.path}.")
        return FAILED if self.failed else UNFINISHED if late else 0

    def _write_result(self, mark, job, text):
        self.write(f"{mark:<6}{time.monotonic() - self.started:4.0f} s  {job.name}: {text}")


def run_job(job, report, deadline, stage=None):
    """A job that exits badly or says nothing has failed.

    One that meets the deadline is unfinished if it shares the time with other stages. Without a `stage`, the
    deadline is its own and is ample, so it has failed.
    """

    def lacks_time(text):
        if stage:
            report.add_unfinished(job, stage, text)
        else:
            report.add(job, False, text)

    if job.skipped_because:
        report.skipped.append(job.name)
        report.write(f"skip  {job.name}: not checked. {job.skipped_because}")
        return
    if time.monotonic() >= deadline:
        lacks_time("there was no time left to start it")
        return
    log_path = report.folder / f"{re.sub(r'[^a-z0-9]+', '-', job.name.lower())}.log"
    verdicts = []
    process = subprocess.Popen(
        job.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    )
    timer = threading.Timer(deadline - time.monotonic(), _kill_tree, [process.pid])
    timer.daemon = True
    timer.start()
    with process, log_path.open("w", buffering=1, encoding="utf-8") as log:
        for line in process.stdout:
            log.write(line)
            if job.shows_output:
                report.write(line.rstrip())
            elif verdict := VERDICT.match(line):
                verdicts.append(verdict[1] == "ok")
                report.add(job, verdicts[-1], verdict[2])
        timer.cancel()

    if process.returncode != 0 and time.monotonic() >= deadline:
        lacks_time(f"it ran out of time, or hangs. See {log_path}")
    elif process.returncode != 0:
        tail = " ".join(log_path.read_text("utf-8")[-LOG_TAIL:].split())
        report.add(job, False, f"exit status {process.returncode}. {log_path} ends: {tail}")
    elif job.shows_output:
        report.add(job, True, "done")
    elif not verdicts:
        report.add(job, False, f"it checked nothing. See {log_path}")


def _kill_tree(pid):
    """mpirun gives each rank a process group of its own, so one signal would not reach them."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
