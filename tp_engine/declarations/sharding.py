"""How tensor parallelism divides heads, rows and columns among ranks. The shares need not be equal."""

from typing import NamedTuple

TILE = 64


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def share(total: int, parts: int, index: int) -> range:
    """Return part `index` when `total` items are cut into `parts`. The first parts take the remainder."""
    size, extra = divmod(total, parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


def tiled_share(total: int, parts: int, index: int) -> range:
    """Like `share`, but cut at multiples of TILE if every part can have a whole tile."""
    unit = TILE if total >= TILE * parts else 1
    tiles = share(round_up(total, unit) // unit, parts, index)
    return range(tiles.start * unit, min(tiles.stop * unit, total))


def scaled(items: range, size: int) -> range:
    """Convert a range of items, such as heads, to the range of their elements, with `size` per item."""
    return range(items.start * size, items.stop * size)


class HeadShare(NamedTuple):
    """One rank's attention heads."""

    queries: range
    kv: range
    owns_kv: bool  # When a KV head is replicated, only the first rank that has it is its owner.


def head_share(heads: int, kv_heads: int, tp_size: int, rank: int) -> HeadShare:
    """Return one rank's query and KV heads.

    Ranks take whole GQA groups if there are enough KV heads. Otherwise several ranks replicate a KV head and
    divide its query heads.
    """
    group = heads // kv_heads
    if tp_size <= kv_heads:
        kv = share(kv_heads, tp_size, rank)
        return HeadShare(scaled(kv, group), kv, owns_kv=True)
    kv_head = next(head for head in range(kv_heads) if rank in share(tp_size, kv_heads, head))
    replicas = share(tp_size, kv_heads, kv_head)
    within = share(group, len(replicas), rank - replicas.start)
    queries = range(kv_head * group + within.start, kv_head * group + within.stop)
    return HeadShare(queries, range(kv_head, kv_head + 1), owns_kv=rank == replicas.start)
