"""Answer one prompt as a stream, or a file of requests."""

import argparse
import logging
from contextlib import closing
from pathlib import Path

from tp_engine.config.compat.vllm_options import BATCH_TABLE
from tp_engine.entrypoints.cli.options import (
    add_engine_options,
    add_sampling_flags,
    add_vllm_options,
    check_vllm_options,
    engine_options,
    given_sampling,
    sampling_params,
)
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.entrypoints.cli.request_files import RequestFile
from tp_engine.entrypoints.cli.result_files import ResultFile
from tp_engine.entrypoints.cli.run_batch import answer_all
from tp_engine.entrypoints.cli.runs import describe_run
from tp_engine.entrypoints.cli.server_flags import add_reply_flags, given_reply_flags, server_settings
from tp_engine.entrypoints.llm import LLM
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.client import EngineClient
from tp_engine.frontend.input_processor import Prompt
from tp_engine.frontend.models import check_files

log = logging.getLogger("tp_engine")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    add_flag(source, ["prompt"], str, "text to answer; the answer streams to standard output")
    add_flag(source, ["input", "input_file", "i"], Path, "requests, one JSON object a line")
    add_flag(parser, ["raw"], bool, "continue --prompt without the chat template")
    add_flag(parser, ["output", "output_file", "o"], Path, "results, in order (default: standard output)")
    add_flag(parser, ["resume"], bool, "keep the results in --output, and do the rest", default=False)
    add_flag(parser, ["overwrite"], bool, "replace an existing --output", default=False)
    add_sampling_flags(parser)
    add_reply_flags(parser)
    add_vllm_options(parser, BATCH_TABLE)
    add_engine_options(parser, without=["seed", "served_model_name"])


def run(args: argparse.Namespace) -> int:
    if args.resume and not args.output:
        raise InputError("--resume needs --output, the file to complete.")
    if args.resume and args.overwrite:
        raise InputError("--resume keeps the results in --output, and --overwrite discards them. Give one.")
    if args.output and not args.input:
        raise InputError("--output goes with --input. The answer to --prompt goes to standard output.")
    if any(str(path).startswith(("http:", "https:")) for path in (args.input, args.output)):
        raise InputError("--input and --output must be local files. Download or upload them yourself.")
    check_vllm_options(args, BATCH_TABLE)
    return _answer_file(args) if args.input else _answer_prompt(args)


def _answer_prompt(args: argparse.Namespace) -> int:
    options = engine_options(args)
    settings = server_settings(args, options)
    params = sampling_params(given_sampling(args))
    check_files(options, reads=[args.config])
    with LLM(options) as llm, llm.engine.profiling():
        tokenizer = llm.engine.tokenizer
        prompt: Prompt = args.prompt
        if args.prompt and not args.raw and tokenizer and tokenizer.has_chat_template:
            prompt = settings.with_chat_defaults({"messages": [{"role": "user", "content": args.prompt}]})
        for delta in llm.stream(prompt, params):
            print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
            if delta.error:
                raise EngineError(delta.error)
    return 0


def _answer_file(args: argparse.Namespace) -> int:
    options = engine_options(args)
    settings = server_settings(args, options)
    defaults = given_sampling(args)
    sampling_params(defaults)  # A bad flag ends the command here, and does not fail every line.
    requests = RequestFile(args.input)
    results = ResultFile(args.output, requests, resume=args.resume, overwrite=args.overwrite)
    check_files(options, results.outputs, reads=[args.input, args.config])

    with closing(EngineClient(options)) as engine:
        check_files(options, results.outputs, reads=[engine.spec.path])
        run = describe_run(engine.spec, engine.options, defaults | given_reply_flags(args, options))
        results.read_earlier(run)  # While the ranks load, so that a wrong --resume is refused at once.
        engine.wait_until_ready()
        with results.open(run), engine.profiling():
            answer_all(engine, requests, results, defaults, settings)
    if results.failed:
        log.error("%d of %d requests failed; see their `error` fields", results.failed, len(requests))
        return 1
    return 0
