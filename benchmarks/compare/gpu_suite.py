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
from tp_engine.benchmarks.compare.peers.process import EXIT_TIMEOUT, WARM_UP_TOKENS
from tp_engine.benchmarks.compare.peers_suite import engine_process, transformers_process
from tp_engine.benchmarks.compare.race import MEASURE_TIMEOUT, Track
from tp_engine.benchmarks.compare.results import OURS, Cell, Row
from tp_engine.benchmarks.compare.workloads import Workload
from tp_engine.config import EngineOptions
from tp_engine.frontend.models import resolve
from tp_engine.kernels.backends import Backend, make_ops
from tp_engine.kernels.implementations import AS_PREFERRED
from tp_engine.startup_check.verdicts import read_selection

log = logging.getLogger("tp_engine")
TIME_LIMIT = 450.0  # Seconds.
KERNELS_SECONDS = 90.0  # The most that the kernels' rows get.
KERNEL_GRACE = 20.0  # Of those, the seconds kept for the process's start and for its last row.
SHAPES = Path(__file__).parents[1] / "model_shapes"
LARGE = "llama-3.1-8b"
SMALL = "llama-3.2-1b"
MOE = "qwen3.5-35b-a3b-fp8"
HYBRID = "qwen3.5-9b"
MLA = "deepseek-v2-lite"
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
# As many as an fp8 KV cache holds at once in 80 GB. A 16-bit cache holds half of them.
LONG = Workload("offline 1000/1000", sequences=448, input_len=1000, output_len=1000)
SUMMARY = Workload("offline 2048/128", sequences=128, input_len=2048, output_len=128)
# 256 sequences of this length that share nothing would not fit beside the weights in 80 GB.
UNSHARED = Workload("decode, unshared", sequences=128, input_len=2064, output_len=128, kind="decode")
SHARED = replace(UNSHARED, name="decode, shared", prefix_len=2048, input_len=16)
SERVING = Workload("offline 1024/128", sequences=256, input_len=1024, output_len=128, kind="total")
BATCH = Workload("decode, a batch", sequences=32, input_len=1024, output_len=128, kind="decode")
TURN = Workload("an agent's turn", sequences=1, prefix_len=32768, input_len=32, output_len=1, kind="turn")
# A decode step at that context, with the same time on the host to send and look up the prompt.
STEP = replace(TURN, name="one token on that context", input_len=1)
LAUNCH = Workload("launch", sequences=1, input_len=16, output_len=1, kind="launch")


@dataclass(frozen=True)
class Race:
    """The workloads that one start of an engine runs, each with its target on an H100."""

    model: str
    quantization: str | None
    targets: dict[Workload, str]
    seconds: float  # An estimate for an H100, with the start. It does not begin with less time left.
    kv_cache_dtype: str = "auto"  # It is fp8 where the published figure behind a target had an fp8 cache.
    is_baseline: bool = False  # Compiled transformers runs it, and not the engine.

    @property
    def label(self) -> str:
        weights = "" if self.model == MOE else f" {self.quantization or 'bf16'}"  # That one's name has it.
        return f"{self.model}{weights}{' with an fp8 KV cache' * (self.kv_cache_dtype == 'fp8')}"

    @property
    def options(self) -> dict[str, Any]:
        """The engine's options, other than the model."""
        longest = max(it.prefix_len + it.input_len + it.output_len for it in self.targets)
        return LIMITS | {
            "max_seq_len": max(LIMITS["max_seq_len"], longest + WARM_UP_TOKENS),
            "quantization": self.quantization,
            "kv_cache_dtype": self.kv_cache_dtype,
            "dtype": "bfloat16",
            "random_weights": True,
        }

    def __str__(self) -> str:
        workloads = ", ".join(workload.name for workload in self.targets)
        return f"{'transformers on ' if self.is_baseline else ''}{self.label} ({workloads})"


