"""The head of an embedding model, a reranker or a classifier, which turns each sequence into one vector."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from torch import Tensor

from tp_engine.declarations.activations import NORMED
from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.pooling import POOL_RANGES, POOLER_PREFIX, Pooler, pooled_buffer
from tp_engine.declarations.shapes import Shape
from tp_engine.messages import SamplingBatch, StepPlan
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.encoder import LayerNorm
from tp_engine.worker.graphs import Graphs
from tp_engine.worker.inputs import words
from tp_engine.worker.passes import Call, Head
from tp_engine.worker.transfer import upload_into


class PoolingHead(Head):
    """Pools the final hidden states of each sequence that ends in a step, and runs any dense layers.

    Every rank has the whole hidden states, so the stage's first rank does this alone, with no collective. It
    is a few launches for a whole batch, and has no CUDA graph.
    """

    def __init__(self, context: Context, pooler: Pooler) -> None:
        super().__init__(context.ops, context.collectives, Graphs())
        self.context = context
        self.pooler = pooler
        self.states = context.buffer(NORMED)[:, : context.shard.arch.hidden_size]
        self.ranges = context.buffer(POOL_RANGES).zero_()
        self.pooled = [context.buffer(pooled_buffer(stage)) for stage in range(1 + len(pooler.dense))]
        names = [f"{POOLER_PREFIX}{stage}" for stage in range(1, len(self.pooled))]
        self.dense = [(context.projection(it), LayerNorm.optional(context, f"{it}.norm")) for it in names]
        self._bound = cache(self._bind)

    def call(self, plan: StepPlan, sampling: SamplingBatch | None, rows: int, may_replay: bool) -> Call:
        return Call(self, Shape(rows, rows, 1), collectives=())

    def collectives_at(self, shape: Shape) -> tuple[Collective, ...]:
        return ()

    def run(self, shape: Shape) -> None:
        if self.context.shard.rank == 0:
            self._bound(shape.tokens)()

    def load(self, plan: StepPlan) -> None:
        """Upload the range of the step's tokens that each of its rows pools."""
        last = words(plan.rows)
        first = words(plan.pool_starts) if plan.pool_starts and self.pooler.mode != "last" else last
        ranges = np.empty(2 * len(last), np.int32)
        ranges[0::2] = first
        ranges[1::2] = (first if self.pooler.mode == "cls" else last) + 1
        upload_into(ranges, self.ranges.view(-1))

    def results(self, rows: int) -> Tensor:
        """Return the vectors of the last run, float32 [rows, width]."""
        return self.pooled[-1][:rows]

    def _bind(self, rows: int) -> Callable[[], None]:
        return self.ops.bind(partial(self._launch, rows))

    def _launch(self, rows: int) -> None:
        x = self.pooled[0][:rows]
        self.ops.pool(self.states, self.ranges[:rows], x, use_max=self.pooler.mode == "max")
        for spec, (linear, norm), out in zip(self.pooler.dense, self.dense, self.pooled[1:], strict=True):
            self.context.copy(x, linear.input(rows))
            x = linear(out[:rows])
            if spec.activation:
                self.ops.activate(x, spec.activation, x)
            if norm:
                norm(x, x)
