"""The probes pass on sound kernels, cover what a model calls, and find each planted fault."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.startup_check import planted
from tests.startup_check.subjects import INTERPRETER, NUMBA, failure_of, job_for, planned
from tests.tiny import FAMILIES, tiny_config
from tp_engine.checkpoints.sources import open_source
from tp_engine.declarations.adapters import EMBEDDING, HEAD, Adapter, LowRank
from tp_engine.declarations.shapes import Shape
from tp_engine.declarations.weights import EXPERT
from tp_engine.engine import warm_up
from tp_engine.errors import EngineError
from tp_engine.kernels import implementations
from tp_engine.kernels.implementations import Operation, Selection
from tp_engine.kernels.runtime.cpu.backend import NumbaOps
from tp_engine.kernels.runtime.gpu.target import IS_INTERPRETED, Target
from tp_engine.kernels.torch_ops import METHODS
from tp_engine.startup_check import judge, probes, trial
from tp_engine.startup_check.messages import Faster
from tp_engine.worker.build import build_model_runner

interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="plays other cards in Triton's interpreter")
ALONE = mock.Mock(agree=lambda own: [own])


@pytest.fixture
def verdict_on(monkeypatch):
    """The judge, with each of its children played in this process, where the faults are planted."""
    monkeypatch.setattr(judge, "_reports", lambda job, timeout: trial.reports_of(job))
    return lambda job: judge.judge(job, timeout=60)


@pytest.fixture
def only(monkeypatch):
    """Keeps the probes of some operations alone, since each takes a while in the interpreter."""
    every_probe = probes.probes_of

    def keep(*operations):
        monkeypatch.setattr(
            probes, "probes_of", lambda *args: [it for it in every_probe(*args) if it.operation in operations]
        )

    return keep


@pytest.mark.parametrize("seed", range(50))
def test_a_sound_engine_passes_with_any_seed(config_of, seed):
    family = list(FAMILIES)[seed % len(FAMILIES)]
    settings = {
        "quantization": (None, "int8", "int4", None)[seed % 4],
        "kv_cache_dtype": ("auto", "auto", "fp8")[seed % 3],
        "tp_size": 3 if seed % 5 in (1, 3) else 1,
    }
    assert failure_of(job_for(config_of(family), NUMBA, seed, **settings)) is None


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "deepseek_v3", "qwen3_next", "olmo2", "nemotron_h"])
def test_the_reference_passes_in_place_of_every_kernel(config_of, family):
    nothing_else = Selection(dict.fromkeys(implementations.IMPLEMENTATION_NAMES, "rejected"))
    job = job_for(config_of(family), replace(NUMBA, selection=nothing_else), quantization="int4")
    assert failure_of(job) is None


def test_a_sound_engine_passes_with_every_kind_of_adapter(config_of):
    job = job_for(config_of("mixtral"), NUMBA, tp_size=3)
    adapted = [EMBEDDING, HEAD, f"model.layers.0.mlp.experts.{EXPERT}.up_proj.weight"]
    replaced = (EMBEDDING, HEAD, "model.layers.1.mlp.gate.weight", "model.norm.weight")
    adapter = Adapter("mine", Path(), dict.fromkeys(adapted, LowRank(3, 1.0)), replaced)
    assert failure_of(replace(job, subjects=(replace(job.subjects[0], adapters=(adapter,)),))) is None


def signature(method, arguments):
    """A call without its number of tokens: what decides which kernel it takes, and at which sizes."""
    facts = [method]
    for it in arguments:
        if hasattr(it, "packing"):
            facts += [it.format, it.columns, *((it.rows, it.bias is None) if method != "embed" else ())]
        elif hasattr(it, "gate_up"):
            facts += [it.gate_up.format, it.down.format, it.width, it.activation, it.first_column]
        elif hasattr(it, "softcap"):
            facts += [it.keys.shape[1:], it.keys.dtype, it.heads, it.window, it.softcap, it.writes_cache]
            facts += [tensor is None for tensor in (it.q_norm, it.sinks, it.key_scales)]
        elif hasattr(it, "shape") and not isinstance(it, torch.Tensor):  # MLA, or a Gated DeltaNet.
            facts.append(it.shape)
        elif isinstance(it, str) or hasattr(it, "rule"):
            facts.append(getattr(it, "rule", it))
    return tuple(facts) + ((arguments[0].shape[1],) if method == "norm" else ())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_probes_make_every_call_that_a_model_makes(config_of, family, monkeypatch):
    calls = set()

    def record(method, original):
        def recorded(ops, *arguments, **keywords):
            calls.add(signature(method, arguments))
            original(ops, *arguments, **keywords)

        monkeypatch.setattr(NumbaOps, method, recorded)

    for method in {name for names in METHODS.values() for name in names}:
        if method not in ("pack", "pack_stack", "pack_into", "bind", "capture", "holds_int16"):
            record(method, getattr(NumbaOps, method))
    job = job_for(config_of(family), NUMBA)
    spec, plan = planned(config_of(family), NUMBA)
    runner = build_model_runner(open_source(spec).read, job.subjects[0].shard(), plan, NUMBA)
    warm_up._run_step(ALONE, runner, Shape(1, 1, 1), with_extras=True)
    of_the_model = set(calls)

    calls.clear()
    monkeypatch.setattr(
        probes, "CPU_EFFORT", replace(probes.CPU_EFFORT, step_sizes=(1,), runs=1, max_context=40)
    )
    assert failure_of(job) is None
    assert len(of_the_model) > 8 and of_the_model - calls == set()


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(
    ("fault", "rejected"),
    [
        (planted.integer_products_4_percent_off, ["Numba integer tiles"]),
        (planted.cpu_products_4_percent_off, ["Numba integer tiles", "Numba float32 tiles"]),
        (planted.garbage_in_the_last_moe_rows, ["Numba integer tiles", "Numba float32 tiles"]),
        (planted.sampler_ignores_probabilities, ["Numba sampler"]),
    ],
)
def test_a_fault_on_a_cpu_rejects_only_what_has_it(
    config_of, verdict_on, monkeypatch, quantization, fault, rejected
):
    planted.plant(monkeypatch, fault)
    verdict = verdict_on(job_for(config_of("qwen2_moe"), NUMBA, quantization=quantization))
    assert list(verdict.selection.rejected) == rejected
    assert verdict.passed.keys() == set(Operation) - {
        Operation.MLA,
        Operation.INDEXER,
        Operation.DELTA_NET,
        Operation.MAMBA2,
        Operation.HYPER_CONNECTIONS,
        Operation.COMPRESSED_ATTENTION,
        Operation.ENCODER,
    }


@interpreted
@pytest.mark.parametrize(
    ("fault", "operation", "rejected", "takes_over"),
    [
        (
            planted.split_k_loses_a_part,
            Operation.GEMM,
            ["Triton fp8 GEMM", "Triton GEMM"],
            "Triton GEMM without split-K",
        ),
        (
            planted.triton_products_4_percent_off,
            Operation.GEMM,
            ["Triton fp8 GEMM", "Triton GEMM", "Triton GEMM without split-K"],
            "plain torch",
        ),
        (planted.fp8_scale_5_percent_off, Operation.GEMM, ["Triton fp8 GEMM"], "Triton GEMM"),
        (planted.fp8_scale_5_percent_off, Operation.MOE, ["Triton MoE with fp8 activations"], "Triton MoE"),
        (
            planted.garbage_in_the_last_moe_rows,
            Operation.MOE,
            ["Triton MoE with fp8 activations", "Triton MoE"],
            "plain torch",
        ),
        (planted.sampler_ignores_probabilities, Operation.SAMPLING, ["Triton sampler"], "plain torch"),
        (
            planted.decode_attention_is_off,
            Operation.ATTENTION,
            ["Triton attention with split-KV decoding"],
            "Triton context FMHA alone",
        ),
    ],
)
def test_a_fault_on_a_gpu_gives_way_to_the_next_implementation(
    tmp_path, verdict_on, only, monkeypatch, fault, operation, rejected, takes_over
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_config("mixtral", num_local_experts=2, num_hidden_layers=1, vocab_size=64, **sizes).save_pretrained(
        tmp_path
    )
    monkeypatch.setattr(Target, "of", lambda device: Target(89, num_sms=4))  # A card with fp8.
    planted.plant(monkeypatch, fault)
    only(operation)
    verdict = verdict_on(job_for(tmp_path, INTERPRETER, quantization="fp8", max_batch_size=2))
    assert list(verdict.selection.rejected) == rejected
    assert takes_over in verdict.passed[operation]


def test_with_no_implementation_left_the_error_names_the_operation(config_of, verdict_on, monkeypatch):
    planted.plant(monkeypatch, planted.cpu_products_4_percent_off, planted.reference_is_wrong_too)
    with pytest.raises(
        EngineError, match=r"No implementation of GEMM.*integer tiles: GEMM of 200 x 96.*plain torch"
    ):
        verdict_on(job_for(config_of("llama"), NUMBA))


@interpreted
@pytest.mark.parametrize(("rivals_time", "is_chosen"), [(0.97, False), (0.9, True)])
def test_only_a_rival_that_is_clearly_faster_replaces_the_preferred_gemm(
    config_of, only, monkeypatch, rivals_time, is_chosen
):
    """The clock is scripted: cuBLAS takes a share of the time of whatever else is timed."""
    from tp_engine.kernels.gemm.gpu import dispatch as linear

    def microseconds(device, call):
        with mock.patch.object(linear, "cublas", wraps=linear.cublas) as cublas:
            call()
        return rivals_time if cublas.called else 1.0

    only(Operation.GEMM)
    monkeypatch.setattr(trial, "microseconds", microseconds)
    monkeypatch.setattr(
        probes, "INTERPRETER_EFFORT", replace(probes.INTERPRETER_EFFORT, step_sizes=(2,), runs=1)
    )
    job = replace(job_for(config_of("llama"), INTERPRETER), may_time=True)
    faster = [report for report in trial.reports_of(job) if isinstance(report, Faster)]
    faster = [report for report in faster if "after a norm" not in report.gemm]
    assert faster == [Faster("200 x 96, float16 in groups of 96, gated, 2 tokens", "cuBLAS")] * is_chosen
