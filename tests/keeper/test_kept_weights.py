"""Packed weights come back from the keeper's memory as they were, and take the room that the plan says."""

import gc
import weakref

import pytest
import torch

from tests.tiny import FAMILIES, tiny_config
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.keeper.arenas import ALIGNMENT, WeightArena
from tp_engine.kernels.backends import Backend
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.worker import build

CPU = torch.device("cpu")


def tensors_of(matrix):
    return {name: it for name, it in vars(matrix).items() if isinstance(it, torch.Tensor)}


def check_round_trip(folder, family, quantization, kernels):
    tiny_config(**FAMILIES[family]).save_pretrained(folder)
    spec = resolve_model(str(folder), dtype="float16", quantization=quantization, random_weights=True)
    options = EngineOptions(model="tiny", max_seq_len=64, max_num_tokens=8, kernels=kernels)
    plan = plan_memory(spec, None, options, [Device("cpu", 2**34, 2**34)])
    planned = plan.ranks[0].terms["weights"]
    arena = WeightArena(CPU, planned)
    shard = Shard(spec.arch, spec.precision)
    loaded = build.load_weights(
        open_source(spec).read, shard, plan, Backend(CPU, kernels == "triton"), None, arena
    )
    restored = WeightArena(CPU).restore(arena.save(loaded), arena.descriptors)

    count = 0
    for name, matrix in loaded.matrices.items():
        other = restored.matrices[name]
        assert (type(other), other.format, other.rows) == (type(matrix), matrix.format, matrix.rows)
        for field, tensor in tensors_of(matrix).items():
            assert arena.keep(tensor) is tensor
            assert torch.equal(*(it.flatten().view(torch.uint8) for it in (tensor, getattr(other, field))))
            count += 1
    for group in ("vectors", "kv_scales"):
        torch.testing.assert_close(getattr(restored, group), getattr(loaded, group), rtol=0, atol=0)
    ((region, used),) = arena._next.values()
    assert region == 0 and used <= planned + count * ALIGNMENT


@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize(("family", "quantization"), [("deepseek_v3", None), ("qwen2_moe", "int4")])
def test_restored_weights_equal_the_loaded_ones(tmp_path, monkeypatch, family, quantization, kernels):
    back_ends = []

    def make_ops(*arguments, real=build.make_ops):
        back_ends.append(weakref.ref(ops := real(*arguments)))
        return ops

    monkeypatch.setattr(build, "make_ops", make_ops)
    gc.disable()  # As in a rank that loads.
    try:
        check_round_trip(tmp_path, family, quantization, kernels)
        assert [ops() for ops in back_ends] == [None]  # The plan does not count the packer's workspace.
    finally:
        gc.enable()
