"""The forward passes of the EAGLE-3 drafter on one rank."""

import torch
from torch import Tensor

from tp_engine.declarations.activations import RESIDUAL, UPDATE
from tp_engine.layers.attention.layer import AttentionBlock
from tp_engine.layers.eagle3.spec import ATTENTION_INPUTS, Eagle3Spec
from tp_engine.model_executor.aux_drafter import AuxDrafter
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.decoder import ResidualStream


class Eagle3(AuxDrafter):
    """Computes, from the state at position i and token i + 1, the state that drafts token i + 2."""

    def __init__(self, spec: Eagle3Spec, model: Context) -> None:
        super().__init__(spec, model)
        hidden = spec.arch.hidden_size
        self.forwards = {"first": self.forward_from_model, "later": self.forward, "store": self.store}
        self.norm_before_residual = spec.norm_before_residual
        self.norm_output = spec.norm_output

        norm_count = {None: 0, "all states": 1, "each state": len(spec.aux_layers)}[spec.aux_norm]
        normed_columns = self.aux_states.chunk(norm_count, dim=1) if norm_count else ()
        self.aux_norms = [(it, self.own.vector(f"aux_norm.{i}")) for i, it in enumerate(normed_columns)]

        # The first attention has two inputs, so it is taken out of its layer and run here.
        attention, *others = self.layers[0].branches
        self.layers[0] = self.layers[0]._replace(branches=others)
        assert isinstance(attention.block, AttentionBlock) and attention.input_norm is not None
        self.attention = attention.block
        self.embedding_norm, self.state_norm = attention.input_norm.chunk(2)
        self.inputs = model.buffer(ATTENTION_INPUTS)
        self.normed_embeddings, self.normed_states = self.inputs[:, : 2 * hidden].chunk(2, dim=1)
        self.embeddings = model.buffer(UPDATE)
        self.outputs = model.buffer(RESIDUAL)

    def take_states(self, rows: Tensor) -> None:
        """Gather the next pass's states from the rows of the last pass that drafts were sampled from."""
        torch.index_select(self.outputs, 0, rows, out=self.mixed_states[: len(rows)])

    def forward_from_model(self, step: StepInputs) -> None:
        """Run the first pass, which covers every token of the model's pass."""
        self._mix_normed_states(len(step.token_ids))
        self.forward(step)

    def store(self, step: StepInputs) -> None:
        """Only write the KV of the model's tokens. That is all a single layer needs while nothing drafts."""
        self._mix_normed_states(len(step.token_ids))
        self.attention.store(self._attention_inputs(step), step)

    def forward(self, step: StepInputs) -> None:
        """Run the layers on the states in `mixed_states`, and leave the next pass's in `outputs`."""
        context = self.context
        inputs = self._attention_inputs(step)
        stream = ResidualStream(context, len(inputs))
        states = self.normed_states if self.norm_before_residual else self.mixed_states
        context.copy(states[: len(inputs)], stream.residual)

        context.prepare_attention(step)
        stream.update = self.attention.forward(inputs, step)
        for layer in self.layers:
            stream.pass_through(layer, step)
        stream.read(self.final_norm)
        if self.norm_output:
            context.copy(stream.normed, stream.residual)

    def _mix_normed_states(self, tokens: int) -> None:
        for columns, weight in self.aux_norms:
            self.context.norm(columns[:tokens], weight, columns[:tokens])
        self.mix_states(tokens)

    def _attention_inputs(self, step: StepInputs) -> Tensor:
        """Return each token's normed embedding beside its normed state, as [tokens, padded 2 * hidden]."""
        context = self.context
        tokens = len(step.token_ids)
        embeddings = self.embeddings[:tokens]
        self.embed(step, embeddings)
        context.all_reduce(UPDATE)
        context.norm(embeddings, self.embedding_norm, self.normed_embeddings[:tokens])
        context.norm(self.mixed_states[:tokens], self.state_norm, self.normed_states[:tokens])
        return self.inputs[:tokens]
