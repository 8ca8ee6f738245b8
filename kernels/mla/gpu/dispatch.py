"""Launches MLA on the GPU: the weight-absorbed form for decoding, the decompressed form for most prefills."""

from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.attention.gpu.query_tiles import WorkList
from tp_engine.kernels.mla.gpu import workspace
from tp_engine.kernels.mla.gpu.absorbed import absorbed_attention, head_matmul
from tp_engine.kernels.mla.gpu.common import MAX_ALWAYS_ABSORBED, TileStarts, choose_prompts
from tp_engine.kernels.mla.gpu.decompressed import decompress_latents, decompressed_attention, tile_for
from tp_engine.kernels.mla.gpu.sparse import sparse_attention
from tp_engine.kernels.ops import MLA, Batch
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import Extents


class MLAPasses:
    """Runs MLA on one GPU. Each form's kernels skip the sequences that take the other form."""

    def __init__(self, target: Target, extents: Extents, scratch: Tensor) -> None:
        self.target = target
        self.dtype = extents.dtype
        self.decompressed_rows = workspace.decompressed_rows(extents)
        size = workspace.starts_bytes(extents)
        tables = scratch[: workspace.TABLES * size].view(torch.int32).view(workspace.TABLES, -1)
        self.prompts = TileStarts(*tables[:2])
        self.work = WorkList(tables[2], tables[3], counts=tables[4, : extents.sequences])
        self.scratch = scratch[workspace.TABLES * size :]  # uint8

    def attend(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        """Write every token's attention output to `out`. This is `Ops.attend_to_latents`."""
        key_tiles = None
        if batch.max_query > MAX_ALWAYS_ABSORBED and attention.selected is None:
            key_tiles = self.prompts.key_tiles
            self._attend_decompressed(queries, batch, attention, out)
        for first in range(0, queries.shape[0], workspace.ABSORBED_TOKENS):
            tokens = range(first, min(first + workspace.ABSORBED_TOKENS, queries.shape[0]))
            self._attend_absorbed(queries, batch, attention, out, tokens=tokens, key_tiles=key_tiles)

    def _attend_absorbed(
        self,
        queries: Tensor,
        batch: Batch,
        attention: MLA,
        out: Tensor,
        *,
        tokens: range,
        key_tiles: Tensor | None,
    ) -> None:
        """Run the weight-absorbed form on these tokens, which are at most ABSORBED_TOKENS."""
        shape = attention.shape
        chunk = slice(tokens.start, tokens.stop)
        width = shape.heads * shape.kv_lora_rank
        absorbed = self.scratch.view(queries.dtype)[: len(tokens) * width].view(len(tokens), width)
        rest = self.scratch[workspace.absorbed_bytes(len(tokens), shape, self.dtype) :]
        multiply = partial(
            head_matmul, self.target, sequence_of=batch.sequence_of[chunk], key_tiles=key_tiles
        )
        multiply(queries[chunk], attention.key_weights, absorbed)
        attend = sparse_attention
        if attention.selected is None:
            attend = partial(absorbed_attention, key_tiles=key_tiles, work=self.work)
        partials = rest.view(torch.float32)
        attend(self.target, queries[chunk], absorbed, batch, attention, tokens=tokens, scratch=partials)
        multiply(absorbed, attention.value_weights, out[chunk])

    def _attend_decompressed(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        """Choose the sequences to decompress, and attend for as many heads at a time as the scratch holds."""
        shape = attention.shape
        prompts = self.prompts
        query_tile = tile_for(self.target, attention, queries.dtype).tokens
        choose_prompts(
            self.target, batch, attention, prompts, max_rows=self.decompressed_rows, query_tile=query_tile
        )

        buffer = self.scratch.view(queries.dtype)
        head_items = self.decompressed_rows * workspace.decompressed_dim(shape)
        heads_that_fit = buffer.shape[0] // head_items
        for first_head in range(0, shape.heads, heads_that_fit):
            heads = min(heads_that_fit, shape.heads - first_head)
            decompressed = buffer[: heads * head_items].view(heads, self.decompressed_rows, -1)
            decompress_latents(
                self.target, batch, attention, decompressed, prompts=prompts, first_head=first_head
            )
            decompressed_attention(
                self.target,
                queries,
                batch,
                attention,
                out,
                decompressed=decompressed,
                prompts=prompts,
                first_head=first_head,
            )
