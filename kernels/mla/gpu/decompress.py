"""Make some heads' keys and values from the cached latents of the chosen prompts.

`expanded` is [heads, rows, qk_nope_head_dim + qk_rope_head_dim + value_dim]. A prompt's context is in
consecutive tiles of rows, and zeros fill out its last one. A program makes one tile for one head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.mla.gpu.arguments import layer_of, load_rows, slots_at, store_rows
from tp_engine.kernels.mla.gpu.choose_prompts import Prompts, owner_of
from tp_engine.kernels.mla.gpu.workspace import KEY_TILE
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.target import Target


@triton.jit(do_not_specialize=["context_lens", "page_starts", "pages", "sequences", "first_head"])
def expand_latents_kernel(
    expanded: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,  # Of the cache, or None. The rotary key's are in the queries already.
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
    DEPTH: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = expanded.dtype.element_ty
    tile = tl.program_id(0)
    if tile >= tl.load(key_tiles + sequences):
        return
    sequence = owner_of(tile, key_tiles, sequences)
    head = first_head + tl.program_id(1)
    position = (tile - tl.load(key_tiles + sequence)) * KEY_TILE + tl.arange(0, KEY_TILE)
    live = position < tl.load(context_lens + sequence)
    slots = slots_at(cache, pages + tl.load(page_starts + sequence), position, live, LAYER)

    value_row = tl.arange(0, LAYER.padded_value)
    value_rows = (value_weights + (head * LAYER.value_dim + value_row) * LAYER.kv_lora_rank)[:, None]
    keys = tl.full([KEY_TILE, LAYER.padded_plain], 0.0, tl.float32)
    values = tl.full([KEY_TILE, LAYER.padded_value], 0.0, tl.float32)
    for start in range(0, LAYER.kv_lora_rank, DEPTH):
        dim = start + tl.arange(0, DEPTH)
        in_latent = dim < LAYER.kv_lora_rank
        latents = widen(tl.load(slots[:, None] + dim, live[:, None] & in_latent, other=0.0), DTYPE)
        if scales is not None:
            latents = (latents * tl.load(scales + dim, in_latent, other=0.0)[None, :]).to(DTYPE)
        key_rows = key_weights + (head * LAYER.kv_lora_rank + dim) * LAYER.qk_nope_head_dim
        for_keys = load_rows(key_rows, in_latent, LAYER.qk_nope_head_dim, LAYER.padded_plain)
        for_values = tl.load(value_rows + dim, (value_row < LAYER.value_dim)[:, None] & in_latent, other=0.0)
        keys = tl.dot(latents, for_keys, keys, input_precision="ieee")
        values = tl.dot(latents, tl.trans(for_values), values, input_precision="ieee")
    rotary_keys = load_rows(slots + LAYER.kv_lora_rank, live, LAYER.qk_rope_head_dim, LAYER.padded_rotary)

    KEY_DIM: tl.constexpr = LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim
    row = (tl.program_id(1) * tl.num_programs(0) + tile).to(tl.int64) * KEY_TILE + tl.arange(0, KEY_TILE)
    rows = expanded + row * (KEY_DIM + LAYER.value_dim)
    every_row = tl.full([KEY_TILE], True, tl.int1)
    store_rows(rows, keys, every_row, LAYER.qk_nope_head_dim)
    store_rows(rows + LAYER.qk_nope_head_dim, widen(rotary_keys, DTYPE), every_row, LAYER.qk_rope_head_dim)
    store_rows(rows + KEY_DIM, values, every_row, LAYER.value_dim)


def expand_latents(
    target: Target,
    batch: Batch,
    attention: MLA,
    expanded: Tensor,
    *,
    prompts: Prompts,
    first_head: int,
) -> None:
    heads, rows, _ = expanded.shape
    is_float32 = expanded.dtype == torch.float32
    is_widened = attention.pages.dtype != expanded.dtype or attention.cache_scales is not None
    expand_latents_kernel[rows // KEY_TILE, heads](
        expanded=expanded,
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
        LAYER=layer_of(attention),
        KEY_TILE=KEY_TILE,
        DEPTH=16 if is_float32 else 32,
        num_warps=8,
        # Widened latents reach a dot in registers, and must not be pipelined: see `matmul._wait_for`.
        num_stages=1 if is_float32 or is_widened else 3,
        maxnreg=255,
    )
