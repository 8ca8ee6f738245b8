"""What can be counted of the GEMMs' speed with no GPU: the launches of the benchmark's models on an H100."""

import math
from functools import cache

import pytest
import torch

from tests.kernels.launch_report import H100, LARGE, MAX_LAUNCHES, last_layer, max_launches, work_of
from tests.kernels.model_launches import Model, build_runner, calls_of
from tp_engine.declarations.shapes import Shape
from tp_engine.kernels.runtime.gpu.workspace import MIN_FP8_TOKENS, SMALL_BATCH
from tp_engine.kernels.tuning.launches import Launch
from tp_engine.kernels.tuning.machine_code import GEMM_KERNELS, weights_of

DENSE = [Model(name, format) for name in ("llama-3.1-8b", "llama-3.2-1b") for format in (None, "fp8", "int4")]
MODELS = [
    *DENSE,
    Model("qwen3-30b-a3b", "fp8-block"),
    Model("qwen3.5-35b-a3b", "fp8-block"),
    Model("qwen3.5-9b"),
    Model("deepseek-v2-lite"),
    Model("deepseek-v3", "fp8-block"),
]
DECODES = [Shape(tokens, tokens, 1) for tokens in (1, 2, 8, 16, 17, 32, 48, 64, 128, 192, 256)]
PROMPTS = [Shape(tokens, 1, tokens) for tokens in (32, 512, 1001, 2048)]


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    for module in ("runtime.gpu.backend", "runtime.gpu.target", "gemm.gpu.dispatch"):
        monkeypatch.setattr(f"tp_engine.kernels.{module}.IS_INTERPRETED", False)


@cache
def steps_of(model):
    runner = build_runner(model, H100)
    return {shape: calls_of(runner, shape, marks_layers=True) for shape in (*DECODES, *PROMPTS)}


def launches(calls, *words):
    return [it for it in calls if isinstance(it, Launch) and any(word in it.name for word in words)]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_no_large_gemm_leaves_over_a_quarter_of_the_sms_idle(model):
    works = [
        (shape.tokens, work)
        for shape, calls in steps_of(model).items()
        for launch in launches(calls, "gemv", "matmul")
        if (work := work_of(launch, shape)) and work.bytes > LARGE
    ]
    assert works and [it for it in works if it[1].programs < math.ceil(0.75 * H100.num_sms)] == []


@pytest.mark.parametrize("model", [it for it in MODELS if "fp8" in (it.format or "")], ids=str)
def test_every_fp8_gemm_of_a_large_step_runs_on_fp8_tensor_cores(model):
    for shape, calls in steps_of(model).items():
        if shape.tokens < MIN_FP8_TOKENS:
            continue
        layer = last_layer(calls)
        assert not launches(layer, "embed"), "a matrix is expanded to 16 bits"
        ours = [it for it in layer if it.name in GEMM_KERNELS]
        in_fp8 = [it for it in ours if weights_of(it)[0].codes.dtype == torch.float8_e4m3fn]
        assert all(it.arguments["x"].base.dtype == torch.float8_e4m3fn for it in in_fp8)
        assert all(it in in_fp8 for it in ours if it.name == "expert_matmul_kernel")
        assert len(in_fp8) + sum(it.name == "_scaled_mm" for it in layer) >= 4


@pytest.mark.parametrize("model", DENSE, ids=str)
def test_a_dense_layer_decodes_a_small_batch_in_six_launches_unless_its_inputs_are_fp8(model):
    for shape in (it for it in DECODES if it.tokens <= SMALL_BATCH):
        names = [call.name for call in last_layer(steps_of(model)[shape])]
        assert len(names) <= max_launches(model, shape.tokens)
        assert 5 <= len(names) - names.count("quantize_kernel") <= MAX_LAUNCHES == 6


@pytest.mark.parametrize("model", [*MODELS, Model("deepseek_v4")], ids=str)
def test_every_kernel_of_a_decode_step_is_launched_with_pdl(model):
    """The compile gate then checks that each of them waits before it touches memory."""
    decodes = [launch for shape in DECODES for launch in launches(steps_of(model)[shape], "")]
    assert {it.name for it in decodes if not it.arguments.get("launch_pdl")} == set()
