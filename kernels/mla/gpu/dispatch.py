"""Which passes attend to latents: the folded form for decoding, and the expanded one for most prompts."""

from dataclasses import replace

import torch
from torch import Tensor

from tp_engine.kernels.mla.gpu import workspace
from tp_engine.kernels.mla.gpu.absorbed import folded_attention, head_matmul
from tp_engine.kernels.mla.gpu.common import LONGEST_FOLDED, Prompts, choose_prompts
from tp_engine.kernels.mla.gpu.decompressed import expand_latents, expanded_attention, tile_for
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import Extents


class MLAPasses:
    """Latent attention on one device. Each pass skips the sequences that take the other form."""

    def __init__(self, target: Target, extents: Extents, scratch: Tensor) -> None:
        self.target = target
        self.dtype = extents.dtype
        self.expanded_rows = workspace.expanded_rows(extents)
        size = workspace.starts_bytes(extents)
        self.prompts = Prompts(scratch[:size].view(torch.int32), scratch[size : 2 * size].view(torch.int32))
        self.scratch = scratch[2 * size :]  # uint8

    def attend(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        key_tiles = None
        if batch.max_query > LONGEST_FOLDED:
            key_tiles = self.prompts.key_tiles
            self._expand(queries, batch, attention, out)
        for first in range(0, queries.shape[0], workspace.FOLDED_TOKENS):
            chunk = slice(first, first + workspace.FOLDED_TOKENS)
            tokens = replace(batch, positions=batch.positions[chunk], sequence_of=batch.sequence_of[chunk])
            self._fold(queries[chunk], tokens, attention, out[chunk], key_tiles)

    def _fold(
        self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor, key_tiles: Tensor | None
    ) -> None:
        shape = attention.shape
        tokens = queries.shape[0]
        folded = self.scratch.view(queries.dtype)[: tokens * shape.heads * shape.kv_lora_rank].view(
            tokens, -1
        )
        rest = self.scratch[workspace.folded_bytes(tokens, shape, self.dtype) :]
        head_matmul(
            queries, attention.key_weights, folded, sequence_of=batch.sequence_of, key_tiles=key_tiles
        )
        folded_attention(self.target, queries, folded, batch, attention, key_tiles=key_tiles, scratch=rest)
        head_matmul(folded, attention.value_weights, out, sequence_of=batch.sequence_of, key_tiles=key_tiles)

    def _expand(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        shape = attention.shape
        prompts = self.prompts
        query_tile = tile_for(self.target, attention, queries.dtype).tokens
        choose_prompts(batch, attention, prompts, most_rows=self.expanded_rows, query_tile=query_tile)

        room = self.scratch.view(queries.dtype)
        head_items = self.expanded_rows * workspace.expanded_dim(shape)
        heads_that_fit = room.shape[0] // head_items
        for first_head in range(0, shape.heads, heads_that_fit):
            heads = min(heads_that_fit, shape.heads - first_head)
            expanded = room[: heads * head_items].view(heads, self.expanded_rows, -1)
            expand_latents(self.target, batch, attention, expanded, prompts=prompts, first_head=first_head)
            expanded_attention(
                self.target,
                queries,
                batch,
                attention,
                out,
                expanded=expanded,
                prompts=prompts,
                first_head=first_head,
            )
