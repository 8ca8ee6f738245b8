"""The interface of DeepSeek V4's compressed attention: what a back end provides, and its arguments.

It is multi-query attention in which one cached vector is both key and value. A token sees a short sliding
window of such vectors, and compressed entries that each stand for a whole group of earlier tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from tp_engine.kernels.attention.interface import Batch


class PagedRows(NamedTuple):
    """A paged cache that holds a row for each group of `ratio` tokens, with the step's batch for its table.

    A group's row lies in the page of its last token, so any page size works with any ratio that divides it
    or is a multiple of it. What `Attention` says of unwritten slots holds here too.
    """

    pages: Tensor  # [pages, max(1, page_size // ratio), width]
    page_size: int  # The tokens that a page covers.
    ratio: int
    batch: Batch


class HeadRotation(NamedTuple):
    """How `rotate_heads` treats each head. RoPE pairs neighbours among the head's last elements."""

    head_dim: int
    cos_sin: Tensor  # [positions, rotary_dim] float32: cosines, and then sines
    norm_eps: float = 0.0  # If set, the head first gets an RMSNorm,
    norm: Tensor | None = None  # with this weight [head_dim] float32, or with none.
    is_inverse: bool = False  # Whether it turns backwards, as attention's output must since V is K.


@dataclass(frozen=True)
class Compressor:
    """Pools each group of tokens into one entry, by a softmax over the group for each channel.

    A token's inputs are its values and then its gates. With `overlaps`, each of those is twice as wide as an
    entry: the second half goes into the token's own group, and the first half into the next group.
    """

    position_bias: Tensor  # [ratio, width of the gates] float32, contiguous: added to the gates
    overlaps: bool
    rotation: HeadRotation  # An entry is normed, and turned by the position of its group's first token.


@dataclass(frozen=True)
class CompressedAttention:
    """One layer's settings on one rank."""

    window: int  # A token sees this many positions uncompressed, itself included.
    scale: float
    sinks: Tensor  # [heads] float32: one more logit in each softmax, which has no value


class CompressedAttentionOps(Protocol):
    """The part of `Ops` that serves compressed attention."""

    def rotate_heads(self, x: Tensor, positions: Tensor, rotation: HeadRotation, out: Tensor) -> None:
        """Write the rotated heads of x [tokens, heads * head_dim] to `out`, which may be `x`."""

    def store_rows(self, x: Tensor, cache: PagedRows) -> None:
        """Write each token's row of x to its slot in a cache whose ratio is 1."""

    def compress(self, inputs: PagedRows, compressor: Compressor, entries: PagedRows) -> None:
        """Write an entry for each group whose last token is in the step. `inputs` already has its tokens."""

    def attend_to_entries(
        self,
        queries: Tensor,
        attention: CompressedAttention,
        recent: PagedRows,
        entries: PagedRows | None,
        chosen: Tensor | None,
        out: Tensor,
    ) -> None:
        """Attend to each token's window in `recent`, and to the entries of groups that end at or before it.

        `queries` and `out` are [tokens, heads * head_dim]. If `chosen` is given, only the entries that it
        numbers take part. It is contiguous int32 [tokens, top_k], and a token that sees fewer entries than
        top_k has them all first. A padding token's row of `out` is zero.
        """
