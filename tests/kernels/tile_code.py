"""Prints the machine code of the integer tiles for an x86 processor that need not be this one.

NUMBA_CPU_FEATURES=+avx2,+fma,+f16c,+avxvnni python -m tests.kernels.tile_code
"""

import json
import os
import sys

from llvmlite import binding, ir

from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS
from tp_engine.kernels.gemm.cpu.integer_tile import IntegerTile
from tp_engine.kernels.gemm.cpu.panels import packing_for
from tp_engine.kernels.gemm.cpu.tile import WIDEST, NextPanels, Operand, Shape
from tp_engine.kernels.runtime.cpu.intrinsics import I8, I64, Rows, Typed
from tp_engine.kernels.runtime.cpu.workspace import TILE_ROWS

FORMATS = ("bfloat16", "q8_0", "int4")


def largest_tile(packing):
    module = ir.Module()
    floats = ir.FloatType().as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [floats, I8.as_pointer(), floats, I64, I64])
    function = ir.Function(module, kind, "tile")
    a, weights, c, depth, panel_stride = function.args
    b = ir.IRBuilder(function.append_basic_block())
    operand = Operand(Typed(weights, packing.pointer_type), None, panel_stride)
    tile = IntegerTile(
        b,
        Shape(None, None, depth),
        Rows(a, None),
        operand,
        Rows(c, None),
        ahead=NextPanels(operand.data, depth),
    )
    tile.emit(TILE_ROWS, WIDEST[TILE_ROWS])
    b.ret_void()
    return binding.parse_assembly(str(module))


def main():
    triple = binding.get_process_triple()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(triple).create_target_machine(
        features=os.environ["NUMBA_CPU_FEATURES"]
    )
    code = {}
    for name in FORMATS:
        packing = packing_for(format_for(name), HOST_DOTS)
        if packing.is_integer:
            module = largest_tile(packing)
            module.triple = triple
            passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
            passes.getModulePassManager().run(module, passes)
            code[name] = machine.emit_assembly(module)
    json.dump(code, sys.stdout)


if __name__ == "__main__":
    main()
