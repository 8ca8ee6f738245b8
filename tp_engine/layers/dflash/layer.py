"""The forward passes of the DFlash drafter on one rank."""

from tp_engine.declarations.activations import RESIDUAL
from tp_engine.layers.attention.layer import AttentionBlock
from tp_engine.layers.dflash.spec import CONTEXT_NORM, DFlashSpec
from tp_engine.model_executor.aux_drafter import AuxDrafter
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.decoder import ResidualStream


class DFlash(AuxDrafter):
    """Caches the KV of the model's mixed states, and drafts by running its layers on a block of masks."""

    def __init__(self, spec: DFlashSpec, model: Context) -> None:
        super().__init__(spec, model)
        self.forwards = {"context": self.store_context, "block": self.forward_block}
        self.context_norm = self.own.vector(CONTEXT_NORM)
        blocks = (branch.block for layer in self.layers for branch in layer.branches)
        self.attentions = [block for block in blocks if isinstance(block, AttentionBlock)]

    def store_context(self, step: StepInputs) -> None:
        """Write every layer's KV for the tokens of the model's pass. All layers project the same state."""
        tokens = len(step.token_ids)
        stream = ResidualStream(self.context, tokens)
        self.context.norm(self.mix_states(tokens), self.context_norm, stream.normed)
        for attention in self.attentions:
            attention.store(stream.padded, step)

    def forward_block(self, step: StepInputs) -> None:
        """Run the layers on each sequence's sampled token and the masks after it."""
        context = self.context
        stream = ResidualStream(context, len(step.token_ids))
        self.embed(step, stream.residual)
        context.all_reduce(RESIDUAL)
        context.prepare_attention(step)
        for layer in self.layers:
            stream.pass_through(layer, step)
        stream.read(self.final_norm)
