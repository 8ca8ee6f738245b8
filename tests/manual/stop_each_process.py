"""Stops and kills each process of a two-replica server in turn: `make stop-each-process`.

Clients send requests throughout, some with schemas. Each must be answered within 15 s, with the tokens that
it had before the first signal. Then the front is suspended, which must lose no rank, and at last it is killed
while every other process is stopped, which must leave none behind. The times need a quiet machine.

Further arguments go to `serve`, such as `--tp_size 1 --pp_size 2`. `--only TEXT` picks cases by name.
"""

import argparse
import itertools
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.server.running import serving
from tests.tiny import tiny_model
from tests.worlds.processes import is_gone, keeper_of, ranks_of, shared_files, wait_until
from tp_engine.launch.launcher import RANK_MODULE

MAX_SECONDS = 15
WATCH_SECONDS = 12  # After a signal. It is longer than any process should take to be found.
CLIENTS = 4
FLAGS = "--dp_size 2 --spare_world --heartbeat_timeout 5 --no_access_log --speculative none"
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 6, "maxItems": 9}
REQUESTS = [
    {"prompt": f"{number} is", "max_tokens": 40, "temperature": 0.9, "seed": number} for number in range(12)
]


class Drill:
    """A server, and the answers that it gave while it was healthy."""

    def __init__(self, server):
        self.server = server
        self.front = psutil.Process(server.process.pid)
        self.titles = itertools.count()
        self.wait_until_whole()
        self.expected = [self.ask(number) for number in range(len(REQUESTS))]

    def ask(self, number):
        request = dict(REQUESTS[number])
        if number % 3 == 0:  # A new title each time, so that no cache answers in place of a worker.
            schema = SCHEMA | {"title": str(next(self.titles))}
            request["extra_body"] = {"structured_outputs": {"json": schema}, "ignore_eos": False}
        chunks = self.server.complete(**request, stream=True)
        return [token for chunk in chunks for token in chunk.choices[0].token_ids or ()]

    def wait_until_whole(self):
        self.server.logged("serving tiny")
        wait_until(lambda: self.health() == "ready" and self.server.metrics()["spare_worlds"] == 2)

    def health(self):
        return self.server.fetch("/health")[1]["status"]

    def children_running(self, module):
        children = []
        for child in self.front.children():
            with suppress(psutil.Error):
                if module in child.cmdline():
                    children.append(child)
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    def processes(self):
        """Every process under the front, by its role. A spare is a world that has no cache mapped."""
        worlds = self.children_running(RANK_MODULE)
        replicas = [world for world in worlds if shared_files(ranks_of(world)[0], "cache")]
        cores = ranks_of(replicas[0])[0].cpu_affinity()
        spare = next(it for it in worlds if it not in replicas and ranks_of(it)[0].cpu_affinity() == cores)
        roles = {}
        for name, world in [("a replica", replicas[0]), ("the spare", spare)]:
            ranks = ranks_of(world)
            if world not in ranks.values():
                roles[f"{name}'s mpirun"] = world
            for rank, process in sorted(ranks.items()):
                roles[f"{name}'s rank {rank}"] = process
        leaders = [ranks_of(world)[0] for world in replicas]
        roles["a grammar process"] = next(child for leader in leaders for child in leader.children())
        roles["a worker of the front"] = self.children_running("tp_engine.frontend.workers")[0]
        roles["the keeper"] = keeper_of(self.front)
        return roles

    def under_load(self, name, act, max_seconds=MAX_SECONDS):
        """Call `act` while clients send requests, and say whether all of them were answered well."""
        self.wait_until_whole()
        for number in range(len(REQUESTS)):  # This starts the helpers that an earlier case has ended.
            self.ask(number)
        is_over = threading.Event()

        def client(first):
            answers = []
            while not is_over.wait(0.05):
                number = (first + len(answers)) % len(REQUESTS)
                began_at = time.monotonic()
                is_right = self.ask(number) == self.expected[number]
                answers.append((time.monotonic() - began_at, is_right))
            return answers

        states = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, first) for first in range(CLIENTS)]
            try:
                time.sleep(0.5)
                act()
                deadline = time.monotonic() + WATCH_SECONDS
                while time.monotonic() < deadline:
                    states.append(self.health())
                    time.sleep(0.1)
            finally:
                is_over.set()
        answers = [answer for it in clients for answer in it.result()]
        slowest = max(seconds for seconds, _ in answers)
        wrong = sum(not is_right for _, is_right in answers)
        health = ", ".join(state for state, _ in itertools.groupby(states))
        details = f"{len(answers)} requests, {wrong} wrong, the slowest {slowest:.1f} s; /health: {health}"
        return report(name, not wrong and slowest <= max_seconds, details)

    def stop_spare_then_kill_rank(self):
        roles = self.processes()
        roles["the spare's rank 0"].suspend()
        roles["a replica's rank 0"].kill()

    def stop_starting_world(self):
        roles = self.processes()
        known = set(self.children_running(RANK_MODULE))
        roles["the spare's rank 0"].kill()
        wait_until(lambda: self.server.metrics()["spare_worlds"] == 1)
        roles["a replica's rank 0"].kill()
        new = wait_until(lambda: set(self.children_running(RANK_MODULE)) - known).pop()
        wait_until(lambda: ranks_of(new).get(0)).suspend()

    def suspend_front(self):
        lost = self.server.metrics()["ranks_lost_total"]
        self.front.suspend()
        time.sleep(WATCH_SECONDS)
        self.front.resume()
        time.sleep(2)
        assert self.server.metrics()["ranks_lost_total"] == lost, "the front blamed its ranks when it woke"

    def kill_front(self):
        self.wait_until_whole()
        family = self.front.children(recursive=True)
        for process in family:
            process.suspend()
        self.front.kill()
        with suppress(AssertionError):
            wait_until(lambda: all(map(is_gone, family)), MAX_SECONDS)
        left = [process for process in family if not is_gone(process)]
        for process in left:
            process.kill()
        return report("kill the front", not left, f"{len(left)} of {len(family)} stopped processes are left")


def report(name, passed, details):
    print(f"{'ok  ' if passed else 'FAIL'} {name}: {details}", flush=True)
    return passed


def cases(drill):
    """The arguments of `under_load` for each case."""
    for role, number in itertools.product(drill.processes(), [signal.SIGSTOP, signal.SIGKILL]):
        yield f"{number.name} {role}", lambda role=role, it=number: drill.processes()[role].send_signal(it)
    yield "stop the spare, then kill a rank", drill.stop_spare_then_kill_rank
    yield "stop a world that is starting", drill.stop_starting_world
    yield "suspend the front", drill.suspend_front, WATCH_SECONDS + MAX_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    args, flags = parser.parse_known_args()
    folder = Path(tempfile.mkdtemp(prefix="stop-each-process-"))
    print(f"The server's log is {folder / 'log'}", flush=True)
    with serving(tiny_model(folder / "model"), folder / "log", " ".join([FLAGS, *flags])) as server:
        drill = Drill(server)
        results = [drill.under_load(*case) for case in cases(drill) if args.only in case[0]]
        results.append(drill.kill_front())
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
