"""Tile files, which hold each kernel's tile sizes and the token counts where one kernel gives way to another.

A tile file maps the name of a kernel's regime to its entry. One is shipped in tile_sizes/ for each kind of
card, and `tp-engine tune` writes one for the user's own card to the cache, which then takes its place. An
entry that the tuner has timed is marked with `timed_on`. The others come from reasoning and register counts.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import triton

from tp_engine.kernels.runtime.gpu.workspace import MIN_TILE_ROWS
from tp_engine.kernels.runtime.sources import source_bytes
from tp_engine.user_files.cache import read_entry

FOLDER = Path(__file__).with_name("tile_sizes")
SMALL_CARD = 89  # Its tiles fit the 99 KB of shared memory that every card has.
TIMED_ON = "timed_on"

# What the launchers can take. workspace.py sizes its buffers without reading any tile, so that the planner
# agrees with every rank whatever that rank's cache holds. Those sizes are enough within these limits.
BOUNDS = {
    "span": (16, 256),
    "depth": (64, 256),
    "warps": (1, 16),
    "stages": (2, 7),
    "per_sm": (0, 8),
}
POWERS_OF_TWO = ("rows", "span", "depth", "warps", "loads")
REGISTER_LIMITS = (None, 128, 168, 255)  # 128 and 168 each let one more thread block onto an SM.
# The values that each crossover may take. Even the least keeps the fusions that the launch report asks for.
CROSSOVERS = {
    "fused decode": (32, 64, 128, 256),
    "fused gate": (32, 64, 128, 256),
    "fused float32 results": (16, 32, 64, 128),
    "fused dequantization": (256, 512, 1024),
}


class AttentionTile(NamedTuple):
    """The tile of one attention thread block. Block table lookups take two of the pipeline's stages."""

    rows: int  # BLOCK_M, in queries. The decode pass takes only as many as a step needs.
    span: int  # BLOCK_N: the cached positions in each step of its loop.
    warps: int
    stages: int
    registers: int | None = None  # A limit on each thread's registers, for a tile that spills without one.
    per_sm: int = 0  # Work is split until an SM has about this many thread blocks. 0 never splits.


class MatmulTile(NamedTuple):
    """The tile of one GEMM thread block."""

    rows: int  # Rows of the weights, which are output features.
    tokens: int
    depth: int  # BLOCK_K: the columns in each step of its loop.
    warps: int
    stages: int
    registers: int | None = None  # As in `AttentionTile`.
    per_sm: int = 0  # As in `AttentionTile`. Here the split is split-K.
    has_wgmma: bool = False  # The card decides this, and not the file.


class GemvSize(NamedTuple):
    """The size of one GEMV thread block. K decides how many of a matrix's rows it takes."""

    loads: int  # The number of 16-byte loads in each step of its loop.
    warps: int


class Crossover(NamedTuple):
    """The largest step that a fused kernel serves. Larger ones take a library, or several kernels."""

    most_tokens: int  # A power of two, so that the warm-up meets both sides.


Entry = AttentionTile | MatmulTile | GemvSize | Crossover
# An entry's type, by the first word of its name.
ENTRY_TYPES: dict[str, type[Entry]] = {
    "attention": AttentionTile,
    "matmul": MatmulTile,
    "gemv": GemvSize,
    "fused": Crossover,
}


def file_for(capability: int) -> Path:
    """Return the shipped tile file for a compute capability.

    If it has none, this is the file of the nearest older card of its generation, or else that of a small
    card.
    """
    first_of_generation = capability // 10 * 10
    for candidate in range(capability, first_of_generation - 1, -1):
        if (path := FOLDER / f"sm_{candidate}.json").exists():
            return path
    return FOLDER / f"sm_{SMALL_CARD}.json"


def parse_tiles(text: bytes) -> dict[str, Any]:
    """Parse a tile file into its entries, by name."""
    tiles = {}
    for name, fields in msgspec.json.decode(text, type=dict[str, dict[str, Any]]).items():
        fields.pop(TIMED_ON, None)
        entry_type = ENTRY_TYPES[name.split()[0]]
        tiles[name] = msgspec.convert(tuple(entry_type(**fields)), entry_type)  # This checks the types.
    return tiles


def read_tiles(path: Path) -> dict[str, Any]:
    return parse_tiles(path.read_bytes())


def may_replace(name: str, shipped: Entry, entry: Entry) -> bool:
    """Whether the launchers and the workspace can take `entry` in place of the shipped one of that name."""
    if isinstance(entry, Crossover):
        return entry.most_tokens in CROSSOVERS[name]
    if any(not low <= getattr(entry, field, low) <= high for field, (low, high) in BOUNDS.items()):
        return False
    if any(getattr(entry, field, 1).bit_count() != 1 for field in POWERS_OF_TWO):
        return False
    threads = 32 * entry.warps
    if isinstance(entry, GemvSize):
        return 2 * threads <= entry.loads <= 8 * threads  # A gate and its up are two rows.
    if entry.registers not in REGISTER_LIMITS or threads * (entry.registers or 0) > 2**16:
        return False
    if isinstance(entry, AttentionTile):
        return 16 <= entry.rows <= 256
    # The experts' share of the workspace depends on the tokens in a tile.
    has_same_tokens = isinstance(shipped, MatmulTile) and entry.tokens == shipped.tokens
    return has_same_tokens and MIN_TILE_ROWS <= entry.rows <= 256 and not entry.has_wgmma


class ChosenFile(NamedTuple):
    """The tile file that a card runs with."""

    text: bytes
    advice: str | None = None  # For the log, if the card has not been tuned.


def choose_file(capability: int, card: str) -> ChosenFile:
    """Return the user's tuned tile file for this card if it is valid, and otherwise the shipped one."""
    path = file_for(capability)
    shipped = path.read_bytes()
    if not card:
        return ChosenFile(shipped)
    tuned = read_entry(cache_name(card))
    if tuned is not None and _is_valid(tuned, parse_tiles(shipped)):
        return ChosenFile(tuned)
    if tuned is not None:
        state = f"the tuned tile sizes for {card} are damaged"
    elif all(fields.get(TIMED_ON) == card for fields in json.loads(shipped).values()):
        return ChosenFile(shipped)
    else:
        state = f"the kernels have not been tuned for {card}"
    advice = f"{state}, so it runs with the shipped tiles of {path.stem}. `tp-engine tune` may make it faster"
    return ChosenFile(shipped, advice)


def cache_name(card: str) -> str:
    """Return the path of a card's tuned tile file within the user's cache.

    The tuner inspected the machine code that one version of Triton made from one version of the kernels. If
    either changes, the same tiles might spill registers or race, so both are part of the name.
    """
    readable = re.sub(r"[^a-z0-9.]+", "-", f"{card} triton {triton.__version__}".lower())
    return f"tiles/{readable}-{hashlib.sha256(source_bytes('gpu')).hexdigest()[:12]}.json"


def _is_valid(text: bytes, shipped: dict[str, Any]) -> bool:
    try:
        tuned = parse_tiles(text)
    except (msgspec.DecodeError, ValueError, LookupError, TypeError):
        return False
    return tuned.keys() == shipped.keys() and all(
        may_replace(name, shipped[name], tuned[name]) for name in tuned
    )
