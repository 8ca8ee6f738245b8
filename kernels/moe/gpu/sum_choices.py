"""out [tokens, hidden] = the weighted sum of each token's held experts' results [tokens * top_k, hidden].

The choices are added in their own order, so the sum is the same in every run.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import TopK
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS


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
