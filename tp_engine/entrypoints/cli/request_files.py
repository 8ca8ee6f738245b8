"""Reads the request file that `generate` takes as its input."""

from hashlib import blake2b
from pathlib import Path
from typing import Any

from tp_engine.errors import InputError
from tp_engine.user_files.records import read_records

MAX_FILE_GIB = 4
MAX_LINE_CHARACTERS = 64 * 2**20


class RequestFile:
    """The requests of an input file, by index. Each is parsed only when it is needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records = read_records(path, "request", MAX_FILE_GIB)
        if not self._records:
            raise InputError(f"{path} holds no requests. Write one JSON object a line.")

    def __len__(self) -> int:
        return len(self._records)

    def place(self, index: int) -> str:
        """Describe where the request is in the file, for an error message."""
        return self._records[index].place

    def hash(self, index: int) -> str:
        """Hash the request's source text, so that --resume can tell whether it has changed."""
        return blake2b(self._records[index].source(), digest_size=6).hexdigest()

    def parse(self, index: int) -> dict[str, Any]:
        """Decode one request, leaving out its null fields."""
        record = self._records[index]
        if len(record.line or "") > MAX_LINE_CHARACTERS:
            raise InputError("the line is over the limit of 64 MiB")
        request = record.value()
        if not isinstance(request, dict):
            raise InputError("a request must be a JSON object")
        return {key: value for key, value in request.items() if value is not None}
