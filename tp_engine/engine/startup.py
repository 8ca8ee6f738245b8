"""Start-up of one rank. The ranks vote after each phase, so an error on one is raised on all."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tp_engine.checkpoints.sources import Source, open_source
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.shard import Shard
from tp_engine.distributed.control import Control, together
from tp_engine.engine.connections import Placement, Tell, connect_and_measure
from tp_engine.engine.handshake import Start, Status
from tp_engine.engine.kept_memory import KeptMemory
from tp_engine.engine.warm_up import capture_ladders, warm_up
from tp_engine.errors import InputError
from tp_engine.keeper.arenas import CacheArena, WeightArena
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kv_cache.scales import own_embedding_peaks
from tp_engine.messages import Failure
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.weights import PackedWeights
from tp_engine.planner.advice import plan_memory
from tp_engine.planner.fit import as_planned
from tp_engine.planner.footprint import Device, draft_limits
from tp_engine.planner.plan import MemoryPlan
from tp_engine.planner.spare import with_standby_room
from tp_engine.startup_check.machine import rounding_signature, tuning_advice
from tp_engine.startup_check.messages import Subject
from tp_engine.startup_check.verdicts import Verdicts
from tp_engine.startup_check.world import StartupCheck
from tp_engine.worker.build import build_context, build_model_runner, load_weights
from tp_engine.worker.model_runner import ModelRunner

Digests = dict[Path, str]  # Of the files that the weights came from.
# Notes the state of the files before they are read, and returns a function that hashes them afterwards.
WatchFiles = Callable[[], Callable[[], Digests]]


@dataclass(frozen=True)
class Loaded:
    """A rank that is ready for its first request."""

    control: Control  # It spans the rank's pipeline stage.
    runner: ModelRunner
    plan: MemoryPlan
    devices: list[str]  # Each rank's `Placement.name`.
    capture_failures: list[Failure]
    check: StartupCheck
    digests: Digests
    has_graphs: bool  # False if they could not be captured, or did not pass the start-up check.
    memory: KeptMemory | None  # None if the rank's memory ends with it.


class RankWeights(NamedTuple):
    """All that one rank takes from the files."""

    model: PackedWeights
    draft: PackedWeights | None
    digests: Digests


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


def load(
    control: Control,
    start: Start,
    placement: Placement,
    tell: Tell,
    verdicts: Verdicts,
    watch_files: WatchFiles = lambda: dict,
) -> Loaded:
    """Connect, plan, check the kernels, load or map the weights, and capture the graphs.

    Every rank calls this at once. In a world that stands by, the cache pools have no real memory yet.
    """
    options = start.options
    backend = backend_of(options, placement)
    names = _device_names(control, placement)
    spec = _runnable(start.spec, backend, options)
    draft = _runnable(start.draft, backend, options) if start.draft else None
    dtype = torch_dtype(spec.precision.dtype) if backend.triton else torch.float32
    if backend.device.type == "cuda":
        _advise_tuning(control, backend, tell)

    with ExitStack() as on_failure:
        connections, share = connect_and_measure(
            control, options, placement, dtype, spec.arch.hidden_size, tell
        )
        on_failure.callback(connections.close)
        shares = control.agree(share)
        plan = start.settled.plan if start.settled else _plan_that_fits(spec, draft, options, shares)
        spec, options = as_planned(spec, options, plan)
        files = Files(control, spec, draft, watch_files)
        memory = KeptMemory(control, start.keep, backend.device, tell) if start.keep else None
        given = Planning(spec, draft, options, shares)
        if not start.settled:
            files.open()  # A fault in the files is reported before the kernels' long check.
            memory = memory if memory and memory.passes_trial(plan.ranks[control.rank], options) else None
            plan = with_standby_room(plan, *given) if memory else plan

        check = new_check(control, options, verdicts, tell)
        subjects = _subjects(control.rank, spec, draft, plan, backend)
        backend = check.choose_kernels(subjects, backend, placement.name)
        if check.uses_reference and not start.settled:
            plan = _plan_for_reference(plan, given, keeps_memory=memory is not None)

        tell(Status("mapping the kept weights" if start.settled else "loading weights"))
        stage_control = control if plan.shape.pp_size == 1 else control.split(plan.shape.tp_size)
        signature = together(control, lambda: rounding_signature(backend))
        shard = subjects[0].shard(shares_routing=len(set(stage_control.agree(signature))) > 1)
        read = partial(files.read, shard, plan, backend)
        # Worlds that agree on all this have the same packed weights, since they run one model.
        layout = (
            names,
            plan.depths,
            plan.offload,
            plan.limits.kv_dtype,
            backend.selection,
            plan.limits.hashes_next_token,
        )
        weights = (
            memory.weights(layout, plan.ranks[control.rank], read, may_load=not start.stands_by)
            if memory
            else read(None)
        )
        pools = memory.pools if memory else None
        draft_model = together(control, lambda: _draft_context(draft, weights.draft, plan, backend, pools))
        runner = together(
            control,
            lambda: build_model_runner(
                weights.model,
                shard,
                plan,
                backend,
                connections.transport,
                connections.links,
                pools=pools,
                draft_model=draft_model,
            ),
        )

        tell(Status("preparing kernels (the first run compiles them)"))
        has_graphs, capture_failures = _get_ready(control, start, plan, check, memory, runner)
        on_failure.pop_all()
    return Loaded(
        stage_control,
        runner,
        plan,
        names,
        capture_failures,
        check,
        weights.digests,
        has_graphs,
        memory,
    )


def _get_ready(
    control: Control,
    start: Start,
    plan: MemoryPlan,
    check: StartupCheck,
    memory: KeptMemory | None,
    runner: ModelRunner,
) -> tuple[bool, list[Failure]]:
    """Warm up and capture the graphs. Return whether they are used, and any failures of their capture.

    Dummy steps write to the cache pools. So a cache that may hold an earlier world's pages is mapped only
    after them, and only a world with a new cache checks its graphs.
    """
    settled = start.settled
    if memory:
        memory.add_record(plan)
    if memory and not settled:
        memory.attach_cache()
    warm_up(control, runner, every_variant=runner.ops.device.type == "cuda")
    failures = capture_ladders(control, runner) if settled is None or settled.has_graphs else []
    has_graphs = not failures and (settled.has_graphs if settled else check.trusts_graphs(runner, plan.pages))
    if not has_graphs:
        runner.drop_graphs()
    if memory and settled and not start.stands_by:
        memory.attach_cache()
    return has_graphs, failures


class Files:
    """The files of the model and of any draft model. A world that finds its weights kept never opens them."""

    def __init__(self, control: Control, spec: ModelSpec, draft: ModelSpec | None, watch: WatchFiles) -> None:
        self._control = control
        self._spec = spec
        self._draft = draft
        self._watch = watch
        self._opened: tuple[Callable[[], Digests], Source] | None = None

    def open(self) -> tuple[Callable[[], Digests], Source]:
        """Return the function that hashes the files, and the model's source."""
        if self._opened is None:
            self._opened = self._watch(), together(self._control, lambda: open_source(self._spec))
        return self._opened

    def read(
        self, shard: Shard, plan: MemoryPlan, backend: Backend, arena: WeightArena | None
    ) -> RankWeights:
        """Load this rank's weights, and hash the files that they came from."""
        control = self._control
        hash_files, source = self.open()
        peaks = _embedding_peaks(control, source, shard) if plan.limits.has_kv_scales else None
        model = together(control, lambda: load_weights(source.read, shard, plan, backend, peaks, arena))
        draft = together(control, lambda: self._read_draft(plan, backend, arena))
        return RankWeights(model, draft, hash_files())

    def _read_draft(
        self, plan: MemoryPlan, backend: Backend, arena: WeightArena | None
    ) -> PackedWeights | None:
        draft = self._draft
        if draft is None or self._control.rank != plan.draft_rank:
            return None
        shard = Shard(draft.arch, draft.precision)
        return load_weights(
            open_source(draft).read, shard, _draft_plan(draft, plan, backend), backend, None, arena
        )


