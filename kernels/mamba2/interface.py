"""The interface of Mamba-2: what a back end provides, and its arguments."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tp_engine.kernels.recurrent.interface import CausalConv, StateBatch
from tp_engine.layers.mamba2.spec import Mamba2Shape


@dataclass(frozen=True)
class Mamba2:
    """One Mamba-2 layer's weights and recurrent states, on one rank.

    The weights are float32. Slots that have not been written may hold anything.
    """

    shape: Mamba2Shape
    states: Tensor  # [slots, at least shape.floats] float32, with any row stride
    conv_weights: Tensor  # [conv_kernel_size, channels]
    conv_bias: Tensor | None  # [channels]
    A_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    D: Tensor  # [heads]: the weight of the skip connection
    # [heads * head_dim]: an RMSNorm of each group. If ranks share a group, this is None and the caller norms.
    norm: Tensor | None
    norm_eps: float
    convolved: Tensor  # Scratch for the back end: [at least tokens, channels], in the activations' type

    @property
    def convolution(self) -> CausalConv:
        return CausalConv(self.conv_weights, self.conv_bias, self.states[:, self.shape.matrix_floats :])

    def split(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Split the layer's inputs into z, the convolution's inputs (x, B and C), and dt."""
        return inputs.split_with_sizes([self.shape.width, self.shape.channels, self.shape.heads], dim=1)


class Mamba2Ops(Protocol):
    """The part of `Ops` that serves Mamba-2."""

    def mamba2(self, inputs: Tensor, batch: StateBatch, layer: Mamba2, out: Tensor) -> None:
        """Run Mamba-2, advancing each sequence's state as `mamba2_steps` in reference.py spells out.

        A row of `inputs` is z, x, B, C and dt, each for all heads or groups. out is [tokens, shape.width].
        """
