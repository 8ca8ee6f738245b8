"""Runs engines in turn on the same requests, and records each beside the hardware's limit."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Protocol

from tp_engine.benchmarks.compare.machine import Gauge, Machine, in_own_process, measure
from tp_engine.benchmarks.compare.results import OURS, Results, Row
from tp_engine.benchmarks.compare.workloads import UNITS, Prompts, Workload
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec

log = logging.getLogger("tp_engine")
MEASURE_TIMEOUT = 180.0  # Seconds.
IDLE_WINDOW = 0.25  # Seconds over which an engine must be idle.
IDLE_WINDOWS = 20  # How many of them to wait.
IDLE_SHARE = 0.05  # Of one core.


class Contender(Protocol):
    """An engine in a race."""

    label: str

    def skips(self, workload: Workload) -> bool: ...

    def seconds(self, workload: Workload, prompts: Prompts, decoys: Prompts) -> float:
        """Time the workload once on `prompts`. Any warming up uses `decoys`."""

    def cpu_seconds(self) -> float:
        """What its live processes have used so far."""

    def remarks(self) -> list[str]: ...

    def close(self) -> None: ...


@dataclass
class Track:
    """A machine, and the results that races on it add to."""

    results: Results
    device: str
    runs: int
    machine: Machine | None = None
    gauge: Gauge | None = None  # If there is one, it is read before and after each of the engine's turns.
    _readings: dict[str, list[Machine]] = field(default_factory=dict, init=False)  # By row.

    def measure_machine(self, tiny: bool, timeout: float = MEASURE_TIMEOUT) -> None:
        log.info("measuring the machine")
        row = Row("machine", "")
        with row.cell(OURS).catching():
            if self.gauge:
                self.machine = self.gauge.read()
            else:
                self.machine = in_own_process(timeout, measure, self.device, tiny)
            self.results.facts["machine"] = asdict(self.machine)
            self.results.notes.append(str(self.machine))
        if not self.machine:
            self.results.add(row)

    def race(
        self,
        contenders: Sequence[Contender],
        workloads: Sequence[Workload],
        spec: ModelSpec,
        options: EngineOptions,
    ) -> None:
        """Each round has new prompts, and another contender first. All are closed at the end."""
        rows = [self._add_row(workload) for workload in workloads]
        with ExitStack() as stack:
            for contender in contenders:
                stack.callback(contender.close)
            for turn in range(self.runs):
                first = turn % len(contenders)
                in_order = [*contenders[first:], *contenders[:first]]
                for workload, row in zip(workloads, rows, strict=True):
                    self._run_round(in_order, workload, row, spec, turn)
            for workload, row in zip(workloads, rows, strict=True):
                self._set_limit(row, workload, spec, options)
            for contender in contenders:
                self.results.notes += contender.remarks()

    def _add_row(self, workload: Workload) -> Row:
        row = Row(
            str(workload),
            UNITS[workload.kind],
            lower_is_better=workload.kind in ("turn", "launch"),
            target=workload.target,
        )
        return self.results.add(row)

    def _run_round(
        self, contenders: list[Contender], workload: Workload, row: Row, spec: ModelSpec, turn: int
    ) -> None:
        prompts = workload.prompts(spec, draw=2 * turn)
        decoys = workload.prompts(spec, draw=2 * turn + 1)
        for contender in contenders:
            if contender.skips(workload):
                continue
            cell = row.cell(contender.label)
            if cell.error:
                continue
            self._wait_until_idle([other for other in contenders if other is not contender])
            log.info("run %d of %d: %s on %s", turn + 1, self.runs, contender.label, workload)
            with cell.catching(), self._measuring(row, contender):
                cell.runs.append(workload.figure(contender.seconds(workload, prompts, decoys)))
                log.info("  %.4g %s", cell.runs[-1], row.unit)

    @contextmanager
    def _measuring(self, row: Row, contender: Contender) -> Iterator[None]:
        """Keeps the best rates that the machine shows just before and just after a turn of the engine."""
        if self.gauge is None or self.machine is None or contender.label != OURS:
            yield
            return
        before = self.gauge.read()
        yield
        reading = before.best_with(self.gauge.read())
        self._readings.setdefault(row.name, []).append(reading)
        self.results.facts.setdefault("readings", {}).setdefault(row.name, []).append(asdict(reading))

    def _set_limit(self, row: Row, workload: Workload, spec: ModelSpec, options: EngineOptions) -> None:
        if self.machine is None or workload.kind == "launch":
            return
        readings = self._readings.get(row.name, [self.machine])
        row.limit = median(self._limit(workload, spec, options, machine) for machine in readings)
        if OURS in row.values and "float32" in self.machine.other_rates and not row.lower_is_better:
            rate = median(machine.other_rates["float32"] for machine in readings)
            row.against_float32 = row.values[OURS] / workload.figure(workload.matmul_flops(spec) / rate)

    def _limit(self, workload: Workload, spec: ModelSpec, options: EngineOptions, machine: Machine) -> float:
        cards = (options.tp_size or 1) if self.device == "cuda" else 1
        fp8_rate = cards * machine.other_rates.get("fp8", 0.0)
        kv_dtype = spec.precision.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
        return workload.limit(
            spec, kv_dtype, cards * machine.bandwidth, cards * machine.matmul_rate, fp8_rate
        )

    def _wait_until_idle(self, waiting: list[Contender]) -> None:
        """A loaded engine that spins would slow the one whose turn it is."""
        for _ in range(IDLE_WINDOWS):
            readings = [(contender, contender.cpu_seconds()) for contender in waiting]
            loaded = [(contender, before) for contender, before in readings if before > 0]
            if not loaded:
                return
            time.sleep(IDLE_WINDOW)
            allowed = IDLE_SHARE * IDLE_WINDOW
            waiting = [
                contender for contender, before in loaded if contender.cpu_seconds() - before > allowed
            ]
        for contender in waiting:
            note = f"{contender.label} used the CPU while idle, which slows the others. Race them without it."
            if note not in self.results.notes:
                self.results.notes.append(note)
