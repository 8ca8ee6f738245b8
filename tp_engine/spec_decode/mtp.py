"""Multi-token prediction (MTP): drafting with the model's own draft layer, on every rank."""

from functools import partial

import torch
from torch import Tensor

from tp_engine.declarations.activations import NORMED, RESIDUAL
from tp_engine.declarations.draft_layer import DRAFT_INPUTS, DRAFT_PREFIX, DRAFT_STATES
from tp_engine.declarations.own_drafters import MtpSpec
from tp_engine.layers.attention.layer import AttentionBlock
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.decoder import ResidualStream, build_layer
from tp_engine.model_executor.drafter import Drafter
from tp_engine.model_executor.head import LogitsHead


class Mtp(Drafter):
    """Runs an `MtpSpec`: the MTP layer reads a token's final hidden state, and the token that follows it.

    It writes its own final hidden states over the model's, where the LM head and its next pass read them.
    """

    def __init__(self, spec: MtpSpec, context: Context) -> None:
        super().__init__(context)
        own = context.within(DRAFT_PREFIX)
        arch = context.shard.arch
        self.embedding_norm = own.vector("embedding_norm")
        self.state_norm = own.vector("state_norm")
        self.projection = own.projection("projection")
        self.output_norm = own.vector("output_norm")
        self.layer = build_layer(spec.draft_layer.layer, context.in_layer(spec.number))

        columns = context.weights.declared[f"{DRAFT_PREFIX}projection"].columns
        assert columns is not None
        self.final_states = context.buffer(NORMED)
        self.input_states = context.buffer(DRAFT_STATES)
        inputs = context.buffer(DRAFT_INPUTS)
        self.embeddings, self.normed_states = inputs.split(arch.hidden_size, dim=1)
        self.own_inputs = inputs.narrow(1, columns.used.start, len(columns.used))
        self.forwards["first"] = partial(self.forward, self.final_states)
        self.forwards["later"] = partial(self.forward, self.input_states)
        self.forwards["store"] = self.store
        self.heads["head"] = LogitsHead(context)

    def take_states(self, rows: Tensor) -> None:
        torch.index_select(
            self.final_states[:, : self.input_states.shape[1]], 0, rows, out=self.input_states[: len(rows)]
        )

    def forward(self, input_states: Tensor, step: StepInputs) -> None:
        stream = self._project(input_states, step)
        self.context.prepare_attention(step)
        stream.pass_through(self.layer, step)
        stream.read(self.output_norm)

    def store(self, step: StepInputs) -> None:
        """Only write the layer's keys and values for a step's tokens."""
        branch = self.layer.branches[0]
        assert isinstance(branch.block, AttentionBlock)
        branch.block.store(self._project(self.final_states, step).read(branch.input_norm), step)

    def _project(self, input_states: Tensor, step: StepInputs) -> ResidualStream:
        """Start the layer's residual stream from the normed states and the normed embeddings."""
        context = self.context
        tokens = len(step.token_ids)
        stream = ResidualStream(context, tokens)
        states = input_states[:tokens, : stream.residual.shape[1]]
        context.norm(states, self.state_norm, self.normed_states[:tokens])
        context.embed("embedding", step, context.shard.arch.embedding_scale, stream.residual)
        context.all_reduce(RESIDUAL)
        context.norm(stream.residual, self.embedding_norm, self.embeddings[:tokens])
        context.copy(self.own_inputs[:tokens], self.projection.input(tokens))
        self.projection(stream.residual)
        context.all_reduce(RESIDUAL)
        return stream
