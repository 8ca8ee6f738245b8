"""The entries that lie one step from a given one, and that the launchers can take."""

from collections.abc import Iterator

from tp_engine.kernels.runtime.gpu.tiles import (
    CROSSOVERS,
    REGISTER_LIMITS,
    AttentionTile,
    Crossover,
    Entry,
    GemvSize,
    MatmulTile,
    may_replace,
)


def neighbours(name: str, entry: Entry) -> list[Entry]:
    found: Iterator[Entry]
    if isinstance(entry, Crossover):
        found = map(Crossover, CROSSOVERS[name])
    elif isinstance(entry, GemvSize):
        found = _of_a_gemv(entry)
    else:
        found = _of_a_tile(entry, may_change_rows="decode" not in name)  # Its rows are only a bound.
    return [each for each in dict.fromkeys(found) if each != entry and may_replace(name, entry, each)]


def _halved_and_doubled(entry: Entry, *fields: str) -> Iterator[Entry]:
    yield entry._replace(**{field: getattr(entry, field) * 2 for field in fields})
    yield entry._replace(**{field: getattr(entry, field) // 2 for field in fields})


def _of_a_gemv(size: GemvSize) -> Iterator[Entry]:
    for fields in (("loads",), ("warps",), ("loads", "warps")):
        yield from _halved_and_doubled(size, *fields)


def _of_a_tile(tile: AttentionTile | MatmulTile, may_change_rows: bool) -> Iterator[Entry]:
    yield from _halved_and_doubled(tile, "depth" if isinstance(tile, MatmulTile) else "span")
    yield from _halved_and_doubled(tile, "warps")
    if may_change_rows:
        yield from _halved_and_doubled(tile, "rows")
        yield from _halved_and_doubled(tile, "rows", "warps")
    for change in (1, -1, 2, -2):
        yield tile._replace(stages=tile.stages + change)
    for registers in REGISTER_LIMITS:
        yield tile._replace(registers=registers)
    if tile.per_sm:
        for per_sm in (tile.per_sm + 1, max(1, tile.per_sm - 1), 2 * tile.per_sm):
            yield tile._replace(per_sm=per_sm)
