"""cuDNN's prefill attention, on a stand-in that runs its graphs in torch, and on the real front end's API."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.startup_check.subjects import INTERPRETER, job_for
from tests.tiny import tiny_config
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.attention.gpu import cudnn_attention
from tp_engine.kernels.attention.gpu.cudnn_attention import GraphShape, SDPAGraph
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.implementations import CUDNN_ATTENTION, Selection
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.startup_check import judge, probes, trial
from tp_engine.startup_check.world import could_use_cudnn

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
HOPPER = Target(90, num_sms=4)
LAYER = Layer(heads=4, kv_heads=2, head_dim=64, page_size=16)
CHOSEN = {"prefill attention, 4/2 heads of 64 in float16, up to 64 tokens": CUDNN_ATTENTION.name}
TILE = 128  # The stand-in multiplies by whole tiles of values, as a fused kernel does.


class Operand:
    """A tensor of a graph. It knows only the sizes and strides that it was given."""

    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type = dim, stride, data_type
        self.ragged_offset = self.output = None

    def __getattr__(self, setter):
        def set_field(value):
            setattr(self, setter.removeprefix("set_"), value)
            return self

        return set_field

    def view(self, buffer):
        assert buffer.dtype == self.data_type
        return buffer.as_strided(self.dim, self.stride)

    def rows(self, buffers, prompt, count):
        """One prompt's [heads, count, head_dim] of a ragged tensor."""
        start = buffers[self].storage_offset() + self.ragged_offset.view(buffers[self.ragged_offset])[prompt]
        return buffers[self].as_strided((self.dim[1], count, self.dim[3]), self.stride[1:], int(start))


