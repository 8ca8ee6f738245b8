"""Loads one rank's weights, packs them for its back end, and places them as the memory plan says."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from tp_engine.declarations.offload import Offload, Residence
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Weight
from tp_engine.kernels.ops import Matrix, Ops
from tp_engine.model_executor.offload import LayerStaging, to_host

Read = Callable[[Weight, Shard], dict[str, Tensor]]


def read_vector(read: Read, weight: Weight, shard: Shard) -> Tensor:
    """Read a one-dimensional weight as a float32 host tensor, with its offset and factor applied."""
    (stored,) = read(weight, shard).values()
    return (stored + weight.offset) * weight.factor


class Weights:
    """All of a shard's loaded matrices and vectors, by name. A bias is stored with its matrix.

    The tensors are copies and `read` is not kept, so later changes to the files cannot affect them.
    """

    def __init__(self, shard: Shard, read: Read, ops: Ops, offload: Offload) -> None:
        self.declared = {weight.name: weight for weight in shard.weights}
        self.matrices: dict[str, Matrix] = {}
        reader = _Reader(shard, read, ops, self.declared)

        matrices = [weight for weight in shard.weights if weight.columns]
        biases = {f"{weight.name}.bias" for weight in matrices}
        self.vectors = {
            weight.name: read_vector(read, weight, shard)
            for weight in shard.weights
            if not weight.columns and weight.name not in biases
        }
        # Offloaded weights are packed first, while the device still has room to pack them.
        matrices.sort(key=lambda weight: offload.residence(weight) is Residence.DEVICE)
        staged: dict[int, dict[str, Matrix]] = {}
        for weight in matrices:
            residence = offload.residence(weight)
            packed = reader.head_stacks(weight) if weight.head_rows else {weight.name: reader.packed(weight)}
            if residence is not Residence.DEVICE:
                packed = {name: matrix.with_planes(to_host) for name, matrix in packed.items()}
            if residence is Residence.STAGED:
                assert weight.layer is not None
                staged.setdefault(weight.layer, {}).update(packed)
            else:
                self.matrices |= packed
        self.staging = LayerStaging(staged, ops)
        self.matrices |= self.staging.matrices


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
