"""The arguments that the operations of all recurrent layers share.

Such a layer passes some of its inputs through a short causal convolution, and keeps a state matrix for each
head. Its part of a state slot holds those matrices, and then the convolution's last inputs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class StateBatch:
    """The metadata of one step for recurrent layers, laid out and padded as in `Batch`.

    All tensors are int32. A slot here holds one sequence's recurrent state. No slot is both read and written
    in a step, or written twice. Several sequences may read the same one.
    """

    sequence_of: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1]
    sources: Tensor  # [sequences] the slot with the state before its first token, or -1 for zeros
    saves: Tensor  # [tokens] the slot for the state after this token, or -1
    max_query: int


class CausalConv(NamedTuple):
    """A depthwise causal convolution that is followed by SiLU. All tensors are float32."""

    weights: Tensor  # [kernel_size, channels], where the last row multiplies the current token
    bias: Tensor | None  # [channels]
    states: Tensor  # [slots, at least (kernel_size - 1) * channels]: the last inputs, oldest first

    @property
    def kernel_size(self) -> int:
        return self.weights.shape[0]

    @property
    def channels(self) -> int:
        return self.weights.shape[1]
