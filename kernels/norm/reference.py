"""The reference for RMSNorm and the elementwise operations, in plain float64 torch.

It is slow, and meant to be obvious.
"""

import torch
from torch import Tensor

from tp_engine.kernels.gemm.reference import gate_times_up
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices


def norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def scale_by_position(x: Tensor, positions: Tensor, beta: float, interval: int) -> Tensor:
    return x.double() * (1 + beta * (positions[:, None] // interval).double().log1p())


class TorchNorm(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        for tokens in slices(*x.shape):
            total = x[tokens].double()
            if residual is not None:
                total = total + residual[tokens]
                residual[tokens] = total
            out[tokens] = norm(total, weight, eps)

    @enqueued
    def add(self, x: Tensor, out: Tensor, x_scale: float = 1.0, out_scale: float = 1.0) -> None:
        for tokens in slices(*x.shape):
            out[tokens] = (out[tokens] + x[tokens].double() * x_scale) * out_scale

    @enqueued
    def gate(self, gates: Tensor, activation: str, x: Tensor, limit: float = 0.0) -> None:
        for tokens in slices(*x.shape):
            both = torch.cat([gates[tokens].expand_as(x[tokens]), x[tokens]], dim=1)
            x[tokens] = gate_times_up(both.double(), activation, limit)

    @enqueued
    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, interval: int) -> None:
        for tokens in slices(*x.shape):
            x[tokens] = scale_by_position(x[tokens], positions[tokens], beta, interval)

    @enqueued
    def square_sums(self, x: Tensor, out: Tensor) -> None:
        for tokens in slices(*x.shape):
            out[tokens] = x[tokens].double().square().sum(dim=1)

    @enqueued
    def norm_by(self, x: Tensor, square_sums: Tensor, width: int, weight: Tensor, eps: float) -> None:
        for tokens in slices(*x.shape):
            x[tokens] = x[tokens] * (square_sums[tokens, None].double() / width + eps).rsqrt() * weight
