"""Bring up one rank. After each stage the ranks vote, so one rank's error ends them all with that error."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from mpi4py import MPI

from tp_engine.checkpoints.sources import Source, open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.stages import WorldShape
from tp_engine.distributed.control import Control
from tp_engine.distributed.links import Links
from tp_engine.distributed.transports import MpiTransport, StagedTransport, TorchTransport, Transport
from tp_engine.engine.handshake import Start
from tp_engine.engine.warm_up import capture_ladders, warm_up
from tp_engine.errors import EngineError, InputError, TpEngineError
from tp_engine.messages import Failure
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device, draft_limits
from tp_engine.planner.plan import MemoryPlan
from tp_engine.worker.build import Backend, build_model_runner
from tp_engine.worker.kv_scales import own_embedding_peaks
from tp_engine.worker.likeness import rounding_signature
from tp_engine.worker.model_runner import ModelRunner

T = TypeVar("T")
TRIAL_SIZES = (2**8, 2**16, 2**22)  # float32 elements. NCCL takes another algorithm as messages grow.


@dataclass(frozen=True)
class Placement:
    """Where a rank runs, and its share of what is there."""

    device: torch.device
    name: str  # The GPU's UUID, or "cpu".
    share: Device


class Connections(NamedTuple):
    """How a rank's tensors reach the others."""

    transport: Transport | None  # Within its stage, unless it is alone there.
    links: Links | None  # To the other stages, if there are any.
    note: str | None = None  # For the log: which all-reduce was chosen, if there was a choice.


@dataclass(frozen=True)
class Loaded:
    """A rank that is ready for its first request."""

    control: Control  # Of its stage.
    runner: ModelRunner
    draft: ModelRunner | None  # On the leader.
    plan: MemoryPlan
    devices: list[str]  # Each rank's `Placement.name`.
    capture_failures: list[Failure]


def together(control: Control, stage: Callable[[], T]) -> T:
    """Run a stage on every rank, and raise the first rank's error on all of them."""
    own_error = None
    try:
        result = stage()
    except TpEngineError as error:
        own_error = error
    except Exception as error:
        own_error = EngineError(f"rank {control.rank} could not start: {type(error).__name__}: {error}")
    for vote in control.agree(own_error):
        if vote is not None:
            raise vote
    return result


def load(control: Control, start: Start, placement: Placement, status: Callable[[str], None]) -> Loaded:
    """Every rank calls this at once."""
    options = start.options
    device = placement.device
    on_gpu = device.type == "cuda"
    backend = Backend(device, triton=on_gpu or options.kernels == "triton", threads=placement.share.threads)
    names = control.agree(placement.name)
    if len({name == "cpu" for name in names}) > 1:
        raise InputError("Some ranks have a GPU and some do not. Check the hosts, or choose --device cpu.")
    spec = _runnable(start.spec, backend, options)
    draft = _runnable(start.draft, backend, options) if start.draft else None

    with ExitStack() as on_failure:
        shape = WorldShape.of(control.size, options.pp_size)
        connections, share = connect_and_measure(control, options, placement, names, shape)
        if connections.note:
            status(connections.note)
        for connection in (connections.links, connections.transport):
            if connection is not None:
                on_failure.callback(connection.close)
        plan = plan_memory(spec, draft, options, control.agree(share))
        if not plan.fits:
            raise InputError(f"{spec.name} does not fit. {' '.join(plan.advice)}")
        source = together(control, lambda: open_source(spec))

        status("loading weights")
        stage = plan.stage_of(control.rank)
        stage_control = control if shape.pp_size == 1 else control.split(shape.tp_size)
        signature = together(control, lambda: rounding_signature(backend))
        are_unlike = len(set(stage_control.agree(signature))) > 1
        shard = Shard(
            spec.arch,
            spec.precision,
            shape.tp_size,
            stage_control.rank,
            spec.adapters,
            stage,
            shares_routing=are_unlike,
        )
        peaks = _embedding_peaks(control, source, shard) if plan.limits.has_kv_scales else None
        runner = together(
            control,
            lambda: build_model_runner(
                source.read, shard, plan, backend, connections.transport, connections.links, peaks
            ),
        )

        status("preparing kernels (the first run compiles them)")
        drafter = None
        if draft is not None:
            drafter = together(control, lambda: None if control.rank else _load_drafter(draft, plan, backend))
        warm_up(control, runner, every_variant=on_gpu)
        capture_failures = capture_ladders(control, runner, drafter)
        on_failure.pop_all()
    return Loaded(stage_control, runner, drafter, plan, names, capture_failures)


