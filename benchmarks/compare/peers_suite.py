"""The default suite: the engine and each installed peer on one model."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tp_engine.benchmarks.compare.machine import Gauge, cores
from tp_engine.benchmarks.compare.peers.llama_cpp import (
    BENCH,
    IK_LLAMA_CPP,
    LLAMA_CPP,
    PLAIN_TYPES,
    QUANTIZE,
    GgufFiles,
    LlamaCpp,
)
from tp_engine.benchmarks.compare.peers.model_files import ModelFiles, nominal_bits
from tp_engine.benchmarks.compare.peers.openvino import OpenVino
from tp_engine.benchmarks.compare.peers.process import Process
from tp_engine.benchmarks.compare.race import MEASURE_TIMEOUT, Contender, Track
from tp_engine.benchmarks.compare.results import OURS
from tp_engine.benchmarks.compare.workloads import Workload
from tp_engine.checkpoints.gguf.files import is_gguf
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.errors import InputError
from tp_engine.packages import require

WORKLOADS = (
    Workload("single", sequences=1, input_len=16, output_len=128),
    Workload("prefill", sequences=1, input_len=512, output_len=1, kind="prefill"),
    Workload("batch", sequences=32, input_len=128, output_len=64),
    Workload("shared", sequences=32, input_len=16, output_len=64, prefix_len=1024),
    Workload("launch", sequences=1, input_len=16, output_len=1, kind="launch"),
)
# It runs only if named. Its prompt is whole pages, which the prefix cache holds, and one token.
DECODE = Workload("decode", sequences=1, input_len=4097, output_len=64, kind="decode")
# By workload. Models with 4 bits or with experts have some of their own.
TARGETS = {
    "single": "85% of the limit",
    "decode": "85% of the limit",
    "prefill": "1.8x the best",
    "batch": "1.8x the best",
    "shared": "2.5x the best",
    "launch": "0.8x transformers",
}
LOWER_SHARES = {"single": "80% of the limit", "decode": "80% of the limit"}
INT4_TARGETS = LOWER_SHARES | {"prefill": "2x the best", "batch": "2x the best"}
EXPERTS_TARGETS = LOWER_SHARES | {"prefill": "1.5x the best", "batch": "", "shared": ""}
PEERS = (
    "transformers-float32",
    "transformers-bfloat16",
    "llama.cpp",
    "ik_llama.cpp",
    "openvino",
    "vllm-float32",
    "vllm-bfloat16",
)
GGUF_PEERS = ("llama.cpp", "ik_llama.cpp")
COMPILED_PEERS = ("compiled-float32", "compiled-bfloat16")  # transformers again. They run only if named.
LAUNCH_RANKS = 2
VLLM_CACHE_GIB = "4"
VLLM_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass(frozen=True)
class Peers:
    """The peers that the user has asked for, and where those that are not Python packages are."""

    names: list[str] | None  # Each is the start of one or more peers' names. None is all that are installed.
    llama_cpp: Path | None = None
    ik_llama_cpp: Path | None = None
    openvino_python: Path | None = None
    vllm_python: Path | None = None
    gguf_types: Sequence[str] = PLAIN_TYPES
    models_dir: Path | None = None

    def chosen(self, spec: ModelSpec) -> list[str]:
        """The peers to race, or an InputError for one that was asked for and cannot run."""
        beginnings = tuple(self.names or self._installed(spec))
        chosen = [name for name in (*PEERS, *COMPILED_PEERS) if name.startswith(beginnings)]
        if "ik_llama.cpp" in chosen and not _has_programs(self.ik_llama_cpp, BENCH):
            raise InputError(f"ik_llama.cpp needs --ik_llama_cpp, a folder with {BENCH}.")
        for fork in GGUF_PEERS:  # Both read the files that llama.cpp quantizes.
            if fork in chosen:
                if not _has_programs(self.llama_cpp, BENCH, QUANTIZE):
                    raise InputError(f"{fork} needs --llama_cpp, a folder with {BENCH} and {QUANTIZE}.")
                require("Writing llama.cpp's model file", "gguf")
        if "openvino" in chosen and not _is_program(self.openvino_python):
            raise InputError(
                "OpenVINO needs --openvino_python, the Python program of an environment that has it."
            )
        if any(name.startswith("vllm") for name in chosen) and not _is_program(self.vllm_python):
            raise InputError("vLLM needs --vllm_python, the Python program of an environment that has it.")
        if is_gguf(spec.path):
            if not set(chosen) <= set(GGUF_PEERS) or (chosen and spec.precision.quantization):
                raise InputError(
                    f"A GGUF file is raced as it is, and only beside {' and '.join(GGUF_PEERS)}. "
                    "Leave out the other peers, and --quantization."
                )
        elif chosen and not (spec.path / "config.json").is_file():
            raise InputError(
                f"The peers cannot read {spec.name}. Give the Hugging Face model itself, or --peers none."
            )
        return chosen

    def _installed(self, spec: ModelSpec) -> list[str]:
        places = {
            "llama.cpp": self.llama_cpp,
            "ik_llama.cpp": self.ik_llama_cpp,
            "openvino": self.openvino_python,
        }
        names = [name for name, place in places.items() if place]
        if is_gguf(spec.path):
            return [name for name in names if name in GGUF_PEERS]
        if spec.precision.quantization:  # Only these quantize as we do.
            return names
        names.append("transformers")
        if self.vllm_python:
            names.append("vllm")
        return names


def _has_programs(folder: Path | None, *names: str) -> bool:
    return folder is not None and all(_is_program(folder / name) for name in names)


def _is_program(path: Path | None) -> bool:
    return path is not None and path.is_file() and os.access(path, os.X_OK)


def engine_process(options: EngineOptions) -> Process:
    return Process(OURS, OURS, asdict(options))


def transformers_process(spec: ModelSpec, device: str, dtype: str, compiler: str | None = None) -> Process:
    settings = {"model": str(spec.path), "device": device, "dtype": dtype, "compiler": compiler}
    label = f"transformers {dtype}, compiled" if compiler else f"transformers {dtype}"
    return Process(label, "transformers", settings | {"random_weights": spec.random_weights})


def run(
    track: Track,
    options: EngineOptions,
    spec: ModelSpec,
    workloads: list[Workload],
    peers: Peers,
    tiny: bool,
) -> None:
    names = peers.chosen(spec)  # A peer that cannot run is refused before anything is timed.
    targets = _targets(spec)
    workloads = [replace(each, target=targets[each.name]) for each in workloads]
    launches = [workload for workload in workloads if workload.kind == "launch"]
    loaded = [workload for workload in workloads if workload.kind != "launch"]
    with ExitStack() as stack:
        files = stack.enter_context(closing(ModelFiles(spec, peers.models_dir)))
        if track.device == "cpu":
            weights = {16: spec.precision.dtype, 8: "int8", 4: "int4"}[files.bits]
            track.gauge = stack.enter_context(closing(Gauge(tiny, weights, MEASURE_TIMEOUT)))
        track.measure_machine(tiny)
        contenders = {name: _contender(name, peers, files, track.device, workloads) for name in names}
        if loaded:
            track.race([engine_process(options), *contenders.values()], loaded, spec, options)
        track.gauge = None  # A launch has no limit.
    if launches:
        ranks = options.tp_size or LAUNCH_RANKS
        ours = engine_process(replace(options, tp_size=ranks, stats=None))
        eager = [contenders[name] for name in names if name.startswith("transformers")]
        launches = [replace(launch, name=f"launch at tp_size {ranks}") for launch in launches]
        track.race([ours, *eager], launches, spec, options)


def _targets(spec: ModelSpec) -> dict[str, str]:
    if any(weight.experts for weight in Shard(spec.arch, spec.precision).weights):
        return TARGETS | EXPERTS_TARGETS
    if is_gguf(spec.path):
        return TARGETS
    return TARGETS | INT4_TARGETS if nominal_bits(spec) == 4 else TARGETS


def _contender(
    name: str, peers: Peers, files: ModelFiles, device: str, workloads: list[Workload]
) -> Contender:
    family, _, dtype = name.partition("-")
    if peers.llama_cpp:
        gguf = GgufFiles(files, peers.llama_cpp.absolute() / QUANTIZE, peers.gguf_types)
        if family == "llama.cpp":
            return LlamaCpp(LLAMA_CPP, peers.llama_cpp.absolute(), gguf, cores())
        if family == "ik_llama.cpp" and peers.ik_llama_cpp:
            return LlamaCpp(IK_LLAMA_CPP, peers.ik_llama_cpp.absolute(), gguf, cores())
    if family == "openvino" and peers.openvino_python:
        return OpenVino(peers.openvino_python.absolute(), files, cores())
    if family == "vllm" and peers.vllm_python:
        return _vllm_process(peers.vllm_python, files.spec, dtype, workloads)
    compiler = "inductor" if family == "compiled" else None
    return transformers_process(files.spec, device, dtype, compiler)


def _vllm_process(python: Path, spec: ModelSpec, dtype: str, workloads: list[Workload]) -> Process:
    # Left alone, it keeps a core out of the forward, which is half of a small machine.
    bound = ",".join(map(str, sorted(os.sched_getaffinity(0))[: cores()]))
    defaults = {"VLLM_CPU_KVCACHE_SPACE": VLLM_CACHE_GIB, "VLLM_CPU_OMP_THREADS_BIND": bound}
    settings = {
        "model": str(spec.path),
        "dtype": dtype,
        "load_format": "dummy" if spec.random_weights else "auto",
        "max_model_len": 1 + max(each.prefix_len + each.input_len + each.output_len for each in workloads),
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
    }
    environment = defaults | dict(os.environ) | VLLM_ENVIRONMENT
    return Process(f"vLLM {dtype}", "vllm", settings, python=str(python.absolute()), environment=environment)
