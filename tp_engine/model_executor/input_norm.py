"""Lets a block apply its own input norm, so that a GPU can fuse the norm into the block's first GEMM."""

from abc import ABC, abstractmethod

from torch import Tensor

from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.model_executor.context import StepInputs


class AppliesInputNorm(ABC):
    """A `Block` whose first step is a `Linear` on its input."""

    @abstractmethod
    def forward(self, x: Tensor, step: StepInputs, norm: InputNorm | None = None) -> Tensor:
        """Run the block on x [tokens, hidden].

        If `norm` is given, the residual add and RMSNorm that produce x have not run yet. The block must pass
        `norm` to its first `Linear`, which computes them along with its GEMM.
        """