TURNS = Race(LARGE, None, {STREAM: "190", SHORT: "20,000", STEP: "", TURN: "1.5x one token"}, seconds=45)
LLAMA_HEADLINES = (
    TURNS,
    Race(LARGE, "fp8", {SHORT: "31,100", SUMMARY: "3,800"}, seconds=35, kv_cache_dtype="fp8"),
    Race(LARGE, "int4", {STREAM: "510"}, seconds=20),
    Race(LARGE, "fp8", {STREAM: "350"}, seconds=20),
)
HEADLINES = (
    *LLAMA_HEADLINES,
    Race(MOE, None, {SERVING: "55,500, on an H200", BATCH: "80% of the limit"}, seconds=40),
    Race(HYBRID, None, {SERVING: "37,900"}, seconds=30),
    Race(MLA, None, {SERVING: "", BATCH: "80% of the limit"}, seconds=35),
)
SHARING = Race(LARGE, None, {UNSHARED: "", SHARED: "3x unshared"}, seconds=60)
LAUNCHING = Race(SMALL, None, {STREAM: "75% of the limit", LAUNCH: "10, plus the weights"}, seconds=90)
BASELINE = Race(LARGE, None, {STREAM: ""}, seconds=150, is_baseline=True)
OTHERS = (
    Race(LARGE, "fp8", {LONG: "16,700"}, seconds=70, kv_cache_dtype="fp8"),
    SHARING,
    LAUNCHING,
    Race(LARGE, None, {LONG: "", SUMMARY: ""}, seconds=120),
    BASELINE,
    Race(SMALL, "int4", {STREAM: ""}, seconds=60),
    Race(SMALL, "fp8", {STREAM: ""}, seconds=60),
    Race(LARGE, None, {SHORT: ""}, seconds=240, is_baseline=True),
    Race(SMALL, None, {STREAM: ""}, seconds=120, is_baseline=True),
)
# At tiny sizes the rest would only repeat these.
TINY_HEADLINES = LLAMA_HEADLINES[:3]
TINY_OTHERS = (SHARING, LAUNCHING, BASELINE)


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
        self.options: dict[str, Any] = (TINY_LIMITS if tiny else {}) | given  # These go before a race's own.
        self.deadline = time.monotonic() + time_limit - EXIT_TIMEOUT
        self.left_out: list[str] = []

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self) -> None:
        self.track.measure_machine(self.tiny, timeout=max(0, min(MEASURE_TIMEOUT, self.seconds_left)))
        first, *headlines = TINY_HEADLINES if self.tiny else HEADLINES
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
        options = EngineOptions(model=model, **race.options | self.options)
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
        pinned = self.options.get("kernel_selection")
        selection = read_selection(pinned) if pinned else AS_PREFERRED
        backend = Backend(torch.device(track.device), triton, cores(), selection)
        work = partial(_time_kernels, backend, track.machine, self.tiny, deadline)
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
        turn = speeds.get(f"{TURNS.label}, {TURN.name}")
        step = speeds.get(f"{TURNS.label}, {STEP.name}")
        if turn and step:
            results.notes.append(f"An agent's turn takes {turn / step:.2f}x as long as one token.")
        results.notes.append(
            "The targets come from figures that were published for other machines, and no peer has run here."
        )
        results.notes.append(
            "The weights are random. The targets are for an H100 unless they name another card."
        )
        if self.left_out:
            results.notes.append(f"Left out, for a longer --time_limit: {'; '.join(self.left_out)}.")


def _write_tiny_shapes(folder: Path) -> Path:
    for model in (LARGE, SMALL):
        config = json.loads((SHAPES / model / "config.json").read_text()) | TINY_SHAPE
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(config))
    return folder


def _time_kernels(
    backend: Backend, machine: Machine | None, tiny: bool, deadline: float
) -> tuple[list[Row], bool]:
    """The rows measured by the deadline, and whether those are all of them."""
    device = backend.device
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    make = partial(make_ops, device, backend.triton, threads=backend.threads, selection=backend.selection)
    rows = []
    for row in kernel_rows(make, device, dtype, machine, tiny):
        rows.append(row)
        if time.monotonic() > deadline:
            return rows, False
    return rows, True
