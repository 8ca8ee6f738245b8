"""The forward pass of an encoder, such as BERT, on one rank."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tp_engine.declarations.activations import NORMED, RESIDUAL, UPDATE
from tp_engine.layers.registry import build_block
from tp_engine.model_executor.context import Block, Context, StepInputs


class LayerNorm:
    """A LayerNorm with its weights."""

    def __init__(self, context: Context, name: str) -> None:
        self.ops = context.ops
        self.weight = context.vector(name)
        self.bias = context.optional_vector(f"{name}.bias")
        self.eps = context.shard.arch.norm_eps

    @classmethod
    def optional(cls, context: Context, name: str) -> "LayerNorm | None":
        return cls(context, name) if context.has(name) else None

    def __call__(self, x: Tensor, out: Tensor, residual: Tensor | None = None) -> None:
        self.ops.layer_norm(x, self.weight, self.bias, self.eps, out, residual)


class EncoderBranch(NamedTuple):
    """A block, with the norm before it or the norm after its residual add."""

    input_norm: LayerNorm | None
    block: Block
    output_norm: LayerNorm | None


class Encoder:
    """Runs the layers of one pipeline stage on whole sequences. It has `Decoder`'s interface.

    In a post-norm model such as BERT, a block's input is the residual stream itself, so one buffer serves as
    both. In a pre-norm model such as ModernBERT, each residual add is fused with the next norm.
    """

    def __init__(self, context: Context) -> None:
        arch = context.shard.arch
        self.context = context
        self.stage = context.shard.stage
        self.layers = {index: self._branches(index) for index in self.stage.layers}
        self.is_post_norm = arch.layers[0].branches[0].output_norm is not None
        self.embedding_norm = LayerNorm.optional(context, "embedding_norm")
        self.final_norm = LayerNorm.optional(context, "final_norm")

    def forward(self, step: StepInputs, embeddings: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Run one step, and leave the final hidden states in `states`. An encoder takes no `embeddings`.

        Between pipeline stages, the hidden states are in the `RESIDUAL` buffer.
        """
        assert not embeddings
        context = self.context
        tokens = len(step.token_ids)
        residual = context.buffer(RESIDUAL)[:tokens]
        padded = context.buffer(NORMED)[:tokens]  # [tokens, hidden], padded with zero columns
        normed = self.states(tokens)
        stream = normed if self.is_post_norm else residual
        if self.stage.is_first:
            self._embed(step, residual, stream)
        elif self.is_post_norm:
            context.copy(residual, stream)

        update = None  # An output that has not been added to the stream yet.
        for index in context.weights.staging.in_turn(self.stage.layers):
            with context.ranges.among_kernels(f"layer {index}"):
                for branch in self.layers[index]:
                    if branch.output_norm is not None:
                        branch.output_norm(branch.block.forward(padded, step), stream, residual=stream)
                    else:
                        self._read(stream, update, branch.input_norm, normed)
                        update = branch.block.forward(padded, step)

        if self.is_post_norm:
            if not self.stage.is_last:
                context.copy(stream, residual)
        elif self.stage.is_last:
            self._read(stream, update, self.final_norm, normed)
        elif update is not None:
            context.ops.add(update, stream)

    def states(self, tokens: int) -> Tensor:
        """Return the final hidden states of the last forward pass, [tokens, hidden]."""
        return self.context.buffer(NORMED)[:tokens, : self.context.shard.arch.hidden_size]

    def _embed(self, step: StepInputs, total: Tensor, out: Tensor) -> None:
        """Add up each token's word, type and position embeddings in `total`, and norm them into `out`."""
        assert step.encoder is not None and self.embedding_norm is not None
        context = self.context
        context.embed("embedding", step, 1.0, total)
        context.all_reduce(RESIDUAL)
        term = context.buffer(UPDATE)[: len(total)]
        for table, ids in (("token_types", step.encoder.token_types), ("positions", step.rope_rows)):
            if context.has(table):
                context.ops.embed(ids, context.weights.matrices[table], 0, 1.0, term)
                context.ops.add(term, total)
        self.embedding_norm(total, out)

    def _read(self, stream: Tensor, update: Tensor | None, norm: LayerNorm | None, out: Tensor) -> None:
        """Add any update to a pre-norm model's stream, and write the next block's input to `out`."""
        if norm is None:  # Only the first block has none, since the embeddings are normed.
            assert update is None
            self.context.copy(stream, out)
        elif update is None:
            norm(stream, out)
        else:
            norm(update, out, residual=stream)

    def _branches(self, layer: int) -> list[EncoderBranch]:
        context = self.context.in_layer(layer)
        return [
            EncoderBranch(
                LayerNorm.optional(context, f"{branch.name}_norm"),
                build_block(branch.block, context),
                LayerNorm.optional(context, f"{branch.name}_out_norm"),
            )
            for branch in context.shard.arch.layers[layer].branches
        ]
