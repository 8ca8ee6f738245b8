"""Decompressed MLA, which prefill uses: rebuild the keys and values, then run causal attention.

The first kernel multiplies the cached latents by the up-projections, for some of the heads at a time. It
writes the buffer `decompressed`, which is [heads, rows, qk_nope_head_dim + qk_rope_head_dim + value_dim]. A
sequence's context takes consecutive tiles of KEY_TILE rows there, and its last tile is padded with zeros.
The second kernel attends to that buffer. Both handle only the sequences that `choose_prompts` has chosen.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX
from tp_engine.kernels.attention.gpu.splits import sequence_of_tile
from tp_engine.kernels.mla.gpu.common import (
    TileStarts,
    cache_addresses,
    constants_of,
    load_rows,
    online_softmax_step,
    store_rows,
)
from tp_engine.kernels.mla.gpu.workspace import KEY_TILE
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import BLACKWELL, HOPPER, Target


@triton.jit(do_not_specialize=["context_lens", "page_starts", "pages", "sequences", "first_head"])
def decompress_latents_kernel(
    decompressed: tl.tensor,
    cache: tl.tensor,
    # The KV cache's scales, or None. Those of the RoPE key are already multiplied into the queries.
    scales: tl.tensor,
    key_weights: tl.tensor,  # [heads, kv_lora_rank, qk_nope_head_dim]
    value_weights: tl.tensor,  # [heads, value_dim, kv_lora_rank]
    key_tiles: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    first_head: tl.tensor,
    LAYER: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one head's keys and values for one tile of KEY_TILE positions."""
    wait_for_previous_kernel()
    DTYPE: tl.constexpr = decompressed.dtype.element_ty
    tile = tl.program_id(0)
    if tile >= tl.load(key_tiles + sequences):
        return
    sequence = sequence_of_tile(tile, key_tiles, sequences)
    head = first_head + tl.program_id(1)
    position = (tile - tl.load(key_tiles + sequence)) * KEY_TILE + tl.arange(0, KEY_TILE)
    live = position < tl.load(context_lens + sequence)
    slots = cache_addresses(cache, pages + tl.load(page_starts + sequence), position, live, LAYER)

    value_row = tl.arange(0, LAYER.padded_value)
    value_rows = (value_weights + (head * LAYER.value_dim + value_row) * LAYER.kv_lora_rank)[:, None]
    keys = tl.full([KEY_TILE, LAYER.padded_nope], 0.0, tl.float32)
    values = tl.full([KEY_TILE, LAYER.padded_value], 0.0, tl.float32)
    for start in range(0, LAYER.kv_lora_rank, BLOCK_K):
        dim = start + tl.arange(0, BLOCK_K)
        in_latent = dim < LAYER.kv_lora_rank
        latents = widen(tl.load(slots[:, None] + dim, live[:, None] & in_latent, other=0.0), DTYPE)
        if scales is not None:
            latents = (latents * tl.load(scales + dim, in_latent, other=0.0)[None, :]).to(DTYPE)
        key_rows = key_weights + (head * LAYER.kv_lora_rank + dim) * LAYER.qk_nope_head_dim
        w_uk = load_rows(key_rows, in_latent, LAYER.qk_nope_head_dim, LAYER.padded_nope)
        w_uv = tl.load(value_rows + dim, (value_row < LAYER.value_dim)[:, None] & in_latent, other=0.0)
        keys = tl.dot(latents, w_uk, keys, input_precision="ieee")
        values = tl.dot(latents, tl.trans(w_uv), values, input_precision="ieee")
    k_rope = load_rows(slots + LAYER.kv_lora_rank, live, LAYER.qk_rope_head_dim, LAYER.padded_rope)

    KEY_DIM: tl.constexpr = LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim
    row = (tl.program_id(1) * tl.num_programs(0) + tile).to(tl.int64) * KEY_TILE + tl.arange(0, KEY_TILE)
    rows = decompressed + row * (KEY_DIM + LAYER.value_dim)
    every_row = tl.full([KEY_TILE], True, tl.int1)
    store_rows(rows, keys, every_row, LAYER.qk_nope_head_dim)
    store_rows(rows + LAYER.qk_nope_head_dim, widen(k_rope, DTYPE), every_row, LAYER.qk_rope_head_dim)
    store_rows(rows + KEY_DIM, values, every_row, LAYER.value_dim)


def decompress_latents(
    target: Target,
    batch: Batch,
    attention: MLA,
    decompressed: Tensor,
    *,
    prompts: TileStarts,
    first_head: int,
) -> None:
    """Fill `decompressed` with the chosen sequences' keys and values, for the heads from `first_head` on."""
    heads, rows, _ = decompressed.shape
    is_float32 = decompressed.dtype == torch.float32
    is_widened = attention.pages.dtype != decompressed.dtype or attention.cache_scales is not None
    decompress_latents_kernel[rows // KEY_TILE, heads](
        decompressed=decompressed,
        cache=target.readable(attention.pages),
        scales=attention.cache_scales,
        key_weights=attention.key_weights.data,
        value_weights=attention.value_weights.data,
        key_tiles=prompts.key_tiles,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        sequences=batch.context_lens.shape[0],
        first_head=first_head,
        LAYER=constants_of(attention),
        KEY_TILE=KEY_TILE,
        BLOCK_K=16 if is_float32 else 32,
        num_warps=8,
        # Latents that are converted or scaled reach `tl.dot` in registers, so the loop must not be pipelined.
        # See `_wait_for` in gemm/gpu/matmul.py.
        num_stages=1 if is_float32 or is_widened else 3,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )


