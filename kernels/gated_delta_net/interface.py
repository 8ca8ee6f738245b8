"""The interface of Gated DeltaNet: what a back end provides, and its arguments."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tp_engine.kernels.recurrent.interface import CausalConv, StateBatch
from tp_engine.layers.gated_delta_net.spec import DeltaNetShape

L2_NORM_EPS = 1e-6  # The epsilon of the L2 norm of Gated DeltaNet's queries and keys.


@dataclass(frozen=True)
class DeltaNet:
    """One Gated DeltaNet layer's weights and recurrent states, on one rank.

    The weights are float32. Slots that have not been written may hold anything.
    """

    shape: DeltaNetShape
    states: Tensor  # [slots, shape.floats] float32, with any row stride
    conv_weights: Tensor  # [conv_kernel_size, channels], where the last row multiplies the current token
    A_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    norm_eps: float
    # Scratch buffers, which the back end may overwrite in any call.
    convolved: Tensor  # [at least tokens, channels], in the activations' type
    work: Tensor  # [at least tokens, WORK_FLOATS * value_heads] float32

    @property
    def convolution(self) -> CausalConv:
        return CausalConv(self.conv_weights, bias=None, states=self.states[:, self.shape.matrix_floats :])


class DeltaNetOps(Protocol):
    """The part of `Ops` that serves Gated DeltaNet."""

    def delta_net(self, x: Tensor, batch: StateBatch, net: DeltaNet, out: Tensor) -> None:
        """Run Gated DeltaNet, advancing each sequence's state as `delta_net` in reference.py spells out.

        A row of x is q, k, v and z for all heads, and then b and a. out is [tokens, value_heads * value_dim].
        """
