"""The reference for paged attention, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.attention.interface import Attention, Batch
from tp_engine.kernels.gemm.planes import as_indexable
from tp_engine.kernels.gemm.reference import (
    as_stored,
)
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


def rope(qkv: Tensor, cos_sin: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Apply any QK norm and RoPE, and return queries, keys and values, each [tokens, heads, head_dim].

    The keys and values are rounded as the cache holds them.

    `cos_sin` has a row for each token.
    """
    _, kv_heads, _, head_dim = attention.keys.shape
    heads = qkv.double().unflatten(1, (-1, head_dim))
    queries, keys, values = heads.split_with_sizes([attention.heads, kv_heads, kv_heads], dim=1)
    cos, sin = cos_sin.double()[:, None].chunk(2, dim=2)

    def rotate(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else norm(x, weight, attention.norm_eps)
        half = cos.shape[2]
        first, second, rest = x.tensor_split([half, 2 * half], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    if attention.normalizes_values:
        values = norm(values, 1.0, attention.norm_eps)
    keys = as_stored(rotate(keys, attention.k_norm), attention.keys.dtype, attention.key_scales)
    values = as_stored(values, attention.keys.dtype, attention.value_scales)
    return rotate(queries, attention.q_norm), keys, values


def rope_and_attend(qkv: Tensor, cos_sin: Tensor, attention: Attention, cached: int) -> Tensor:
    """Return attention for one whole sequence's tokens after the first `cached`."""
    queries, keys, values = rope(qkv, cos_sin, attention)
    return attend(queries[cached:], keys, values, attention)


def rope_and_attend_in_int16(qkv: Tensor, cos_sin: Tensor, attention: Attention, cached: int) -> Tensor:
    """Like `rope_and_attend`, with the roundings of the CPU's int16 attention (cpu/int16.py)."""
    queries, keys, values = rope(qkv, cos_sin, unrounded(attention))
    key_scales, value_scales = (
        torch.ones(keys.shape[1:]) if it is None else it
        for it in (attention.key_scales, attention.value_scales)
    )
    query_factors = key_scales.repeat_interleave(attention.heads // keys.shape[1], dim=0) * attention.scale

    def in_steps(x: Tensor, largest_code: int, largest_norm: float) -> tuple[Tensor, Tensor]:
        for_largest = x.abs().amax(dim=2, keepdim=True) / largest_code
        least = torch.maximum(for_largest, x.norm(dim=2, keepdim=True) / largest_norm)
        steps = least.clamp(min=2.0**-60).log2().ceil().exp2()
        return x / steps, steps

    queries, query_steps = in_steps(queries * query_factors, 32767, 46000)
    keys, key_steps = in_steps(keys / key_scales, 32766, 46000)
    values, value_steps = in_steps(values / value_scales, 8191, torch.inf)
    # The lowest bits of a key's first 16 numbers are those of the two steps' float32 exponents, in turn.
    exponents = torch.cat([value_steps, key_steps], dim=2).log2().round().long() + 127
    bits = torch.cat([exponents >> place & 1 for place in range(8)], dim=2)
    keys = torch.cat([((keys[..., :16] - bits) / 2).round() * 2 + bits, keys[..., 16:].round()], dim=2)

    def round_weights(probabilities: Tensor) -> Tensor:
        scales = value_steps.permute(1, 2, 0)[:, None]  # [kv_heads, 1, 1, positions]
        tiles = []
        for tile in (probabilities * scales).split(512, dim=3):
            for_sum = tile.sum(dim=3, keepdim=True) / (2**18 - 512)
            steps = torch.maximum(for_sum, tile.amax(dim=3, keepdim=True) / 32766).clamp(min=1e-300)
            tiles.append((tile / steps).round() * steps)
        return torch.cat(tiles, dim=3) / scales

    queries = queries.round() * query_steps / query_factors
    keys = keys * key_steps * key_scales
    values = values.round() * value_steps * value_scales
    return attend(queries[cached:], keys, values, attention, round_weights=round_weights)


def unrounded(attention: Attention) -> Attention:
    """The same layer, for which `rope` rounds nothing."""
    return replace(attention, keys=torch.empty((0, *attention.keys.shape[1:]), dtype=torch.float64))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention: Attention,
    later: int = 0,
    *,
    round_weights: Callable[[Tensor], Tensor] = lambda weights: weights,
) -> Tensor:
    """Return attention [tokens, heads * head_dim] for the tokens before one sequence's last `later` keys."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tkgd,pkd->kgtp", grouped, keys) * attention.scale
    if attention.softcap:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(queries) :, None] - later - positions
    hidden = distance >= (attention.window or len(keys))
    if attention.is_causal:
        hidden |= distance < 0
    scores = scores.masked_fill(hidden, -torch.inf)
    if attention.sinks is not None:
        sinks = attention.sinks.double().view(*scores.shape[:2], 1, 1)
        scores = torch.cat([scores, sinks.expand(-1, -1, len(queries), 1)], dim=-1)
    probabilities = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("kgtp,pkd->tkgd", round_weights(probabilities), values).flatten(1)


class TorchAttention(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Sequences share no work here."""

    def holds_int16(self, attention: Attention) -> bool:
        return False

    @enqueued
    def rope_and_store(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention) -> None:
        _, kv_heads, _, head_dim = attention.keys.shape
        width = (attention.heads + 2 * kv_heads) * head_dim
        for tokens in slices(len(qkv), width):
            whole = functional.pad(qkv[tokens], (0, width - qkv.shape[1]))  # It may hold only queries.
            queries, keys, values = rope(whole, cos_sin[batch.positions[tokens].long()], attention)
            if attention.key_scales is not None and attention.value_scales is not None:
                queries = queries * attention.key_scales.repeat_interleave(attention.heads // kv_heads, dim=0)
                keys = keys / attention.key_scales
                values = values / attention.value_scales
            qkv[tokens, : attention.heads * head_dim] = queries.flatten(1)
            if attention.writes_cache:
                store_slots(attention.keys.transpose(1, 2), batch.slots[tokens], keys)
                store_slots(attention.values.transpose(1, 2), batch.slots[tokens], values)

    @enqueued
    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> None:
        _, kv_heads, _, head_dim = attention.keys.shape
        group = attention.heads // kv_heads
        out.zero_()  # Padding stays finite.
        for kv_head in range(kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            columns = slice(heads.start * head_dim, heads.stop * head_dim)
            own = replace(attention, sinks=None if attention.sinks is None else attention.sinks[heads])
            for tokens, pages, seen in query_slices(batch, group, attention.window):
                later = 0
                if not attention.is_causal:
                    later = int(batch.context_lens[batch.sequence_of[tokens.start]]) - seen.stop
                    seen = range(seen.start, seen.stop + later)
                keys = load_slots(attention.keys[:, kv_head], pages, seen)[:, None]
                values = load_slots(attention.values[:, kv_head], pages, seen)[:, None]
                if attention.value_scales is not None:
                    values = values * attention.value_scales[kv_head]
                rotated = queries[tokens, columns].double().unflatten(1, (group, head_dim))
                out[tokens, columns] = attend(rotated, keys, values, own, later)

    def rope_and_attend(
        self, qkv: Tensor, cos_sin: Tensor, rope_rows: Tensor, batch: Batch, attention: Attention, out: Tensor
    ) -> None:
        self.rope_and_store(qkv, cos_sin, replace(batch, positions=rope_rows), attention)
        self.attend(qkv[:, : out.shape[1]], batch, attention, out)


def store_slots(pool: Tensor, slots: Tensor, values: Tensor) -> None:
    """Write a row of `values` to each slot of a pool [pages, page_size, ...]. Padding has slot -1."""
    is_real = slots >= 0
    slots = slots[is_real].long()
    page_size = pool.shape[1]
    as_indexable(pool)[slots // page_size, slots % page_size] = as_indexable(values[is_real].to(pool.dtype))


def load_slots(pool: Tensor, pages: Tensor, positions: range) -> Tensor:
    """Gather float64 [positions, width] from a pool [pages, page_size, width], through a block table."""
    at = torch.arange(positions.start, positions.stop, device=pool.device)
    page_size = pool.shape[1]
    return as_indexable(pool)[pages[at // page_size].long(), at % page_size].view(pool.dtype).double()


def query_slices(batch: Batch, rows_per_token: int, window: int) -> Iterator[tuple[slice, Tensor, range]]:
    """Yield slices of each sequence's tokens, with its block table and the positions that they see."""
    starts = batch.query_starts.tolist()
    sequences = zip(batch.context_lens.tolist(), batch.page_starts.tolist(), starts, starts[1:], strict=False)
    for context, page_start, first, end in sequences:
        cached = context - (end - first)
        for part in slices(end - first, max(1, context) * rows_per_token):
            oldest = max(0, cached + part.start - window + 1) if window else 0
            tokens = slice(first + part.start, first + part.stop)
            yield tokens, batch.pages[page_start:], range(oldest, cached + part.stop)
