"""The reference for compressed attention, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tp_engine.kernels.compressed_attention.interface import (
    CompressedAttention,
    Compressor,
    HeadRotation,
    PagedRows,
)
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


def rotate_heads(x: Tensor, positions: Tensor, rotation: HeadRotation) -> Tensor:
    heads = x.double().unflatten(1, (-1, rotation.head_dim))
    if rotation.norm_eps:
        heads = norm(heads, 1.0 if rotation.norm is None else rotation.norm, rotation.norm_eps)
    cos, sin = rotation.cos_sin[positions.long(), None].double().chunk(2, dim=2)
    sin = -sin if rotation.is_inverse else sin
    plain, rotary = heads.tensor_split([rotation.head_dim - rotation.cos_sin.shape[1]], dim=2)
    even, odd = rotary[..., 0::2], rotary[..., 1::2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).flatten(2)
    return torch.cat([plain, turned], dim=2).flatten(1)


def pooled_positions(group: int, compressor: Compressor) -> range:
    """The positions whose inputs a group's entry is pooled from."""
    ratio = len(compressor.position_bias)
    return range(max(0, group - compressor.overlaps) * ratio, (group + 1) * ratio)


def compress(inputs: Tensor, group: int, compressor: Compressor) -> Tensor:
    """Return a group's entry [head_dim], from the inputs at its `pooled_positions`."""
    ratio = len(compressor.position_bias)
    values, gates = inputs.double().chunk(2, dim=1)
    gates = gates + compressor.position_bias.repeat(len(inputs) // ratio, 1)
    if compressor.overlaps:
        width = compressor.rotation.head_dim
        values, gates = (torch.cat([it[:-ratio, :width], it[-ratio:, width:]]) for it in (values, gates))
    pooled = (values * gates.softmax(dim=0)).sum(dim=0, keepdim=True)
    return rotate_heads(pooled, torch.tensor([group * ratio], device=inputs.device), compressor.rotation)[0]


def attend(query: Tensor, rows: Tensor, attention: CompressedAttention) -> Tensor:
    """Return one token's output [heads * head_dim], given all the rows [count, head_dim] that it sees."""
    scores = query.double().view(len(attention.sinks), -1) @ rows.double().T * attention.scale
    weights = torch.cat([scores, attention.sinks[:, None]], dim=1).softmax(dim=1)[:, :-1]
    return (weights @ rows.double()).flatten()


class TorchCompressedAttention(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def rotate_heads(self, x: Tensor, positions: Tensor, rotation: HeadRotation, out: Tensor) -> None:
        for tokens in slices(*x.shape):
            out[tokens] = rotate_heads(x[tokens], positions[tokens], rotation)

    @enqueued
    def store_rows(self, x: Tensor, cache: PagedRows) -> None:
        is_real = cache.batch.slots >= 0
        slots = cache.batch.slots[is_real].long()
        cache.pages[slots // cache.page_size, slots % cache.page_size] = x[is_real].to(cache.pages.dtype)

    @enqueued
    def compress(self, inputs: PagedRows, compressor: Compressor, entries: PagedRows) -> None:
        slots = entries.batch.slots.tolist()
        for token, sequence, position in _real_tokens(entries):
            if (position + 1) % entries.ratio == 0 and slots[token] >= 0:
                group = position // entries.ratio
                pooled = _load(inputs, sequence, torch.tensor(pooled_positions(group, compressor)))
                page, in_page = divmod(slots[token], entries.page_size)
                entries.pages[page, in_page // entries.ratio] = compress(pooled, group, compressor)

    @enqueued
    def attend_to_entries(
        self,
        queries: Tensor,
        attention: CompressedAttention,
        recent: PagedRows,
        entries: PagedRows | None,
        chosen: Tensor | None,
        out: Tensor,
    ) -> None:
        out.zero_()
        for token, sequence, position in _real_tokens(recent):
            rows = _load(
                recent, sequence, torch.arange(max(0, position + 1 - attention.window), position + 1)
            )
            if entries is not None:
                visible = (position + 1) // entries.ratio
                groups = torch.arange(visible) if chosen is None else chosen[token, :visible]
                rows = torch.cat([rows, _load(entries, sequence, groups)])
            out[token] = attend(queries[token], rows, attention)


def _real_tokens(cache: PagedRows) -> Iterator[tuple[int, int, int]]:
    """Yield the index, sequence and position of each token of the step that is not padding."""
    tokens = zip(cache.batch.sequence_of.tolist(), cache.batch.positions.tolist(), strict=True)
    return ((token, sequence, position) for token, (sequence, position) in enumerate(tokens) if sequence >= 0)


def _load(cache: PagedRows, sequence: int, groups: Tensor) -> Tensor:
    """Gather the rows [groups, width] of these groups of one sequence."""
    last_tokens = (groups.to(cache.pages.device).long() + 1) * cache.ratio - 1
    pages = cache.batch.pages[cache.batch.page_starts[sequence] + last_tokens // cache.page_size]
    return cache.pages[pages.long(), last_tokens % cache.page_size // cache.ratio]