def _embedding_peaks(control: Control, source: Source, shard: Shard) -> torch.Tensor:
    """The one input of the KV scales that is spread over the ranks."""
    own = together(control, lambda: own_embedding_peaks(source.read, shard).tolist())
    return torch.tensor(control.agree(own)).amax(dim=0)


def connect(control: Control, choice: str, device: torch.device, names: list[str]) -> Transport | None:
    """`choice` is the option `collectives`, and `names` has each rank's `Placement.name`."""
    if control.size == 1:
        return None
    on_gpu = device.type == "cuda"
    gpus_are_shared = on_gpu and len(set(names)) < len(names)
    if choice == "torch" or (choice == "auto" and on_gpu and not gpus_are_shared):
        return TorchTransport(control.comm, device, gpus_are_shared)
    return StagedTransport(control.comm) if on_gpu else MpiTransport(control.comm)


def connect_and_measure(
    control: Control, options: EngineOptions, placement: Placement, names: list[str], shape: WorldShape
) -> tuple[Connections, Device]:
    """The connections, and this rank's share with what they really take of a GPU."""
    device = placement.device

    def connect_stages() -> Connections:
        world = connect(control, options.collectives, device, names)
        if world is None or shape.pp_size == 1:
            return Connections(world, links=None)
        within_stage = world.split(shape.tp_size) if shape.tp_size > 1 else None
        return Connections(within_stage, Links(control.comm, world, shape.tp_size))

    if device.type == "cpu" or control.size == 1:
        return together(control, connect_stages), placement.share

    free_before = _free_bytes(control, device)
    connections = together(control, connect_stages)
    together(control, lambda: _try_each_collective(connections, device, shape.tp_size))
    wants_one_shot = options.collectives == "auto" and not options.disable_custom_all_reduce
    if wants_one_shot and isinstance(connections.transport, TorchTransport):
        connections = connections._replace(note=connections.transport.try_one_shot(control, device))
    taken = max(0, free_before - _free_bytes(control, device))
    return connections, replace(placement.share, collectives=taken // names.count(placement.name))


def _free_bytes(control: Control, device: torch.device) -> int:
    """Once every rank, and so any other on this GPU, has given back what it no longer uses."""
    together(control, torch.cuda.empty_cache)
    free, _ = together(control, lambda: torch.cuda.mem_get_info(device))
    return free


def _try_each_collective(connections: Connections, device: torch.device, tp_size: int) -> None:
    """NCCL allocates the buffers of an algorithm, or of a pair of ranks, when they are first used."""
    transport, links, _ = connections
    for size in TRIAL_SIZES:
        x = torch.zeros(size, device=device)
        if transport is not None:
            transport.all_reduce(x)()
            transport.broadcast(x)()
            transport.all_gather(x, x.new_empty((tp_size, size)))()
        if links is not None:
            links.relay(x)
    torch.cuda.synchronize(device)


def _runnable(spec: ModelSpec, backend: Backend, options: EngineOptions) -> ModelSpec:
    """Triton's interpreter gives wrong results in bfloat16. float32 holds the same weights exactly."""
    is_interpreted = backend.triton and backend.device.type == "cpu"
    if not is_interpreted or spec.precision.dtype != "bfloat16":
        return spec
    if options.dtype != "auto":
        raise InputError("Triton's interpreter cannot compute in bfloat16. Use --dtype float32 or float16.")
    return replace(spec, precision=replace(spec.precision, dtype="float32"))


def _load_drafter(draft: ModelSpec, plan: MemoryPlan, backend: Backend) -> ModelRunner:
    """It runs on the leader alone."""
    limits = draft_limits(plan.limits, draft, backend.triton)
    own_plan = replace(plan, limits=limits, offload=Offload(), host_pages=0)
    shard = Shard(draft.arch, draft.precision)
    drafter = build_model_runner(open_source(draft).read, shard, own_plan, backend)
    warm_up(Control(MPI.COMM_SELF), drafter, every_variant=backend.device.type == "cuda")
    return drafter
