"""The interface of multi-head latent attention (MLA): what a back end provides, and its arguments."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor

from tp_engine.kernels.attention.interface import Batch
from tp_engine.kernels.gemm.interface import Matrix
from tp_engine.kernels.sizes import MLAShape


@dataclass(frozen=True)
class MLA:
    """One multi-head latent attention (MLA) layer's paged cache and weights, on one rank.

    What `Attention` says of slots and pages holds here too.

    A head's key is latent @ key_weights and then the rotary key, and its value is latent @ value_weights.T.
    """

    pages: Tensor  # [pages, page_size, kv_lora_rank + qk_rope_head_dim]
    key_weights: Matrix  # An unquantized stack of [kv_lora_rank, qk_nope_head_dim], one for each head.
    value_weights: Matrix  # An unquantized stack of [value_dim, kv_lora_rank], one for each head.
    norm: Tensor  # [kv_lora_rank] float32: an RMSNorm of the latent
    norm_eps: float
    scale: float
    rope_interleave: bool  # Whether RoPE pairs neighbours. Otherwise i pairs with i + qk_rope_head_dim / 2.
    # [kv_lora_rank + qk_rope_head_dim] float32. The cache holds each channel divided by its scale, as in
    # `Attention`. The two channels of a rotary pair have the same scale.
    cache_scales: Tensor | None = None
    # For sparse attention, contiguous int32 [at least tokens, top_k]. The token at position p attends only to
    # the first min(p + 1, top_k) positions in its row. A failed pipeline stage may have sent anything here,
    # so the kernels clamp each to between 0 and p.
    selected: Tensor | None = None

    @cached_property
    def shape(self) -> MLAShape:
        return MLAShape(
            heads=len(self.key_weights.data),
            kv_lora_rank=self.key_weights.rows,
            qk_nope_head_dim=self.key_weights.columns,
            qk_rope_head_dim=self.pages.shape[2] - self.key_weights.rows,
            value_dim=self.value_weights.rows,
        )


class MLAOps(Protocol):
    """The part of `Ops` that serves multi-head latent attention (MLA)."""

    def store_latents(
        self, queries: Tensor, latents: Tensor, cos_sin: Tensor, batch: Batch, attention: MLA
    ) -> None:
        """Rotate the queries in place, and write each token's normed latent and rotated key to its slot.

        queries is [tokens, heads * (qk_nope_head_dim + qk_rope_head_dim)].
        latents is [tokens, kv_lora_rank + qk_rope_head_dim], and may be overwritten. cos_sin is as for
        `rope_and_store`. The queries' rotary parts are also multiplied by any scales of the rotary key.
        """

    def attend_to_latents(self, queries: Tensor, batch: Batch, attention: MLA, out: Tensor) -> None:
        """Run causal MLA over the paged latents. out is [tokens, heads * value_dim].

        It needs no `prepare`.

        What a padding token's row of `out` holds afterwards is unspecified.
        """
