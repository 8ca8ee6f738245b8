"""The bytes that one rank needs, term by term."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial

from tp_engine.declarations import buffers
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.offload import SLOT_ALIGNMENT, STAGING_SLOTS, Offload
from tp_engine.declarations.shapes import draft_ladders, graph_ladder, head_ladder
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role, Weight
from tp_engine.kernels.implementations import reference_workspace_bytes
from tp_engine.kernels.runtime.cpu import workspace as cpu
from tp_engine.kernels.runtime.gpu import workspace as gpu
from tp_engine.kernels.sizes import Extents
from tp_engine.quantization.formats import total_bytes

MIB = 2**20
# Allowances for what is not a tensor on a GPU.
CUDA_RESERVE = 640 * MIB  # The context, loaded kernels, cuBLAS's workspace and the allocator's rounding.
NCCL_ESTIMATE = 672 * MIB  # For a plan that is made with no communicator to measure.
# Likewise for the custom all-reduces' buffer, rounded up to the pages that the driver shares between GPUs.
ONE_SHOT_ESTIMATE = 10 * MIB
CAPTURE_RESERVE = 64 * MIB  # Graphs are captured on a stream of their own, which cuBLAS needs workspaces for.
GRAPH_BYTES_A_LAYER = MIB // 8  # The driver's record of a layer's launches, in one graph.


@dataclass(frozen=True)
class Device:
    """One rank's share of a device: its memory in bytes, and its threads."""

    kind: str  # cuda or cpu
    total: int
    free: int
    threads: int = 1
    collectives: int | None = None  # The bytes of `free` that the communicator was measured to take.
    uses_reference: bool = False  # The start-up check has left some operation to plain torch.


