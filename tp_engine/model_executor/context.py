"""What a block is built from, and what it is given in each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tp_engine.declarations.adapters import update_name
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.scope import input_buffer, piece_name
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Weight
from tp_engine.distributed.collectives import Collectives
from tp_engine.kernels.ops import Attention, Batch, Experts, Ops, StateBatch, TopK
from tp_engine.kv_cache.tensors import KVCache, StatePool
from tp_engine.model_executor.linear import Linear, LowRankUpdate, Projection
from tp_engine.model_executor.ranges import Ranges
from tp_engine.model_executor.weights import Weights


class StepInputs(NamedTuple):
    """One step's tokens, as the kernels read them."""

    batches: tuple[Batch, ...]  # One for each page table.
    rope_rows: Tensor  # [tokens] int32: each token's row in the tables of cosines and sines
    states: StateBatch | None = None  # If the model has recurrent states.

    @property
    def token_ids(self) -> Tensor:
        return self.batches[0].token_ids

    def rope_batch(self, table: int) -> Batch:
        """A table's batch, with `rope_rows` as its positions."""
        batch = self.batches[table]
        return batch if self.rope_rows is batch.positions else replace(batch, positions=self.rope_rows)


class Block(Protocol):
    """Runs what a `BlockSpec` declares, on one rank."""

    def forward(self, x: Tensor, step: StepInputs) -> None:
        """x is [tokens, hidden and its padding]. The output goes to `update`, summed over the ranks."""


@dataclass(frozen=True)
class Context:
    """One rank's tensors and back end, seen from a place in the model. It mirrors the spec's `Scope`."""

    shard: Shard
    ops: Ops
    weights: Weights
    buffers: dict[str, Tensor]
    collectives: Collectives
    cache: KVCache
    states: StatePool
    rope_tables: dict[Rope, Tensor]
    table_layers: dict[int, Attention]  # For each page table, one layer that has been built on it.
    ranges: Ranges
    prefix: str = ""
    layer: int | None = None

    def within(self, name: str) -> "Context":
        return replace(self, prefix=self.prefix + name)

    def in_layer(self, layer: int) -> "Context":
        return replace(self.within(f"layers.{layer}."), layer=layer)

    # While the model is built

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights.declared

    def vector(self, name: str) -> Tensor:
        return self.weights.vectors[self.prefix + name].to(self.ops.device)

    def optional_vector(self, name: str) -> Tensor | None:
        return self.vector(name) if self.has(name) else None

    def number(self, name: str) -> float:
        return float(self.weights.vectors[self.prefix + name])

    def pieces(self, name: str, suffix: str = "") -> Iterator[str]:
        """The whole name of each piece of a weight."""
        names = (self.prefix + piece_name(name, index) + suffix for index in count())
        return takewhile(self.weights.declared.__contains__, names)

    def linear(self, name: str) -> Linear:
        names = list(self.pieces(name))
        weights = [self.weights.declared[piece] for piece in names]
        return Linear(
            self.ops, weights, [self.weights.matrices[piece] for piece in names], self._updates(weights)
        )

    def projection(self, name: str) -> Projection:
        weight = self.weights.declared[self.prefix + name]
        matrix = self.weights.matrices[weight.name]
        return Projection(
            self.ops, weight, matrix, self.buffers[input_buffer(weight)], self._updates([weight])
        )

    def expert_map(self, stack: Weight) -> Tensor:
        """[all the experts] int32: each one's index in this stack, or -1."""
        places = dict.fromkeys(range(stack.sparsity.experts), -1)
        places |= {expert: place for place, expert in enumerate(stack.experts)}
        return torch.tensor(list(places.values()), dtype=torch.int32).to(self.ops.device)

    def _updates(self, pieces: Sequence[Weight]) -> list[LowRankUpdate]:
        """One for each part of a matrix that any adapter changes."""
        updates = []
        top = 0
        for weight in pieces:
            for index, part in enumerate(weight.parts):
                name = update_name(weight.name, index)
                if a := self.weights.declared.get(f"{name}.a"):
                    stacks = self.weights.matrices[f"{name}.a"], self.weights.matrices[f"{name}.b"]
                    factors = Experts(*stacks, expert_map=self.expert_map(a), activation=None)
                    choices = TopK(self.buffers["adapters"], self.buffers["adapter_weights"])
                    outputs = slice(top, top + len(part.rows))
                    updates.append(LowRankUpdate(factors, choices, weight.used_columns, outputs))
                top += len(part.rows)
        return updates

    # In a step

    def embed(self, table: str, step: StepInputs, scale: float, out: Tensor) -> None:
        """Look the tokens up in this rank's rows. Ids that other ranks hold give zeros."""
        weight = self.weights.declared[self.prefix + table]
        first_id = weight.parts[0].rows.start
        self.ops.embed(step.token_ids, self.weights.matrices[weight.name], first_id, scale, out)

    def norm(self, x: Tensor, weight: Tensor, out: Tensor, residual: Tensor | None = None) -> None:
        self.ops.norm(x, weight, self.shard.arch.norm_eps, out, residual)

    def copy(self, x: Tensor, out: Tensor) -> None:
        def copy() -> None:
            out.copy_(x)

        self.ops.enqueue(copy)

    def clear(self, out: Tensor) -> None:
        def clear() -> None:
            out.zero_()

        self.ops.enqueue(clear)
