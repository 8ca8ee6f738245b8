"""The interface of paged attention: what a back end provides, and its arguments."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The attention metadata of one step, whose tokens are packed sequence after sequence.

    All tensors are int32. Sequences that share leading pages are adjacent. Padding comes last: a padding
    token has slot -1, position 0 and sequence -1, and a padding sequence has no tokens and a context of 0. A
    graph replay sees new tensor contents, so a launch may depend on shapes and on `max_query`, but never on
    values.

    A model may have several block tables, and a step then has a Batch for each. In the table of
    sliding-window layers, entries wholly behind the window of a sequence's first token in the step name page
    0.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] the slot mapping: page * page_size + offset, where the token's K and V go
    sequence_of: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1] each sequence's first token
    context_lens: Tensor  # [sequences] cached tokens plus this step's
    page_starts: Tensor  # [sequences] where each sequence's block table begins in `pages`
    pages: Tensor  # [at least the tables' total length] the block tables, end to end
    max_query: int  # No sequence has more tokens than this in the step.


@dataclass(frozen=True)
class Attention:
    """One attention layer's paged KV cache and settings, on one rank.

    Each back end chooses the order of the elements that one head has in one page.

    Slots that no token has been written to may hold anything, NaN included. Each page is contiguous, and
    pages lie `keys.stride(0)` apart, which may be more than a page. Layers may differ in every field.

    With KV scales, the cache holds each channel of a key (after RoPE) or of a value divided by its scale. An
    8-bit cache is float8_e4m3fn and saturates at 448, so the caller chooses scales under which all fits.
    """

    keys: Tensor  # [pages, kv_heads, page_size, head_dim]; page_size is a power of two
    values: Tensor  # the same
    heads: int  # The number of query heads, which is any multiple of kv_heads.
    scale: float
    window: int = 0  # The sliding window: a token sees this many positions, itself included. 0 is all.
    # If not causal, a token also sees all that follow it in its sequence. The window only limits the past.
    is_causal: bool = True
    softcap: float = 0.0  # If set, a scaled score s becomes softcap * tanh(s / softcap).
    q_norm: Tensor | None = None  # [head_dim] float32: an RMSNorm of each head, before RoPE
    k_norm: Tensor | None = None
    norm_eps: float = 0.0
    normalizes_values: bool = False  # Whether each value head gets an RMSNorm with no weight.
    # [heads] float32: one more logit in each softmax, neither scaled nor capped, which has no value.
    sinks: Tensor | None = None
    writes_cache: bool = True  # If not, `qkv` holds only queries, and an earlier layer wrote these pages.
    # The KV scales: both or neither, each [kv_heads, head_dim] float32, contiguous and positive.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


class AttentionOps(Protocol):
    """The part of `Ops` that serves paged attention."""

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Do the work that a step's `attend` calls on one block table share, such as finding prefixes.

        It is called once for each table, with one of its layers, before the step's first `attend`.
        Attention that is not causal may also be given a batch that has not been prepared.
        """

    def rope_and_store(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, attention: Attention) -> None:
        """Rotate the queries in place, and write rotated keys and values to their slots.

        qkv is [tokens, (heads + 2 * kv_heads) * head_dim]. cos_sin is [positions, rotary_dim] float32,
        cosines and then sines. Element i pairs with i + rotary_dim / 2; those past rotary_dim stay.
        The queries are also multiplied by any key scales, so `attend` need not scale the keys that it reads.
        """

    def attend(self, queries: Tensor, batch: Batch, attention: Attention, out: Tensor) -> None:
        """Run attention over the paged KV cache. `queries` and `out` are [tokens, heads * head_dim].

        What a padding token's row of `out` holds afterwards is unspecified.
        """

    def rope_and_attend(
        self, qkv: Tensor, cos_sin: Tensor, rope_rows: Tensor, batch: Batch, attention: Attention, out: Tensor
    ) -> None:
        """Run `rope_and_store`, with `rope_rows` as the positions, and then `attend`.

        A back end may do both in one launch, and then leaves the queries in `qkv` as they were.
        """
