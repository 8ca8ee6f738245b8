"""Reaches a verdict on one rank's kernels, and then one selection of implementations for the whole world.

The probes run in a child process, before the weights load. When an implementation is wrong, crashes or
hangs, it is rejected, and a new child goes on with the next one in the order of preference.
"""

import os
import signal
import socket
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import psutil

from tp_engine.distributed.control import Control, together
from tp_engine.errors import EngineError, TpEngineError
from tp_engine.kernels.implementations import REFERENCE, Selection
from tp_engine.processes import Helper, cpu_seconds
from tp_engine.startup_check.machine import describe_machine
from tp_engine.startup_check.messages import (
    DeviceIsTaken,
    Failed,
    Faster,
    Finished,
    Job,
    OutOfMemory,
    Report,
    Trying,
)
from tp_engine.startup_check.verdicts import Proof, Verdict, Verdicts, key_of

CHILD_MODULE = "tp_engine.startup_check.trial"
POLL_SECONDS = 0.1
MAX_INTERRUPTIONS = 3
TO_SKIP = "Pass --no_startup_check to run without the check."


class Interrupted(Exception):
    """Something outside has killed or stopped the child, which says nothing about what it was running."""


class LacksMemory(Interrupted):
    """The child needs more memory than the machine has."""


class LacksDevice(Interrupted):
    """The GPU admits only one process, and the rank is that one."""


def agree_on_selection(
    control: Control, job: Job, place: str, verdicts: Verdicts, timeout: float, status: Callable[[str], None]
) -> tuple[Selection, Verdict]:
    """The world's selection, and this rank's verdict. Every rank calls this at once, with its own job.

    An implementation that fails on any rank is rejected on all, so that they round alike. `place` names the
    rank's device: of the ranks that have the same job there, only the first runs it.
    """

    def find_or_reach(job: Job, known: Verdict | None) -> Verdict:
        key = together(control, lambda: key_of_job(job))
        known = known or verdicts.find(key)
        need = None if known else (key, socket.gethostname(), place)
        needs = control.agree(need)
        if any(needs):
            status("checking the kernels on this machine (only a first start does so, and it compiles them)")
            runner = needs.index(need) if need else None
            reached = control.agree(
                together(control, lambda: judge(job, timeout) if runner == control.rank else None)
            )
            if runner is not None:
                known = reached[runner]
                verdicts.keep(key, known)
        assert known is not None
        return known

    verdict = None
    while True:
        verdict = find_or_reach(job, verdict)
        selections = control.agree(verdict.selection)
        agreed = _merged(selections)
        if all(it.rejected.keys() == agreed.rejected.keys() for it in selections):
            return agreed, verdict
        if verdict.selection.rejected.keys() != agreed.rejected.keys():
            # Another rank has rejected more, so this one has yet to prove what takes its place.
            verdict = None
            job = _with_rejected(job, agreed.rejected)


def key_of_job(job: Job) -> str:
    backend = job.backend
    subjects = [subject.facts() for subject in job.subjects]
    selection = sorted(backend.selection.rejected), backend.selection.fastest
    return key_of(describe_machine(backend), subjects, selection, job.may_time)


def judge(job: Job, timeout: float) -> Verdict:
    """Run children until one finishes. A probe may take `timeout` seconds, compiling included."""
    began = time.monotonic()
    proofs: list[Proof] = []
    interruptions = 0
    while True:
        fastest = dict(job.backend.selection.fastest)
        trying = None
        try:
            with closing(_reports(job, timeout)) as reports:
                for report in reports:
                    if isinstance(report, Trying):
                        trying = report
                    elif isinstance(report, Proof):
                        proofs.append(report)
                    elif isinstance(report, Faster):
                        fastest[report.gemm] = report.implementation
        except Interrupted as error:
            interruptions += 1
            if interruptions == MAX_INTERRUPTIONS:
                raise EngineError(f"The start-up check {error} {interruptions} times. {TO_SKIP}") from None
            job = replace(
                job,
                is_frugal=job.is_frugal or isinstance(error, LacksMemory),
                runs_in_rank=job.runs_in_rank or isinstance(error, LacksDevice),
            )
        else:
            rejected = job.backend.selection.rejected
            if isinstance(report, Finished):
                return Verdict.of(Selection(rejected, fastest), proofs, time.monotonic() - began)
            assert isinstance(report, Failed)
            job = _with_rejected(job, rejected | _blame(trying, report.reason, rejected))
        job = replace(job, proved=frozenset((proof.implementation, proof.probe) for proof in proofs))


