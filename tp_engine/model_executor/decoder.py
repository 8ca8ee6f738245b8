"""The decoder's forward pass on one rank. Every model family runs through this one class."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.declarations.activations import NORMED, RESIDUAL, UPDATE
from tp_engine.declarations.architecture import LayerSpec
from tp_engine.declarations.aux_drafter import AUX_STATES, AuxDrafterSpec
from tp_engine.declarations.hand_over import borrowed_caches
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.vision import DEEPSTACK
from tp_engine.kernels.gemm.interface import GemmOperands, InputNorm
from tp_engine.kernels.hyper_connections.interface import HyperConnection
from tp_engine.layers.attention.borrowed_kv import BorrowedKV
from tp_engine.layers.hyper_connections.layer import build_connection
from tp_engine.layers.hyper_connections.spec import HEAD_CONNECTION, MIXING, STREAMS
from tp_engine.layers.registry import END_WITH_ALL_REDUCE, build_block
from tp_engine.model_executor.adapters import adapted_embedding
from tp_engine.model_executor.context import Block, Context, StepInputs
from tp_engine.model_executor.input_norm import AppliesInputNorm, DenseBlock


class BuiltBranch(NamedTuple):
    """A block with the weights of its norms."""

    name: str  # Such as "attention", for profiles.
    input_norm: Tensor | None
    block: Block
    output_norm: Tensor | None
    connection: HyperConnection | None = None


class BuiltLayer(NamedTuple):
    """A `LayerSpec`, ready to run."""

    branches: list[BuiltBranch]
    output_scale: float | None


class ResidualStream:
    """A step's hidden states as they pass through the layers.

    A block's output waits in `update`, so that the residual add can be fused with the next RMSNorm. Where
    one kernel can do the block's all-reduce too, that waits as well. On a single rank there is nothing to
    all-reduce, so in a small batch even a dense block's last GEMM waits, and the norm is folded into it.
    """

    def __init__(self, context: Context, tokens: int) -> None:
        self.context = context
        self.residual = context.buffer(RESIDUAL)[:tokens]  # [tokens, hidden]
        self.padded = context.buffer(NORMED)[:tokens]  # [tokens, hidden], padded with zero columns
        self.normed = self.padded[:, : self.residual.shape[1]]
        self.update: Tensor | None = None  # [tokens, hidden]: an output that has not been added yet
        self.is_partial = False  # Whether `update` is still only this rank's part.
        self.fuses_all_reduce = context.collectives.fuses_norm(self.residual)
        self.projection: GemmOperands | None = None  # The GEMM that has yet to write `update`.
        self.may_defer = (
            context.shard.tp_size == 1
            and not context.weights.staging.matrices  # The next layer may overwrite an offloaded one's.
            and context.collectives.before is None  # A drill spoils a block's output at its all-reduce.
        )

    def start(self) -> None:
        """Begin from the embeddings, which are in `residual`."""

    def pass_through(self, layer: BuiltLayer, step: StepInputs) -> None:
        """Run one decoder layer."""
        for branch in layer.branches:
            with self.context.ranges.among_kernels(branch.name):
                if self.is_partial or (self.fuses_all_reduce and branch.output_norm is None):
                    self._run_until_all_reduce(branch, step)
                else:
                    self.update = self._run(branch, step)
                if branch.output_norm is not None:
                    assert self.update is not None
                    self._finish_update()
                    self.context.norm(self.update, branch.output_norm, self.update)
        if layer.output_scale is not None:
            self.add_update(then_scale=layer.output_scale)

    def _run_until_all_reduce(self, branch: BuiltBranch, step: StepInputs) -> None:
        """Run a block on its normed input, and leave its last all-reduce pending if it allows that."""
        x = self.read(branch.input_norm)
        if type(branch.block) not in END_WITH_ALL_REDUCE:
            self.update = branch.block.forward(x, step)
            return
        with self.context.collectives.leaving(UPDATE.name):
            self.update = branch.block.forward(x, step)
        self.is_partial = True

    def _finish_update(self) -> None:
        """Run the update's projection or its all-reduce by itself, if either is pending."""
        if self.projection is not None:
            self.context.ops.linear(*self.projection)
            self.projection = None
        if self.is_partial:
            self.is_partial = False
            self.context.all_reduce(UPDATE)

    def _run(self, branch: BuiltBranch, step: StepInputs) -> Tensor:
        """Run a block on its normed input. Where the back end fuses them, the block applies the norm."""
        block, weight = branch.block, branch.input_norm
        arch = self.context.shard.arch
        if (
            self.context.ops.fused is None
            or not isinstance(block, AppliesInputNorm)
            or weight is None
            or weight.ndim > 1  # An adapter replaces it.
            or self.update is None
            or arch.residual_scale != 1
        ):
            x = self.read(weight)
            return (
                self._run_dense(block, x, step) if isinstance(block, DenseBlock) else block.forward(x, step)
            )
        norm = InputNorm(self.update, weight, arch.norm_eps, self.residual)
        if not isinstance(block, DenseBlock):
            self._finish_update()
            return block.forward(self.padded, step, norm)
        if self.projection is not None and block.first and block.first.may_fold_norm(len(self.residual)):
            norm, self.projection = norm._replace(projection=self.projection), None
        self._finish_update()
        return self._run_dense(block, self.padded, step, norm)

    def _run_dense(
        self, block: DenseBlock, x: Tensor, step: StepInputs, norm: InputNorm | None = None
    ) -> Tensor:
        """Run a dense block, and leave its projection pending if the next norm could be folded into it."""
        update = self.context.buffer(UPDATE)[: len(x)]
        self.projection = block.last.deferred(update) if self.may_defer else None
        if self.projection is None:
            return block.forward(x, step, norm)
        block.until_projection(x, step, norm)
        self.context.all_reduce(UPDATE)  # With one rank, this only counts the declared collective off.
        return update

    def read(self, norm: Tensor | None) -> Tensor:
        """Add any pending update, apply the norm if there is one, and return the next block's input."""
        context = self.context
        if norm is not None and self.update is not None and context.shard.arch.residual_scale == 1:
            if self.is_partial and norm.ndim == 1:  # Otherwise an adapter replaces the weight.
                self.is_partial = False
                fused = InputNorm(self.update, norm, context.shard.arch.norm_eps, self.residual)
                context.collectives.run_with_norm(UPDATE.name, fused, self.normed)
            else:
                self._finish_update()
                context.norm(self.update, norm, self.normed, self.residual)
            self.update = None
            return self.padded
        self.add_update()
        if norm is None:
            context.copy(self.residual, self.normed)
        else:
            context.norm(self.residual, norm, self.normed)
        return self.padded

    def copy_to(self, out: Tensor) -> None:
        """Write the hidden states to `out`. An update stays pending, so that the model rounds as usual."""
        self.context.copy(self.residual, out)
        if self.update is not None:
            self._finish_update()
            self.context.ops.add(self.update, out, x_scale=self.context.shard.arch.residual_scale)

    def add_update(self, then_scale: float = 1.0) -> None:
        """If an update is pending, add it to the residual, and multiply the sum by `then_scale`."""
        if self.update is not None:
            self._finish_update()
            scale = self.context.shard.arch.residual_scale
            self.context.ops.add(self.update, self.residual, x_scale=scale, out_scale=then_scale)
            self.update = None