class Footprint:
    """Adds up one rank's declared weights and buffers, for any limits and offload."""

    def __init__(self, shard: Shard, device: Device, triton: bool) -> None:
        self.shard = shard
        self.device = device
        self.triton = triton
        self.all_weights = 0
        self.adapters = 0
        # What each kind of offload would move.
        self.lookup_tables = 0
        self.layer_matrices: Counter[int | None] = Counter()
        self.layer_experts: Counter[int | None] = Counter()
        self._staged: Counter[int | None] = Counter()  # Each layer's size in an offload staging slot.
        self._buffers = cache(self._add_up_buffers)
        on_cpu = partial(cpu.packed_bytes, is_exact=shard.precision.dtype == "float32")
        self._packed_bytes = cache(gpu.packed_bytes if triton else on_cpu)
        for weight in shard.weights:
            self._count(weight)

    def offloaded(self, offload: Offload) -> int:
        """The bytes of weights that this offload moves to the host."""
        tables = self.lookup_tables if offload.embedding else 0
        layers = sum(self.layer_matrices[layer] for layer in offload.layers)
        experts = sum(self.layer_experts[layer] for layer in offload.expert_layers)
        return tables + layers + experts

    def page_bytes(self, limits: Limits) -> int:
        return buffers.cache_layout(self.shard, limits).page_bytes

    def state_bytes(self, slots: int) -> int:
        return total_bytes(buffers.state_pool(self.shard, slots))

    def tensors(self, limits: Limits, offload: Offload) -> dict[str, int]:
        """The bytes of each kind of tensor, which is everything but the KV pool and the reserves."""
        slot = max((self._staged[layer] for layer in offload.layers), default=0)
        staged_layers = offload.layers.intersection(self.shard.stage.layers)
        return {
            "weights": self.all_weights - self.offloaded(offload),
            "adapters": self.adapters,
            **({"adapter slots": self.adapters} if any(it.is_slot for it in self.shard.adapters) else {}),
            "offload staging": min(STAGING_SLOTS, len(staged_layers)) * slot,
            **self._buffers(limits),
            "recurrent states": self.state_bytes(limits.state_slots),
        }

    def reserves(self, limits: Limits, has_graphs: bool) -> dict[str, int]:
        """The bytes set aside for collectives, CUDA graphs and the runtime."""
        has_peers = self.shard.tp_size > 1
        has_stages = len(self.shard.stage.depths) > 1
        if self.device.kind == "cpu":
            piece = min(buffers.REDUCE_PIECE, limits.max_num_tokens * self.shard.arch.hidden_size)
            return {"collectives": self.shard.tp_size * 4 * piece if has_peers else 0}
        communicators = [has_peers, has_stages].count(True)
        collectives = communicators * NCCL_ESTIMATE + (ONE_SHOT_ESTIMATE if has_peers else 0)
        if communicators and self.device.collectives is not None:
            collectives = self.device.collectives
        return {
            "collectives": collectives,
            "CUDA graphs": CAPTURE_RESERVE + self.graph_bytes(limits) if has_graphs else 0,
            "runtime reserve": CUDA_RESERVE,
        }

    def graph_bytes(self, limits: Limits) -> int:
        """The driver's memory for the CUDA graphs.

        They hold no tensors, because a forward runs in the buffers that `tensors` counts.
        """
        if self.device.kind == "cpu":
            return 0
        layers = len(self.shard.stage.layers) * len(graph_ladder(limits))
        if self.shard.stage.is_last:
            heads = 1
            if drafter := self.shard.drafter:
                heads += len({it.head for it in drafter.passes(limits.draft_tokens) if it.head})
                layers += drafter.layer_count * sum(map(len, draft_ladders(drafter, limits).values()))
            layers += heads * len(head_ladder(limits))  # A head has fewer launches than a layer.
        return layers * GRAPH_BYTES_A_LAYER

    def _add_up_buffers(self, limits: Limits) -> dict[str, int]:
        shard = self.shard
        activations = total_bytes(buffers.activation_buffers(shard, limits))
        sampling = total_bytes(buffers.sampling_buffers(shard, limits))
        images = {}
        if limits.vision and shard.stage.is_first:
            temporary = limits.vision.temporary_bytes(shard.arch.hidden_size, limits.max_num_tokens)
            images["image buffers"] = total_bytes(buffers.vision_buffers(shard, limits)) + temporary
        return {
            **images,
            "activations": activations + buffers.rope_bytes(shard, limits),
            "logits and sampling": sampling + buffers.temporary_bytes(shard, limits),
            "kernel workspace": self._workspace_bytes(Extents.of(shard, limits)),
        }

    def _workspace_bytes(self, extents: Extents) -> int:
        own = (
            gpu.workspace_bytes(extents) if self.triton else cpu.workspace_bytes(extents, self.device.threads)
        )
        return own + (reference_workspace_bytes(extents) if self.device.uses_reference else 0)

    def _count(self, weight: Weight) -> None:
        if weight.columns is None:
            self.all_weights += weight.count * total_bytes(weight.tensors())
            return
        shapes = weight.packed_shapes
        size = sum(it.matrices * self._packed_bytes(weight.format, it.rows, it.columns) for it in shapes)
        expert_map_bytes = 4 * weight.sparsity.experts if weight.experts else 0  # The int32 expert map.
        if weight.role is Role.ADAPTER:
            self.adapters += size + expert_map_bytes
            return
        self.all_weights += size + expert_map_bytes
        if weight.experts:
            self.layer_experts[weight.layer] += size
        elif weight.role is Role.LOOKUP:
            self.lookup_tables += size
        else:
            self.layer_matrices[weight.layer] += size
            self._staged[weight.layer] += size + len(shapes) * len(weight.format.planes) * SLOT_ALIGNMENT


def draft_limits(limits: Limits, draft: ModelSpec, triton: bool) -> Limits:
    """The limits of a draft model, which uses the target's one block table and its own dtype."""
    dtype = draft.precision.dtype
    activation_dtype = dtype if triton else "float32"
    return replace(
        limits,
        draft_tokens=0,
        state_slots=0,
        long_rope_after=0,
        vision=None,
        activation_dtype=activation_dtype,
        kv_dtype=dtype,
    )
