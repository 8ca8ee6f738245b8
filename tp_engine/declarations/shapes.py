"""The padded batch shapes that CUDA graphs are captured for, and the shapes that warm up the kernels."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.drafters import Chain, DrafterSpec

MAX_GRAPH_TOKENS = 1024
DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, MAX_GRAPH_TOKENS)
# Token counts for steps that include prefill. In a larger step the GPU takes longer than Python needs to
# launch the kernels, so a graph would not help.
MIXED_SIZES = (32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# Sequence counts for those steps. Some kernels launch thread blocks for padding sequences too, so smaller
# batches get their own shapes.
MIXED_SEQUENCES = (32, 256, 1024)
# The tokens per sequence that are assumed for steps in which most sequences verify drafts.
TYPICAL_VERIFY_TOKENS = 4


class Shape(NamedTuple):
    """The padded sizes of a step's inputs, which alone decide the kernels that it launches."""

    tokens: int
    sequences: int
    max_query: int  # No sequence has more tokens than this.

    def holds(self, other: "Shape") -> bool:
        """Whether a step of the `other` shape can be padded to this one."""
        return (
            self.tokens >= other.tokens
            and self.sequences >= other.sequences
            and self.max_query >= other.max_query
        )


@lru_cache
def graph_ladder(limits: Limits) -> tuple[Shape, ...]:
    """Return every shape that gets a CUDA graph, cheapest first. A step uses the first that it fits."""
    kinds = (_decoding_shapes(limits), _verifying_shapes(limits), _mixed_shapes(limits))
    return tuple(dict.fromkeys(shape for shapes in kinds for shape in sorted(shapes)))


def head_ladder(limits: Limits) -> tuple[Shape, ...]:
    """Return the shapes at which a head gets a CUDA graph. They have one token for each row of logits."""
    sizes = sorted({min(size, limits.logit_rows) for size in DECODE_SIZES})
    return tuple(Shape(size, size, 1) for size in sizes)


def draft_ladders(drafter: DrafterSpec, limits: Limits) -> dict[str, tuple[Shape, ...]]:
    """Return the shapes at which each of a drafter's forwards gets a CUDA graph."""

    def chain_sizes(length: int) -> list[int]:
        return [size for size in DECODE_SIZES if size * length <= max(MIXED_SIZES)]

    return _draft_shapes(drafter, limits, graph_ladder(limits), chain_sizes)


def draft_warm_up_shapes(drafter: DrafterSpec, limits: Limits) -> dict[str, tuple[Shape, ...]]:
    """Return, for each of a drafter's forwards, shapes that together launch every kernel variant."""
    return _draft_shapes(drafter, limits, warm_up_shapes(limits), lambda _: doublings(limits.max_batch_size))


def _draft_shapes(
    drafter: DrafterSpec, limits: Limits, of_steps: Sequence[Shape], chain_sizes: Callable[[int], list[int]]
) -> dict[str, tuple[Shape, ...]]:
    """Give a forward the shapes `of_steps` if it covers a step's tokens, and those of its chains.

    `chain_sizes` gives the numbers of sequences for chains of some length.
    """
    shapes: dict[str, list[Shape]] = {drafter.catch_up: list(of_steps)} if drafter.catch_up else {}
    for it in {it for length in range(1 + limits.draft_tokens) for it in drafter.passes(length)}:
        if it.forward is None:
            continue
        own = shapes.setdefault(it.forward, [])
        if isinstance(it.tokens, Chain):
            length = it.tokens.length
            most = min(limits.max_batch_size, limits.max_num_tokens // length)
            counts = {min(size, most) for size in chain_sizes(length)} - {0}
            own += [Shape(count * length, count, length) for count in counts]
        else:
            own += of_steps
    return {name: tuple(sorted(set(shapes[name]))) for name in sorted(shapes)}


def _decoding_shapes(limits: Limits) -> set[Shape]:
    sizes = (min(size, limits.max_batch_size) for size in DECODE_SIZES)
    return {Shape(size, size, 1) for size in sizes}


def _verifying_shapes(limits: Limits) -> set[Shape]:
    longest_query = 1 + limits.draft_tokens
    max_tokens = min(MAX_GRAPH_TOKENS, limits.max_num_tokens, limits.max_batch_size * longest_query)
    verifying = set()
    for tokens in doublings(max_tokens)[1:] if limits.draft_tokens else ():
        for sequences in (max(1, tokens // TYPICAL_VERIFY_TOKENS), tokens):
            verifying.add(Shape(tokens, min(sequences, limits.max_batch_size), min(tokens, longest_query)))
    return verifying


def _mixed_shapes(limits: Limits) -> set[Shape]:
    """Return the shapes for steps with prefill, in which one sequence may have all the tokens."""
    sizes = (min(size, limits.max_num_tokens) for size in MIXED_SIZES)
    return {
        Shape(tokens, min(sequences, tokens, limits.max_batch_size), tokens)
        for tokens, sequences in product(sizes, MIXED_SEQUENCES)
    }


def warm_up_shapes(limits: Limits) -> list[Shape]:
    """Return step shapes that together launch every kernel variant.

    A variant depends on the power of two that the tokens, or the longest query, round up to. The number of
    sequences decides only whether the kernels for split and shared contexts run at all.
    """
    decoding = [Shape(size, size, 1) for size in doublings(limits.max_batch_size)]
    prompts = [Shape(tokens, 1, tokens) for tokens in doublings(limits.max_num_tokens)]
    return list(dict.fromkeys([*decoding, *prompts]))


def doublings(most: int) -> list[int]:
    """Return the powers of two below `most`, followed by `most` itself."""
    return [min(2**power, most) for power in range((most - 1).bit_length() + 1)]
