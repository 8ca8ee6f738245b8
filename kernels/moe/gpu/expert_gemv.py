"""The MoE GEMV, which runs the experts of a step that has a single token.

A token's top-k experts are distinct, so there is nothing to sort. Each one runs the dense GEMV's loop.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import Activation, Output, finish, output_of, store_tile, tile_rows
from tp_engine.kernels.gemm.gpu.formats import Weights, weights_of
from tp_engine.kernels.gemm.gpu.gemv import gemv_tile, multiply_rows
from tp_engine.kernels.moe.gpu.routing import local_expert_of
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.target import Target


@triton.jit(do_not_specialize=["topk_ids", "expert_map"])
def expert_gemv_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    stack: Weights,
    expert_rows: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    out: Output,
    TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    tile = tl.program_id(0)
    k = tl.program_id(1)
    local_expert = local_expert_of(topk_ids, expert_map, k, k >= 0)
    if local_expert < 0:
        return

    rows = local_expert * expert_rows + tile_rows(tile, out, TILE.rows)
    sums = multiply_rows(x + k * x_stride, stack, rows, TILE)
    routed = k + tl.arange(0, 1)
    store_tile(out, finish(sums, rows, stack.row_scales, stack.bias, out), tile, routed, routed == k)


def expert_gemv(
    target: Target,
    x: Tensor,  # [1, columns] or [top_k, columns]
    stack: Matrix,
    activation: Activation | None,
    out: Tensor,
    *,
    topk_ids: Tensor,
    expert_map: Tensor,
) -> None:
    """Multiply the input by the matrix of each expert in `topk_ids`, into out [top_k, width].

    The rows of experts that `expert_map` gives as -1 are left unwritten.
    """
    top_k = out.shape[0]
    tile = gemv_tile(target, stack)
    expert_gemv_kernel[cdiv(stack.rows, tile.rows), top_k](
        x=x,
        x_stride=x.stride(0) if x.shape[0] > 1 else 0,
        stack=weights_of(stack, target),
        expert_rows=stack.rows,
        topk_ids=topk_ids,
        expert_map=expert_map,
        out=output_of(out, activation),
        TILE=tile,
        num_warps=tile.warps,
        launch_pdl=target.uses_pdl,
    )
