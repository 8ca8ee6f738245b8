"""The model runner, which executes a step on one rank: inputs, forward, logits and sampling.

`launch` enqueues a step, and `collect` waits for its result. A rank that fails part-way drains the step: it
still joins the remaining collectives, so that no other rank hangs.
"""

import math
import traceback
from collections import deque
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.declarations.adapters import BASE_MODEL
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.declarations.shapes import Shape
from tp_engine.messages import Failure, FailureKind, SamplingBatch, StepPlan, StepResult
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.decoder import Decoder
from tp_engine.model_executor.draft_layer import DraftDecoder
from tp_engine.model_executor.head import LogitsHead
from tp_engine.worker.fault_injection import inject_fault, injection_point
from tp_engine.worker.graphs import Graph, Graphs
from tp_engine.worker.inputs import Inputs, words
from tp_engine.worker.profiler import Profiler
from tp_engine.worker.sampler import Sample, Sampler
from tp_engine.worker.transfer import download, upload, upload_into

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
CARRIED_TOKENS = Collective(Exchange.BROADCAST, "inputs")


def failure_of(error: Exception, rank: int) -> Failure:
    """Describe an exception as a rank's failure, and tell an OOM from other errors."""
    cause = f"{type(error).__name__}: {error}"
    is_oom = isinstance(error, MemoryError) or any(sign in cause for sign in OUT_OF_MEMORY)
    kind = FailureKind.OOM if is_oom else FailureKind.ERROR
    return Failure(kind, rank, cause, "".join(traceback.format_exception(error)))


def _exact_shape(plan: StepPlan) -> Shape:
    """The step's shape before CUDA graph padding. An empty step still runs, on one token of padding."""
    query_lens = memoryview(plan.query_lens).cast("i")
    return Shape(
        tokens=max(1, plan.num_tokens),
        sequences=max(1, len(query_lens)),
        max_query=max(query_lens, default=1),
        is_draft=bool(plan.draft_from),
    )


def _sized(hand_overs: tuple[Collective, ...], plan: StepPlan) -> tuple[Collective, ...]:
    """Size the transfers between pipeline stages to the unpadded tokens, or to one for an empty step."""
    return tuple(it._replace(rows=max(1, plan.num_tokens)) for it in hand_overs)


@dataclass
class Launched:
    """A step from its launch until it is collected."""

    plan: StepPlan
    shape: Shape
    graph: Graph | None = None
    failure: Failure | None = None
    positions: NDArray[Any] | None = None  # [tokens]
    sample: Sample | None = None
    downloads: tuple[Tensor, Tensor] | None = None  # Sampled tokens, and values that must be finite.
    done: torch.Event | None = None


