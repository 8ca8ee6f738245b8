"""What the specs of the recurrent layers, Gated DeltaNet and Mamba-2, have in common."""

from collections.abc import Sequence

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.weights import Part

MAX_STATE_ROWS = 256  # The largest key size of a delta net, and the largest state size of Mamba-2.
MAX_CONV_KERNEL_SIZE = 16
# Kernels process a state matrix in strips of columns. Its width is padded to a multiple of this, which every
# back end's strip width divides.
STRIP_COLUMNS = 64
ALIGNED_COLUMNS = 16  # Input rows are padded to this, so that they stay aligned for any head count.

CONVOLVED = Buffer("convolved")  # [tokens, channels]: the result of the causal convolution


def conv_taps(channels: Sequence[Part], kernel_size: int) -> list[Part]:
    """Return the parts of a causal conv1d's weight, in the order that stores it as [kernel_size, channels].

    A tap is one position of the convolution's kernel.
    """
    return [part.named(f"conv1d.{part.source}.{tap}") for tap in range(kernel_size) for part in channels]
