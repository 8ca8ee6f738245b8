"""Everything on one GPU within a time limit and with no network: whole-engine runs, kernels, a baseline."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tp_engine.benchmarks.compare.kernels import kernel_rows
from tp_engine.benchmarks.compare.machine import Machine, cores, in_own_process
from tp_engine.benchmarks.compare.peers.process import EXIT_TIMEOUT
from tp_engine.benchmarks.compare.peers_suite import engine_process, transformers_process
from tp_engine.benchmarks.compare.race import MEASURE_TIMEOUT, Track
from tp_engine.benchmarks.compare.results import OURS, Cell, Row
from tp_engine.benchmarks.compare.workloads import Workload
from tp_engine.config import EngineOptions
from tp_engine.frontend.models import resolve
from tp_engine.kernels.backends import make_ops

log = logging.getLogger("tp_engine")
TIME_LIMIT = 450.0  # Seconds.
KERNELS_SECONDS = 90.0  # The most that the kernels' rows get.
KERNEL_GRACE = 20.0  # Of those, the seconds kept for the process's start and for its last row.
SHAPES = Path(__file__).parents[1] / "model_shapes"
LARGE = "llama-3.1-8b"
SMALL = "llama-3.2-1b"
LIMITS = {"max_seq_len": 4096, "max_batch_size": 1024}
TINY_LIMITS = {"max_seq_len": 256, "max_batch_size": 4, "max_tokens_in_paged_kvcache": 4096}
TINY_SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

STREAM = Workload("one stream", sequences=1, input_len=16, output_len=256)
SHORT = Workload("offline 128/128", sequences=1024, input_len=128, output_len=128)
LONG = Workload("offline 1000/1000", sequences=256, input_len=1000, output_len=1000)
SUMMARY = Workload("offline 2048/128", sequences=128, input_len=2048, output_len=128)
# 256 sequences of this length that share nothing would not fit beside the weights in 80 GB.
UNSHARED = Workload("decode, unshared", sequences=128, input_len=2064, output_len=128, kind="decode")
SHARED = replace(UNSHARED, name="decode, shared", prefix_len=2048, input_len=16)
LAUNCH = Workload("launch", sequences=1, input_len=16, output_len=1, kind="launch")


@dataclass(frozen=True)
class Race:
    """The workloads that one start of an engine runs, each with its target on an H100."""

    model: str
    quantization: str | None
    targets: dict[Workload, str]
    seconds: float  # An estimate for an H100, with the start. It does not begin with less time left.
    is_baseline: bool = False  # Compiled transformers runs it, and not the engine.

    @property
    def label(self) -> str:
        return f"{self.model} {self.quantization or 'bf16'}"

    def __str__(self) -> str:
        workloads = ", ".join(workload.name for workload in self.targets)
        return f"{'transformers on ' if self.is_baseline else ''}{self.label} ({workloads})"


HEADLINES = (
    Race(LARGE, None, {STREAM: "175", SHORT: "19,000"}, seconds=45),
    Race(LARGE, "int4", {STREAM: "510"}, seconds=30),
    Race(LARGE, "fp8", {STREAM: "300", SHORT: "31,100"}, seconds=45),
)
SHARING = Race(LARGE, None, {UNSHARED: "", SHARED: "2x unshared"}, seconds=60)
LAUNCHING = Race(SMALL, None, {STREAM: "70% of the limit", LAUNCH: "10, plus the weights"}, seconds=90)
BASELINE = Race(LARGE, None, {STREAM: ""}, seconds=150, is_baseline=True)
OTHERS = (
    SHARING,
    LAUNCHING,
    Race(LARGE, "fp8", {LONG: "16,700", SUMMARY: "3,800"}, seconds=70),
    Race(LARGE, None, {LONG: "", SUMMARY: ""}, seconds=90),
    BASELINE,
    Race(SMALL, "int4", {STREAM: ""}, seconds=60),
    Race(SMALL, "fp8", {STREAM: ""}, seconds=60),
    Race(LARGE, None, {SHORT: ""}, seconds=240, is_baseline=True),
    Race(SMALL, None, {STREAM: ""}, seconds=120, is_baseline=True),
)
TINY_OTHERS = (SHARING, LAUNCHING, BASELINE)  # At tiny sizes the rest would only repeat these.


def run(track: Track, given: dict[str, Any], tiny: bool, time_limit: float) -> None:
    with TemporaryDirectory(prefix="tp-engine-tiny-") as scratch:
        shapes = _write_tiny_shapes(Path(scratch)) if tiny else SHAPES
        Suite(track, given, tiny, shapes, time_limit).run()


class Suite:
    """Runs the most telling parts first. A part that there is no time for is left out, and named.

    Whatever is running at the deadline is ended and fails, so a hang cannot pass for a lack of time.
    """

    def __init__(
        self, track: Track, given: dict[str, Any], tiny: bool, shapes: Path, time_limit: float
    ) -> None:
        self.track = track
        self.tiny = tiny
        self.shapes = shapes
        limits = TINY_LIMITS if tiny else LIMITS
        self.options: dict[str, Any] = limits | given | {"dtype": "bfloat16", "random_weights": True}
        self.deadline = time.monotonic() + time_limit - EXIT_TIMEOUT
        self.left_out: list[str] = []

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self) -> None:
        self.track.measure_machine(self.tiny, timeout=max(0, min(MEASURE_TIMEOUT, self.seconds_left)))
        first, *headlines = HEADLINES
        self._race(first)  # However short the time is: a run that measures nothing must not pass.
        for race in headlines:
            self._if_time_allows(str(race), race.seconds, partial(self._race, race))
        self._if_time_allows("the kernels", KERNELS_SECONDS, self._add_kernels)
        for race in TINY_OTHERS if self.tiny else OTHERS:
            self._if_time_allows(str(race), race.seconds, partial(self._race, race))
        self._add_notes()

    def _if_time_allows(self, name: str, seconds: float, part: Callable[[], None]) -> None:
        if seconds <= self.seconds_left:
            part()
        else:
            self.left_out.append(name)

    def _race(self, race: Race) -> None:
        model = str(self.shapes / race.model)
        options = EngineOptions(model=model, quantization=race.quantization, **self.options)
        _, spec, *_ = resolve(options, options.tp_size or 1)
        if race.is_baseline:
            compiler = "eager" if self.tiny else "inductor"  # The first traces the graph, and builds no code.
            process = transformers_process(spec, self.track.device, "bfloat16", compiler)
        else:
            process = engine_process(options)
        process.deadline = self.deadline
        workloads = []
        for workload, target in race.targets.items():
            sized = workload.shrunk() if self.tiny else workload
            workloads.append(replace(sized, name=f"{race.label}, {workload.name}", target=target))
        self.track.race([process], workloads, spec, options)

    def _add_kernels(self) -> None:
        log.info("checking and timing the kernels")
        track = self.track
        triton = track.device == "cuda" or self.options.get("kernels") == "triton"
        seconds = self.seconds_left if self.tiny else KERNELS_SECONDS
        deadline = time.monotonic() + seconds - KERNEL_GRACE
        work = partial(_time_kernels, track.device, triton, track.machine, self.tiny, deadline)
        whole = Cell()
        with whole.catching():
            rows, is_complete = in_own_process(seconds, work)
            for row in rows:
                track.results.add(row)
            if not is_complete:
                self.left_out.append("the last of the kernels")
        if whole.error:
            track.results.add(Row("kernels", "microseconds", cells={OURS: whole}))

    def _add_notes(self) -> None:
        results = self.track.results
        speeds = {name.partition(":")[0]: row.values.get(OURS) for name, row in results.rows.items()}
        shared = speeds.get(f"{SHARING.label}, {SHARED.name}")
        unshared = speeds.get(f"{SHARING.label}, {UNSHARED.name}")
        if shared and unshared:
            results.notes.append(
                f"Decoding with a shared prefix is {shared / unshared:.2f}x as fast as without."
            )
        results.notes.append("The weights are random. The targets are for an H100.")
        if self.left_out:
            results.notes.append(f"Left out, for a longer --time_limit: {'; '.join(self.left_out)}.")


def _write_tiny_shapes(folder: Path) -> Path:
    for model in (LARGE, SMALL):
        config = json.loads((SHAPES / model / "config.json").read_text()) | TINY_SHAPE
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(config))
    return folder


def _time_kernels(
    kind: str, triton: bool, machine: Machine | None, tiny: bool, deadline: float
) -> tuple[list[Row], bool]:
    """The rows measured by the deadline, and whether those are all of them."""
    device = torch.device(kind)
    dtype = "bfloat16" if kind == "cuda" else "float32"
    rows = []
    for row in kernel_rows(partial(make_ops, device, triton, threads=cores()), device, dtype, machine, tiny):
        rows.append(row)
        if time.monotonic() > deadline:
            return rows, False
    return rows, True
