"""Sets up a search on this machine's GPU, and saves what it finds."""

import re
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.pool import Pool
from pathlib import Path

import torch

from tp_engine.errors import EngineError, InputError
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import cache_name
from tp_engine.kernels.tuning.screen import Screen
from tp_engine.kernels.tuning.search import Search
from tp_engine.kernels.tuning.tile_file import TileFile
from tp_engine.kernels.tuning.timing import REPEATS, Clock
from tp_engine.kernels.tuning.workloads import FULL, TINY, Workloads
from tp_engine.user_files.cache import cache_folder, replace_file, write_entry


def tune(
    compilers: Pool,
    entries: re.Pattern[str],
    deadline: float,
    *,
    tiny: bool,
    output_for: Callable[[Target], Path] | None = None,
) -> bool:
    """Tune the entries whose names match, and say whether any was timed and none failed.

    The search goes on from the tiles that the card runs with today, and writes to the user's cache. With
    `output_for`, it starts from the shipped tiles, and writes to the file which that function names.
    """
    if not tiny and not torch.cuda.is_available():
        raise InputError(
            "torch finds no GPU, and the CPU's kernels need no tuning. --tiny tries the tuner itself."
        )
    device = torch.device("cpu" if tiny else "cuda")
    card = Target.of(device)
    target = replace(card, name="") if output_for else card
    output = output_for(card) if output_for else None
    workloads = Workloads(device, target, TINY if tiny else FULL)
    names = [name for name in workloads.names() if entries.search(name)]
    if not names:
        raise InputError(f"No entry matches {entries.pattern!r}. They are: {'; '.join(workloads.names())}")

    saved_at = None

    def save(text: bytes) -> None:
        nonlocal saved_at
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            replace_file(output, [text])
        saved_at = output or write_entry(cache_name(card.name), text)
        if saved_at is None:
            raise EngineError(
                f"Cannot write to {cache_folder()}. Set XDG_CACHE_HOME to a folder that has room."
            )

    print(f"Tuning {len(names)} entries on {card.name}.", flush=True)
    search = Search(
        workloads=workloads,
        screen=Screen(compilers, target, deadline),
        clock=Clock(device, repeats=1 if tiny else REPEATS),
        file=TileFile(target.tile_file.text, card.name, save),
        deadline=deadline,
    )
    search.run(names)
    print(search.summary(names))
    print(f"The tiles are in {saved_at}." if saved_at else "Nothing was written.")
    return bool(search.timed) and not search.failed
