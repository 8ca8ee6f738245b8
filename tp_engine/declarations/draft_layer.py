"""The declaration of a model's multi-token prediction (MTP) layer, which serves as its draft layer."""

from dataclasses import dataclass

from tp_engine.declarations.activations import RESIDUAL, Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns

DRAFT_PREFIX = "draft."
DRAFT_INPUTS = Buffer("draft_inputs")  # [tokens, 2 * hidden]: the normed embedding, then the normed state
DRAFT_STATES = Buffer("draft_states")  # [tokens, hidden]: the states that a later pass starts from


@dataclass(frozen=True)
class DraftModules:
    """The checkpoint's names for the norms and the projection around an MTP layer.

    From a token's final state and the next token's embedding, the layer computes a state from which the
    LM head predicts the token after that:

        output_norm(layer(projection(embedding_norm(embedding), state_norm(state)))).
    """

    layer: str  # The prefix of the names of the layer's own modules.
    embedding_norm: str
    state_norm: str
    projection: str
    output_norm: str
    tensors: str  # A regular expression for the layer's tensors, which overrides `unused_tensors`.

    def declare(self, scope: Scope) -> None:
        """Declare the norms and the projection. The projection is row-parallel, so it is all-reduced."""
        hidden = scope.hidden_size
        scope = scope.within(DRAFT_PREFIX)
        scope.all_reduce(RESIDUAL)  # This one sums the vocabulary-parallel embeddings.
        scope.norm("embedding_norm", self.embedding_norm)
        scope.norm("state_norm", self.state_norm)
        scope.buffer(DRAFT_STATES, hidden)
        scope.buffer(DRAFT_INPUTS, 2 * hidden)
        scope.projection("projection", self.projection, Columns(scope.split(2 * hidden), 2 * hidden))
        scope.all_reduce(RESIDUAL)
        scope.norm("output_norm", self.output_norm)
