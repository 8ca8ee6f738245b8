"""The tuner's search, which hill-climbs from each entry of a tile file.

It ends when no neighbour of any entry is faster, or when time is up.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import geometric_mean
from typing import cast

from tp_engine.kernels.attention.cases import AttentionCase
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.cases.verdict import check_kernel, describe
from tp_engine.kernels.runtime.gpu.backend import TritonOps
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
from tp_engine.kernels.tuning.launches import Launch, record_launches
from tp_engine.kernels.tuning.screen import Screen
from tp_engine.kernels.tuning.tile_file import TileFile
from tp_engine.kernels.tuning.timing import Clock
from tp_engine.kernels.tuning.workloads import Builders, Workloads

MIN_GAIN = 1.02  # A winner must be this much faster in each of the rematches.
REMATCHES = 3


class Refused(Exception):
    """A candidate cannot be used, for the reason given."""


@dataclass
class Search:
    """One run of the tuner.

    `target.tiles` holds a candidate only within a round. Between rounds it matches the file.
    """

    workloads: Workloads
    screen: Screen
    clock: Clock
    file: TileFile
    deadline: float
    timed: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    tried: set[tuple[str, Entry]] = field(default_factory=set)

    def run(self, names: list[str]) -> None:
        """Tune these entries. One that improves goes to the back of the queue for another round."""
        tiles = self.workloads.target.tiles
        waiting = deque(names)
        while waiting and not self._is_late():
            name = waiting.popleft()
            incumbent = tiles[name]
            best = incumbent
            try:
                best = self._round(name, incumbent)
            except Exception as error:  # The other entries are still worth tuning.
                self.failed.add(name)
                print(f"FAIL  {name}: {describe(error)}", flush=True)
            tiles[name] = best
            if name in self.timed:
                self.file.record(name, best)
            if best != incumbent:
                self.changed.add(name)
                waiting.append(name)

    def summary(self, names: list[str]) -> str:
        left = [name for name in names if name not in self.timed | self.failed]
        counts = (
            f"Entries timed: {len(self.timed)}. Changed: {len(self.changed)}. Failed: {len(self.failed)}."
        )
        return f"{counts} No candidate was timed for: {'; '.join(left)}." if left else counts

    def _round(self, name: str, incumbent: Entry) -> Entry:
        """Try the incumbent's untried neighbours, and return the fastest that passes every check."""
        workload = self.workloads.of(name)
        self.tried.add((name, incumbent))
        candidates = [each for each in neighbours(name, incumbent) if (name, each) not in self.tried]
        candidates = candidates[: self.workloads.sizes.most_cases]
        cases = [
            case for case in _build(workload.timed) if self._tells_apart(name, [incumbent, *candidates], case)
        ]
        if not cases:
            return incumbent
        for entry in (incumbent, *candidates):
            self.screen.submit(self._launches(name, entry, cases))
        self._check(name, incumbent, cases)  # If the incumbent is wrong, no timing means anything.
        times = self._race(name, candidates, incumbent, cases)

        baseline = self._time(name, incumbent, cases)
        for candidate in sorted(times, key=times.__getitem__):
            if times[candidate] * MIN_GAIN > baseline or self._is_late():
                break
            try:
                gain = self._rematch(name, candidate, incumbent, cases)
                others = _build(workload.checked)
                self._inspect(name, candidate, incumbent, others)
                self._check(name, candidate, others)
            except Refused as reason:
                print(f"      {name}: not {candidate}: {reason}", flush=True)
                continue
            print(f"new   {name}: {candidate} is {gain:.2f}x as fast as {incumbent}", flush=True)
            return candidate
        print(f"kept  {name}: {incumbent}, at {baseline:.1f} us, against {len(times)} others", flush=True)
        return incumbent

    def _tells_apart(self, name: str, entries: list[Entry], case: Case) -> bool:
        """Whether a case launches differently under these entries. If not, it would only dilute a gain."""
        runs = {
            tuple((each.variant, each.grid) for each in self._launches(name, entry, [case]))
            for entry in entries
        }
        return len(runs) > 1

    def _race(
        self, name: str, candidates: list[Entry], incumbent: Entry, cases: list[Case]
    ) -> dict[Entry, float]:
        """Time each candidate that compiles cleanly and gives the right results."""
        times = {}
        for candidate in candidates:
            if self._is_late():
                break
            self.tried.add((name, candidate))
            try:
                self._inspect(name, candidate, incumbent, cases)
                self._check(name, candidate, cases)
            except Refused as reason:
                print(f"      {name}: not {candidate}: {reason}", flush=True)
                continue
            times[candidate] = self._time(name, candidate, cases)
            self.timed.add(name)
            print(f"      {name}: {candidate} takes {times[candidate]:.1f} us", flush=True)
        return times

    def _rematch(self, name: str, candidate: Entry, incumbent: Entry, cases: list[Case]) -> float:
        """Time the two alternately, and return the candidate's smallest gain.

        This is needed because the best of many timings is partly luck.
        """
        gain = min(
            self._time(name, incumbent, cases) / self._time(name, candidate, cases) for _ in range(REMATCHES)
        )
        if gain < MIN_GAIN:
            raise Refused("its gain did not repeat")
        return gain

    def _launches(self, name: str, entry: Entry, cases: list[Case]) -> list[Launch]:
        with record_launches(self.workloads.target) as launches:
            self._use(name, entry, cases)
            launches.clear()
            for case in cases:
                case.run()
        return launches

    def _inspect(self, name: str, candidate: Entry, incumbent: Entry, cases: list[Case]) -> None:
        """Refuse a candidate if a kernel variant that the incumbent does not use has bad machine code."""
        existing = {launch.variant for launch in self._launches(name, incumbent, cases)}
        launches = self._launches(name, candidate, cases)
        self.screen.submit(launches)
        if problems := self.screen.problems(
            [launch for launch in launches if launch.variant not in existing]
        ):
            raise Refused(problems[0])

    def _check(self, name: str, entry: Entry, cases: list[Case]) -> None:
        self._use(name, entry, cases)
        for number, case in enumerate(cases):
            check = check_kernel(f"case {number + 1}", partial(_with_fresh_output, case))
            if not check.passed:
                raise Refused(check.text)

    def _time(self, name: str, entry: Entry, cases: list[Case]) -> float:
        """Return the geometric mean of the cases' times, so that each counts alike however long it takes."""
        self._use(name, entry, cases)
        return geometric_mean(self.clock.microseconds(case.run) for case in cases)

    def _use(self, name: str, entry: Entry, cases: list[Case]) -> None:
        self.workloads.target.tiles[name] = entry
        for case in cases:
            if isinstance(case, AttentionCase):  # Its splits depend on the tiles.
                case.ops.prepare(case.batch, case.attention)

    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline


def _build(builders: Builders) -> list[Case]:
    cases = (build() for build in builders)
    return [replace(case, expected=cache(case.expected)) for case in cases]


def _with_fresh_output(case: Case) -> Case:
    """Wrap a case so that each run starts from a poisoned output and scratch, and keeps a copy.

    Nothing that an earlier candidate left can then pass for this one's result.
    """
    out = case.out.clone()

    def run() -> None:
        case.out.fill_(math.nan)
        cast(TritonOps, case.ops).scratch.fill_(0xFF)
        case.run()
        out.copy_(case.out)

    return replace(case, run=run, out=out)


def neighbours(name: str, entry: Entry) -> list[Entry]:
    """Return the entries that lie one step from this one, and that the launchers can take."""
    found: Iterator[Entry]
    if isinstance(entry, Crossover):
        found = map(Crossover, CROSSOVERS[name])
    elif isinstance(entry, GemvSize):
        found = _of_a_gemv(entry)
    else:
        # A decode tile's rows are only a bound.
        found = _of_a_tile(entry, may_change_rows="decode" not in name)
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
