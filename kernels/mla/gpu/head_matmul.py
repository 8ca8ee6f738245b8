"""A matmul for each head: out [tokens, heads * rows] from x [tokens, heads * head_stride].

The weights are [heads, rows, columns], in the type of x. Only the tokens of folded sequences take part.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.mla.gpu.choose_prompts import is_folded
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of

TILE_TOKENS = tl.constexpr(32)
TILE_ROWS = tl.constexpr(64)
DEPTH = tl.constexpr(32)


@triton.jit(do_not_specialize=["sequence_of", "tokens"])
def head_matmul_kernel(
    x: Rows,
    weights: tl.tensor,
    out: Rows,
    sequence_of: tl.tensor,
    key_tiles: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    head = tl.program_id(1)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = is_folded(tl.load(sequence_of + token, token < tokens, other=-1), key_tiles)
    if tl.max(live.to(tl.int32)) == 0:
        return

    x_rows = (x.base + token.to(tl.int64) * x.stride + head * HEAD_STRIDE)[:, None]
    weight_rows = (weights + (head * ROWS + row) * COLUMNS)[:, None]
    sums = tl.full([TILE_TOKENS, TILE_ROWS], 0.0, tl.float32)
    for start in range(0, COLUMNS, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x_rows + column, live[:, None] & (column < COLUMNS), other=0.0)
        tile = tl.load(weight_rows + column, (row < ROWS)[:, None] & (column < COLUMNS), other=0.0)
        sums = tl.dot(inputs, tl.trans(tile), sums, input_precision="ieee")
    out_rows = (out.base + token.to(tl.int64) * out.stride + head * ROWS)[:, None]
    tl.store(out_rows + row[None, :], sums, live[:, None] & (row < ROWS)[None, :])


def head_matmul(
    x: Tensor, stack: Matrix, out: Tensor, *, sequence_of: Tensor, key_tiles: Tensor | None
) -> None:
    """Each head's matrix reads the first of that head's columns."""
    tokens = x.shape[0]
    heads = stack.data.shape[0]
    head_matmul_kernel[cdiv(tokens, TILE_TOKENS.value), heads, cdiv(stack.rows, TILE_ROWS.value)](
        x=rows_of(x),
        weights=stack.data,
        out=rows_of(out),
        sequence_of=sequence_of,
        key_tiles=key_tiles,
        tokens=tokens,
        ROWS=stack.rows,
        COLUMNS=stack.columns,
        HEAD_STRIDE=x.shape[1] // heads,
        num_stages=4,
        maxnreg=255,
    )
