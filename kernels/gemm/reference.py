"""The reference for GEMMs and the embedding lookup, in plain float64 torch.

It is slow, and meant to be obvious.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.gemm.gpu import packing
from tp_engine.kernels.gemm.interface import Int8Rounding, Matrix
from tp_engine.kernels.gemm.planes import select_rows, unpack_bits
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices

FP8_MAX = 448.0


def codes(matrix: Matrix) -> Tensor:
    """Return the numbers that a matrix's codes stand for, before any scale, as [rows, columns]."""
    format = matrix.format
    if format.bits >= 8:
        return matrix.data.double()
    stored = unpack_bits(matrix.data, format.low_bits).long()
    if format.table:
        return torch.tensor(format.table.values, dtype=torch.float64, device=stored.device)[stored]
    if matrix.high is not None:
        stored += 2**format.low_bits * unpack_bits(matrix.high, format.high_bits)
    middle: int = 2 ** (format.bits - 1)
    return stored.double() - middle


def weights(matrix: Matrix) -> Tensor:
    """Dequantize a matrix in the plain layout to float64 [rows, columns]."""
    format = matrix.format
    values = codes(matrix)
    if matrix.scales is None:
        return values

    def by_run(plane: Tensor) -> Tensor:
        return plane.double().repeat_interleave(matrix.columns // plane.shape[1], dim=1)

    def by_group(plane: Tensor) -> Tensor:
        return by_run(plane) if matrix.group_of is None else plane.double()[:, matrix.group_of[0].long()]

    scales = by_group(matrix.scales)
    if format.scales == "e8m0":
        scales = torch.exp2(scales - 127)
    if matrix.block_scales is not None:
        scales = scales * by_run(matrix.block_scales)
    if matrix.zeros is not None:
        values = values - by_group(matrix.zeros)
    if matrix.mins is None:
        values = values * scales
    else:
        mins = by_group(matrix.mins)
        if matrix.block_mins is not None:
            mins = mins * by_run(matrix.block_mins)
        values = (values + 2 ** (format.bits - 1)) * scales + mins
    return values if matrix.row_scales is None else values * matrix.row_scales.double()


def embed(ids: Tensor, table: Matrix, first_id: int, scale: float) -> Tensor:
    rows = ids.long() - first_id
    held = (rows >= 0) & (rows < table.rows)
    return torch.where(held[:, None], weights(table)[torch.where(held, rows, 0)] * scale, 0.0)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    product = x.double() @ weights(matrix).T
    return product if matrix.bias is None else product + matrix.bias


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "gelu_tanh":
        return functional.gelu(x.double(), approximate="tanh")
    if activation == "relu":
        return x.double().relu()
    return functional.silu(x.double()) if activation == "silu" else x.double().sigmoid()


def gated_linear(x: Tensor, matrix: Matrix, activation: str, limit: float = 0.0) -> Tensor:
    return gate_times_up(linear(x, matrix), activation, limit)


def gate_times_up(product: Tensor, activation: str, limit: float = 0.0) -> Tensor:
    """Apply a gated activation to [tokens, 2 * width], gates first, and return [tokens, width]."""
    gate, up = product.chunk(2, dim=1)
    if activation.startswith("clamped"):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation != "clamped_swiglu":
        return activate(gate, activation.removeprefix("clamped_")) * up
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def through_fp8(x: Tensor, group: int = 0) -> Tensor:
    """Round activations [tokens, columns] as an fp8 GEMM does.

    There is a dynamic scale for each token, or for each `group` of its columns.
    """
    groups = x.double().unflatten(1, (-1, group or x.shape[1]))
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return as_stored(groups, torch.float8_e4m3fn, scales).flatten(1)


def through_int8(x: Tensor, rounding: Int8Rounding) -> Tensor:
    """Round activations [tokens, columns] as the CPU's int8 tiles do, with a scale for each span."""
    spans = functional.pad(x.double(), (0, -x.shape[1] % rounding.span)).unflatten(1, (-1, rounding.span))
    steps = spans.abs().amax(dim=2, keepdim=True).clamp(min=1e-30) / (
        2**17 if rounding.has_multipliers else 127
    )
    # A pair's multiplier is the least under which its magnitudes add up to at most 127.
    if rounding.has_multipliers:
        pair_sizes = (spans.abs() / steps).unflatten(2, (-1, 2)).sum(dim=3)
        steps = steps * (pair_sizes / 127 + 0.51).round().repeat_interleave(2, dim=2)
    rounded: Tensor = (spans / steps).round() * steps
    return rounded.flatten(1)[:, : x.shape[1]]


def fp8_through_int8(codes: Tensor) -> Tensor:
    """Round fp8 codes [rows, columns] as the CPU does for its int8 tiles. Each is still an fp8 number."""
    groups = codes.double().unflatten(1, (-1, 32))
    steps = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-30).log2().floor().exp2() / 64
    rounded: Tensor = (groups / steps).round() * steps
    return rounded.flatten(1).to(codes.dtype)


def as_stored(x: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Return x as it comes back from a cache of this type: divided by its scales, rounded and rescaled."""
    if scales is not None:
        return as_stored(x / scales, dtype) * scales
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype).double()


class TorchGemm(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    fused = None

    def pack(self, matrix: Matrix) -> Matrix:
        return packing.pack(matrix, self.device, self._dtype)

    def repack(self, *matrices: Matrix) -> tuple[Matrix, ...]:
        return matrices

    def pack_stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        return packing.pack_stack(matrices, count, self.device)

    def pack_into(self, stack: Matrix, index: int, matrix: Matrix) -> None:
        packing.pack_into(stack, index, matrix)

    @enqueued
    def embed(self, ids: Tensor, table: Matrix, first_id: int, scale: float, out: Tensor) -> None:
        for tokens in slices(len(ids), table.columns):
            rows = ids[tokens].long() - first_id
            is_held = (rows >= 0) & (rows < table.rows)
            values = self._weights(table, torch.where(is_held, rows, 0))
            # Sorting puts the padding first, and then the columns in their first order.
            if table.order is not None:
                order = table.order[0].to(self.device)
                values = values[:, order.argsort()[int((order < 0).sum()) :]]
            out[tokens] = torch.where(is_held[:, None], values[:, : out.shape[1]] * scale, 0.0)

    @enqueued
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        for tokens in slices(len(x), max(matrix.rows, matrix.columns)):
            out[tokens] = self._product(x[tokens], matrix)

    @enqueued
    def gated_linear(self, x: Tensor, matrix: Matrix, activation: str, out: Tensor) -> None:
        for tokens in slices(len(x), max(matrix.rows, matrix.columns)):
            out[tokens] = gate_times_up(self._product(x[tokens], matrix), activation)

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ matrix.T + bias, in float64."""
        x = x.double()
        if matrix.order is not None:
            order = matrix.order[0].to(self.device).long()  # -1 marks a column of padding.
            x = torch.where(order >= 0, x[:, order.clamp(min=0)], 0.0)
        parts = [x @ self._weights(matrix, rows).T for rows in slices(matrix.rows, matrix.columns)]
        product = torch.cat(parts, dim=1)
        return product if matrix.bias is None else product + matrix.bias.to(self.device)

    def _weights(self, matrix: Matrix, rows: slice | Tensor) -> Tensor:
        """Dequantize some rows of a matrix to float64 on the device. It may be in host memory."""
        if isinstance(rows, Tensor):
            rows = rows.to(matrix.data.device)
        return weights(select_rows(matrix, rows).with_planes(lambda it: it.to(self.device)))
