"""The child process of the start-up check, which runs each probe against the float64 reference.

A kernel that hangs, crashes or ruins the CUDA context costs only this process. It tells its rank what it is
about to run, so that the rank knows which implementation to blame.
"""

import gc
import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from copy import deepcopy
from functools import cache, partial
from itertools import groupby
from multiprocessing.connection import Connection
from operator import attrgetter
from statistics import geometric_mean
from typing import TYPE_CHECKING, NoReturn, cast

import torch

from tp_engine.errors import TpEngineError
from tp_engine.kernels.attention.cases import AttentionCase
from tp_engine.kernels.backends import make_ops
from tp_engine.kernels.cases.case import MARGIN, Case
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.cases.verdict import check_kernel, describe
from tp_engine.kernels.gemm.cases import LinearCase
from tp_engine.kernels.gemm.folded_norm_cases import AcrossNormCase
from tp_engine.kernels.implementations import (
    CUDNN_ATTENTION,
    FOLDED_NORM,
    FP8_MOE,
    FUSED_QUANTIZATION,
    HUMMING,
    PDL,
    REFERENCE,
    Implementation,
    Operation,
    implementations_of,
)
from tp_engine.kernels.moe.cases import MoECase
from tp_engine.kernels.ops import Matrix, Ops
from tp_engine.kernels.sizes import Extents
from tp_engine.kernels.tuning.timing import Clock
from tp_engine.processes import become_expendable
from tp_engine.startup_check import probes
from tp_engine.startup_check.messages import (
    DeviceIsTaken,
    Failed,
    Faster,
    Finished,
    Job,
    OutOfMemory,
    Report,
    Subject,
    Timed,
    Trying,
)
from tp_engine.startup_check.probes import Probe
from tp_engine.startup_check.verdicts import Proof

if TYPE_CHECKING:
    from tp_engine.kernels.runtime.gpu.backend import TritonOps

# A rival must be this much faster to replace the preferred implementation. Noise should not choose, since
# the choice changes the last bits of the results.
TIMING_MARGIN = 0.05
TIMED_REPLAYS = 9
DEVICE_IS_TAKEN = "busy or unavailable"  # In CUDA's text for cudaErrorDevicesUnavailable.


class WrongResult(Exception):
    """An implementation has failed a probe."""


