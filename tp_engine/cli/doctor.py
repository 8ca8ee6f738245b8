"""Check MPI, the devices, the collectives and each kernel on this machine, and say what to fix."""

import argparse
import json
import subprocess
from importlib.metadata import version
from importlib.util import find_spec

from tp_engine import __version__
from tp_engine.cli.options import add_engine_options
from tp_engine.errors import InputError
from tp_engine.launch import mpirun

TIMEOUT_SECONDS = 900
RANK_OPTIONS = ("device", "kernels", "collectives")
PACKAGES = ("torch", "triton", "numba", "mpi4py")  # A machine needs only one of the two compilers.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, only=("tp_size", "pp_size", *RANK_OPTIONS, "hostfile", "mpirun_args"))


def run(args: argparse.Namespace) -> int:
    if mpirun.users_launch():
        raise InputError("doctor starts its own ranks. Run it without mpirun, and give it --tp_size.")
    if args.tp_size or args.pp_size:
        world_size = (args.tp_size or 1) * (args.pp_size or 1)
    else:
        world_size = _default_world_size(args.device)
    options = {name: getattr(args, name) for name in RANK_OPTIONS if getattr(args, name)}
    module = ["tp_engine.launch.diagnostics", str(world_size), json.dumps(options)]
    command = mpirun.command(world_size, module, args.hostfile, args.mpirun_args or "")

    versions = [f"{name} {version(name)}" for name in PACKAGES if find_spec(name)]
    print(f"ok    packages: tp-engine {__version__}, {', '.join(versions)}")
    print(f"ok    launcher: {command[0]}", flush=True)
    try:
        ranks = subprocess.run(command, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        print("FAIL  The next check hangs. On several hosts, check that each reaches the others on any port.")
        return 1
    if ranks.returncode != 0:
        print("Something is wrong: see the first message above that is not `ok`.")
        return 1
    print("All checks passed.")
    return 0


def _default_world_size(device: str | None) -> int:
    """A rank for each GPU. On a CPU it is two, so that the collectives are checked."""
    if device != "cpu":
        import torch

        if torch.cuda.is_available():
            return torch.cuda.device_count()
    return 2
