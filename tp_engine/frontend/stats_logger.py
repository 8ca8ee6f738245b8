"""The engine's statistics and failure records, summed over all its replicas and their worlds."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from tp_engine.engine.handshake import Ready
from tp_engine.engine.recovery import Action
from tp_engine.frontend.supervisor.suspects import Blame
from tp_engine.frontend.supervisor.world import Loss
from tp_engine.messages import FailureKind, FailureRecord, Progress, Stats

log = logging.getLogger("tp_engine")
steps_log = logging.getLogger("tp_engine.steps")

MAX_RECORDS = 1000  # The latest are kept.
MAX_LOGGED_REQUESTS = 8
ACTIONS_AFTER_LOSS = {
    Action.RETRY: "restart",
    Action.BISECT: "restart and bisect",
    Action.FAIL: "restart and fail",
    Action.GIVE_UP: "give up",
}
SIZES = ("tp_size", "pp_size")  # The fields of Stats that do not add up over replicas.


class EngineCounts(NamedTuple):
    """The engine's statistics at one moment, as /metrics shows them."""

    stats: Stats
    by_replica: list[Stats]
    serving_replicas: int = 0
    spare_worlds: int = 0


class Outage(NamedTuple):
    """A failure from which the engine has not recovered yet. It ends with the next token."""

    record: FailureRecord
    noticed_at: float
    moving: frozenset[int]  # The requests of a lost world, whose next token may come from any replica.


class StatsLogger:
    """Collects the statistics of all replicas, and records and logs each failure.

    Only the supervisor's thread writes to it, and any thread may read it.
    """

    def __init__(self, dp_size: int = 1) -> None:
        self.dp_size = dp_size
        self.failures: deque[FailureRecord] = deque(maxlen=MAX_RECORDS)
        self.outages: deque[Outage] = deque(maxlen=MAX_RECORDS)
        self._replicas: list[ReplicaStatsLogger] = []  # A replica that has grown back has more than one.
        self._last_traceback = ""

    @property
    def stats(self) -> Stats:
        return _sum(list(self._replicas))

    @property
    def stats_by_replica(self) -> list[Stats]:
        replicas = list(self._replicas)
        return [_sum([it for it in replicas if it.number == number]) for number in range(self.dp_size)]

    def add_replica(self, number: int) -> "ReplicaStatsLogger":
        self._replicas.append(ReplicaStatsLogger(self, number))
        return self._replicas[-1]

    def to_json(self) -> dict[str, Any]:
        whole = asdict(self.stats) | {"failures": [asdict(record) for record in list(self.failures)]}
        if self.dp_size > 1:
            whole["replicas"] = [asdict(stats) for stats in self.stats_by_replica]
        return whole

    def add(self, record: FailureRecord, moving: frozenset[int] = frozenset()) -> None:
        """Record a failure, and start timing its outage. `moving` holds the requests of a lost world."""
        self.failures.append(record)
        self.outages.append(Outage(record, time.monotonic(), moving))

    def end_outages(self, replica: int, ids: list[int]) -> None:
        """Set the recovery time of each outage that ends because `replica` produced tokens for `ids`."""
        for _ in range(len(self.outages)):
            outage = self.outages.popleft()
            if outage.record.replica == replica or not outage.moving.isdisjoint(ids):
                outage.record.seconds_to_recover = round(time.monotonic() - outage.noticed_at, 4)
            else:
                self.outages.append(outage)

    def log(self, record: FailureRecord) -> None:
        where = f" on rank {', '.join(map(str, record.ranks))}" if record.ranks else ""
        if self.dp_size > 1:
            where += f" in replica {record.replica}"
        requests = str(record.requests[:MAX_LOGGED_REQUESTS])
        if len(record.requests) > MAX_LOGGED_REQUESTS:
            requests += "..."
        log.warning(
            "step %d failed%s: %s; batch %s, requests %s; action: %s",
            record.step,
            where,
            record.cause,
            record.batch,
            requests,
            record.action,
            extra={"failure": record},
        )
        if record.traceback != self._last_traceback:
            log.debug("%s", record.traceback)
            self._last_traceback = record.traceback


class ReplicaStatsLogger:
    """The statistics of one replica.

    Each new world is sent the counters and continues from them, so they survive restarts.
    """

    def __init__(self, stats_logger: StatsLogger, number: int) -> None:
        self.number = number
        self.stats = Stats()
        self._stats_logger = stats_logger

    def begin_world(self, ready: Ready) -> None:
        """Record a new world's size, and log its memory plan and warnings."""
        self.stats.tp_size, self.stats.pp_size = ready.plan.shape
        self.stats.pages = ready.plan.pages

        gpus = set(ready.devices) - {"cpu"}
        who = f"replica {self.number} is " if self._stats_logger.dp_size > 1 else ""
        where = f"{len(gpus)} GPUs" if gpus else "the CPU"
        log.info("%sready at %s on %s: %s", who, ready.plan.shape, where, ready.plan.summary())
        for advice in ready.plan.advice:
            log.warning("%s", advice)
        if 0 < len(gpus) < len(ready.devices):
            log.warning("Ranks share a GPU, so their collectives go through the host, which is slow.")

    def end_world(self) -> None:
        """Zero the gauges of a world that has ended."""
        self.stats.pages_in_use = 0
        self.stats.states_in_use = 0
        self.stats.running = 0
        self.stats.waiting = 0

    def retire(self) -> None:
        """Zero the sizes of a replica that has been replaced, so that only its counters add to the totals."""
        self.stats.pages = 0
        for name in SIZES:
            setattr(self.stats, name, 0)

    def record(self, progress: Progress) -> None:
        """Take the statistics of a step, and record its failure or the recovery from one."""
        progress.stats.tp_size = self.stats.tp_size
        progress.stats.pp_size = self.stats.pp_size
        progress.stats.pages = self.stats.pages
        self.stats = progress.stats
        steps_log.debug("%s", self.stats)
        if progress.failure:
            progress.failure.replica = self.number
            self._stats_logger.add(progress.failure)
            self._stats_logger.log(progress.failure)
        elif progress.tokens and self.stats.recovered_steps == self.stats.failed_steps:
            self._stats_logger.end_outages(self.number, progress.ids)

    def record_loss(self, loss: Loss, blame: Blame) -> FailureRecord:
        """Record a lost world from what is known at once. `explain` later corrects and logs the record."""
        if loss.kind is not FailureKind.ERROR:
            self.stats.ranks_lost += len(loss.ranks) or 1
        record = FailureRecord(
            step=self.stats.steps,
            kind=loss.kind,
            ranks=loss.ranks,
            cause=loss.cause,
            traceback=loss.details,
            batch={"sequences": len(blame.requests)},
            requests=blame.requests,
            action=ACTIONS_AFTER_LOSS[blame.action],
            replica=self.number,
        )
        self._stats_logger.add(record, moving=frozenset(blame.requests))
        return record

    def explain(self, record: FailureRecord, loss: Loss) -> None:
        """Update a lost world's record with its final cause, and log it."""
        record.ranks = loss.ranks
        record.cause = loss.cause
        record.traceback = loss.details
        self._stats_logger.log(record)


def _sum(replicas: Sequence[ReplicaStatsLogger]) -> Stats:
    total = Stats()
    for field in fields(Stats):
        values = [getattr(replica.stats, field.name) for replica in replicas]
        setattr(total, field.name, max(values, default=0) if field.name in SIZES else sum(values))
    return total