class PrefillTileConfig(NamedTuple):
    """The tile sizes and launch options of the decompressed attention kernel."""

    tokens: int
    block_n: int  # Positions in each step of its loop. It divides KEY_TILE.
    warps: int
    stages: int


def tile_for(target: Target, attention: MLA, dtype: torch.dtype) -> PrefillTileConfig:
    """Return the attention kernel's tile sizes.

    They were chosen to fit the registers and the shared memory, and not by timing.
    """
    if dtype == torch.float32:
        return PrefillTileConfig(tokens=16, block_n=16, warps=8, stages=1)
    if max(attention.shape.qk_nope_head_dim, attention.shape.value_dim) > 128:
        return PrefillTileConfig(tokens=64, block_n=16, warps=8, stages=3)
    # The older matrix instructions need both operands in registers, which leaves room for fewer positions.
    block_n = 32 if target.generation in (HOPPER, BLACKWELL) else 16
    return PrefillTileConfig(tokens=128, block_n=block_n, warps=8, stages=3)


@triton.jit(do_not_specialize=["query_starts", "context_lens", "sequences", "first_head", "head_rows"])
def decompressed_attention_kernel(
    queries: Rows,
    out: Rows,
    decompressed: tl.tensor,
    prompts: TileStarts,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    sequences: tl.tensor,
    first_head: tl.tensor,
    head_rows: tl.tensor,
    LAYER: tl.constexpr,
    KEY_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Run causal flash attention for one head and one tile of a sequence's queries."""
    wait_for_previous_kernel()
    KEY_DIM: tl.constexpr = LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim
    ROW: tl.constexpr = KEY_DIM + LAYER.value_dim
    # A sequence's last tiles attend to the most positions, so they are scheduled first.
    tile = tl.load(prompts.query_tiles + sequences) - 1 - tl.program_id(0)
    if tile < 0:
        return
    sequence = sequence_of_tile(tile, prompts.query_tiles, sequences)
    head = first_head + tl.program_id(1)
    first_token = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_token
    cached = tl.load(context_lens + sequence) - query_len
    first_offset = (tile - tl.load(prompts.query_tiles + sequence)) * TILE.tokens
    # Each token's index among its sequence's tokens in this step.
    offset = first_offset + tl.arange(0, TILE.tokens)
    live = offset < query_len
    token = (first_token + offset).to(tl.int64)
    own_queries = queries.base + token * queries.stride + head * KEY_DIM
    q_nope = load_rows(own_queries, live, LAYER.qk_nope_head_dim, LAYER.padded_nope)
    q_rope = load_rows(own_queries + LAYER.qk_nope_head_dim, live, LAYER.qk_rope_head_dim, LAYER.padded_rope)

    first_row = tl.program_id(1).to(tl.int64) * head_rows + tl.load(prompts.key_tiles + sequence) * KEY_TILE
    context = decompressed + first_row * ROW
    every_row = tl.full([TILE.block_n], True, tl.int1)
    first_masked = (cached + first_offset + 1) // TILE.block_n * TILE.block_n
    end = cached + tl.minimum(query_len, first_offset + TILE.tokens)
    running_max = tl.full([TILE.tokens], INITIAL_MAX, tl.float32)
    denominator = tl.full([TILE.tokens], 0.0, tl.float32)
    acc = tl.full([TILE.tokens, LAYER.padded_value], 0.0, tl.float32)
    # The loop is compiled twice: for the positions that every token sees, and with a mask for the rest.
    for MASKED in tl.static_range(2):
        for start in range(first_masked if MASKED else 0, end if MASKED else first_masked, TILE.block_n):
            position = start + tl.arange(0, TILE.block_n)
            rows = context + position * ROW
            keys = load_rows(rows, every_row, LAYER.qk_nope_head_dim, LAYER.padded_nope)
            k_rope = load_rows(
                rows + LAYER.qk_nope_head_dim, every_row, LAYER.qk_rope_head_dim, LAYER.padded_rope
            )
            values = load_rows(rows + KEY_DIM, every_row, LAYER.value_dim, LAYER.padded_value)
            scores = tl.dot(q_nope, tl.trans(keys), input_precision="ieee")
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            if MASKED:
                scores = tl.where(position[None, :] <= (cached + offset)[:, None], scores, -float("inf"))
            running_max, denominator, acc = online_softmax_step(
                scores, values, running_max, denominator, acc, LAYER.scale
            )

    own_out = out.base + token * out.stride + head * LAYER.value_dim
    store_rows(own_out, acc / denominator[:, None], live, LAYER.value_dim)


def decompressed_attention(
    target: Target,
    queries: Tensor,
    batch: Batch,
    attention: MLA,
    out: Tensor,
    *,
    decompressed: Tensor,
    prompts: TileStarts,
    first_head: int,
) -> None:
    """Attend to the keys and values that `decompress_latents` has written, for the same heads.

    `queries` is [tokens, heads * (qk_nope_head_dim + qk_rope_head_dim)] and `out` is [tokens, heads *
    value_dim].
    """
    tile = tile_for(target, attention, queries.dtype)
    heads, rows, _ = decompressed.shape
    sequences = batch.context_lens.shape[0]
    decompressed_attention_kernel[queries.shape[0] // tile.tokens + sequences, heads](
        queries=rows_of(queries),
        out=rows_of(out),
        decompressed=decompressed,
        prompts=prompts,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        sequences=sequences,
        first_head=first_head,
        head_rows=rows,
        LAYER=constants_of(attention),
        KEY_TILE=KEY_TILE,
        TILE=tile,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,
        launch_pdl=target.uses_pdl,
    )
