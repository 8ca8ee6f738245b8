"""The declarations of encoders, and of the pooler that takes the place of an LM head."""

from dataclasses import dataclass
from typing import Literal

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.declarations.weights import Columns

PoolingMode = Literal["cls", "last", "mean", "max"]
POOLER_PREFIX = "pooler."  # Of the engine's names for a pooler's weights.
POOL_RANGES = Buffer("pool_ranges", "int32")  # [sequences, 2]: the first and the end row of what is pooled


def pooled_buffer(stage: int) -> Buffer:
    """Return the buffer [sequences, width] for the pooled vectors after this many dense layers."""
    return Buffer(f"pooled.{stage}", "float32")


@dataclass(frozen=True)
class EncoderSpec:
    """The embeddings and norms of a model that attends both ways, such as BERT. Its norms are LayerNorms.

    A branch's `output_norm` follows the residual add here, as in the original transformer.
    """

    norm_bias: bool
    has_final_norm: bool = False
    learned_positions: int = 0  # The rows of the table of position embeddings, if there is one.
    # RoBERTa's pad token. It takes the row of its own id in that table, and the others count on from there.
    padding_id: int | None = None
    token_types: int = 0  # The rows of the table of token type embeddings, if there is one.

    def declare_embeddings(self, scope: Scope) -> None:
        """Declare what follows the lookup of the token ids. Every rank holds these small tables whole."""
        if rows := self.learned_positions:
            scope.replicated_table("positions", "model.embed_positions", rows, self.padding_id or 0)
        if self.token_types:
            scope.replicated_table("token_types", "model.embed_types", self.token_types)
        scope.norm("embedding_norm", "model.embed_norm")


@dataclass(frozen=True)
class Dense:
    """A linear layer on the pooled vectors, with any activation and any LayerNorm after it."""

    module: str
    outputs: int
    bias: bool = True
    activation: str | None = None  # One that `Ops.activate` has.
    norm: str | None = None  # The module of the LayerNorm.
    folder: str | None = (
        None  # The subfolder whose files hold its weights, for a sentence-transformers module.
    )


@dataclass(frozen=True)
class Pooler:
    """How a model turns each sequence's final hidden states into one vector, and how its texts are prepared.

    The ranks pool and run the dense layers. The front does the rest, since a request may change it.
    """

    task: Literal["embed", "classify"]  # A reranker is a classifier with one label.
    mode: PoolingMode
    dense: tuple[Dense, ...] = ()
    activation: Literal["normalize", "sigmoid", "softmax"] | None = (
        None  # The last step, which the front takes.
    )
    labels: tuple[str, ...] = ()
    max_length: int | None = None  # The default context, where the model's files give one.
    prompts: tuple[tuple[str, str], ...] = ()  # The name and text of each prefix that a text may be given.
    default_prompt: str | None = None  # The name of the one that is used if a request names none.
    includes_prompt: bool = True  # Whether the prompt's tokens are pooled too.
    lowercases: bool = False
    # For a language model that reranks: the ids of "no" and "yes", whose logits' difference is the score.
    answer_ids: tuple[int, int] | None = None

    def width(self, hidden_size: int) -> int:
        """Return the size of a result."""
        return self.dense[-1].outputs if self.dense else hidden_size

    def declare(self, scope: Scope) -> None:
        """Declare the dense layers, which are too small to shard, and the buffers between them."""
        width = scope.hidden_size
        scope.buffer(POOL_RANGES, 2)
        scope.buffer(pooled_buffer(0), width)
        for stage, dense in enumerate(self.dense, 1):
            name = f"{POOLER_PREFIX}{stage}"
            scope.projection_to(
                name, scope.whole(dense.module, dense.outputs), Columns.whole(width), dense.bias
            )
            width = dense.outputs
            if dense.norm:
                scope.norm(f"{name}.norm", dense.norm, width)
            scope.buffer(pooled_buffer(stage), width)