class Planning(NamedTuple):
    """What a memory plan is made from."""

    spec: ModelSpec
    draft: ModelSpec | None
    options: EngineOptions
    shares: list[Device]


def _plan_for_reference(plan: MemoryPlan, given: Planning, keeps_memory: bool) -> MemoryPlan:
    """Plan again for the reference kernels. They allocate memory, so no CUDA graph can capture them."""
    eager = replace(
        given.options, enforce_eager=True, pp_partition=",".join(map(str, plan.depths)), pp_size=None
    )
    given = given._replace(options=eager, shares=[replace(it, uses_reference=True) for it in given.shares])
    plan = _plan_that_fits(*given)
    return with_standby_room(plan, *given) if keeps_memory else plan


def _device_names(control: Control, placement: Placement) -> list[str]:
    names: list[str] = control.agree(placement.name)
    if len({name == "cpu" for name in names}) > 1:
        raise InputError("Some ranks have a GPU and some do not. Check the hosts, or choose --device cpu.")
    return names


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
    """The models whose kernels a rank runs: its shard, and on one rank any draft model."""
    tp_size = plan.shape.tp_size
    own = Subject(
        spec.arch, spec.precision, plan.limits, tp_size, rank % tp_size, spec.adapters, plan.stage_of(rank)
    )
    if draft is None or rank != plan.draft_rank:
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


def _draft_plan(draft: ModelSpec, plan: MemoryPlan, backend: Backend) -> MemoryPlan:
    limits = draft_limits(plan.limits, draft, backend.triton)
    return replace(plan, limits=limits, offload=Offload(), host_pages=0)


def _draft_context(
    draft: ModelSpec | None,
    weights: PackedWeights | None,
    plan: MemoryPlan,
    backend: Backend,
    pools: CacheArena | None,
) -> Context | None:
    """Build the draft model's context, on the one rank that has its weights."""
    if draft is None or weights is None:
        return None
    shard = Shard(draft.arch, draft.precision)
    return build_context(weights, shard, _draft_plan(draft, plan, backend), backend, pools=pools)
