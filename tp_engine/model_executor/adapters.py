"""The adapters' changes to the embedding and to the LM head. linear.py has those to the layers' matrices."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.declarations.activations import (
    ADAPTER_IDS,
    ADAPTER_ROWS,
    HEAD_ADAPTER_IDS,
    LOW_RANK,
    UPDATE,
)
from tp_engine.declarations.adapters import (
    EMBEDDING,
    EMBEDDING_UPDATE,
    HEAD_UPDATE,
    WHOLE,
    ranks_for,
    replacing,
)
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.head import LogitsHead
from tp_engine.model_executor.linear import Linear

NO_ROW = -(2**30)  # Added to a row's index, this puts it outside every table, where a lookup gives zeros.


class Table(NamedTuple):
    """An embedding table in which a token's row depends on its adapter: token * `stride` + its offset."""

    name: str
    stride: int
    offsets: Tensor  # [1 + adapters] int32


class AdaptedEmbedding:
    """Looks each token up in the model's table or in its adapter's, and adds any LoRA term.

    Like the plain lookup, it gives zeros for the tokens of other ranks, and the caller all-reduces them.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        adapters = context.shard.adapters
        replacers = replacing(adapters, EMBEDDING)
        users = [number for number in range(1 + len(adapters)) if number not in replacers]
        self.base = self._table("embedding", 1, dict.fromkeys(users, 0))
        self.whole = self._interleaved(WHOLE, replacers)
        self.low_rank = self._interleaved("a", tuple(ranks_for(adapters, EMBEDDING)))
        if self.low_rank:
            self.b = context.weights.matrices[f"{EMBEDDING_UPDATE}.b"]
            self.b_map = context.expert_map(context.weights.declared[f"{EMBEDDING_UPDATE}.b"])

    def forward(self, step: StepInputs, scale: float, out: Tensor) -> None:
        context = self.context
        update = context.buffer(UPDATE)[: len(out)]
        self._look_up(self.base, step, scale, out)
        if self.whole:
            self._look_up(self.whole, step, scale, update)
            context.ops.add(update, out)
        if self.low_rank:
            low_rank = context.buffer(LOW_RANK)[: len(out), : self.b.columns]
            self._look_up(self.low_rank, step, 1.0, low_rank)
            context.clear(update)
            context.ops.routed_linear(
                low_rank, context.buffer(ADAPTER_IDS)[: len(out)], self.b, self.b_map, update
            )
            context.ops.add(update, out, x_scale=scale)

    def _look_up(self, table: Table, step: StepInputs, scale: float, out: Tensor) -> None:
        context = self.context
        adapter_ids = context.buffer(ADAPTER_IDS)[: len(out), 0]
        rows = context.buffer(ADAPTER_ROWS)[: len(out), 0]

        def find_rows() -> None:
            torch.index_select(table.offsets, 0, adapter_ids, out=rows)
            rows.add_(step.token_ids, alpha=table.stride)

        context.ops.enqueue(find_rows)
        context.embed(table.name, step._replace(token_ids=rows), scale, out)

    def _interleaved(self, factor: str, numbers: tuple[int, ...]) -> Table | None:
        offsets = {number: place for place, number in enumerate(numbers)}
        return self._table(f"{EMBEDDING_UPDATE}.{factor}", len(numbers), offsets) if numbers else None

    def _table(self, name: str, stride: int, offsets: Mapping[int, int]) -> Table:
        by_adapter = [offsets.get(number, NO_ROW) for number in range(1 + len(self.context.shard.adapters))]
        return Table(name, stride, torch.tensor(by_adapter, dtype=torch.int32).to(self.context.ops.device))


class AdaptedHead(LogitsHead):
    """The model's LM head, changed for each row by its token's adapter."""

    def __init__(self, context: Context) -> None:
        base = context.weights.declared["embedding" if context.shard.arch.tied else "head"]
        updates = context.updates(HEAD_UPDATE, base.used_columns, slice(base.rows), HEAD_ADAPTER_IDS)
        super().__init__(context, Linear(context.ops, [base], [context.weights.matrices[base.name]], updates))
        self.token_adapters = context.buffer(ADAPTER_IDS)
        self.row_adapters = context.buffer(HEAD_ADAPTER_IDS)

    def logits(self, indices: Tensor) -> Tensor:
        torch.index_select(self.token_adapters, 0, indices, out=self.row_adapters[: len(indices)])
        return super().logits(indices)


def adapted_embedding(context: Context) -> AdaptedEmbedding | None:
    """Return the lookup for the first stage of a model whose embeddings some adapter changes."""
    return AdaptedEmbedding(context) if ADAPTER_ROWS in context.shard.buffers else None


def model_head(context: Context) -> LogitsHead:
    """Return the head that samples the model's own tokens. Drafters use the plain one."""
    return AdaptedHead(context) if HEAD_ADAPTER_IDS in context.shard.buffers else LogitsHead(context)
