"""The spec of the EAGLE-3 drafter, which drafts one token in each pass."""

from dataclasses import replace
from typing import Literal

from tp_engine.declarations.activations import UPDATE, Buffer
from tp_engine.declarations.aux_drafter import PREFIX, AuxDrafterSpec
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.drafters import FIRST_DRAFT, Chain, DraftPass, StepTokens, with_own_collectives
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns, Role

# [tokens, 2 * hidden]: each token's normed embedding, and then its normed hidden state.
ATTENTION_INPUTS = Buffer("eagle3_inputs")


class Eagle3Spec(AuxDrafterSpec, frozen=True):
    """EAGLE-3: a decoder layer that drafts from a position's hidden state and the next token's embedding.

    In the "first" pass, the hidden states are the target model's auxiliary hidden states, which `fc` projects
    to one vector. In each "later" pass, they are the output of the pass before. The "store" pass only writes
    the drafter's KV cache, in a step that wants no drafts.
    """

    implementation = "tp_engine.layers.eagle3.layer:Eagle3"

    norm_before_residual: bool = False  # Whether the residual stream starts from the normed state.
    # The RMSNorm before `fc`, if any: one for each auxiliary state (`fc_norm` in configs), or one over their
    # concatenation (`norm_before_fc`).
    aux_norm: Literal["each state", "all states"] | None = None
    norm_output: bool = False  # Whether a later pass reads the output after the final norm.

    @property
    def max_drafts(self) -> int:
        return 3

    def passes(self, length: int) -> tuple[DraftPass, ...]:
        if not length and len(self.layers) == 1:
            return (DraftPass("store", StepTokens.NEXT),)
        first = DraftPass("first", StepTokens.NEXT, head="head" if length else None)
        later = [DraftPass("later", Chain(1 + it, (FIRST_DRAFT + it,)), "head") for it in range(length - 1)]
        return first, *later

    def declare(self, scope: Scope) -> dict[str, list[Collective]]:
        scope = self.own_scope(scope)
        if self.aux_norm == "each state":
            for index in range(len(self.aux_layers)):
                scope.within(PREFIX).norm(f"aux_norm.{index}", f"fc_norm.{index}")
        elif self.aux_norm == "all states":
            scope.within(PREFIX).norm("aux_norm.0", "input_norm", len(self.aux_layers) * scope.hidden_size)
        mixing = with_own_collectives(scope)
        self.declare_fc(mixing)

        decoding = with_own_collectives(scope)
        decoding.all_reduce(UPDATE)  # This one sums the vocabulary-parallel embeddings.
        store = mixing.declared.collectives + decoding.declared.collectives
        self._declare_first_layer(self.layer_scope(decoding, self.first_layer))
        for number, layer in list(self.layers.items())[1:]:
            layer.declare(self.layer_scope(decoding, number))
        self.declare_tables(scope)
        later = decoding.declared.collectives
        return {"first": mixing.declared.collectives + later, "later": later, "store": store}

    def _declare_first_layer(self, scope: Scope) -> None:
        """Declare the layer whose QKV projection reads twice the hidden size, through two norms."""
        width = 2 * scope.hidden_size
        layer = self.arch.layers[0]
        attention, *others = layer.branches
        norms = [scope.whole(f"{it}.weight", scope.hidden_size) for it in ("input_layernorm", "hidden_norm")]
        scope.joined_vector(f"{attention.name}_norm", norms, Role.SCALE)
        attention.block.declare(replace(scope, input_size=width))
        readers = [weight for weight in scope.declared.weights if weight.columns == Columns.whole(width)]
        scope.matmul_input(ATTENTION_INPUTS, width, max(len(weight.stored_columns) for weight in readers))
        replace(layer, branches=tuple(others)).declare(scope)
