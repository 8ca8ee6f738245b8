"""The shapes that steps run at on a GPU: the ladder of graphs, and the steps that warm the kernels up."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tp_engine.declarations.buffers import Limits

MAX_GRAPH_TOKENS = 512
DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, MAX_GRAPH_TOKENS)
# Of steps that hold prompts. In a larger one, the device takes longer than Python does to launch its kernels.
MIXED_SIZES = (32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
MIXED_SEQUENCES = (32, 256)  # Attention launches programs for padding sequences too, so few have a shape.
TOKENS_A_DRAFTER = 4  # What a sequence is taken to verify, in the shapes for steps where most have drafts.


class Shape(NamedTuple):
    """The sizes of a step's inputs, padding included. They alone decide which kernels it launches."""

    tokens: int
    sequences: int
    max_query: int  # No sequence has more tokens than this.
    is_draft: bool = False  # Only the model's draft layer runs.

    def holds(self, other: "Shape") -> bool:
        return (
            self.tokens >= other.tokens
            and self.sequences >= other.sequences
            and self.max_query >= other.max_query
            and self.is_draft == other.is_draft
        )


@lru_cache
def graph_ladder(limits: Limits) -> tuple[Shape, ...]:
    """Every shape that gets a CUDA graph, cheapest first. A step takes the first that holds it."""
    kinds = (_decoding_shapes(limits), _verifying_shapes(limits), _mixed_shapes(limits))
    return tuple(_for_each_forward((shape for shapes in kinds for shape in sorted(shapes)), limits))


def _for_each_forward(shapes: Iterable[Shape], limits: Limits) -> list[Shape]:
    """Each shape once for the model, and once for any draft layer."""
    own = list(dict.fromkeys(shapes))
    drafts = [shape._replace(is_draft=True) for shape in own] if limits.has_draft_layer else []
    return own + drafts


def _decoding_shapes(limits: Limits) -> set[Shape]:
    sizes = (min(size, limits.max_batch_size) for size in DECODE_SIZES)
    return {Shape(size, size, 1) for size in sizes}


def _verifying_shapes(limits: Limits) -> set[Shape]:
    longest_query = 1 + limits.draft_tokens
    most_tokens = min(MAX_GRAPH_TOKENS, limits.max_num_tokens, limits.max_batch_size * longest_query)
    verifying = set()
    for tokens in doublings(most_tokens)[1:] if limits.draft_tokens else ():
        for sequences in (max(1, tokens // TOKENS_A_DRAFTER), tokens):
            verifying.add(Shape(tokens, min(sequences, limits.max_batch_size), min(tokens, longest_query)))
    return verifying


def _mixed_shapes(limits: Limits) -> set[Shape]:
    """Any sequence may have any share of the tokens."""
    sizes = (min(size, limits.max_num_tokens) for size in MIXED_SIZES)
    return {
        Shape(tokens, min(sequences, tokens, limits.max_batch_size), tokens)
        for tokens, sequences in product(sizes, MIXED_SEQUENCES)
    }


def warm_up_shapes(limits: Limits) -> list[Shape]:
    """Steps that between them launch every kernel variant.

    A variant depends on the power of two that the tokens, or the longest query, round up to. The number of
    sequences decides only whether the kernels for split and shared contexts run at all.
    """
    decoding = [Shape(size, size, 1) for size in doublings(limits.max_batch_size)]
    prompts = [Shape(tokens, 1, tokens) for tokens in doublings(limits.max_num_tokens)]
    return _for_each_forward([*decoding, *prompts], limits)


def doublings(most: int) -> list[int]:
    """1, 2, 4 and so on, and last of all `most`."""
    return [min(2**power, most) for power in range((most - 1).bit_length() + 1)]
