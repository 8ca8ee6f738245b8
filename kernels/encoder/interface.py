"""The interface of the encoder kernels: what a back end provides, and its arguments.

An encoder, such as BERT or a vision tower, reads whole sequences that are packed one after another in the
rows of its activations. It keeps no KV cache.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu", "tanh")  # "gelu" is the exact one.


class EncoderAttention(NamedTuple):
    """The parameters of one layer's bidirectional attention."""

    head_dim: int
    scale: float
    window: int = 0  # If set, a token sees only those that are at most this far away, on either side.


class EncoderOps(Protocol):
    """The part of `Ops` that serves encoders."""

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        """out = LayerNorm(x) * weight + bias. Given a residual, add x to it and normalise that instead.

        The weight and the bias are float32. `out` may be `x`, or the residual for a post-norm layer.
        """

    def activate(self, x: Tensor, activation: str, out: Tensor, up: Tensor | None = None) -> None:
        """out = activation(x), times `up` if that is given, for one of ACTIVATIONS. `out` may be either."""

    def rope(self, x: Tensor, head_dim: int, cos_sin: Tensor, positions: Tensor) -> None:
        """Apply RoPE in place to x [tokens, heads * head_dim], pairing the two halves of each head.

        `cos_sin` is contiguous float32 [rows, head_dim], with the cosines before the sines. `positions` is
        int32 [tokens], and picks each token's row.
        """

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: Tensor,
        attention: EncoderAttention,
        out: Tensor,
    ) -> None:
        """Attend both ways within each of the packed sequences.

        `queries` and `out` are [tokens, heads * head_dim], and `keys` and `values` are
        [tokens, kv_heads * head_dim]. `bounds` is contiguous int32 [tokens, 2], with the first row and the
        end row of each token's sequence. A padding token has (0, 0), and its output is 0.
        """

    def pool(self, x: Tensor, ranges: Tensor, out: Tensor, use_max: bool = False) -> None:
        """Write the mean, or the maximum, of each range of x's rows to out [sequences, width] float32.

        `ranges` is contiguous int32 [sequences, 2], with first and end rows. An empty range gives 0.
        """