class HyperConnectedStreams(ResidualStream):
    """A step's hidden states as several streams (mHC). `residual` holds their last weighted sum."""

    def __init__(self, context: Context, tokens: int, head_connection: HyperConnection | None) -> None:
        super().__init__(context, tokens)
        self.streams = context.buffer(STREAMS)[:tokens]  # [tokens, streams * hidden]
        self.mixing = context.buffer(MIXING)[:tokens]
        self.head_connection = head_connection

    def start(self) -> None:
        """Begin every stream as a copy of the embeddings."""
        self.context.copy(self.residual[:, None], self.streams.unflatten(1, (-1, self.residual.shape[1])))

    def pass_through(self, layer: BuiltLayer, step: StepInputs) -> None:
        for branch in layer.branches:
            with self.context.ranges.among_kernels(branch.name):
                output = branch.block.forward(self._collapse(branch.connection, branch.input_norm), step)
                self.context.ops.write_streams(output, self.mixing, self.streams)

    def read(self, norm: Tensor | None) -> Tensor:
        """Return the final hidden states."""
        return self._collapse(self.head_connection, norm)

    def _collapse(self, connection: HyperConnection | None, norm: Tensor | None) -> Tensor:
        assert connection is not None
        self.context.ops.read_streams(self.streams, connection, self.mixing, self.residual)
        return super().read(norm)


