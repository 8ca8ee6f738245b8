"""The reference for multi-head latent attention (MLA), in plain float64 torch.

It is slow, and meant to be obvious.
"""

import torch
from torch import Tensor

from tp_engine.kernels.attention.interface import Batch
from tp_engine.kernels.attention.reference import load_slots, query_slices, store_slots
from tp_engine.kernels.gemm.reference import as_stored
from tp_engine.kernels.mla.interface import MLA
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


def rotate(x: Tensor, cos_sin: Tensor, rope_interleave: bool) -> Tensor:
    """Apply RoPE to x [tokens, heads, rotary_dim]. `cos_sin` has a row for each token."""
    cos, sin = cos_sin.double()[:, None].chunk(2, dim=2)
    if rope_interleave:
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).flatten(2)
    first, second = x.chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


def store_latents(queries: Tensor, latents: Tensor, cos_sin: Tensor, attention: MLA) -> tuple[Tensor, Tensor]:
    """Return MLA's rotated queries, and the row that the cache holds for each token.

    The queries are [tokens, heads, qk_nope_head_dim + qk_rope_head_dim].

    `cos_sin` has a row for each token.
    """
    shape = attention.shape
    plain, rotary = (
        queries.double().unflatten(1, (shape.heads, -1)).tensor_split([shape.qk_nope_head_dim], dim=2)
    )
    latent, key = latents.double().tensor_split([shape.kv_lora_rank], dim=1)
    key = rotate(key[:, None], cos_sin, attention.rope_interleave)[:, 0]
    cached = torch.cat([norm(latent, attention.norm, attention.norm_eps), key], dim=1)
    stored = as_stored(cached, attention.pages.dtype, attention.cache_scales)
    return torch.cat([plain, rotate(rotary, cos_sin, attention.rope_interleave)], dim=2), stored


def attend_to_latents(
    queries: Tensor,
    cached: Tensor,
    key_weights: Tensor,
    value_weights: Tensor,
    scale: float,
    selected: Tensor | None = None,
) -> Tensor:
    """Return MLA's output [tokens, heads * value_dim] for one sequence's last tokens.

    The weights are the unpacked stacks of `MLA`. This is the decompressed form, with no weight absorption.
    `selected` has these tokens' rows of `MLA.selected`.
    """
    heads, kv_lora_rank, _ = key_weights.shape
    latents, rotary_keys = cached.tensor_split([kv_lora_rank], dim=1)
    plain_keys = torch.einsum("pl,hld->phd", latents, key_weights.double())
    keys = torch.cat([plain_keys, rotary_keys[:, None].expand(-1, heads, -1)], dim=2)
    values = torch.einsum("pl,hdl->phd", latents, value_weights.double())
    scores = torch.einsum("thd,phd->htp", queries, keys) * scale
    positions = torch.arange(len(keys), device=keys.device)
    scores = scores.masked_fill(positions[-len(queries) :, None] < positions, -torch.inf)
    if selected is not None:
        is_selected = torch.zeros_like(scores[0], dtype=torch.bool)
        is_selected.scatter_(1, selected.long().clamp(0, len(keys) - 1), True)  # Any -1 follows position 0.
        scores = scores.masked_fill(~is_selected, -torch.inf)
    return torch.einsum("htp,phd->thd", scores.softmax(dim=-1), values).flatten(1)


class TorchMLA(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def store_latents(
        self, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
    ) -> None:
        shape = attention.shape
        for tokens in slices(*queries.shape):
            angles = cos_sin[batch.positions[tokens].long()]
            rotated, cached = store_latents(queries[tokens], latents[tokens], angles, attention)
            if attention.cache_scales is not None:
                rotated[..., shape.qk_nope_head_dim :] *= attention.cache_scales[shape.kv_lora_rank :]
                cached = cached / attention.cache_scales
            queries[tokens] = rotated.flatten(1)
            store_slots(attention.pages, batch.slots[tokens], cached)

    @enqueued
    def attend_to_latents(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        shape = attention.shape
        out.zero_()
        for tokens, pages, seen in query_slices(batch, rows_per_token=1, window=0):
            cached = load_slots(attention.pages, pages, seen)
            if attention.cache_scales is not None:  # The queries carry the scales of the rotary key.
                cached[:, : shape.kv_lora_rank] *= attention.cache_scales[: shape.kv_lora_rank]
            by_head = queries[tokens].unflatten(1, (shape.heads, -1))
            for head in range(shape.heads):
                out[tokens, head * shape.value_dim : (head + 1) * shape.value_dim] = attend_to_latents(
                    by_head[:, head : head + 1].double(),
                    cached,
                    attention.key_weights.data[head : head + 1].to(self.device),
                    attention.value_weights.data[head : head + 1].to(self.device),
                    attention.scale,
                    None if attention.selected is None else attention.selected[tokens],
                )
