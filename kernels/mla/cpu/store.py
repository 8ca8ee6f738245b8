"""MLA's KV cache write in Numba, fused with the latent's RMSNorm and with RoPE.

`queries` is [tokens, heads * (qk_nope_head_dim + qk_rope_head_dim)] and `latents` is [tokens, kv_lora_rank +
qk_rope_head_dim]. Both are modified in place.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tp_engine.kernels.attention.cpu.rope import divide_by_scales, multiply_by_scales
from tp_engine.kernels.norm.cpu import normalize
from tp_engine.kernels.ops import MLA, Batch, format_of
from tp_engine.kernels.runtime.cpu.intrinsics import (
    LANES,
    Floats,
    Ints,
    Numbers,
    Rows,
    Stored,
    ceil_div,
    is_given,
    row_of,
    subroutine,
)
from tp_engine.kernels.runtime.cpu.launch import Kernel, Launch, rows
from tp_engine.kernels.runtime.cpu.simd import load_upto, store_upto
from tp_engine.kernels.sizes import MLAShape

TOKENS_PER_TASK = 16


class Pages(NamedTuple):
    """One layer's paged KV cache. A page is [page_size, kv_lora_rank + qk_rope_head_dim]."""

    data: Stored
    page_stride: int
    page_size: int
    scales: Floats  # [kv_lora_rank + qk_rope_head_dim], or absent


def pages_of(attention: MLA) -> Pages:
    return Pages(attention.pages, attention.pages.stride(0), attention.pages.shape[1], attention.cache_scales)


def pages_pointer_type(attention: MLA) -> Any:
    """Return the Numba pointer type for the cache's dtype, for which a kernel that reads it is compiled."""
    return Numbers(format_of(attention.pages))


class Step(NamedTuple):
    """The fields of a `Batch` that the cache write needs."""

    tokens: int
    positions: Ints
    slots: Ints


@subroutine
def rotate(x: Floats, cos_sin: Floats, pairs: int, rope_interleave: bool) -> None:
    """Apply RoPE to x in place. `cos_sin` holds the position's cosines and then its sines."""
    for pair in range(pairs):
        low = 2 * pair if rope_interleave else pair
        high = low + 1 if rope_interleave else low + pairs
        cos = cos_sin[pair]
        sin = cos_sin[pairs + pair]
        first = x[low]
        second = x[high]
        x[low] = first * cos - second * sin
        x[high] = second * cos + first * sin


@Kernel
def _store_latents(
    task: int,
    _: Floats,
    *,
    queries: Rows,
    latents: Rows,
    cos_sin: Rows,
    step: Step,
    shape: MLAShape,
    cache: Pages,
    rope_interleave: bool,
    norm: Floats,
    eps: float,
) -> None:
    pairs = shape.qk_rope_head_dim // 2
    query_dim = shape.qk_nope_head_dim + shape.qk_rope_head_dim
    cached_dim = shape.kv_lora_rank + shape.qk_rope_head_dim
    for token in range(task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, step.tokens)):
        if step.slots[token] < 0:
            continue
        angles = row_of(cos_sin, step.positions[token])
        for head in range(shape.heads):
            q_rope = row_of(queries, token) + (head * query_dim + shape.qk_nope_head_dim)
            rotate(q_rope, angles, pairs, rope_interleave)
            if is_given(cache.scales):
                multiply_by_scales(q_rope, cache.scales + shape.kv_lora_rank, shape.qk_rope_head_dim)
        latent = row_of(latents, token)
        normalize(latent, norm, latent, shape.kv_lora_rank, eps)
        rotate(latent + shape.kv_lora_rank, angles, pairs, rope_interleave)
        if is_given(cache.scales):
            divide_by_scales(latent, cache.scales, cached_dim)

        page, in_page = divmod(np.int64(step.slots[token]), cache.page_size)
        slot = cache.data + (page * cache.page_stride + in_page * cached_dim)
        for i in range(0, cached_dim, LANES):
            store_upto(slot, i, cached_dim, load_upto(latent, i, cached_dim))


def store_latents(queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA) -> Launch:
    """Return the launch that rotates the queries, and caches each token's normalized latent and RoPE key."""
    return _store_latents.reading(pages_pointer_type(attention))(
        ceil_div(len(queries), TOKENS_PER_TASK),
        queries=rows(queries),
        latents=rows(latents),
        cos_sin=rows(cos_sin),
        step=Step(len(queries), batch.positions, batch.slots),
        shape=attention.shape,
        cache=pages_of(attention),
        rope_interleave=attention.rope_interleave,
        norm=attention.norm,
        eps=attention.norm_eps,
    )
