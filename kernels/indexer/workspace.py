"""The memory that the indexer's kernels need.

A whole step's scores would take gigabytes at a long context. So both back ends score a few tokens at a time,
and pick those tokens' keys before they go on. The planner reads this module, so it does not import torch.
"""

from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.sizes import Extents
from tp_engine.layers.indexer.spec import IndexerShape

SCORE_BYTES = 4
SCORE_ALIGNMENT = 64  # A row of scores has a multiple of this many.

GPU_SCORE_BYTES = 512 << 20  # The most that a round's scores take, unless MIN_GPU_TOKENS need more.
MIN_GPU_TOKENS = 16

CPU_TOKENS = 32  # The tokens in a round.
KEY_BLOCK = 48  # A task multiplies this many keys at once. It is a whole number of tiles.
MAX_PANEL = 32
RADIX_BITS = 11  # Each pass of the CPU's radix select settles this many bits of the k-th best score.


def score_stride(extents: Extents) -> int:
    """Return the length of one token's row of scores, or 0 if the model has no indexer."""
    entries = (-(-extents.context // shape.tokens_per_entry) for shape in extents.indexers)
    return round_up(max(entries, default=0), SCORE_ALIGNMENT)


def gpu_scores_shape(extents: Extents) -> tuple[int, int]:
    """Return the shape of a round's scores. Its rows are a power of two, which keeps each round aligned."""
    stride = score_stride(extents)
    rows_that_fit = max(MIN_GPU_TOKENS, GPU_SCORE_BYTES // (SCORE_BYTES * max(1, stride)))
    return min(extents.tokens, 1 << rows_that_fit.bit_length() - 1), stride


def cpu_scores_shape(extents: Extents) -> tuple[int, int]:
    """Return the shape of a round's scores, which all threads share."""
    return min(extents.tokens, CPU_TOKENS), score_stride(extents)


def cpu_scratch_floats(shape: IndexerShape) -> int:
    """Return the scratch that a thread needs at any SIMD width, to score keys or to select among them."""
    heads = round_up(shape.heads, MAX_PANEL)
    scoring = (shape.head_dim + 1 + KEY_BLOCK) * heads + KEY_BLOCK * round_up(shape.head_dim, MAX_PANEL)
    return max(scoring, 1 << RADIX_BITS)
