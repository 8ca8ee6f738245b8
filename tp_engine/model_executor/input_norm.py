"""Lets a block apply its own input norm, so that a GPU can fuse the norm into the block's first GEMM."""

from abc import ABC, abstractmethod

from torch import Tensor

from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.model_executor.context import StepInputs
from tp_engine.model_executor.linear import Linear, Projection


class AppliesInputNorm(ABC):
    """A `Block` whose first step is a `Linear` on its input."""

    @abstractmethod
    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        """Run the block on x [tokens, hidden].

        If `norm` is given, the residual add and RMSNorm that produce x have not run yet. The block must pass
        `norm` to its first `Linear`, which computes them along with its GEMM.
        """


class DenseBlock(AppliesInputNorm):
    """A block that also ends with a `Projection` into `UPDATE`, and then that buffer's all-reduce.

    The residual stream may run that projection later, together with the next dense block's first `Linear`.
    A GPU then needs no launch for the norm between them.
    """

    first: Linear | None  # The layer that reads the block's input, if no other does.
    last: Projection

    @abstractmethod
    def until_projection(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> None:
        """Run the block as `forward` does, but only until it has written the input of `last`."""
