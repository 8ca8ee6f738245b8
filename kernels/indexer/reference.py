"""The reference for the lightning indexer, in plain float64 torch.

It is slow, and meant to be obvious.
"""

import torch
from torch import Tensor

from tp_engine.kernels.attention.interface import Batch
from tp_engine.kernels.attention.reference import load_slots, query_slices, store_slots
from tp_engine.kernels.indexer.interface import IndexKeys, IndexKeyWriter
from tp_engine.kernels.mla.reference import rotate
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


def store_index_keys(
    queries: Tensor, keys: Tensor, cos_sin: Tensor, writer: IndexKeyWriter
) -> tuple[Tensor, Tensor]:
    """Return the rotated queries and the normed and rotated keys. `cos_sin` has a row for each token."""
    head_dim = keys.shape[1]

    def with_rope(x: Tensor) -> Tensor:
        rotary, plain = x.unflatten(1, (-1, head_dim)).tensor_split([cos_sin.shape[1]], dim=2)
        return torch.cat([rotate(rotary, cos_sin, writer.rope_interleave), plain], dim=2).flatten(1)

    centred = keys.double() - keys.double().mean(dim=1, keepdim=True)
    normed = centred / (centred.square().mean(dim=1, keepdim=True) + writer.norm_eps).sqrt()
    return with_rope(queries.double()), with_rope(normed * writer.norm + writer.norm_bias)


def select_keys(queries: Tensor, head_weights: Tensor, keys: Tensor, visible: Tensor, top_k: int) -> Tensor:
    """Return the selection [tokens, top_k] of some tokens of one sequence.

    `keys` is the sequence's [entries, head_dim], and each token sees its first `visible`.
    """
    entries = torch.arange(len(keys), device=keys.device)
    scores = torch.zeros((len(queries), len(keys)), dtype=torch.float64, device=keys.device)
    by_head = queries.double().unflatten(1, (head_weights.shape[1], -1))
    for head in range(head_weights.shape[1]):
        scores += head_weights[:, head, None].double() * (by_head[:, head] @ keys.double().T).relu()
    scores = scores.nan_to_num().masked_fill(entries >= visible[:, None], -torch.inf)
    # The sort is stable, so ties go to the lower entry, and the entries that are not visible come last.
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort(dim=1).values
    selected = torch.full((len(queries), top_k), -1, device=keys.device)
    selected[:, : best.shape[1]] = best.masked_fill(best >= visible[:, None], -1)
    return selected


class TorchIndexer(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def store_index_keys(
        self, queries: Tensor, keys: Tensor, cos_sin: Tensor, batch: Batch, writer: IndexKeyWriter
    ) -> None:
        for tokens in slices(*queries.shape):
            angles = cos_sin[batch.positions[tokens].long()]
            queries[tokens], cached = store_index_keys(queries[tokens], keys[tokens], angles, writer)
            store_slots(writer.pages, batch.slots[tokens], cached)

    @enqueued
    def select_keys(
        self, queries: Tensor, head_weights: Tensor, batch: Batch, keys: IndexKeys, out: Tensor
    ) -> None:
        out.fill_(-1)
        for part, pages, seen in query_slices(batch, rows_per_token=1, window=0):
            cached = load_slots(keys.pages, pages, range(seen.stop // keys.tokens_per_entry))
            for within in slices(part.stop - part.start, queries.shape[1]):
                tokens = slice(part.start + within.start, part.start + within.stop)
                visible = (batch.positions[tokens] + 1) // keys.tokens_per_entry
                out[tokens] = select_keys(
                    queries[tokens], head_weights[tokens], cached, visible, out.shape[1]
                )
