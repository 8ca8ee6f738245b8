"""A model's own draft layer, which its makers train for multi-token prediction (MTP)."""

from dataclasses import dataclass

from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns

DRAFT_PREFIX = "draft."


@dataclass(frozen=True)
class DraftModules:
    """The published names of what surrounds the layer's branches.

    From a token's final state and the next token's embedding, it makes a state from which the model's head
    guesses the token after that:

        output_norm(layer(projection(embedding_norm(embedding), state_norm(state)))).
    """

    layer: str  # What the names of the branches' modules begin with.
    embedding_norm: str
    state_norm: str
    projection: str
    output_norm: str
    tensors: str  # A pattern for all that the layer reads, of the tensors that are otherwise unused.

    def declare(self, scope: Scope) -> None:
        """The projection is split by columns, so each rank makes a partial sum of the layer's input."""
        hidden = scope.hidden_size
        scope = scope.within(DRAFT_PREFIX)
        scope.all_reduce("residual")  # Of the embeddings.
        scope.norm("embedding_norm", self.embedding_norm)
        scope.norm("state_norm", self.state_norm)
        scope.buffer("draft_inputs", 2 * hidden)
        scope.projection("projection", self.projection, Columns(scope.split(2 * hidden), 2 * hidden))
        scope.all_reduce("residual")
        scope.norm("output_norm", self.output_norm)
