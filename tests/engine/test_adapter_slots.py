"""An adapter that is written into a slot of a rank whose KV cache has scales, in this process."""

from dataclasses import replace

import peft
import pytest
import torch

from tests.checkpoints.reference import load_reference
from tests.tiny import FAMILIES, tiny_model
from tp_engine.checkpoints.hf.adapters import read_adapter
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role
from tp_engine.engine.adapter_slots import WriteAdapter, write_adapter
from tp_engine.errors import EngineError
from tp_engine.frontend.admin.adapter_slots import with_room_for, with_written
from tp_engine.kernels.backends import Backend
from tp_engine.messages import NEEDS_NEW_SCALES
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.worker.build import build_context


def context_of(spec):
    options = EngineOptions(model=spec.name, max_num_tokens=32, max_tokens_in_paged_kvcache=512)
    plan = plan_memory(spec, None, options, [Device("cpu", 2**40, 2**40)])
    assert plan.limits.has_kv_scales
    shard = Shard(spec.arch, spec.precision, adapters=spec.adapters)
    return build_context(open_source(spec).read, shard, plan, Backend(torch.device("cpu"), False, 1))


@pytest.mark.parametrize(("family", "module"), [("llama", "k_proj"), ("deepseek_v3", "kv_a_proj_with_mqa")])
def test_a_slot_takes_an_adapter_unless_it_could_overflow_the_cache(tmp_path, family, module):
    spec = resolve_model(str(tiny_model(tmp_path, **FAMILIES[family])), dtype="bfloat16")
    spec = replace(spec, arch=spec.arch.with_expert_split(None, 1))

    def adapter(name, **settings):
        torch.manual_seed(len(name))
        config = peft.LoraConfig(init_lora_weights=False, **settings)
        peft.get_peft_model(load_reference(tmp_path), config).save_pretrained(tmp_path / name)
        return read_adapter(name, tmp_path / name, spec)

    slots, _ = with_room_for(spec, adapter("first", r=8, target_modules=[module, "o_proj"]), [], True)
    small = adapter("smaller", r=3, lora_alpha=3, target_modules=[module])
    huge = adapter("huge", r=3, lora_alpha=3000, target_modules=[module])
    running = context_of(slots)
    write_adapter(WriteAdapter(2, replace(spec, adapters=(small,))), running)
    with pytest.raises(EngineError, match=NEEDS_NEW_SCALES):
        write_adapter(WriteAdapter(1, replace(spec, adapters=(huge,))), running)

    fresh = context_of(with_written(slots, {2: small}))
    for stack in (it.name for it in fresh.shard.weights if it.role is Role.ADAPTER):
        for name, tensor in vars(fresh.weights.matrices[stack]).items():
            if isinstance(tensor, torch.Tensor):
                assert getattr(running.weights.matrices[stack], name).equal(tensor), (stack, name)
