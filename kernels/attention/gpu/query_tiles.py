"""The work list of a pass that cuts its queries into tiles: the context pass, and weight-absorbed MLA.

For one KV head, a sequence's queries are tokens x group rows, which are cut into tiles with no regard for
token boundaries. K and V are thus loaded once for the whole GQA group, and no GQA ratio wastes rows.

A short query on a long context, such as an agent's turn, has too few tiles to fill the card, so its context
is split (split-KV). All the tiles of a sequence get the same number of splits. An item of work is one split
of one tile. `list_work_kernel` makes the list on the device, so a CUDA graph replays at any lengths. An item
of a sequence that is split stores its partial result in an entry of the scratch, and `merge_tiles_kernel`
merges those.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.attention.gpu.splits import (
    PartialLayout,
    merge_splits,
    sequence_of_tile,
    store_prefix_sums,
)
from tp_engine.kernels.ops import Batch
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.pdl import wait_for_previous_kernel
from tp_engine.kernels.runtime.gpu.row_tiles import Rows, rows_of
from tp_engine.kernels.runtime.gpu.target import ROW_KERNEL_REGISTERS, Target
from tp_engine.kernels.runtime.gpu.workspace import KV_PER_SPLIT

# Splitting makes at most this many items for each SM. With five, some choice keeps the last wave from
# wasting more than about a quarter of the card's time, whatever the number of tiles.
MAX_WAVES = tl.constexpr(5)
MIN_SPLIT_LEN = tl.constexpr(KV_PER_SPLIT)  # In cached positions.
# Starting an item, and storing and merging its result, take about as long as attending to this many.
ITEM_COST = tl.constexpr(128)
MERGERS = 4  # The merge's programs for each entry.
# The merge takes this many rows, splits and columns at a time.
MERGED_ROWS = tl.constexpr(2)
MERGED_SPLITS = tl.constexpr(16)
MAX_MERGED_COLUMNS = 128


@dataclass(frozen=True)
class TilePlan:
    """What a work list is made for, and its scratch layout. Layers with equal plans can use the same list."""

    tokens: range  # The step's tokens that the pass covers. Its queries and its output begin at the first.
    sequences: int
    max_short_len: int  # The pass leaves out the sequences that have at most this many tokens in the step.
    kv_heads: int
    group: int  # Query heads for each KV head.
    value_dim: int
    window: int
    block_m: int  # The rows of a tile.
    num_sms: int
    scratch: Tensor = field(compare=False)  # float32
    max_splits: int  # The most splits that the longest context is worth. With 1, nothing is split.

    @cached_property
    def entries(self) -> int:
        """The number of items that may store a partial result, for each KV head."""
        room = self.scratch.shape[0] // (self.kv_heads * self.block_m * (self.value_dim + 1))
        most_tiles = self._whole_tiles + self.sequences
        entries = min(MAX_WAVES.value * self.num_sms // self.kv_heads, most_tiles * self.max_splits, room)
        return entries if min(entries, self.max_splits) > 1 else 0

    @property
    def most_items(self) -> int:
        """The most items that each KV head can have."""
        return self.entries + self._whole_tiles + self.sequences

    @property
    def lses(self) -> Tensor:
        """Each partial result's LSE in base 2, read as [entries, kv_heads, block_m].

        The results come before them in the scratch, as [entries, kv_heads, block_m, value_dim].
        """
        return self.scratch[self.entries * self.kv_heads * self.block_m * self.value_dim :]

    @property
    def _whole_tiles(self) -> int:
        return len(self.tokens) * self.group // self.block_m


class WorkList(NamedTuple):
    """The items of one pass. A sequence's items are [tiles, splits]. All the tensors are int32."""

    starts: tl.tensor  # [sequences + 1] each sequence's first item
    entry_starts: tl.tensor  # [sequences + 1] its first entry. A sequence that is not split has none.
    counts: tl.tensor  # [sequences] the splits of each of its tiles


