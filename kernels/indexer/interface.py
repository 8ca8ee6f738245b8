"""The interface of the lightning indexer: what a back end provides, and its arguments."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tp_engine.kernels.attention.interface import Batch


@dataclass(frozen=True)
class IndexKeys:
    """One layer's paged cache of index keys. What `Attention` says of slots and pages holds here too."""

    pages: Tensor  # [pages, entries in a page, head_dim], in float32, float16 or bfloat16
    tokens_per_entry: int = 1  # A token sees the entries whose tokens are all at or before its own position.


@dataclass(frozen=True)
class IndexKeyWriter:
    """The LayerNorm and the RoPE with which DeepSeek V3.2 and GLM-5 make a key for each token."""

    pages: Tensor  # As in `IndexKeys`, with an entry for each token.
    norm: Tensor  # [head_dim] float32
    norm_bias: Tensor  # [head_dim] float32
    norm_eps: float
    rope_interleave: bool  # Whether RoPE pairs neighbours. Otherwise i pairs with i + rotary_dim / 2.


class IndexerOps(Protocol):
    """The part of `Ops` that serves the lightning indexer."""

    def store_index_keys(
        self, queries: Tensor, keys: Tensor, cos_sin: Tensor, batch: Batch, writer: IndexKeyWriter
    ) -> None:
        """Rotate the queries in place, and write each token's normed and rotated key to its slot.

        queries is [tokens, heads * head_dim]. keys is [tokens, head_dim], and may be overwritten. cos_sin is
        [positions, rotary_dim] as for `rope_and_store`, and turns the first rotary_dim elements of each.
        """

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, batch: Batch, keys: IndexKeys, out: Tensor
    ) -> None:
        """Write the numbers of each token's best entries to out [tokens, top_k] int32, in ascending order.

        queries is [tokens, heads * head_dim], and head_weights is [tokens, heads]. An entry's score is the
        sum over the heads of weight * relu(query . key). A tie goes to the lower number.

        A token that sees fewer than top_k entries gets them all, followed by -1. A padding token sees none.
        Whatever the inputs hold, the entries are distinct and visible.
        """
