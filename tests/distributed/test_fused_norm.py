"""The residual stream takes over a block's last all-reduce, and fuses it with the next RMSNorm."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.tiny import FAMILIES, tiny_config
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.transports import TorchTransport
from tp_engine.kernels.backends import Backend
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.messages import Request, RequestParams, Stats
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.worker.build import build_model_runner

TOKENS = 5


class Peer(TorchTransport):
    """A peer whose part is always a half, so a sum that is skipped, repeated or late changes the result."""

    def __init__(self, fuses):
        self.calls = []
        self.custom = SimpleNamespace(one_shot=self) if fuses else None

    def takes(self, x):
        return True

    def all_reduce(self, x):
        return lambda: (self.calls.append("plain"), x.add_(0.5))

    def all_reduce_and_norm(self, norm, out):
        self.calls.append("fused")
        norm.residual.add_(norm.update.add_(0.5))
        out.copy_(torch.rms_norm(norm.residual, norm.weight.shape, norm.weight, norm.eps))

    def broadcast(self, x):
        return int

    def all_gather(self, x, out):
        return lambda: out.copy_(x)


def final_states(spec, plan, peer):
    shard = Shard(spec.arch, spec.precision, tp_size=2)
    runner = build_model_runner(
        open_source(spec).read, shard, plan, Backend(torch.device("cpu"), False), peer
    )
    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    scheduler.add(
        Sequence(Request(0, list(range(3, 3 + TOKENS)), TOKENS, 1, RequestParams(temperature=0), 0))
    )
    step = scheduler.plan(TOKENS)
    runner.launch(step.plan, step.sampling)
    runner.collect()
    return runner.decoder.states(TOKENS).clone()


# Between them these have every kind of block, output norms, and scaled residuals and layers.
@pytest.mark.parametrize(
    ("name", "fuses"),
    [
        ("llama", True),
        ("qwen3_next", True),
        ("deepseek_v3", True),
        ("nemotron_h", True),
        ("gemma4", False),
        ("olmo2", False),
        ("granitemoe", False),
    ],
)
def test_fusing_changes_neither_the_states_nor_the_number_of_all_reduces(tmp_path, name, fuses):
    config = tiny_config(**{"family": name} | FAMILIES[name])
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    spec = resolve_model(str(tmp_path), random_weights=True, dtype="float32")
    options = EngineOptions(
        model=name, max_num_tokens=8, max_batch_size=1, max_seq_len=32, speculative="none"
    )
    plan = plan_memory(spec, None, options, [Device("cpu", 2**30, 2**30)] * 2)
    plain, fused = Peer(fuses=False), Peer(fuses=True)
    torch.testing.assert_close(
        final_states(spec, plan, fused), final_states(spec, plan, plain), rtol=1e-4, atol=1e-4
    )
    assert len(fused.calls) == len(plain.calls)
    # Only the embedding's all-reduce, and those within a block, are left alone.
    expected = sum(len(layer.branches) for layer in spec.arch.layers) if fuses else 0
    assert fused.calls.count("fused") == expected