class Graph:
    """A stand-in for `cudnn.pygraph`, with paged and ragged SDPA as cuDNN's documentation describes it."""

    fault = None
    tensor = Operand

    def __init__(self, **settings):
        self.out = Operand()

    def sdpa(self, **arguments):
        self.node = SimpleNamespace(**arguments)
        assert (self.node.diagonal_alignment, self.node.diagonal_band_right_bound) == ("bottom right", 0)
        return self.out, None

    def build(self, heuristics):
        if self.fault == "build":
            raise RuntimeError("no valid execution plans")

    def get_workspace_size(self):
        return 1024

    def execute(self, buffers, workspace, handle):
        if self.fault == "execute":
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        assert workspace.storage_offset() % 256 == 0
        workspace[:1024] = 0xFF
        node = self.node
        query_lens, context_lens = (
            it.view(buffers[it]).flatten() for it in (node.seq_len_q, node.seq_len_kv)
        )
        for prompt, (new, length) in enumerate(zip(query_lens.tolist(), context_lens.tolist(), strict=True)):
            assert new <= node.q.dim[2] and length <= node.paged_attention_max_seq_len_kv

            def gather(cache, table, prompt=prompt, length=length):
                pages = cache.view(buffers[cache])[table.view(buffers[table])[prompt].flatten()]
                positions = pages.transpose(0, 1).flatten(1, 2)[:, : -(-length // TILE) * TILE]
                return positions.repeat_interleave(node.q.dim[1] // cache.dim[1], dim=0).double()

            keys = gather(node.k, node.paged_attention_k_table)
            scores = node.q.rows(buffers, prompt, new).double() @ keys.mT * node.attn_scale
            is_visible = torch.ones(new, keys.shape[1], dtype=torch.bool).tril(length - new)
            weights = scores.masked_fill(~is_visible, -torch.inf).softmax(dim=2)
            result = weights @ gather(node.v, node.paged_attention_v_table)
            self.out.rows(buffers, prompt, new).copy_(result * (1.05 if self.fault == "wrong" else 1))


@pytest.fixture
def stand_in(monkeypatch):
    cudnn = mock.Mock(pygraph=Graph, diagonal_alignment=SimpleNamespace(BOTTOM_RIGHT="bottom right"))
    monkeypatch.setitem(sys.modules, "cudnn", cudnn)
    monkeypatch.setattr(cudnn_attention, "is_installed", lambda: True)
    monkeypatch.setattr(cudnn_attention, "MIN_LONGEST_QUERY", 33)
    monkeypatch.setattr(Target, "of", lambda device: HOPPER)


def tiles_left_to_triton(spans, layer=LAYER, selection=None, **options):
    """Run a step, compare it with the reference, and return each sequence's items in the context pass."""
    selection = selection or Selection(fastest=CHOSEN)
    cases = Cases(partial(TritonOps, torch.device("cpu"), selection=selection), "float16")
    case = cases.attention(layer, spans, with_rope=True, **options)
    case.ops.attention.split_buffers[-1] = case.ops.attention.split_buffers[0]
    assert case.error() <= case.tolerance
    return case.ops.attention.split_buffers[-1, 3, : len(spans) + 1].diff().tolist()


def test_cudnn_takes_the_long_prompts_and_triton_the_rest(stand_in):
    """The last pages have unwritten slots of NaN, and the pages after them are other sequences'."""
    spans = [Span(70, 1), Span(37, 50), Span(20, 9), Span(0, 17), Span(5, 1)]
    assert tiles_left_to_triton(spans, replace(LAYER, page_gap=64), padding=2) == [0, 0, 1, 0, 0]


def test_prompts_that_the_graph_has_no_room_for_are_left_to_triton(stand_in, monkeypatch):
    monkeypatch.setattr(cudnn_attention, "MAX_PROMPTS", 2)
    assert tiles_left_to_triton([Span(0, 33)] * 3) == [0, 0, 1]


@pytest.mark.parametrize(
    "options",
    [{"window": 20}, {"softcap": 2.0}, {"sinks": True}, {"cache": "fp8"}, {"page_size": 4}],
    ids=str,
)
def test_a_layer_that_cudnn_cannot_run_stays_on_triton(stand_in, options):
    assert tiles_left_to_triton([Span(0, 33)], replace(LAYER, **options)) == [1]


def test_cudnn_is_not_used_unless_it_was_chosen_and_not_rejected(stand_in):
    for selection in (Selection(), Selection({CUDNN_ATTENTION.name: "wrong"}, CHOSEN)):
        assert tiles_left_to_triton([Span(0, 33)], selection=selection) == [1]


def test_a_pinned_choice_falls_back_with_a_warning_if_the_package_is_missing(stand_in, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    assert tiles_left_to_triton([Span(0, 33)]) == [1]
    assert "cuDNN cannot build its graph for 64 tokens" in caplog.text


@pytest.fixture
def job(tmp_path):
    tiny_config(num_attention_heads=4, num_key_value_heads=2, head_dim=64).save_pretrained(tmp_path)
    return replace(job_for(tmp_path, INTERPRETER, max_num_tokens=64), may_time=True, runs_in_rank=True)


@pytest.mark.parametrize(
    ("fault", "time", "is_chosen", "reason"),
    [
        (None, 90, True, None),
        (None, 96, False, None),
        ("wrong", 50, False, "error"),
        ("build", 50, False, "no valid execution plans"),
        ("execute", 50, False, "CUDNN_STATUS_EXECUTION_FAILED"),
    ],
)
def test_the_start_up_check_chooses_cudnn_only_if_it_is_right_and_clearly_faster(
    stand_in, job, monkeypatch, fault, time, is_chosen, reason
):
    times = iter([100, time])
    monkeypatch.setattr(Graph, "fault", fault)
    monkeypatch.setattr(probes, "probes_of", lambda *_: [])
    monkeypatch.setattr(trial, "microseconds", lambda *_: next(times))
    selection = judge.judge(job, timeout=0).selection
    assert selection.fastest == (CHOSEN if is_chosen else {})
    assert list(selection.rejected) == [CUDNN_ATTENTION.name] * bool(reason)
    assert reason is None or reason in selection.rejected[CUDNN_ATTENTION.name]


def test_the_package_is_suggested_only_where_it_could_be_used(stand_in, job, monkeypatch):
    (subject,) = job.subjects
    assert not could_use_cudnn([subject], INTERPRETER)
    monkeypatch.setattr(cudnn_attention, "is_installed", lambda: False)
    assert could_use_cudnn([subject], INTERPRETER)
    assert not could_use_cudnn(
        [replace(subject, limits=replace(subject.limits, kv_dtype="fp8"))], INTERPRETER
    )


def test_the_real_front_end_accepts_the_graph_up_to_where_it_needs_a_device(monkeypatch):
    cudnn = pytest.importorskip("cudnn", reason="needs the extra fast-kernels")
    monkeypatch.setattr(cudnn.pygraph, "build", lambda graph, heuristics: graph.validate())
    shape = GraphShape(
        8, 2048, 256, 32, 6144, 4096, (100, 8, 32, 128), (32768, 4096, 128, 1), torch.bfloat16, 0.1
    )
    with pytest.raises(RuntimeError, match="cuda_get_device"):
        SDPAGraph(shape, handle=0, max_workspace_bytes=0)
