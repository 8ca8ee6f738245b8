"""Writes a file of kernels/gpu/tile_sizes, with a line for each entry."""

import json
from pathlib import Path

from tp_engine.kernels.gpu.tiles import TIMED_ON, Entry


class TileFile:
    """It is whole on disk after each change, so a run that is cut short keeps what it found."""

    def __init__(self, source: Path, path: Path, card: str) -> None:
        self.entries = json.loads(source.read_text())
        self.path = path
        self.card = card
        path.parent.mkdir(parents=True, exist_ok=True)

    def record(self, name: str, entry: Entry) -> None:
        fields = {field: value for field, value in entry._asdict().items() if value}
        self.entries[name] = fields | {TIMED_ON: self.card}
        lines = [f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in self.entries.items()]
        draft = self.path.with_suffix(".draft")
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        draft.replace(self.path)
