"""What EAGLE-3 and DFlash declare alike, as drafters that read the model's auxiliary hidden states.

The auxiliary hidden states are the residual stream at a few of the model's layers. The decoder copies them to
the `AUX_STATES` buffer, and the drafter's `fc` mixes them into one state for each token.
"""

from dataclasses import replace

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.architecture import Architecture, LayerSpec
from tp_engine.declarations.drafters import DrafterSpec
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns, Role

SOURCE_PREFIX = "draft_model."  # Sets the names of the drafter's tensors apart from the model's.
PREFIX = "draft."  # The prefix of the drafter's weights that are in none of its layers.

AUX_STATES = Buffer("aux_states")  # [tokens, auxiliary layers * hidden]
MIXED_STATES = Buffer("mixed_states")  # [tokens, hidden]: the output of `fc`


class AuxDrafterSpec(DrafterSpec, frozen=True):
    """A small decoder that was trained on one model's hidden states, and is published in its own folder."""

    arch: Architecture  # Its own layers, vocabulary and norms' epsilon.
    first_layer: int  # The number of its first layer, which follows the model's last.
    # The model's layers whose inputs it reads. The number after the last layer stands for that one's output.
    aux_layers: tuple[int, ...]
    has_embedding: bool  # If not, it uses the model's.
    draft_vocab_size: int  # The rows of its own LM head, or 0 if it uses the model's.
    has_vocab_map: bool  # Whether row i of its head is the model's token i + d2t[i], and not token i.

    @property
    def layers(self) -> dict[int, LayerSpec]:
        return dict(enumerate(self.arch.layers, start=self.first_layer))

    def own_scope(self, scope: Scope) -> Scope:
        """Return the scope of the drafter's folder, where the model's LoRA and norm offset do not apply."""
        return replace(scope, source_prefix=SOURCE_PREFIX, norm_offset=0.0, adapters=())

    def layer_scope(self, scope: Scope, number: int) -> Scope:
        source = f"{SOURCE_PREFIX}layers.{number - self.first_layer}."
        return replace(scope.in_layer(number), source_prefix=source)

    def declare_fc(self, scope: Scope) -> None:
        """Declare `fc`, which is row-parallel, with its input and output buffers and its all-reduce."""
        width = len(self.aux_layers) * scope.hidden_size
        scope.buffer(AUX_STATES, width)
        scope.buffer(MIXED_STATES, scope.hidden_size)
        scope.within(PREFIX).projection("fc", "fc", Columns(scope.split(width), width))
        scope.all_reduce(MIXED_STATES)

    def declare_tables(self, scope: Scope) -> None:
        """Declare the final norm, and whichever of the embedding and the LM head the drafter brings."""
        scope = scope.within(PREFIX)
        scope.norm("final_norm", "norm")
        if self.has_embedding:
            scope.table("embedding", "embed_tokens", (self.arch.vocab_size, scope.hidden_size), Role.LOOKUP)
        if self.draft_vocab_size:
            scope.table("head", "lm_head", (self.draft_vocab_size, scope.hidden_size), Role.HEAD)
        if self.has_vocab_map:
            scope.vector("d2t", scope.whole("d2t", self.draft_vocab_size), Role.BIAS)
