"""The interface of hyper-connections (mHC): what a back end provides, and its arguments.

The residual is several streams of the hidden size, side by side in one row. A block reads a weighted sum of
them. Its output is added to each with a gate, while a doubly stochastic matrix remixes the streams.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class HyperConnection:
    """The weights of one hyper-connection, all float32.

    Its logits are `pre` [streams], `post` [streams] and `comb` [streams, streams], in that order. The
    connection before the LM head only reads the streams, and has `pre` alone.
    """

    streams: int
    projection: Tensor  # [logits, streams * hidden], contiguous
    bias: Tensor  # [logits]
    scales: Tensor  # [3], or [1]: one for each kind of logit
    norm_eps: float
    eps: float  # Added to `pre`, to `comb`, and to each sum that Sinkhorn's iteration divides by.
    sinkhorn_iterations: int
    work: Tensor  # [at least tokens, work_floats(streams)] float32, which any call may overwrite


class HyperConnectionOps(Protocol):
    """The part of `Ops` that serves hyper-connections."""

    def read_streams(self, streams: Tensor, connection: HyperConnection, mixing: Tensor, out: Tensor) -> None:
        """Sum the streams [tokens, streams * hidden], weighted by `pre`, into out [tokens, hidden].

        `mixing` is float32 [tokens, streams * (1 + streams)], and receives any `post` and `comb`.
        """

    def write_streams(self, update: Tensor, mixing: Tensor, streams: Tensor) -> None:
        """Replace stream j with post[j] * update + the sum over i of comb[i, j] * stream i."""
