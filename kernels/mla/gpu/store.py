"""MLA's KV cache write in Triton, fused with the latent's RMSNorm and with RoPE.

A program handles one token. `queries` is [tokens, heads * (qk_nope_head_dim + qk_rope_head_dim)] and
`latents` is [tokens, kv_lora_rank + qk_rope_head_dim].
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.mla.gpu.common import constants_of
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.conversions import narrow, writable
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import Target

HEADS_AT_ONCE = tl.constexpr(16)


@triton.jit(do_not_specialize=["positions", "slots"])
def latent_store_kernel(
    queries: Rows,
    latents: Rows,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,  # [kv_lora_rank + qk_rope_head_dim], or None
    positions: tl.tensor,
    slots: tl.tensor,
    LAYER: tl.constexpr,
    ROPE_INTERLEAVE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    PAIRS: tl.constexpr = LAYER.qk_rope_head_dim // 2
    STORED: tl.constexpr = cache.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    source = latents.base + token * latents.stride
    in_page = slot % LAYER.page_size * (LAYER.kv_lora_rank + LAYER.qk_rope_head_dim)
    target = cache + slot // LAYER.page_size * LAYER.page_stride + in_page

    dim = tl.arange(0, LAYER.padded_latent)
    in_latent = dim < LAYER.kv_lora_rank
    latent = tl.load(source + dim, in_latent, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LAYER.kv_lora_rank + eps)
    latent *= tl.load(norm + dim, in_latent, other=0.0)
    if scales is not None:
        latent /= tl.load(scales + dim, in_latent, other=1.0)
    tl.store(target + dim, narrow(latent, STORED), in_latent)

    pair = tl.arange(0, LAYER.padded_rope // 2)[None, :]
    in_pairs = pair < PAIRS
    low = 2 * pair if ROPE_INTERLEAVE else pair
    high = low + 1 if ROPE_INTERLEAVE else low + PAIRS
    angles = cos_sin + tl.load(positions + token) * LAYER.qk_rope_head_dim + pair
    cos = tl.load(angles, in_pairs, other=0.0)
    sin = tl.load(angles + PAIRS, in_pairs, other=0.0)
    pair_scales = 1.0 if scales is None else tl.load(scales + LAYER.kv_lora_rank + low, in_pairs, other=1.0)

    key = source + LAYER.kv_lora_rank
    first, second = _rotated(key + low, key + high, in_pairs, cos, sin)
    tl.store(target + LAYER.kv_lora_rank + low, narrow(first / pair_scales, STORED), in_pairs)
    tl.store(target + LAYER.kv_lora_rank + high, narrow(second / pair_scales, STORED), in_pairs)

    for first_head in range(0, LAYER.heads, HEADS_AT_ONCE):
        head = first_head + tl.arange(0, HEADS_AT_ONCE)[:, None]
        live = (head < LAYER.heads) & in_pairs
        column = head * (LAYER.qk_nope_head_dim + LAYER.qk_rope_head_dim) + LAYER.qk_nope_head_dim
        query = queries.base + token * queries.stride + column
        query_first, query_second = _rotated(query + low, query + high, live, cos, sin)
        tl.store(query + low, query_first * pair_scales, live)
        tl.store(query + high, query_second * pair_scales, live)


@triton.jit
def _rotated(
    lows: tl.tensor, highs: tl.tensor, live: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load the two halves of each RoPE pair, and return them rotated, in float32."""
    first = tl.load(lows, live, other=0.0).to(tl.float32)
    second = tl.load(highs, live, other=0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


def store_latents(
    target: Target, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
) -> None:
    """Write each token's normalized latent and rotated RoPE key to the cache, and rotate `queries` in place.

    If the cache has scales, the stored values are divided by them, and the queries' RoPE part is multiplied
    by the RoPE key's scales, so attention need not apply those.
    """
    latent_store_kernel[(queries.shape[0],)](
        queries=rows_of(queries),
        latents=rows_of(latents),
        cos_sin=cos_sin,
        norm=attention.norm,
        eps=float(attention.norm_eps),
        cache=writable(attention.pages),
        scales=attention.cache_scales,
        positions=batch.positions,
        slots=batch.slots,
        LAYER=constants_of(attention),
        ROPE_INTERLEAVE=attention.rope_interleave,
        # Each thread takes at least four elements of the latent, so that its loads are wide.
        num_warps=4 if attention.shape.kv_lora_rank > 256 else 2,
        launch_pdl=target.uses_pdl,
    )
