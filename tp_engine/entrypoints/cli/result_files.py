"""The result file of `generate`. A result is on disk as soon as it is finished."""

import fcntl
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from tp_engine.entrypoints.cli.request_files import RequestFile
from tp_engine.entrypoints.cli.runs import Run, differences
from tp_engine.entrypoints.server.json_text import without_nan
from tp_engine.errors import InputError
from tp_engine.user_files.cache import replace_file
from tp_engine.user_files.replacing import FileKind, Output

log = logging.getLogger("tp_engine")
Result = dict[str, Any]
LINE_START = '{"index": '
RESULTS = FileKind("results of tp-engine generate", rb'(\xef\xbb\xbf)?\s*\{"index": ?\d+, ?"id"')


class ResultFile:
    """Writes the results in input order.

    A result that finishes before its turn waits in a side file, OUTPUT.early, so that it survives a kill.
    """

    def __init__(self, path: Path | None, requests: RequestFile, *, resume: bool, overwrite: bool) -> None:
        self.outputs = _outputs(path, resume, overwrite) if path else []
        self.failed = 0
        self.done: set[int] = set()  # The requests that an earlier run has answered.
        self._requests = requests
        self._resume = resume
        self._run: Run = {}
        self._early: dict[int, Result] = {}
        self._next_index = 0
        self._file: TextIO = sys.stdout
        self._side_file: TextIO | None = None

    def read_earlier(self, run: Run) -> dict[int, Result]:
        """Read an earlier run's successful results, if --resume is given. Failed requests run again."""
        if not self._resume:
            return {}
        files = [output.path for output in self.outputs if output.path.exists() and not output.is_stream]
        return {result["index"]: result for path in files for result in self._read(path, run)}

    @contextmanager
    def open(self, run: Run) -> Iterator[None]:
        self._run = run
        with ExitStack() as stack:
            if self.outputs:
                output, *side = self.outputs
                self._file = stack.enter_context(output.path.open("a", encoding="utf-8"))
                if side:
                    stack.enter_context(self._begin_again(side[0].path))
            self._write_in_order()
            yield

    def add(self, index: int, fields: Result) -> None:
        """Record a finished request, and write out every result whose turn has come."""
        result = {"index": index, **fields, "request_hash": self._requests.hash(index), "run": self._run}
        if _has_failed(result):
            self.failed += 1
        self._early[index] = result
        if index != self._next_index and self._side_file:
            self._side_file.write(_line(result))
            self._side_file.flush()
        self._write_in_order()

    @contextmanager
    def _begin_again(self, side_path: Path) -> Iterator[None]:
        """Lock and truncate the output, after copying the results that --resume keeps into the side file."""
        _lock(self._file, self.outputs[0].path)
        for output in self.outputs:
            output.check_replaceable()  # Another run may have written it while the model loaded.
        self._early = self.read_earlier(self._run)
        self.done = set(self._early)
        if not all("run" in result for result in self._early.values()):
            log.warning("Some earlier results do not say which model and flags made them. They are kept.")
        replace_file(side_path, (_line(result).encode() for result in self._early.values()))
        self._file.truncate(0)
        with side_path.open("a", encoding="utf-8") as self._side_file:
            try:
                yield
            finally:
                os.fsync(self._file.fileno())
                if not self._early:
                    side_path.unlink()

    def _write_in_order(self) -> None:
        while self._next_index in self._early:
            self._file.write(_line(self._early[self._next_index]))
            self._file.flush()
            del self._early[self._next_index]
            self._next_index += 1

    def _read(self, path: Path, run: Run) -> Iterator[Result]:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                result = self._parse(line)
                if result is None and (line.isspace() or _is_cut_off(line)):
                    continue
                if result is None:
                    raise InputError(
                        f"Line {number} of {path} is not a result for {self._requests.path}. "
                        "Resume with the same input, or choose another --output."
                    )
                if _has_failed(result):
                    continue
                if changed := differences(result.get("run", run), run):
                    raise InputError(
                        f"{path} holds the results of another run: {'; '.join(changed)}. "
                        "Resume with the same model and flags, or choose another --output."
                    )
                yield result

    def _parse(self, line: str) -> Result | None:
        """Decode a line, or return None if it is not a result for one of the requests.

        A failed result's hash need not match, because the user may have corrected that request since.
        """
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            result: Result = json.loads(line)
            expected = self._requests.hash(result["index"])
            is_well_formed = result["index"] >= 0 and isinstance(result.get("run", {}), dict)
            if is_well_formed and (_has_failed(result) or result.get("request_hash", expected) == expected):
                return result
        return None


def _outputs(path: Path, resume: bool, overwrite: bool) -> list[Output]:
    """The output, and then its side file unless it is a stream."""
    advice = "Give --resume to keep them and do the rest, or --overwrite to discard them."
    # With --resume, every line is checked as it is read.
    output = Output("--output", path, RESULTS, overwrite=overwrite or resume)
    if output.is_stream:
        return [output]
    real_path = Path(os.path.realpath(path))
    side = Output("--output", real_path.with_name(f"{real_path.name}.early"), RESULTS)
    if resume:
        return [output, replace(side, overwrite=True)]
    if overwrite:
        return [output, side]
    return [
        replace(each, if_earlier_output=f"{each.path} holds results. {advice}") for each in (output, side)
    ]


def _lock(file: TextIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise InputError(
            f"Another run is writing to {path}. Wait for it, or choose another --output."
        ) from error
    except OSError as error:  # Some network file systems have no locks.
        log.warning("Cannot lock %s (%s): let only one run write to it.", path, error.strerror)


def _has_failed(result: Result) -> bool:
    return result["error"] is not None


def _is_cut_off(line: str) -> bool:
    """Whether this is the last line, which a kill left unfinished."""
    if line.endswith("\n") or not LINE_START.startswith(line[: len(LINE_START)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _line(result: Result) -> str:
    """Serialize a result as one line. A NaN or an infinity in its id becomes null, as JSON has neither."""
    ids = {name: without_nan(result[name]) for name in ("id", "custom_id") if name in result}
    return json.dumps(result | ids) + "\n"
