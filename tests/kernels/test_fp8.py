"""The fp8 GEMMs, and the launches that a norm or an activation is fused into."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.kernels.conftest import DEVICE
from tp_engine.kernels import implementations
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm import reference
from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.gemm.gpu import quantize, vendor
from tp_engine.kernels.gemm.gpu.dispatch import Gemm
from tp_engine.kernels.implementations import AS_PREFERRED, Selection
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.norm.reference import norm
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import MatrixShape
from tp_engine.kernels.tuning.launches import record_launches

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="plays an H100 in the interpreter")
HOPPER = Target(90, num_sms=4)
FORMATS = ["fp8", "fp8-block"]


def on_hopper(selection=AS_PREFERRED):
    return Cases(partial(TritonOps, DEVICE, target=HOPPER, selection=selection), "float16", margin=0)


def shape(format, rows, columns):
    return MatrixShape(format_for(format), rows, columns)


def kernels_of(call):
    with record_launches(HOPPER) as launches:
        call()
    return [launch.name.removesuffix("_kernel") for launch in launches]


@pytest.fixture
def torchs_calls(monkeypatch):
    """Stands in for torch's fp8 GEMM on an H100, with the demands that its CUDA code and cuBLAS make."""
    calls = []

    def scaled_mm(a, b, *, scale_a, scale_b, bias, out_dtype, use_fast_accum, out):
        (tokens, columns), rows = a.shape, b.shape[1]
        groups = scale_a.shape[1]
        assert a.is_contiguous() and b.T.is_contiguous() and out.is_contiguous() and scale_b.is_contiguous()
        assert out.shape == (tokens, rows) and out.dtype == out_dtype and rows % 16 == columns % 16 == 0
        assert scale_a.shape == (tokens, groups) and scale_b.shape == (groups, rows)
        assert all(tensor.data_ptr() % 16 == 0 for tensor in (a, b, scale_a, scale_b, out))
        if groups == 1:
            assert scale_a.is_contiguous()
        else:
            assert scale_a.stride() == (1, tokens) and groups * 128 == columns and tokens % 4 == 0
            assert bias is None and not use_fast_accum
        left = a.double() * scale_a.repeat_interleave(columns // groups, dim=1)
        right = b.double() * scale_b.repeat_interleave(columns // groups, dim=0)
        out.copy_(left @ right + (0 if bias is None else bias))
        calls.append(tokens)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(vendor, "SCALED_MM_DTYPE", torch.float16)  # The interpreter has no bfloat16.
    return calls


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("max_width", [128, 512])
def test_the_quantizer_rounds_as_the_reference_does(monkeypatch, group, max_width):
    monkeypatch.setattr(quantize, "MAX_WIDTH", max_width)
    cases = on_hopper()
    cases.start()
    x = (cases.random(5, 384) * torch.logspace(-2, 2, 384)).float()
    x[1] = 0
    codes, scales = quantize.quantize(HOPPER, x, Scratch(torch.empty(4096, dtype=torch.uint8)), group)
    rounded = codes.double() * scales.T.repeat_interleave(group or 384, dim=1)
    torch.testing.assert_close(rounded, reference.through_fp8(x, group), rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "rounds"), [(16, False), (17, True)])
def test_activations_are_rounded_from_17_tokens_on(format, tokens, rounds):
    cases = on_hopper()
    case = cases.linear(format, tokens, 80, 512, "silu", bias=True)
    assert case.error() <= case.tolerance
    case.x.copy_(cases.random(tokens, 512))  # The reference does not round these.
    assert (case.error() > case.tolerance) == rounds
    experts = cases.experts(Mixture(format, experts=3, held=(2, 0), hidden=256, width=200, bias=True), tokens)
    assert experts.is_in_fp8 == rounds and experts.error() <= experts.tolerance


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("tokens", [68, 70])
def test_torch_is_given_its_scales_in_slices_that_fit(torchs_calls, monkeypatch, format, activation, tokens):
    monkeypatch.setattr(workspace, "scratch_bytes", lambda extents: 16000)
    case = on_hopper().linear(format, tokens, 64, 256, activation, bias=format == "fp8")
    assert case.error() <= case.tolerance
    assert len(torchs_calls) == 2 and 0 <= sum(torchs_calls) - tokens < 4


@pytest.mark.parametrize(
    ("format", "order"),
    [
        ("fp8", [implementations.SCALED_MM, implementations.FP8_GEMM]),
        ("fp8-block", [implementations.BLOCK_SCALED_MM, implementations.BLOCK_FP8_GEMM]),
    ],
)
def test_the_timer_cannot_choose_between_fp8_and_exact_inputs(torchs_calls, format, order):
    def candidates(selection):
        case = on_hopper(selection).linear(format, 128, 64, 256)
        gemm = Gemm(case.x, case.matrix, case.out)
        selection.fastest[gemm.description] = implementations.SPLIT_K_GEMM.name
        return case.ops.matmuls.candidates(gemm)

    assert candidates(Selection()) == order
    assert candidates(Selection({order[0].name: "raised"})) == order[1:]
    assert candidates(Selection({it.name: "wrong" for it in order}))[0] == implementations.SPLIT_K_GEMM


@pytest.mark.parametrize("format", FORMATS)
def test_an_fp8_mlp_quantizes_within_its_norm_and_its_activation(torchs_calls, format):
    def build(selection):
        down = shape(format, 208, 256)
        return on_hopper(selection).after_norm(shape(format, 512, 256), 67, 200, "gelu_tanh", down=down)

    case = build(AS_PREFERRED)
    assert case.error() == 0
    assert kernels_of(case.call) == ["quantize", "quantize"]
    case = build(Selection({implementations.FUSED_QUANTIZATION.name: "wrong"}))
    assert case.error() == 0
    assert kernels_of(case.call) == ["norm", "quantize", "epilogue", "quantize"]


@pytest.mark.parametrize("format", ["float16", "fp8", "int4", "q5_k", "nvfp4", "act-order"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_gemv_applies_its_norm_and_adds_to_the_residual_once(format, activation):
    cases = Cases(partial(TritonOps, DEVICE, target=replace(HOPPER, num_sms=1)), "float16")
    rows, hidden = 150, 250
    case = cases.after_norm(shape(format, rows, 256), 1, hidden, activation, bias=True)
    assert case.error() <= case.tolerance
    assert not case.ops.counters.any()
    assert kernels_of(case.call) == (
        ["norm", "gather_inputs", "gemv"] if format == "act-order" else ["norm_gemv"]
    )

    total = (case.norm.residual + case.norm.update).double()
    case.call()
    assert torch.equal(case.norm.residual.double(), total)
    torch.testing.assert_close(case.x[:, :hidden], norm(total, case.norm.weight, case.norm.eps).half())
