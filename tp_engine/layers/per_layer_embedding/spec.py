"""The specs of Gemma 4's per-layer embeddings (PLE): a small extra input for each token and layer."""

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns, Role
from tp_engine.layers.base import BlockSpec

LAYER_INPUTS = Buffer("layer_inputs")  # [tokens, layers * width]: every layer's extra input
LAYER_EMBEDDINGS = Buffer("layer_embeddings")  # [tokens, layers * width]: the rows that were looked up
INPUT_GATES = Buffer("input_gates")  # [tokens, width]


class LayerEmbeddingSpec(BlockSpec, frozen=True):
    """Runs before the layers, and fills the buffer `LAYER_INPUTS`.

    That is a lookup of the token id, plus a normed projection of the token's embedding.
    """

    layers: int
    width: int
    vocab_size: int

    def declare(self, scope: Scope) -> None:
        total = self.layers * self.width
        scope = scope.within(source="model.")
        scope.table("layer_embedding", "embed_tokens_per_layer", (self.vocab_size, total), Role.LOOKUP)
        scope.linear("layer_projection", [scope.whole("per_layer_model_projection", total)])
        scope.norm("layer_projection_norm", "per_layer_projection_norm", self.width)
        scope.buffer(LAYER_INPUTS, total)
        scope.buffer(LAYER_EMBEDDINGS, total)
        scope.all_reduce(LAYER_EMBEDDINGS)


class LayerInputSpec(BlockSpec, frozen=True):
    """Gates in a layer's PLE input: projection(gelu(gate(x)) * input).

    It is small, so it is replicated on every rank.
    """

    width: int

    def declare(self, scope: Scope) -> None:
        scope.linear("input_gate", [scope.whole("per_layer_input_gate", self.width)])
        scope.buffer(INPUT_GATES, self.width)
        scope.projection("input_projection", "per_layer_projection", Columns.whole(self.width))
