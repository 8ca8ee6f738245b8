"""The CPU's matmuls in a 16-bit model, which round their inputs to integers."""

import json
import math
import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from llvmlite import ir

from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm import reference
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS, format_for
from tp_engine.kernels.gemm.cpu.dots import HOST_DOTS, ArmDotProduct, Avx2, Vnni
from tp_engine.kernels.gemm.cpu.dots import X86 as X86Dots
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.cpu.backend import NumbaOps
from tp_engine.kernels.runtime.cpu.intrinsics import I8, I32, LANES, WORDS
from tp_engine.kernels.sizes import MatrixShape
from tp_engine.quantization.formats import FORMATS, WeightFormat

INTEGER_FORMATS = ["int8", "int4", *(name for name in GROUPED_FORMATS if name != "fp8-block")]
EACH_TILE = ["bfloat16", "int8", "q8_0", "int4"]
X86 = "+avx2,+fma,+f16c"
AVX512 = f"{X86},+avx512f,+avx512bw,+avx512vl"


def add_quads_by_the_manual(dots, b, *operands):
    """As a function, since a tile has hundreds of these."""
    if "quads" not in b.module.globals:
        function = ir.Function(b.module, ir.FunctionType(WORDS, [WORDS] * 3), "quads")
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        sums, codes, inputs = function.args
        as_bytes = ir.VectorType(I8, 4 * LANES)
        wide = ir.VectorType(I32, 4 * LANES)
        widen_codes = inner.sext if dots.takes_signed_codes else inner.zext
        codes = widen_codes(inner.bitcast(codes, as_bytes), wide)
        products = inner.mul(codes, inner.sext(inner.bitcast(inputs, as_bytes), wide))
        for byte in range(4):
            lanes = WORDS(list(range(byte, 4 * LANES, 4)))
            sums = inner.add(sums, inner.shuffle_vector(products, products, lanes))
        inner.ret(sums)
    return b.call(b.module.globals["quads"], operands)


class EmulatedVnni(Vnni):
    add_quads = add_quads_by_the_manual


class EmulatedArm(ArmDotProduct):
    add_quads = add_quads_by_the_manual


def integer_cases(dots=HOST_DOTS):
    return Cases(partial(NumbaOps, threads=2, dots=dots), "float32", "bfloat16")


def multiply(x, matrix, dots=HOST_DOTS):
    cases = integer_cases(dots)
    shape = MatrixShape(matrix.format, matrix.rows, matrix.columns)
    ops = cases.start(tokens=len(x), matrices=frozenset({shape}))
    out = cases.blank(len(x), matrix.rows)
    ops.linear(x, ops.pack(matrix), out)
    return out.double()


def random_matrix(format, rows, columns):
    cases = integer_cases()
    cases.start()
    return cases.plain_matrix(format, rows, columns)


def worst_error(out, expected):
    return float(((out - expected).abs().amax(1) / expected.abs().amax(1)).max())


