"""What the start-up check found, and how it is kept for later starts.

The front reads this, so it has no torch.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec
import xxhash
from msgspec import Struct, field

from tp_engine.errors import InputError
from tp_engine.kernels.implementations import IMPLEMENTATION_NAMES, Selection
from tp_engine.user_files.cache import read_entry, write_entry

# The packages whose code decides which kernels run, with which arguments, and how they are checked.
CHECKED_PACKAGES = (
    "kernels",
    "layers",
    "model_executor",
    "kv_cache",
    "worker",
    "quantization",
    "declarations",
    "startup_check",
)


class Proof(Struct, frozen=True):
    """One call that an implementation got right."""

    operation: str
    implementation: str
    probe: str
    share_of_tolerance: float


class Verdict(Struct, frozen=True):
    """The outcome of the check, for one rank's shapes on one kind of machine."""

    selection: Selection = field(default_factory=Selection)
    # For each operation, each implementation that passed: its number of calls, and its worst error as a
    # share of the tolerance.
    passed: dict[str, dict[str, tuple[int, float]]] = field(default_factory=dict)
    seconds: float = 0.0

    @classmethod
    def of(cls, selection: Selection, proofs: list[Proof], seconds: float) -> "Verdict":
        passed: dict[str, dict[str, tuple[int, float]]] = {}
        for proof in proofs:
            if proof.implementation not in selection.rejected:
                by_name = passed.setdefault(proof.operation, {})
                calls, worst = by_name.get(proof.implementation, (0, 0.0))
                by_name[proof.implementation] = calls + 1, max(worst, proof.share_of_tolerance)
        return cls(selection, passed, seconds)

    def passed_lines(self) -> Iterator[str]:
        for operation, by_name in self.passed.items():
            for name, (calls, worst) in by_name.items():
                yield f"{operation}: {name}, {calls} of {calls} calls right, at {worst:.0%} of the tolerance"


class Verdicts:
    """The verdicts that a world can use: those of the job's earlier worlds, and those in the user's cache.

    A recovered world gets the first world's from the front, so it needs no disk and keeps the same bits.
    """

    def __init__(self, known: dict[str, Verdict], reads_cache: bool = True) -> None:
        self.known = dict(known)
        self._reads_cache = reads_cache

    def find(self, key: str) -> Verdict | None:
        if key not in self.known and self._reads_cache and (saved := read_entry(_entry_name(key))):
            try:
                self.known[key] = msgspec.json.decode(saved, type=Verdict)
            except msgspec.DecodeError:
                return None  # A damaged entry is made again.
        return self.known.get(key)

    def keep(self, key: str, verdict: Verdict) -> None:
        self.known[key] = verdict
        write_entry(_entry_name(key), msgspec.json.format(msgspec.json.encode(verdict)))


def key_of(*facts: object) -> str:
    """A digest of the engine's source, and of everything else that a verdict depends on."""
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode((source_digest(), facts), enc_hook=str))


@cache
def source_digest() -> str:
    root = Path(__file__).parents[1]
    digest = xxhash.xxh3_64()
    for package in CHECKED_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def read_selection(path: str) -> Selection:
    """A selection that the user has pinned, as `tp-engine doctor --save_selection` writes it."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
        selection = msgspec.json.decode(text, type=Selection)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"kernel_selection {path} cannot be used: {error}") from error
    for name in [*selection.rejected, *selection.fastest.values()]:
        if name not in IMPLEMENTATION_NAMES:
            known = ", ".join(IMPLEMENTATION_NAMES)
            raise InputError(f"kernel_selection {path} names {name!r:.80}, which is not one of: {known}.")
    return selection


def _entry_name(key: str) -> str:
    return f"verdicts/{key}.json"
