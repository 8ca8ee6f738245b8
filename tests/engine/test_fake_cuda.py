"""The code that only a GPU reaches, on fake CUDA tensors and stand-ins for the CUDA runtime.

A fake tensor raises where host and device tensors are mixed.
"""

import gc
import weakref
from dataclasses import is_dataclass, replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from msgspec import structs
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tp_engine.config import EngineOptions
from tp_engine.declarations.architecture import Architecture, DraftLayerSpec
from tp_engine.declarations.draft_layer import DraftModules
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.own_drafters import drafters_of
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Precision
from tp_engine.distributed.transports import TorchTransport
from tp_engine.engine import connections
from tp_engine.engine.ranks import Ranks
from tp_engine.kernels.gemm.gpu import packing
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kernels.runtime.gpu.graphs import GraphRecorder
from tp_engine.kv_cache.page_pool import PagePool
from tp_engine.layers.specs import AttentionSpec, MlpSpec
from tp_engine.messages import PageMove, Request, RequestParams, Stats, StepResult
from tp_engine.model_executor.pinned import pinned_empty
from tp_engine.models.common import pre_normed
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device
from tp_engine.scheduler.drafting import DraftOrder
from tp_engine.scheduler.scheduler import Scheduler
from tp_engine.scheduler.sequence import Sequence
from tp_engine.worker import build

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs all this for real")

CUDA = torch.device("cuda", 0)
MIB = 2**20
CARD = Device("cuda", total=4096 * MIB, free=4096 * MIB)
VOCAB = 3001
HIDDEN = 96
LAYER = pre_normed(AttentionSpec(6, 2, 16, 0.25, Rope((1.0,) * 8), qkv_bias=True), MlpSpec(4000))
ARCH = Architecture(
    "llama", VOCAB, HIDDEN, 64, 1e-5, (LAYER,) * 4, logit_softcap=30.0, medusa_heads=2, medusa_depth=1
)
MTP_LAYER = DraftLayerSpec(LAYER, DraftModules("mtp.", "enorm", "hnorm", "fc", "norm", tensors=""))
WITH_MTP = replace(ARCH, medusa_heads=0, draft_layer=MTP_LAYER)
SPEC = ModelSpec("fake", "random", None, ARCH, Precision("bfloat16"))
OPTIONS = EngineOptions(
    model="fake",
    max_num_tokens=32,
    max_seq_len=64,
    max_batch_size=2,
    speculative="medusa",
    kv_host_cache_bytes=MIB,
)
PARAMS = RequestParams(temperature=1, top_p=0.9, top_k=5, logit_bias={3: 1}, logprobs=2, prompt_logprobs=1)


