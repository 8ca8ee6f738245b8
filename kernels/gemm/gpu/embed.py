"""The embedding lookup, in any weight format: out [tokens, width] = table[ids - first_id] * scale.

With no ids it takes consecutive rows, which is how a quantized matrix is dequantized for cuBLAS.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.gemm.gpu.formats import Weights, load_weights, weights_of
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.target import Target

TILE_TOKENS = 8
TILE_COLUMNS = 512


@triton.jit(do_not_specialize=["ids", "first_id", "table_rows", "tokens"])
def embed_kernel(
    ids: tl.tensor,
    first_id: tl.tensor,
    table: Weights,
    table_rows: tl.tensor,
    order: tl.tensor,  # Where each stored column belongs, or None if it stays.
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    start = tl.program_id(1) * BLOCK_K
    token_ids = token if ids is None else tl.load(ids + token, token < tokens, other=0)
    rows = token_ids - first_id
    held = (rows >= 0) & (rows < table_rows)
    rows = tl.where(held, rows, 0)

    embeddings = widen(load_weights(table, rows, start, BLOCK_K), tl.float32)
    if table.row_scales is not None:
        embeddings *= tl.load(table.row_scales + rows)[:, None]
    embeddings = tl.where(held[:, None], embeddings * scale, 0.0)

    column = start + tl.arange(0, BLOCK_K)[None, :]
    live = token[:, None] < tokens
    if order is not None:
        column = tl.load(order + column, column < table.columns, other=-1)
        live &= column >= 0
    tl.store(out + token[:, None].to(tl.int64) * out_stride + column, embeddings, live & (column < width))


def embed(
    target: Target, ids: Tensor | None, table: Matrix, out: Tensor, *, first_id: int, scale: float
) -> None:
    tokens, width = out.shape
    embed_kernel[cdiv(tokens, TILE_TOKENS), cdiv(width, TILE_COLUMNS)](
        ids=ids,
        first_id=first_id,
        table=weights_of(table, target)._replace(bias=None),
        table_rows=table.rows,
        order=None if ids is None else table.order,
        scale=float(scale),
        out=out,
        out_stride=out.stride(0),
        tokens=tokens,
        width=width,
        TOKENS=TILE_TOKENS,
        BLOCK_K=TILE_COLUMNS,
        launch_pdl=target.uses_pdl,
    )


def dequantize(target: Target, matrix: Matrix, first_row: int, out: Tensor) -> None:
    """Dequantize the rows from `first_row` on into `out`. The columns stay in their stored order."""
    embed(target, None, matrix, out, first_id=-first_row, scale=1.0)
