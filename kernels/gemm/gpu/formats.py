"""Loads and dequantizes weights in Triton kernels. No other GPU file knows how a matrix is stored.

Every format is read as (code * scale + shift) * row scale, with a scale and a shift for each group of
columns. A GEMM applies the row's scale to its accumulator. A stack of experts is read as one tall matrix.

Codes of under 8 bits are unpacked with no conversion instruction: each code's bits are moved to where a float
has the value that they mean. An integer code comes out too large by a bias. Its reader takes that off in a
multiply-add that it needs anyway, which saves an instruction for each weight. GGUF's IQ codes are looked
up in a table that lies in four registers.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.conversions import widen
from tp_engine.kernels.runtime.gpu.host import constant
from tp_engine.kernels.runtime.gpu.pdl import prefetch
from tp_engine.kernels.runtime.gpu.target import IS_COMPILED, Target
from tp_engine.kernels.runtime.gpu.workspace import FP8_GEMM_FORMATS
from tp_engine.quantization.formats import CODE_BITS, CODE_TABLES, WeightFormat

LOAD_BITS = 128  # The widest load that a thread can make with one instruction.
PREFETCH_BYTES = tl.constexpr(64)  # The L2 cache fetches at least this much from memory at a time.
WORD_TYPES = {1: torch.uint8, 2: torch.uint16, 4: torch.int32}  # Each holds eight fields of so many bits.


class GroupPlanes(NamedTuple):
    """The group-wise scales and offsets, as a kernel's argument. All but the scales may be None.

    The fields are as in `WeightFormat`.
    """

    scales: tl.tensor  # [rows, columns / GROUP]
    zeros: tl.tensor
    mins: tl.tensor
    block_scales: tl.tensor  # [rows, columns / BLOCK]
    block_mins: tl.tensor
    BLOCK: tl.constexpr
    ROW_UNIT: tl.constexpr  # A row has a multiple of this many groups.
    ARE_EXPONENTS: tl.constexpr  # The scales are e8m0.
    HAVE_SHIFTS: tl.constexpr
    LOWEST_CODE: tl.constexpr


class Weights(NamedTuple):
    """A `Matrix` as a kernel's argument. A plane that its format lacks is None."""

    codes: tl.tensor  # [rows, columns], or below 8 bits [rows, columns / 8] words of eight codes
    high: tl.tensor  # [rows, columns / 8]: the upper bits of the codes in each of those words
    groups: GroupPlanes
    row_scales: tl.tensor  # [rows]
    bias: tl.tensor  # [rows]
    pairs: tl.tensor  # `pair_table`, for `load_fragments`
    columns: tl.tensor
    COLUMN_UNIT: tl.constexpr  # The columns are a multiple of this, so a tile that divides it needs no mask.
    CODES: tl.constexpr  # As in `WeightFormat`.
    GROUP: tl.constexpr  # 0 if `groups` is None. Triton 3.6 cannot test a tuple that holds a None for that.


@cache
def pair_table(device: torch.device) -> Tensor:
    """Return the constants that `load_fragments` must load. The back end makes them before any capture."""
    return torch.tensor([0, 1, 2, 3, 32, 32, 32, 32], dtype=torch.int32, device=device)


def weights_of(matrix: Matrix, target: Target, pairs: Tensor | None = None) -> Weights:
    """Build the kernel argument for a packed matrix. Only the GEMMs need `pairs`."""
    format = matrix.format
    return Weights(
        codes=matrix.data.view(WORD_TYPES[format.low_bits])
        if format.bits < 8
        else target.readable(matrix.data),
        high=None if matrix.high is None else matrix.high.view(WORD_TYPES[format.high_bits]),
        groups=_groups_of(matrix, target, pairs is not None) if format.group else None,  # type: ignore[arg-type]
        row_scales=matrix.row_scales if format.group else matrix.scales,
        bias=matrix.bias,
        pairs=pairs,
        columns=matrix.columns,
        COLUMN_UNIT=constant(128 if pairs is not None and matrix.columns % 128 == 0 else 1),
        CODES=constant(format.codes),
        GROUP=constant(format.group),
    )


