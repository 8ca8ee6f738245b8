"""out = RMSNorm(out) * weight * SiLU(z), for each head. out and z are [tokens, heads * value_dim]."""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import DeltaNet
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS

HEADS = tl.constexpr(8)  # In a program, all of one token.


@triton.jit
def delta_norm_kernel(
    out: Rows, z: Rows, weight: tl.tensor, eps: tl.tensor, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    element = tl.arange(0, WIDTH)[None, :]
    column = head * VALUE_DIM + element
    live = (element < VALUE_DIM) & (column < out.width)
    outputs = tl.load(out.base + token * out.stride + column, live, other=0.0).to(tl.float32)
    gates = tl.load(z.base + token * z.stride + column, live, other=0.0).to(tl.float32)
    outputs *= tl.rsqrt(tl.sum(outputs * outputs, 1) / VALUE_DIM + eps)[:, None]
    outputs *= tl.load(weight + element, element < VALUE_DIM) * gates * tl.sigmoid(gates)
    tl.store(out.base + token * out.stride + column, outputs, live)


def normalize_and_gate(x: Tensor, net: DeltaNet, out: Tensor) -> None:
    shape = net.shape
    delta_norm_kernel[len(out), cdiv(shape.value_heads, HEADS.value)](
        out=rows_of(out),
        z=rows_of(x.narrow(1, shape.channels, out.shape[1])),
        weight=net.norm,
        eps=float(net.norm_eps),
        VALUE_DIM=shape.value_dim,
        WIDTH=next_power_of_2(shape.value_dim),
        num_warps=4,
        maxnreg=ROW_KERNEL_REGISTERS,
    )
