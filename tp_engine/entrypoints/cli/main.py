"""tp-engine: a tensor-parallel LLM inference engine."""

import argparse
import logging
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from tp_engine import __version__
from tp_engine.config.keywords import did_you_mean
from tp_engine.entrypoints.cli.parser import Parser, add_flag
from tp_engine.errors import InputError, TpEngineError
from tp_engine.launch.mpirun import users_launch

COMMANDS = {
    "convert": "shard a Hugging Face model by tp_size, and optionally quantize it",
    "build": "record limits for a checkpoint, check them, and compile the kernels",
    "plan": "show the memory plan, from config.json alone",
    "generate": "answer a prompt, or a file of requests",
    "chat": "hold a conversation in the terminal",
    "serve": "run an OpenAI-compatible server",
    "dataset": "write a synthetic dataset for bench",
    "bench": "measure throughput and latency on a dataset",
    "compare": "time this machine, the engine and its peers side by side",
    "doctor": "check MPI, the devices, the collectives and each kernel",
    "tune": "find the fastest tile sizes for this GPU, and keep them in the cache",
}
VLLM_COMMANDS = {"run-batch": "generate", "collect-env": "doctor"}  # Other names for ours.
LOG_LEVELS = {"verbose": "DEBUG"} | {
    name: name.upper() for name in ("debug", "info", "warning", "error", "critical")
}


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds a command as Ctrl-C does."""


def _terminate(*_: object) -> None:
    raise Terminated


def _run(argv: list[str]) -> int:
    is_under_mpirun = users_launch() is not None
    if is_under_mpirun:
        from tp_engine.launch import external_mpirun

        external_mpirun.take_place()
    if not argv or argv[0] not in COMMANDS | VLLM_COMMANDS:
        _answer_without_command(argv)
    name, *words = argv
    args = parse_command(name, words)
    _start_logging(LOG_LEVELS[args.log_level])
    if not is_under_mpirun:
        signal.signal(signal.SIGTERM, _terminate)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # A parent's mask is inherited.
    return int(args.run(args))


def parse_command(name: str, words: list[str]) -> argparse.Namespace:
    """Parse a subcommand's arguments. The result's `run` is the function that executes it."""
    return command_parser(name).parse(words)


def command_parser(name: str) -> Parser:
    name = VLLM_COMMANDS.get(name, name)
    command = import_module(f"tp_engine.entrypoints.cli.{name}")  # Only this one, as some import torch.
    parser = _parser(f"tp-engine {name}", COMMANDS[name])
    command.add_arguments(parser)
    add_flag(parser, ["config"], Path, "a YAML file of `option: value`; flags win over it")
    parser.add_argument("--log_level", choices=LOG_LEVELS, default="info", type=str.lower)
    parser.set_defaults(run=command.run)
    return parser


def _parser(prog: str, description: str | None) -> Parser:
    parser = Parser(prog=prog, description=description)
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _answer_without_command(argv: list[str]) -> NoReturn:
    """Print the help or the version, or say what is wrong."""
    if argv and not argv[0].startswith("-"):
        hint = did_you_mean(argv[0], COMMANDS | VLLM_COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise InputError(f"There is no command {argv[0]!r:.60}.{hint}")
    parser = _parser("tp-engine", __doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(argv)
    parser.error("the command must come first")


def _start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("tp-engine: %(message)s"))
    logger = logging.getLogger("tp_engine")
    logger.handlers = [handler]
    logger.setLevel(level)


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return the process's exit status."""
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except TpEngineError as error:
        print(f"tp-engine: error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    except BrokenPipeError:  # The reader of the output, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"tp-engine: error: {error}", file=sys.stderr)
        return 1
