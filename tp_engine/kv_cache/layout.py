"""Arranges a model's paged caches into cache groups, and each group's caches within a page.

Every group has a block table of its own, and all of them allocate from one pool of equally large pages. So
the kinds of cache need no separate budgets. A page belongs to one group at a time, whose caches lie end to
end in it, each at its own size. The groups are chosen so that each fills most of a page.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from tp_engine.declarations.sharding import round_up
from tp_engine.kv_cache.spec import FULL, CacheGroup, CacheId, CacheSpec

MAX_TABLES = 8  # Each table costs the scheduler a list of pages for every sequence.
ALIGNED_BYTES = 16  # Each tensor's part of a page starts on this.


class Region(NamedTuple):
    """Where one tensor of a cache lies in the pool. All three numbers are in bytes."""

    lane_start: int  # The offset of its lane in a page.
    lane_bytes: int  # The width of that lane, and so the tensor's stride from page to page.
    offset: int  # Within the lane.


class CachePlace(NamedTuple):
    """A cache's block table, and the region of each of its tensors."""

    table: int
    regions: tuple[Region, ...]


@dataclass(frozen=True)
class CacheLayout:
    """The place of each of one rank's caches in its pool.

    A page is cut into lanes wherever that cuts no tensor of any group, and the pool stores one lane of all
    pages after another. In most models every tensor has a lane to itself, and so is contiguous.
    """

    groups: tuple[CacheGroup, ...]
    places: dict[CacheId, CachePlace]
    lanes: tuple[int, ...]  # The width of each lane in bytes.

    @property
    def page_bytes(self) -> int:
        return sum(self.lanes)

    @classmethod
    def of(
        cls, caches: Mapping[CacheId, CacheSpec], groups: tuple[CacheGroup, ...], kv_dtype: str
    ) -> "CacheLayout":
        """Spread one rank's caches evenly over the model's groups.

        Ranks and pipeline stages may hold different caches, so each has a layout of its own.
        """
        loads = [0] * len(groups)
        tables: dict[CacheId, int] = {}
        spans: dict[CacheId, list[range]] = {}  # The bytes that each tensor takes in a page.
        choices = {id: _tables_for(spec, groups) for id, spec in caches.items()}
        sizes = {id: _sizes(caches[id], groups[it[0]].page_size, kv_dtype) for id, it in choices.items()}
        for id in sorted(caches, key=lambda id: -sum(sizes[id])):
            table = tables[id] = min(choices[id], key=loads.__getitem__)
            spans[id] = []
            for size in sizes[id]:
                spans[id].append(range(loads[table], loads[table] + size))
                loads[table] += size

        # A cut must not fall within a tensor, nor leave the tensors of one cache with different strides.
        wholes = [range(it[0].start, it[-1].stop) for it in spans.values()]
        cuts = {0} | {whole.stop for whole in wholes}
        cuts = {cut for cut in cuts if not any(whole.start < cut < whole.stop for whole in wholes)}
        for lane in list(pairwise(sorted(cuts))):
            sharers = {tuple(it) for it in spans.values() if it[0].start in range(*lane)}
            if len(sharers) == 1:
                cuts.update(span.stop for span in sharers.pop())
        lanes = [range(*lane) for lane in pairwise(sorted(cuts))]
        lane_at = {span.start: _lane_of(span, lanes) for it in spans.values() for span in it}

        def region(span: range) -> Region:
            lane = lane_at[span.start]
            return Region(lane.start, len(lane), span.start - lane.start)

        places = {id: CachePlace(tables[id], tuple(map(region, spans[id]))) for id in caches}
        return cls(groups, places, tuple(map(len, lanes)))

    def slabs(self) -> Iterator[tuple[int, int, int]]:
        """Yield each run of equally wide lanes as (its offset in a page, its lanes, their width)."""
        start = 0
        for width, run in groupby(self.lanes):
            count = len(list(run))
            yield start, count, width
            start += count * width


def choose_groups(
    caches: Sequence[CacheSpec], page_size: int, kv_dtype: str, max_positions: int
) -> tuple[CacheGroup, ...]:
    """Choose the cache groups with which a full context takes the least memory.

    Caches with the same kind and window are alike, and may share a group. A set of alike caches that is too
    large for a page gets pages of fewer tokens if it can, and otherwise is split into several groups.
    """
    alike: dict[CacheGroup, list[CacheSpec]] = {}
    for spec in caches:
        has_window = 0 < spec.window < max_positions
        kind = spec.kind if has_window or not spec.window else FULL
        alike.setdefault(CacheGroup(kind, spec.window if has_window else 0, page_size), []).append(spec)
    max_tables = max(MAX_TABLES, len(alike))
    splits = [
        list(_splits(group, alike[group], kv_dtype, max_tables))
        for group in sorted(alike, key=lambda group: (group.window, group.kind))
    ]

    def groups_within(page_bytes: int) -> list[CacheGroup] | None:
        chosen = [next((it for it in ways if it.page_bytes <= page_bytes), None) for ways in splits]
        groups = [split.group for split in chosen if split for _ in range(split.tables)]
        return groups if all(chosen) and len(groups) <= max_tables else None

    def memory(page_bytes: int, groups: list[CacheGroup]) -> float:
        return page_bytes * sum((group.window or max_positions) / group.page_size for group in groups)

    largest_first = sorted({split.page_bytes for ways in splits for split in ways}, reverse=True)
    feasible = [(size, groups) for size in largest_first if (groups := groups_within(size))]
    return tuple(min(feasible, key=lambda it: memory(*it))[1]) if feasible else ()


class _Split(NamedTuple):
    """One way to put a set of alike caches into pages."""

    group: CacheGroup
    tables: int
    page_bytes: int  # What the fullest of the tables needs.


def _splits(group: CacheGroup, specs: list[CacheSpec], kv_dtype: str, max_tables: int) -> Iterator[_Split]:
    """Yield the ways to put alike caches into pages, from the largest pages to the smallest."""

    def split(page_size: int, tables: int) -> _Split:
        loads = [0] * tables
        for size in sorted((sum(_sizes(spec, page_size, kv_dtype)) for spec in specs), reverse=True):
            loads[loads.index(min(loads))] += size
        return _Split(group._replace(page_size=page_size), tables, max(loads))

    page_size = group.page_size
    if group.window and all(spec.takes_small_pages for spec in specs):
        while page_size > max(spec.tokens_per_entry for spec in specs):
            yield split(page_size, tables=1)
            page_size //= 2
    for tables in range(1, min(max_tables, len(specs)) + 1):
        yield split(page_size, tables)


def _tables_for(spec: CacheSpec, groups: Sequence[CacheGroup]) -> list[int]:
    """Return the tables that may hold a cache. If its window has no group, it keeps all its pages."""
    rules = [(group.kind, group.window) for group in groups]
    wanted = (spec.kind, spec.window) if (spec.kind, spec.window) in rules else (FULL, 0)
    return [table for table, rule in enumerate(rules) if rule == wanted]


def _sizes(spec: CacheSpec, page_size: int, kv_dtype: str) -> list[int]:
    return [round_up(size, ALIGNED_BYTES) for size in spec.tensor_bytes(page_size, kv_dtype)]


def _lane_of(span: range, lanes: list[range]) -> range:
    return next(lane for lane in lanes if span.start in lane)
