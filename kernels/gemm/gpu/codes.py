"""Unpack codes of under 8 bits: [rows, words] int32 of eight nibbles each, to [rows, 8 * words] float32.

No conversion instruction is used. Each code's bits are moved to where a float has the value that they mean.
An integer code comes out too large by a bias. Its reader takes that off in a multiply-add that it needs
anyway, which saves an instruction for each weight.
"""

import triton
import triton.language as tl


@triton.jit
def unpack_words(words: tl.tensor, high: tl.tensor, thirty_two: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """`high` is None, or for 5 and 6 bits holds the upper bits of each word's eight codes."""
    even = tl.interleave(
        tl.interleave(_code(words, high, thirty_two, CODES, 0), _code(words, high, thirty_two, CODES, 4)),
        tl.interleave(_code(words, high, thirty_two, CODES, 2), _code(words, high, thirty_two, CODES, 6)),
    )
    odd = tl.interleave(
        tl.interleave(_code(words, high, thirty_two, CODES, 1), _code(words, high, thirty_two, CODES, 5)),
        tl.interleave(_code(words, high, thirty_two, CODES, 3), _code(words, high, thirty_two, CODES, 7)),
    )
    return tl.interleave(even, odd)


@triton.jit
def _code(
    words: tl.tensor, high: tl.tensor, thirty_two: tl.tensor, CODES: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """The number that code INDEX of each word stands for, plus its bias."""
    if CODES == "e2m1":
        # The sign goes to a float's sign, and the other three bits to where its exponent meets its mantissa.
        bits = (words << (28 - 4 * INDEX) >> 6) & -0x7E400000  # 0x81C00000
        number = bits.to(tl.float32, bitcast=True) * 2.0**126
    else:
        # The code's byte goes to the top of a mantissa, under an exponent that makes the code's lowest bit
        # worth 1. An instruction takes one constant. The compiler cannot see through `thirty_two`, so the
        # exponent stays in a register, and one instruction both masks the code and sets it.
        HIGH_BITS: tl.constexpr = _bits_of(CODES) - 4
        PLACE: tl.constexpr = _place_of(CODES, INDEX)
        exponent = ((150 - PLACE) << 18) * thirty_two
        bits = (_moved(words, PLACE - 4 * INDEX) & (0xF << PLACE)) | exponent
        if high is not None:
            bits |= _moved(high, PLACE + 4 - INDEX * HIGH_BITS) & (((1 << HIGH_BITS) - 1) << (PLACE + 4))
        number = bits.to(tl.float32, bitcast=True)
    return number


@triton.jit
def _moved(bits: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    if LEFT >= 0:
        moved = bits << LEFT
    else:
        moved = (bits.to(tl.uint32, bitcast=True) >> -LEFT).to(tl.int32, bitcast=True)
    return moved


@triton.constexpr_function
def _bits_of(codes: str) -> int:
    return {"int4": 4, "int5": 5, "int6": 6}[codes]


@triton.constexpr_function
def _place_of(codes: str, column: int) -> int:
    """Of a code's lowest bit in the mantissa. The higher that is, the smaller the bias and its rounding."""
    place: int = 23 - _bits_of(codes) - (4 if column % 2 == 0 else 0)
    return place


@triton.constexpr_function
def _bias_of(codes: str, column: int) -> float:
    return float(2 ** (23 - _place_of(codes, column)) + 2 ** (_bits_of(codes) - 1))


@triton.constexpr_function
def has_biases(codes: str) -> bool:
    return codes in ("int4", "int5", "int6")


@triton.jit
def code_biases(CODES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """[1, 1, RUN]: by how much each code of a run is too large."""
    is_even = tl.arange(0, RUN)[None, None, :] % 2 == 0
    return tl.where(is_even, _bias_of(CODES, 0), _bias_of(CODES, 1))
