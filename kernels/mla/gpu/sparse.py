"""Sparse MLA (DSA): weight-absorbed attention over the positions that an indexer picked.

It takes the place of step 2 in absorbed.py, for prompts too. Each token has picks of its own, so a program
takes some heads of one token, and gathers their latents. No token reads more than top_k positions, so the
number of splits is chosen on the host.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX, split_range
from tp_engine.kernels.attention.gpu.query_tiles import MAX_MERGED_COLUMNS, MERGED_ROWS, MERGED_SPLITS
from tp_engine.kernels.attention.gpu.splits import PartialLayout, merge_splits
from tp_engine.kernels.mla.gpu.absorbed import score_latents, tile_for, times_scales
from tp_engine.kernels.mla.gpu.common import (
    cache_addresses,
    constants_of,
    load_rows,
    online_softmax_step,
    store_rows,
)
from tp_engine.kernels.mla.gpu.workspace import MIN_SPLIT_LEN
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target


@triton.jit(
    do_not_specialize=["lses", "selected", "top_k", "positions", "sequence_of", "page_starts", "pages"]
)
def sparse_attention_kernel(
    queries: Rows,
    absorbed: tl.tensor,
    partials: tl.tensor,  # [splits, tokens * heads, kv_lora_rank] float32
    lses: tl.tensor,  # [splits, tokens * heads], in base 2
    cache: tl.tensor,
    scales: tl.tensor,
    selected: tl.tensor,
    top_k: tl.tensor,
    positions: tl.tensor,
    sequence_of: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    LAYER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attend to one split of one token's picks, for BLOCK_M of its heads. A padding token has no picks."""
    wait_for_previous_kernel()
    QUERY_DIM: tl.constexpr = LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim
    token = tl.program_id(0)
    split = tl.program_id(2)
    head = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_head = head < LAYER.heads
    query = token * LAYER.heads + head
    q_rope_rows = (
        queries.base + token.to(tl.int64) * queries.stride + head * QUERY_DIM + LAYER.qk_nope_head_dim
    )
    q_latent = load_rows(
        absorbed + query * LAYER.kv_lora_rank, is_head, LAYER.kv_lora_rank, LAYER.padded_latent
    )
    q_rope = load_rows(q_rope_rows, is_head, LAYER.qk_rope_head_dim, LAYER.padded_rope)
    if scales is not None:
        q_latent = times_scales(q_latent, scales, LAYER)

    sequence = tl.load(sequence_of + token)
    block_table = pages + tl.load(page_starts + tl.maximum(sequence, 0))
    last = tl.load(positions + token)
    picks = tl.where(sequence >= 0, tl.minimum(last + 1, top_k), 0)
    low, high = split_range(0, picks, split, tl.num_programs(2), BLOCK_N)
    running_max = tl.full([BLOCK_M], INITIAL_MAX, tl.float32)
    denominator = tl.full([BLOCK_M], 0.0, tl.float32)
    acc = tl.full([BLOCK_M, LAYER.padded_latent], 0.0, tl.float32)
    for block_start in range(low, high, BLOCK_N):
        pick = block_start + tl.arange(0, BLOCK_N)
        live = pick < high
        position = tl.minimum(tl.maximum(tl.load(selected + token * top_k + pick, live, other=0), 0), last)
        slots = cache_addresses(cache, block_table, position, live, LAYER)
        scores, latents = score_latents(q_latent, q_rope, slots, live, LAYER)
        scores = tl.where(live[None, :], scores, -float("inf"))
        running_max, denominator, acc = online_softmax_step(
            scores, latents, running_max, denominator, acc, LAYER.scale
        )

    divisor = tl.where(denominator == 0, 1.0, denominator)
    acc /= divisor[:, None]
    if scales is not None:
        acc = times_scales(acc, scales, LAYER)
    if tl.num_programs(2) > 1:
        result = split * tl.num_programs(0) * LAYER.heads + query
        store_rows(partials + result * LAYER.kv_lora_rank, acc, is_head, LAYER.kv_lora_rank)
        tl.store(lses + result, running_max + tl.log2(divisor), is_head)
    else:
        store_rows(absorbed + query * LAYER.kv_lora_rank, acc, is_head, LAYER.kv_lora_rank)


@triton.jit(do_not_specialize=["lses", "queries", "splits"])
def merge_sparse_kernel(
    absorbed: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    queries: tl.tensor,  # The number of tokens times the number of heads.
    splits: tl.tensor,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Merge the splits of MERGED_ROWS queries, in some of their columns."""
    wait_for_previous_kernel()
    query = tl.program_id(0) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    counts = tl.where(query < queries, splits, 0)
    first = tl.zeros([MERGED_ROWS], tl.int32)
    layout = PartialLayout(
        count=counts,
        own_count=counts,
        first_own=first,
        first_shared=first,  # There is no shared prefix, so this and the next are not used.
        sequences=0,
        entry_size=queries,
        in_entry=query,
    )
    result = merge_splits(partials, lses, layout, dim, VALUE_DIM, MERGED_SPLITS)
    tl.store(
        absorbed + query[:, None] * VALUE_DIM + dim, result, (query < queries)[:, None] & (dim < VALUE_DIM)
    )


def sparse_attention(
    target: Target,
    queries: Tensor,
    absorbed: Tensor,
    batch: Batch,
    attention: MLA,
    *,
    tokens: range,
    scratch: Tensor,
) -> None:
    """Do what `absorbed_attention` does, but only over each token's row of `attention.selected`."""
    assert attention.selected is not None
    layer = constants_of(attention)
    chunk = slice(tokens.start, tokens.stop)
    top_k = attention.selected.shape[1]
    tile = tile_for(target, attention, queries.dtype, max_query=1)
    block_m = min(tile.rows, max(16, next_power_of_2(layer.heads)))
    head_tiles = cdiv(layer.heads, block_m)
    rows = len(tokens) * layer.heads
    splits_that_fit = scratch.shape[0] // (rows * (layer.kv_lora_rank + 1))
    splits = target.splits(
        len(tokens) * head_tiles, min(cdiv(top_k, MIN_SPLIT_LEN), splits_that_fit), per_sm=1
    )
    lses = scratch[splits * rows * layer.kv_lora_rank if splits > 1 else 0 :]
    sparse_attention_kernel[len(tokens), head_tiles, splits](
        queries=rows_of(queries),
        absorbed=absorbed,
        partials=scratch,
        lses=lses,
        cache=target.readable(attention.pages),
        scales=attention.cache_scales,
        selected=attention.selected[chunk],
        top_k=top_k,
        positions=batch.positions[chunk],
        sequence_of=batch.sequence_of[chunk],
        page_starts=batch.page_starts,
        pages=batch.pages,
        LAYER=layer,
        BLOCK_M=block_m,
        BLOCK_N=tile.span,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        launch_pdl=target.uses_pdl,
    )
    if splits > 1:
        columns = min(MAX_MERGED_COLUMNS, next_power_of_2(layer.kv_lora_rank))
        merge_sparse_kernel[cdiv(rows, MERGED_ROWS.value), cdiv(layer.kv_lora_rank, columns)](
            absorbed=absorbed,
            partials=scratch,
            lses=lses,
            queries=rows,
            splits=splits,
            VALUE_DIM=layer.kv_lora_rank,
            COLUMNS=columns,
            launch_pdl=target.uses_pdl,
        )
