"""A GEMM for each head, with which weight-absorbed MLA applies W_UK and W_UV on the CPU."""

from torch import Tensor

from tp_engine.kernels.gemm.cpu.activation import Activation
from tp_engine.kernels.gemm.cpu.matmul import Work, call_matmul, even_block, kernel_for, no_sources
from tp_engine.kernels.gemm.cpu.panels import PANEL, Panels, panels_of
from tp_engine.kernels.moe.cpu.experts import Stack, matrix_in
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.cpu.intrinsics import Floats, Rows, ceil_div, row_of
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.workspace import BLOCK_TOKENS


@Kernel
def _multiply_heads(
    head: int,
    scratch: Floats,
    *,
    x: Rows,
    tokens: int,
    head_stride: int,
    weights: Panels,
    stack: Stack,
    activation: Activation,
    out: Rows,
) -> None:
    block = even_block(tokens, stack.block)
    panels = ceil_div(weights.rows, PANEL)
    for first in range(0, tokens, block):
        count = min(block, tokens - first)
        call_matmul(
            stack.matmul,
            scratch,
            Rows(row_of(x, first) + head * head_stride, x.stride),
            matrix_in(weights, stack, head),
            activation,
            Rows(row_of(out, first) + head * weights.rows, out.stride),
            Work(tokens=count, block=count, first_panel=0, end_panel=panels, parts=1, sources=no_sources()),
        )


def head_matmul(x: Tensor, stack: Matrix, out: Tensor) -> Launch:
    """Return the launch that computes out [tokens, heads * rows] from x [tokens, heads * head_stride].

    `stack` has a matrix for each head, which reads the first `stack.columns` of that head's part of x. A task
    is one head.
    """
    heads = len(stack.data)
    return _multiply_heads(
        heads,
        x=rows(x),
        tokens=len(x),
        head_stride=x.shape[1] // heads,
        weights=panels_of(stack),
        stack=Stack(
            data_stride=stack.data.stride(0) * stack.data.itemsize,
            row_scale_stride=0,
            matmul=kernel_for(stack).compiled.address,
            block=BLOCK_TOKENS,
            tasks=heads,
        ),
        activation=Activation(),
        out=rows(out),
    )
