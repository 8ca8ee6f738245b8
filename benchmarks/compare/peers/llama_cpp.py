"""llama.cpp and its fork ik_llama.cpp, each timed by its own llama-batched-bench.

That program draws its own tokens and does not sample.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tp_engine.benchmarks.compare.peers.model_files import ModelFiles, run_program
from tp_engine.benchmarks.compare.peers.process import last_error
from tp_engine.benchmarks.compare.workloads import Prompts, Workload
from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.declarations.sharding import round_up
from tp_engine.errors import EngineError

BENCH = "llama-batched-bench"
QUANTIZE = "llama-quantize"
PLAIN_TYPES = ("F16", "BF16")
QUANTIZED_TYPES = {8: "Q8_0", 4: "Q4_0"}  # By bits.
SAME_FILE = "the same file"  # In place of a type, when the model is itself a GGUF file.
ATTEMPTS = 4  # It does not flush its log as it exits, so it sometimes loses its result.
CONTEXT_STEP = 256  # llama.cpp sizes each sequence's cache in these.
STILL_IN_THE_RUNNING = 1.2  # A setting this much slower than the best is not tried in later rounds.
# A row of the table that it prints. The seventh and ninth columns are seconds.
RESULT = re.compile(r"\| *\d+ (\|[^|]*){5}\| *(?P<decoding>[\d.]+) \|[^|]*\| *(?P<all>[\d.]+) \|")


class Fork(NamedTuple):
    """What tells one llama-batched-bench from another."""

    name: str
    stream_choices: tuple[str, ...]  # Each is flags that may be the fastest for one sequence.
    batch_choices: tuple[str, ...]  # For several.
    sharing: str  # The flags that have the sequences share their prompt.


LLAMA_CPP = Fork(
    "llama.cpp",
    stream_choices=("-fa on", "-fa off"),
    batch_choices=("-fa on", "-fa off"),
    sharing="-pps -kvu",
)
# -rtr repacks the weights. Its flash attention takes a batch for one sequence, so it skips keys or aborts.
IK_LLAMA_CPP = Fork(
    "ik_llama.cpp",
    stream_choices=("-fa on -rtr", "-fa off -rtr"),
    batch_choices=("-fa off -rtr",),
    sharing="-pps",
)


class Setting(NamedTuple):
    """One way to run a fork."""

    file_type: str
    flags: str

    def __str__(self) -> str:
        return f"{self.file_type} with {self.flags}"


@dataclass(frozen=True)
class GgufFiles:
    """The model as both forks read it."""

    files: ModelFiles
    quantizer: Path
    plain_types: Sequence[str] = PLAIN_TYPES

    @property
    def types(self) -> Sequence[str]:
        """Those with as many bits as the engine's format."""
        if is_gguf(self.files.spec.path):
            return [SAME_FILE]
        return self.plain_types if self.files.bits == 16 else [QUANTIZED_TYPES[self.files.bits]]

    def path(self, file_type: str) -> Path:
        if file_type == SAME_FILE:
            return self.files.spec.path.absolute()
        return self.files.path(f"{file_type}.gguf", partial(self._write, file_type))

    def _write(self, file_type: str, path: Path) -> None:
        spec = self.files.spec
        if file_type in PLAIN_TYPES:
            from tp_engine.benchmarks.compare.peers.gguf_file import write_gguf  # gguf is an extra.

            write_gguf(spec, path, file_type)
            return
        # It gets 8 bits for the matrices that have them in our int4, and no more anywhere else.
        embedding = "q8_0" if spec.arch.tied else file_type.lower()
        types = ["--pure", "--token-embedding-type", embedding, "--output-tensor-type", "q8_0"]
        types += ["--tensor-type", "attn_v=q8_0"]
        run_program(self.quantizer, [*types, self.path("F16"), path, file_type])


class LlamaCpp:
    """A contender whose time is that of its best setting."""

    def __init__(self, fork: Fork, folder: Path, gguf: GgufFiles, threads: int) -> None:
        self._fork = fork
        self._program = folder / BENCH
        self._gguf = gguf
        self._threads = threads
        file_type = QUANTIZED_TYPES.get(gguf.files.bits, "16-bit")
        self.label = fork.name if SAME_FILE in gguf.types else f"{fork.name} {file_type}"
        self._settings: dict[Workload, list[Setting]] = {}  # The best first.

    def skips(self, workload: Workload) -> bool:
        return False

    def seconds(self, workload: Workload, prompts: Prompts, decoys: Prompts) -> float:
        settings = self._settings.get(workload) or self._every_setting(workload)
        times = {setting: self._time(workload, setting) for setting in settings}
        best = min(times.values())
        in_the_running = [setting for setting in times if times[setting] <= STILL_IN_THE_RUNNING * best]
        self._settings[workload] = sorted(in_the_running, key=times.__getitem__)
        return best

    def cpu_seconds(self) -> float:
        return 0.0  # Nothing runs between its turns.

    def remarks(self) -> list[str]:
        return [
            f"{self.label} was fastest on {workload} as {best}."
            for workload, (best, *_) in self._settings.items()
        ]

    def close(self) -> None:
        """It holds nothing."""

    def _every_setting(self, workload: Workload) -> list[Setting]:
        choices = self._fork.stream_choices if workload.sequences == 1 else self._fork.batch_choices
        return [Setting(*values) for values in product(self._gguf.types, choices)]

    def _time(self, workload: Workload, setting: Setting) -> float:
        flags = setting.flags
        only_decodes = workload.kind == "decode"
        # Otherwise the prompt's own forward gives the first token.
        steps = workload.output_len if only_decodes else workload.output_len - 1
        if workload.prefix_len:
            # It shares a whole prompt or nothing, so it is spared the tokens that follow a common prefix.
            prompt_len = workload.prefix_len
            context = round_up(prompt_len + workload.sequences * steps + 1, CONTEXT_STEP)
            flags = f"{flags} {self._fork.sharing}"
        else:
            prompt_len = workload.input_len
            context = workload.sequences * round_up(prompt_len + steps + 1, CONTEXT_STEP)
        values = {
            "-m": self._gguf.path(setting.file_type),
            "-c": context,
            "-t": self._threads,
            "-npp": prompt_len,
            "-ntg": steps,
            "-npl": workload.sequences,
        }
        arguments = [word for flag in values.items() for word in flag]
        for _ in range(ATTEMPTS):
            output = run_program(self._program, [*arguments, *flags.split()])
            if found := RESULT.search(output):
                return float(found["decoding" if only_decodes else "all"])
        raise EngineError(f"{BENCH} gave no time: {last_error(output)}")
