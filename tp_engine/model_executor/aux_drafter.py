"""What EAGLE-3 and DFlash run alike: the mixing of the model's hidden states, the embedding and the head."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from tp_engine.declarations.aux_drafter import AUX_STATES, MIXED_STATES, PREFIX, AuxDrafterSpec
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.decoder import build_layer
from tp_engine.model_executor.drafter import Drafter
from tp_engine.model_executor.head import LogitsHead


class AuxDrafter(Drafter):
    """The base of the drafters that read the model's auxiliary hidden states, on one rank."""

    def __init__(self, spec: AuxDrafterSpec, model: Context) -> None:
        # Blocks read settings such as the norms' epsilon from their shard's architecture.
        shard = copy(model.shard)
        shard.arch = spec.arch
        super().__init__(replace(model, shard=shard))
        self.own = self.context.within(PREFIX)
        self.layers = [build_layer(it, self.context.in_layer(number)) for number, it in spec.layers.items()]
        self.final_norm = self.own.vector("final_norm")
        self.embedding_owner = self.own if spec.has_embedding else model
        self.heads = {"head": self._own_head(spec, model) if spec.draft_vocab_size else LogitsHead(model)}

        self.fc = self.own.projection("fc")
        self.aux_states = model.buffer(AUX_STATES)
        self.mixed_states = model.buffer(MIXED_STATES)
        columns = model.weights.declared[f"{PREFIX}fc"].columns
        assert columns is not None
        self.own_aux_columns = self.aux_states.narrow(1, columns.used.start, len(columns.used))

    def mix_states(self, tokens: int) -> Tensor:
        """Apply `fc` to the auxiliary hidden states of the model's pass, and return [tokens, hidden]."""
        self.context.copy(self.own_aux_columns[:tokens], self.fc.input(tokens))
        mixed = self.fc(self.mixed_states[:tokens])
        self.context.all_reduce(MIXED_STATES)
        return mixed

    def embed(self, step: StepInputs, out: Tensor) -> None:
        """Look up the pass's tokens in this rank's vocabulary shard. The caller all-reduces `out`."""
        self.embedding_owner.embed("embedding", step, self.context.shard.arch.embedding_scale, out)

    def _own_head(self, spec: AuxDrafterSpec, model: Context) -> LogitsHead:
        target_ids = None
        if spec.has_vocab_map or spec.draft_vocab_size != model.shard.arch.vocab_size:
            target_ids = torch.arange(spec.draft_vocab_size, device=model.ops.device)
        if target_ids is not None and spec.has_vocab_map:
            target_ids += self.own.vector("d2t").long()
        return LogitsHead(self.context, self.own.linear("head"), target_ids)
