"""Choosing and using the custom all-reduces. Ranks are threads, and the GPU's calls have stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from tp_engine.declarations.buffers import ONE_SHOT_BYTES
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.distributed import custom_all_reduce, transports
from tp_engine.distributed.collectives import Collectives
from tp_engine.errors import EngineError
from tp_engine.kernels.all_reduce.gpu import OneShot
from tp_engine.kernels.gemm.interface import InputNorm

WIDTH = 4096
TWO_SHOT_BYTES = 2**20  # In place of the real size, to keep the trials short.
RANKS = 4


class Machine:
    """Four GPUs on NVLink. Each thread is a rank, and its own control plane."""

    def __init__(self, monkeypatch):
        self.links = [[int(one != other) for other in range(RANKS)] for one in range(RANKS)]
        self.fault = None  # Of the last rank.
        self.has_multicast = True
        self.local = threading.local()
        self._barrier = threading.Barrier(RANKS, timeout=60)
        self._votes = [None] * RANKS
        symmetric = Mock(empty=self._empty, rendezvous=self._rendezvous)
        monkeypatch.setattr(dist, "_symmetric_memory", symmetric, raising=False)
        monkeypatch.setattr(dist, "init_process_group", Mock())
        monkeypatch.setattr(dist, "get_process_group_ranks", lambda _: range(RANKS))
        monkeypatch.setattr(dist, "all_reduce", lambda x, group: self._add_up("NCCL", x))
        monkeypatch.setattr(transports, "_rendezvous", Mock())
        monkeypatch.setattr(OneShot, "compile", lambda *_: self._raise_if("no compiler"))
        monkeypatch.setattr(OneShot, "all_reduce", lambda _, x: self._add_up("one shot", x))
        monkeypatch.setattr(OneShot, "all_reduce_and_norm", self._add_up_and_norm)
        monkeypatch.setattr(custom_all_reduce, "TWO_SHOT_BYTES", TWO_SHOT_BYTES)
        monkeypatch.setattr(type(dist.group), "WORLD", SimpleNamespace(group_name="world"))
        for name, operator in custom_all_reduce.OPERATORS.items():
            stand_in = self._operator(name, getattr(torch.ops.symm_mem, operator).default._schema)
            monkeypatch.setattr(torch.ops.symm_mem, operator, stand_in)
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
            line = transport.try_one_shot(self, device, torch.bfloat16, WIDTH)
            self.local.paths.clear()
            return line, work(transport)

        with ThreadPoolExecutor(RANKS) as threads:
            return list(threads.map(run_rank, range(RANKS)))

    def sum_ones(self, transport, shape=(1, 8), dtype=torch.bfloat16):
        x = torch.ones(shape, dtype=dtype)
        transport.all_reduce(x)()
        assert (x == RANKS).all()
        return self.local.paths[-1]

    def small_and_large(self, transport):
        return self.sum_ones(transport), self.sum_ones(transport, (64, WIDTH))

    def _has(self, fault):
        return self.fault == fault and self.rank == RANKS - 1

    def _raise_if(self, fault):
        if self._has(fault):
            raise RuntimeError(f"{fault}\nException raised from somewhere")

    def _empty(self, size, dtype, device):
        self._raise_if("no memory")
        return torch.empty(size, dtype=dtype)

    def _rendezvous(self, buffer, group):
        buffers = self.agree(buffer)
        return SimpleNamespace(
            rank=self.rank,
            world_size=RANKS,
            multicast_ptr=int(self.has_multicast),
            get_buffer=lambda rank, sizes, dtype: buffers[rank],
        )

    def _operator(self, name, schema):
        """It takes what the installed torch's operator takes, which works in place."""
        assert [argument.name for argument in schema.arguments] == ["input", "reduce_op", "group_name"]
        assert schema.is_mutable

        def operator(part, reduce_op, group_name):
            assert (reduce_op, group_name) == ("sum", "world")
            if self.fault == f"no {name}":
                raise RuntimeError("it is not supported")
            self._add_up(name, part)

        return operator

    def _add_up(self, path, x):
        paths, parts = zip(*self.agree((path, x.clone())), strict=True)
        assert set(paths) == {path}
        self.local.paths.append(path)
        x.copy_(sum(parts[1:] if self._has(f"wrong {path}") else parts))

    def _add_up_and_norm(self, norm, out):
        self._add_up("one shot", norm.update)
        norm.residual.add_(norm.update)
        normed = torch.rms_norm(norm.residual.float(), norm.weight.shape, norm.weight, norm.eps)
        out.copy_(normed * (1.02 if self._has("wrong norm") else 1))


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    return Machine(monkeypatch)


