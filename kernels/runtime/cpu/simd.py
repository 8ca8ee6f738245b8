"""SIMD operations on a vector of float32, for the CPU kernels.

They are plain LLVM IR, so one source compiles for AVX-512, AVX2 and NEON.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tp_engine.kernels.runtime.cpu.intrinsics import (
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    Floats,
    Stored,
    Typed,
    call,
    define_operator,
    every,
    fused,
    instruction,
    mask,
    offset,
    read,
    split,
    spread,
    vector,
    write,
)
from tp_engine.kernels.runtime.cpu.number_types import decode, encode

EXP_BLOCK = 4 * LANES
# A polynomial that fits 2^x from -0.5 to 0.5. The highest power comes first.
POWER_SERIES = (0.00132647271, 0.00967151286, 0.0555073375, 0.240222421, 0.693146978, 1.0)


def _number_type(pointer: Typed) -> str:
    return "float32" if pointer.kind is Floats else str(pointer.kind.number_type)


def _first_lanes(b: Any, count: Any) -> Any:
    return b.icmp_signed("<", WORDS(list(range(LANES))), spread(b, b.trunc(count, I32)))


@instruction(vector, Stored, int)
def load(b: Any, source: Typed, index: Any) -> Any:
    return decode(b, b.gep(source.address, [index]), _number_type(source))


@instruction(types.void, Stored, int, vector)
def store(b: Any, target: Typed, index: Any, value: Any) -> None:
    write(b, b.gep(target.address, [index]), encode(b, value, _number_type(target)))


def _load_upto(b: Any, source: Any, index: Any, end: Any, fill: float) -> Any:
    address = b.bitcast(b.gep(source, [index]), FLOATS.as_pointer())
    count = b.sub(end, index)
    result = cgutils.alloca_once(b, FLOATS)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(read(b, address, FLOATS), result)
        with part:
            arguments = address, I32(4), _first_lanes(b, count), every(FLOATS, fill)
            b.store(call(b, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *arguments), result)
    return b.load(result)


@instruction(vector, Floats, int, int)
def load_upto(b: Any, source: Any, index: Any, end: Any) -> Any:
    """Like `load`, but reads nothing from `end` on. Those lanes are 0."""
    return _load_upto(b, source, index, end, 0.0)


@instruction(vector, Floats, int, int)
def load_logits(b: Any, source: Any, index: Any, end: Any) -> Any:
    """Like `load_upto`, but the lanes from `end` on are -inf."""
    return _load_upto(b, source, index, end, -math.inf)


def _scatter(b: Any, address: Any, stride: Any, count: Any, encoded: Any) -> None:
    lanes = b.bitcast(cgutils.alloca_once_value(b, encoded), address.type)
    with cgutils.for_range(b, b.select(b.icmp_signed("<", count, I64(LANES)), count, I64(LANES))) as lane:
        b.store(b.load(b.gep(lanes, [lane.index])), offset(b, address, (lane.index, stride)))


@instruction(types.void, Stored, int, int, vector)
def scatter(b: Any, target: Typed, stride: Any, count: Any, value: Any) -> None:
    """Store the first `count` lanes, `stride` elements apart."""
    _scatter(b, target.address, stride, count, encode(b, value, _number_type(target)))


@instruction(types.void, Stored, int, int, vector)
def store_upto(b: Any, target: Typed, index: Any, end: Any, value: Any) -> None:
    """Like `store`, but writes nothing from `end` on."""
    address = b.gep(target.address, [index])
    count = b.sub(end, index)
    encoded = encode(b, value, _number_type(target))
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            write(b, address, encoded)
        with part:
            _scatter(b, address, 1, count, encoded)


def _reduce(b: Any, value: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    distance = LANES // 2
    while distance:
        partners = b.shuffle_vector(value, value, WORDS([lane ^ distance for lane in range(LANES)]))
        value = combine(b, value, partners)
        distance //= 2
    return b.extract_element(value, I32(0))


def sum_lanes(b: Any, value: Any) -> Any:
    return _reduce(b, value, ir.IRBuilder.fadd)


def larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def smaller(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


splat = instruction(vector, vector)(lambda b, value: value)
fma = instruction(vector, vector, vector, vector)(fused)
where = instruction(vector, mask, vector, vector)(ir.IRBuilder.select)
first_lanes = instruction(mask, int)(_first_lanes)
maximum = instruction(vector, vector, vector)(larger)  # If either is NaN, these two give the second.
minimum = instruction(vector, vector, vector)(smaller)
lane_sum = instruction(float, vector)(sum_lanes)
lane_max = instruction(float, vector)(lambda b, value: _reduce(b, value, larger))
lane_min = instruction(float, vector)(lambda b, value: _reduce(b, value, smaller))

define_operator(operator.add, vector, ir.IRBuilder.fadd)
define_operator(operator.sub, vector, ir.IRBuilder.fsub)
define_operator(operator.mul, vector, ir.IRBuilder.fmul)
define_operator(operator.truediv, vector, ir.IRBuilder.fdiv)
define_operator(operator.ge, mask, lambda b, x, y: b.fcmp_ordered(">=", x, y))


def _exp(b: Any, x: Any) -> Any:
    """e^x for x up to 88, within 2e-7 plus 2e-8 for each unit of x. It is 0 from -88 down, and keeps NaN."""
    floats = x.type
    words = ir.VectorType(I32, floats.count)
    x = larger(b, every(floats, -88.0), x)
    log2_e = every(floats, math.log2(math.e))
    rounder = every(floats, 1.5 * 2**23 + 127)  # Adding this leaves a biased exponent in the low bits.
    exponent = fused(b, x, log2_e, rounder)
    fraction = fused(b, x, log2_e, b.fsub(rounder, exponent))
    series = every(floats, POWER_SERIES[0])
    for coefficient in POWER_SERIES[1:]:
        series = fused(b, series, fraction, every(floats, coefficient))
    return b.fmul(series, b.bitcast(b.shl(b.bitcast(exponent, words), every(words, 23)), floats))


def capped_exp(b: Any, x: Any) -> Any:
    """Emit e^x, with x capped at 87 so that the result stays finite."""
    return _exp(b, smaller(b, every(x.type, 87.0), x))


exp = instruction(vector, vector)(capped_exp)


@instruction(vector, Floats, Floats, float)
def exp_block(b: Any, target: Any, source: Any, shift: Any) -> Any:
    """Store e^(source - shift) in `target` for EXP_BLOCK numbers, and return their sums by lane.

    One vector's chain of operations is so long that a core overlaps few of them. Here four go side by side.
    """
    block = read(b, source, ir.VectorType(ir.FloatType(), EXP_BLOCK))
    values = _exp(b, b.fsub(block, spread(b, shift, EXP_BLOCK)))
    write(b, target, values)
    return reduce(b.fadd, split(b, values))
