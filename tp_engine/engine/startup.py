"""Start-up of one rank. The ranks vote after each phase, so an error on one is raised on all."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from mpi4py import MPI

from tp_engine.checkpoints.sources import Source, open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.control import Control, together
from tp_engine.engine.connections import Placement, Tell, connect_and_measure
from tp_engine.engine.handshake import Start, Status
from tp_engine.engine.warm_up import capture_ladders, warm_up
from tp_engine.errors import InputError
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kv_cache.scales import own_embedding_peaks
from tp_engine.messages import Failure
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.footprint import Device, draft_limits
from tp_engine.planner.plan import MemoryPlan
from tp_engine.startup_check.machine import rounding_signature, tuning_advice
from tp_engine.startup_check.messages import Subject
from tp_engine.startup_check.verdicts import Verdicts
from tp_engine.startup_check.world import StartupCheck
from tp_engine.worker.build import build_model_runner
from tp_engine.worker.graphs import Graphs
from tp_engine.worker.model_runner import ModelRunner


@dataclass(frozen=True)
class Loaded:
    """A rank that is ready for its first request."""

    control: Control  # It spans the rank's pipeline stage.
    runner: ModelRunner
    draft: ModelRunner | None  # The draft model, which only the leader has.
    plan: MemoryPlan
    devices: list[str]  # Each rank's `Placement.name`.
    capture_failures: list[Failure]
    check: StartupCheck


def backend_of(options: EngineOptions, placement: Placement) -> Backend:
    device = placement.device
    return Backend(device, device.type == "cuda" or options.kernels == "triton", placement.share.threads)


def new_check(control: Control, options: EngineOptions, verdicts: Verdicts, tell: Tell) -> StartupCheck:
    """Create a start-up check whose findings go to the front."""
    return StartupCheck(
        control,
        options,
        verdicts,
        status=lambda text: tell(Status(text)),
        warn=lambda text: tell(Status(text, is_warning=True)),
    )


def load(control: Control, start: Start, placement: Placement, tell: Tell, verdicts: Verdicts) -> Loaded:
    """Connect, plan, check the kernels, load the weights, and capture the graphs.

    Every rank calls this at once.
    """
    options = start.options
    backend = backend_of(options, placement)
    on_gpu = backend.device.type == "cuda"
    names = control.agree(placement.name)
    if len({name == "cpu" for name in names}) > 1:
        raise InputError("Some ranks have a GPU and some do not. Check the hosts, or choose --device cpu.")
    spec = _runnable(start.spec, backend, options)
    draft = _runnable(start.draft, backend, options) if start.draft else None
    dtype = torch_dtype(spec.precision.dtype) if backend.triton else torch.float32
    if on_gpu:
        _advise_tuning(control, backend, tell)

    with ExitStack() as on_failure:
        connections, share = connect_and_measure(control, options, placement, dtype, tell)
        on_failure.callback(connections.close)
        shares = control.agree(share)
        plan = _plan_that_fits(spec, draft, options, shares)
        source = together(control, lambda: open_source(spec))

        check = new_check(control, options, verdicts, tell)
        subjects = _subjects(control.rank, spec, draft, plan, backend)
        backend = check.choose_kernels(subjects, backend, placement.name)
        if check.uses_reference:  # The reference kernels allocate memory, so no CUDA graph can capture them.
            shares = [replace(share, uses_reference=True) for share in shares]
            eager = replace(
                options, enforce_eager=True, pp_partition=",".join(map(str, plan.depths)), pp_size=None
            )
            plan = _plan_that_fits(spec, draft, eager, shares)

        tell(Status("loading weights"))
        stage_control = control if plan.shape.pp_size == 1 else control.split(plan.shape.tp_size)
        signature = together(control, lambda: rounding_signature(backend))
        shard = subjects[0].shard(shares_routing=len(set(stage_control.agree(signature))) > 1)
        peaks = _embedding_peaks(control, source, shard) if plan.limits.has_kv_scales else None
        runner = together(
            control,
            lambda: build_model_runner(
                source.read, shard, plan, backend, connections.transport, connections.links, peaks
            ),
        )

        tell(Status("preparing kernels (the first run compiles them)"))
        drafter = None
        if draft is not None:
            drafter = together(control, lambda: None if control.rank else _load_drafter(draft, plan, backend))
        warm_up(control, runner, every_variant=on_gpu)
        capture_failures = capture_ladders(control, runner, drafter)
        if not check.trusts_graphs(runner, plan.pages):
            for each in filter(None, (runner, drafter)):
                each.graphs = Graphs()
        on_failure.pop_all()
    return Loaded(stage_control, runner, drafter, plan, names, capture_failures, check)


def _advise_tuning(control: Control, backend: Backend, tell: Tell) -> None:
    """Log a line for each kind of card that has not been tuned."""
    own = together(control, lambda: tuning_advice(backend))
    for advice in dict.fromkeys(filter(None, control.agree(own))):
        tell(Status(advice))


def _plan_that_fits(
    spec: ModelSpec, draft: ModelSpec | None, options: EngineOptions, shares: list[Device]
) -> MemoryPlan:
    plan = plan_memory(spec, draft, options, shares)
    if not plan.fits:
        raise InputError(f"{spec.name} does not fit. {' '.join(plan.advice)}")
    return plan


def _subjects(
    rank: int, spec: ModelSpec, draft: ModelSpec | None, plan: MemoryPlan, backend: Backend
) -> list[Subject]:
    """The models whose kernels a rank runs: its shard, and on the leader any draft model."""
    tp_size = plan.shape.tp_size
    own = Subject(
        spec.arch, spec.precision, plan.limits, tp_size, rank % tp_size, spec.adapters, plan.stage_of(rank)
    )
    if draft is None or rank != 0:
        return [own]
    return [own, Subject(draft.arch, draft.precision, draft_limits(plan.limits, draft, backend.triton))]


def _embedding_peaks(control: Control, source: Source, shard: Shard) -> torch.Tensor:
    """The embedding's column maxima over all ranks, which are the KV scales' only sharded input."""
    own = together(control, lambda: own_embedding_peaks(source.read, shard).tolist())
    return torch.tensor(control.agree(own)).amax(dim=0)


def _runnable(spec: ModelSpec, backend: Backend, options: EngineOptions) -> ModelSpec:
    """Switch a bfloat16 model to float32 under Triton's interpreter, whose bfloat16 results are wrong.

    float32 holds the same weights exactly.
    """
    is_interpreted = backend.triton and backend.device.type == "cpu"
    if not is_interpreted or spec.precision.dtype != "bfloat16":
        return spec
    if options.dtype != "auto":
        raise InputError("Triton's interpreter cannot compute in bfloat16. Use --dtype float32 or float16.")
    return replace(spec, precision=replace(spec.precision, dtype="float32"))


def _load_drafter(draft: ModelSpec, plan: MemoryPlan, backend: Backend) -> ModelRunner:
    """Load and warm up the draft model, which runs on the leader alone."""
    limits = draft_limits(plan.limits, draft, backend.triton)
    own_plan = replace(plan, limits=limits, offload=Offload(), host_pages=0)
    shard = Shard(draft.arch, draft.precision)
    drafter = build_model_runner(open_source(draft).read, shard, own_plan, backend)
    warm_up(Control(MPI.COMM_SELF), drafter, every_variant=backend.device.type == "cuda", is_drafter=True)
    return drafter
