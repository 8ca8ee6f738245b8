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

from tp_engine.kernels.attention.gpu.online_softmax import NO_PEAK, split_span
from tp_engine.kernels.mla.gpu.common import (
    add_to_softmax,
    is_folded,
    layer_of,
    load_rows,
    slots_at,
    store_rows,
)
from tp_engine.kernels.mla.gpu.workspace import MAX_SPLITS, partial_bytes
from tp_engine.kernels.ops import MLA, Batch, Matrix
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import cdiv
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

TILE_TOKENS = tl.constexpr(32)
TILE_ROWS = tl.constexpr(64)
BLOCK_K = tl.constexpr(32)

HEADS = tl.constexpr(16)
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
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    head = tl.program_id(1)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = is_folded(tl.load(sequence_of + token, token < tokens, other=-1), key_tiles)
    if tl.max(live.to(tl.int32)) == 0:
        return

    x_rows = (x.base + token.to(tl.int64) * x.stride + head * HEAD_STRIDE)[:, None]
    weight_rows = (weights + (head * ROWS + row) * COLUMNS)[:, None]
    sums = tl.full([TILE_TOKENS, TILE_ROWS], 0.0, tl.float32)
    for start in range(0, COLUMNS, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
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


@triton.jit(do_not_specialize=["log_sums", "positions", "sequence_of", "page_starts", "pages"])
def folded_attention_kernel(
    queries: Rows,
    folded: tl.tensor,
    partials: tl.tensor,  # [tokens, heads, splits, kv_lora_rank] float32
    log_sums: tl.tensor,  # [tokens, heads, splits]: log2 of each part's softmax sum
    cache: tl.tensor,
    scales: tl.tensor,  # Of the cache, or None. The rotary key's are in the queries already.
    positions: tl.tensor,
    sequence_of: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    key_tiles: tl.tensor,
    LAYER: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    sequence = tl.load(sequence_of + token)
    if not is_folded(sequence, key_tiles):
        return

    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    is_head = head < LAYER.heads
    query = token * LAYER.heads + head
    own_folded = folded + query * LAYER.kv_lora_rank
    rotary_column = head * (LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim) + LAYER.qk_nope_head_dim
    own_rotary = queries.base + token.to(tl.int64) * queries.stride + rotary_column
    vectors = load_rows(own_folded, is_head, LAYER.kv_lora_rank, LAYER.padded_latent)
    rotary_vectors = load_rows(own_rotary, is_head, LAYER.qk_rope_head_dim, LAYER.padded_rotary)
    if scales is not None:
        vectors = _times_scales(vectors, scales, LAYER)

    page_table = pages + tl.load(page_starts + sequence)
    low, high = split_span(0, tl.load(positions + token) + 1, split, splits, POSITIONS)
    peak = tl.full([HEADS], NO_PEAK, tl.float32)
    total = tl.full([HEADS], 0.0, tl.float32)
    result = tl.full([HEADS, LAYER.padded_latent], 0.0, tl.float32)
    for start in range(low, high, POSITIONS):
        position = start + tl.arange(0, POSITIONS)
        live = position < high
        slots = slots_at(cache, page_table, position, live, LAYER)
        latents = widen(load_rows(slots, live, LAYER.kv_lora_rank, LAYER.padded_latent), vectors.dtype)
        keys = load_rows(slots + LAYER.kv_lora_rank, live, LAYER.qk_rope_head_dim, LAYER.padded_rotary)
        scores = tl.dot(rotary_vectors, tl.trans(widen(keys, vectors.dtype)), input_precision="ieee")
        scores = tl.dot(vectors, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(live[None, :], scores, -float("inf"))
        peak, total, result = add_to_softmax(scores, latents, peak, total, result, LAYER.scale)

    divisor = tl.where(total == 0, 1.0, total)
    result /= divisor[:, None]
    if scales is not None:
        result = _times_scales(result, scales, LAYER)
    if splits == 1:
        store_rows(own_folded, result, is_head, LAYER.kv_lora_rank)
    else:
        place = query * splits + split
        store_rows(partials + place * LAYER.kv_lora_rank, result, is_head, LAYER.kv_lora_rank)
        tl.store(log_sums + place, peak + tl.log2(divisor), is_head)


@triton.jit
def _times_scales(rows: tl.tensor, scales: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Scaling the heads' queries, and later their means, is cheaper than scaling every cached latent."""
    dim = tl.arange(0, LAYER.padded_latent)[None, :]
    return (rows * tl.load(scales + dim, dim < LAYER.kv_lora_rank, other=0.0)).to(rows.dtype)


@triton.jit(do_not_specialize=["log_sums", "sequence_of", "splits"])
def merge_folded_kernel(
    folded: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    sequence_of: tl.tensor,
    key_tiles: tl.tensor,
    splits: tl.tensor,
    LAYER: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    query = tl.program_id(0)
    if not is_folded(tl.load(sequence_of + query // LAYER.heads), key_tiles):
        return
    column = tl.program_id(1) * MERGED_COLUMNS + tl.arange(0, MERGED_COLUMNS)
    split = tl.arange(0, MAX_SPLITS)
    place = query * splits + split
    log_sum = tl.load(log_sums + place, split < splits, other=NO_PEAK)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    exists = (split < splits)[:, None] & (column < LAYER.kv_lora_rank)[None, :]
    parts = tl.load(partials + place[:, None] * LAYER.kv_lora_rank + column[None, :], exists, other=0.0)
    mean = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(folded + query * LAYER.kv_lora_rank + column, mean, column < LAYER.kv_lora_rank)


def folded_attention(
    target: Target,
    queries: Tensor,
    folded: Tensor,
    batch: Batch,
    attention: MLA,
    *,
    key_tiles: Tensor | None,
    scratch: Tensor,
) -> None:
    """`batch` has the positions and sequences of these tokens alone."""
    layer = layer_of(attention)
    tokens = queries.shape[0]
    head_tiles = cdiv(layer.heads, HEADS.value)
    splits_that_fit = scratch.shape[0] // (tokens * layer.heads * partial_bytes(attention.shape))
    splits = target.splits(tokens * head_tiles, most=min(MAX_SPLITS, splits_that_fit))
    partials = scratch.view(torch.float32)
    shared = {
        "folded": folded,
        "partials": partials,
        "log_sums": partials[tokens * layer.heads * splits * layer.kv_lora_rank if splits > 1 else 0 :],
        "sequence_of": batch.sequence_of,
        "key_tiles": key_tiles,
        "LAYER": layer,
    }
    has_float32 = torch.float32 in (queries.dtype, attention.pages.dtype)
    folded_attention_kernel[tokens, head_tiles, splits](
        queries=rows_of(queries),
        cache=target.readable(attention.pages),
        scales=attention.cache_scales,
        positions=batch.positions,
        page_starts=batch.page_starts,
        pages=batch.pages,
        POSITIONS=16 if has_float32 else 32,
        num_warps=8,
        num_stages=1 if has_float32 else 3,
        maxnreg=255,
        **shared,
    )
    if splits > 1:
        merge_folded_kernel[tokens * layer.heads, cdiv(layer.kv_lora_rank, MERGED_COLUMNS.value)](
            splits=splits, MAX_SPLITS=MAX_SPLITS, **shared
        )
