"""The spec of the DFlash drafter, which drafts a whole block of tokens in one pass."""

from tp_engine.config import MAX_DRAFT_TOKENS
from tp_engine.declarations.activations import RESIDUAL
from tp_engine.declarations.aux_drafter import PREFIX, AuxDrafterSpec
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.drafters import SAMPLED, Chain, DraftPass, StepTokens, with_own_collectives
from tp_engine.declarations.scope import Scope

CONTEXT_NORM = "context_norm"  # The norm of the mixed states, from which every layer projects K and V.


class DFlashSpec(AuxDrafterSpec, frozen=True):
    """DFlash: a few decoder layers that fill in a block of mask tokens after the last sampled token.

    The layers never run on the context. Each one caches the keys and values of the model's mixed states
    instead, and the block attends to those and to itself. The block's own KV is overwritten in the next step.
    """

    implementation = "tp_engine.layers.dflash.layer:DFlash"
    prior = 0.75

    block_size: int  # The longest block that it was trained on, with the sampled token, which is the anchor.
    mask_token_id: int
    # Whether each row predicts the next position, so that the anchor drafts too. Otherwise it is its own.
    sample_from_anchor: bool = False

    @property
    def draft_limit(self) -> int:
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def max_drafts(self) -> int:
        return min(self.draft_limit, MAX_DRAFT_TOKENS)

    def passes(self, length: int) -> tuple[DraftPass, ...]:
        context = DraftPass("context", StepTokens.SAME)
        if not length:
            return (context,)
        masks = (self.mask_token_id,) * (length - 1 if self.sample_from_anchor else length)
        return context, DraftPass("block", Chain(1, (SAMPLED,), masks), "head", drafts=length)

    def declare(self, scope: Scope) -> dict[str, list[Collective]]:
        scope = self.own_scope(scope)
        context = with_own_collectives(scope)
        self.declare_fc(context)
        scope.within(PREFIX).norm(CONTEXT_NORM, "hidden_norm")

        block = with_own_collectives(scope)
        block.all_reduce(RESIDUAL)  # This one sums the vocabulary-parallel embeddings.
        for number, layer in self.layers.items():
            layer.declare(self.layer_scope(block, number))
        self.declare_tables(scope)
        return {"context": context.declared.collectives, "block": block.declared.collectives}
