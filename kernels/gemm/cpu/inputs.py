"""LLVM IR that writes a row of a matmul's inputs as its tiles read it: copied, rescaled or rounded."""

from typing import Any

from numba import types
from numba.core import cgutils

from tp_engine.kernels.gemm.cpu.groups import prepare_float_groups
from tp_engine.kernels.gemm.cpu.panels import Operands, Packed, Packing, Panels
from tp_engine.kernels.gemm.cpu.rounding import FLOAT, in_whole_chunks, round_to_int8, round_to_int16
from tp_engine.kernels.runtime.cpu.intrinsics import (
    I32,
    I64,
    Floats,
    Rows,
    call,
    divide_up,
    instruction,
    offset,
)


@instruction(types.void, Panels, Floats, Floats, int, int)
def prepare_inputs(b: Any, weights: Panels, x: Any, tile: Any, row: Any, rows: Any) -> None:
    """Write one of a tile's rows. All its rows together take `rows * weights.input_stride` floats."""
    kind = weights.data.kind
    if isinstance(kind, Packed) and kind.packing.is_integer:
        span_words = I64(kind.packing.span_words)
        _round_row(
            b, kind.packing, weights, x, Rows(offset(b, tile, (row, span_words)), b.mul(rows, span_words))
        )
        return
    out = offset(b, tile, (row, weights.input_stride))
    if not isinstance(kind, Packed):
        cgutils.raw_memcpy(b, out, x, weights.columns, 4)
        return
    if kind.packing.format.is_permuted:
        _gather(b, x, weights.order, weights.columns, out)
        x = out
    prepare_float_groups(b, kind.packing.format, x, weights.columns, out)


def _round_row(b: Any, packing: Packing, weights: Panels, x: Any, spans: Rows) -> None:
    span = I64(packing.span)
    with cgutils.for_range(b, divide_up(b, weights.columns, span)) as loop:
        first = b.mul(loop.index, span)
        numbers = b.gep(x, [first])
        if packing.format.is_permuted:
            numbers = cgutils.alloca_once(b, FLOAT, packing.span)
            _gather(b, x, b.gep(weights.order, [first]), span, numbers)
        count = call(b, "llvm.umin.i64", I64, span, b.sub(weights.columns, first))
        rounded = offset(b, spans.data, (loop.index, spans.stride))
        if packing.operands is Operands.INT16:
            round_to_int16(b, numbers, "float32", count, b.gep(weights.column_scales, [first]), rounded)
        elif packing.format.group:
            round_to_int8(b, packing, numbers, rounded)
        else:
            round_to_int8(b, packing, in_whole_chunks(b, numbers, 4, count, packing.span), rounded)


def _gather(b: Any, x: Any, order: Any, columns: Any, out: Any) -> None:
    with cgutils.for_range(b, columns) as column:
        source = b.load(b.gep(order, [column.index]))
        is_filling = b.icmp_signed("<", source, I32(0))
        value = b.load(b.gep(x, [b.select(is_filling, I32(0), source)]))
        b.store(b.select(is_filling, FLOAT(0), value), b.gep(out, [column.index]))
