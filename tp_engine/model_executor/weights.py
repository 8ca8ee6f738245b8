"""Loads one rank's weights, packs them for its back end, and places them as the memory plan says."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from tp_engine.declarations.offload import Offload, Residence
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role, Weight
from tp_engine.keeper.arenas import WeightArena
from tp_engine.kernels.ops import Matrix, Ops
from tp_engine.model_executor.offload import LayerStaging, to_host

Read = Callable[[Weight, Shard], dict[str, Tensor]]


def read_vector(read: Read, weight: Weight, shard: Shard) -> Tensor:
    """Read a one-dimensional weight as a float32 host tensor, with its offset and factor applied."""
    (stored,) = read(weight, shard).values()
    return (stored + weight.offset) * weight.factor


@dataclass(frozen=True)
class PackedWeights:
    """All that a rank takes from a model's files, in the form that its kernels read.

    The tensors are copies, so later changes to the files cannot affect them.
    """

    matrices: dict[str, Matrix]  # A bias is stored with its matrix.
    staged: dict[int, dict[str, Matrix]]  # The matrices of each offloaded layer, on the host.
    vectors: dict[str, Tensor]  # On the host.
    kv_scales: dict[Any, Tensor] = field(default_factory=dict)  # On the host.


def pack_weights(
    shard: Shard, read: Read, ops: Ops, offload: Offload, arena: WeightArena | None = None
) -> PackedWeights:
    """Read and pack a shard's weights. With an `arena`, the matrices lie in memory that outlives the rank."""
    reader = _Reader(shard, read, ops, {weight.name: weight for weight in shard.weights})
    matrices = [weight for weight in shard.weights if weight.columns]
    biases = {f"{weight.name}.bias" for weight in matrices}
    vectors = {
        weight.name: read_vector(read, weight, shard)
        for weight in shard.weights
        if not weight.columns and weight.name not in biases
    }
    weights = PackedWeights({}, {}, vectors)
    # Offloaded weights are packed first, while the device still has room to pack them.
    matrices.sort(key=lambda weight: offload.residence(weight) is Residence.DEVICE)
    for (residence, _), operands in groupby(matrices, key=lambda it: (offload.residence(it), _operation(it))):
        weight, *others = operands
        if weight.head_rows:
            packed = reader.head_stacks(weight)
        else:
            packed = {it.name: reader.packed(it) for it in (weight, *others)}
        is_whole = len(packed) == (2 if weight.experts else 1)
        if weight.role is Role.MATRIX and residence is Residence.DEVICE and is_whole:
            packed = dict(zip(packed, ops.repack(*packed.values()), strict=True))
        packed = {name: _placed(matrix, residence, arena) for name, matrix in packed.items()}
        if residence is Residence.STAGED:
            assert weight.layer is not None
            weights.staged.setdefault(weight.layer, {}).update(packed)
        else:
            weights.matrices.update(packed)
    return weights


def _operation(weight: Weight) -> str:
    """Return a name that the two stacks of an MoE share, and no other weights."""
    return weight.name.removesuffix("gate_up").removesuffix("down") if weight.experts else weight.name


def _placed(matrix: Matrix, residence: Residence, arena: WeightArena | None) -> Matrix:
    """Move a packed matrix to where it will stay. Only its planes are ever offloaded."""
    is_offloaded = residence is not Residence.DEVICE
    if arena is None:
        return matrix.with_planes(to_host) if is_offloaded else matrix
    if is_offloaded:  # The bias and other small tensors are saved with the arena's description.
        return matrix.with_planes(partial(arena.keep, on_host=True))
    kept: dict[str, Any] = {name: arena.keep(it) for name, it in _tensors_of(matrix).items()}
    return replace(matrix, **kept)


class Weights:
    """All of a shard's matrices and vectors, by name, as the blocks look them up."""

    def __init__(self, shard: Shard, packed: PackedWeights, ops: Ops) -> None:
        self.declared = {weight.name: weight for weight in shard.weights}
        self.vectors = packed.vectors
        self.staging = LayerStaging(packed.staged, ops)
        self.matrices = packed.matrices | self.staging.matrices
        if any(adapter.is_slot for adapter in shard.adapters):  # Kept weights are read-only, and shared.
            for weight in shard.weights:
                if weight.role is Role.ADAPTER and weight.columns:
                    self.matrices[weight.name] = _copy_of(self.matrices[weight.name], ops)


def _copy_of(matrix: Matrix, ops: Ops) -> Matrix:
    copies: dict[str, Any] = {
        name: ops.empty(it.shape, it.dtype).copy_(it) for name, it in _tensors_of(matrix).items()
    }
    return replace(matrix, **copies)


def _tensors_of(matrix: Matrix) -> dict[str, Tensor]:
    return {name: it for name, it in vars(matrix).items() if isinstance(it, Tensor)}


class _Reader:
    def __init__(self, shard: Shard, read: Read, ops: Ops, declared: dict[str, Weight]) -> None:
        self._shard = shard
        self._read = read
        self._ops = ops
        self._declared = declared

    def packed(self, weight: Weight) -> Matrix:
        # A row-parallel output is all-reduced, so only the first rank adds the bias.
        assert weight.columns is not None
        bias = self._declared.get(f"{weight.name}.bias") if weight.columns.used.start == 0 else None
        if not weight.experts:
            return self._ops.pack(self._read_matrix(weight, bias))
        experts = (
            self._read_matrix(weight.of_expert(expert), bias.of_expert(expert) if bias else None)
            for expert in weight.experts
        )
        return self._ops.pack_stack(experts, len(weight.experts))

    def head_stacks(self, weight: Weight) -> dict[str, Matrix]:
        """Split MLA's kv_b_proj into per-head key and value stacks, shaped as `Weight.packed_shapes`."""
        assert weight.head_rows is not None
        (plain,) = self._read(weight, self._shard).values()
        by_head = plain.view(-1, sum(weight.head_rows), plain.shape[1])
        keys, values = by_head.split_with_sizes(list(weight.head_rows), dim=1)
        stacks = {f"{weight.name}.keys": keys.mT, f"{weight.name}.values": values}
        return {
            name: self._ops.pack_stack((Matrix.of(weight.format, [head]) for head in heads), len(heads))
            for name, heads in stacks.items()
        }

    def _read_matrix(self, weight: Weight, bias: Weight | None) -> Matrix:
        planes = list(self._read(weight, self._shard).values())
        matrix = replace(Matrix.of(weight.format, planes), is_gated=weight.is_gated)
        return replace(matrix, bias=read_vector(self._read, bias, self._shard)) if bias else matrix
