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
from tp_engine.kernels.gemm.gpu.formats import Weights, pair_table, weights_of
from tp_engine.kernels.gemm.gpu.matmul import multiply_tiles
from tp_engine.kernels.moe.gpu.routing import local_expert_of
from tp_engine.kernels.ops import Matrix, TopK
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile

SORT_BLOCK = tl.constexpr(1024)  # The sort reads this many routed tokens at a time. No tile has more.


class SortedTokens(NamedTuple):
    """The routed tokens, grouped into tiles that each belong to one expert. All are int32."""

    experts: tl.tensor  # [tiles] each tile's local expert (its index in the stacks), or -1 for an unused tile
    # [tiles, tile size] the routed tokens. An expert's last tile is padded with their number.
    routed_ids: tl.tensor
    used: tl.tensor  # [1] the entries of `routed_ids` that are in use, with their padding


@triton.jit(do_not_specialize=["topk_ids", "expert_map", "num_routed", "tiles", "tile_size"])
def sort_by_expert_kernel(
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    out: SortedTokens,
    num_routed: tl.tensor,
    tiles: tl.tensor,
    tile_size: tl.tensor,
    # There are more bins than local experts. The last bin counts the tokens routed to any other expert.
    BINS: tl.constexpr,
) -> None:
    """Fill one local expert's tiles with its routed tokens, in order.

    Each program first counts every expert's tokens, to find where its own tiles start.
    """
    wait_for_previous_kernel()
    local_expert = tl.program_id(0)
    num_local_experts = tl.num_programs(0)
    counts = tl.full([BINS], 0, tl.int32)
    for start in range(0, num_routed, SORT_BLOCK):
        routed = start + tl.arange(0, SORT_BLOCK)
        local_experts = local_expert_of(topk_ids, expert_map, routed, routed < num_routed)
        counts += tl.histogram(tl.where(local_experts >= 0, local_experts, BINS - 1), BINS)
    tile_counts = (counts + tile_size - 1) // tile_size
    first_tile = tl.sum(tl.where(tl.arange(0, BINS) < local_expert, tile_counts, 0))
    end_tile = tl.sum(tl.where(tl.arange(0, BINS) <= local_expert, tile_counts, 0))

    filled = first_tile * tile_size
    for start in range(0, num_routed, SORT_BLOCK):
        routed = start + tl.arange(0, SORT_BLOCK)
        is_ours = local_expert_of(topk_ids, expert_map, routed, routed < num_routed) == local_expert
        ones = tl.where(is_ours, 1, 0)
        tl.store(out.routed_ids + filled + tl.cumsum(ones, 0) - 1, routed, is_ours)
        filled += tl.sum(ones)
    padding = filled + tl.arange(0, SORT_BLOCK)
    tl.store(out.routed_ids + padding, num_routed, padding < end_tile * tile_size)
    tl.store(out.used, end_tile * tile_size, local_expert == num_local_experts - 1)

    # The last program marks the unused tiles too.
    last_marked = tl.where(local_expert == num_local_experts - 1, tiles, end_tile)
    for start in range(first_tile, last_marked, SORT_BLOCK):
        tile = start + tl.arange(0, SORT_BLOCK)
        tl.store(out.experts + tile, tl.where(tile < end_tile, local_expert, -1), tile < last_marked)


def sort_by_expert(
    target: Target, topk_ids: Tensor, expert_map: Tensor, num_local_experts: int, out: SortedTokens
) -> None:
    """Group the routed tokens into tiles by expert, as vLLM's `moe_align_block_size` does."""
    tiles, tile_size = out.routed_ids.shape
    sort_by_expert_kernel[(num_local_experts,)](
        topk_ids=topk_ids,
        expert_map=expert_map,
        out=out,
        num_routed=topk_ids.numel(),
        tiles=tiles,
        tile_size=tile_size,
        BINS=max(32, next_power_of_2(num_local_experts + 1)),
        num_warps=8,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["x_rows"])
