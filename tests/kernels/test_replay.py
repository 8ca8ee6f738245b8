"""Captured forwards, and what else only a real GPU can show."""

import contextlib
import weakref
from dataclasses import replace

import pytest
import torch

from tp_engine.kernels.attention.cases import Layer, Span

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_only_its_replay_keeps_a_graph_alive(triton_cases, monkeypatch):
    """A graph that outlived its model runner would hang NCCL's shutdown."""

    class Graph:
        def replay(self):
            return self

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    ops = triton_cases.start()
    ops.device = torch.device("cuda")
    replay = ops.capture(int)
    graph = weakref.ref(replay())
    del replay
    assert graph() is None


def test_a_replay_follows_new_contents_and_equals_an_eager_run(cases):
    """Captured with eight sequences that share a prefix, and replayed with five and padding."""
    case = cases.attention(Layer(heads=2, kv_heads=1), [Span(70, 1), *[Span(70, 1, shared=64)] * 7])
    ops = case.ops
    batch = case.batch

    def forward():
        ops.prepare(batch, case.attention)
        case.run()

    forward()
    replay = ops.capture(forward)
    batch.query_starts.clamp_(max=5)
    batch.context_lens[5:] = 0
    batch.sequence_of[5:] = -1
    batch.slots[5:] = -1
    batch.positions[5:] = 0
    batch.context_lens[1] = 40
    batch.positions[1] = 39
    forward()
    eager = case.out[:5].clone()
    case.out.fill_(torch.nan)
    replay()
    assert torch.equal(case.out[:5], eager)


@needs_gpu
@pytest.mark.parametrize("format", ["float16", "int4", "fp8"])
@pytest.mark.parametrize("tokens", [1, 8, 128])
def test_every_matmul_regime_replays_without_allocating(triton_cases, format, tokens):
    case = triton_cases.linear(format, tokens, 1024, 2048, "silu", bias=True)
    case.run()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    case.run()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    replay = case.ops.capture(case.run)
    case.out.fill_(torch.nan)
    assert replace(case, run=replay).error() <= case.tolerance


@needs_gpu
def test_embed_reads_a_table_in_pinned_host_memory(triton_cases):
    ops = triton_cases.start(tokens=2)
    _, table = triton_cases.matrix("float16", 9, 64)
    out = triton_cases.blank(2, 64)
    pinned = replace(table, data=table.data.cpu().pin_memory())
    ops.embed(triton_cases.integers([8, 3]), pinned, 0, 1.0, out)
    assert torch.equal(out, table.data[[8, 3]])
