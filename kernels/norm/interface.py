"""The interface of RMSNorm and the elementwise operations: what a back end provides, and its arguments."""

from typing import Protocol

from torch import Tensor


class NormOps(Protocol):
    """The part of `Ops` that serves RMSNorm and the elementwise operations."""

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        """out = RMSNorm(x) * weight (float32). Given a residual, add x to it and normalise that instead.

        `out` may be `x`.
        """

    def add(self, x: Tensor, out: Tensor, x_scale: float = 1.0, out_scale: float = 1.0) -> None:
        """out = (out + x * x_scale) * out_scale."""

    def gate(self, gates: Tensor, activation: str, x: Tensor, limit: float = 0.0) -> None:
        """x *= activation(gates), for "sigmoid", "silu", "gelu_tanh" or "relu".

        `gates` has the shape of x, or one column. It may be x itself, which with "relu" gives a squared ReLU.
        "clamped_silu" first clamps the gates and x at `limit`, as `Experts` does.
        """

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, interval: int) -> None:
        """x *= 1 + beta * ln(1 + positions // interval), which is Llama 4's attention temperature.

        `positions` is [tokens] int32.
        """

    def square_sums(self, x: Tensor, out: Tensor) -> None:
        """out = the sum of each row's squares. `out` is [tokens] float32, with any stride."""

    def norm_by(self, x: Tensor, square_sums: Tensor, width: int, weight: Tensor, eps: float) -> None:
        """Apply this rank's columns of an RMSNorm that is `width` wide over all ranks.

        x *= weight / sqrt(square_sums / width + eps).
        """
