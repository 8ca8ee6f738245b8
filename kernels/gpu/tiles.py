"""Tile sizes, and the points where one kernel gives way to another: a file in tile_sizes/ for each card.

A file maps the name of a kernel's regime to its entry. `make gpu-tune` rewrites the entries that it has
timed, and marks them with `timed_on`. The others come from reasoning and register counts.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).with_name("tile_sizes")
SMALL_CARD = 89  # Its tiles fit the 99 KB of shared memory that every card has.
TIMED_ON = "timed_on"


class AttentionTile(NamedTuple):
    """One program's share of attention. Looking up pages takes two of the pipeline's stages."""

    rows: int  # Queries. The decode pass takes only as many as a step needs.
    span: int  # Cached positions in each step of its loop.
    warps: int
    stages: int
    registers: int | None = None  # A limit, for a tile that spills without one.
    per_processor: int = 0  # Work is split until a processor has about this many programs. 0 never splits.


class MatmulTile(NamedTuple):
    """One program's share of a matmul."""

    rows: int  # Of the weights.
    tokens: int
    depth: int  # Columns in each step of its loop.
    warps: int
    stages: int
    registers: int | None = None  # As in `AttentionTile`.
    per_processor: int = 0  # The same.
    has_wgmma: bool = False  # The card decides this, and not the file.


class GemvSize(NamedTuple):
    """One program of a gemv. The length of a matrix's rows decides how many of them it takes."""

    loads: int  # Of 16 bytes, in each step of its loop.
    warps: int


class Crossover(NamedTuple):
    """A fused kernel serves steps up to this size. Larger ones take a library, or several kernels."""

    most_tokens: int  # A power of two, so that the warm-up meets both sides.


Entry = AttentionTile | MatmulTile | GemvSize | Crossover
# By the first word of an entry's name.
ENTRY_TYPES: dict[str, type[Entry]] = {
    "attention": AttentionTile,
    "matmul": MatmulTile,
    "gemv": GemvSize,
    "fused": Crossover,
}


def file_for(capability: int) -> Path:
    """A card's own file, or else that of the nearest older card of its generation, or of a small card."""
    first_of_generation = capability // 10 * 10
    for candidate in range(capability, first_of_generation - 1, -1):
        if (path := FOLDER / f"sm_{candidate}.json").exists():
            return path
    return FOLDER / f"sm_{SMALL_CARD}.json"


def read_tiles(path: Path) -> dict[str, Any]:
    """Each `Entry`, by name."""
    tiles = {}
    for name, fields in json.loads(path.read_text()).items():
        fields.pop(TIMED_ON, None)
        tiles[name] = ENTRY_TYPES[name.split()[0]](**fields)
    return tiles
