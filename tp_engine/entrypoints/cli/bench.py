"""Measure throughput and latency on a dataset, with gptManagerBenchmark's flags and report."""

import argparse
import logging
import random
from contextlib import closing
from copy import copy
from dataclasses import replace
from pathlib import Path

from tp_engine.benchmarks.bench import report
from tp_engine.benchmarks.bench.datasets import MAX_DELAY, Sample, read_dataset
from tp_engine.benchmarks.bench.harness import NO_SPECULATION, EngineTarget, Trial, drive, warm_up
from tp_engine.config import EngineOptions, check_number
from tp_engine.entrypoints.cli.options import add_engine_options, given_model, given_options
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.entrypoints.llm import LLM
from tp_engine.errors import InputError
from tp_engine.frontend.models import check_files, make_options
from tp_engine.packages import require
from tp_engine.user_files.replacing import Output, check_outputs

log = logging.getLogger("tp_engine")
ERRORS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, ["dataset"], Path, "JSON or JSON Lines, of up to 2 GiB", required=True)
    add_flag(parser, ["output_csv"], Path, "write the report here too")
    add_flag(parser, ["overwrite"], bool, "replace an --output_csv that is not an earlier report")
    add_flag(parser, ["url"], str, "measure this OpenAI-compatible server; MODEL names its model")
    add_flag(parser, ["api_key"], str, "for --url")
    add_flag(parser, ["max_num_samples"], int, "use only the first samples")
    add_flag(parser, ["warm_up"], int, "requests to run before timing (default: 2)", default=2)
    add_flag(parser, ["eos_id"], int, "end a sample at this token (default: -1, never)", default=-1)
    add_flag(parser, ["streaming"], bool, "time the first token and those after it (default: true)")
    add_flag(parser, ["request_rate"], float, "requests a second (default: the dataset's delays)")
    add_flag(parser, ["enable_exp_delays"], bool, "draw the gaps of --request_rate from an exponential")
    add_flag(parser, ["random_seed"], int, "for --enable_exp_delays", default=420)
    add_flag(parser, ["concurrency"], int, "keep this many requests open")
    add_flag(parser, ["log_iteration_data"], bool, "log the statistics after each step")
    add_flag(parser, ["api"], str, "both are this engine", choices=("executor", "gptManager"))
    add_flag(parser, ["type"], str, "IFB, UIFB or inflight: batching is always in flight", default="IFB")
    add_flag(parser, ["beam_width"], int, "only 1", default=1)
    add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    outputs = []
    if args.output_csv:
        outputs.append(Output("--output_csv", args.output_csv, report.CSV, overwrite=bool(args.overwrite)))
    reads = [args.dataset, args.config]
    samples = _paced(read_dataset(args.dataset)[: args.max_num_samples], args)
    if args.url:
        check_outputs(outputs, reads)
        trials, figures = _measure_server(args, samples)
    else:
        options = make_options(given_options(args), defaults=NO_SPECULATION)
        check_files(options, outputs, reads)
        trials, figures = _measure_engine(args, options, samples)

    failures = [(number, trial.error) for number, trial in enumerate(trials, 1) if trial.error is not None]
    for number, error in failures[:ERRORS_SHOWN]:
        log.error("sample %d failed: %s", number, error)
    if len(failures) > ERRORS_SHOWN:
        log.error("%d more samples failed", len(failures) - ERRORS_SHOWN)
    print(report.to_lines(figures), end="", flush=True)
    for output in outputs:
        output.write(report.to_csv(figures))
    return 1 if failures else 0


def _measure_server(args: argparse.Namespace, samples: list[Sample]) -> tuple[list[Trial], report.Report]:
    require("bench --url", "httpx2")
    from tp_engine.benchmarks.bench.remote import ServerTarget

    server = ServerTarget(
        args.url,
        model=given_model(args),
        api_key=args.api_key,
        stop_ids=_stop_ids(args),
        streaming=args.streaming is not False,
    )
    with closing(server):
        warm_up(server, samples, args.warm_up)
        trials = drive(server, samples, args.concurrency, progress=True)
    return trials, report.summarize(trials, speculation={})


def _measure_engine(
    args: argparse.Namespace, options: EngineOptions, samples: list[Sample]
) -> tuple[list[Trial], report.Report]:
    with LLM(options) as llm:
        engine = llm.engine
        check_number("eos_id", args.eos_id, -1, engine.spec.arch.vocab_size - 1, whole=True)
        target = EngineTarget(engine, _stop_ids(args), streaming=args.streaming is not False)
        warm_up(target, samples, args.warm_up)
        engine.clear_prefix_cache()
        if args.log_iteration_data:
            logging.getLogger("tp_engine.steps").setLevel(logging.DEBUG)
        before = copy(engine.stats_logger.stats)
        with engine.profiling():
            trials = drive(target, samples, args.concurrency, progress=True)
        after = engine.stats_logger.stats
    speculation = {} if options.speculative == "none" else report.acceptance(before, after)
    figures = report.summarize(trials, speculation) | report.step_counts(before, after)
    if engine.spec.random_weights:
        log.warning("The weights are random: the timings hold, but the tokens mean nothing.")
        figures["random_weights"] = 1
    return trials, figures


def _stop_ids(args: argparse.Namespace) -> list[int]:
    return [args.eos_id] if args.eos_id >= 0 else []


def _check(args: argparse.Namespace) -> None:
    for name in ("request_rate", "concurrency"):
        if getattr(args, name) == -1:  # gptManagerBenchmark's way to leave it out.
            setattr(args, name, None)
    for name, low in (("max_num_samples", 1), ("warm_up", 0), ("eos_id", -1), ("concurrency", 1)):
        check_number(name, getattr(args, name), low, 2**31 - 1, whole=True)
    check_number("request_rate", args.request_rate, 10 / MAX_DELAY)
    if args.beam_width != 1:
        raise InputError("--beam_width must be 1: this engine has no beam search.")
    if args.type.lower() not in ("ifb", "uifb", "inflight"):
        raise InputError(
            f"--type {args.type} is not available: batching is always in flight. Use --type IFB."
        )
    if args.request_rate and args.concurrency:
        raise InputError("Give --request_rate or --concurrency, not both.")
    if args.enable_exp_delays and not args.request_rate:
        raise InputError("--enable_exp_delays needs --request_rate, which sets the mean gap.")
    if args.api_key and not args.url:
        raise InputError("--api_key goes with --url.")
    engine_flags = sorted(given_options(args).keys() - {"model"})
    if args.log_iteration_data:
        engine_flags.append("log_iteration_data")
    if args.url and engine_flags:
        raise InputError(
            f"--{engine_flags[0]} cannot reach the server at --url. Set it where the server starts."
        )


def _paced(samples: list[Sample], args: argparse.Namespace) -> list[Sample]:
    """Set the samples' arrival times. A request rate or a concurrency overrides the dataset's delays."""
    if args.enable_exp_delays:
        rng = random.Random(args.random_seed)
        return [replace(sample, delay=rng.expovariate(args.request_rate)) for sample in samples]
    if args.request_rate:
        return [replace(sample, delay=1 / args.request_rate) for sample in samples]
    if args.concurrency:
        return [replace(sample, delay=0) for sample in samples]
    return samples
