"""The start-up check as a world's ranks go through it: the kernels first, and the graphs once captured."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from tp_engine.config import EngineOptions
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.shapes import Shape
from tp_engine.distributed.control import Control, together
from tp_engine.distributed.transports import TorchTransport
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.implementations import AS_PREFERRED, Operation, Selection, implementations_of
from tp_engine.kernels.runtime.gpu.workspace import suits_humming
from tp_engine.kernels.sizes import Extents
from tp_engine.layers.specs import AttentionSpec
from tp_engine.startup_check.graphs import objection_to_graphs
from tp_engine.startup_check.judge import agree_on_selection, key_of_job
from tp_engine.startup_check.messages import Job, Subject
from tp_engine.startup_check.verdicts import Verdict, Verdicts, key_of, read_selection
from tp_engine.worker.graphs import ExactGraphs
from tp_engine.worker.model_runner import ModelRunner

HUMMING_ADVICE = (
    "this model has 4-bit weights, which may run faster in batches after "
    "`pip install 'tp-engine[fast-kernels]'`. The start-up check then times Humming's kernels against ours"
)
CUDNN_ADVICE = (
    "long prompts may run faster after `pip install 'tp-engine[fast-kernels]'`. "
    "The start-up check then times cuDNN's attention against ours"
)
SWITCH_VARIABLE = "TP_ENGINE_STARTUP_CHECK"
CPU_STEP_SIZES = (1, 8)  # A CPU records each size as it comes, always in the same way.


class StartupCheck:
    """One rank's part in the check. Every rank calls each method at once, and gets the same answer."""

    def __init__(
        self,
        control: Control,
        options: EngineOptions,
        verdicts: Verdicts,
        status: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self.verdicts = verdicts
        self.verdict = Verdict()  # On this rank's kernels.
        self.selection = AS_PREFERRED  # The world's.
        self.uses_reference = False  # Whether any rank has only plain torch left for some operation.
        self.compared_shapes = 0  # Those at which this start has compared graphs with eager steps.
        self.graphs_objection: str | None = None
        self._control = control
        self._options = options
        self._status = status
        self._warn = warn
        self._job: Job | None = None

    def choose_kernels(self, subjects: Sequence[Subject], backend: Backend, place: str) -> Backend:
        """The back end, with the implementations that have passed. `place` names the rank's device."""
        control = self._control
        options = self._options
        is_on, pinned = control.agree(together(control, self._leaders_settings))[0]
        self.selection = pinned or AS_PREFERRED
        if is_on:
            may_time = backend.device.type == "cuda" and pinned is None
            job = Job(tuple(subjects), replace(backend, selection=self.selection), may_time)
            self.selection, self.verdict = agree_on_selection(
                control, job, place, self.verdicts, options.startup_check_timeout, self._status
            )
            self._job = replace(job, backend=replace(backend, selection=self.selection))
        if is_on and backend.device.type == "cuda" and any(control.agree(could_use_humming(subjects))):
            self._status(HUMMING_ADVICE)
        if is_on and backend.device.type == "cuda" and any(control.agree(could_use_cudnn(subjects, backend))):
            self._status(CUDNN_ADVICE)
        if self.selection.rejected:
            self._report_rejections(subjects, backend.triton)
        return replace(backend, selection=self.selection)

    def trusts_graphs(self, runner: ModelRunner, pages: int) -> bool:
        """Whether replayed steps equal eager ones. `pages` is the size of the KV pool."""
        job = self._job
        if job is None:
            return True
        control = self._control
        transport = runner.collectives.transport
        shapes = _shapes_to_compare(
            runner, is_interpreted=job.backend.triton and job.backend.device.type == "cpu"
        )
        key = key_of("graphs", key_of_job(job), type(transport).__name__, shapes)
        votes = control.agree((shapes, self.verdicts.find(key) is not None))
        if not all(own for own, _ in votes) or all(is_known for _, is_known in votes):
            return True
        has_exact_sums = runner.shard.tp_size < 3 or not isinstance(transport, TorchTransport)
        self.compared_shapes = len(shapes)
        self.graphs_objection = objection_to_graphs(control, runner, shapes, pages, has_exact_sums)
        if self.graphs_objection:
            self._warn(f"start-up check: {self.graphs_objection}. Every step runs eagerly, which is slower")
            return False
        self.verdicts.keep(key, Verdict())
        return True

    def _leaders_settings(self) -> tuple[bool, Selection | None]:
        """Whether to check, and any pinned selection. Only the leader has the user's files and variables."""
        options = self._options
        if self._control.rank != 0:
            return False, None
        is_on = (
            os.environ.get(SWITCH_VARIABLE) != "0" if options.startup_check is None else options.startup_check
        )
        return is_on, read_selection(options.kernel_selection) if options.kernel_selection else None

    def _report_rejections(self, subjects: Sequence[Subject], triton: bool) -> None:
        """They are logged at every start, since each costs speed."""
        slow: set[Operation] = set()
        for subject in subjects:
            slow |= self.selection.on_reference(
                implementations_of(triton, subject.precision.dtype != "float32")
            )
        slow = slow.union(*self._control.agree(slow))
        self.uses_reference = bool(slow)
        for name, reason in self.selection.rejected.items():
            self._warn(f"start-up check: {name} is not used on this machine: {reason}")
        if slow:
            self._warn(f"start-up check: plain torch runs {', '.join(sorted(slow))}, which is far slower")
        self._status("`tp-engine doctor`, given the same model and options, checks again and prints a report")


def could_use_humming(subjects: Sequence[Subject]) -> bool:
    """Whether Humming is missing, although it could take some of these models' matrices."""
    from tp_engine.kernels.gemm.gpu import humming  # It imports Triton, which a CPU does not need.

    if humming.is_installed():
        return False
    for subject in subjects:
        extents = Extents.of(subject.shard(), subject.limits)
        operands = [*([it] for it in extents.matrices), *([it.gate_up, it.down] for it in extents.experts)]
        if any(all(suits_humming(it, extents.dtype) for it in matrices) for matrices in operands):
            return True
    return False


def could_use_cudnn(subjects: Sequence[Subject], backend: Backend) -> bool:
    """Whether cuDNN's front end is missing, although it could take these models' long prompts."""
    from tp_engine.kernels.attention.gpu import cudnn_attention
    from tp_engine.kernels.runtime.gpu.target import Target

    target = Target.of(backend.device)

    def suits(layer: AttentionSpec, limits: Limits) -> bool:
        is_long = min(limits.max_num_tokens, limits.max_seq_len) >= cudnn_attention.MIN_LONGEST_QUERY
        is_plain = not (layer.window or layer.softcap or layer.has_sinks)
        kind = layer.head_dim, limits.page_size, limits.activation_dtype, limits.kv_dtype
        return is_long and is_plain and cudnn_attention.suits(target, *kind)

    is_wanted = any(suits(layer, it.limits) for it in subjects for layer in it.arch.attentions)
    return is_wanted and not cudnn_attention.is_installed()


def _shapes_to_compare(runner: ModelRunner, is_interpreted: bool) -> list[Shape]:
    """Those of the model's graphs. A drafter's are left out, since no draft can change the output."""
    graphs = runner.graphs
    if isinstance(graphs, ExactGraphs):
        sizes = sorted({min(size, runner.limits.max_num_tokens) for size in CPU_STEP_SIZES})
        return [graphs.shape_for(Shape(size, 1, size)) for size in sizes]
    shapes = [shape for shape in graphs.ladder if shape in graphs.captured]
    return shapes[:2] if is_interpreted else shapes  # In the interpreter, each step takes seconds.
