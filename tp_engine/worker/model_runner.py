"""The model runner, which executes a step's passes on one rank.

`launch` enqueues a step, and `collect` waits for its result. A rank that fails part-way drains the step: it
still joins the remaining collectives, so that no other rank hangs.
"""

import math
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tp_engine.declarations.activations import ADAPTER_IDS, UPDATE
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.drafters import Chain
from tp_engine.declarations.shapes import Shape, draft_ladders, head_ladder
from tp_engine.messages import Failure, FailureKind, SamplingBatch, StepPlan, StepResult
from tp_engine.model_executor.adapters import model_head
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.decoder import Decoder
from tp_engine.model_executor.drafter import Drafter
from tp_engine.model_executor.encoder import Encoder
from tp_engine.worker.fault_injection import inject_fault, injection_point
from tp_engine.worker.graphs import Graphs
from tp_engine.worker.images import Images
from tp_engine.worker.inputs import Inputs, words
from tp_engine.worker.passes import Call, DraftSegments, Forward, Head, Pass, PassBuilder, Segment, calls_of
from tp_engine.worker.pooler import PoolingHead
from tp_engine.worker.profiler import Profiler
from tp_engine.worker.sampler import Sample, SamplingHead
from tp_engine.worker.staging import StagedStep, Stager
from tp_engine.worker.stopwatch import Stopwatch
from tp_engine.worker.transfer import download

NOT_FINITE = "the model's output is not finite"
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def failure_of(error: Exception, rank: int) -> Failure:
    """Describe an exception as a rank's failure, and tell an OOM from other errors."""
    cause = f"{type(error).__name__}: {error}"
    is_oom = isinstance(error, MemoryError) or any(sign in cause for sign in OUT_OF_MEMORY)
    kind = FailureKind.OOM if is_oom else FailureKind.ERROR
    return Failure(kind, rank, cause, "".join(traceback.format_exception(error)))


@dataclass(slots=True)
class Launched:
    """A step from its launch until it is collected."""

    plan: StepPlan
    passes: list[Pass]
    calls: list[Call]  # Of all its passes.
    stopwatch: Stopwatch | None  # Only speculation needs a step's time.
    calls_done: int = 0
    is_within_call: bool = False  # Whether the next call has been begun.
    staged: StagedStep | None = None
    sample: Sample | None = None
    failure: Failure | None = None
    # What is being copied to the host: the sampled tokens and the drafts, and values that must be finite.
    downloads: dict[str, Tensor] = field(default_factory=dict)
    done: torch.Event | None = None


