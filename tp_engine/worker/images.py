"""A rank's part in a step that has images: it runs the vision tower, and prepares the decoder's inputs."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.vision import DEEPSTACK, MROPE_ROWS, VisionSpec
from tp_engine.messages import ImageBlock, ImageTokens, TowerWork
from tp_engine.model_executor.context import BidirectionalBlock, Context, ImageInputs, StepInputs
from tp_engine.model_executor.vision_tower import VisionTower
from tp_engine.worker.inputs import words
from tp_engine.worker.transfer import upload


class Images:
    """Runs the tower on the first pipeline stage, and gives every stage's layers what images change."""

    def __init__(self, spec: VisionSpec, context: Context, limits: Limits) -> None:
        self.spec = spec
        self.context = context
        self.device = context.ops.device
        is_first = context.shard.stage.is_first
        self.tower = VisionTower(spec, context, limits.max_num_tokens) if is_first else None

    def collectives(self, works: list[TowerWork]) -> tuple[Collective, ...]:
        """Return the collectives that `encode` performs."""
        tp_size = self.context.shard.tp_size
        return tuple(
            collective
            for work in works
            for collective in self.spec.collectives(
                tp_size, work.stop - work.start, len(words(work.cache_rows)) * self.spec.merge_size**2
            )
        )

    def encode(self, works: list[TowerWork]) -> None:
        """Run a step's layers of the tower."""
        assert self.tower is not None
        for work in works:
            if work.image:
                self.tower.start(work.image)
            self.tower.run(range(work.start, work.stop), self._indices(work.cache_rows))

    def with_images(self, step: StepInputs, tokens: ImageTokens) -> StepInputs:
        """Return the inputs of the model's forward, for a step with these tokens of images."""
        context = self.context
        hidden = context.shard.arch.hidden_size
        count = len(step.token_ids)
        indices = self._indices(tokens.indices)
        embeddings = None
        if self.tower:
            rows = self.tower.cache[self._indices(tokens.cache_rows)]
            embeddings = rows[:, :hidden]
            if self.spec.deepstack:
                context.buffer(DEEPSTACK)[:count].zero_().index_copy_(0, indices, rows[:, hidden:])
        blocks = tuple(self._block(step, block) for block in tokens.blocks)
        cos_sin = None
        if tokens.mrope_positions and context.shard.ropes:
            cos_sin = self._mrope_rows(step, indices, self._indices(tokens.mrope_positions).view(-1, 3))
            step = step._replace(rope_rows=torch.arange(count, dtype=torch.int32, device=self.device))
        return step._replace(images=ImageInputs(indices, embeddings, cos_sin, blocks))

    def _mrope_rows(self, step: StepInputs, indices: Tensor, positions: Tensor) -> Tensor:
        """Return the cosines and sines of each of the step's tokens.

        An image's token has three positions, and each frequency reads the table's row for one of them.
        """
        table = self.context.rope_tables.get(self.context.shard.arch.attentions[0].rope)
        out = self.context.buffer(MROPE_ROWS)[: len(step.token_ids)]
        if table is None:  # This stage has only recurrent layers.
            return out
        frequencies = np.arange(table.shape[1] // 2)
        axes = frequencies % 3
        axes[frequencies >= 3 * np.array(self.spec.mrope_section)[axes]] = 0
        torch.index_select(table, 0, step.rope_rows, out=out)
        return out.index_copy_(
            0, indices, table.gather(0, positions[:, upload(np.tile(axes, 2), self.device)])
        )

    def _block(self, step: StepInputs, block: ImageBlock) -> BidirectionalBlock:
        """Describe an image's tokens as a sequence of their own, whose context ends with the image."""
        rows = slice(block.start, block.stop)
        length = block.stop - block.start
        # The tensors are copies, because Triton compiles a kernel again for an unaligned view.
        batches = tuple(
            replace(
                batch,
                token_ids=batch.token_ids[rows].clone(),
                positions=batch.positions[rows].clone(),
                slots=batch.slots[rows].clone(),
                sequence_of=torch.zeros_like(batch.sequence_of[rows]),
                query_starts=self._integers(0, length),
                context_lens=self._integers(block.context_len),
                page_starts=batch.page_starts[block.sequence : block.sequence + 1].clone(),
                max_query=length,
            )
            for batch in step.batches
        )
        return BidirectionalBlock(rows, batches)

    def _indices(self, packed: bytes) -> Tensor:
        return upload(words(packed).astype(np.int64), self.device)

    def _integers(self, *values: int) -> Tensor:
        return upload(np.array(values, np.int32), self.device)
