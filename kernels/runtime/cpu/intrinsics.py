"""Extensions to Numba for the CPU kernels: typed pointers, a SIMD vector type, and intrinsics in LLVM IR.

Throughout the CPU kernels, `b` is llvmlite's IR builder.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tp_engine.quantization.formats import ITEM_BYTES

CPU_FEATURES = (numba.config.CPU_FEATURES or get_host_cpu_features()).split(",")
# NEON's 32 registers of 4 floats serve as 16 registers of 8, which is what AVX2 has.
LANES = 16 if "+avx512f" in CPU_FEATURES else 8

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)

Bytes: Any = types.CPointer(types.uint8)
Floats: Any = types.CPointer(types.float32)
Ints: Any = types.CPointer(types.int32)
Longs: Any = types.CPointer(types.int64)
# In an annotation: a pointer whose type is left open, so that one source serves every format.
Stored: Any = types.CPointer(types.Opaque("stored"))

# For the functions that kernels call. Python never does, so they need no wrappers, which are slow to compile.
subroutine = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For a function around a tile. Numba would otherwise compile the tile again at each level of calls.
inlined = njit(error_model="numpy", inline="always")


class Rows(NamedTuple):
    """A float32 matrix with a unit column stride."""

    data: Floats
    stride: int


class Typed(NamedTuple):
    """A `Stored` pointer as an instruction receives it: its LLVM value and its Numba type."""

    address: Any
    kind: Any


class Numbers(types.CPointer):
    """A pointer to numbers of a type that Numba need not know, such as bfloat16."""

    def __init__(self, number_type: str) -> None:
        self.number_type = number_type
        element = types.Integer.from_bitwidth(8 * ITEM_BYTES[number_type], signed=False)
        super().__init__(types.float32 if number_type == "float32" else element)
        self.name = f"{number_type}_numbers"

    @property
    def key(self) -> str:
        return self.name


class Register(types.Type):
    """The Numba type of an LLVM vector."""

    def __init__(self, name: str, llvm_type: ir.Type) -> None:
        super().__init__(name)
        self.llvm_type = llvm_type


register_model(Numbers)(models.PointerModel)
register_model(Register)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_type))
vector = Register("vector", FLOATS)
mask = Register("mask", ir.VectorType(ir.IntType(1), LANES))
SCALARS = {int: types.int64, float: types.float32, bool: types.boolean}


def fields_of(annotation: Any) -> list[Any] | None:
    """The annotations of a NamedTuple's fields, or None for anything else."""
    return list(annotation.__annotations__.values()) if hasattr(annotation, "_fields") else None


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(b, *values)` callable from a kernel, with arguments of the given types.

    A NamedTuple arrives as one of LLVM values, and a scalar given for a vector fills its lanes.
    """

    def declare(emit: Callable[..., Any]) -> Any:
        def typed(typing_context: Any, *given: Any) -> Any:
            def generate(context: Any, b: Any, signature: Any, packed: Any) -> Any:
                return emit(b, *_convert_all(context, b, packed[0], given, parameters))

            return SCALARS.get(result, result)(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typed)

    return declare


def _convert_all(context: Any, b: Any, packed: Any, given: Any, wanted: Any) -> list[Any]:
    arguments = zip(cgutils.unpack_tuple(b, packed), given, wanted, strict=True)
    return [_convert(context, b, *argument) for argument in arguments]


def _convert(context: Any, b: Any, value: Any, given: Any, wanted: Any) -> Any:
    if fields := fields_of(wanted):
        return wanted(*_convert_all(context, b, value, given, fields))
    if wanted is Stored:
        return Typed(value, given)
    if wanted is vector and given != vector:
        return spread(b, context.cast(b, value, given, types.float32))
    return context.cast(b, value, given, SCALARS.get(wanted, wanted))


def flatten(groups: Iterable[Any]) -> list[Any]:
    """List the LLVM values in some of an instruction's NamedTuples."""
    return [field.address if isinstance(field, Typed) else field for group in groups for field in group]


def unflatten(groups: Iterable[Any], values: Iterator[Any]) -> list[Any]:
    """Rebuild the same NamedTuples around other values. This is the inverse of `flatten`."""

    def replacement(field: Any) -> Any:
        return Typed(next(values), field.kind) if isinstance(field, Typed) else next(values)

    return [type(group)(*map(replacement, group)) for group in groups]


def call(b: Any, name: str, result: ir.Type, *values: Any) -> Any:
    """Emit a call of an external function or an LLVM intrinsic, by its name."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def every(kind: ir.VectorType, value: float) -> Any:
    """Return a constant vector with `value` in every lane."""
    return kind([value] * kind.count)


def spread(b: Any, scalar: Any, lanes: int = LANES) -> Any:
    """Broadcast a scalar that is known only at run time to a vector."""
    blank = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first_lane = every(ir.VectorType(I32, lanes), 0)
    return b.shuffle_vector(b.insert_element(blank, scalar, I32(0)), blank, first_lane)


def split(b: Any, values: Any) -> list[Any]:
    """Split a long vector into vectors of LANES."""
    starts = range(0, values.type.count, LANES)
    return [b.shuffle_vector(values, values, WORDS(list(range(start, start + LANES)))) for start in starts]


def fused(b: Any, x: Any, y: Any, z: Any) -> Any:
    """Emit the fused multiply-add x * y + z."""
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def offset(b: Any, pointer: Any, *terms: tuple[Any, Any]) -> Any:
    """Advance a pointer by index * stride for each term. Either factor may be a Python int."""
    for term in terms:
        index, stride = (I64(factor) if isinstance(factor, int) else factor for factor in term)
        pointer = b.gep(pointer, [b.mul(index, stride)])
    return pointer


def divide_up(b: Any, count: Any, size: Any) -> Any:
    """Emit an unsigned division that rounds up."""
    return b.udiv(b.add(count, b.sub(size, I64(1))), size)


def read(b: Any, address: Any, kind: ir.Type) -> Any:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def write(b: Any, address: Any, value: Any) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=1)


def define_operator(symbol: Any, result: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Give a binary operator its meaning for two vectors, or for a vector and a scalar."""
    type_callable(symbol)(lambda context: lambda x, y: result if vector in (x, y) else None)

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        operands = zip(values, signature.args, strict=True)
        return emit(b, *(_convert(context, b, value, given, vector) for value, given in operands))

    for operands in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(symbol, *operands)(generate)


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _advance(context: Any, b: Any, signature: Any, values: Any) -> Any:
    pointer, count = values
    return b.gep(pointer, [context.cast(b, count, signature.args[1], types.int64)])


def ceil_div(count: int, size: int) -> int:
    """Divide a count that is not negative, rounding up. Both Python and kernels may call it."""
    return (count + size - 1) // size


type_callable(ceil_div)(lambda context: lambda count, size: types.int64)


@lower_builtin(ceil_div, types.Integer, types.Integer)
def _ceil_div(context: Any, b: Any, signature: Any, values: Any) -> Any:
    operands = zip(values, signature.args, strict=True)
    count, size = (context.cast(b, value, given, types.int64) for value, given in operands)
    return divide_up(b, count, size)


@intrinsic
def recast(typing_context: Any, pointer: Any, element: Any) -> Any:
    """Return the same address as a pointer to another type."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.bitcast(values[0], context.get_value_type(result))

    return result(pointer, element), generate


@instruction(Floats, Rows, int)
def row_of(b: Any, matrix: Rows, index: Any) -> Any:
    return offset(b, matrix.data, (index, matrix.stride))


@instruction(bool, Stored)
def is_given(b: Any, pointer: Typed) -> Any:
    """Whether a pointer argument was a tensor rather than None."""
    return b.icmp_unsigned("!=", b.ptrtoint(pointer.address, I64), I64(0))


@instruction(int, Longs, int)
def fetch_add(b: Any, word: Any, amount: Any) -> Any:
    """Add to a word atomically, and return its old value."""
    return b.atomic_rmw("add", word, amount, "acq_rel")