def test_each_sum_takes_the_all_reduce_for_its_size_and_type(machine):
    sums = {
        ((32, WIDTH), torch.bfloat16): "one shot",
        ((1, 3), torch.float16): "one shot",
        ((33, WIDTH), torch.bfloat16): "multimem",
        ((100, 2), torch.float32): "multimem",
        ((129, WIDTH), torch.bfloat16): "NCCL",
        ((101, 1), torch.bfloat16): "NCCL",
        ((33, WIDTH), torch.float16): "NCCL",
    }
    for line, paths in machine.run(lambda transport: [machine.sum_ones(transport, *each) for each in sums]):
        assert "256 KiB take one shot" in line and "1 MiB take multimem" in line
        assert paths == list(sums.values())


@pytest.mark.parametrize(
    ("fault", "reason", "paths"),
    [
        ("wrong one shot", "one shot: its sums differ from NCCL's (rank 3)", ("multimem", "multimem")),
        ("wrong norm", "one shot: its RMSNorm differs from torch's (rank 3)", ("multimem", "multimem")),
        ("no compiler", "one shot: no compiler (rank 3)", ("multimem", "multimem")),
        ("wrong multimem", "multimem: its sums differ from NCCL's (rank 3)", ("one shot", "two-shot")),
        ("no multimem", "multimem: it is not supported (rank 0)", ("one shot", "two-shot")),
        ("no multicast", "MiB take two-shot", ("one shot", "two-shot")),
        ("no two-shot", "two-shot: it is not supported (rank 0)", ("one shot", "NCCL")),
        ("no memory", "use NCCL, and never one shot: no memory (rank 3)", ("NCCL", "NCCL")),
        ("no link", "torch finds no NVLink between some of the GPUs (rank 0)", ("NCCL", "NCCL")),
    ],
)
def test_any_ranks_trouble_moves_all_to_the_next_and_the_log_says_why(machine, fault, reason, paths):
    machine.fault = fault
    machine.has_multicast = fault not in ("no multicast", "no two-shot")
    if fault == "no link":
        machine.links[2][1] = 0
    ((line, taken),) = set(machine.run(machine.small_and_large))
    assert reason in line and taken == paths


def test_a_trial_that_never_ends_stops_the_start_and_names_the_way_out(machine, monkeypatch):
    machine.fault = "hang"
    monkeypatch.setattr("tp_engine.distributed.custom_all_reduce.TRIAL_SECONDS", 0)
    with pytest.raises(EngineError, match="--disable_custom_all_reduce"):
        machine.run(machine.sum_ones)


def test_a_failed_rank_drains_by_the_paths_that_its_peers_take(machine):
    def step(transport):
        buffers = {"small": torch.ones(2, 8), "large": torch.ones(2, ONE_SHOT_BYTES // 4)}
        shard = Mock(tp_size=RANKS, widest_vocab=1)
        collectives = Collectives(shard, buffers, transport, enqueue=lambda call: call())
        names = ["small", "large", "small"]
        collectives.begin([Collective(Exchange.ALL_REDUCE, name) for name in names], tokens=2)
        collectives.run("small")
        if machine.rank != 1:
            collectives.run("large")
            norm = InputNorm(buffers["small"], torch.ones(8), 1e-5, torch.zeros(2, 8))
            collectives.run_with_norm("small", norm, torch.empty(2, 8))
        collectives.drain()
        return machine.local.paths, collectives.entered

    assert [result for _, result in machine.run(step)] == [(["one shot", "multimem", "one shot"], 3)] * RANKS
