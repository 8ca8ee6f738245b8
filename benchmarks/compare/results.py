"""What `compare` found, and its Markdown and JSON."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from tp_engine.user_files.replacing import FileKind

log = logging.getLogger("tp_engine")
OURS = "tp-engine"
# A table and its notes, and nothing after them.
MARKDOWN = FileKind(
    "a report that compare wrote", rb"[^\n]*\n\n\| Workload \|[^\n]*\n(\|[^\n]*\n)+\n(- [^\n]*\n)*\Z"
)
JSON = FileKind("a report that compare wrote", rb'\{\s*"title":.*"versions": \{\s*"tp-engine"')


@dataclass
class Cell:
    """One engine's figures on one workload."""

    runs: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def value(self) -> float | None:
        """The median. One failed run fails the cell."""
        return median(self.runs) if self.runs and self.error is None else None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Whatever goes wrong in one measurement is its result, so that the others still run."""
        try:
            yield
        except Exception as error:
            self.error = " ".join((str(error) or repr(error)).split())[:300]
            log.error("failed: %s", self.error)


@dataclass
class Row:
    """One workload, with a cell for each engine that ran it."""

    name: str
    unit: str
    lower_is_better: bool = False
    target: str = ""
    limit: float | None = None
    against_float32: float | None = None  # The model's matmul operations a second, over torch's in float32.
    error: float | None = None  # A kernel's, against its reference.
    cells: dict[str, Cell] = field(default_factory=dict)  # By column.

    def cell(self, column: str) -> Cell:
        return self.cells.setdefault(column, Cell())

    @property
    def values(self) -> dict[str, float]:
        return {column: cell.value for column, cell in self.cells.items() if cell.value is not None}

    @property
    def speedups(self) -> dict[str, float]:
        """How many times as fast as each peer the engine is."""
        peers = self.values
        ours = peers.pop(OURS, None)
        return {peer: self._times_as_good(ours, theirs) for peer, theirs in peers.items() if ours and theirs}

    @property
    def share_of_limit(self) -> float | None:
        ours = self.values.get(OURS)
        return self._times_as_good(ours, self.limit) if ours and self.limit else None

    def _times_as_good(self, ours: float, other: float) -> float:
        return other / ours if self.lower_is_better else ours / other


@dataclass
class Results:
    """A suite's table and the notes under it."""

    title: str
    rows: dict[str, Row] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # Only the JSON has these.

    def add(self, row: Row) -> Row:
        """The row of that name, which is `row` if there was none."""
        return self.rows.setdefault(row.name, row)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row.cells))

    @property
    def failures(self) -> list[str]:
        return [
            f"{column} failed on {row.name}: {cell.error}"
            for row in self.rows.values()
            for column, cell in row.cells.items()
            if cell.error
        ]

    def to_markdown(self) -> str:
        records = [_record(row, self.columns) for row in self.rows.values()]
        heads = [head for head in records[0] if any(record[head] for record in records)]
        lines = [heads, ["---"] * len(heads)]
        lines += [[record[head] for head in heads] for record in records]
        table = "".join(f"| {' | '.join(map(_plain, line))} |\n" for line in lines)
        notes = "".join(f"- {_plain(note)}\n" for note in [*self.notes, *self.failures])
        return f"{_plain(self.title)}\n\n{table}\n{notes}"

    def to_json(self) -> dict[str, Any]:
        rows = [
            asdict(row)
            | {"medians": row.values, "speedups": row.speedups, "share_of_limit": row.share_of_limit}
            for row in self.rows.values()
        ]
        return {"title": self.title, **self.facts, "rows": rows, "notes": self.notes}


def spell(value: float | None) -> str:
    if value is None:
        return "failed"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _record(row: Row, columns: list[str]) -> dict[str, str]:
    """A row's text in the table, by the heads of the columns."""
    record = {"Workload": row.name, "Unit": row.unit}
    speedups = row.speedups
    for column in columns:
        ratio = f" ({speedups[column]:.2f}x)" if column in speedups else ""
        record[column] = spell(row.cells[column].value) + ratio if column in row.cells else ""
    return record | {
        "Against the best": f"{min(speedups.values()):.2f}x" if speedups else "",
        "Limit": spell(row.limit) if row.limit else "",
        "Share of limit": f"{row.share_of_limit:.0%}" if row.share_of_limit else "",
        "Matmuls against torch's float32": f"{row.against_float32:.2f}x" if row.against_float32 else "",
        "Error": "" if row.error is None else f"{row.error:.1e}",
        "Target": row.target,
    }


def _plain(text: str) -> str:
    """A model's name or a peer's error must not become markup."""
    return re.sub(r"[|<\[*\\]", r"\\\g<0>", " ".join(text.split()))
