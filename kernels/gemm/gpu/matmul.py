"""A tiled GEMM with fused dequantization and split-K: out [tokens, width] from x [tokens, columns].

It computes weights @ x.T, because the tensor-core instructions want 64 rows on the left and accept few
columns on the right. If there are too few tiles to fill the SMs, K is split: each thread block stores a
partial sum and increments an atomic counter, and a tile's last block reduces them.

In the usual GEMM terms, `tokens` is M, the weights' `rows` are N, their `columns` are K, and `TILE.depth` is
BLOCK_K. A tile whose `per_sm` is 0 never uses split-K.

In a small batch, the epilogue may also do half of a residual add and RMSNorm. folded_norm.py explains how.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, Output, finish, output_of, store_tile, tile_rows
from tp_engine.kernels.gemm.gpu.folded_norm import ResidualAdd, RmsScale, add_and_store, inverse_rms
from tp_engine.kernels.gemm.gpu.formats import (
    Weights,
    load_codes,
    load_fragments,
    pair_table,
    prefetch_codes,
    weights_of,
    within,
)
from tp_engine.kernels.gemm.interface import GemmOperands
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.arrivals import is_last_to_arrive, load_part
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import FLOAT32_MATMUL, Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile
from tp_engine.kernels.runtime.gpu.workspace import FLOAT32_BYTES, K_SPLITS, MIN_TILE_ROWS

FEW_SPLITS = 4  # If a tile would need more K splits than this to fill the SMs, a smaller tile is chosen.
# The partial sums that a warp loads at once in the reduction. They take 64 registers of each thread.
SUMS_AT_ONCE = tl.constexpr(2048)


class SplitRoom(NamedTuple):
    """The workspace of split-K."""

    parts: tl.tensor  # The partial sums, which the kernel reads as float32 [splits, tokens, rows].
    counters: tl.tensor  # An atomic counter for each output tile.


@triton.jit
def multiply_tiles(
    x: Rows,
    x_scales: tl.tensor,  # [groups or 1, scale_stride] if x is fp8, and otherwise None
    scale_stride: tl.tensor,
    token: tl.tensor,  # [tokens] the rows of x
    live: tl.tensor,  # [tokens]
    weights: Weights,
    rows: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Run the GEMM's main loop over part `split` of K, and return float32 [tokens, rows].

    The weights' per-row scales are not applied yet.
    """
    x_rows = x.base + token[:, None].to(tl.int64) * x.stride
    accumulator = tl.full([TILE.rows, TILE.tokens], 0.0, tl.float32)
    steps = (weights.columns + TILE.depth - 1) // TILE.depth
    IS_BLOCK_FP8: tl.constexpr = x_scales is not None and weights.GROUP > 0
    # Triton pipelines only the loads that feed a dot, unless the loop sets num_stages. Scales need that.
    STAGES: tl.constexpr = TILE.stages if IS_BLOCK_FP8 else None
    for step in tl.range(steps * split // splits, steps * (split + 1) // splits, num_stages=STAGES):
        start = step * TILE.depth
        column = start + tl.arange(0, TILE.depth)[None, :]
        exists = live[:, None] & within(column, weights.columns, weights, TILE.depth)
        inputs = tl.load(x_rows + column, exists, other=0.0)
        if IS_BLOCK_FP8:
            # A step is one group, whose product is scaled as it joins the float32 accumulator.
            row_scales = tl.load(weights.groups.scales + rows * steps + step)
            # Triton 3.6 shares a load out among the threads only if it has an element for each. Otherwise
            # every thread copies all the scales that it will need, and spills. So each is loaded twice.
            twice = tl.where(live, token, 0)[:, None] + tl.zeros([1, 2], tl.int32)
            token_scales, _ = tl.split(tl.load(x_scales + step * scale_stride + twice))
            product = tl.dot(load_codes(weights, rows, start, TILE.depth), tl.trans(inputs))
            accumulator += product * row_scales[:, None] * token_scales[None, :]
        else:
            tile = load_fragments(weights, rows, start, TILE.depth)
            if weights.CODES == "float32":
                inputs = inputs.to(tl.float32)
            if tile.dtype == inputs.dtype:
                accumulator = tl.dot(tile, tl.trans(inputs), accumulator, input_precision="ieee")
            else:
                accumulator = tl.dot(
                    widen(tile, inputs.dtype), tl.trans(inputs), accumulator, input_precision="ieee"
                )
                if TILE.has_wgmma:
                    accumulator = _wait_for(accumulator)
    if x_scales is not None and weights.GROUP == 0:
        accumulator *= tl.load(x_scales + token, live, other=0.0)[None, :]
    return tl.trans(accumulator)


@triton.jit
def _wait_for(accumulator: tl.tensor) -> tl.tensor:
    """Use a dot's result, at no cost, so that the loop waits for its `wgmma` before the next step.

    Dequantized weights reach a `wgmma` in registers. If it is still running when the next step begins, ptxas
    before CUDA 13.3 reuses those registers, and the sums are silently wrong: triton-lang/triton issue 9433.
    """
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [accumulator], tl.float32, is_pure=True, pack=1
    )


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: Rows,
    x_scales: tl.tensor,
    weights: Weights,
    out: Output,
    room: SplitRoom,
    scale: RmsScale,
    add: ResidualAdd,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Multiply by one matrix. The grid is (token tiles, weight row tiles, K splits)."""
    _compute_tile(x, x_scales, weights, out, room, scale, add, tokens, tl.program_id(1), TILE)


@triton.jit(do_not_specialize=["tokens"])
def matmul_pair_kernel(
    x: Rows,
    weights: Weights,
    out: Output,
    second_weights: Weights,
    second_out: Output,
    room: SplitRoom,
    scale: RmsScale,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Multiply by two matrices that differ in format. In the grid, the second's row tiles come last."""
    first_tiles = tl.cdiv(out.width, TILE.rows)
    if tl.program_id(1) < first_tiles:
        _compute_tile(x, None, weights, out, room, scale, None, tokens, tl.program_id(1), TILE)
        return  # An `else` would keep the compiler from inlining a function that returns early.
    rest = SplitRoom(
        room.parts + tl.num_programs(2) * tokens * out.width, room.counters + first_tiles * tl.num_programs(0)
    )
    tile = tl.program_id(1) - first_tiles
    _compute_tile(x, None, second_weights, second_out, rest, scale, None, tokens, tile, TILE)


