"""Time this machine, the engine and its peers side by side."""

import argparse
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from tp_engine import __version__
from tp_engine.benchmarks.bench.harness import NO_SPECULATION
from tp_engine.benchmarks.compare import gpu_suite, peers_suite, quality
from tp_engine.benchmarks.compare.chart import SVG, to_svg
from tp_engine.benchmarks.compare.peers.llama_cpp import PLAIN_TYPES
from tp_engine.benchmarks.compare.race import Track
from tp_engine.benchmarks.compare.results import JSON, MARKDOWN, Results
from tp_engine.benchmarks.compare.workloads import MAX_SEQUENCES, Workload
from tp_engine.config import check_number
from tp_engine.entrypoints.cli.options import add_engine_options, given_options
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.errors import InputError
from tp_engine.frontend.models import check_files, make_options, resolve
from tp_engine.launch.mpirun import users_launch
from tp_engine.user_files.replacing import Output, check_outputs

REPORT_KINDS = {"md": MARKDOWN, "json": JSON, "svg": SVG}  # By suffix.
WORKLOADS = {workload.name: workload for workload in (*peers_suite.WORKLOADS, peers_suite.DECODE)}
PEER_FLAGS = (
    "workloads",
    "peers",
    "llama_cpp",
    "ik_llama_cpp",
    "openvino_python",
    "vllm_python",
    "gguf_types",
    "peer_models",
    "sequences",
)
# The flags that each suite decides for itself, or has no use for.
REFUSED = {
    "peers": ("formats", "time_limit"),
    "gpu": (*PEER_FLAGS, "formats", "model", "dtype", "quantization", "random_weights"),
    "quality": (*PEER_FLAGS, "time_limit", "quantization", "kv_cache_dtype", "random_weights"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = "race peers; check and time a GPU; or weigh each quantization"
    add_flag(parser, ["suite"], str, suites, choices=tuple(REFUSED), default="peers")
    add_flag(parser, ["runs"], int, "report the median of this many (default: 3, and 1 for the gpu suite)")
    add_flag(parser, ["time_limit"], float, "seconds that the gpu suite may take (default: 450)")
    add_flag(parser, ["tiny"], bool, "check the suite itself, at sizes that time nothing", default=False)
    add_flag(parser, ["output_dir"], Path, "write SUITE.md, SUITE.json and SUITE.svg here", metavar="DIR")
    add_flag(parser, ["overwrite"], bool, "replace files of those names that are not earlier reports")
    peers = ["none", "transformers", "vllm", "compiled", *peers_suite.PEERS, *peers_suite.COMPILED_PEERS]
    workloads = f"{', '.join(WORKLOADS)} (default: all but decode); batch=8x96/32 gives one other sizes"
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help=workloads)
    add_flag(parser, ["sequences"], int, "of the batch and shared workloads (default: 32)")
    _add_names(parser, "peers", peers, "default: those installed")
    _add_names(parser, "formats", list(quality.FORMATS), "of the quality suite; default: all")
    add_flag(parser, ["llama_cpp"], Path, "the folder of llama.cpp's programs", metavar="DIR")
    _add_names(parser, "gguf_types", list(PLAIN_TYPES), "16-bit files for llama.cpp to try; default: both")
    add_flag(parser, ["ik_llama_cpp"], Path, "the folder of ik_llama.cpp's programs", metavar="DIR")
    add_flag(parser, ["openvino_python"], Path, "a Python that has OpenVINO GenAI")
    add_flag(parser, ["vllm_python"], Path, "a Python that has vLLM")
    keep = "keep the peers' model files here for later runs"
    add_flag(parser, ["peer_models", "gguf_dir"], Path, keep, metavar="DIR")
    add_engine_options(parser)


def _add_names(parser: argparse.ArgumentParser, flag: str, names: list[str], note: str) -> None:
    help = f"{', '.join(names)} ({note})"
    parser.add_argument(f"--{flag}", nargs="+", choices=names, metavar="NAME", help=help)


def run(args: argparse.Namespace) -> int:
    given = given_options(args)
    _check(args, given)
    runs = args.runs or (1 if args.suite == "gpu" else 3)
    track = Track(Results(""), _device(args), runs)
    versions = {name: version(name) for name in ("torch", "transformers")}
    track.results.facts = {"options": given, "versions": {"tp-engine": __version__, **versions}}
    reports = _reports(args)
    if args.suite == "gpu":
        check_outputs(reports.values(), reads=[args.config])
        track.results.title = f"tp-engine on random weights, {'tiny sizes' if args.tiny else 'one GPU'}"
        options = given if "draft_model" in given else NO_SPECULATION | given
        gpu_suite.run(track, options, args.tiny, args.time_limit or gpu_suite.TIME_LIMIT)
    else:
        _run_on_model(track, args, given, list(reports.values()))

    results = track.results
    _add_notes(results, runs, args.tiny)
    print(results.to_markdown(), end="", flush=True)
    if reports:
        reports["json"].write(json.dumps(results.to_json(), indent=1) + "\n")
        reports["md"].write(results.to_markdown())
        reports["svg"].write(to_svg(results))
    return 1 if results.failures else 0


def _run_on_model(
    track: Track, args: argparse.Namespace, given: dict[str, Any], reports: list[Output]
) -> None:
    options = make_options(given, defaults=NO_SPECULATION)
    check_files(options, reports, reads=[args.config])
    _, spec, _ = resolve(options, options.tp_size or 1)
    if options.hf_overrides and args.peers != ["none"]:
        raise InputError("Peers read config.json as it is. Edit a copy of the model, or give --peers none.")
    workloads = _workloads(args)
    if args.suite == "quality":
        track.results.title = f"{spec.name} in each format"
        formats = list(dict.fromkeys(args.formats or quality.FORMATS))
        quality.run(track, options, spec, workloads[0], formats, args.tiny)
        return
    track.results.title = f"{spec.name}, {spec.precision.name}"
    if spec.random_weights:
        track.results.title += ", random weights"
    peers = peers_suite.Peers(
        args.peers,
        llama_cpp=args.llama_cpp,
        ik_llama_cpp=args.ik_llama_cpp,
        openvino_python=args.openvino_python,
        vllm_python=args.vllm_python,
        gguf_types=args.gguf_types or PLAIN_TYPES,
        models_dir=args.peer_models,
    )
    peers_suite.run(track, options, spec, workloads, peers, args.tiny)


def _check(args: argparse.Namespace, given: dict[str, Any]) -> None:
    if users_launch():
        raise InputError("compare starts its own ranks. Run it without mpirun, and give --tp_size.")
    check_number("runs", args.runs, 1, 1000, whole=True)
    check_number("sequences", args.sequences, 1, MAX_SEQUENCES, whole=True)
    check_number("time_limit", args.time_limit, 1, 1e6)
    for name in REFUSED[args.suite]:
        if name in given or getattr(args, name) is not None:
            raise InputError(f"--suite {args.suite} does not take --{name}. Leave it out.")


def _device(args: argparse.Namespace) -> str:
    if args.device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if args.device == "cuda" or (args.suite == "gpu" and not args.tiny):
        raise InputError("This needs a GPU that torch can use. On a CPU, --suite gpu runs only with --tiny.")
    return "cpu"


def _workloads(args: argparse.Namespace) -> list[Workload]:
    texts = args.workloads or [workload.name for workload in peers_suite.WORKLOADS]
    chosen = [_workload(text, args.sequences) for text in texts]
    if args.tiny:
        chosen = [workload.shrunk() for workload in chosen]
    return list(dict.fromkeys(chosen))


def _workload(text: str, sequences: int | None) -> Workload:
    name, equals, sizes = text.partition("=")
    if name not in WORKLOADS:
        raise InputError(f"--workloads has no {name!r}. Choose from {', '.join(WORKLOADS)}.")
    workload = WORKLOADS[name]
    if equals:
        return workload.resized(sizes)
    if sequences and workload.sequences > 1:
        return replace(workload, sequences=sequences)
    return workload


def _reports(args: argparse.Namespace) -> dict[str, Output]:
    if args.output_dir is None:
        return {}
    return {
        suffix: Output(
            "--output_dir",
            args.output_dir / f"{args.suite}.{suffix}",
            kind,
            overwrite=bool(args.overwrite),
            makes_folder=True,
        )
        for suffix, kind in REPORT_KINDS.items()
    }


def _add_notes(results: Results, runs: int, tiny: bool) -> None:
    notes = results.notes
    notes.append(f"Speeds are medians of {runs} runs." if runs > 1 else "Speeds are of one run.")
    if any(row.speedups for row in results.rows.values()):
        notes.append("A ratio beside a peer is how many times as fast as that peer the engine is.")
    if tiny:
        notes.append("The sizes are tiny: this checks the suite, and measures nothing.")
    elif any((row.share_of_limit or 0) > 1 for row in results.rows.values()):
        notes.append("A share above 100% means that the machine was busy, or that caches held the data.")