class Decoder:
    """Runs the layers of one pipeline stage.

    The forward pass allocates nothing and never synchronizes with the device, so a CUDA graph can capture it.
    """

    def __init__(self, context: Context) -> None:
        arch = context.shard.arch
        self.context = context
        self.stage = context.shard.stage
        self.collectives = context.shard.collectives
        input_blocks = arch.input_blocks if self.stage.is_first else ()
        adapted = adapted_embedding(context)
        self.embed = adapted.forward if adapted else partial(context.embed, "embedding")
        self.input_blocks = [build_block(block, context) for block in input_blocks]
        self.layers = {i: build_layer(arch.layers[i], context.in_layer(i)) for i in self.stage.layers}
        borrowed = borrowed_caches(arch, self.stage.layers)
        self.borrowed = [BorrowedKV(spec, context.in_layer(i)) for i, spec in borrowed.items()]
        self.final_norm = context.optional_vector("final_norm")
        self.head_connection = build_connection(context, HEAD_CONNECTION)
        self.aux_states = _aux_states(context)
        deepstack = context.optional_buffer(DEEPSTACK)
        self.deepstack = () if deepstack is None else deepstack.split(arch.hidden_size, dim=1)

    def forward(self, step: StepInputs, embeddings: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Run one step, writing its KV cache entries and leaving the final hidden states in `states`.

        `embeddings` holds prompt embeddings as (first token, rows), which replace those of the token ids.
        Between pipeline stages, the hidden states are in the `RESIDUAL` buffer, or in `STREAMS`.
        """
        context = self.context
        tokens = len(step.token_ids)
        if context.shard.arch.hyper_connections:
            stream: ResidualStream = HyperConnectedStreams(context, tokens, self.head_connection)
        else:
            stream = ResidualStream(context, tokens)
        if self.stage.is_first:
            self.embed(step, context.shard.arch.embedding_scale, stream.residual)
            context.all_reduce(RESIDUAL)
            for first, rows in embeddings:
                stream.residual[first : first + len(rows)].copy_(rows, non_blocking=True)
            if step.images and step.images.embeddings is not None:
                stream.residual.index_copy_(0, step.images.indices, step.images.embeddings)
            stream.start()
        context.prepare_attention(step)
        for block in self.input_blocks:
            block.forward(stream.read(None), step)
        for borrowed in self.borrowed:
            borrowed.store(step)

        for index in context.weights.staging.in_turn(self.stage.layers):
            with context.ranges.among_kernels(f"layer {index}"):
                self._keep_aux_states(index, stream)
                stream.pass_through(self.layers[index], step)
                if step.images and index < len(self.deepstack):
                    context.ops.add(self.deepstack[index][:tokens], stream.residual)
        self._keep_aux_states(self.stage.layers.stop, stream)
        if self.stage.is_last:
            stream.read(self.final_norm)
        else:
            stream.add_update()

    def states(self, tokens: int) -> Tensor:
        """Return the final hidden states of the last forward pass, [tokens, hidden]."""
        return self.context.buffer(NORMED)[:tokens, : self.context.shard.arch.hidden_size]

    def _keep_aux_states(self, layer: int, stream: ResidualStream) -> None:
        """Copy the hidden states that enter a layer, if the drafter reads them."""
        for columns in self.aux_states.get(layer, ()):
            stream.copy_to(columns[: len(stream.residual)])


def _aux_states(context: Context) -> dict[int, list[Tensor]]:
    """Return the columns of `AUX_STATES`, each [tokens, hidden], that each layer's input is copied to."""
    arch = context.shard.arch
    by_layer: dict[int, list[Tensor]] = {}
    if isinstance(arch.drafter, AuxDrafterSpec):
        parts = context.buffer(AUX_STATES).split(arch.hidden_size, dim=1)
        for layer, columns in zip(arch.drafter.aux_layers, parts, strict=True):
            by_layer.setdefault(layer, []).append(columns)
    return by_layer


def build_layer(spec: LayerSpec, context: Context) -> BuiltLayer:
    branches = [
        BuiltBranch(
            name=branch.name,
            input_norm=context.optional_vector(f"{branch.name}_norm"),
            block=build_block(branch.block, context),
            output_norm=context.optional_vector(f"{branch.name}_out_norm"),
            connection=build_connection(context, branch.name),
        )
        for branch in spec.branches
    ]
    return BuiltLayer(branches, context.number("output_scale") if spec.has_output_scale else None)


def cos_sin_table(rope: Rope, max_seq_len: int) -> Tensor:
    """Build the RoPE cos/sin table, in the shape that `Rope.table_shape` gives.

    The angles are computed in float32, as they were in training.
    """

    def angles(frequencies: tuple[float, ...], positions: int) -> Tensor:
        inv_freq = torch.tensor(frequencies, dtype=torch.float32)
        return torch.outer(torch.arange(positions, dtype=torch.float32), inv_freq)

    rows, _ = rope.table_shape(max_seq_len)
    if rows == max_seq_len:
        table = angles(rope.frequencies, max_seq_len)
    else:
        table = torch.cat(
            [angles(rope.frequencies, rope.long_after), angles(rope.long_frequencies, max_seq_len)]
        )
    return torch.cat([table.cos(), table.sin()], dim=1) * rope.scale