def _groups_of(matrix: Matrix, target: Target, is_for_gemm: bool) -> GroupPlanes:
    format = matrix.format
    assert matrix.scales is not None
    return GroupPlanes(
        scales=target.readable(matrix.scales),
        zeros=matrix.zeros,
        mins=matrix.mins,
        block_scales=matrix.block_scales,
        block_mins=matrix.block_mins,
        BLOCK=constant(format.block),
        # Once it knows their alignment, the compiler copies a GEMM's scales ahead, with its codes.
        ROW_UNIT=constant(math.gcd(4, matrix.columns // format.group) if is_for_gemm else 1),
        ARE_EXPONENTS=constant(format.scales == "e8m0"),
        HAVE_SHIFTS=constant(format.offsets is not None),
        LOWEST_CODE=constant(-(2 ** (format.bits - 1))),
    )


def codes_per_load(matrix: Matrix) -> int:
    """Return how many codes a thread gets from one load, which has 16 bytes, or 8 for 2-bit fields."""
    bits = matrix.format.bits
    return LOAD_BITS // (4 if bits < 8 else bits)


def suits_fp8_instructions(target: Target, matrix: Matrix, dtype: torch.dtype) -> bool:
    """Whether fp8 tensor cores can use the codes as they are, once the inputs are rounded to fp8."""
    return target.has_fp8 and matrix.format in FP8_GEMM_FORMATS and dtype != torch.float32


@triton.constexpr_function
def scaled_run(group: int, limit: int) -> int:
    """Return the length of the aligned runs of columns that never straddle two groups.

    It is the largest power of two that divides `group`, up to `limit`, which is a power of two too. A
    `group` of 0 is the whole row.
    """
    return min(group & -group, limit) if group else limit


@triton.jit
def within(index: tl.tensor, end: tl.tensor, weights: Weights, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Return the mask index < end along a row. The compiler drops it where no tile passes the row's end."""
    return (index < end) | (weights.COLUMN_UNIT % BLOCK_K == 0)


@triton.jit
def load_weights(weights: Weights, rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Load a [rows, BLOCK_K] tile of weights from column `start`, and apply the group-wise scales.

    The caller converts the tile with `widen`, and applies the per-row scales.
    """
    tile = load_codes(weights, rows, start, BLOCK_K)
    if weights.GROUP > 0:
        RUN: tl.constexpr = scaled_run(weights.GROUP, BLOCK_K)
        scales, shifts = load_groups(weights, rows, start, BLOCK_K, RUN)
        runs = tl.reshape(widen(tile, tl.float32), [rows.shape[0], BLOCK_K // RUN, RUN]) * scales[:, :, None]
        if has_biases(weights.CODES):
            runs += shifts[:, :, None] - code_biases(weights.CODES, RUN) * scales[:, :, None]
        elif weights.groups.HAVE_SHIFTS:
            runs += shifts[:, :, None]
        tile = tl.reshape(runs, [rows.shape[0], BLOCK_K])
    return tile


@triton.jit
def load_fragments(weights: Weights, rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Load a tile as `load_weights` does, for the left operand of a `tl.dot`.

    A tensor-core fragment gives each of four threads one pair of columns from every eight. So each of them
    reads the whole word of eight codes and unpacks only its own pair, and the unpacked tile never passes
    through shared memory. Triton lays the work out so only if everything in it comes from a load or a
    constant. That is why a pair's number is loaded from `weights.pairs`, and is not a `tl.arange`.
    """
    if is_in_words(weights.CODES):
        words, high = _load_words(weights, rows, start, BLOCK_K)
        pair = tl.load(weights.pairs + tl.arange(0, 4))[None, None, :]
        thirty_two = tl.load(weights.pairs + 4 + tl.arange(0, 4))[None, None, :]
        LOW_BITS: tl.constexpr = _low_bits_of(weights.CODES)
        # One rotation brings both of a pair's integer codes to their places in the mantissa.
        MOVED: tl.constexpr = _place_of(weights.CODES, 0) if has_biases(weights.CODES) else 0
        if MOVED > 0:
            words = _rotated(words[:, :, None], (MOVED - pair * (2 * LOW_BITS)) & 31)
        else:
            words = words[:, :, None] >> (pair * (2 * LOW_BITS))
        if weights.high is not None:
            high = high[:, :, None] >> (pair * (2 * (_bits_of(weights.CODES) - LOW_BITS)))
        if is_looked_up(weights.CODES):
            words = look_up(words, weights.CODES)

        RUN: tl.constexpr = scaled_run(weights.GROUP, BLOCK_K)
        scales, shifts = load_groups(weights, rows, start, BLOCK_K, RUN)
        even = _code(words, None if weights.high is None else high, thirty_two, weights.CODES, 0, MOVED)
        odd = _code(words, None if weights.high is None else high, thirty_two, weights.CODES, 1, MOVED)
        tile = tl.interleave(
            _scaled(even, scales, shifts, weights, 0), _scaled(odd, scales, shifts, weights, 1)
        )
    else:
        tile = load_weights(weights, rows, start, BLOCK_K)
    return tile


@triton.jit
def _scaled(
    codes: tl.tensor, scales: tl.tensor, shifts: tl.tensor, weights: Weights, PARITY: tl.constexpr
) -> tl.tensor:
    """Apply each run's scale and shift to the codes of the even or the odd columns, [rows, words, 4]."""
    ROWS: tl.constexpr = codes.shape[0]
    COLUMNS: tl.constexpr = 4 * codes.shape[1]
    runs = tl.reshape(codes, [ROWS, scales.shape[1], COLUMNS // scales.shape[1]]) * scales[:, :, None]
    if has_biases(weights.CODES):
        runs += (shifts - _bias_of(weights.CODES, PARITY) * scales)[:, :, None]
    elif weights.groups.HAVE_SHIFTS:
        runs += shifts[:, :, None]
    return tl.reshape(runs, [ROWS, COLUMNS])


@triton.jit
def _load_words(
    weights: Weights, rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load a tile's words of eight codes and of any upper bits, each as int32 [rows, BLOCK_K / 8]."""
    word = start // 32 * 4 + tl.arange(0, BLOCK_K // 8)[None, :]
    row_words = weights.columns // 32 * 4  # Written so, the compiler sees that rows are 16-byte aligned.
    place = rows[:, None].to(tl.int64) * row_words + word
    exists = within(word, row_words, weights, BLOCK_K)
    words = tl.load(weights.codes + place, exists, other=0).to(tl.int32)
    high = words
    if weights.high is not None:
        high = tl.load(weights.high + place, exists, other=0).to(tl.int32)
    return words, high


@triton.jit
def load_codes(weights: Weights, rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Load a [rows, BLOCK_K] tile of codes from column `start`, for `widen`.

    They still include any `code_biases`. Those past the matrix's last column are finite.
    """
    if is_in_words(weights.CODES):
        words, high = _load_words(weights, rows, start, BLOCK_K)
        thirty_two = tl.minimum(weights.columns, 32)
        codes = unpack_words(words, None if weights.high is None else high, thirty_two, weights.CODES)
    else:
        column = start + tl.arange(0, BLOCK_K)[None, :]
        place = rows[:, None].to(tl.int64) * weights.columns + column
        codes = tl.load(weights.codes + place, within(column, weights.columns, weights, BLOCK_K), other=0.0)
    return codes


@triton.jit
def prefetch_codes(weights: Weights, rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr) -> None:
    """Start to bring the tile that `load_codes` would load into the L2 cache."""
    ITEM_BYTES: tl.constexpr = weights.codes.dtype.element_ty.primitive_bitwidth // 8
    PER_ITEM: tl.constexpr = 8 if is_in_words(weights.CODES) else 1
    STRIDE: tl.constexpr = PREFETCH_BYTES // ITEM_BYTES * PER_ITEM  # In columns.
    column = start + tl.arange(0, (BLOCK_K + STRIDE - 1) // STRIDE)[None, :] * STRIDE
    place = rows[:, None].to(tl.int64) * weights.columns + tl.minimum(column, weights.columns - 1)
    prefetch(weights.codes + place // PER_ITEM)


@triton.jit
def load_groups(
    weights: Weights, rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load the scale and the shift of each run of a tile, as float32 [rows, BLOCK_K / RUN].

    Both are 0 past the matrix's last column.
    """
    rows = rows[:, None].to(tl.int64)
    run = start // BLOCK_K * (BLOCK_K // RUN) + tl.arange(0, BLOCK_K // RUN)[None, :]
    group = run // (weights.GROUP // RUN)
    row_groups = weights.columns // (weights.GROUP * weights.groups.ROW_UNIT) * weights.groups.ROW_UNIT
    place = rows * row_groups + group
    exists = within(group, row_groups, weights, BLOCK_K)

    stored = tl.load(weights.groups.scales + place, exists, other=0.0)
    if weights.groups.ARE_EXPONENTS:
        bits = tl.maximum(stored.to(tl.int32) << 23, 1 << 22)  # The byte 0 is 2^-127, a subnormal.
        scales = bits.to(tl.float32, bitcast=True)
    else:
        scales = widen(stored, tl.float32)
    if weights.groups.block_scales is not None:
        block_place = rows * (weights.columns // weights.groups.BLOCK) + run // (weights.groups.BLOCK // RUN)
        scales *= tl.load(weights.groups.block_scales + block_place, exists, other=0.0).to(tl.float32)

    if weights.groups.zeros is not None:
        shifts = -widen(tl.load(weights.groups.zeros + place, exists, other=0), tl.float32) * scales
    elif weights.groups.mins is not None:
        mins = widen(tl.load(weights.groups.mins + place, exists, other=0.0), tl.float32)
        if weights.groups.block_mins is not None:
            mins *= tl.load(weights.groups.block_mins + block_place, exists, other=0.0).to(tl.float32)
        shifts = mins - weights.groups.LOWEST_CODE * scales
    else:
        shifts = tl.full(scales.shape, 0.0, tl.float32)
    return scales, shifts


@triton.jit
def unpack_words(words: tl.tensor, high: tl.tensor, thirty_two: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """Unpack int32 [rows, words], of eight codes each, to float32 [rows, 8 * words].

    `high` is None, or for 3, 5 and 6 bits holds the upper bits of each word's eight codes.
    """
    if is_looked_up(
        CODES
    ):  # Then `words` has a byte for each of the first four codes, and `high` for the rest.
        high = look_up(words >> 16, CODES)
        words = look_up(words, CODES)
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
    words: tl.tensor,
    high: tl.tensor,
    thirty_two: tl.tensor,
    CODES: tl.constexpr,
    INDEX: tl.constexpr,
    MOVED: tl.constexpr = 0,
) -> tl.tensor:
    """Return the number that code INDEX of each word stands for, plus its bias.

    Words of integer codes may have been rotated left by MOVED bits already.
    """
    if CODES == "e2m1":
        # The sign goes to a float's sign, and the other three bits to where its exponent meets its mantissa.
        bits = (words << (28 - 4 * INDEX) >> 6) & -0x7E400000  # 0x81C00000
        number = bits.to(tl.float32, bitcast=True) * 2.0**126
    elif is_looked_up(CODES):
        # The byte becomes the end of the mantissa of 2^23, in which its lowest bit is worth 1.
        bits = permute_bytes(words if INDEX < 4 else high, 0x4B000000, 0x7440 + INDEX % 4)
        number = bits.to(tl.float32, bitcast=True) * _unit_of(CODES) - (2**23 + 128) * _unit_of(CODES)
    else:
        # The code's byte goes to the top of a mantissa, under an exponent that makes the code's lowest bit
        # worth 1. An instruction takes one constant. The compiler cannot see through `thirty_two`, so the
        # exponent stays in a register, and one instruction both masks the code and sets it.
        LOW_BITS: tl.constexpr = _low_bits_of(CODES)
        HIGH_BITS: tl.constexpr = _bits_of(CODES) - LOW_BITS
        PLACE: tl.constexpr = _place_of(CODES, INDEX)
        exponent = ((150 - PLACE) << 18) * thirty_two
        bits = (_moved(words, PLACE - LOW_BITS * INDEX - MOVED) & (((1 << LOW_BITS) - 1) << PLACE)) | exponent
        if high is not None:
            HIGH_PLACE: tl.constexpr = PLACE + LOW_BITS
            bits |= _moved(high, HIGH_PLACE - INDEX * HIGH_BITS) & (((1 << HIGH_BITS) - 1) << HIGH_PLACE)
        number = bits.to(tl.float32, bitcast=True)
    return number


@triton.jit
def look_up(nibbles: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """Look the lowest four nibbles of each int32 up in the codes' table, and return the four bytes.

    Each byte is the table's integer plus 128. A permute picks among eight bytes, so each half of the table
    takes one, and a third picks between the halves.
    """
    within_half = nibbles & 0x7777
    first = permute_bytes(_table_word(CODES, 0), _table_word(CODES, 1), within_half)
    second = permute_bytes(_table_word(CODES, 2), _table_word(CODES, 3), within_half)
    return permute_bytes(first, second, ((nibbles >> 1) & 0x4444) | 0x3210)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """PTX's `prmt`: nibble i of `selectors`, from 0 to 7, picks byte i of the result from two int32."""
    low, high, selectors = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(selectors, tl.int32)
    if IS_COMPILED:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, is_pure=True, pack=1
        )
    else:  # The interpreter runs no assembly.
        picked = 0
        for place in tl.static_range(4):
            selector = selectors >> (4 * place)
            source = tl.where((selector & 4) == 0, low, high)
            picked |= ((source >> (8 * (selector & 3))) & 0xFF) << (8 * place)
    return picked


@triton.jit
def _rotated(bits: tl.tensor, left: tl.tensor) -> tl.tensor:
    """Rotate int32 left by 1 to 31 bits. The compiler would take three instructions for it."""
    if IS_COMPILED:
        rotated = tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $1, $2;", "=r,r,r", [bits, left], tl.int32, is_pure=True, pack=1
        )
    else:
        rotated = (bits << left) | ((bits >> (32 - left)) & ((1 << left) - 1))
    return rotated


@triton.jit
def _moved(bits: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """Shift left by LEFT bits, or logically right if LEFT is negative."""
    if LEFT >= 0:
        moved = bits << LEFT
    else:
        moved = (bits.to(tl.uint32, bitcast=True) >> -LEFT).to(tl.int32, bitcast=True)
    return moved


@triton.constexpr_function
def _bits_of(codes: str) -> int:
    return CODE_BITS[codes]


@triton.constexpr_function
def _low_bits_of(codes: str) -> int:
    return WeightFormat(codes, "float16", group=32).low_bits


@triton.constexpr_function
def is_in_words(codes: str) -> bool:
    """Whether codes of this type are loaded as words of eight."""
    return CODE_BITS[codes] < 8


@triton.constexpr_function
def is_looked_up(codes: str) -> bool:
    """Whether codes of this type go through `look_up`. E2M1 has a table too, but is a float already."""
    return codes in CODE_TABLES and codes != "e2m1"


@triton.constexpr_function
def _table_word(codes: str, index: int) -> int:
    """Return four entries of a table, each raised by 128, as the bytes of an int32."""
    entries = bytes(integer + 128 for integer in CODE_TABLES[codes].integers[4 * index : 4 * index + 4])
    return int.from_bytes(entries, "little", signed=True)


@triton.constexpr_function
def _unit_of(codes: str) -> float:
    return CODE_TABLES[codes].unit


@triton.constexpr_function
def _place_of(codes: str, column: int) -> int:
    """Return the position of a code's lowest bit in the mantissa.

    The higher it is, the smaller are the bias and its rounding error.
    """
    place: int = 23 - _bits_of(codes) - (_low_bits_of(codes) if column % 2 == 0 else 0)
    return place


@triton.constexpr_function
def _bias_of(codes: str, column: int) -> float:
    return float(2 ** (23 - _place_of(codes, column)) + 2 ** (_bits_of(codes) - 1))


@triton.constexpr_function
def has_biases(codes: str) -> bool:
    """Whether unpacked codes of this type are too large by `code_biases`."""
    return codes in ("int2", "int3", "int4", "int5", "int6")


@triton.jit
def code_biases(CODES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Return [1, 1, RUN]: by how much each unpacked code of a run is too large."""
    is_even = tl.arange(0, RUN)[None, None, :] % 2 == 0
    return tl.where(is_even, _bias_of(CODES, 0), _bias_of(CODES, 1))
