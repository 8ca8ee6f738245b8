"""LLVM IR that converts between float32 vectors and the types that weights, scales and KV pages are in."""

from typing import Any

from llvmlite import ir

from tp_engine.kernels.runtime.cpu.intrinsics import FLOATS, I8, I16, I32, LANES, WORDS, call, every, read

HALVES = ir.VectorType(ir.HalfType(), LANES)
BYTES = ir.VectorType(I8, LANES)
SHORTS = ir.VectorType(I16, LANES)
FP8_GAIN = 256.0
FP8_MAX = 448.0


def gain_of(number_type: str) -> float:
    """Return the factor that a tile's sums still need, which is cheaper than scaling each weight."""
    return FP8_GAIN if number_type == "fp8" else 1.0


def decode(b: Any, address: Any, number_type: str) -> Any:
    """Load one vector of stored numbers as float32."""
    if number_type == "float32":
        return read(b, address, FLOATS)
    if number_type in ("float16", "bfloat16"):
        return decode_halves(b, address, number_type, LANES)
    if number_type == "e8m0":
        return b.bitcast(b.shl(b.zext(read(b, address, BYTES), WORDS), every(WORDS, 23)), FLOATS)
    if number_type == "int8":
        return b.sitofp(b.sext(read(b, address, BYTES), WORDS), FLOATS)
    return b.fmul(decode_fp8(b, address, LANES), every(FLOATS, FP8_GAIN))


def decode_halves(b: Any, address: Any, number_type: str, count: int) -> Any:
    """Load `count` float16 or bfloat16 numbers as float32."""
    floats = ir.VectorType(ir.FloatType(), count)
    if number_type == "float16":
        return b.fpext(read(b, address, ir.VectorType(ir.HalfType(), count)), floats)
    words = ir.VectorType(I32, count)
    widened = b.zext(read(b, address, ir.VectorType(I16, count)), words)
    return b.bitcast(b.shl(widened, every(words, 16)), floats)


def decode_fp8(b: Any, address: Any, count: int) -> Any:
    """Load `count` fp8 numbers as float32, each divided by FP8_GAIN.

    That is the value which their bits have when they are moved into a float16's fields.
    """
    shorts = ir.VectorType(I16, count)
    codes = b.sext(read(b, address, ir.VectorType(I8, count)), shorts)
    bits = b.and_(b.shl(codes, every(shorts, 7)), every(shorts, ~0x4000))
    return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), count)), ir.VectorType(ir.FloatType(), count))


def encode(b: Any, value: Any, number_type: str) -> Any:
    """Convert a float32 vector to a KV cache's type, rounding to nearest even."""
    if number_type == "float32":
        return value
    if number_type == "float16":
        return b.fptrunc(value, HALVES)
    if number_type == "bfloat16":
        rounded = b.trunc(_round_off(b, b.bitcast(value, WORDS), 16), SHORTS)
        return b.select(b.fcmp_unordered("uno", value, value), every(SHORTS, 0x7FC0), rounded)
    return _encode_fp8(b, value)


def _encode_fp8(b: Any, value: Any) -> Any:
    largest = every(FLOATS, FP8_MAX)
    size = call(b, f"llvm.fabs.v{LANES}f32", FLOATS, value)
    size = b.select(b.fcmp_ordered("<", size, largest), size, largest)
    normal = b.sub(_round_off(b, b.bitcast(size, WORDS), 20), every(WORDS, 120 << 3))
    subnormal = b.bitcast(b.fadd(size, every(FLOATS, 2.0**14)), WORDS)  # The sum's last bit is worth 2^-9.
    code = b.select(b.fcmp_ordered("<", size, every(FLOATS, 2.0**-6)), subnormal, normal)
    sign = b.and_(b.lshr(b.bitcast(value, WORDS), every(WORDS, 24)), every(WORDS, 0x80))
    return b.trunc(b.or_(code, sign), BYTES)


def _round_off(b: Any, bits: Any, count: int) -> Any:
    """Drop the lowest `count` bits, rounding to nearest even."""
    odd = b.and_(b.lshr(bits, every(WORDS, count)), every(WORDS, 1))
    return b.lshr(b.add(b.add(bits, odd), every(WORDS, 2 ** (count - 1) - 1)), every(WORDS, count))
