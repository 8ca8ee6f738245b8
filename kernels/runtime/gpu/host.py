"""Host-side helpers for kernel launches.

Triton has its own, but they are slow, and an eager step calls these in every layer.
"""

from functools import lru_cache

import triton.language as tl


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@lru_cache(maxsize=None, typed=True)
def constant(value: str | float | bool) -> tl.constexpr:
    """Wrap a field of a tuple argument as a compile-time constant. It is cached, for speed."""
    return tl.constexpr(value)