def expert_matmul_kernel(
    x: Rows,
    x_scales: tl.tensor,
    x_rows: tl.tensor,
    stack: Weights,
    expert_rows: tl.tensor,
    sorted_tokens: SortedTokens,
    out: Output,
    ROUTED_PER_INPUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Multiply one tile of routed tokens by TILE.rows rows of its expert's matrix, with the dense GEMM's
    loop.
    """
    wait_for_previous_kernel()
    # Neighbouring programs take the same tokens, so an expert's weights are still cached for its next tile.
    row_tiles = (expert_rows + TILE.rows - 1) // TILE.rows
    row_tile = tl.program_id(0) % row_tiles
    token_tile = tl.program_id(0) // row_tiles
    local_expert = tl.load(sorted_tokens.experts + token_tile)
    if local_expert < 0:
        return

    routed = tl.load(sorted_tokens.routed_ids + token_tile * TILE.tokens + tl.arange(0, TILE.tokens))
    live = routed < x_rows * ROUTED_PER_INPUT
    rows = local_expert * expert_rows + tile_rows(row_tile, out, TILE.rows)
    token = routed // ROUTED_PER_INPUT
    sums = multiply_tiles(x, x_scales, x_rows, token, live, stack, rows, split=0, splits=1, TILE=TILE)
    store_tile(out, finish(sums, rows, stack.row_scales, stack.bias, out), row_tile, routed, live)


def expert_matmul(
    target: Target,
    x: Tensor,  # [tokens, columns] or [routed tokens, columns]
    stack: Matrix,
    activation: Activation | None,
    out: Tensor,
    *,
    sorted_tokens: SortedTokens,
    tile: MatmulTile,
    x_scales: Tensor | None = None,
) -> None:
    """Run the grouped GEMM: each routed token's input times its expert's matrix, into out [routed, width].

    An fp8 `x` comes with its `x_scales`, as `Fp8Inputs` lays them out.
    """
    token_tiles = sorted_tokens.routed_ids.shape[0]
    expert_matmul_kernel[(token_tiles * cdiv(stack.rows, tile.rows),)](
        x=rows_of(x),
        x_scales=x_scales,
        x_rows=len(x),
        stack=weights_of(stack, target, pair_table(x.device)),
        expert_rows=stack.rows,
        sorted_tokens=sorted_tokens,
        out=output_of(out, activation),
        ROUTED_PER_INPUT=out.shape[0] // x.shape[0],
        TILE=tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        launch_pdl=target.uses_pdl,
    )


@triton.jit(do_not_specialize=["topk_ids", "topk_weights", "expert_map", "tokens"])
def weighted_sum_kernel(
    results: Rows,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    expert_map: tl.tensor,
    out: Rows,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token, column, live = locate(out, tokens, TILE)
    total = tl.full([TILE.tokens, TILE.width], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        routed = token * TOP_K + k
        is_local = local_expert_of(topk_ids, expert_map, routed, token < tokens) >= 0
        weight = tl.load(topk_weights + routed, is_local, other=0.0)
        result = tl.load(results.base + routed * results.stride + column, live & is_local, other=0.0)
        total += weight * result.to(tl.float32)
    address = out.base + token * out.stride + column
    if ACCUMULATE:
        total += tl.load(address, live, other=0.0).to(tl.float32)
    tl.store(address, total, live)


def weighted_sum(
    target: Target, results: Tensor, topk: TopK, expert_map: Tensor, out: Tensor, *, accumulate: bool
) -> None:
    """Sum each token's `results` [tokens * top_k, hidden], weighted by `topk.weights`, into `out`.

    `out` is [tokens, hidden]. Experts that `expert_map` gives as -1 are skipped. The terms are added in top-k
    order, so the sum is the same in every run.
    """
    tokens, top_k = topk.ids.shape
    tile = parts_of_rows(out)
    weighted_sum_kernel[tile.grid(out)](
        results=rows_of(results),
        topk_ids=topk.ids,
        topk_weights=topk.weights,
        expert_map=expert_map,
        out=rows_of(out),
        tokens=tokens,
        TOP_K=top_k,
        ACCUMULATE=accumulate,
        TILE=tile,
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )
