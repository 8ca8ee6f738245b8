"""The context that blocks are built from, and the inputs that they receive in each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tp_engine.declarations.activations import ADAPTER_IDS, ADAPTER_WEIGHTS, NORM_WEIGHTS, Buffer
from tp_engine.declarations.adapters import WHOLE, replacing, update_name
from tp_engine.declarations.buffers import kv_scales_buffer
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.scope import input_buffer, piece_name
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Weight
from tp_engine.distributed.collectives import Collectives
from tp_engine.kernels.ops import Attention, Batch, Experts, Ops, StateBatch, TopK
from tp_engine.kv_cache.tensors import KVCache, StatePool
from tp_engine.model_executor.linear import Linear, LowRankUpdate, Projection, Replacement, Update
from tp_engine.model_executor.ranges import Ranges
from tp_engine.model_executor.weights import Weights


class EncoderInputs(NamedTuple):
    """What an encoder needs to know of each token, beyond its id and its position."""

    bounds: Tensor  # [tokens, 2] int32: the first and the end row of its sequence, or (0, 0) for padding
    token_types: Tensor  # [tokens] int32: 1 in the second text of a pair


class BidirectionalBlock(NamedTuple):
    """The tokens of one image that all see each other, as a sequence of their own in each block table."""

    rows: slice  # Of the step's tokens.
    batches: tuple[Batch, ...]


class ImageInputs(NamedTuple):
    """What the images among a step's tokens change in the model's forward."""

    indices: Tensor  # [image tokens] int64, into the step's tokens
    embeddings: Tensor | None  # [image tokens, hidden], on the first pipeline stage
    cos_sin: Tensor | None  # [tokens, rotary_dim]: with M-RoPE, it takes the place of the RoPE table
    blocks: tuple[BidirectionalBlock, ...]


class StepInputs(NamedTuple):
    """One step's token ids and attention metadata, in the form that the kernels read."""

    token_ids: Tensor  # [tokens] int32
    sequence_of: Tensor  # [tokens] int32: each token's sequence, or -1 for padding
    batches: tuple[Batch, ...]  # One for each block table. A model with no paged cache has none.
    rope_rows: Tensor  # [tokens] int32: each token's row in the RoPE cos/sin tables
    states: StateBatch | None = None  # If the model has recurrent states.
    encoder: EncoderInputs | None = None
    images: ImageInputs | None = None  # A step that has them runs without a graph.

    def rope_batch(self, table: int) -> Batch:
        """Return a block table's batch, with `rope_rows` as its positions."""
        batch = self.batches[table]
        return batch if self.rope_rows is batch.positions else replace(batch, positions=self.rope_rows)


class Block(Protocol):
    """The forward pass of a `BlockSpec` on one rank."""

    def forward(self, x: Tensor, step: StepInputs) -> Tensor:
        """Run the block on x [tokens, padded hidden], and return its all-reduced output [tokens, hidden].

        The output is a view of one of the block's buffers, usually `UPDATE`.
        """


@dataclass(frozen=True)
class Context:
    """One rank's weights, buffers, KV cache and kernels, as seen from one module of the model.

    Weight names are relative to `prefix`, as they are in the `Scope` that declared them.
    """

    shard: Shard
    ops: Ops
    weights: Weights
    buffers: dict[str, Tensor]  # Every allocation by name. Blocks get theirs through `buffer`.
    collectives: Collectives
    cache: KVCache
    states: StatePool
    rope_tables: dict[Rope, Tensor]
    table_layers: dict[int, Attention]  # One attention layer of each block table, to pass to `ops.prepare`.
    ranges: Ranges
    prefix: str = ""
    layer: int | None = None

    def within(self, name: str) -> "Context":
        """Return a context whose weight names have `name` as a further prefix."""
        return replace(self, prefix=self.prefix + name)

    def in_layer(self, layer: int) -> "Context":
        return replace(self.within(f"layers.{layer}."), layer=layer)

    # Used while the model is built

    def buffer(self, buffer: Buffer) -> Tensor:
        """Return the tensor of a declared buffer, [max_num_tokens, at least the declared columns]."""
        return self.buffers[buffer.name]

    def optional_buffer(self, buffer: Buffer) -> Tensor | None:
        return self.buffers.get(buffer.name)

    def kv_scales(self, layer: int) -> Tensor | None:
        """Return the scales of a layer's KV cache, or None if the cache's type needs none."""
        return self.buffers.get(kv_scales_buffer(layer))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights.declared

    def vector(self, name: str) -> Tensor:
        """Return a one-dimensional weight, such as a norm's, on the device.

        If adapters replace a norm, the result has a row for each adapter id and then a row of ones. Only
        `norm` can apply such a weight.
        """
        vector = self.weights.vectors[self.prefix + name]
        if self.has(f"{name}.{WHOLE}"):
            (part,) = self.weights.declared[self.prefix + name].parts
            table = torch.cat(
                [vector.expand(1 + len(self.shard.adapters), -1), torch.ones_like(vector)[None]]
            )
            replacements = self.weights.vectors[f"{self.prefix}{name}.{WHOLE}"].view(-1, len(vector))
            table[list(replacing(self.shard.adapters, part.source))] = replacements
            vector = table
        return vector.to(self.ops.device)

    def optional_vector(self, name: str) -> Tensor | None:
        return self.vector(name) if self.has(name) else None

    def number(self, name: str) -> float:
        """Return a weight that has one element as a float."""
        return float(self.weights.vectors[self.prefix + name])

    def pieces(self, name: str, suffix: str = "") -> Iterator[str]:
        """Yield the full name of each piece of a weight. Parts that cannot be fused are separate pieces."""
        names = (self.prefix + piece_name(name, index) + suffix for index in count())
        return takewhile(self.weights.declared.__contains__, names)

    def linear(self, name: str) -> Linear:
        names = list(self.pieces(name))
        weights = [self.weights.declared[piece] for piece in names]
        return Linear(
            self.ops, weights, [self.weights.matrices[piece] for piece in names], self._lora_updates(weights)
        )

    def projection(self, name: str) -> Projection:
        weight = self.weights.declared[self.prefix + name]
        matrix = self.weights.matrices[weight.name]
        return Projection(
            self.ops, weight, matrix, self.buffer(input_buffer(weight)), self._lora_updates([weight])
        )

    def expert_map(self, stack: Weight) -> Tensor:
        """Return [experts] int32: each expert's index in this stack, or -1 if it is not there."""
        local_ids = dict.fromkeys(range(stack.sparsity.experts), -1)
        local_ids |= {expert: index for index, expert in enumerate(stack.experts)}
        return torch.tensor(list(local_ids.values()), dtype=torch.int32).to(self.ops.device)

    def updates(self, name: str, inputs: slice, outputs: slice, ids: Buffer = ADAPTER_IDS) -> list[Update]:
        """Return what adapters do to one part of a matrix: some replace it, and then some add to it."""
        declared, matrices = self.weights.declared, self.weights.matrices
        updates: list[Update] = []
        if whole := declared.get(f"{name}.{WHOLE}"):
            updates.append(
                Replacement(matrices[whole.name], self.expert_map(whole), self.buffer(ids), inputs, outputs)
            )
        if a := declared.get(f"{name}.a"):
            factors = Experts(matrices[a.name], matrices[f"{name}.b"], self.expert_map(a), activation=None)
            choices = TopK(self.buffer(ids), self.buffer(ADAPTER_WEIGHTS))
            updates.append(LowRankUpdate(factors, choices, inputs, outputs))
        return updates

    def _lora_updates(self, pieces: Sequence[Weight]) -> list[Update]:
        """Return the updates for each part of a fused matrix that any adapter changes."""
        updates = []
        first_row = 0
        for weight in pieces:
            for index, part in enumerate(weight.parts):
                outputs = slice(first_row, first_row + len(part.rows))
                updates += self.updates(update_name(weight.name, index), weight.used_columns, outputs)
                first_row += len(part.rows)
        return updates

    # Used in the forward pass

    def all_reduce(self, buffer: Buffer) -> None:
        """Sum a buffer over the ranks, in place. It must be the next collective that was declared."""
        self.collectives.run(buffer.name)

    def broadcast(self, buffer: Buffer) -> None:
        """Copy the first rank's buffer to the others. It must be the next collective that was declared."""
        self.collectives.run(buffer.name)

    def prepare_attention(self, step: StepInputs) -> None:
        """Do the work that a pass's attention layers share. It must come before the first of them."""
        for table, attention in self.table_layers.items():
            self.ops.prepare(step.batches[table], attention)

    def embed(self, table: str, step: StepInputs, scale: float, out: Tensor) -> None:
        """Look up the step's tokens in this rank's vocabulary shard. Other ranks' ids give zeros."""
        weight = self.weights.declared[self.prefix + table]
        first_id = weight.parts[0].rows.start
        self.ops.embed(step.token_ids, self.weights.matrices[weight.name], first_id, scale, out)

    def norm(self, x: Tensor, weight: Tensor, out: Tensor, residual: Tensor | None = None) -> None:
        """Apply RMSNorm with the model's epsilon. If `residual` is given, x is first added to it."""
        if weight.ndim == 1:
            self.ops.norm(x, weight, self.shard.arch.norm_eps, out, residual)
            return
        self.ops.norm(x, weight[-1], self.shard.arch.norm_eps, out, residual)
        adapter_ids = self.buffer(ADAPTER_IDS)[: len(x), 0]
        by_token = self.buffer(NORM_WEIGHTS)[: len(x)]

        def apply_each_tokens_weight() -> None:
            out.mul_(torch.index_select(weight, 0, adapter_ids, out=by_token))

        self.ops.enqueue(apply_each_tokens_weight)

    def copy(self, x: Tensor, out: Tensor) -> None:
        """Copy x to `out` through the back end's `enqueue`, so that a recorded forward replays the copy."""

        def copy() -> None:
            out.copy_(x)

        self.ops.enqueue(copy)

    def clear(self, out: Tensor) -> None:
        """Zero `out` through the back end's `enqueue`, so that a recorded forward replays it."""

        def clear() -> None:
            out.zero_()

        self.ops.enqueue(clear)