class ModelRunner:
    """Owns one rank's model, buffers and graphs, and runs the steps that the leader plans.

    Whatever goes wrong in a step, this rank takes part in all of its collectives, so no peer hangs.
    """

    def __init__(self, context: Context, limits: Limits, graphs: Graphs) -> None:
        self.shard = context.shard
        self.rank = context.shard.world_rank
        self.limits = limits
        self.ops = context.ops
        self.buffers = context.buffers
        self.cache = context.cache
        self.states = context.states
        self.collectives = context.collectives
        self.decoder = Decoder(context)
        draft_layer = self.shard.arch.draft_layer
        self.draft_decoder = DraftDecoder(draft_layer, context) if draft_layer else None
        self.head = LogitsHead(context) if self.shard.stage.is_last else None
        self.inputs = Inputs(self.buffers["inputs"], self.buffers["block_tables"], limits)
        self.sampler = Sampler(context)
        self.runtime = torch.get_device_module(self.ops.device)
        self.graphs = graphs
        self.ranges = context.ranges
        self.profiler = Profiler(context, graphs)

        self.step: int | None = None  # The latest launched step's number, or None once all are collected.
        self._launched: deque[Launched] = deque()
        self._collected = 0
        self._loaded_rows = b""  # The logits indices that were last uploaded to `row_indices`.
        # Views are cached, because on a CPU making one costs as much as a small kernel.
        self._row_indices = lru_cache(1024)(self._view_row_indices)
        self._results = lru_cache(1024)(self._view_results)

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

    def collectives_of(self, plan: StepPlan) -> tuple[Collective, ...]:
        """All of a step's collectives, in order. They depend only on the plan, so all ranks agree on them."""
        if self.shard.sends:
            return self._forward_collectives(plan) + _sized(self.shard.sends, plan)
        gathered = "candidates" if plan.plain_settings else "logits"
        gathers = tuple(
            Collective(Exchange.ALL_GATHER, gathered, rows=len(rows))
            for rows in self._logit_slices(plan)
            for _ in range(1 + self._medusa_heads(plan))
        )
        return self._forward_collectives(plan) + gathers

    def launch(
        self,
        plan: StepPlan,
        sampling: SamplingBatch | None = None,
        shape: Shape | None = None,
        replays: bool = False,
    ) -> bool:
        """Start a step, and return whether it is replayed from a graph.

        Only a stage's first rank has `sampling`. If `shape` is given, the step is padded to it, and runs
        eagerly unless `replays` asks for that shape's graph.
        """
        if not self.ranges.markers:
            return self._launch(plan, sampling, shape, replays)
        kind = "draft pass" if plan.draft_from else "step"
        name = f"{kind} {plan.step}: {plan.num_tokens} tokens, {plan.num_sequences} sequences"
        with self.ranges.on_host(name):
            return self._launch(plan, sampling, shape, replays)

    def _launch(
        self, plan: StepPlan, sampling: SamplingBatch | None, shape: Shape | None, replays: bool
    ) -> bool:
        self.step = plan.step
        self.inputs.tables.apply(plan.tables)
        replayable = shape if replays else None
        if shape is None:
            shape = _exact_shape(plan)
            if not plan.injection and not plan.embeddings:  # Both change what the forward does.
                replayable = self.graphs.shape_for(shape)
        launched = Launched(plan, replayable or shape)
        self.collectives.begin(self.collectives_of(plan), launched.shape.tokens)
        try:
            if replayable:
                launched.graph = self.graphs.graph_at(replayable, self.capture)
            with self.ranges.on_host("forward"):
                self._forward(launched)
        except Exception as error:
            launched.failure = failure_of(error, self.rank)
            self._drain_forward(launched)
        self._launched.append(launched)
        if plan.samples_later:
            self._mark_end(launched)
        else:
            self.sample(sampling)
        return launched.graph is not None

    def sample(self, sampling: SamplingBatch | None = None) -> None:
        """Compute the latest step's logits and sample.

        Every stage but the last sends its hidden states instead.
        """
        launched = self._launched[-1]
        if launched.failure is None:
            try:
                if self.head is None:
                    self._send_on()
                else:
                    with self.ranges.on_host("logits and sampling"):
                        self._sample(self.head, launched, sampling)
            except Exception as error:
                launched.failure = failure_of(error, self.rank)
        if launched.failure is not None:
            self.collectives.drain()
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

    def capture(self, shape: Shape) -> None:
        """Capture the forward at this shape as a graph."""
        self.graphs.captured[shape] = self.ops.capture(partial(self._forward_alone, shape))

    def close(self) -> None:
        self.profiler.close()
        self.graphs.captured.clear()  # NCCL cannot shut down while a graph holds its communicator.
        if self.collectives.transport:
            self.collectives.transport.close()
        if self.collectives.links:
            self.collectives.links.close()

    def _forward_collectives(self, plan: StepPlan) -> tuple[Collective, ...]:
        if self.shard.receives:
            return _sized(self.shard.receives, plan) + self.shard.collectives
        carried = (CARRIED_TOKENS,) if plan.carries_tokens else ()
        return carried + self._decoder_for(bool(plan.draft_from)).collectives

    def _decoder_for(self, is_draft: bool) -> Decoder | DraftDecoder:
        if not is_draft:
            return self.decoder
        assert self.draft_decoder is not None
        return self.draft_decoder

    def _mark_end(self, launched: Launched) -> None:
        launched.done = self.runtime.Event()
        launched.done.record()

    def _forward_alone(self, shape: Shape) -> None:
        """The part of a step that a graph captures: the decoder's forward, with its collectives.

        Some back ends replay by calling this again, so the step's own list of collectives is set aside.
        """
        decoder = self._decoder_for(shape.is_draft)
        with self.collectives.only(decoder.collectives, shape.tokens):
            decoder.forward(self.inputs.step(shape))

    def _forward(self, launched: Launched) -> None:
        plan = launched.plan
        if plan.injection is not None and plan.injection.fault.rank == self.rank:
            self.collectives.before = partial(self._maybe_inject_fault, plan)
            self._maybe_inject_fault(plan, -1)
        launched.positions = self.inputs.load(plan, launched.shape)
        if self.shard.adapters:
            self._load_adapters(plan)
        if plan.carries_tokens:
            self._carry_tokens(plan, launched.shape)
        for receive in self.shard.receives:
            self.collectives.run(receive.buffer)
        decoder = self._decoder_for(launched.shape.is_draft)
        if isinstance(decoder, DraftDecoder):
            self._load_row_indices(plan.draft_from)
            decoder.take_states(self.buffers["row_indices"][: plan.num_tokens])
        if launched.graph:
            self.collectives.replay(launched.graph, len(decoder.collectives))
        elif plan.embeddings:
            embeddings = [(first, torch.tensor(rows)) for first, rows in plan.embeddings]
            self.decoder.forward(self.inputs.step(launched.shape), embeddings)
        else:
            decoder.forward(self.inputs.step(launched.shape))

    def _send_on(self) -> None:
        for send in self.shard.sends:
            self.collectives.run(send.buffer)
        self.collectives.finish()

    def _sample(self, heads: LogitsHead, launched: Launched, sampling: SamplingBatch | None) -> None:
        plan = launched.plan
        assert launched.positions is not None
        if plan.plain_settings:
            sampling = SamplingBatch(plan.plain_settings, {})
        if sampling is not None:
            # A draft is sampled with the noise that the target model will use at the next position.
            positions = launched.positions[words(plan.rows)] + (1 if plan.draft_from else 0)
            launched.sample = Sample(sampling, positions, is_plain=bool(plan.plain_settings))
        self._load_row_indices(plan.rows)
        for rows in self._logit_slices(plan):
            self._sample_rows(heads, launched, rows)
        self._maybe_inject_fault(plan, self.collectives.finish())
        if launched.sample and self.shard.rank == 0:
            launched.downloads = self._download(plan)

    def _sample_rows(self, heads: LogitsHead, launched: Launched, rows: range) -> None:
        logits = heads.logits(self._row_indices(rows))
        self.sampler.sample(logits, launched.sample, rows)
        for head in range(self._medusa_heads(launched.plan)):
            logits = heads.medusa_logits(head, len(rows))
            self.sampler.sample(logits, launched.sample, rows, ahead=1 + head)

    def _download(self, plan: StepPlan) -> tuple[Tensor, Tensor]:
        """Start copying the sampled tokens to the host, with the values that are checked for NaN."""
        rows = plan.num_rows
        tokens = plan.num_tokens
        sampled, checks = self._results(rows, self._medusa_heads(plan))
        if rows < tokens:  # Check tokens without logits too, or a NaN could enter the prefix cache.
            peaks = self.buffers["update"].view(-1)[:tokens]
            torch.amax(self.decoder.states(tokens), 1, out=peaks)
            checks = self.buffers["checks"][: rows + tokens]
            checks[rows:] = peaks
        return download(sampled), download(checks)

    def _result(self, launched: Launched) -> StepResult | Failure:
        """Build a finished step's result, or a NaN failure that names the tokens at fault."""
        if launched.sample is None or launched.downloads is None:
            return StepResult([], {}, [])
        tokens, *guesses = launched.downloads[0].tolist()
        checks = launched.downloads[1].tolist()
        if not math.isfinite(sum(checks)):
            indices = [*words(launched.plan.rows).tolist(), *range(launched.plan.num_tokens)]
            bad = {index for index, value in zip(indices, checks, strict=False) if not math.isfinite(value)}
            cause = "the model's output is not finite"
            return Failure(FailureKind.NAN, self.rank, cause, tokens=tuple(sorted(bad)))
        guesses_by_row = [list(row) for row in zip(*guesses, strict=True)]
        return StepResult(tokens, launched.sample.logprobs(checks), guesses_by_row)

    def _view_row_indices(self, rows: range) -> Tensor:
        return self.buffers["row_indices"][rows.start : rows.stop]

    def _view_results(self, rows: int, medusa_heads: int) -> tuple[Tensor, Tensor]:
        return self.buffers["sampled"][: 1 + medusa_heads, :rows], self.buffers["checks"][:rows]

    def _load_row_indices(self, indices: bytes) -> None:
        """Upload the logits indices, unless the buffer already holds them, as in most decode steps."""
        if indices != self._loaded_rows:
            self._loaded_rows = b""
            upload_into(words(indices).astype(np.int64), self.buffers["row_indices"])
            self._loaded_rows = indices

    def _load_adapters(self, plan: StepPlan) -> None:
        """Upload each token's LoRA adapter number. Padding keeps an earlier step's, which does no harm."""
        by_sequence = np.array(plan.adapters or [BASE_MODEL] * plan.num_sequences, np.int32)
        upload_into(by_sequence.repeat(words(plan.query_lens)), self.buffers["adapters"].view(-1))

    def _carry_tokens(self, plan: StepPlan, shape: Shape) -> None:
        """Fill in the input tokens that the previous step sampled, which the host has not seen yet."""
        if self.rank == 0:
            token_ids = self.inputs.step(shape).token_ids
            ids = words(plan.token_ids).astype(np.int64)
            indices = np.flatnonzero(ids < 0)
            at, rows = upload(np.stack([indices, -1 - ids[indices]]), token_ids.device)
            token_ids[at] = self.buffers["sampled"][0][rows]
        self.collectives.run(CARRIED_TOKENS.buffer)

    def _logit_slices(self, plan: StepPlan) -> list[range]:
        """Split the step's logits rows into slices that fit the logits buffer."""
        rows = range(plan.num_rows)
        size = self.limits.logit_rows
        return [rows[start : start + size] for start in rows[::size]]

    def _medusa_heads(self, plan: StepPlan) -> int:
        return min(self.shard.arch.medusa_heads, self.limits.draft_tokens) if plan.guess else 0

    def _drain_forward(self, launched: Launched) -> None:
        """After a failure, join the forward's remaining collectives, so that the other ranks do not hang."""
        collectives = self.collectives
        forward_end = len(self._forward_collectives(launched.plan))
        in_graph = len(self._decoder_for(launched.shape.is_draft).collectives)
        forward_start = forward_end - in_graph
        if launched.graph and collectives.transport and collectives.done <= forward_start:
            # NCCL needs all ranks to replay a captured collective. So replay on padding, which writes no KV.
            collectives.drain(stop=forward_start)
            self.inputs.clear(launched.shape)
            collectives.replay(launched.graph, in_graph)
        collectives.drain(stop=forward_end)

    def _maybe_inject_fault(self, plan: StepPlan, point: int, partial_sums: Tensor | None = None) -> None:
        """Inject the plan's fault if it is meant for this rank and this point in the step."""
        injection = plan.injection
        if injection is None or injection.fault.rank != self.rank:
            return
        if injection_point(injection, self.collectives_of(plan)) == point:
            inject_fault(injection.fault.kind, partial_sums)
