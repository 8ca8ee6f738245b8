"""Permutes the inputs of an act-order matrix: out[row, j] = x[row, order[j]], or 0 where order[j] is -1.

In an MoE each expert has an order of its own, so out has a row for each of a token's top-k experts.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.moe.gpu.routing import local_expert_of
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target


@triton.jit(do_not_specialize=["chosen_experts", "places", "rows"])
def gather_inputs_kernel(
    x: Rows,
    orders: tl.tensor,  # [experts or 1, out.width]
    chosen_experts: tl.tensor,
    places: tl.tensor,
    out: Rows,
    rows: tl.tensor,
    ROWS_PER_INPUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row, column, live = locate(out, rows, TILE)
    if places is None:
        order = orders
    else:
        place = local_expert_of(chosen_experts, places, row, row < rows)
        live &= place >= 0
        order = orders + place * out.width
    source = tl.load(order + column, live, other=-1)
    inputs = tl.load(x.base + row // ROWS_PER_INPUT * x.stride + source, source >= 0, other=0.0)
    tl.store(out.base + row * out.stride + column, inputs, live)


def gather_inputs(
    target: Target,
    x: Tensor,
    order: Tensor,
    out: Tensor,
    *,
    chosen_experts: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    tile = parts_of_rows(out)
    gather_inputs_kernel[tile.grid(out)](
        x=rows_of(x),
        orders=order,
        chosen_experts=chosen_experts,
        places=places,
        out=rows_of(out),
        rows=out.shape[0],
        ROWS_PER_INPUT=out.shape[0] // x.shape[0],
        TILE=tile,
        launch_pdl=target.uses_pdl,
    )
