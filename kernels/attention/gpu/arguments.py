"""Turns a layer's `Attention` into arguments for the Triton kernels that read or write its KV cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import Attention
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import AttentionTile

# The fields of a `Batch` that attention reads. Their alignment may vary, so no kernel is specialized on it.
BATCH_TABLES = ["query_starts", "context_lens", "page_starts", "pages"]


class Cache(NamedTuple):
    """A layer's paged KV cache and its KV scales."""

    k: tl.tensor  # [pages, kv_heads, page_size, head_dim]
    v: tl.tensor
    k_scales: tl.tensor  # [kv_heads, head_dim], or None
    v_scales: tl.tensor


class Layer(NamedTuple):
    """The constants of a layer that a kernel is compiled for. Most are described in `Attention`."""

    heads: int
    kv_heads: int
    group: int  # The GQA ratio: query heads for each KV head.
    head_dim: int
    padded_dim: int  # head_dim rounded up to a power of two, and at least 16.
    page_size: int
    page_stride: int
    scale: float
    softcap: float
    window: int
    is_causal: bool


def cache_of(attention: Attention, view: Callable[[Tensor], Tensor]) -> Cache:
    """The layer's `Cache`. `view` reinterprets the pages as the type that the kernel loads or stores."""
    return Cache(view(attention.keys), view(attention.values), attention.key_scales, attention.value_scales)


def layer_of(attention: Attention) -> Layer:
    """The layer's compile-time constants."""
    _, kv_heads, page_size, head_dim = attention.keys.shape
    return Layer(
        heads=attention.heads,
        kv_heads=kv_heads,
        group=attention.heads // kv_heads,
        head_dim=head_dim,
        padded_dim=max(16, next_power_of_2(head_dim)),
        page_size=page_size,
        page_stride=attention.keys.stride(0),
        scale=float(attention.scale),
        softcap=float(attention.softcap),
        window=attention.window,
        is_causal=attention.is_causal,
    )


def pass_arguments(target: Target, attention: Attention, tile: AttentionTile) -> dict[str, Any]:
    """The launch arguments that the context, prefix and decode passes have in common.

    A tile of scores is BLOCK_M query rows by BLOCK_N KV positions.
    """
    return {
        "cache": cache_of(attention, target.readable),
        "LAYER": layer_of(attention),
        "BLOCK_M": tile.rows,
        "BLOCK_N": tile.span,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
        "launch_pdl": target.uses_pdl,
    }
