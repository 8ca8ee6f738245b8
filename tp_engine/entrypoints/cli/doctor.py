"""Run the start-up check afresh, on a model or on samples of every kernel, and print a report."""

import argparse
import pickle
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tp_engine import __version__
from tp_engine.config import EngineOptions
from tp_engine.engine.handshake import Start
from tp_engine.entrypoints.cli.options import add_engine_options, given_model, given_options
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.errors import InputError
from tp_engine.frontend.models import check_files, make_options, resolve, world_size
from tp_engine.launch import mpirun
from tp_engine.messages import Stats
from tp_engine.processes import Lifeline
from tp_engine.user_files.replacing import FileKind, Output

SELECTION = FileKind("a selection of kernels that tp-engine wrote", rb'\{\s*"rejected": \{')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, ["save_selection"], str, "write the chosen implementations here, for --kernel_selection")
    add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    if mpirun.users_launch():
        raise InputError("doctor starts its own ranks. Run it without mpirun, and give it --tp_size.")
    given: dict[str, Any] = given_options(args) | {"startup_check": True}
    start = None
    if given_model(args):
        options = make_options(given)
        size = world_size(options)
        start = Start(*resolve(options, size), Stats())
        options = start.options
    else:
        given["model"] = "the sample model"
        options = EngineOptions(**given)
        size = (options.tp_size or 1) * (options.pp_size or 1)
        if not (options.tp_size or options.pp_size):
            size = _default_world_size(options.device)
    selection = Path(args.save_selection).expanduser().absolute() if args.save_selection else None
    check_files(options, [Output("--save_selection", selection, SELECTION)] if selection else [])

    print(f"ok    tp-engine {__version__}", flush=True)
    with tempfile.NamedTemporaryFile() as orders:
        Path(orders.name).write_bytes(pickle.dumps((options, start, selection)))
        module = ["tp_engine.launch.diagnostics", str(size), orders.name]
        status = _run_ranks(mpirun.command(size, module, options.hostfile, options.mpirun_args))
    if status != 0:
        print("Something is wrong: see the first line above that says FAIL.")
        return 1
    print("All checks passed.")
    return 0


def _run_ranks(command: list[str]) -> int:
    """Run the ranks to their end. They enforce their own timeouts, and exit if this process does."""
    lifeline = Lifeline()
    with subprocess.Popen(command, pass_fds=[lifeline.far_end]) as ranks:
        lifeline.tie(ranks.pid)
        return ranks.wait()


def _default_world_size(device: str) -> int:
    """Choose one rank for each GPU, or two on a CPU so that the collectives are checked."""
    if device != "cpu":
        import torch

        if torch.cuda.is_available():
            return torch.cuda.device_count()
    return 2
