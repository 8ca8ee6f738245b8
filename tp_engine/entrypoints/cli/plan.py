"""Show the memory plan, from config.json alone."""

import argparse
import json
import os
from dataclasses import replace

from tp_engine.config import EngineOptions, check_number
from tp_engine.config.options import MAX_REPLICAS
from tp_engine.entrypoints.cli.options import add_engine_options, engine_options
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.errors import InputError
from tp_engine.frontend.models import resolve, world_size
from tp_engine.launch.host import host_memory
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.planner.layouts import try_layouts
from tp_engine.planner.spare import keeps_memory, with_spare, with_standby_room

MAX_GPUS = MAX_REPLICAS
GPUS_PER_HOST = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_flag(parser, ["gpus"], int, "suggest tp_size, pp_size and dp_size for this many cards")
    add_flag(parser, ["gpus_per_host"], int, f"the cards in one host (default: up to {GPUS_PER_HOST})")
    add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    options = engine_options(args)
    if args.gpus is not None:
        return _suggest(args, options)
    if args.gpus_per_host is not None:
        raise InputError("--gpus_per_host needs --gpus.")
    size = world_size(options)
    options, spec, draft = resolve(options, size, config_only=True)
    ranks = size * options.dp_size
    device = _device(options, ranks)
    plan = plan_memory(spec, draft, options, [device] * size)
    if keeps_memory(options):
        plan = with_standby_room(plan, spec, draft, options, [device] * size)
    _, host_free = host_memory()
    plan = with_spare(plan, options, device.kind == "cpu", [host_free // ranks] * size, options.dp_size)
    print(json.dumps(plan.to_json(), indent=1) if args.json else plan.table())
    return 0


def _suggest(args: argparse.Namespace, options: EngineOptions) -> int:
    """Show the layouts that were tried, and the plan of the best."""
    check_number("gpus", args.gpus, 1, MAX_GPUS)
    check_number("gpus_per_host", args.gpus_per_host, 1, MAX_GPUS)
    if options.tp_size or options.pp_size or options.dp_size > 1:
        raise InputError("--gpus chooses tp_size, pp_size and dp_size. Give either it or them.")
    per_host = min(args.gpus, args.gpus_per_host or GPUS_PER_HOST)
    card = _device(options, per_host)
    if card.kind != "cuda":
        raise InputError("--gpus plans for cards. Give their size, such as --device_memory 80GiB.")
    options, spec, draft = resolve(options, 1, config_only=True)
    layouts = try_layouts(spec, draft, options, card, args.gpus, per_host)
    best = layouts[-1]
    chosen = replace(options, pp_size=best.plan.shape.pp_size)
    plan = plan_memory(spec, draft, chosen, [card] * len(best.plan.ranks))
    if args.json:
        suggestion = {"dp_size": best.dp_size, "layouts": [layout.to_json() for layout in layouts]}
        print(json.dumps(suggestion | plan.to_json(), indent=1))
        return 0
    verdict = f"Suggested: {best.flags}" if plan.fits else f"No layout of {args.gpus} cards fits."
    print(plan.table(), *layouts, verdict, sep="\n")
    return 0


def _device(options: EngineOptions, ranks: int) -> Device:
    """Describe the device to plan for: a GPU of the given size, or else this machine's own."""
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
