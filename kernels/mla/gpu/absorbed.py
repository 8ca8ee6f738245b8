"""Weight-absorbed MLA, which decoding uses: attention over the cached latents themselves.

1. `head_matmul` multiplies each head's query by its key up-projection (W_UK).
2. The attention kernel reads each latent once, as both key and value. All heads share the latents, so this is
   attention with one KV head. A program takes a tile of up to 64 of a sequence's (token, head) rows, so
   draft tokens share their reads too. attention/gpu/query_tiles.py lists those tiles on the device, splits
   the long contexts (flash-decoding), and merges the splits.
3. `head_matmul` multiplies each head's result by its value up-projection (W_UV).

The buffer `absorbed` is [tokens, heads * kv_lora_rank]. It holds the queries after step 1, and step 2
overwrites them with each head's softmax-weighted mean of the latents.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX, split_range
from tp_engine.kernels.attention.gpu.query_tiles import (
    TilePlan,
    WorkList,
    item_at,
    list_work,
    merge_tiles,
    tokens_within,
)
from tp_engine.kernels.mla.gpu.common import (
    cache_addresses,
    constants_of,
    is_absorbed,
    load_rows,
    online_softmax_step,
    store_rows,
)
from tp_engine.kernels.ops import MLA, Batch, Matrix
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import HOPPER, Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile

TILE_TOKENS = tl.constexpr(32)
TILE_ROWS = tl.constexpr(64)
BLOCK_K = tl.constexpr(32)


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
    """Compute one tile of a batched GEMM. The grid is (token tiles, heads, tiles of output features)."""
    wait_for_previous_kernel()
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    head = tl.program_id(1)
    row = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = is_absorbed(tl.load(sequence_of + token, token < tokens, other=-1), key_tiles)
    if tl.max(live.to(tl.int32)) == 0:
        return

    x_rows = (x.base + token.to(tl.int64) * x.stride + head * HEAD_STRIDE)[:, None]
    weight_rows = (weights + (head * ROWS + row) * COLUMNS)[:, None]
    acc = tl.full([TILE_TOKENS, TILE_ROWS], 0.0, tl.float32)
    for start in range(0, COLUMNS, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        inputs = tl.load(x_rows + column, live[:, None] & (column < COLUMNS), other=0.0)
        tile = tl.load(weight_rows + column, (row < ROWS)[:, None] & (column < COLUMNS), other=0.0)
        acc = tl.dot(inputs, tl.trans(tile), acc, input_precision="ieee")
    out_rows = (out.base + token.to(tl.int64) * out.stride + head * ROWS)[:, None]
    tl.store(out_rows + row[None, :], acc, live[:, None] & (row < ROWS)[None, :])


def head_matmul(
    target: Target, x: Tensor, stack: Matrix, out: Tensor, *, sequence_of: Tensor, key_tiles: Tensor | None
) -> None:
    """Run one GEMM for each head, from x [tokens, heads * head_stride] to out [tokens, heads * rows].

    The weights are [heads, rows, columns], in the type of x, and each head reads the first `columns` of its
    part of x. Only the tokens of sequences that take the absorbed form are computed.
    """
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
        launch_pdl=target.uses_pdl,
    )


@triton.jit(
    do_not_specialize=[
        "lses",
        "query_starts",
        "positions",
        "page_starts",
        "pages",
        "first_token",
        "tokens",
        "sequences",
    ]
)
def absorbed_attention_kernel(  # noqa: PLR0915
    queries: Rows,
    absorbed: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    cache: tl.tensor,
    # The KV cache's scales, or None. Those of the RoPE key are already multiplied into the queries.
    scales: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    work: WorkList,
    first_token: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attend to the cached latents, for one item of the work list.

    An item that is not split overwrites its own rows of `absorbed`, which no other item reads.
    """
    wait_for_previous_kernel()
    QUERY_DIM: tl.constexpr = LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim
    if tl.program_id(0) >= tl.load(work.starts + sequences):
        return
    item = item_at(tl.program_id(0), work.starts, work, sequences)
    start, query_len = tokens_within(query_starts, item.sequence, first_token, tokens)
    first_row = item.tile * BLOCK_M
    rows = query_len * LAYER.heads - first_row  # The (token, head) rows left in the sequence.
    # Rows past the end repeat the last query, so these loads need no mask. If they shared a mask and offsets
    # with the final stores, the compiler would keep those in registers throughout the loop.
    row = first_row + tl.minimum(tl.arange(0, BLOCK_M), rows - 1)
    every_row = tl.full([BLOCK_M], True, tl.int1)
    token = (start + row // LAYER.heads).to(tl.int64)
    q_latent_rows = absorbed + (start * LAYER.heads + row) * LAYER.kv_lora_rank
    q_rope_rows = (
        queries.base + token * queries.stride + row % LAYER.heads * QUERY_DIM + LAYER.qk_nope_head_dim
    )
    q_latent = load_rows(q_latent_rows, every_row, LAYER.kv_lora_rank, LAYER.padded_latent)
    q_rope = load_rows(q_rope_rows, every_row, LAYER.qk_rope_head_dim, LAYER.padded_rope)
    if scales is not None:
        q_latent = times_scales(q_latent, scales, LAYER)

    first_result = tl.where(item.splits > 1, item.entry * BLOCK_M, start * LAYER.heads + first_row)
    block_table = pages + tl.load(page_starts + item.sequence)
    first_position = tl.load(positions + first_token + start)
    own_positions = first_position + row // LAYER.heads
    end = first_position + tl.minimum(query_len, (first_row + BLOCK_M - 1) // LAYER.heads + 1)
    low, high = split_range(0, end, item.split, item.splits, BLOCK_N)
    last_visible = tl.minimum(own_positions, high - 1)[:, None]
    running_max = tl.full([BLOCK_M], INITIAL_MAX, tl.float32)
    denominator = tl.full([BLOCK_M], 0.0, tl.float32)
    acc = tl.full([BLOCK_M, LAYER.padded_latent], 0.0, tl.float32)
    for block_start in range(low, high, BLOCK_N):
        position = block_start + tl.arange(0, BLOCK_N)
        live = position < high
        slots = cache_addresses(cache, block_table, position, live, LAYER)
        scores, latents = score_latents(q_latent, q_rope, slots, live, LAYER)
        scores = tl.where(position[None, :] <= last_visible, scores, -float("inf"))
        running_max, denominator, acc = online_softmax_step(
            scores, latents, running_max, denominator, acc, LAYER.scale
        )

    divisor = tl.where(denominator == 0, 1.0, denominator)
    acc /= divisor[:, None]
    if scales is not None:
        acc = times_scales(acc, scales, LAYER)
    result = first_result + tl.arange(0, BLOCK_M)
    is_query = tl.arange(0, BLOCK_M) < rows
    if item.splits > 1:
        store_rows(partials + result * LAYER.kv_lora_rank, acc, is_query, LAYER.kv_lora_rank)
        tl.store(lses + result, running_max + tl.log2(divisor), is_query)
    else:
        store_rows(absorbed + result * LAYER.kv_lora_rank, acc, is_query, LAYER.kv_lora_rank)


@triton.jit
def score_latents(
    q_latent: tl.tensor, q_rope: tl.tensor, slots: tl.tensor, live: tl.tensor, LAYER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load the latents at these addresses. Return the unscaled scores [rows, BLOCK_N], and the latents."""
    latents = widen(load_rows(slots, live, LAYER.kv_lora_rank, LAYER.padded_latent), q_latent.dtype)
    k_rope = load_rows(slots + LAYER.kv_lora_rank, live, LAYER.qk_rope_head_dim, LAYER.padded_rope)
    scores = tl.dot(q_rope, tl.trans(widen(k_rope, q_latent.dtype)), input_precision="ieee")
    return tl.dot(q_latent, tl.trans(latents), scores, input_precision="ieee"), latents


@triton.jit
def times_scales(rows: tl.tensor, scales: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Multiply rows by the KV cache's scales for the latent.

    Scaling the queries, and later the results, is cheaper than scaling every cached latent.
    """
    dim = tl.arange(0, LAYER.padded_latent)[None, :]
    return (rows * tl.load(scales + dim, dim < LAYER.kv_lora_rank, other=0.0)).to(rows.dtype)


def tile_for(target: Target, attention: MLA, dtype: torch.dtype, max_query: int) -> AttentionTile:
    """Return the attention kernel's tile for a step. The sizes fit the card, and were not chosen by timing.

    The accumulator of 64 rows takes half of an SM's registers. So only Hopper has room for that many, since
    its `wgmma` reads the queries and the latents from shared memory. Latents that must be converted first
    pass through registers, which leaves room for 32 rows.
    """
    if torch.float32 in (dtype, attention.pages.dtype):
        return AttentionTile(rows=16, span=16, warps=8, stages=1, registers=255)
    if target.generation != HOPPER or attention.shape.heads * next_power_of_2(max_query) <= 16:
        return AttentionTile(rows=16, span=32, warps=8, stages=5, registers=255)
    rows = 64 if attention.pages.dtype == dtype else 32
    return AttentionTile(rows=rows, span=16, warps=8, stages=7, registers=255)


def absorbed_attention(
    target: Target,
    queries: Tensor,
    absorbed: Tensor,
    batch: Batch,
    attention: MLA,
    *,
    tokens: range,
    key_tiles: Tensor | None,
    work: WorkList,
    scratch: Tensor,
) -> None:
    """Replace the queries in `absorbed` with each head's softmax-weighted mean of the latents.

    `absorbed` and `queries` hold these `tokens` of the batch, and `queries` supplies the RoPE part of each
    query. `scratch` is float32. It holds the splits' partial results, and its size limits their number.
    """
    layer = constants_of(attention)
    tile = tile_for(target, attention, queries.dtype, batch.max_query)
    plan = TilePlan(
        tokens=tokens,
        sequences=batch.context_lens.shape[0],
        max_short_len=0,
        kv_heads=1,
        group=layer.heads,
        value_dim=layer.kv_lora_rank,
        window=0,
        block_m=tile.rows,
        num_sms=target.num_sms,
        scratch=scratch,
        max_splits=target.num_sms,
    )
    list_work(target, batch, plan, work, taken=key_tiles)
    absorbed_attention_kernel[(plan.most_items,)](
        queries=rows_of(queries),
        absorbed=absorbed,
        partials=scratch,
        lses=plan.lses,
        cache=target.readable(attention.pages),
        scales=attention.cache_scales,
        query_starts=batch.query_starts,
        positions=batch.positions,
        page_starts=batch.page_starts,
        pages=batch.pages,
        work=work,
        first_token=tokens.start,
        tokens=len(tokens),
        sequences=plan.sequences,
        LAYER=layer,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.span,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        launch_pdl=target.uses_pdl,
    )
    merge_tiles(target, batch, plan, work, absorbed)
