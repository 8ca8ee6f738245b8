"""Weight-absorbed MLA, which decoding uses: attention over the cached latents themselves.

1. `head_matmul` multiplies each head's query by its key up-projection (W_UK).
2. The attention kernel reads each latent once, as both key and value. It uses split-KV (flash-decoding), and
   a second kernel merges the splits if there are several. The splits' bounds are computed on the device, so a
   CUDA graph can be replayed at any context length.
3. `head_matmul` multiplies each head's result by its value up-projection (W_UV).

The buffer `absorbed` is [tokens, heads * kv_lora_rank]. It holds the queries after step 1, and step 2
overwrites them with each head's softmax-weighted mean of the latents.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX, split_range
from tp_engine.kernels.mla.gpu.common import (
    cache_addresses,
    constants_of,
    is_absorbed,
    load_rows,
    online_softmax_step,
    store_rows,
)
from tp_engine.kernels.mla.gpu.workspace import MAX_SPLITS, partial_bytes
from tp_engine.kernels.ops import MLA, Batch, Matrix
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

BLOCK_M = tl.constexpr(32)
TILE_ROWS = tl.constexpr(64)
BLOCK_K = tl.constexpr(32)

BLOCK_H = tl.constexpr(16)
MERGED_COLUMNS = tl.constexpr(128)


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
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    head = tl.program_id(1)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = is_absorbed(tl.load(sequence_of + token, token < tokens, other=-1), key_tiles)
    if tl.max(live.to(tl.int32)) == 0:
        return

    x_rows = (x.base + token.to(tl.int64) * x.stride + head * HEAD_STRIDE)[:, None]
    weight_rows = (weights + (head * ROWS + row) * COLUMNS)[:, None]
    acc = tl.full([BLOCK_M, TILE_ROWS], 0.0, tl.float32)
    for start in range(0, COLUMNS, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        inputs = tl.load(x_rows + column, live[:, None] & (column < COLUMNS), other=0.0)
        tile = tl.load(weight_rows + column, (row < ROWS)[:, None] & (column < COLUMNS), other=0.0)
        acc = tl.dot(inputs, tl.trans(tile), acc, input_precision="ieee")
    out_rows = (out.base + token.to(tl.int64) * out.stride + head * ROWS)[:, None]
    tl.store(out_rows + row[None, :], acc, live[:, None] & (row < ROWS)[None, :])


def head_matmul(
    x: Tensor, stack: Matrix, out: Tensor, *, sequence_of: Tensor, key_tiles: Tensor | None
) -> None:
    """Run one GEMM for each head, from x [tokens, heads * head_stride] to out [tokens, heads * rows].

    The weights are [heads, rows, columns], in the type of x, and each head reads the first `columns` of its
    part of x. Only the tokens of sequences that take the absorbed form are computed.
    """
    tokens = x.shape[0]
    heads = stack.data.shape[0]
    head_matmul_kernel[cdiv(tokens, BLOCK_M.value), heads, cdiv(stack.rows, TILE_ROWS.value)](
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


@triton.jit(do_not_specialize=["lse", "positions", "sequence_of", "page_starts", "pages"])
def absorbed_attention_kernel(
    queries: Rows,
    absorbed: tl.tensor,
    partials: tl.tensor,  # [tokens, heads, splits, kv_lora_rank] float32
    lse: tl.tensor,  # [tokens, heads, splits]: each split's LSE, in base 2
    cache: tl.tensor,
    # The KV cache's scales, or None. Those of the RoPE key are already multiplied into the queries.
    scales: tl.tensor,
    positions: tl.tensor,
    sequence_of: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    key_tiles: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attend to the cached latents, for BLOCK_H heads of one token and one split of its context."""
    token = tl.program_id(0)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    sequence = tl.load(sequence_of + token)
    if not is_absorbed(sequence, key_tiles):
        return

    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    is_head = head < LAYER.heads
    query = token * LAYER.heads + head
    absorbed_rows = absorbed + query * LAYER.kv_lora_rank
    rope_column = head * (LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim) + LAYER.qk_nope_head_dim
    q_rope_rows = queries.base + token.to(tl.int64) * queries.stride + rope_column
    q_latent = load_rows(absorbed_rows, is_head, LAYER.kv_lora_rank, LAYER.padded_latent)
    q_rope = load_rows(q_rope_rows, is_head, LAYER.qk_rope_head_dim, LAYER.padded_rope)
    if scales is not None:
        q_latent = _times_scales(q_latent, scales, LAYER)

    block_table = pages + tl.load(page_starts + sequence)
    low, high = split_range(0, tl.load(positions + token) + 1, split, splits, BLOCK_N)
    running_max = tl.full([BLOCK_H], INITIAL_MAX, tl.float32)
    denominator = tl.full([BLOCK_H], 0.0, tl.float32)
    acc = tl.full([BLOCK_H, LAYER.padded_latent], 0.0, tl.float32)
    for start in range(low, high, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        live = position < high
        slots = cache_addresses(cache, block_table, position, live, LAYER)
        latents = widen(load_rows(slots, live, LAYER.kv_lora_rank, LAYER.padded_latent), q_latent.dtype)
        k_rope = load_rows(slots + LAYER.kv_lora_rank, live, LAYER.qk_rope_head_dim, LAYER.padded_rope)
        scores = tl.dot(q_rope, tl.trans(widen(k_rope, q_latent.dtype)), input_precision="ieee")
        scores = tl.dot(q_latent, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(live[None, :], scores, -float("inf"))
        running_max, denominator, acc = online_softmax_step(
            scores, latents, running_max, denominator, acc, LAYER.scale
        )

    divisor = tl.where(denominator == 0, 1.0, denominator)
    acc /= divisor[:, None]
    if scales is not None:
        acc = _times_scales(acc, scales, LAYER)
    if splits == 1:
        store_rows(absorbed_rows, acc, is_head, LAYER.kv_lora_rank)
    else:
        partial_index = query * splits + split
        store_rows(partials + partial_index * LAYER.kv_lora_rank, acc, is_head, LAYER.kv_lora_rank)
        tl.store(lse + partial_index, running_max + tl.log2(divisor), is_head)


@triton.jit
def _times_scales(rows: tl.tensor, scales: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Multiply rows by the KV cache's scales for the latent.

    Scaling the queries, and later the results, is cheaper than scaling every cached latent.
    """
    dim = tl.arange(0, LAYER.padded_latent)[None, :]
    return (rows * tl.load(scales + dim, dim < LAYER.kv_lora_rank, other=0.0)).to(rows.dtype)


@triton.jit(do_not_specialize=["lse", "sequence_of", "splits"])
def merge_absorbed_kernel(
    absorbed: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    sequence_of: tl.tensor,
    key_tiles: tl.tensor,
    splits: tl.tensor,
    LAYER: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Merge the splits' partial results for one token and head, weighting each by its LSE."""
    query = tl.program_id(0)
    if not is_absorbed(tl.load(sequence_of + query // LAYER.heads), key_tiles):
        return
    column = tl.program_id(1) * MERGED_COLUMNS + tl.arange(0, MERGED_COLUMNS)
    split = tl.arange(0, MAX_SPLITS)
    partial_index = query * splits + split
    split_lse = tl.load(lse + partial_index, split < splits, other=INITIAL_MAX)
    weights = tl.exp2(split_lse - tl.max(split_lse))
    exists = (split < splits)[:, None] & (column < LAYER.kv_lora_rank)[None, :]
    parts = tl.load(
        partials + partial_index[:, None] * LAYER.kv_lora_rank + column[None, :], exists, other=0.0
    )
    mean = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(absorbed + query * LAYER.kv_lora_rank + column, mean, column < LAYER.kv_lora_rank)


def absorbed_attention(
    target: Target,
    queries: Tensor,
    absorbed: Tensor,
    batch: Batch,
    attention: MLA,
    *,
    key_tiles: Tensor | None,
    scratch: Tensor,
) -> None:
    """Replace the queries in `absorbed` with each head's softmax-weighted mean of the latents.

    `queries` supplies the RoPE part of each query. The positions and sequences in `batch` must be those of
    these tokens alone. `scratch` holds the splits' partial results, and its size limits the number of splits.
    """
    layer = constants_of(attention)
    tokens = queries.shape[0]
    head_tiles = cdiv(layer.heads, BLOCK_H.value)
    splits_that_fit = scratch.shape[0] // (tokens * layer.heads * partial_bytes(attention.shape))
    splits = target.splits(tokens * head_tiles, most=min(MAX_SPLITS, splits_that_fit))
    partials = scratch.view(torch.float32)
    shared = {
        "absorbed": absorbed,
        "partials": partials,
        "lse": partials[tokens * layer.heads * splits * layer.kv_lora_rank if splits > 1 else 0 :],
        "sequence_of": batch.sequence_of,
        "key_tiles": key_tiles,
        "LAYER": layer,
    }
    has_float32 = torch.float32 in (queries.dtype, attention.pages.dtype)
    absorbed_attention_kernel[tokens, head_tiles, splits](
        queries=rows_of(queries),
        cache=target.readable(attention.pages),
        scales=attention.cache_scales,
        positions=batch.positions,
        page_starts=batch.page_starts,
        pages=batch.pages,
        BLOCK_N=16 if has_float32 else 32,
        num_warps=8,
        num_stages=1 if has_float32 else 3,
        maxnreg=255,
        **shared,
    )
    if splits > 1:
        merge_absorbed_kernel[tokens * layer.heads, cdiv(layer.kv_lora_rank, MERGED_COLUMNS.value)](
            splits=splits, MAX_SPLITS=MAX_SPLITS, **shared
        )
