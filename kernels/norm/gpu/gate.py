"""x *= activation(gates). x is [tokens, width], and gates is the same or [tokens, 1]."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.epilogue import activate
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, locate, parts_of_rows, rows_of


@triton.jit(do_not_specialize=["tokens"])
def gate_kernel(
    gates: Rows,
    x: Rows,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    ONE_GATE_A_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column, live = locate(x, tokens, TILE)
    if ONE_GATE_A_ROW:
        gate = tl.load(gates.base + token * gates.stride, token < tokens, other=0.0)
    else:
        gate = tl.load(gates.base + token * gates.stride + column, live, other=0.0)
    place = x.base + token * x.stride + column
    inputs = tl.load(place, live, other=0.0).to(tl.float32)
    tl.store(place, inputs * activate(gate.to(tl.float32), ACTIVATION), live)


def gate(gates: Tensor, activation: str, x: Tensor) -> None:
    tile = parts_of_rows(x)
    gate_kernel[tile.grid(x)](
        gates=rows_of(gates),
        x=rows_of(x),
        tokens=x.shape[0],
        ACTIVATION=activation,
        ONE_GATE_A_ROW=gates.shape[1] == 1,
        TILE=tile,
    )
