"""What the specs of the recurrent layers, Gated DeltaNet and Mamba-2, have in common."""

from collections.abc import Sequence

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.weights import Part

MAX_STATE_ROWS = 256  # The largest key size of a delta net, and the largest state size of Mamba-2.
MAX_CONV_KERNEL_SIZE = 16
STRIP_COLUMNS = 64  # A state matrix's columns are padded to this, which is whole strips of any back end.
ALIGNED_COLUMNS = 16  # Input rows are padded to this, so that they stay aligned for any head count.

CONVOLVED = Buffer("convolved")  # [tokens, channels]: the result of the causal convolution


def conv_taps(channels: Sequence[Part], kernel_size: int) -> list[Part]:
    """Return the pieces of a convolution's weights, in the order of [kernel_size, channels]."""
    return [part.named(f"conv1d.{part.source}.{tap}") for tap in range(kernel_size) for part in channels]
