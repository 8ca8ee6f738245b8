"""Find the runs of adjacent short sequences that share leading pages, once a step and on the device.

The first launch measures each sequence's link: the cached positions that it has in common with the one
before. The second cuts the weak links; each run that remains is a group, and shares its weakest link.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_engine.kernels.attention.gpu.arguments import BATCH_TABLES
from tp_engine.kernels.attention.gpu.decode_plan import DecodePlan
from tp_engine.kernels.ops import Attention, Batch
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.target import Target

SHORTEST_PREFIX = tl.constexpr(64)  # positions
PAGES_AT_ONCE = tl.constexpr(256)


class Groups(NamedTuple):
    """The groups of one page table. Each tensor is [sequences] int32."""

    shared_lens: tl.tensor  # Positions left to the prefix pass; 0 for a sequence in no group.
    firsts: tl.tensor  # The first sequence of the group.
    links: tl.tensor


@triton.jit(do_not_specialize=[*BATCH_TABLES, "short"])
def link_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    links: tl.tensor,
    short: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    pair = tl.maximum(sequence - 1 + tl.arange(0, 2), 0)  # The sequence before, and this one.
    query_lens = tl.load(query_starts + pair + 1) - tl.load(query_starts + pair)
    may_share = (sequence > 0) & (query_lens > 0) & (query_lens <= short)
    cached = tl.load(context_lens + pair) - query_lens
    common_pages = tl.min(tl.where(may_share, cached, 0)) // PAGE_SIZE
    page_tables = pages + tl.load(page_starts + pair)
    start = 0
    while start < common_pages:
        entry = start + tl.arange(0, PAGES_AT_ONCE)
        both = tl.load(page_tables[None, :] + entry[:, None], entry[:, None] < common_pages, other=0)
        theirs, ours = tl.split(both)
        common_pages = tl.min(tl.where(theirs != ours, entry, common_pages))
        start += PAGES_AT_ONCE
    tl.store(links + sequence, common_pages * PAGE_SIZE)


@triton.jit(do_not_specialize=["break_even"])
def group_kernel(groups: Groups, break_even: tl.tensor, MAX_SEQUENCES: tl.constexpr) -> None:
    sequence = tl.program_id(0)
    sequences = tl.num_programs(0)
    index = tl.arange(0, MAX_SEQUENCES)
    link = tl.load(groups.links + index, index < sequences, other=0)
    before = tl.load(groups.links + index - 1, (index > 0) & (index < sequences), other=0)
    after = tl.load(groups.links + index + 1, index + 1 < sequences, other=0)
    # A link under half of its neighbour would cost that pair more than it saves.
    is_strong = (link >= SHORTEST_PREFIX) & (2 * link >= tl.maximum(before, after))
    link = tl.where(is_strong, link, 0)

    first = tl.max(tl.where((link == 0) & (index <= sequence), index, 0))
    end = tl.min(tl.where((link == 0) & (index > sequence), index, sequences))
    longest = tl.max(link)
    shared_len = tl.min(tl.where((index > first) & (index < end), link, longest))
    pays = (end - first > 1) & (tl.sum(link) >= longest * break_even)
    tl.store(groups.shared_lens + sequence, tl.where(pays, shared_len, 0))
    tl.store(groups.firsts + sequence, first)


def find_groups(target: Target, batch: Batch, attention: Attention, plan: DecodePlan, groups: Groups) -> None:
    sequences = batch.context_lens.shape[0]
    _, kv_heads, page_size, _ = attention.keys.shape
    link_kernel[(sequences,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        page_starts=batch.page_starts,
        pages=batch.pages,
        links=groups.links,
        short=plan.short,
        PAGE_SIZE=page_size,
    )
    # The pass lasts as long as its longest prefix takes on kv_heads * splits processors, while the reads
    # that it saves would have been spread over all of them.
    break_even = target.num_sms // (kv_heads * plan.prefix_splits)
    group_kernel[(sequences,)](
        groups=groups, break_even=break_even, MAX_SEQUENCES=next_power_of_2(groups.links.shape[0])
    )