class Item(NamedTuple):
    """One split of one tile of one sequence's queries."""

    sequence: tl.tensor
    tile: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    entry: tl.tensor  # Where its partial result goes, if there are several splits.


@triton.jit
def tokens_within(
    query_starts: tl.tensor, sequence: tl.tensor, first_token: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return where a sequence starts among the `tokens` from `first_token` on, and how many are its own."""
    start = tl.minimum(tl.maximum(tl.load(query_starts + sequence) - first_token, 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(query_starts + sequence + 1) - first_token, 0), tokens)
    return start, end - start


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lens",
        "first_token",
        "tokens",
        "sequences",
        "max_short_len",
        "window",
        "entries",
        "kv_heads",
        "group",
        "block_m",
        "num_sms",
    ]
)
def list_work_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    taken: tl.tensor,
    work: WorkList,
    first_token: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    max_short_len: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    block_m: tl.tensor,
    num_sms: tl.tensor,
    MAX_SEQUENCES: tl.constexpr,
) -> None:
    """Choose each sequence's number of splits, by the positions that each of its tiles reads.

    It tries no splits, and then enough for one wave of items, two and so on. It keeps the choice that it
    expects to finish first.
    """
    wait_for_previous_kernel()
    index = tl.arange(0, MAX_SEQUENCES)
    sequence = tl.minimum(index, sequences - 1)
    _, query_len = tokens_within(query_starts, sequence, first_token, tokens)
    is_listed = (index < sequences) & (query_len > max_short_len)
    if taken is not None:
        is_listed &= tl.load(taken + sequence + 1) == tl.load(taken + sequence)
    tiles = tl.where(is_listed, tl.cdiv(query_len * group, block_m), 0)
    cached = tl.where(is_listed, tl.load(context_lens + sequence) - query_len, 0)
    cached = tl.where(window > 0, tl.minimum(cached, window), cached)
    lengths = tl.where(is_listed, cached + query_len // 2, 0)  # Of an average tile.
    lengths = tl.where(window > 0, tl.minimum(lengths, window), lengths).to(tl.float32)
    total = tl.maximum(tl.sum(tiles * lengths), 1.0)

    counts = tl.full([MAX_SEQUENCES], 1, tl.int32)
    least_time = float("inf")
    for waves in range(MAX_WAVES + 1):
        wanted = tl.minimum(waves * num_sms // kv_heads, entries)
        shares = (lengths * (wanted / total) + 0.001).to(tl.int32)  # A whole number must not round down.
        candidate = tl.maximum(tl.minimum(shares, cached // MIN_SPLIT_LEN), 1)
        items = tl.maximum(tl.sum(tiles * candidate), 1)
        all_waves = tl.cdiv(items * kv_heads, num_sms) * (total / items + ITEM_COST)
        time = tl.maximum(all_waves, tl.max(lengths / candidate) + ITEM_COST)
        fits = tl.sum(tl.where(candidate > 1, tiles * candidate, 0)) <= entries
        is_better = fits & (time < least_time)
        counts = tl.where(is_better, candidate, counts)
        least_time = tl.where(is_better, time, least_time)

    store_prefix_sums(work.starts, tiles * counts, sequences)
    store_prefix_sums(work.entry_starts, tl.where(counts > 1, tiles * counts, 0), sequences)
    tl.store(work.counts + index, counts, index < sequences)


def list_work(target: Target, batch: Batch, plan: TilePlan, work: WorkList, taken: Tensor | None) -> None:
    """Launch `list_work_kernel`, which fills `work`.

    `taken` is [sequences + 1] prefix sums, which grow at each sequence that another kernel attends for.
    """
    list_work_kernel[(1,)](
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        taken=taken,
        work=work,
        first_token=plan.tokens.start,
        tokens=len(plan.tokens),
        sequences=plan.sequences,
        max_short_len=plan.max_short_len,
        window=plan.window,
        entries=plan.entries,
        kv_heads=plan.kv_heads,
        group=plan.group,
        block_m=plan.block_m,
        num_sms=plan.num_sms,
        MAX_SEQUENCES=next_power_of_2(work.counts.shape[0]),
        num_warps=8,
        launch_pdl=target.uses_pdl,
    )


@triton.jit
def item_at(index: tl.tensor, starts: tl.tensor, work: WorkList, sequences: tl.tensor) -> Item:
    """Look up an item by its index, where `starts` is that of the items or that of the entries."""
    sequence = sequence_of_tile(index, starts, sequences)
    splits = tl.load(work.counts + sequence)
    in_sequence = index - tl.load(starts + sequence)
    entry = tl.load(work.entry_starts + sequence) + in_sequence
    return Item(sequence, in_sequence // splits, in_sequence % splits, splits, entry)


@triton.jit(do_not_specialize=["lses", "query_starts", "first_token", "tokens", "sequences", "block_m"])
def merge_tiles_kernel(
    partials: tl.tensor,
    lses: tl.tensor,
    out: Rows,
    query_starts: tl.tensor,
    work: WorkList,
    first_token: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    block_m: tl.tensor,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Merge the splits of some pieces of one tile. The grid is (entries, kv_heads, MERGERS).

    A tile is cut into pieces of MERGED_ROWS by COLUMNS, which are dealt out among the programs of all its
    entries. So each program reads the same number of bytes, however many splits the tile has.
    """
    wait_for_previous_kernel()
    PIECES_ACROSS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    kv_head = tl.program_id(1)
    if tl.program_id(0) >= tl.load(work.entry_starts + sequences):
        return
    item = item_at(tl.program_id(0), work.entry_starts, work, sequences)
    start, query_len = tokens_within(query_starts, item.sequence, first_token, tokens)
    rows = tl.minimum(query_len * GROUP - item.tile * block_m, block_m)
    first_piece = item.split + tl.program_id(2) * item.splits
    pieces = tl.cdiv(rows, MERGED_ROWS) * PIECES_ACROSS
    for piece in range(first_piece, pieces, item.splits * tl.num_programs(2)):
        in_tile = piece // PIECES_ACROSS * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
        dim = piece % PIECES_ACROSS * COLUMNS + tl.arange(0, COLUMNS)
        counts = tl.where(in_tile < rows, item.splits, 0)
        first_entries = tl.full([MERGED_ROWS], item.entry - item.split, tl.int32)
        layout = PartialLayout(
            count=counts,
            own_count=counts,
            first_own=first_entries,
            first_shared=first_entries,  # There is no shared prefix, so this and the next are not used.
            sequences=0,
            entry_size=tl.num_programs(1) * block_m,
            in_entry=kv_head * block_m + in_tile,
        )
        result = merge_splits(partials, lses, layout, dim, VALUE_DIM, MERGED_SPLITS)
        row = item.tile * block_m + in_tile
        token = (start + row // GROUP).to(tl.int64)
        head_start = out.base + token * out.stride + (kv_head * GROUP + row % GROUP) * VALUE_DIM
        tl.store(head_start[:, None] + dim, result, (in_tile < rows)[:, None] & (dim < VALUE_DIM))


def merge_tiles(target: Target, batch: Batch, plan: TilePlan, work: WorkList, out: Tensor) -> None:
    """Launch the merge, unless the plan splits nothing. `out` is [tokens, heads * value_dim]."""
    if not plan.entries:
        return
    merge_tiles_kernel[plan.entries, plan.kv_heads, MERGERS](
        partials=plan.scratch,
        lses=plan.lses,
        out=rows_of(out),
        query_starts=batch.query_starts,
        work=work,
        first_token=plan.tokens.start,
        tokens=len(plan.tokens),
        sequences=plan.sequences,
        block_m=plan.block_m,
        GROUP=plan.group,
        VALUE_DIM=plan.value_dim,
        COLUMNS=min(MAX_MERGED_COLUMNS, next_power_of_2(plan.value_dim)),
        maxnreg=ROW_KERNEL_REGISTERS,
        launch_pdl=target.uses_pdl,
    )
