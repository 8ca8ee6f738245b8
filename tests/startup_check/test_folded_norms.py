"""Norms that are folded into GEMMs: in whole models, and as a candidate of the start-up check."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.startup_check import planted
from tests.startup_check.subjects import INTERPRETER, job_for, planned
from tp_engine.checkpoints.sources import open_source
from tp_engine.config import Fault
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.shapes import Shape
from tp_engine.declarations.shard import Shard
from tp_engine.kernels.cases.case import TOLERANCE
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm.gpu.dispatch import Linear, NormedGemms
from tp_engine.kernels.implementations import FOLDED_NORM, SEPARATE_NORM
from tp_engine.kernels.runtime.gpu.target import IS_INTERPRETED
from tp_engine.messages import (
    ROW_SETTINGS,
    BlockTables,
    Failure,
    FailureKind,
    Injection,
    SamplingBatch,
    StepPlan,
)
from tp_engine.startup_check import judge, probes, trial
from tp_engine.worker.build import build_model_runner

pytestmark = pytest.mark.skipif(not IS_INTERPRETED, reason="runs in Triton's interpreter")
TOKENS = 2
TWO_TOKENS = replace(probes.INTERPRETER_EFFORT, step_sizes=(TOKENS,), runs=1, max_width=None)


@pytest.fixture
def folds(monkeypatch):
    """Records each call that is run with a folded norm."""
    spy = mock.create_autospec(Linear.run_folded_norm, side_effect=Linear.run_folded_norm)
    monkeypatch.setattr(Linear, "run_folded_norm", spy)
    return spy


@pytest.fixture
def verdict_on_folds(config_of, monkeypatch):
    """Runs the judge in this process, on a tiny Llama's probes of folded norms alone."""
    every_probe = probes.probes_of
    monkeypatch.setattr(probes, "probes_of", lambda *args: folded_among(every_probe(*args)))
    monkeypatch.setattr(probes, "INTERPRETER_EFFORT", TWO_TOKENS)
    monkeypatch.setattr(judge, "_reports", lambda job, timeout: trial.reports_of(job))
    job = replace(job_for(config_of("llama"), INTERPRETER, dtype="float32"), may_time=True)
    return lambda: judge.judge(job, timeout=60)


def folded_among(listed):
    return [probe for probe in listed if probe.fusion is FOLDED_NORM]


def runner_of(folder, quantization, offload):
    spec, plan = planned(folder, INTERPRETER, "float32", quantization)
    shard = Shard(spec.arch, spec.precision)
    return build_model_runner(open_source(spec).read, shard, replace(plan, offload=offload), INTERPRETER)


def run_prompt(runner, injection=None):
    prompt = StepPlan(
        token_ids=np.arange(5, 5 + TOKENS, dtype=np.int32).tobytes(),
        query_lens=np.int32(TOKENS).tobytes(),
        context_lens=np.int32(TOKENS).tobytes(),
        tables=BlockTables.whole([[[0]] * len(runner.limits.cache_groups)]),
        rows=np.int32(0).tobytes(),
        injection=injection,
    )
    runner.launch(prompt, SamplingBatch(bytes(ROW_SETTINGS.itemsize), {}), Shape(TOKENS, 1, TOKENS))
    return runner.collect()


@pytest.mark.parametrize(
    ("family", "quantization", "offload", "count"),
    [
        ("llama-biases-tied", "int4", Offload(), 3),
        ("llama", None, Offload(layers=frozenset({0})), 0),
        ("gemma2", None, Offload(), 0),  # Each block's output has a norm of its own.
        ("mixtral", None, Offload(), 0),  # The pending projection must run before the router.
    ],
)
def test_a_model_gives_the_same_states_with_folds_that_were_all_probed(
    config_of, folds, family, quantization, offload, count
):
    runner = runner_of(config_of(family), quantization, offload)

    def states():
        assert not isinstance(run_prompt(runner), Failure)
        return runner.decoder.states(TOKENS).clone()

    folded = states()
    with mock.patch.object(Linear, "may_fold_norm", return_value=False):
        separate = states()
    assert folds.call_count == count
    assert (folded - separate).abs().max() <= TOLERANCE["float32"] * separate.abs().max()

    cases = Cases(lambda _: runner.ops, "float32")
    built = [
        it.build(cases) for it in folded_among(probes.probes_of(runner.shard, runner.limits, TWO_TOKENS))
    ]
    probed = {NormedGemms.of(it.norm, it.linears, it.activation).description for it in built}
    assert {call.args[1].description for call in folds.call_args_list} <= probed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_drills_nan_is_not_lost_in_a_projection_that_has_yet_to_run(config_of):
    runner = runner_of(config_of("llama"), None, Offload())
    outcome = run_prompt(runner, Injection(Fault("nan", layer=0), draw=0))
    assert isinstance(outcome, Failure) and outcome.kind is FailureKind.NAN


@pytest.mark.parametrize(("rivals_time", "chosen"), [(0.97, []), (0.9, [SEPARATE_NORM.name] * 2)])
def test_a_separate_norm_is_chosen_where_it_is_clearly_faster(
    verdict_on_folds, folds, monkeypatch, rivals_time, chosen
):
    """The clock is scripted."""

    def microseconds(device, call):
        folds.reset_mock()
        call()
        return 1.0 if folds.called else rivals_time

    monkeypatch.setattr(trial, "microseconds", microseconds)
    selection = verdict_on_folds().selection
    assert not selection.rejected and list(selection.fastest.values()) == chosen


def test_a_wrong_fold_is_rejected_and_nothing_else_is(verdict_on_folds, monkeypatch):
    planted.plant(monkeypatch, planted.folded_norm_misses_a_tile)
    assert list(verdict_on_folds().selection.rejected) == [FOLDED_NORM.name]
