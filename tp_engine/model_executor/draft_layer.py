"""The forward pass of a model's multi-token prediction (MTP) layer on one rank."""

import torch
from torch import Tensor

from tp_engine.declarations.activations import NORMED, RESIDUAL
from tp_engine.declarations.architecture import DraftLayerSpec
from tp_engine.declarations.buffers import DRAFT_STATES
from tp_engine.declarations.draft_layer import DRAFT_INPUTS, DRAFT_PREFIX
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.decoder import ResidualStream, build_layer


class DraftDecoder:
    """Runs the MTP layer on the previous pass's final hidden states and the token that follows each.

    It writes its own final hidden states over the model's, where the LM head and its next pass read them.
    """

    def __init__(self, spec: DraftLayerSpec, context: Context) -> None:
        own = context.within(DRAFT_PREFIX)
        arch = context.shard.arch
        self.context = context
        self.collectives = context.shard.draft_collectives["first"]
        self.embedding_norm = own.vector("embedding_norm")
        self.state_norm = own.vector("state_norm")
        self.projection = own.projection("projection")
        self.output_norm = own.vector("output_norm")
        self.layer = build_layer(spec.layer, context.in_layer(len(arch.layers)))

        columns = context.weights.declared[f"{DRAFT_PREFIX}projection"].columns
        assert columns is not None
        self.final_states = context.buffer(NORMED)
        self.input_states = context.buffer(DRAFT_STATES)
        inputs = context.buffer(DRAFT_INPUTS)
        self.embeddings, self.states = inputs.split(arch.hidden_size, dim=1)
        self.own_inputs = inputs.narrow(1, columns.used.start, len(columns.used))

    def take_states(self, indices: Tensor) -> None:
        """Gather the next pass's input states from rows `indices` of the last pass's final hidden states."""
        torch.index_select(self.final_states, 0, indices, out=self.input_states[: len(indices)])

    def forward(self, step: StepInputs) -> None:
        context = self.context
        tokens = len(step.token_ids)
        stream = ResidualStream(context, tokens)
        states = self.input_states[:tokens, : stream.residual.shape[1]]
        context.norm(states, self.state_norm, self.states[:tokens])
        context.embed("embedding", step, context.shard.arch.embedding_scale, stream.residual)
        context.all_reduce(RESIDUAL)
        context.norm(stream.residual, self.embedding_norm, self.embeddings[:tokens])
        context.copy(self.own_inputs[:tokens], self.projection.input(tokens))
        self.projection(stream.residual)
        context.all_reduce(RESIDUAL)

        for table, attention in context.table_layers.items():
            context.ops.prepare(step.batches[table], attention)
        stream.pass_through(self.layer, step)
        stream.read(self.output_norm)
