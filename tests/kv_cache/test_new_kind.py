"""Layers and kinds of cache from outside the package, under the real planner, scheduler and runner."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.activations import UPDATE
from tp_engine.declarations.architecture import Architecture, Branch, LayerSpec
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision
from tp_engine.engine.leader import Leader
from tp_engine.engine.ranks import Ranks
from tp_engine.errors import InputError
from tp_engine.kernels.backends import Backend
from tp_engine.kv_cache.managers import MANAGERS, SlidingWindowManager
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.kv_cache.spec import CacheSpec, PagedEntries
from tp_engine.layers.base import BlockSpec
from tp_engine.layers.registry import BLOCKS
from tp_engine.layers.specs import MlpSpec
from tp_engine.messages import Progress, Request, RequestParams, Stats
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.worker.build import build_model_runner

HIDDEN = 16
CHUNK = 24
STRIDE = 64  # More than the default page size.
PROMPT = [(7 * position) % 50 for position in range(150)]


@dataclass(frozen=True)
class ChunkCache(CacheSpec):
    """A token reads back only to the start of its chunk of `window` tokens, as in Llama 4."""

    kind = "chunked"
    takes_small_pages = True

    def page_shapes(self, page_size):
        return ((page_size, HIDDEN),)


class ChunkManager(SlidingWindowManager):
    def first_read(self, position):
        return position - position % self.group.window


class MeanSpec(BlockSpec, frozen=True):
    """The mean of the inputs in a token's chunk, and of every earlier input that ends a stride."""

    def declare(self, scope):
        scope.cache(ChunkCache(window=CHUNK), "recent")
        scope.cache(PagedEntries(HIDDEN, dtype="float32", tokens_per_entry=STRIDE), "landmarks")


class MeanBlock:
    """Runs in plain torch, one token at a time."""

    def __init__(self, spec, context):
        self.context = context
        self.recent = context.cache.of(context.layer, "recent")
        self.landmarks = context.cache.of(context.layer, "landmarks")

    def forward(self, x, step):
        out = self.context.buffer(UPDATE)[: len(x)]
        self.context.ops.enqueue(lambda: self._run(x[:, :HIDDEN], step, out))
        return out

    def _run(self, x, step, out):
        batch = step.batches[0]
        tokens = [*zip(count(), batch.sequence_of.tolist(), batch.positions.tolist())]
        for token, sequence, position in (it for it in tokens if it[1] >= 0):
            self._entry(self.recent, step, sequence, position).copy_(x[token])
            if position % STRIDE == STRIDE - 1:
                self._entry(self.landmarks, step, sequence, position // STRIDE).copy_(x[token])
            recent = range(position - position % CHUNK, position + 1)
            read = [self._entry(self.recent, step, sequence, it) for it in recent]
            read += [
                self._entry(self.landmarks, step, sequence, it) for it in range((position + 1) // STRIDE)
            ]
            out[token] = torch.stack(read).mean(dim=0)

    @staticmethod
    def _entry(cache, step, sequence, entry):
        batch = step.batches[cache.table]
        (pages,) = cache.tensors
        index, offset = divmod(entry, pages.shape[1])
        return pages[batch.pages[batch.page_starts[sequence] + index], offset]


class UncachedSpec(BlockSpec, frozen=True):
    """The same arithmetic for a whole sequence in one step, with no cache."""

    def declare(self, scope):
        pass


class UncachedBlock(MeanBlock):
    def __init__(self, spec, context):
        self.context = context

    def _run(self, x, step, out):
        for position in range(len(x)):
            recent = x[position - position % CHUNK : position + 1]
            out[position] = torch.cat([recent, x[STRIDE - 1 : position + 1 : STRIDE]]).mean(dim=0)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(MANAGERS, "chunked", ChunkManager)
    monkeypatch.setitem(BLOCKS, MeanSpec, MeanBlock)
    monkeypatch.setitem(BLOCKS, UncachedSpec, UncachedBlock)


class Engine:
    def __init__(self, block, **options):
        layer = LayerSpec((Branch("mixer", block, "input_layernorm"), Branch("mlp", MlpSpec(32), "mlp_norm")))
        arch = Architecture("outside", 50, HIDDEN, max_positions=256, norm_eps=1e-5, layers=(layer, layer))
        spec = ModelSpec("outside", "random", Path(), arch, Precision("float32"), random_weights=True)
        options = EngineOptions(model="outside", speculative="none", **options)
        self.plan = plan = plan_memory(spec, None, options, [Device("cpu", 2**28, 2**28)])
        shard = Shard(arch, spec.precision)
        runner = build_model_runner(open_source(spec).read, shard, plan, Backend(torch.device("cpu"), False))
        alone = SimpleNamespace(send=lambda command: None, vote=lambda own: [own])
        self.scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
        self.reports = []
        self.leader = Leader(self.scheduler, Ranks(alone, runner), self.reports.append, faults=options.faults)
        self._ids = count()

    def generate(self, prompt, new):
        """Return each new token with its logprob."""
        self.reports.clear()
        params = RequestParams(temperature=0, logprobs=0)
        self.scheduler.add(
            Sequence(Request(next(self._ids), prompt, len(prompt), len(prompt) + new, params, 0))
        )
        while not self.leader.is_idle:
            self.leader.step()
        reports = [report for report in self.reports if isinstance(report, Progress) and report.tokens]
        return [(report.tokens[0], report.logprobs[0].value) for report in reports]


def test_a_new_kind_of_cache_gives_what_no_cache_gives_through_chunks_failures_and_prefix_reuse():
    uncached = Engine(UncachedSpec())
    assert (uncached.plan.pages, uncached.plan.limits.cache_groups) == (0, ())
    assert "Fits" in uncached.plan.table()
    expected = []
    for _ in range(8):
        expected += uncached.generate(PROMPT + [token for token, _ in expected], 1)

    engine = Engine(MeanSpec(), max_num_tokens=20, inject_fault=["kind=error,rank=0,rate=0.2"])
    assert engine.generate(PROMPT, 8) == expected
    assert engine.generate(PROMPT, 8) == expected
    stats = engine.scheduler.stats
    assert stats.failed_steps > 0
    assert (stats.cached_tokens, stats.pages_in_use) == (2 * STRIDE, 0)


def test_its_manager_decides_which_pages_are_freed():
    engine = Engine(MeanSpec(), max_num_tokens=20)
    engine.generate(PROMPT[:2], 2 * CHUNK)
    full, chunked = engine.plan.limits.cache_groups[0], engine.plan.limits.cache_groups[-1]
    assert (full.page_size, chunked.kind) == (STRIDE, "chunked")
    engine.scheduler.add(seq := Sequence(Request(9, PROMPT[: 2 * CHUNK], 2 * CHUNK, 99, RequestParams(), 0)))
    while seq.computed < 2 * CHUNK:
        engine.leader.step()
    assert engine.scheduler.pool.in_use == 1  # A sliding window would still hold its last tokens.


def test_pages_that_are_too_small_for_an_entry_are_refused():
    with pytest.raises(InputError, match="one entry for every 64 tokens"):
        Engine(MeanSpec(), tokens_per_block=32)
