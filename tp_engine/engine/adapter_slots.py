"""Writes a LoRA adapter into a slot of a running rank, in place, so that its graphs stay valid."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tp_engine.checkpoints.sources import Source
from tp_engine.checkpoints.stores import RandomStore
from tp_engine.declarations.adapters import ranks_for, widened
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.weights import Role
from tp_engine.errors import EngineError
from tp_engine.kernels.ops import Matrix
from tp_engine.kv_cache.scales import fits_kv_scales
from tp_engine.messages import NEEDS_NEW_SCALES
from tp_engine.model_executor.context import Context


class WriteAdapter(NamedTuple):
    """Tells a rank to overwrite a slot that no request is using."""

    number: int  # The slot's adapter id.
    spec: ModelSpec  # The model, with the new adapter as its only one.


@torch.inference_mode()
def write_adapter(command: WriteAdapter, context: Context) -> None:
    """Fill every matrix of the slot. Those that the adapter does not change get zeros."""
    shard = context.shard
    slot = shard.adapters[command.number - 1]
    ranks = {matrix: max(ranks_for(shard.adapters, matrix).values()) for matrix in slot.matrices}
    (adapter,) = command.spec.adapters
    # Only the adapter is read, so the model's own files are not opened.
    source = Source(replace(command.spec, adapters=(widened(adapter, ranks),)), RandomStore(), RandomStore())
    scales = {id.layer: it for id in shard.caches if (it := context.kv_scales(id.layer)) is not None}
    if scales and not fits_kv_scales(source.read, shard, command.number, context.weights.vectors, scales):
        raise EngineError(NEEDS_NEW_SCALES)
    for stack in shard.weights:
        # In the stacks of routed experts, an id stands for an adapter and an expert together.
        is_by_adapter = stack.role is Role.ADAPTER and stack.sparsity.experts == 1 + len(shard.adapters)
        if is_by_adapter and command.number in stack.experts:
            planes = list(source.read(stack.of_expert(1), shard).values())
            matrix = replace(Matrix.of(stack.format, planes), is_gated=stack.is_gated)
            context.ops.pack_into(
                context.weights.matrices[stack.name], stack.experts.index(command.number), matrix
            )
