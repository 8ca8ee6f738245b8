"""Builds a rank's model runner: loads its shard of the weights, and allocates what the memory plan says."""

import torch

from tp_engine.declarations.activations import ADAPTER_WEIGHTS
from tp_engine.declarations.buffers import (
    activation_buffers,
    cache_layout,
    kv_pool,
    kv_scales_buffer,
    sampling_buffers,
    state_pool,
)
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.collectives import Collectives
from tp_engine.distributed.links import Links
from tp_engine.distributed.transports import Transport
from tp_engine.kernels.backends import Backend, make_ops
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kernels.sizes import Extents
from tp_engine.kv_cache.scales import find_kv_scales
from tp_engine.kv_cache.tensors import KVCache, StatePool
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.decoder import cos_sin_table
from tp_engine.model_executor.ranges import Ranges
from tp_engine.model_executor.weights import Read, Weights
from tp_engine.planner.plan import MemoryPlan
from tp_engine.worker.graphs import ExactGraphs, Graphs, LadderGraphs
from tp_engine.worker.model_runner import ModelRunner


def build_model_runner(
    read: Read,
    shard: Shard,
    plan: MemoryPlan,
    backend: Backend,
    transport: Transport | None = None,
    links: Links | None = None,
    embedding_peaks: torch.Tensor | None = None,
) -> ModelRunner:
    """Load a shard's weights, allocate its buffers and KV cache, and return its model runner.

    `transport` spans the shard's stage, and `links` lead to the other stages. For `embedding_peaks`, see
    `find_kv_scales`.
    """
    limits = plan.limits
    ops = make_ops(
        backend.device, backend.triton, Extents.of(shard, limits), backend.threads, backend.selection
    )
    weights = Weights(shard, read, ops, plan.offload)
    layout = activation_buffers(shard, limits) | sampling_buffers(shard, limits)
    layout |= kv_pool(shard, limits, plan.pages) | state_pool(shard, limits.state_slots)
    buffers = {name: ops.empty(shape, torch_dtype(dtype)) for name, (shape, dtype) in layout.items()}
    for buffer, size in shard.buffers.items():
        if size.has_padding:
            buffers[buffer.name].zero_()
    if shard.adapters:
        buffers[ADAPTER_WEIGHTS.name].fill_(1)
    if limits.has_kv_scales:
        for layer, scales in find_kv_scales(read, shard, limits.kv_dtype, embedding_peaks).items():
            buffers[kv_scales_buffer(layer)].copy_(scales)
    context = Context(
        shard=shard,
        ops=ops,
        weights=weights,
        cache=KVCache(
            shard.caches, cache_layout(shard, limits), limits.kv_dtype, buffers.pop("kv"), plan.host_pages
        ),
        states=StatePool(shard.states, buffers.pop("states"), plan.host_state_slots),
        buffers=buffers,
        collectives=Collectives(shard, buffers, transport, ops.enqueue, links),
        rope_tables={rope: cos_sin_table(rope, limits.max_seq_len).to(ops.device) for rope in shard.ropes},
        table_layers={},
        ranges=Ranges(ops.enqueue),
    )
    return ModelRunner(context, limits, _choose_graphs(plan, backend, transport))


def _choose_graphs(plan: MemoryPlan, backend: Backend, transport: Transport | None) -> Graphs:
    if plan.offload.layers or (transport is not None and not transport.capturable):
        return Graphs()
    if not backend.triton:
        return ExactGraphs(plan.limits)
    return Graphs() if plan.enforce_eager else LadderGraphs(plan.limits)