@triton.jit
def _compute_tile(
    x: Rows,
    x_scales: tl.tensor,
    weights: Weights,
    out: Output,
    room: SplitRoom,
    scale: RmsScale,  # None, unless a folded norm comes before this GEMM.
    add: ResidualAdd,  # None, unless one comes after it.
    tokens: tl.tensor,
    tile: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Compute one output tile over this thread block's split of K."""
    token = tl.program_id(0) * TILE.tokens + tl.arange(0, TILE.tokens)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    live = token < tokens
    rows = tile_rows(tile, out, TILE.rows)
    first_column = tl.cdiv(weights.columns, TILE.depth) * split // splits * TILE.depth
    prefetch_codes(weights, rows, first_column, 2 * TILE.depth)
    wait_for_previous_kernel()
    sums = multiply_tiles(x, x_scales, tokens, token, live, weights, rows, split, splits, TILE)

    if TILE.per_sm > 0 and splits > 1:
        all_rows = out.width if out.ACTIVATION is None else 2 * out.width
        row = tile * TILE.rows + tl.arange(0, TILE.rows)[None, :]
        first_partial = room.parts + token[:, None] * all_rows + row
        exists = live[:, None] & (row < all_rows)
        tl.store(first_partial + split * tokens * all_rows, sums, exists)
        if not is_last_to_arrive(room.counters + tile * tl.num_programs(0) + tl.program_id(0), splits):
            return
        sums = _reduce_partials(first_partial, exists, tokens * all_rows, splits, TILE)

    if scale is not None:
        sums *= inverse_rms(scale, token, live, TILE.warps)[:, None]
    results = finish(sums, rows, weights.row_scales, weights.bias, out)
    if add is None:
        store_tile(out, results, tile, token, live)
    else:
        add_and_store(add, out, results, tile, token, live)


@triton.jit
def _reduce_partials(
    first_partial: tl.tensor, exists: tl.tensor, stride: tl.tensor, parts: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Sum split-K's partial results into [tokens, rows].

    Several loads are in flight at once, since the whole launch waits for this.
    """
    AT_ONCE: tl.constexpr = max(1, SUMS_AT_ONCE * TILE.warps // (TILE.tokens * TILE.rows))
    accumulator = tl.full(first_partial.shape, 0.0, tl.float32)
    for start in range(0, parts, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            part = start + offset
            accumulator += load_part(first_partial + part * stride, exists & (part < parts), other=0.0)
    return accumulator


def choose_tile(target: Target, tokens: int, dtype: torch.dtype, matrix: Matrix) -> MatmulTile:
    """Return the largest tile that fills the SMs.

    The choice is the same for all token counts that round up to the same power of two.
    """
    min_tokens = next_power_of_2(tokens) // 2 + 1
    tiles = target.matmul_tiles(tokens, dtype, matrix.format)
    for tile in tiles:
        thread_blocks = cdiv(min_tokens, tile.tokens) * cdiv(matrix.rows, tile.rows)
        if thread_blocks * (FEW_SPLITS if tile.per_sm else 1) >= target.enough_programs:
            return tile
    return tiles[-1]


def matmul(
    target: Target,
    x: Tensor,
    matrix: Matrix,
    activation: Activation | None,
    out: Tensor,
    *,
    tile: MatmulTile,
    room: SplitRoom,
    x_scales: Tensor | None = None,
    scale: RmsScale | None = None,
    add: ResidualAdd | None = None,
) -> None:
    """Launch the GEMM, with split-K if the tile allows it. An fp8 `x` comes with its `x_scales`."""
    matmul_kernel[_grid(target, len(x), [matrix], tile, room)](
        x_scales=x_scales,
        weights=weights_of(matrix, target, pair_table(x.device)),
        out=output_of(out, activation),
        scale=scale,
        add=add,
        **_common_arguments(target, x, tile, room),
    )


def matmul_pair(
    target: Target, first: GemmOperands, second: GemmOperands, *, room: SplitRoom, scale: RmsScale
) -> None:
    """Launch two ungated GEMMs on the same input as one, such as those of int4's Q and K and its int8 V."""
    x = first.x
    matrices = first.matrix, second.matrix
    tile = _pair_tile(target, len(x), x.dtype, matrices)
    matmul_pair_kernel[_grid(target, len(x), matrices, tile, room)](
        weights=weights_of(first.matrix, target, pair_table(x.device)),
        out=output_of(first.out, None),
        second_weights=weights_of(second.matrix, target, pair_table(x.device)),
        second_out=output_of(second.out, None),
        scale=scale,
        **_common_arguments(target, x, tile, room),
    )


def _pair_tile(target: Target, tokens: int, dtype: torch.dtype, matrices: Sequence[Matrix]) -> MatmulTile:
    """Return a tile that is no larger in any way than either format's own, and so fits in shared memory.

    Two main loops take more registers than one. With a single warpgroup, two blocks still share an SM.
    """
    rows = sum(it.rows for it in matrices)
    tiles = [choose_tile(target, tokens, dtype, replace(it, rows=rows)) for it in matrices]
    return MatmulTile(
        rows=MIN_TILE_ROWS,
        tokens=min(it.tokens for it in tiles),
        depth=min(it.depth for it in tiles),
        warps=FLOAT32_MATMUL.warps if FLOAT32_MATMUL in tiles else 4,
        stages=min(it.stages for it in tiles),
        registers=255,
        per_sm=2,
        has_wgmma=any(it.has_wgmma for it in tiles),
    )


def _grid(
    target: Target, tokens: int, matrices: Sequence[Matrix], tile: MatmulTile, room: SplitRoom
) -> tuple[int, int, int]:
    """Return the numbers of token tiles, of weight row tiles and of K splits."""
    token_tiles = cdiv(tokens, tile.tokens)
    row_tiles = sum(cdiv(it.rows, tile.rows) for it in matrices)
    if not tile.per_sm:
        return token_tiles, row_tiles, 1
    with_two_steps_each = min(it.columns for it in matrices) // (2 * tile.depth)
    that_fit = room.parts.nbytes // (tokens * sum(it.rows for it in matrices) * FLOAT32_BYTES)
    max_splits = min(K_SPLITS, with_two_steps_each, that_fit)
    return token_tiles, row_tiles, target.splits(token_tiles * row_tiles, max_splits, tile.per_sm)


def _common_arguments(target: Target, x: Tensor, tile: MatmulTile, room: SplitRoom) -> dict[str, Any]:
    return {
        "x": rows_of(x),
        "room": room._replace(parts=room.parts.view(torch.float32)),
        "tokens": len(x),
        "TILE": tile,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
        "launch_pdl": target.uses_pdl,
    }
