"""What the split-KV passes share: finding a program's sequence, and merging the splits' partial results.

Split-KV cuts the positions that a tile of queries attends to into several splits, so that more SMs read them.
Each split's program stores a normalized partial result and its log-sum-exp (LSE) in an entry of the scratch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.attention.gpu.online_softmax import INITIAL_MAX
from tp_engine.kernels.runtime.gpu.arrivals import load_part

SCAN_SEQUENCES = tl.constexpr(256)  # How many sequences a kernel reads at a time.


class PartialLayout(NamedTuple):
    """Where some queries' partial results lie in the scratch.

    A query's own splits come first, and then those of its shared prefix.
    """

    count: tl.tensor  # [queries] all of a query's splits, or 0 to skip it
    own_count: tl.tensor  # [queries] those that are not of a shared prefix
    first_own: tl.tensor  # [queries] the entry of the first of those
    first_shared: tl.tensor  # [queries] the entry of the prefix's first split
    sequences: tl.tensor  # The entries of a prefix's splits lie this far apart.
    entry_size: tl.tensor  # Queries in an entry.
    in_entry: tl.tensor  # [queries] the query's index within an entry


@triton.jit
def sequence_of_tile(tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Return the sequence that a tile belongs to, given the prefix sums `starts`. The tile must exist."""
    owner = 0
    for start in range(0, sequences, SCAN_SEQUENCES):
        sequence = start + tl.arange(0, SCAN_SEQUENCES)
        exists = sequence < sequences
        ends = tl.load(starts + sequence + 1, exists, other=0)
        owner += tl.sum(tl.where(exists & (ends <= tile), 1, 0))
    return owner


@triton.jit
def store_prefix_sums(starts: tl.tensor, sizes: tl.tensor, sequences: tl.tensor) -> None:
    """Store the running total of each sequence's size in `starts`, which is [sequences + 1] from 0."""
    index = tl.arange(0, sizes.shape[0])
    tl.store(starts, 0)
    tl.store(starts + index + 1, tl.cumsum(sizes, 0), index < sequences)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    lses: tl.tensor,
    layout: PartialLayout,
    dim: tl.tensor,  # [columns] the indices within a head to merge. Any past HEAD_DIM give zeros.
    HEAD_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Merge some queries' partial results into their outputs [queries, columns].

    Each partial result is already normalized, so the output is their mean, weighted by exp2(LSE).
    """
    QUERIES: tl.constexpr = layout.count.shape[0]
    running_max = tl.full([QUERIES], INITIAL_MAX, tl.float32)
    denominator = tl.full([QUERIES], 0.0, tl.float32)
    result = tl.full([QUERIES, dim.shape[0]], 0.0, tl.float32)
    for start in range(0, tl.max(layout.count), AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[None, :]
        shared_split = split - layout.own_count[:, None]
        shared_entry = layout.first_shared[:, None] + shared_split * layout.sequences
        entry = tl.where(shared_split < 0, layout.first_own[:, None] + split, shared_entry)
        partial_index = entry * layout.entry_size + layout.in_entry[:, None]
        is_written = split < layout.count[:, None]
        lse = load_part(lses + partial_index, is_written, other=-float("inf"))
        readable = is_written[:, :, None] & (dim < HEAD_DIM)
        partial = load_part(partials + partial_index[:, :, None] * HEAD_DIM + dim, readable, other=0.0)

        new_max = tl.maximum(running_max, tl.max(lse, 1))
        weights = tl.exp2(lse - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * rescale + tl.sum(weights, 1)
        result = result * rescale[:, None] + tl.sum(partial * weights[:, :, None], 1)
    return result / tl.where(layout.count > 0, denominator, 1.0)[:, None]
