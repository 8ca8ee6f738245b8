"""One token's experts: each choice's input times its expert's matrix, into out [top_k, width].

No two choices name the same expert, so there is nothing to sort. Each is the dense gemv's loop.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, Output, finish, output_of, store_tile, tile_rows
from tp_engine.kernels.gemm.gpu.formats import Weights, weights_of
from tp_engine.kernels.gemm.gpu.gemv import gemv_tile, multiply_rows
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.target import Target


@triton.jit(do_not_specialize=["chosen_experts", "places"])
def expert_gemv_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    stack: Weights,
    expert_rows: tl.tensor,
    chosen_experts: tl.tensor,
    places: tl.tensor,
    out: Output,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    choice = tl.program_id(1)
    place = tl.load(places + tl.load(chosen_experts + choice))
    if place < 0:
        return

    rows = place * expert_rows + tile_rows(tile, out, TILE.rows)
    sums = multiply_rows(x + choice * x_stride, stack, rows, TILE)
    pair = choice + tl.arange(0, 1)
    store_tile(out, finish(sums, rows, stack.row_scales, stack.bias, out), tile, pair, pair == choice)


def expert_gemv(
    target: Target,
    x: Tensor,  # [1, columns] or [top_k, columns]
    stack: Matrix,
    activation: Activation | None,
    out: Tensor,
    *,
    chosen_experts: Tensor,
    places: Tensor,
) -> None:
    top_k = out.shape[0]
    tile = gemv_tile(target, stack)
    expert_gemv_kernel[cdiv(stack.rows, tile.rows), top_k](
        x=x,
        x_stride=x.stride(0) if x.shape[0] > 1 else 0,
        stack=weights_of(stack, target),
        expert_rows=stack.rows,
        chosen_experts=chosen_experts,
        places=places,
        out=output_of(out, activation),
        TILE=tile,
        num_warps=tile.warps,
    )
