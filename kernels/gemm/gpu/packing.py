"""Moves weight matrices to the GPU. They keep the plain layout, except that act-order columns are sorted."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from tp_engine.kernels.gemm.planes import sort_columns
from tp_engine.kernels.ops import Matrix


def pack(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Matrix:
    """Copy a matrix to the device. The bias takes the activations' `dtype`, in which cuBLAS can add it."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().to(device, copy=True)  # On a CPU too: the source may be a mapped file.

    packed = sort_columns(matrix).with_planes(moved)
    return replace(packed, bias=None if matrix.bias is None else moved(matrix.bias.to(dtype)))


def pack_into(stack: Matrix, index: int, matrix: Matrix) -> None:
    _copy_into(stack, index, sort_columns(matrix))


def _copy_into(stack: Matrix, index: int, matrix: Matrix) -> None:
    for name, plane in matrix.planes.items():
        stack.planes[name][index].copy_(plane)
    if stack.bias is not None:
        assert matrix.bias is not None
        stack.bias[index].copy_(matrix.bias)


def pack_stack(matrices: Iterable[Matrix], count: int, device: torch.device) -> Matrix:
    """Copy `count` matrices of one format and shape into a stack on the device, one at a time."""

    def stack_of(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty((count, *tensor.shape), dtype=tensor.dtype, device=device)

    stack = None
    for place, matrix in zip(range(count), map(sort_columns, matrices), strict=True):
        if stack is None:
            bias = None if matrix.bias is None else stack_of(matrix.bias)
            stack = replace(matrix.with_planes(stack_of), bias=bias)
        _copy_into(stack, place, matrix)
    if stack is None:
        raise ValueError("A stack needs at least one matrix.")
    return stack
