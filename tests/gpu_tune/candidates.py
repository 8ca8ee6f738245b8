"""The entries that lie one step from a given one, and that the launchers can take."""

from collections.abc import Iterator

from tp_engine.kernels.gpu.tiles import AttentionTile, Crossover, Entry, GemvSize, MatmulTile

REGISTER_LIMITS = (None, 128, 168, 255)  # 128 and 168 each let one more program onto a processor.
BOUNDS = {
    "span": (16, 256),
    "depth": (64, 256),
    "warps": (1, 16),
    "stages": (2, 7),
    "per_processor": (0, 8),
}
# The least of each keeps what the launch report asks for.
CROSSOVERS = {
    "fused decode": (32, 64, 128, 256),
    "fused gate": (32, 64, 128, 256),
    "fused float32 results": (16, 32, 64, 128),
    "fused dequantization": (256, 512, 1024),
    "fused fp8": (128, 256, 512, 1024, 2048),
}


def neighbours(name: str, entry: Entry) -> list[Entry]:
    if isinstance(entry, Crossover):
        found = map(Crossover, CROSSOVERS[name])
    elif isinstance(entry, GemvSize):
        found = _of_a_gemv(entry)
    else:
        found = _of_a_tile(entry, may_change_rows="decode" not in name)  # Its rows are only a bound.
    return [each for each in dict.fromkeys(found) if each != entry and _is_within_bounds(each)]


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
    if tile.per_processor:
        for per_processor in (tile.per_processor + 1, max(1, tile.per_processor - 1), 2 * tile.per_processor):
            yield tile._replace(per_processor=per_processor)


def _is_within_bounds(entry: Entry) -> bool:
    if any(not least <= getattr(entry, field, least) <= most for field, (least, most) in BOUNDS.items()):
        return False
    if isinstance(entry, Crossover):
        return True
    threads = 32 * entry.warps
    if isinstance(entry, GemvSize):
        return 2 * threads <= entry.loads <= 8 * threads  # A gate and its up are two rows.
    fewest_rows = 64 if isinstance(entry, MatmulTile) else 16
    return fewest_rows <= entry.rows <= 256 and threads * (entry.registers or 0) <= 2**16
