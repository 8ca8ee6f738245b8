"""Our calls into Humming, on its own Python code for an H100, with stand-ins for its CUDA kernels."""

import contextlib
import json
import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.conftest import DEVICE
from tests.startup_check.subjects import INTERPRETER, job_for, planned
from tests.tiny import tiny_config
from tp_engine.checkpoints.sources import open_source
from tp_engine.declarations.offload import Offload
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.gemm.gpu import humming
from tp_engine.kernels.gemm.planes import unpack_bits
from tp_engine.kernels.implementations import HUMMING, Selection
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.sizes import Extents, MatrixShape
from tp_engine.model_executor.weights import pack_weights
from tp_engine.startup_check import judge, probes, trial
from tp_engine.startup_check.world import could_use_humming

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" or not humming.is_installed(), reason="plays Humming's kernels on a CPU"
)
H100 = SimpleNamespace(
    index=0,
    name="NVIDIA H100 80GB HBM3",
    is_ppu=False,
    sm_count=132,
    sm_major=9,
    sm_minor=0,
    sm_version=90,
    max_threads_per_block=1024,
    max_threads_per_sm=2048,
    max_registers_per_sm=65536,
    l2_cache_size=50 << 20,
    l2_cache_size_mb=50.0,
    l1_cache_size=256 << 10,
    default_smem_size=48 << 10,
    max_smem_size=227 << 10,
    memory_bandwidth_gbps=3350.0,
    tensorcore_tops={"float16": 989.0, "bfloat16": 989.0, "float8e4m3": 1979.0, "int8": 1979.0},
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class EveryLayout(dict):
    """A `Selection.fastest` in which Humming has won every layout."""

    def get(self, key):
        return HUMMING.name if key.startswith("the layout") else None


def nibbles(words):
    return unpack_bits(words.contiguous().view(torch.uint8), 4)


def weights_by_hummings_schema(config, tensors):
    codes = nibbles(tensors["weight"]).long()
    by_group = partial(torch.repeat_interleave, repeats=config.weight_scale_group_size, dim=-1)
    if config.has_zero_point:
        values = codes - by_group(nibbles(tensors["zero_point"].mT).mT.long())
    else:
        values = codes - 8 if config.b_dtype.is_integer_type else E2M1[codes]
    values = values * by_group(tensors["weight_scale"].double())
    return values * tensors["weight_scale_2"][..., None] if "weight_scale_2" in tensors else values


@pytest.fixture
def kernels(monkeypatch):
    """Returns the number of rows of each GEMM that Humming is asked for."""
    from humming import device, ops, transform

    info = object.__new__(device.DeviceInfo)
    info._index, info._value = 0, H100
    monkeypatch.setattr(device.DeviceInfo, "_instances", {None: info, 0: info, DEVICE: info})
    monkeypatch.setattr(device.current_device, "_value", H100)
    monkeypatch.setattr(device.DeviceInfo, "_get_value", lambda _: H100)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(ops, "repack_weight", lambda inputs, **_: inputs)
    monkeypatch.setattr(ops, "unpack_weight", lambda words, bits, dtype: nibbles(words))
    given = {}  # By the address of the codes.
    real_transform = transform.transform_humming_tensors
    calls = []

    def keep_and_transform(config, tensors, **options):
        repacked = real_transform(config, tensors, **options)  # This checks every shape and type.
        given[repacked["weight"].data_ptr()] = (
            config,
            weights_by_hummings_schema(config, tensors),
            tensors.get("bias"),
        )
        return repacked

    def gemm(
        *, inputs, weight, outputs, tuning_config, top_k, sorted_ids, expert_ids, num_tokens_padded, **others
    ):
        config, weights, bias = given[weight.data_ptr()]
        tuning = json.loads(tuning_config)
        assert not tuning.get("use_stream_k") and not tuning["use_pdl"]
        assert (others["bias"] is not None) == config.has_bias
        assert (others["zero_point"] is not None) == config.has_zero_point
        assert outputs.shape == (len(inputs) * top_k, config.shape_n) and inputs.shape[1] == config.shape_k
        assert all(it.is_contiguous() and it.data_ptr() % 16 == 0 for it in (inputs, outputs))
        bias = torch.zeros(weights.shape[:-1]) if bias is None else bias
        calls.append(len(outputs))
        if not config.num_experts:
            return outputs.copy_(inputs.double() @ weights.T + bias)
        block = tuning["block_shape"][0]
        assert block <= workspace.MAX_PAIR_TILE
        for ids, expert in zip(sorted_ids[:num_tokens_padded].view(-1, block), expert_ids, strict=False):
            ids = ids[ids != len(outputs)].long()
            outputs[ids] = (inputs[ids // top_k].double() @ weights[expert].T + bias[expert]).to(outputs)
        return outputs

    monkeypatch.setattr(transform, "transform_humming_tensors", keep_and_transform)
    monkeypatch.setattr(ops, "humming_gemm", gemm)
    return calls


def on_humming(margin=16):
    selection = Selection(fastest=EveryLayout())
    cases = Cases(partial(TritonOps, DEVICE, selection=selection), "float16", margin=margin)
    cases.repacks = True
    return cases


@pytest.mark.parametrize("format", ["int4", "awq"])
@pytest.mark.parametrize(("tokens", "activation", "margin"), [(1, None, 0), (5, None, 16), (70, "silu", 16)])
def test_a_repacked_matrix_runs_on_humming_at_every_size(kernels, format, tokens, activation, margin):
    case = on_humming(margin).linear(format, tokens, 256, 384, activation, bias=True)
    assert case.error() <= case.tolerance and sum(kernels) == tokens
    held = sum(plane.nbytes for plane in case.matrix.planes.values())
    assert pickle.loads(pickle.dumps(case.matrix.config)) == case.matrix.config  # A keeper may hold it.
    assert held <= workspace.packed_bytes(case.matrix.format, 256, 384)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_hummings_schema_means_the_same_fp4_weights(kernels, format):
    """These need bfloat16, which the interpreter does not have."""
    from tp_engine.kernels.gemm import reference

    cases = on_humming()
    cases.start()
    plain, packed = cases.matrix(format, 256, 128)
    matrix = humming.repack(packed, torch.bfloat16)
    out = torch.empty(128, 256, dtype=torch.bfloat16)
    humming.multiply(torch.eye(128, dtype=torch.bfloat16), matrix, out, humming.kernel_for(matrix, 128))
    torch.testing.assert_close(out.T.double(), reference.weights(plain), rtol=2**-7, atol=0)


@pytest.mark.parametrize(("tokens", "steps"), [(1, 1), (40, 2)])
def test_experts_run_on_humming_in_steps_that_fit_the_scratch(kernels, monkeypatch, tokens, steps):
    monkeypatch.setattr(workspace, "scratch_bytes", lambda extents: 120_000)
    mixture = Mixture("awq", hidden=256, width=128, held=(4, 1, 2), bias=True)
    case = on_humming().experts(mixture, tokens, accumulate=True, padding=2 * (tokens > 1))
    assert case.error() <= case.tolerance and len(kernels) == 2 * steps


def test_a_zero_point_past_four_bits_keeps_the_plain_layout(kernels):
    cases = on_humming()
    cases.start()
    _, packed = cases.matrix("awq", 256, 128)
    packed.zeros[3] = 8
    assert cases.ops.repack(packed) == (packed,)


@pytest.mark.parametrize(
    ("format", "rows", "dtype"),
    [("int4", 320, "float16"), ("int4", 256, "float32"), ("mxfp4", 256, "float16")]
    + [(format, 256, "bfloat16") for format in ("q4_1", "q4_k", "act-order", "gptq-8", "bfloat16")],
)
def test_humming_is_not_given_what_it_would_pad_or_misread(format, rows, dtype):
    assert not workspace.suits_humming(MatrixShape(format_for(format), rows, 256), dtype)


@pytest.mark.parametrize("outcome", ["faster", "slower for one token", "wrong", "raises", "missing"])
def test_the_start_up_check_takes_humming_only_if_it_is_right_and_faster(
    kernels, tmp_path, monkeypatch, outcome
):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_config("llama", num_hidden_layers=1, vocab_size=256, **sizes).save_pretrained(tmp_path)
    every_probe = probes.probes_of
    multiply = humming.multiply

    def microseconds(device, call):
        kernels.clear()
        call()
        return 1.0 if not kernels else 1.6 if kernels == [1] and "slower" in outcome else 0.7

    def spoiled(x, matrix, out, *others):
        multiply(x, matrix, out, *others)
        out.mul_(1.04 if outcome == "wrong" else 1)
        assert outcome != "raises"

    monkeypatch.setattr(
        probes, "probes_of", lambda *args: [it for it in every_probe(*args) if it.humming_group]
    )
    monkeypatch.setattr(
        probes, "INTERPRETER_EFFORT", replace(probes.INTERPRETER_EFFORT, step_sizes=(1, 2), runs=1)
    )
    monkeypatch.setattr(judge, "_reports", lambda job, timeout: trial.reports_of(job))
    monkeypatch.setattr(trial, "microseconds", microseconds)
    monkeypatch.setattr(humming, "multiply", spoiled)
    monkeypatch.setattr(humming, "is_installed", lambda: outcome != "missing")
    job = replace(job_for(tmp_path, INTERPRETER, quantization="int4"), may_time=True)
    assert could_use_humming(job.subjects) == (outcome == "missing")
    assert not could_use_humming(job_for(tmp_path, INTERPRETER).subjects)
    selection = judge.judge(job, timeout=60).selection
    assert list(selection.rejected) == [HUMMING.name] * (outcome in ("wrong", "raises"))

    spec, plan = planned(tmp_path, INTERPRETER, quantization="int4")
    shard = job.subjects[0].shard()
    ops = TritonOps(DEVICE, Extents.of(shard, plan.limits), selection=selection)
    matrices = pack_weights(shard, open_source(spec).read, ops, Offload()).matrices
    repacked = [name for name, matrix in matrices.items() if isinstance(matrix, humming.HummingMatrix)]
    assert repacked == ["layers.0.gate_up"] * (outcome == "faster")
