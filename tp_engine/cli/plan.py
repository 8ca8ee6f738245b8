"""Show the memory plan, from config.json alone."""

import argparse
import json
import os

from tp_engine.checkpoints.resolve import stored_tp_size
from tp_engine.cli.options import add_engine_options, engine_options
from tp_engine.config import EngineOptions
from tp_engine.errors import InputError
from tp_engine.front.models import resolve
from tp_engine.launch.host import host_memory
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.planner.spare import with_spare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    options = engine_options(args)
    size = options.tp_size or stored_tp_size(options.model)
    options, spec, draft = resolve(options, size, config_only=True)
    ranks = size * options.dp_size
    device = _device(options, ranks)
    plan = plan_memory(spec, draft, options, [device] * size)
    _, host_free = host_memory()
    plan = with_spare(plan, options, device.kind == "cpu", [host_free // ranks] * size, options.dp_size)
    print(json.dumps(plan.to_json(), indent=1) if args.json else plan.table())
    return 0


def _device(options: EngineOptions, ranks: int) -> Device:
    """A GPU of the given size for each rank, or else what this machine has."""
    if options.device == "cpu":
        return _share_of_host(options.device_memory, ranks)
    if options.device_memory is not None:
        return Device("cuda", options.device_memory, options.device_memory)
    import torch

    if torch.cuda.is_available():
        used_gpus = range(min(ranks, torch.cuda.device_count()))
        free, total = min(map(torch.cuda.mem_get_info, used_gpus))
        return Device("cuda", total, free)
    if options.device == "cuda":
        raise InputError(
            "This machine has no GPU to measure. Give one's size, such as --device_memory 24GiB."
        )
    return _share_of_host(None, ranks)


def _share_of_host(memory: int | None, ranks: int) -> Device:
    total, free = host_memory() if memory is None else (memory, memory)
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    return Device("cpu", total // ranks, free // ranks, threads)
