"""Choose how many parts each short sequence is cut into, from the lengths: once a step, and on the device.

A launch has a fixed number of spare programs for each KV head. A sequence gets its share of them by the
positions that it reads itself, so one long context among short ones is cut finely, and padding gets none.
A sequence whose share is under two has only a program of its own, which comes after the spare ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.decode_plan import DecodePlan
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.workspace import KV_PER_SPLIT, KV_SPLITS

MAX_PARTS = tl.constexpr(KV_SPLITS)
SHORTEST_PART = tl.constexpr(KV_PER_SPLIT)


class Splits(NamedTuple):
    """The splits of one page table. All are int32."""

    counts: tl.tensor  # [sequences] parts
    firsts: tl.tensor  # [sequences] the spare program that takes the first part, if there are several
    owners: tl.tensor  # [spares] each spare program's sequence, or -1


@triton.jit(
    do_not_specialize=["query_starts", "context_lens", "sequences", "short", "spares", "prefix_splits"]
)
def split_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    shared_lens: tl.tensor,
    splits: Splits,
    sequences: tl.tensor,
    short: tl.tensor,
    spares: tl.tensor,
    prefix_splits: tl.tensor,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,  # Holds both the sequences and the spares.
) -> None:
    index = tl.arange(0, WIDTH)
    exists = index < sequences
    query_len = tl.load(query_starts + index + 1, exists, other=0) - tl.load(
        query_starts + index, exists, other=0
    )
    is_short = (query_len > 0) & (query_len <= short)
    lengths = tl.load(context_lens + index, is_short, other=0)
    lengths -= tl.load(shared_lens + index, is_short & (prefix_splits > 0), other=0)
    if WINDOW > 0:
        lengths = tl.minimum(lengths, WINDOW)

    wide = lengths.to(tl.int64)
    shares = (wide * spares // tl.maximum(tl.sum(wide), 1)).to(tl.int32)
    counts = tl.maximum(tl.minimum(shares, tl.minimum(lengths // SHORTEST_PART, MAX_PARTS)), 1)
    taken = tl.where(counts > 1, counts, 0)
    firsts = tl.cumsum(taken, 0) - taken
    tl.store(splits.counts + index, counts, exists)
    tl.store(splits.firsts + index, firsts, exists)
    for part in range(MAX_PARTS):
        tl.store(splits.owners + firsts + part, index, part < taken)
    tl.store(splits.owners + index, -1, (index >= tl.sum(taken)) & (index < spares))


@triton.jit
def own_parts(
    splits: Splits, sequence: tl.tensor, live: tl.tensor, spares: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The program that takes a sequence's first part, and how many parts it has."""
    count = tl.load(splits.counts + sequence, live & (spares > 0), other=1)
    first = tl.load(splits.firsts + sequence, live & (spares > 0), other=0)
    return tl.where(count > 1, first, spares + sequence), count


def choose_splits(
    batch: Batch, attention: Attention, *, plan: DecodePlan, shared_lens: Tensor, splits: Splits
) -> None:
    split_kernel[(1,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        shared_lens=shared_lens,
        splits=splits,
        sequences=batch.context_lens.shape[0],
        short=plan.short,
        spares=plan.spares,
        prefix_splits=plan.prefix_splits,
        WINDOW=attention.window,
        WIDTH=next_power_of_2(splits.owners.shape[0]),
        num_warps=8,
    )
