"""Writes a tile file, with a line for each entry."""

import json
from collections.abc import Callable

from tp_engine.kernels.runtime.gpu.tiles import TIMED_ON, Entry


class TileFile:
    """A tile file that is saved whole after each change, so a run that is cut short keeps what it found."""

    def __init__(self, text: bytes, card: str, save: Callable[[bytes], object]) -> None:
        """`text` is the file that the tuner starts from."""
        self.entries = json.loads(text)
        self.card = card
        self.save = save

    def record(self, name: str, entry: Entry) -> None:
        """Set an entry, mark it as timed on this card, and save the file."""
        fields = {field: value for field, value in entry._asdict().items() if value}
        self.entries[name] = fields | {TIMED_ON: self.card}
        lines = [f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in self.entries.items()]
        self.save(("{\n" + ",\n".join(lines) + "\n}\n").encode())