class Trial:
    """Runs one model's probes on the implementations that the job's selection leaves."""

    def __init__(self, job: Job, subject: Subject) -> None:
        backend = job.backend
        shard = subject.shard()
        extents = Extents.of(shard, subject.limits)
        self._job = job
        self._effort = _effort_for(job)
        self._probes = probes.probes_of(shard, subject.limits, self._effort)
        self._long_prompts = partial(probes.long_prompt_probes, shard, subject.limits, self._effort)
        self._implementations = implementations_of(backend.triton, extents.may_round_inputs)
        # The back end reads this copy at each call, so a GEMM can be steered to each of its candidates.
        self._selection = deepcopy(backend.selection)
        ops = make_ops(backend.device, backend.triton, extents, backend.threads, self._selection)
        model_dtype = subject.precision.dtype
        self._cases = Cases(lambda _: ops, extents.dtype, model_dtype, seed=job.seed)
        self._ops: Ops = ops

    def run(self) -> Iterator[Report]:
        # Every other probe launches with PDL, so this comes first, or a kernel would take the blame for it.
        if self._job.backend.triton and cast("TritonOps", self._ops).target.uses_pdl:
            probe = Probe(Operation.REPLAY, "a chain of dependent launches", Cases.dependent_launches)
            yield from self._try(probe, partial(probe.build, self._cases), PDL)
        for probe in self._probes:
            general = self._selection.general(probe.operation, self._implementations)
            build = partial(self._build, probe)
            is_chosen_by_call = self._job.backend.triton and general is not REFERENCE
            if probe.fusion and (self._ops.fused is None or not self._selection.allows(probe.fusion)):
                continue
            if probe.fusion is FUSED_QUANTIZATION:
                yield from self._try(probe, build, FUSED_QUANTIZATION)
            elif probe.fusion is FOLDED_NORM:
                yield from self._try_folded_norm(probe, build)
            elif is_chosen_by_call and probe.operation is Operation.GEMM:
                yield from self._try_gemm(probe, build)
            elif is_chosen_by_call and probe.operation is Operation.MOE and cast(MoECase, build()).is_in_fp8:
                yield from self._try(probe, build, FP8_MOE)
            else:
                yield from self._try(probe, build, general)
        if self._job.backend.triton:
            yield from self._try_humming()
            yield from self._try_cudnn()

    def _try(
        self, probe: Probe, build: Callable[[], Case], implementation: Implementation
    ) -> Iterator[Report]:
        if (implementation.name, probe.name) in self._job.proved:
            return
        yield Trying(probe.operation, implementation.name, probe.name)
        check = check_kernel(probe.name, build, self._effort.runs)
        if not check.passed:
            raise WrongResult(check.text)
        yield Proof(probe.operation, implementation.name, probe.name, check.share_of_tolerance)

    def _try_gemm(self, probe: Probe, build: Callable[[], Case]) -> Iterator[Report]:
        from tp_engine.kernels.gemm.gpu.dispatch import Gemm
        from tp_engine.kernels.gemm.gpu.epilogue import Activation

        case = cast(LinearCase, build())  # On this back end, building a GEMM's case launches no kernel.
        activation = Activation(case.activation) if case.activation else None
        gemm = Gemm(case.x, case.matrix, case.product, activation, case.norm)
        candidates = cast("TritonOps", self._ops).matmuls.candidates(gemm)
        yield from self._rank(probe, build, case.call, gemm.description, candidates)

    def _try_folded_norm(self, probe: Probe, build: Callable[[], Case]) -> Iterator[Report]:
        """Rank the folded norm against a separate one, between GEMMs that have been ranked already."""
        from tp_engine.kernels.gemm.gpu.dispatch import NormedGemms

        case = cast(AcrossNormCase, build())
        call = NormedGemms.of(case.norm, case.linears, case.activation)
        candidates = cast("TritonOps", self._ops).matmuls.candidates_across_norm(call)
        if FOLDED_NORM in candidates:
            yield from self._rank(probe, build, case.call, call.description, candidates)

    def _rank(
        self,
        probe: Probe,
        build: Callable[[], Case],
        call: Callable[[], None],
        description: str,
        candidates: list[Implementation],
    ) -> Iterator[Report]:
        """Check each implementation that the timer may choose, and time them on contiguous activations."""
        if not self._job.may_time:
            yield from self._try(probe, build, candidates[0])
            return
        can_replay = Operation.REPLAY not in self._selection.on_reference(self._implementations)
        is_timed = probe.is_contiguous and len(candidates) > 1 and can_replay
        times = {}
        for candidate in candidates:
            self._selection.fastest[description] = candidate.name
            yield from self._try(probe, build, candidate)
            if is_timed:
                times[candidate.name] = yield from self._time(probe, call, candidate)
        del self._selection.fastest[description]
        if is_timed:
            fastest = min(times, key=times.__getitem__)
            if times[fastest] < (1 - TIMING_MARGIN) * times[candidates[0].name]:
                self._selection.fastest[description] = fastest
                yield Faster(description, fastest)

    def _time(
        self, probe: Probe, call: Callable[[], None], implementation: Implementation
    ) -> Generator[Report, None, float]:
        yield Trying(probe.operation, implementation.name, probe.name)
        time = microseconds(self._ops.device, call)
        yield Timed(probe.name, implementation.name, time)
        return time

    def _try_humming(self) -> Iterator[Report]:
        """Check Humming on each matrix or MoE that it can take, and choose it where it is clearly faster.

        Its layout serves every size of step. One token counts for half, and the other sizes share the rest.
        """
        from tp_engine.kernels.gemm.gpu import humming

        needed = {Operation.GEMM, Operation.MOE, Operation.REPLAY}
        if needed & self._selection.on_reference(self._implementations):
            return
        if not self._selection.allows(HUMMING) or not humming.is_installed():
            return
        for _, group in groupby(
            (it for it in self._probes if it.humming_group), key=attrgetter("humming_group")
        ):
            sharers = list(group)
            key = humming.layout_key(_operands(self._build(sharers[0])))
            if not self._job.may_time and self._selection.fastest.get(key) != HUMMING.name:
                continue
            timed = [it for it in sharers if it.tokens.bit_count() == 1 and self._job.may_time]
            ours = {}
            for probe in timed:
                general = self._selection.general(probe.operation, self._implementations)
                ours[probe] = yield from self._time(probe, self._build(probe).run, general)

            self._selection.fastest[key] = HUMMING.name
            self._cases.repacks = True
            for probe in sharers:
                yield from self._try(probe, partial(self._build, probe), HUMMING)
            ratios: dict[bool, list[float]] = defaultdict(list)
            for probe in timed:
                yield Trying(probe.operation, HUMMING.name, probe.name)  # Building the case calls it too.
                time = yield from self._time(probe, self._build(probe).run, HUMMING)
                ratios[probe.tokens == 1].append(time / ours[probe])
            self._cases.repacks = False
            if ratios and geometric_mean(map(geometric_mean, ratios.values())) < 1 - TIMING_MARGIN:
                yield Faster(key, HUMMING.name)

    def _try_cudnn(self) -> Iterator[Report]:
        """Check cuDNN on each size of long prompt, and choose it where it is clearly faster."""
        from tp_engine.kernels.attention.gpu import cudnn_attention

        if {Operation.ATTENTION, Operation.REPLAY} & self._selection.on_reference(self._implementations):
            return
        if not self._selection.allows(CUDNN_ATTENTION) or not cudnn_attention.is_installed():
            return
        prefill = cast("TritonOps", self._ops).attention.cudnn
        general = self._selection.general(Operation.ATTENTION, self._implementations)
        for probe, without_prompts in self._long_prompts(cudnn_attention.MIN_LONGEST_QUERY):
            yield Trying(probe.operation, general.name, probe.name)  # Building the case launches kernels.
            case = cast(AttentionCase, self._build(probe))
            key = prefill.description(case.queries, case.batch, case.attention, case.out)
            was_chosen = key is not None and self._selection.fastest.pop(key, None) == CUDNN_ATTENTION.name
            if key is None or not (self._job.may_time or was_chosen):
                continue
            ours = (yield from self._time(probe, case.run, general)) if self._job.may_time else 0.0

            self._selection.fastest[key] = CUDNN_ATTENTION.name
            for each in (without_prompts, probe):
                yield from self._try(each, partial(self._build, each), CUDNN_ATTENTION)
            if self._job.may_time:
                case.ops.prepare(case.batch, case.attention)
                time = yield from self._time(probe, case.run, CUDNN_ATTENTION)
                if time < (1 - TIMING_MARGIN) * ours:
                    yield Faster(key, CUDNN_ATTENTION.name)
            if prefill.build_error:
                raise WrongResult(prefill.build_error)
            del self._selection.fastest[key]

    def _build(self, probe: Probe) -> Case:
        self._cases.margin = 0 if probe.is_contiguous else MARGIN
        return probe.build(self._cases)


