"""A layer's paged KV cache, as an argument of the Numba kernels that write and read it."""

from typing import Any, NamedTuple

from tp_engine.kernels.ops import Attention, format_of
from tp_engine.kernels.runtime.cpu.intrinsics import Numbers, Stored
from tp_engine.kernels.runtime.cpu.number_types import gain_of


class Cache(NamedTuple):
    """A layer's pages. For tiles, a head's keys are [head_dim, page_size] and its values the transpose."""

    keys: Stored
    values: Stored
    page_stride: int
    kv_heads: int
    page_size: int
    head_dim: int
    item_bytes: int
    gain: float  # What a tile's sums over these pages must be multiplied by.


def cache_of(attention: Attention) -> Cache:
    _, kv_heads, page_size, head_dim = attention.keys.shape
    return Cache(
        keys=attention.keys,
        values=attention.values,
        page_stride=attention.keys.stride(0),
        kv_heads=kv_heads,
        page_size=page_size,
        head_dim=head_dim,
        item_bytes=attention.keys.itemsize,
        gain=gain_of(format_of(attention.keys)),
    )


def cache_pointer_type(attention: Attention) -> Any:
    return Numbers(format_of(attention.keys))
