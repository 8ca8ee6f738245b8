"""A server that loses a rank every minute: python -m tests.manual.soak [MINUTES] [SEED] [FLAGS OF SERVE]

Two replicas of two ranks serve a tiny model with experts and adapters, under a light load of streams. Some
have grammars, and some clients leave. Every answer must be the one from before the first kill. At the end
the front itself is killed.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import psutil
import torch

from tests.tiny import FAMILIES, tiny_model
from tests.worlds.processes import is_gone, keeper_of, shared_files, wait_until
from tp_engine.benchmarks.adapters import write_random_adapter
from tp_engine.benchmarks.own_server import own_server
from tp_engine.benchmarks.recovery import idle_share
from tp_engine.checkpoints.resolve import resolve_model

ADAPTERS = ("first", "second")
GRAMMARS = [
    {"regex": "[a-z]{40,80}"},
    {"json": {"type": "array", "items": {"type": "integer"}, "minItems": 6, "maxItems": 9}},
    {"choice": ["the first of them", "the second of them"]},
]
FLAGS = (
    "--device cpu --tp_size 2 --dp_size 2 --served_model_name tiny --no_access_log "
    "--tokens_per_block 4 --max_batch_size 4 --max_num_tokens 64 --max_tokens_in_paged_kvcache 1024"
)
BUSY_SHARE = 0.15  # Of the time.
ALLOWED_GROWTH = 8 * 2**20  # Of the front. All the processes together are allowed four times as much.
MAX_IDLE_SHARE = 0.05


class Usage(NamedTuple):
    """Of a server at rest, with its spare ready."""

    front_bytes: int
    all_bytes: int
    descriptors: int
    processes: int


def make_requests(random):
    stems = [random.choices(range(3, 250), k=length) for length in (0, 17, 60)]
    requests = []
    for index in range(48):
        request = {
            "model": random.choice(["tiny", *ADAPTERS]),
            "prompt": random.choice(stems) + random.choices(range(3, 250), k=random.randint(1, 40)),
            "max_tokens": random.randint(40, 120),
        }
        if index % 4 == 0:
            request["structured_outputs"] = GRAMMARS[index % len(GRAMMARS)]
        if index % 5 == 0:
            request |= {"temperature": 0.9, "seed": index}
        requests.append(request)
    return requests


class Soak:
    def __init__(self, server, random):
        self.server = server
        self.random = random
        self.counts = Counter()
        self.requests = make_requests(random)
        with ThreadPoolExecutor(8) as pool:
            self.answers = list(pool.map(lambda it: "".join(server.stream(**it)), self.requests))

    def ask(self, pick, leaves_after, on_first_piece):
        pieces = []
        stream = self.server.stream(**self.requests[pick])
        for piece in stream:
            with suppress(IndexError):
                on_first_piece.pop()()
            pieces.append(piece)
            if len(pieces) == leaves_after:
                stream.close()
                assert self.answers[pick].startswith("".join(pieces)), pick
                return "left"
        assert "".join(pieces) == self.answers[pick], pick
        return "answered"

    def wave(self, size, meanwhile=()):
        picks = self.random.choices(range(len(self.requests)), k=size)
        departures = [self.random.randint(1, 20) if self.random.random() < 0.2 else None for _ in picks]
        on_first_piece = [list(meanwhile)] * size
        with ThreadPoolExecutor(size) as pool:
            self.counts.update(pool.map(self.ask, picks, departures, on_first_piece))

    def round(self, seconds):
        """A kill in the midst of streams, and then a paced load."""
        end = time.monotonic() + seconds
        self.wave(24, meanwhile=[self.choose_kill()])
        while (began := time.monotonic()) < end:
            self.wave(self.random.randint(1, 16))
            now = time.monotonic()
            time.sleep(max(0, min((now - began) * (1 / BUSY_SHARE - 1), end - now)))

    def choose_kill(self):
        worlds = self.server.worlds()
        serving = [world for world in worlds if shared_files(world[0], "cache")]
        spare = self.random.choice([world for world in worlds if world not in serving])
        rank = self.random.choice(list(self.random.choice(serving).values()))
        victims = {
            "a rank": [rank],
            "a rank of each replica": [world[0] for world in serving],
            "a rank, and then the spare": [rank, spare[max(spare)]],
            "the keeper, and then a rank": [keeper_of(self.server.process), rank],
            "mpirun": [rank.parent()],
        }
        (name,) = self.random.choices(list(victims), weights=[5, 1, 1, 1, 1])
        self.counts[f"killed {name}"] += 1

        def kill():
            for victim in victims[name]:
                victim.kill()
                time.sleep(self.random.uniform(0, 0.2))

        return kill

    def usage(self):
        server = self.server

        def is_at_rest():
            busy = server.metric("open_sequences") + server.metric("pages_in_use")
            return (
                not busy
                and server.metric("spare_worlds") == server.metric("replicas")
                and server.state() == "ready"
            )

        server.wait_for(is_at_rest, poll_seconds=0.2)
        time.sleep(1)
        family = [server.process, *server.process.children(recursive=True)]
        private = [info.rss - info.shared for info in map(psutil.Process.memory_info, family)]
        return Usage(private[0], sum(private), server.process.num_fds(), len(family))


def growth(history):
    """From the second quarter to the last. The first is for warming up."""
    quarter = max(1, len(history) // 4)
    early = history[quarter : 2 * quarter]
    late = history[-quarter:]
    return Usage(*(np.median(late, axis=0) - np.median(early, axis=0)).astype(int).tolist())


def shared_memory_of(processes):
    return {Path(it.path) for process in processes for it in process.memory_maps() if "/dev/shm/" in it.path}


def main(folder, args, flags):
    model = tiny_model(folder / "model", **FAMILIES["qwen3_moe"])
    arch = resolve_model(str(model)).arch
    adapters = [f"{name}={write_random_adapter(folder / name, arch)}" for name in ADAPTERS]
    with own_server(str(model), [*FLAGS.split(), "--lora_modules", *adapters, *flags]) as server:
        soak = Soak(server, Random(args.seed))
        soak.usage()
        history = []
        end = time.monotonic() + 60 * args.minutes
        while time.monotonic() < end:
            soak.round(args.kill_every - 1)
            history.append(soak.usage())
            print(time.strftime("%X"), history[-1], json.dumps(soak.counts), flush=True)

        grown = growth(history)
        idle = idle_share(server)
        lost = server.metric("ranks_lost_total")
        print(f"ranks lost: {lost:.0f}; growth: {grown}; idle: {idle:.1%} of a core", flush=True)
        assert lost >= len(history)
        family = server.process.children(recursive=True)
        shared = shared_memory_of(family)
        server.process.kill()
        wait_until(lambda: all(map(is_gone, family)), seconds=30)
        assert not any(path.exists() for path in shared)
    assert grown.front_bytes < ALLOWED_GROWTH and grown.all_bytes < 4 * ALLOWED_GROWTH
    assert grown.descriptors <= 0 and grown.processes <= 0
    assert idle < MAX_IDLE_SHARE
    print("No request lost, no answer changed, no growth, little use when idle, and no process left.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("minutes", nargs="?", type=float, default=30)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("--kill_every", type=float, default=60, metavar="SECONDS")
    arguments, serve_flags = parser.parse_known_args()
    torch.manual_seed(arguments.seed)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), arguments, serve_flags)
