"""The grouped matmul: each pair's input times its expert's matrix, into out [pairs, width].

A program multiplies one tile of `SortedPairs` by some rows of that tile's expert, with the dense matmul's
loop. It gathers its inputs and scatters its outputs, so no activation is ever copied into sorted order.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, Output, finish, output_of, store_tile, tile_rows
from tp_engine.kernels.gemm.gpu.formats import Weights, weights_of
from tp_engine.kernels.gemm.gpu.matmul import multiply_tiles
from tp_engine.kernels.moe.gpu.sort_by_expert import SortedPairs
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile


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