class ModelRunner:
    """Owns one rank's model, buffers and graphs, and runs the steps that the leader plans.

    Whatever goes wrong in a step, this rank takes part in all of its collectives, so no peer hangs.
    """

    def __init__(self, context: Context, limits: Limits, graphs: Graphs, drafter: Drafter | None) -> None:
        """`drafter` runs the shard's `DrafterSpec`, if it has one and this rank holds any of it."""
        shard = context.shard
        self.shard = shard
        self.rank = shard.world_rank
        self.limits = limits
        self.context = context
        self.ops = context.ops
        self.buffers = context.buffers
        self.cache = context.cache
        self.states = context.states
        self.collectives = context.collectives
        self.runtime = torch.get_device_module(self.ops.device)
        self.ranges = context.ranges
        self.inputs = Inputs(self.buffers["inputs"], self.buffers["block_tables"], limits)
        self.stager = Stager(self.inputs, self.buffers["lookups"], context.optional_buffer(ADAPTER_IDS))
        for name in ("sampled", "guessed"):  # The collectives find their tensors by name.
            self.buffers[name] = self.inputs.result(name)

        self.decoder = Encoder(context) if shard.arch.encoder else Decoder(context)
        self.images = Images(limits.vision, context, limits) if limits.vision else None
        self.drafter = drafter
        self.head = model_head(context) if shard.stage.is_last and not shard.arch.pooler else None
        self.builder = self._pass_builder(graphs)
        self.profiler = Profiler(context, self._record_again)

        self.step: int | None = None  # The latest launched step's number, or None once all are collected.
        self._launched: deque[Launched] = deque()
        self._collected = 0

    @property
    def graphs(self) -> Graphs:
        """The graphs of the model's own forward."""
        return self.builder.forward.graphs

    @property
    def collectives_entered(self) -> int:
        """The number of collectives and votes that this rank has entered.

        In a hang, the rank at fault has entered the fewest.
        """
        return self.collectives.entered + self._collected

    @property
    def stages_passed(self) -> int:
        """This rank's progress through the pipeline: the stages, over all steps, that precede its next work.

        A step has passed a stage once its hidden states are sent on.
        """
        stage = self.shard.stage
        links = self.collectives.links
        steps = links.sent // len(self.shard.sends) if links and not stage.is_last else self._collected
        return steps * len(stage.depths) + stage.number

    def launch(
        self,
        plan: StepPlan,
        sampling: SamplingBatch | None = None,
        shape: Shape | None = None,
        replays: bool = False,
    ) -> bool:
        """Start a step, and return whether the model's forward is replayed from a graph.

        Only a stage's first rank has `sampling`. If `shape` is given, the step is padded to it, and runs
        eagerly unless `replays` asks for that shape's graph.
        """
        if not self.ranges.markers:
            return self._launch(plan, sampling, shape, replays)
        with self.ranges.on_host(
            f"step {plan.step}: {plan.num_tokens} tokens, {plan.num_sequences} sequences"
        ):
            return self._launch(plan, sampling, shape, replays)

    def _launch(
        self, plan: StepPlan, sampling: SamplingBatch | None, shape: Shape | None, replays: bool
    ) -> bool:
        self.step = plan.step
        self.inputs.tables.apply(plan.tables)
        passes = self.builder.build(plan, sampling, shape, replays)
        model = passes[0]
        assert model.forward is not None
        if plan.tower and self.images and self.images.tower:
            tower = Call(None, model.forward.shape, self.images.collectives(plan.tower))
            passes[0] = model._replace(tower=tower)
        is_timed = self.limits.draft_tokens and self.shard.stage.is_last
        launched = Launched(
            plan, passes, [*calls_of(passes)], Stopwatch(self.ops.device) if is_timed else None
        )
        if plan.carries_tokens and self._launched:
            # After a failure here, the accepted counts are stale, and could send KV to a committed slot.
            launched.failure = self._launched[-1].failure
        if launched.failure is None:
            try:
                with self.ranges.on_host("forward"):
                    self._forward(launched, model.forward, sampling)
            except Exception as error:
                launched.failure = failure_of(error, self.rank)
        if launched.failure is not None:
            self._drain(launched, stop=2 if model.receive or passes[0].tower else 1)
        self._launched.append(launched)
        if plan.samples_later:
            self._mark_end(launched)
        else:
            self.sample(sampling)
        return model.forward.replays

    def sample(self, sampling: SamplingBatch | None = None) -> None:
        """Finish the latest step: sample, accept drafts, and run any drafter's passes.

        Every stage but the last sends its hidden states instead.
        """
        launched = self._launched[-1]
        is_drafting = False
        if launched.failure is None:
            try:
                with self.ranges.on_host("logits and sampling"):
                    self._end_model_pass(launched, sampling)
                if len(launched.passes) > 1:
                    is_drafting = True
                    with self.ranges.on_host("draft passes"):
                        self._draft(launched)
                    is_drafting = False
                if launched.plan.injection:
                    self._maybe_inject_fault(launched, len(_collectives_of(launched.calls)), 0)
            except Exception as error:
                launched.failure = failure_of(error, self.rank)
                launched.failure.is_drafters = is_drafting
        if launched.failure is not None:
            self._drain(launched, stop=len(launched.calls))
        self._mark_end(launched)

    def collect(self) -> StepResult | Failure:
        """Wait for the oldest launched step, and return its result or its failure.

        An exception here means that the device is lost, and is fatal.
        """
        launched = self._launched.popleft()
        self._collected += 1
        assert launched.done is not None
        launched.done.synchronize()
        if not self._launched:
            self.step = None
        if launched.failure is None:
            return self._result(launched)
        if launched.failure.kind is FailureKind.OOM and self.ops.device.type == "cuda":
            torch.cuda.empty_cache()
        return launched.failure

    def rehearse(self, segment: Segment, shape: Shape) -> Failure | None:
        """Run a segment eagerly on padding alone, which compiles its kernels, and return any failure."""
        self.collectives.begin(segment.collectives_at(shape), shape.tokens)
        try:
            self.inputs.clear(shape)
            segment.run(shape)
        except Exception as error:
            self.collectives.drain()
            return failure_of(error, self.rank)
        return None

    def drop_graphs(self) -> None:
        """Run every step eagerly from now on."""
        for segment in self.builder.segments:
            segment.graphs.captured.clear()
            segment.graphs = Graphs()

    def close(self) -> None:
        self.profiler.close()
        self.drop_graphs()  # NCCL cannot shut down while a graph holds its communicator.
        if self.collectives.transport:
            self.collectives.transport.close()
        if self.collectives.links:
            self.collectives.links.close()

    # Building

    def _pass_builder(self, graphs: Graphs) -> PassBuilder:
        shard = self.shard
        forward = Forward(
            self.decoder.forward, shard.collectives, self.inputs, self.ops, self.collectives, graphs
        )
        head: Head | None = None
        if shard.arch.pooler and shard.stage.is_last:
            head = PoolingHead(self.context, shard.arch.pooler)
        elif self.head:
            head = SamplingHead(self.context, self.head, self.inputs, self._head_graphs(graphs))
        return PassBuilder(forward, head, self._draft_segments(graphs), shard.receives, shard.sends)

    def _draft_segments(self, graphs: Graphs) -> DraftSegments | None:
        spec = self.shard.drafter
        if spec is None or not self.shard.stage.is_last or not self.limits.draft_tokens:
            return None
        drafter = self.drafter
        forwards = {
            name: Forward(
                drafter.forwards[name] if drafter else None,
                self.shard.draft_collectives[name],
                self.inputs,
                drafter.context.ops if drafter else self.ops,
                self.collectives,
                graphs.with_ladder(ladder),
            )
            for name, ladder in draft_ladders(spec, self.limits).items()
        }
        heads: dict[str, Head] = {}
        for it in spec.passes(self.limits.draft_tokens):
            if it.head is not None and it.head not in heads:
                logits = drafter.heads[it.head] if drafter else None
                heads[it.head] = SamplingHead(
                    self.context, logits, self.inputs, self._head_graphs(graphs), spec
                )
        return DraftSegments(spec, forwards, heads)

    def _head_graphs(self, graphs: Graphs) -> Graphs:
        """Only a GPU captures heads. On a CPU, a head's few kernels are already recorded one by one."""
        return graphs.with_ladder(head_ladder(self.limits)) if graphs.ladder else Graphs()

    def _record_again(self) -> None:
        for segment in self.builder.segments:
            segment.graphs.record_again()

    # Running

    def _forward(self, launched: Launched, forward: Call, sampling: SamplingBatch | None) -> None:
        plan = launched.plan
        if plan.injection:
            self._maybe_inject_fault(launched, -1, 0)
        settings = plan.plain_settings or (sampling.settings if sampling else None)
        launched.staged = self.stager.load(plan, launched.passes, settings, self.shard.stage.is_last)
        if self.images and (tower := launched.passes[0].tower):
            self._run(launched, tower, partial(self.images.encode, plan.tower))
        if receive := launched.passes[0].receive:
            self._run(launched, receive)
        if launched.stopwatch:
            launched.stopwatch.mark()
        if plan.embeddings or plan.images:
            step = self.inputs.step(forward.shape)
            if self.images and plan.images:
                step = self.images.with_images(step, plan.images)
            embeddings = [(first, torch.tensor(rows)) for first, rows in plan.embeddings]
            self._run(launched, forward, partial(self.decoder.forward, step, embeddings))
        else:
            self._run(launched, forward)

    def _end_model_pass(self, launched: Launched, sampling: SamplingBatch | None) -> None:
        assert launched.staged is not None
        head = launched.passes[0].head
        if head and isinstance(head.segment, SamplingHead):
            launched.sample = Sample(sampling.extras if sampling else {}, bool(launched.plan.plain_settings))
            self._run(launched, head, partial(head.segment.sample, head.shape.tokens, launched.sample))
        elif head and isinstance(head.segment, PoolingHead):
            head.segment.load(launched.plan)
            self._run(launched, head)
        elif head:
            self._run(launched, head)
        self.stager.accept(launched.staged)
        if self.head and self.shard.rank == 0:
            self._download_tokens(launched)
        elif isinstance(self.builder.head, PoolingHead) and self.shard.rank == 0:
            self._download_pooled(launched, self.builder.head)
        if launched.stopwatch:
            launched.stopwatch.mark()

    def _draft(self, launched: Launched) -> None:
        """Run the drafter's passes, which leave each drafting sequence's new drafts in its chain."""
        staged = launched.staged
        drafting = launched.plan.drafting
        assert staged is not None and drafting is not None
        is_first_rank = self.shard.rank == 0
        sample = Sample({}, bool(launched.plan.plain_settings))
        drafts = 0
        head_rows = 0  # Of the pass before.
        for it, later in zip(launched.passes[1:], staged.later, strict=True):
            if self.drafter and head_rows and isinstance(it.tokens, Chain):
                self.drafter.take_states(self.inputs.head(head_rows, range(drafting.num_sequences)).rows)
            self.stager.prepare(staged, later)
            if it.forward:
                self._run(launched, it.forward)
                if self.drafter and is_first_rank and "draft check" not in launched.downloads:
                    # The first forward writes KV that may enter the prefix cache.
                    states = self.drafter.states(it.token_count(launched.plan))
                    launched.downloads["draft check"] = download(torch.amax(states))
            if it.head and isinstance(it.head.segment, SamplingHead):
                self._run(launched, it.head, partial(it.head.segment.sample, it.head_rows, sample))
                self.stager.keep_drafts(drafting, drafts, it.drafts)
                drafts += it.drafts
            head_rows = it.head_rows
        if is_first_rank and drafting.length:
            launched.downloads["drafts"] = download(self.stager.drafts(drafting))
        if launched.stopwatch:
            launched.stopwatch.mark()

    def _run(self, launched: Launched, call: Call, eagerly: Callable[[], None] | None = None) -> None:
        """Run the step's next call. `eagerly` takes the place of the segment's own `run`."""
        collectives = self.collectives
        segment = call.segment
        graph = segment.graphs.graph_at(call.shape, segment.capture) if segment and call.replays else None
        collectives.begin(call.collectives, call.shape.tokens)
        launched.is_within_call = True
        if launched.plan.injection:
            earlier = len(_collectives_of(launched.calls[: launched.calls_done]))
            collectives.before = partial(self._maybe_inject_fault, launched, earlier)
        if graph:
            collectives.replay(graph)
        elif eagerly:
            eagerly()
        elif segment:
            segment.run(call.shape)
        else:
            for transfer in call.collectives:
                collectives.run(transfer.buffer)
        collectives.finish()
        launched.is_within_call = False
        launched.calls_done += 1

    def _drain(self, launched: Launched, stop: int) -> None:
        """After a failure, join the collectives of the calls before `stop`, so that no other rank hangs."""
        collectives = self.collectives
        for call in launched.calls[launched.calls_done : stop]:
            if not launched.is_within_call:
                collectives.begin(call.collectives, call.shape.tokens)
            launched.is_within_call = False
            launched.calls_done += 1
            graph = call.segment.graphs.captured.get(call.shape) if call.segment and call.replays else None
            if graph and collectives.transport and call.collectives and not collectives.done:
                # NCCL needs all ranks to replay a captured collective. Padding writes no KV.
                self.inputs.clear(call.shape)
                collectives.replay(graph)
            else:
                collectives.drain()

    def _mark_end(self, launched: Launched) -> None:
        launched.done = self.runtime.Event()
        launched.done.record()

    def _maybe_inject_fault(
        self, launched: Launched, earlier: int, point: int, partial_sums: Tensor | None = None
    ) -> None:
        """Inject the plan's fault if it is meant for this rank and the step's point `earlier + point`."""
        injection = launched.plan.injection
        if injection is None or injection.fault.rank != self.rank:
            return
        if injection_point(injection, _collectives_of(launched.calls)) == earlier + point:
            inject_fault(injection.fault.kind, partial_sums)

    # Results

    def _download_tokens(self, launched: Launched) -> None:
        """Start copying the sampled tokens to the host, with the values that are checked for NaN."""
        rows = launched.plan.num_rows
        tokens = launched.plan.num_tokens
        checks = self.buffers["checks"][: rows if rows >= tokens else rows + tokens]
        if rows < tokens:  # Check tokens without logits too, or a NaN could enter the prefix cache.
            peaks = self.context.buffer(UPDATE).view(-1)[:tokens]
            torch.amax(self.decoder.states(tokens), 1, out=peaks)
            checks[rows:] = peaks
        launched.downloads["tokens"] = download(self.buffers["sampled"][:rows])
        launched.downloads["checks"] = download(checks)

    def _download_pooled(self, launched: Launched, head: PoolingHead) -> None:
        """Start copying the pooled vectors to the host, with each token's check if its KV may be reused."""
        launched.downloads["pooled"] = download(head.results(launched.plan.num_rows))
        if not self.limits.needs_whole_prompts:
            peaks = self.context.buffer(UPDATE).view(-1)[: launched.plan.num_tokens]
            torch.amax(self.decoder.states(len(peaks)), 1, out=peaks)
            launched.downloads["checks"] = download(peaks)

    def _pooled_result(self, launched: Launched) -> StepResult | Failure:
        pooled = launched.downloads["pooled"].numpy()
        bad = words(launched.plan.rows)[~np.isfinite(pooled).all(axis=1)].tolist()
        if "checks" in launched.downloads:
            bad += np.flatnonzero(~launched.downloads["checks"].isfinite().numpy()).tolist()
        if bad:
            return Failure(FailureKind.NAN, self.rank, NOT_FINITE, tokens=tuple(sorted(set(bad))))
        return StepResult([], {}, [], pooled=pooled)

    def _result(self, launched: Launched) -> StepResult | Failure:
        """Build a finished step's result, or a NaN failure that names the tokens at fault."""
        downloads = launched.downloads
        if not downloads:
            return StepResult([], {}, [])
        if "pooled" in downloads:
            return self._pooled_result(launched)
        checks = downloads["checks"].tolist()
        if not math.isfinite(sum(checks)):
            indices = [*words(launched.plan.rows).tolist(), *range(launched.plan.num_tokens)]
            bad = {index for index, value in zip(indices, checks, strict=False) if not math.isfinite(value)}
            return Failure(FailureKind.NAN, self.rank, NOT_FINITE, tokens=tuple(sorted(bad)))
        if "draft check" in downloads and not math.isfinite(downloads["draft check"].item()):
            return Failure(FailureKind.NAN, self.rank, "the drafter's output is not finite", is_drafters=True)
        return StepResult(
            tokens=downloads["tokens"].tolist(),
            logprobs=launched.sample.logprobs(checks) if launched.sample else {},
            drafts=downloads["drafts"].T.tolist() if "drafts" in downloads else [],
            seconds=launched.stopwatch.intervals() if launched.stopwatch else [],
        )


def _collectives_of(calls: Iterable[Call]) -> list[Collective]:
    return [collective for call in calls for collective in call.collectives]