def _blame(trying: Trying | None, reason: str, rejected: dict[str, str]) -> dict[str, str]:
    """The implementation to reject, with the reason. If none is left to take its place, this raises."""
    if trying is None or trying.implementation in rejected:
        raise EngineError(f"The start-up check could not run: {reason}. {TO_SKIP}")
    if trying.implementation == REFERENCE.name:
        failures = "".join(f" {name}: {why}." for name, why in rejected.items())
        raise EngineError(
            f"No implementation of {trying.operation} gives right results on this machine, so the engine "
            f"does not start.{failures} {REFERENCE.name}: {reason}. "
            "`tp-engine doctor` prints a report to send."
        )
    return {trying.implementation: reason}


def _with_rejected(job: Job, rejected: dict[str, str]) -> Job:
    selection = Selection(rejected, job.backend.selection.fastest)
    return replace(job, backend=replace(job.backend, selection=selection))


def _merged(selections: Sequence[Selection]) -> Selection:
    """Every rank's rejections. Where ranks have timed the same GEMM, the lowest rank decides."""
    merged = Selection()
    for selection in reversed(selections):
        merged.rejected.update(selection.rejected)
        merged.fastest.update(selection.fastest)
    return merged


def _reports(job: Job, timeout: float) -> Generator[Report, None, None]:
    """The reports of one run of a job. The last is `Finished` or `Failed`, unless this raises."""
    if job.runs_in_rank:
        from tp_engine.startup_check.trial import reports_in_this_process

        yield from map(_unless_fatal, reports_in_this_process(job))
    else:
        yield from _reports_of_child(job, timeout)


def _unless_fatal(report: Report | TpEngineError) -> Report:
    """Raise whatever is no verdict on an implementation."""
    if isinstance(report, TpEngineError):
        raise report
    if isinstance(report, OutOfMemory):
        raise LacksMemory("ran out of memory")
    if isinstance(report, DeviceIsTaken):
        raise LacksDevice("could not open the GPU")
    return report


def _reports_of_child(job: Job, timeout: float) -> Generator[Report, None, None]:
    """Run a job in a child process, whose crash or hang becomes a `Failed`."""
    with closing(Helper(CHILD_MODULE)) as child, Connection(os.dup(child.socket.fileno())) as connection:
        probe = "starting"
        try:
            connection.send(job)
            while _reports_in_time(connection, child.process, timeout):
                report = _unless_fatal(connection.recv())
                yield report
                if isinstance(report, Failed | Finished):
                    return
                probe = report.probe if isinstance(report, Trying) else probe
            yield Failed(f"{probe}: no result after {timeout:g} s")
        except (EOFError, ConnectionError):
            status = child.process.wait() or 0
            if status == -signal.SIGKILL:  # No kernel does this to itself, but the OOM killer does.
                raise LacksMemory("was killed") from None
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            yield Failed(f"{probe}: the process died ({ending})")


def _reports_in_time(connection: Connection, child: psutil.Process, timeout: float) -> bool:
    """Whether a report comes in time. The time that a child spends waiting for a core does not count."""
    spent = 0.0
    used = cpu_seconds(child)
    while spent < timeout:
        if connection.poll(POLL_SECONDS):
            return True
        before, used = used, cpu_seconds(child)
        with suppress(psutil.NoSuchProcess):  # The next poll finds the connection closed.
            state = child.status()
            if state == psutil.STATUS_STOPPED:
                raise Interrupted("was stopped")
            is_held_up = state in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            spent += min(POLL_SECONDS, used - before) if is_held_up else POLL_SECONDS
    return False
