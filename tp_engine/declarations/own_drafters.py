"""The specs of three drafters: a model's own MTP layer, Medusa heads and a draft model."""

from dataclasses import replace

from tp_engine.config import MAX_DRAFT_TOKENS
from tp_engine.declarations.architecture import Architecture, DraftLayerSpec, LayerSpec
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.drafters import (
    FIRST_DRAFT,
    LAST_ACCEPTED,
    SAMPLED,
    Chain,
    DrafterSpec,
    DraftPass,
    StepTokens,
    with_own_collectives,
)
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Role
from tp_engine.layers.specs import AttentionSpec

MEDUSA_PREFIX = "medusa."
MTP_DRAFTS = 3


class MtpSpec(DrafterSpec, frozen=True):
    """Multi-token prediction (MTP) with the model's own draft layer.

    The layer runs over every step's tokens, which makes the first draft. Each further draft takes one more
    pass, from the layer's own last hidden state.
    """

    implementation = "tp_engine.spec_decode.mtp:Mtp"
    prior = 0.75

    draft_layer: DraftLayerSpec
    number: int  # The layer's index, which follows that of the model's last layer.

    @property
    def max_drafts(self) -> int:
        return MTP_DRAFTS

    @property
    def layers(self) -> dict[int, LayerSpec]:
        return {self.number: self.draft_layer.layer}

    @property
    def can_only_store(self) -> bool:
        """Whether a step that wants no drafts may stop once the layer's keys and values are stored.

        That leaves out its attention and its MLP, which are most of its cost.
        """
        block = self.draft_layer.layer.branches[0].block
        return isinstance(block, AttentionSpec) and block.qk_norm != "all heads"

    def declare(self, scope: Scope) -> dict[str, list[Collective]]:
        scope = with_own_collectives(scope)
        modules = self.draft_layer.modules
        modules.declare(scope)
        before_the_layer = scope.declared.collectives.copy()
        self.draft_layer.layer.declare(replace(scope.in_layer(self.number), source_prefix=modules.layer))
        return dict.fromkeys(("first", "later"), scope.declared.collectives) | {"store": before_the_layer}

    def passes(self, length: int) -> tuple[DraftPass, ...]:
        if not length and self.can_only_store:
            return (DraftPass("store", StepTokens.NEXT),)
        first = DraftPass("first", StepTokens.NEXT, "head" if length else None)
        later = (DraftPass("later", Chain(1 + it, (FIRST_DRAFT + it,)), "head") for it in range(length - 1))
        return first, *later


class MedusaSpec(DrafterSpec, frozen=True):
    """Medusa heads. Each guesses one further token from the last accepted token's final hidden state."""

    implementation = "tp_engine.spec_decode.medusa:Medusa"
    prior = 0.5

    heads: int
    depth: int  # The residual blocks in each head.
    vocab_size: int

    @property
    def max_drafts(self) -> int:
        return self.heads

    @property
    def draft_limit(self) -> int:
        return self.heads

    def declare(self, scope: Scope) -> dict[str, list[Collective]]:
        for head in range(self.heads):
            medusa = scope.within(f"{MEDUSA_PREFIX}{head}.", f"medusa_head.{head}.")
            for depth in range(self.depth):
                medusa.linear(str(depth), [scope.whole(f"{depth}.linear", scope.hidden_size)], bias=True)
            medusa.table("head", str(self.depth), (self.vocab_size, scope.hidden_size), Role.HEAD)
        return {}

    def passes(self, length: int) -> tuple[DraftPass, ...]:
        return tuple(DraftPass(head=f"head {head}") for head in range(length))


class DraftModelSpec(DrafterSpec, frozen=True):
    """A small model with the same tokenizer. Its weights and buffers are those of a `Shard` of its own.

    Its first pass reads the last accepted token again, since that may be a draft that it has only sampled.
    """

    implementation = "tp_engine.spec_decode.draft_model:DraftModel"
    prior = 0.65
    catch_up = "model"
    is_sharded = False

    vocab_size: int  # The target model's.

    @property
    def max_drafts(self) -> int:
        return MAX_DRAFT_TOKENS

    def declare(self, scope: Scope) -> dict[str, list[Collective]]:
        return {"model": []}

    def passes(self, length: int) -> tuple[DraftPass, ...]:
        first = Chain(0, (LAST_ACCEPTED, SAMPLED))
        later = (Chain(place, (place,)) for place in range(FIRST_DRAFT, length + 1))
        return tuple(DraftPass("model", chain, "head") for chain in (first, *later))[:length]


def drafters_of(arch: Architecture) -> list[DrafterSpec]:
    """Return a model's drafters. A checkpoint may hold several, and the engine runs the last."""
    drafters: list[DrafterSpec] = []
    if arch.medusa_heads:
        drafters.append(MedusaSpec(arch.medusa_heads, arch.medusa_depth, arch.vocab_size))
    if arch.draft_layer:
        drafters.append(MtpSpec(arch.draft_layer, len(arch.layers)))
    if arch.drafter:
        drafters.append(arch.drafter)
    return drafters