class NoWaiting(TorchDispatchMode):
    """Notes each copy between the host and the device that would make the host wait."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.uploads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default:
            source = args[1]
            is_async = args[2:] == (True,)
        elif func is torch.ops.aten._to_copy.default:
            source = args[0]
            is_async = kwargs.get("non_blocking", False)
        else:
            return result
        self.uploads += result.is_cuda and not source.is_cuda
        if source.device != result.device and not is_async:
            self.waits.append(func.__name__)
        return result


class DeviceOnlyOps:
    """Stands in for the back end, and checks that whatever it is handed is on the device."""

    device = CUDA
    fused = None
    pack = staticmethod(partial(packing.pack, device=CUDA, dtype=torch.bfloat16))

    def repack(self, *matrices):
        return matrices

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device=CUDA)

    def embed(self, ids, table, *others):
        assert_on_device(ids, *others)  # The table may be in pinned memory.

    def enqueue(self, call):
        call()

    def bind(self, calls):
        return calls

    def __getattr__(self, any_other_operation):
        return assert_on_device


def assert_on_device(*arguments, **named):
    for argument in (*arguments, *named.values()):
        values = vars(argument).values() if is_dataclass(argument) else [argument]
        assert all(value.is_cuda for value in values if isinstance(value, torch.Tensor))


def read_blank(weight, shard):
    layout = weight.tensors()
    return {name: torch.empty(shape, dtype=torch_dtype(dtype)) for name, (shape, dtype) in layout.items()}


def two_overlapped_steps(plan):
    """Between them they have Medusa's guesses, given embeddings, a grammar's mask and carried tokens."""
    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    scheduler.add(Sequence(Request(0, list(range(20)), 20, 30, PARAMS, 0, score_from=1)))
    scheduler.add(Sequence(Request(1, [5, 6], 2, 30, structs.replace(PARAMS, prompt_logprobs=None), 0)))
    order = DraftOrder(drafters_of(ARCH)[0], length=2)
    first = scheduler.plan(32, draft_order=order)
    first.plan.embeddings = [(0, np.zeros((2, HIDDEN), np.float32))]
    second = scheduler.plan(32, ahead=True, draft_order=order)
    assert second.plan.draft_counts
    second.sampling.extras[0].allowed = bytes(VOCAB // 8 + 1)
    assert second.plan.carries_tokens
    return first, second


def decoding(plan, params):
    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    for id in range(2):
        scheduler.add(Sequence(Request(id, [5], 1, 30, params, 0)))
    first = scheduler.plan(32)
    second = scheduler.plan(32, ahead=True)
    scheduler.commit(first, StepResult([6, 7], {}, []))
    scheduler.add_late_extras(second)
    assert second.plan.samples_later == params.has_penalties
    return first, second


plain_decoding = partial(decoding, params=RequestParams(temperature=0.7))
penalised_decoding = partial(decoding, params=RequestParams(repetition_penalty=1.1, frequency_penalty=1))


@pytest.fixture
def cuda_runtime(monkeypatch):
    runtime = Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    return runtime


@pytest.fixture
def run_on_fake_cuda(monkeypatch, cuda_runtime):
    """Launches steps as the leader does. It gives their failures, the waits, and the sizes of the gathers."""
    monkeypatch.setattr(build, "make_ops", lambda *_: DeviceOnlyOps())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)

    def run(make_steps, tp_size=1, offload=None, arch=ARCH, options=OPTIONS):
        plan = plan_memory(replace(SPEC, arch=arch), None, options, [CARD] * tp_size)
        plan = replace(plan, offload=offload or Offload(), pages=8)
        steps = make_steps(plan)
        watch = NoWaiting()
        runtime = MagicMock()
        runtime.synchronize = runtime.Event().synchronize = lambda *_: watch.waits.append("synchronize")
        runtime.current_stream().synchronize = runtime.synchronize
        monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
        transport = Mock()
        with FakeTensorMode(allow_non_fake_inputs=True):
            shard = Shard(arch, SPEC.precision, tp_size)
            backend = build.Backend(CUDA, triton=True)
            runner = build.build_model_runner(
                read_blank, shard, plan, backend, transport if tp_size > 1 else None
            )
            ranks = Ranks(Mock(), runner)
            with watch:
                runner.cache.move([PageMove(True, 0, 0), PageMove(False, 1, 0)])
                for step in steps:
                    watch.uploads = 0
                    ranks.launch(step.plan, step.sampling)
                    if step.plan.samples_later:
                        ranks.sample(step.sampling)
        return SimpleNamespace(
            failures=[launched.failure for launched in runner._launched if launched.failure],
            waits=watch.waits,
            last_uploads=watch.uploads,
            gathered_bytes=[call.args[0].nbytes for call in transport.all_gather.call_args_list],
        )

    return run


@pytest.mark.parametrize(
    ("make_steps", "tp_size", "offload"),
    [
        (two_overlapped_steps, 1, None),
        (two_overlapped_steps, 2, None),
        (two_overlapped_steps, 1, Offload(True, frozenset({0, 2, 3}))),
        (plain_decoding, 2, None),
        (penalised_decoding, 1, None),
    ],
)
def test_steps_keep_to_the_device_and_never_wait_for_it(run_on_fake_cuda, make_steps, tp_size, offload):
    outcome = run_on_fake_cuda(make_steps, tp_size, offload)
    assert (outcome.failures, outcome.waits) == ([], [])


@pytest.mark.parametrize(
    "wait",
    [
        lambda ids: ids.cpu(),
        lambda ids: ids[0].item(),
        lambda ids: ids[ids > 0],
        lambda ids: torch.get_device_module(ids.device).synchronize(),
    ],
    ids=["copy", "item", "mask", "synchronize"],
)
def test_a_decode_step_that_waits_for_the_device_is_caught(run_on_fake_cuda, monkeypatch, wait):
    monkeypatch.setattr(
        DeviceOnlyOps, "sample", lambda _, logits, settings, out: wait(out.ids), raising=False
    )
    outcome = run_on_fake_cuda(plain_decoding)
    assert len(outcome.failures + outcome.waits) == 2
    assert all("TypeError" not in failure.cause for failure in outcome.failures)


def speculating(plan, arch):
    """The last of these verifies drafts that the host has not seen, at positions that it does not know."""
    scheduler = Scheduler(plan.limits, PagePool(plan.pages), Stats())
    for id in range(2):
        scheduler.add(
            Sequence(Request(id, [5, 6], 2, 30, RequestParams(temperature=0.7, top_p=1 - id / 10), 0))
        )
    order = DraftOrder(drafters_of(arch)[-1], length=2)
    first = scheduler.plan(32, draft_order=order)
    second = scheduler.plan(32, ahead=True, draft_order=order)
    scheduler.commit(first, StepResult([6, 7], {}, [[8, 9], [8, 9]]))
    third = scheduler.plan(32, ahead=True, draft_order=order)
    assert [(chunk.unsettled, len(chunk.drafts)) for chunk in third.chunks] == [(2, 2)] * 2
    return first, second, third


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize(("method", "arch"), [("medusa", ARCH), ("mtp", WITH_MTP)], ids=["medusa", "mtp"])
def test_a_speculative_step_has_one_upload_and_no_wait(run_on_fake_cuda, method, arch, tp_size):
    options = replace(OPTIONS, speculative=method)
    outcome = run_on_fake_cuda(partial(speculating, arch=arch), tp_size, arch=arch, options=options)
    assert (outcome.failures, outcome.waits, outcome.last_uploads) == ([], [], 1)


@pytest.mark.parametrize("vocab_size", [VOCAB, 50 * VOCAB])
def test_plain_sampling_exchanges_16_bytes_a_row_at_any_vocabulary(run_on_fake_cuda, vocab_size):
    outcome = run_on_fake_cuda(plain_decoding, tp_size=2, arch=replace(ARCH, vocab_size=vocab_size))
    assert outcome.gathered_bytes == [2 * 16] * 2


def test_pinned_memory_is_not_rounded_up_and_stays_locked_while_any_view_lives(cuda_runtime):
    tensor = pinned_empty((3, 2**19 + 1), torch.bfloat16)
    address, size, _ = cuda_runtime.cudaHostRegister.call_args.args
    assert (address, size) == (tensor.data_ptr(), 3 * (2**20 + 2))

    row = tensor[1].fill_(2)
    del tensor
    assert row[-1] == 2
    cuda_runtime.cudaHostUnregister.assert_not_called()
    del row
    cuda_runtime.cudaHostUnregister.assert_called_once_with(address)


def test_the_plan_counts_what_the_communicator_and_the_one_shot_buffer_took(monkeypatch):
    transport = Mock(TorchTransport)

    def free_and_total(device):
        taken = 900 * MIB if transport.all_reduce.called else 0
        taken += 6 * MIB if transport.try_one_shot.called else 0
        return CARD.free - taken, CARD.total

    monkeypatch.setattr(connections, "connect", lambda *_: transport)
    monkeypatch.setattr(connections, "objection_to_collectives", lambda it, *_: it.all_reduce() and None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", free_and_total)
    monkeypatch.setattr(torch.cuda, "synchronize", Mock())
    control = Mock(size=2, agree=lambda own: [own, "b" if own == "a" else own])
    told = []
    with FakeTensorMode():
        placement = connections.Placement(CUDA, "a", CARD)
        _, share = connections.connect_and_measure(
            control, OPTIONS, placement, torch.bfloat16, 4096, told.append
        )
    assert [status.text for status in told] == [transport.try_one_shot.return_value]
    assert plan_memory(SPEC, None, OPTIONS, [share, share]).ranks[0].terms["collectives"] == 906 * MIB


def test_an_invalidated_capture_leaves_the_stream_as_it_was_and_its_graph_alive(monkeypatch):
    """torch's own context manager runs, on a graph that cannot end its capture."""
    streams = ["compute"]
    graphs = weakref.WeakSet()

    class InvalidatedGraph:
        def capture_begin(self, *_, **__):
            graphs.add(self)

        def capture_end(self):
            raise RuntimeError("operation failed due to a previous error during capture")

        def reset(self):
            pass

    class OnSideStream:
        def __enter__(self):
            streams.append("side")

        def __exit__(self, *_):
            streams.append("compute")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", InvalidatedGraph)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: OnSideStream())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: Mock(label=streams[-1], cuda_stream=0))
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: streams.append(stream.label))
    monkeypatch.setattr(torch.cuda, "synchronize", Mock())
    monkeypatch.setattr(torch._C, "_host_emptyCache", Mock(), raising=False)

    with pytest.raises(RuntimeError, match="previous error during capture"):
        GraphRecorder().capture(lambda: None)
    gc.collect()
    assert streams == ["compute", "side", "compute"]
    assert len(graphs) == 1
