"""The MoE grouped GEMM, with the sort that comes before it and the weighted sum that comes after.

A routed token is one token on its way to one of its top-k experts. Routed token r is entry r % top_k of token
r // top_k, so r is also its index in the flattened `topk_ids` and `topk_weights`.

1. `sort_by_expert` groups the routed tokens into tiles that each belong to one expert.
2. `expert_matmul` multiplies each tile by its expert's matrix. It gathers its inputs and scatters its
   outputs, so no activation is ever copied into sorted order.
3. `weighted_sum` adds up each token's results.

The host never learns how many tokens an expert got. It launches as many tiles as any routing could need, and
the sort marks the unused ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, Output, finish, output_of, store_tile, tile_rows
from tp_engine.kernels.gemm.gpu.formats import Weights, weights_of
from tp_engine.kernels.gemm.gpu.matmul import multiply_tiles
from tp_engine.kernels.ops import Matrix, TopK
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile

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


@triton.jit
def expert_matmul_kernel(
    x: Rows,
    x_scales: tl.tensor,
    stack: Weights,
    expert_rows: tl.tensor,
    sorted_pairs: SortedPairs,
    out: Output,
    PAIRS_PER_INPUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Neighbouring programs take the same pairs, so an expert's weights are still cached for its next tile.
    row_tiles = (expert_rows + TILE.rows - 1) // TILE.rows
    row_tile = tl.program_id(0) % row_tiles
    pair_tile = tl.program_id(0) // row_tiles
    place = tl.load(sorted_pairs.places + pair_tile)
    if place < 0:
        return

    pair = tl.load(sorted_pairs.pairs + pair_tile * TILE.tokens + tl.arange(0, TILE.tokens))
    live = pair >= 0
    rows = place * expert_rows + tile_rows(row_tile, out, TILE.rows)
    x_rows = x.base + (pair // PAIRS_PER_INPUT).to(tl.int64) * x.stride
    sums = multiply_tiles(x_rows, live, stack, rows, split=0, splits=1, TILE=TILE)
    if x_scales is not None:
        sums *= tl.load(x_scales + pair // PAIRS_PER_INPUT, live, other=0.0)[:, None]
    store_tile(out, finish(sums, rows, stack.row_scales, stack.bias, out), row_tile, pair, live)


def expert_matmul(
    target: Target,
    x: Tensor,  # [tokens, columns] or [pairs, columns]
    stack: Matrix,
    activation: Activation | None,
    out: Tensor,
    *,
    sorted_pairs: SortedPairs,
    tile: MatmulTile,
    x_scales: Tensor | None = None,
) -> None:
    """`x_scales` go with an fp8 `x`, one for each of its rows."""
    pair_tiles = sorted_pairs.pairs.shape[0]
    expert_matmul_kernel[(pair_tiles * cdiv(stack.rows, tile.rows),)](
        x=rows_of(x),
        x_scales=x_scales,
        stack=weights_of(stack, target),
        expert_rows=stack.rows,
        sorted_pairs=sorted_pairs,
        out=output_of(out, activation),
        PAIRS_PER_INPUT=out.shape[0] // x.shape[0],
        TILE=tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@triton.jit(do_not_specialize=["chosen_experts", "chosen_weights", "places", "tokens"])
def sum_choices_kernel(
    results: Rows,
    chosen_experts: tl.tensor,
    chosen_weights: tl.tensor,
    places: tl.tensor,
    out: Rows,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column, live = locate(out, tokens, TILE)
    total = tl.full([TILE.tokens, TILE.width], 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(chosen_experts + pair, token < tokens, other=0)
        is_held = (token < tokens) & (tl.load(places + expert) >= 0)
        weight = tl.load(chosen_weights + pair, is_held, other=0.0)
        result = tl.load(results.base + pair * results.stride + column, live & is_held, other=0.0)
        total += weight * result.to(tl.float32)
    place = out.base + token * out.stride + column
    if ACCUMULATE:
        total += tl.load(place, live, other=0.0).to(tl.float32)
    tl.store(place, total, live)


def sum_choices(results: Tensor, choices: TopK, places: Tensor, out: Tensor, *, accumulate: bool) -> None:
    tokens, top_k = choices.ids.shape
    tile = parts_of_rows(out)
    sum_choices_kernel[tile.grid(out)](
        results=rows_of(results),
        chosen_experts=choices.ids,
        chosen_weights=choices.weights,
        places=places,
        out=rows_of(out),
        tokens=tokens,
        TOP_K=top_k,
        ACCUMULATE=accumulate,
        TILE=tile,
        maxnreg=ROW_KERNEL_REGISTERS,
    )
