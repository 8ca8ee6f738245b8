"""Choosing and using the one-shot all-reduce. Ranks are threads, and torch's calls have stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from tp_engine.declarations.buffers import ONE_SHOT_BYTES
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.distributed import transports
from tp_engine.distributed.collectives import Collectives
from tp_engine.distributed.one_shot import OneShot
from tp_engine.errors import EngineError

RANKS = 3


class Machine:
    """Three GPUs on NVLink. Each thread is a rank, and its own control plane."""

    def __init__(self, monkeypatch):
        self.links = [[int(one != other) for other in range(RANKS)] for one in range(RANKS)]
        self.fault = None  # Of the last rank.
        self.local = threading.local()
        self._barrier = threading.Barrier(RANKS, timeout=60)
        self._votes = [None] * RANKS
        symmetric = Mock(empty=self._empty)
        monkeypatch.setattr(dist, "_symmetric_memory", symmetric, raising=False)
        monkeypatch.setattr(dist, "init_process_group", Mock())
        monkeypatch.setattr(dist, "get_process_group_ranks", lambda _: range(RANKS))
        monkeypatch.setattr(dist, "all_reduce", lambda x, group: self._add_up("NCCL", x, x))
        monkeypatch.setattr(transports, "_rendezvous", Mock())
        monkeypatch.setattr(OneShot, "add_up", lambda _, part, out: self._add_up("one shot", part, out))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Mock(query=lambda: self.fault != "hang"))
        connectivity = SimpleNamespace(matrix=self.links)
        monkeypatch.setattr(torch._C._distributed_c10d, "_detect_dma_connectivity", lambda *_: connectivity)

    @property
    def rank(self):
        return self.local.rank

    def agree(self, value):
        self._votes[self.rank] = value
        self._barrier.wait()
        votes = list(self._votes)
        self._barrier.wait()
        return votes

    def run(self, work):
        """Each rank's line for the log, and what `work` returns there."""

        def run_rank(rank):
            self.local.rank = rank
            self.local.paths = []
            device = torch.device("cpu", rank)
            transport = transports.TorchTransport(Mock(allgather=lambda host: [host, "another"]), device)
            line = transport.try_one_shot(self, device)
            self.local.paths.clear()
            return line, work(transport)

        with ThreadPoolExecutor(RANKS) as threads:
            return list(threads.map(run_rank, range(RANKS)))

    def sum_ones(self, transport, count=8, dtype=torch.bfloat16):
        x = torch.ones(count, dtype=dtype)
        transport.all_reduce(x)()
        assert (x == RANKS).all()
        return self.local.paths[-1]

    def _has(self, fault):
        return self.fault == fault and self.rank == RANKS - 1

    def _empty(self, size, dtype, device):
        if self._has("no memory"):
            raise RuntimeError("CUDA driver error: out of memory\nException raised from alloc")
        return torch.empty(size, dtype=dtype)

    def _add_up(self, path, part, out):
        paths, parts = zip(*self.agree((path, part.clone())), strict=True)
        assert set(paths) == {path}
        self.local.paths.append(path)
        out.copy_(sum(parts[1:] if path == "one shot" and self._has("wrong sums") else parts))


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    return Machine(monkeypatch)


def test_small_sums_of_the_kernels_types_take_one_shot_and_the_rest_nccl(machine):
    most = ONE_SHOT_BYTES // 2
    sums = [(most, torch.bfloat16), (1, torch.float32), (most + 2, torch.bfloat16), (3, torch.bfloat16)]
    sums.append((8, torch.float16))
    for line, paths in machine.run(lambda transport: [machine.sum_ones(transport, *each) for each in sums]):
        assert "256 KiB take one shot" in line
        assert paths == ["one shot"] * 2 + ["NCCL"] * 3


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong sums", "its sums differ from NCCL's (rank 2)"),
        ("no memory", "CUDA driver error: out of memory (rank 2)"),
        ("no link", "torch finds no NVLink between some of the GPUs (rank 0)"),
    ],
)
def test_one_ranks_trouble_keeps_all_on_nccl_and_the_log_says_why(machine, fault, reason):
    machine.fault = fault
    if fault == "no link":
        machine.links[2][1] = 0
    line = f"all-reduces use NCCL, and never one shot: {reason}"
    assert machine.run(machine.sum_ones) == [(line, "NCCL")] * RANKS


def test_a_trial_that_never_ends_stops_the_start_and_names_the_way_out(machine, monkeypatch):
    machine.fault = "hang"
    monkeypatch.setattr("tp_engine.distributed.one_shot.TRIAL_SECONDS", 0)
    with pytest.raises(EngineError, match="--disable_custom_all_reduce"):
        machine.run(machine.sum_ones)


def test_a_failed_rank_drains_by_the_paths_that_its_peers_take(machine):
    def step(transport):
        buffers = {"small": torch.ones(2, 8), "large": torch.ones(2, ONE_SHOT_BYTES // 4)}
        shard = Mock(tp_size=RANKS, widest_vocab=1)
        collectives = Collectives(shard, buffers, transport, enqueue=lambda call: call())
        names = ["small", "large", "small"]
        collectives.begin([Collective(Exchange.ALL_REDUCE, name) for name in names], tokens=2)
        for name in names[: 1 if machine.rank == 1 else None]:
            collectives.run(name)
        collectives.drain()
        return machine.local.paths, collectives.entered

    assert [result for _, result in machine.run(step)] == [(["one shot", "NCCL", "one shot"], 3)] * RANKS
