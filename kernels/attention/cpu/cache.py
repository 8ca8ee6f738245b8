"""A layer's paged KV cache, as an argument of the Numba kernels that write and read it."""

from typing import Any, NamedTuple

from tp_engine.kernels.ops import Attention, format_of
from tp_engine.kernels.runtime.cpu.intrinsics import Numbers, Stored
from tp_engine.kernels.runtime.cpu.number_types import gain_of


class Cache(NamedTuple):
    """A layer's paged KV cache.

    Within a page, a head's keys are [head_dim, page_size] and its values are [page_size, head_dim], so that
    each is the right-hand operand of its GEMM as it lies.
    """

    keys: Stored
    values: Stored
    page_stride: int
    kv_heads: int
    page_size: int
    head_dim: int
    item_bytes: int
    gain: float  # A GEMM's result over these pages must be multiplied by this. It is 1 except for fp8.


def cache_of(attention: Attention) -> Cache:
    """The layer's `Cache`."""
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
    """The Numba pointer type of the cache's elements, which selects the compiled variant of a kernel."""
    return Numbers(format_of(attention.keys))
