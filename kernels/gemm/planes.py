"""Helpers that rearrange the tensors of an unpacked matrix, without changing any weight's value.

quantization/formats.py describes those tensors, which it calls planes.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tp_engine.kernels.ops import Matrix
from tp_engine.quantization.formats import WeightFormat


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Split uint8 [..., n] into fields [..., n * 8 / bits], starting from each byte's lowest bit."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def pack_bits(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_bits`, for uint8 fields below 2^bits."""
    per_byte = 8 // bits
    packed = fields[..., ::per_byte].clone(memory_format=torch.contiguous_format)
    for place in range(1, per_byte):
        packed |= fields[..., place::per_byte] << (place * bits)
    return packed


def pack_codes(stored: Tensor, format: WeightFormat) -> list[Tensor]:
    """Pack unsigned uint8 codes [rows, columns] of fewer than 8 bits into the format's one or two planes."""
    planes = [pack_bits(stored & (2**format.low_bits - 1), format.low_bits)]
    if format.high_bits:
        planes.append(pack_bits(stored >> format.low_bits, format.high_bits))
    return planes


def sort_columns(matrix: Matrix) -> Matrix:
    """Sort the columns of an act-order matrix, so that each quantization group is contiguous.

    The result has an `order` in which to read the inputs, where -1 is padding. A matrix without indexed
    groups is returned as it is.
    """
    if matrix.group_of is None:
        return matrix
    format, columns = matrix.format.with_sorted_columns(matrix.columns)
    group_of = matrix.group_of[0].long()
    counts = group_of.bincount(minlength=matrix.format.indexed_groups)
    if len(counts) > matrix.format.indexed_groups or counts.max() > matrix.format.group:
        raise ValueError(f"The columns' groups do not fit {matrix.format!r}.")

    runs = (counts + format.group - 1) // format.group  # How many sorted groups each indexed one becomes.
    sorted_groups, inputs = group_of.sort(stable=True)
    place_in_group = torch.arange(len(inputs)) - (counts.cumsum(0) - counts)[sorted_groups]
    group_starts = (runs.cumsum(0) - runs) * format.group
    order = torch.full((columns,), -1)
    order[group_starts[sorted_groups] + place_in_group] = inputs

    # Padding copies the first column and its group. It is multiplied by zeros, so it need only be finite.
    sources = order.clamp(min=0)
    source_groups = group_of[sources[:: format.group]]
    if format.bits == 4:
        data = _nibbles_at(matrix.data, sources[0::2]) | (_nibbles_at(matrix.data, sources[1::2]) << 4)
    else:
        data = _columns_at(matrix.data, sources)

    def regroup(plane: Tensor | None) -> Tensor | None:
        return None if plane is None else _columns_at(plane, source_groups)

    return replace(
        matrix,
        format=format,
        columns=columns,
        data=data,
        scales=regroup(matrix.scales),
        zeros=regroup(matrix.zeros),
        mins=regroup(matrix.mins),
        group_of=None,
        order=order.int()[None],
    )


def of_stack(stack: Matrix, place: int) -> Matrix:
    """Return one matrix of a stack, packed or not."""
    matrix = stack.with_planes(lambda plane: plane[place])
    return replace(matrix, bias=None if stack.bias is None else stack.bias[place])


def select_rows(matrix: Matrix, rows: slice | Tensor) -> Matrix:
    """Return some rows of an unpacked matrix, with their bias.

    A tensor of indices must be on the same device as the planes.
    """
    planes = zip(matrix.format.planes, matrix.planes.items(), strict=True)
    selected: dict[str, Any] = {
        name: as_indexable(tensor)[rows].view(tensor.dtype)
        for plane, (name, tensor) in planes
        if not plane.is_shared_by_rows
    }
    bias = None if matrix.bias is None else matrix.bias[rows]
    return replace(matrix, rows=len(selected["data"]), bias=bias, **selected)


def as_indexable(tensor: Tensor) -> Tensor:
    """View an fp8 tensor as bytes, since torch cannot gather or scatter fp8 on every device."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _columns_at(plane: Tensor, columns: Tensor) -> Tensor:
    return plane.gather(1, columns.expand(len(plane), -1))  # Several times faster than indexing.


def _nibbles_at(packed: Tensor, columns: Tensor) -> Tensor:
    shifts = (columns % 2 * 4).to(packed.device, torch.uint8)
    return (_columns_at(packed, columns // 2) >> shifts) & 15
