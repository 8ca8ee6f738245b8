"""On a GPU, the probes launch every compiled variant of a kernel that the model will. Nothing is run."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.model_launches import META, Model, build_runner, launches_of
from tp_engine.declarations.shapes import warm_up_shapes
from tp_engine.kernels.attention import cases as attention
from tp_engine.kernels.cases import case
from tp_engine.kernels.cases.case import MARGIN
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm import cases as matrices
from tp_engine.kernels.implementations import Operation
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.tuning.launches import record_launches
from tp_engine.startup_check.probes import GPU_EFFORT, probes_of

H100 = Target(90, num_sms=132)
MODELS = [
    Model("llama-3.1-8b", "fp8", cache="fp8"),
    Model("llama-3.1-70b", "int4", tp_size=8),
    Model("gpt-oss-20b", "mxfp4"),
    Model("qwen3.5-35b-a3b", "fp8"),
    Model("deepseek-v3", "fp8-block", tp_size=8),
    Model("gemma-4-26b-a4b"),
]


@pytest.fixture
def without_values(monkeypatch):
    """Lets cases be built on torch's meta device, where tensors have only shapes."""
    monkeypatch.setattr(case, "torch", SimpleNamespace(**vars(torch) | {"Generator": mock.Mock()}))
    for module in ("runtime.gpu.backend", "runtime.gpu.target", "gemm.gpu.dispatch"):  # As on a real card.
        monkeypatch.setattr(f"tp_engine.kernels.{module}.IS_INTERPRETED", False)
    monkeypatch.setattr("tp_engine.kernels.gemm.gpu.dispatch.scaled_mm", lambda *_: None)
    monkeypatch.setattr(Cases, "random", lambda cases, *shape: torch.empty(shape, device=META))
    monkeypatch.setattr(attention, "_on_an_edge", lambda *_: torch.tensor(False))
    monkeypatch.setattr(matrices, "FEW_ROWS", 0)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "bincount", lambda ids, minlength: ids.new_empty(minlength))


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_the_probes_launch_every_variant_of_the_model(model, without_values):
    runner = build_runner(model, H100)
    needed = launches_of(runner, [*warm_up_shapes(runner.limits), *runner.graphs.ladder])

    cases = Cases(lambda _: runner.ops, model.dtype)
    with record_launches(H100) as launches:
        for probe in probes_of(runner.shard, runner.limits, GPU_EFFORT):
            if probe.operation is not Operation.REPLAY and "frequencies" not in probe.name:
                cases.margin = 0 if probe.is_contiguous else MARGIN
                probe.build(cases).run()
    probed = {launch.variant for launch in launches}
    assert {launch.name for launch in needed if launch.variant not in probed} == set()
