"""What a client sees of a killed rank: python -m tp_engine.benchmarks.recovery MODEL [FLAGS OF SERVE]

A short stream runs on each replica. Each rank of the oldest world is killed in turn, and last two ranks
straight after each other. Every stream's text must be that of a run with no loss.
"""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import psutil

from tp_engine.benchmarks.own_server import OwnServer, own_server
from tp_engine.errors import EngineError

TOKENS = 64
KILL_AT_TOKEN = 16
IDLE_SECONDS = 5


class Stream(NamedTuple):
    """What one client got."""

    text: str
    gaps: list[float]  # Seconds before each piece. The first is the prefill.


def run_streams(server: OwnServer, count: int, meanwhile: Callable[[], None] = lambda: None) -> list[Stream]:
    under_way = threading.Barrier(count + 1)

    def run(index: int) -> Stream:
        pieces = []
        times = [time.perf_counter()]
        for piece in server.stream(prompt=f"Story {index}. Once upon a time, there was a", max_tokens=TOKENS):
            pieces.append(piece)
            times.append(time.perf_counter())
            if len(pieces) == KILL_AT_TOKEN:
                threading.Thread(target=under_way.wait).start()
        return Stream("".join(pieces), [later - earlier for earlier, later in pairwise(times)])

    with ThreadPoolExecutor(count) as pool:
        streams = pool.map(run, range(count))
        under_way.wait()
        meanwhile()
        return list(streams)


def idle_share(server: OwnServer) -> float:
    """Of one core, for all the server's processes together."""
    family = [server.process, *server.process.children(recursive=True)]
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(IDLE_SECONDS)
    return (sum(sum(process.cpu_times()[:2]) for process in family) - before) / IDLE_SECONDS


def main(model: str, flags: list[str]) -> None:
    with own_server(model, ["--speculative", "none", *flags]) as server:
        replicas = int(server.metric("replicas"))

        spares = 1 if "--no_keep_memory" in flags else replicas

        def settled_worlds() -> list[dict[int, psutil.Process]]:
            server.wait_for(lambda: server.metric("spare_worlds") >= spares, poll_seconds=0.2)
            return server.worlds()

        def report(name: str, kill: Callable[[], None]) -> None:
            streams = run_streams(server, replicas, kill)
            if [stream.text for stream in streams] != [stream.text for stream in clean]:
                raise EngineError(f"{name}: the text has changed.")
            pause = max(gap for stream in streams for gap in stream.gaps[1:])
            print(f"{name}: a pause of {pause:.2f} s, {pause / server.start_seconds:.0%} of the start-up")

        run_streams(server, replicas)
        ranks = len(settled_worlds()[0])
        clean = run_streams(server, replicas)
        prefill = clean[0].gaps[0]
        step = median(clean[0].gaps)
        print(f"start-up {server.start_seconds:.2f} s, prefill {prefill:.3f} s, a step {step:.3f} s")
        print(f"idle, with the spare: {idle_share(server):.1%} of a core")
        for rank in range(ranks):
            report(f"rank {rank} killed", settled_worlds()[0][rank].kill)
            if rank == 0:
                time.sleep(1)  # The next spare is launched about now.
                beside = median(gap for _ in range(3) for gap in run_streams(server, replicas)[0].gaps)
                print(f"a step while the next spare starts: {beside / step:.2f}x")

        serving, *_, spare = settled_worlds()

        def kill_twice() -> None:
            serving[0].kill()
            time.sleep(0.2)  # The spare is taking over.
            spare[0].kill()

        report("a second rank killed at once", kill_twice)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