def signs(tokens, columns):
    """Inputs of one size, which rounding to int8 changes by a factor that all share, or not at all."""
    return torch.randint(2, (tokens, columns), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def assert_sums_are_exact(format, dots):
    matrix = random_matrix(format, 37, 256)
    x = signs(7, 256)
    out = multiply(x, matrix, dots)
    expected = reference.linear(x, matrix)
    factor = float((out * expected).sum() / expected.square().sum())
    assert factor == pytest.approx(1, abs=0.01)
    assert worst_error(out / factor, expected) < 3e-5


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_nothing_but_the_rounding_of_inputs_is_lost(format):
    assert_sums_are_exact(format, HOST_DOTS)


@pytest.mark.parametrize(
    ("dots", "format"), [(EmulatedVnni, "gptq-8"), (EmulatedArm, "int8"), (EmulatedArm, "iq4_nl")]
)
def test_other_processors_layouts_give_the_right_sums(dots, format):
    assert_sums_are_exact(format, dots())


@pytest.mark.skipif(not isinstance(HOST_DOTS, X86Dots), reason="it runs AVX2's instructions")
def test_without_vnni_a_table_of_whole_bytes_is_multiplied_as_int8_is():
    cases = integer_cases(Avx2())
    for case in (cases.linear("iq4_xs", 7, 37, 256), cases.embed("iq4_xs", tokens=5, rows=37, width=256)):
        assert case.error() <= case.tolerance


@pytest.mark.parametrize("columns", [1, 31, 256, 257, 600])
@pytest.mark.parametrize("format", ["bfloat16", "float16", "int8"])
def test_a_row_may_end_anywhere_in_a_span(format, columns):
    case = integer_cases().linear(format, 5, 40, columns, bias=True)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_fp8_weights_keep_their_larger_codes_and_gain_little_error(format):
    exact = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * 100
    exact[0] = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    exact[1] = 0
    matrix = random_matrix(format, 64, 256)
    matrix = replace(matrix, data=exact.to(torch.float8_e4m3fn), scales=torch.ones_like(matrix.scales))
    cases = integer_cases()
    ops = cases.start(tokens=64)
    held = cases.blank(64, 256)
    ops.embed(cases.integers(range(64)), ops.pack(matrix), 0, 1.0, held)
    codes = matrix.data.float()
    assert torch.equal(held, reference.fp8_through_int8(matrix.data).float())
    is_large = codes.abs() >= codes.abs().view(64, -1, 32).amax(2).repeat_interleave(32, dim=1) / 8
    assert torch.equal(held[is_large], codes[is_large])
    assert (held - codes)[2:].square().sum() < 0.03 * (codes - exact)[2:].square().sum()


def test_mxfp8_is_multiplied_as_int8_too():
    case = integer_cases().linear(WeightFormat("fp8", scales="e8m0", group=32), 5, 40, 256)
    assert case.matrix.format.codes == "int8"
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("format", ["bfloat16", "int8", "q8_0", "int4", "mxfp4", "q5_0", "q6_k", "iq4_nl"])
def test_no_sum_overflows_with_the_largest_codes_and_inputs(format, size):
    matrix = random_matrix(format, 16, 512)
    largest = {"bfloat16": 1.99, "int8": 127, "e2m1": 0x77}.get(matrix.format.codes, 0xFF)
    matrix.data.fill_(largest)
    if matrix.high is not None:
        matrix.high.fill_(0xFF)
    matrix = replace(matrix, scales=None if matrix.scales is None else matrix.scales.abs())
    x = torch.tensor([[1.99 * size], [-1.99 * size]]).expand(2, 512).contiguous()
    assert worst_error(multiply(x, matrix), reference.linear(x, matrix)) < 0.01


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("format", EACH_TILE)
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(format, bad):
    x = signs(4, 320)
    x[1, 0] = x[2, 319] = bad
    out = multiply(x, random_matrix(format, 20, 320))
    assert not out[1:3].isfinite().any()
    assert out[[0, 3]].isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_16_bit_weight_that_is_not_finite_spoils_its_output(bad):
    matrix = random_matrix("bfloat16", 3, 300)
    matrix.data[1, 299] = bad
    assert multiply(signs(1, 300), matrix)[0].isfinite().tolist() == [True, False, True]


@pytest.mark.parametrize("format", EACH_TILE)
def test_zeros_give_zeros(format):
    assert multiply(torch.zeros(2, 64), random_matrix(format, 20, 64)).count_nonzero() == 0


def assert_as_accurate_as_bfloat16_activations(x, weights):
    """In each output by itself, since the rows may differ in size."""
    matrix = Matrix.of(FORMATS["bfloat16"], [weights.bfloat16()])
    expected = reference.linear(x, matrix)
    with_bfloat16 = reference.linear(x.bfloat16().float(), matrix)
    assert ((multiply(x, matrix) - expected).norm(dim=0) <= (with_bfloat16 - expected).norm(dim=0)).all()


@pytest.mark.parametrize("outliers_in", [("inputs",), ("weights",), ("inputs", "weights")], ids=" and ".join)
def test_with_outliers_16_bits_are_as_accurate_as_bfloat16_activations(outliers_in):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(32, 2048, generator=generator)
    weights = torch.randn(64, 2048, generator=generator)
    for name in outliers_in:
        values = x[:, 5::256] if name == "inputs" else weights[:, 9::256]
        values.copy_(700 * (1 + torch.rand(values.shape, generator=generator) / 10) * values.sign())
    assert_as_accurate_as_bfloat16_activations(x, weights)


@pytest.mark.parametrize("share", [0.002, 0.5, 1.0])
@pytest.mark.parametrize("shape", [(300, 600), (5, 600), (300, 12)], ids=str)
def test_rescaling_rows_and_columns_by_powers_of_two_costs_no_accuracy(shape, share):
    """An input is scaled against its column, as a norm's weight and the matrix after it can be."""
    generator = torch.Generator().manual_seed(0)

    def factors(count):
        exponents = torch.randint(-20, 21, (count,), generator=generator).float()
        exponents[torch.rand(count, generator=generator) > share] = 0
        exponents[:2] = torch.tensor([15, -15])
        return exponents.exp2()

    rows, columns = shape
    by_column = factors(columns)
    weights = torch.randn(shape, generator=generator) * factors(rows)[:, None] * by_column
    x = torch.randn(64, columns, generator=generator) / by_column
    assert_as_accurate_as_bfloat16_activations(x, weights)


def test_columns_that_few_rows_or_none_use_cost_no_accuracy():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 600, generator=generator)
    weights = torch.randn(300, 600, generator=generator)
    weights[:, [3, 4]] = 0
    weights[1, 3] = 2.0  # No sample of the rows has this one.
    x[:, 4] = 1e9
    assert_as_accurate_as_bfloat16_activations(x, weights)


def test_a_float32_model_rounds_nothing():
    case = Cases(partial(NumbaOps, threads=2), "float32").linear(format_for("int4"), 5, 40, 256)
    assert case.error() < 3e-6


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 assembly is parsed only on x86")
@pytest.mark.parametrize(
    ("features", "instructions"),
    [
        (f"{X86},+avxvnni", ["vpdpwssd\t%ymm", "vpdpbusd\t%ymm", "vpdpbusd\t%ymm"]),
        (f"{AVX512},+avx512vnni", ["vpdpwssd\t%zmm", "vpdpbusd\t%zmm", "vpdpbusd\t%zmm"]),
        (AVX512, ["vpmaddwd\t%zmm", "vpmaddubsw\t%zmm", "vpmaddubsw\t%zmm"]),
    ],
    ids=["AVX-VNNI", "AVX-512 VNNI", "AVX-512"],
)
def test_tiles_compile_to_each_processors_dot_products(features, instructions):
    command = [sys.executable, "-m", "tests.kernels.tile_code"]
    printed = subprocess.check_output(command, env=os.environ | {"NUMBA_CPU_FEATURES": features})
    for code, instruction in zip(json.loads(printed).values(), instructions, strict=True):
        assert code.count(instruction) >= 96
