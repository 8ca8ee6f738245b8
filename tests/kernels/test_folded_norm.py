"""A small batch's residual add and RMSNorm, folded into the GEMMs on both sides of it."""

from functools import partial

import pytest
import torch

from tests.kernels.conftest import DEVICE
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.gemm.folded_norm_cases import BiasedShape
from tp_engine.kernels.gemm.gpu import dispatch
from tp_engine.kernels.implementations import FOLDED_NORM, SEPARATE_NORM, SPLIT_K_GEMM, Selection
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import MatrixShape
from tp_engine.kernels.tuning.launches import record_launches

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="plays an H100 in the interpreter")
HOPPER = Target(90, num_sms=4)
HIDDEN = 500  # Its last tile is ragged, and the next matrices have padding columns.


@pytest.fixture
def in_float16(monkeypatch):
    """The interpreter has no bfloat16. At these small values, float16 can stand in for it."""
    monkeypatch.setattr(dispatch, "FOLDED_NORM_DTYPES", ("float16",))


def build(formats, tokens, activation=None, dtype="float16", selection=None):
    """The first format is the projection's, and each of the others is a piece's."""
    cases = Cases(partial(TritonOps, DEVICE, target=HOPPER, selection=selection or Selection()), dtype)
    projection, *pieces = map(format_for, formats)
    return cases.across_norm(
        BiasedShape(MatrixShape(projection, HIDDEN, 256), has_bias=True),
        [BiasedShape(MatrixShape(it, 70 - 30 * index, 512), index != 1) for index, it in enumerate(pieces)],
        tokens,
        activation,
    )


def launches_of(case):
    with record_launches(HOPPER) as launches:
        case.call()
    return launches


def kernels_of(case):
    return [launch.name.removesuffix("_kernel") for launch in launches_of(case)]


@pytest.mark.parametrize(
    ("formats", "tokens", "activation", "kernels"),
    [
        (["float16", "float16"], 64, "silu", ["matmul"]),
        (["fp8", "fp8"], 16, "gelu_tanh", ["matmul"]),
        (["int4", "int4", "int8"], 33, None, ["matmul_pair"]),
        (["q6_k", "q4_k", "q6_k"], 2, None, ["matmul_pair"]),
        (["int8", "int8", "float16", "int8"], 3, None, ["matmul"] * 3),
    ],
)
def test_two_gemms_do_the_norm_between_them(in_float16, formats, tokens, activation, kernels):
    case = build(formats, tokens, activation)
    assert case.error() <= case.tolerance
    assert kernels_of(case) == ["matmul", *kernels]
    assert not case.ops.counters.any()


def test_both_sides_may_split_k_and_a_small_scratch_only_stops_that(monkeypatch):
    def splits():
        cases = Cases(partial(TritonOps, DEVICE, target=Target(90, num_sms=8)), "float32")
        shapes = [BiasedShape(MatrixShape(format_for("int8"), rows, 192)) for rows in (150, 70, 20)]
        case = cases.across_norm(shapes[0], shapes[1:], tokens=5)
        case.ops.scratch.fill_(0xFF)
        assert case.error() <= case.tolerance and not case.ops.counters.any()
        return [launch.grid[2] for launch in launches_of(case)]

    assert splits() == [3, 3]
    monkeypatch.setattr(workspace, "SCRATCH_LIMIT", 1024)
    assert splits() == [1, 1]


def test_the_residual_has_the_bits_that_a_separate_norm_gives_it(in_float16):
    selection = Selection()
    case = build(["int8", "int8"], 5, selection=selection)
    case.run()
    folded = case.norm.residual.clone()
    call = dispatch.NormedGemms.of(case.norm, case.linears, case.activation)
    selection.fastest[call.description] = SEPARATE_NORM.name
    assert case.error() <= case.tolerance and torch.equal(case.norm.residual, folded)
    assert kernels_of(case) == ["matmul", "norm", "matmul"]


@pytest.mark.parametrize(
    ("format", "tokens", "rejected"),
    [
        ("int8", 1, None),
        ("int8", 65, None),
        ("fp8", 17, None),
        ("act-order", 5, None),
        ("int8", 5, FOLDED_NORM),
        ("int8", 5, SPLIT_K_GEMM),
    ],
)
def test_other_steps_and_matrices_keep_their_norm(in_float16, format, tokens, rejected):
    selection = Selection({rejected.name: "wrong"} if rejected else {})
    case = build([format, "int8"], tokens, selection=selection)
    assert {"norm", "norm_gemv"} & set(kernels_of(case))


def test_float16_is_never_folded_since_its_unnormalized_inputs_could_overflow():
    case = build(["int8", "int8"], 5)
    case.norm.projection.x.mul_(1000)
    case.norm.weight.mul_(30)
    assert case.error() <= case.tolerance
