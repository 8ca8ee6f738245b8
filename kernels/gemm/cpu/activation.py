"""The gated activations on the CPU. Each is up * gate * sigmoid(linear * gate + cubic * gate^3)."""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tp_engine.kernels.runtime.cpu.intrinsics import (
    I32,
    LANES,
    Floats,
    every,
    fused,
    instruction,
    offset,
    read,
    split,
    spread,
    vector,
    write,
)
from tp_engine.kernels.runtime.cpu.simd import capped_exp, larger, smaller

SIDE_BY_SIDE = 3
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


class Activation(NamedTuple):
    """The coefficients of one gated activation."""

    linear: float = 0.0  # 0 for a matrix that is not gated.
    cubic: float = 0.0
    limit: float = 0.0  # If set, the gate and the up are clamped,
    raises_up: bool = False  # and with this, the up is then raised by 1.


ACTIVATIONS = {
    None: Activation(),
    "silu": Activation(linear=1.0),
    "gelu_tanh": Activation(linear=GELU_SLOPE, cubic=0.044715 * GELU_SLOPE),
    "clamped_silu": Activation(linear=1.0),
    "clamped_swiglu": Activation(linear=1.702, raises_up=True),
}


def _activate(b: Any, gate: Any, up: Any, activation: Activation) -> Any:
    """Emit the activation, on vectors of any length."""
    floats = gate.type
    linear, cubic, limit = (spread(b, coefficient, floats.count) for coefficient in activation[:3])
    up_offset = spread(b, b.uitofp(activation.raises_up, ir.FloatType()), floats.count)
    gates = cgutils.alloca_once_value(b, gate)
    ups = cgutils.alloca_once_value(b, up)
    with b.if_then(b.fcmp_ordered("!=", activation.limit, ir.FloatType()(0))):
        b.store(smaller(b, limit, gate), gates)
        b.store(b.fadd(larger(b, b.fneg(limit), smaller(b, limit, up)), up_offset), ups)
    gate = b.load(gates)
    exponent = b.fmul(gate, fused(b, b.fmul(gate, gate), cubic, linear))
    denominator = b.fadd(every(floats, 1.0), capped_exp(b, b.fsub(every(floats, 0.0), exponent)))
    return b.fdiv(b.fmul(gate, b.load(ups)), denominator)


activate = instruction(vector, vector, vector, Activation)(_activate)


@instruction(types.void, Floats, Activation)
def activate_panels(b: Any, sums: Any, activation: Activation) -> None:
    """Apply the activation to SIDE_BY_SIDE panels of sums, each a vector of gates and one of ups.

    The results replace the gates. Several panels are done together because one vector's chain of dependent
    operations is so long that a core would overlap few of them.
    """
    count = SIDE_BY_SIDE * LANES
    values = read(b, sums, ir.VectorType(ir.FloatType(), 2 * count))
    gate_lanes = [lane for lane in range(2 * count) if lane // LANES % 2 == 0]
    gate, up = (
        b.shuffle_vector(values, values, ir.VectorType(I32, count)([first + lane for lane in gate_lanes]))
        for first in (0, LANES)
    )
    for panel, result in enumerate(split(b, _activate(b, gate, up, activation))):
        write(b, offset(b, sums, (panel, 2 * LANES)), result)