def _operands(case: Case) -> tuple[Matrix, ...]:
    if isinstance(case, MoECase):
        return case.experts.gate_up, case.experts.down
    return (cast(LinearCase, case).matrix,)


def microseconds(device: torch.device, call: Callable[[], None]) -> float:
    """Time a call. On a GPU it is replayed as a graph with the L2 cache flushed, as it is in a model."""
    return _clock(device).microseconds(call)


@cache
def _clock(device: torch.device) -> Clock:
    return Clock(device, TIMED_REPLAYS)


def _effort_for(job: Job) -> probes.Effort:
    if job.backend.device.type == "cuda":
        effort = probes.GPU_EFFORT
    else:
        effort = probes.INTERPRETER_EFFORT if job.backend.triton else probes.CPU_EFFORT
    return probes.frugal(effort) if job.is_frugal else effort


def reports_of(job: Job) -> Iterator[Report | TpEngineError]:
    """Run a job, up to its first failure."""
    try:
        for subject in job.subjects:
            yield from Trial(job, subject).run()
    except WrongResult as error:
        yield Failed(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        yield OutOfMemory()
    except TpEngineError as error:
        yield error
    except Exception as error:
        yield DeviceIsTaken() if DEVICE_IS_TAKEN in str(error) else Failed(describe(error))
    else:
        yield Finished()


def reports_in_this_process(job: Job) -> list[Report | TpEngineError]:
    """Run a job in the rank itself, and give the device's memory back for the weights."""
    reports = list(reports_of(job))
    _clock.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
    return reports


def main() -> NoReturn:
    """The entry point of the child."""
    rank = Connection(become_expendable(niceness=0).detach())
    job: Job = rank.recv()
    gc.freeze()
    torch.set_num_threads(1)  # On a CPU its threads would spin against the kernels' own.
    for report in reports_of(job):
        rank.send(report)
    os._exit(0)  # Tearing down torch takes most of a second, and saves nothing.
