"""A layer's paged KV cache, as an argument of the Numba kernels that write and read it."""

from typing import Any, NamedTuple

import torch

from tp_engine.kernels.attention.cpu.int16 import HEAD_UNIT
from tp_engine.kernels.gemm.cpu.dots import Dots, Int16Pairs
from tp_engine.kernels.ops import Attention, format_of
from tp_engine.kernels.runtime.cpu.intrinsics import I64, Numbers, Stored, Typed, instruction
from tp_engine.kernels.runtime.cpu.number_types import gain_of
from tp_engine.kernels.runtime.cpu.workspace import WORD_BYTES


class Cache(NamedTuple):
    """A layer's paged KV cache.

    Within a page, a head's keys are [head_dim, page_size] and its values are [page_size, head_dim], so that
    each is the right-hand operand of its GEMM as it lies. In an int16 cache an item is a word of two numbers,
    as int16.py describes.
    """

    keys: Stored
    values: Stored
    page_stride: int  # In items.
    kv_heads: int
    page_size: int
    head_dim: int
    item_bytes: int
    gain: float  # A GEMM's result over these pages must be multiplied by this. It is 1 except for fp8.


def holds_int16(attention: Attention, dots: Dots) -> bool:
    """Whether a back end with these dot products keeps int16 in the layer's pages, in place of float16.

    Only a float16 cache has the KV scales that balance a head's channels, which one scale then serves.
    """
    _, _, page_size, head_dim = attention.keys.shape
    is_whole_words = head_dim % HEAD_UNIT == 0 and page_size % 2 == 0 and attention.keys.stride(0) % 2 == 0
    return dots.has_pairs and attention.keys.dtype == torch.float16 and is_whole_words


def cache_of(attention: Attention, dots: Dots) -> tuple[Cache, Any]:
    """The layer's `Cache`, and the Numba pointer type of its items, which selects a kernel's variant."""
    keys = attention.keys
    _, kv_heads, page_size, head_dim = keys.shape
    is_int16 = holds_int16(attention, dots)
    item_bytes = WORD_BYTES if is_int16 else keys.itemsize
    cache = Cache(
        keys=keys,
        values=attention.values,
        page_stride=keys.stride(0) * keys.itemsize // item_bytes,
        kv_heads=kv_heads,
        page_size=page_size,
        head_dim=head_dim,
        item_bytes=item_bytes,
        gain=gain_of(format_of(keys)),
    )
    return cache, Int16Pairs(dots) if is_int16 else Numbers(format_of(keys))


@instruction(int, Stored)
def numbers_in_item(b: Any, items: Typed) -> Any:
    """2 for an int16 cache, and otherwise 1. It is a constant, so a branch on it costs nothing."""
    return I64(2 if isinstance(items.kind, Int16Pairs) else 1)
