"""Put a step's (token, choice) pairs into tiles that each belong to one expert.

Pair p is choice p % top_k of token p // top_k. Each held expert has a program, which counts every expert's
pairs to find where its own tiles start, and then fills them in order. The host never learns a count: it
launches as many tiles as any routing could need, and the unused ones are marked.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.runtime.gpu.host import next_power_of_2

PAIRS_AT_ONCE = tl.constexpr(1024)


class SortedPairs(NamedTuple):
    """Both are int32."""

    places: tl.tensor  # [tiles] the index of each tile's expert in the stacks, or -1 for an unused tile
    pairs: tl.tensor  # [tiles, pairs in a tile] where an expert's last tile is filled out with -1


@triton.jit(do_not_specialize=["chosen_experts", "places", "pairs", "tiles"])
def sort_by_expert_kernel(
    chosen_experts: tl.tensor,
    places: tl.tensor,
    out: SortedPairs,
    pairs: tl.tensor,
    tiles: tl.tensor,
    TILE_PAIRS: tl.constexpr,
    BINS: tl.constexpr,  # More than the held experts. The last counts the pairs that are not held.
) -> None:
    place = tl.program_id(0)
    held = tl.num_programs(0)
    counts = tl.full([BINS], 0, tl.int32)
    for start in range(0, pairs, PAIRS_AT_ONCE):
        place_of = _places_of(chosen_experts, places, start + tl.arange(0, PAIRS_AT_ONCE), pairs)
        counts += tl.histogram(tl.where(place_of >= 0, place_of, BINS - 1), BINS)
    tile_counts = (counts + TILE_PAIRS - 1) // TILE_PAIRS
    first_tile = tl.sum(tl.where(tl.arange(0, BINS) < place, tile_counts, 0))
    end_tile = tl.sum(tl.where(tl.arange(0, BINS) <= place, tile_counts, 0))

    filled = first_tile * TILE_PAIRS
    for start in range(0, pairs, PAIRS_AT_ONCE):
        pair = start + tl.arange(0, PAIRS_AT_ONCE)
        is_ours = _places_of(chosen_experts, places, pair, pairs) == place
        ones = tl.where(is_ours, 1, 0)
        tl.store(out.pairs + filled + tl.cumsum(ones, 0) - 1, pair, is_ours)
        filled += tl.sum(ones)
    padding = filled + tl.arange(0, TILE_PAIRS)
    tl.store(out.pairs + padding, -1, padding < end_tile * TILE_PAIRS)

    last_marked = tl.where(place == held - 1, tiles, end_tile)  # The last program marks the unused tiles too.
    for start in range(first_tile, last_marked, TILE_PAIRS):
        tile = start + tl.arange(0, TILE_PAIRS)
        tl.store(out.places + tile, tl.where(tile < end_tile, place, -1), tile < last_marked)


@triton.jit
def _places_of(chosen_experts: tl.tensor, places: tl.tensor, pair: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    expert = tl.load(chosen_experts + pair, pair < pairs, other=0)
    return tl.load(places + expert, pair < pairs, other=-1)


def sort_by_expert(chosen_experts: Tensor, places: Tensor, held: int, out: SortedPairs) -> None:
    tiles, tile_pairs = out.pairs.shape
    sort_by_expert_kernel[(held,)](
        chosen_experts=chosen_experts,
        places=places,
        out=out,
        pairs=chosen_experts.numel(),
        tiles=tiles,
        TILE_PAIRS=tile_pairs,
        BINS=max(32, next_power_of_2(held + 1)),
        num_warps=8,
    )
