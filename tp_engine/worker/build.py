"""Builds a rank's model runner: loads its shard of the weights, and allocates what the memory plan says."""

from functools import partial

import torch

from tp_engine.declarations.activations import ADAPTER_WEIGHTS
from tp_engine.declarations.buffers import (
    activation_buffers,
    cache_layout,
    kv_pool,
    kv_scales_buffer,
    sampling_buffers,
    state_pool,
    vision_buffers,
)
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.collectives import Collectives
from tp_engine.distributed.links import Links
from tp_engine.distributed.transports import Transport
from tp_engine.keeper.arenas import CacheArena, WeightArena
from tp_engine.kernels.backends import Backend, make_ops
from tp_engine.kernels.ops import Ops, torch_dtype
from tp_engine.kernels.sizes import Extents
from tp_engine.kv_cache.scales import find_kv_scales
from tp_engine.kv_cache.tensors import Empty, KVCache, StatePool
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.decoder import cos_sin_table
from tp_engine.model_executor.drafter import build_drafter
from tp_engine.model_executor.ranges import Ranges
from tp_engine.model_executor.weights import PackedWeights, Read, Weights, pack_weights
from tp_engine.planner.plan import MemoryPlan
from tp_engine.quantization.formats import Layout
from tp_engine.worker.graphs import ExactGraphs, Graphs, LadderGraphs
from tp_engine.worker.model_runner import ModelRunner


def load_weights(
    read: Read,
    shard: Shard,
    plan: MemoryPlan,
    backend: Backend,
    embedding_peaks: torch.Tensor | None = None,
    arena: WeightArena | None = None,
) -> PackedWeights:
    """Take from the files all that a shard needs, into the `arena` if there is one.

    For `embedding_peaks`, see `find_kv_scales`.
    """
    limits = plan.limits
    ops = _make_ops(shard, plan, backend, arena.empty if arena else None)
    weights = pack_weights(shard, read, ops, plan.offload, arena)
    if limits.has_kv_scales:
        weights.kv_scales.update(find_kv_scales(read, shard, limits.kv_dtype, embedding_peaks))
    return weights


def build_model_runner(
    weights: PackedWeights | Read,
    shard: Shard,
    plan: MemoryPlan,
    backend: Backend,
    transport: Transport | None = None,
    links: Links | None = None,
    *,
    pools: CacheArena | None = None,
    draft_model: Context | None = None,
) -> ModelRunner:
    """Build a shard's context with `build_context`, and return its model runner.

    `draft_model` is the context of a draft model, on the rank that runs one.
    """
    context = build_context(weights, shard, plan, backend, transport, links, pools=pools)
    graphs = _choose_graphs(plan, backend, transport)
    return ModelRunner(context, plan.limits, graphs, build_drafter(context, draft_model))


def build_context(
    weights: PackedWeights | Read,
    shard: Shard,
    plan: MemoryPlan,
    backend: Backend,
    transport: Transport | None = None,
    links: Links | None = None,
    *,
    pools: CacheArena | None = None,
) -> Context:
    """Allocate a shard's buffers and caches, and return them with its weights and kernels.

    `weights` are those of `load_weights`, or a reader from which to load them. `transport` spans the shard's
    stage, and `links` lead to the other stages. With `pools`, the caches outlive the rank.
    """
    limits = plan.limits
    if not isinstance(weights, PackedWeights):
        weights = load_weights(weights, shard, plan, backend)
    ops = _make_ops(shard, plan, backend)
    buffers = _allocate(activation_buffers(shard, limits) | sampling_buffers(shard, limits), ops.empty)
    buffers |= _allocate(vision_buffers(shard, limits), ops.empty)
    caches = _allocate(
        kv_pool(shard, limits, plan.pages) | state_pool(shard, limits.state_slots),
        pools.empty if pools else ops.empty,
    )
    on_host = partial(pools.empty, on_host=True) if pools else None
    for buffer, size in shard.buffers.items():
        if size.has_padding:
            buffers[buffer.name].zero_()
    if shard.adapters:
        buffers[ADAPTER_WEIGHTS.name].fill_(1)
    for layer, scales in weights.kv_scales.items():
        buffers[kv_scales_buffer(layer)].copy_(scales)
    return Context(
        shard=shard,
        ops=ops,
        weights=Weights(shard, weights, ops),
        cache=KVCache(
            shard.caches, cache_layout(shard, limits), limits.kv_dtype, caches["kv"], plan.host_pages, on_host
        ),
        states=StatePool(shard.states, caches["states"], plan.host_state_slots, on_host),
        buffers=buffers,
        collectives=Collectives(shard, buffers, transport, ops.enqueue, links),
        rope_tables={rope: cos_sin_table(rope, limits.max_seq_len).to(ops.device) for rope in shard.ropes},
        table_layers={},
        ranges=Ranges(ops.enqueue),
    )


def _make_ops(shard: Shard, plan: MemoryPlan, backend: Backend, weight_memory: Empty | None = None) -> Ops:
    extents = Extents.of(shard, plan.limits)
    return make_ops(
        backend.device, backend.triton, extents, backend.threads, backend.selection, weight_memory
    )


def _allocate(layout: Layout, empty: Empty) -> dict[str, torch.Tensor]:
    return {name: empty(shape, torch_dtype(dtype)) for name, (shape, dtype) in layout.items()}


def _choose_graphs(plan: MemoryPlan, backend: Backend, transport: Transport | None) -> Graphs:
    if plan.offload.layers or (transport is not None and not transport.capturable):
        return Graphs()
    if not backend.triton:
        return ExactGraphs(plan.limits)
    return Graphs() if plan.enforce_eager else LadderGraphs(plan.limits)
