"""What launchers compute on the host. An eager step runs this in every layer, and Triton's own are slow."""

from functools import lru_cache

import triton.language as tl


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@lru_cache(maxsize=None, typed=True)
def constant(value: str | float | bool) -> tl.constexpr:
    """A field of a tuple argument that the kernel is compiled for. Equal ones are one object, for speed."""
    return tl.constexpr(value)
