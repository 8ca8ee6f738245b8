"""A new kind of drafter, written as another package would write it: the model's first layers, and no more."""

from dataclasses import replace

from tp_engine.declarations.activations import RESIDUAL
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.drafters import (
    SAMPLED,
    Chain,
    DrafterSpec,
    DraftPass,
    StepTokens,
    with_own_collectives,
)
from tp_engine.model_executor.decoder import ResidualStream, build_layer
from tp_engine.model_executor.drafter import Drafter
from tp_engine.model_executor.head import LogitsHead


class EarlyExitSpec(DrafterSpec, frozen=True):
    """It has copies of the model's first layers, with KV of their own, and ends in the model's head."""

    implementation = f"{__name__}:EarlyExit"

    copied: tuple[LayerSpec, ...]
    first_number: int

    @property
    def max_drafts(self):
        return 3

    @property
    def layers(self):
        return dict(enumerate(self.copied, self.first_number))

    def declare(self, scope):
        scope = with_own_collectives(scope)
        scope.all_reduce(RESIDUAL)
        for index, (number, layer) in enumerate(self.layers.items()):
            layer.declare(replace(scope.in_layer(number), source_prefix=f"model.layers.{index}."))
        return {"layers": scope.declared.collectives}

    def passes(self, length):
        chains = [Chain(place, (place,)) for place in range(SAMPLED, SAMPLED + length)]
        return DraftPass("layers", StepTokens.SAME), *(DraftPass("layers", it, "head") for it in chains)


class EarlyExit(Drafter):
    def __init__(self, spec, context):
        super().__init__(context)
        self.layers = [build_layer(layer, context.in_layer(number)) for number, layer in spec.layers.items()]
        self.final_norm = context.vector("final_norm")
        self.forwards["layers"] = self.forward
        self.heads["head"] = LogitsHead(context)

    def forward(self, step):
        context = self.context
        stream = ResidualStream(context, len(step.token_ids))
        context.embed("embedding", step, 1.0, stream.residual)
        context.all_reduce(RESIDUAL)
        context.prepare_attention(step)
        for layer in self.layers:
            stream.pass_through(layer, step)
        stream.read(self.final_norm)
