"""The linear layers, which hide from a block whether a matrix is in pieces, padded or adapted by LoRA.

LoRA runs on the MoE kernels: each adapter is an expert, and each token is routed to its request's adapter.
So multi-LoRA batches need no counterpart of vLLM's Punica kernels (SGMV and BGMV).
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from tp_engine.declarations.weights import Weight
from tp_engine.kernels.gemm.interface import GemmOperands, InputNorm
from tp_engine.kernels.ops import Experts, Matrix, Ops, TopK


class LowRankUpdate(NamedTuple):
    """Adds each token's LoRA term, B A x, to some of a GEMM's outputs.

    Tokens that use the base model are left unchanged.
    """

    factors: Experts  # The stacks of A and of B, with no activation between them.
    choices: TopK  # [max_num_tokens, 1]: each token's adapter, with a weight of 1
    inputs: slice
    outputs: slice

    def apply(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        tokens = len(x)
        choices = TopK(self.choices.ids[:tokens], self.choices.weights[:tokens])
        ops.experts(x[:, self.inputs], choices, self.factors, out[:, self.outputs], accumulate=True)


class Replacement(NamedTuple):
    """Overwrites some of a GEMM's outputs, for the tokens whose adapter has a whole matrix of its own."""

    stack: Matrix
    expert_map: Tensor
    ids: Tensor  # [max_num_tokens, 1]: each token's adapter
    inputs: slice
    outputs: slice

    def apply(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        ops.routed_linear(
            x[:, self.inputs], self.ids[: len(x)], self.stack, self.expert_map, out[:, self.outputs]
        )


Update = Replacement | LowRankUpdate


class Linear:
    """A column-parallel or replicated linear layer on the hidden states, such as the fused QKV projection.

    Parts that cannot be fused, as when their formats differ, run as separate GEMMs into their own output
    columns.
    """

    def __init__(
        self,
        ops: Ops,
        weights: Sequence[Weight],
        matrices: Sequence[Matrix],
        updates: Sequence[Update],
    ) -> None:
        self._ops = ops
        self._updates = updates
        offsets = list(accumulate((weight.rows for weight in weights), initial=0))
        self.rows = offsets[-1]
        self._pieces = [
            (matrix, len(weight.stored_columns), slice(offset, offset + weight.rows))
            for weight, matrix, offset in zip(weights, matrices, offsets, strict=False)
        ]

    def may_fold_norm(self, tokens: int) -> bool:
        """Whether it takes a norm whose projection is pending. That leaves no x for LoRA to read."""
        fused = self._ops.fused
        if fused is None or self._updates:
            return False
        return all(fused.may_fold_norm(tokens, matrix) for matrix, _, _ in self._pieces)

    def __call__(self, x: Tensor, out: Tensor, norm: InputNorm | None = None) -> Tensor:
        """Multiply x [tokens, padded hidden] into out [tokens, at least `rows`], and return `out`.

        A `norm` is applied into x first. Only a back end with fused operations is given one.
        """
        if norm is not None and norm.projection is not None:
            assert self._ops.fused is not None
            pieces = [
                GemmOperands(x[:, :columns], it, out[:, outputs]) for it, columns, outputs in self._pieces
            ]
            self._ops.fused.across_norm(norm, pieces)
            return out
        for matrix, columns, outputs in self._pieces:
            if norm is None:
                self._ops.linear(x[:, :columns], matrix, out[:, outputs])
            else:
                assert self._ops.fused is not None
                self._ops.fused.norm_linear(norm, x[:, :columns], matrix, out[:, outputs])
                norm = None
        for update in self._updates:
            update.apply(self._ops, x, out)
        return out

    def mlp(
        self, x: Tensor, activation: str, down: "Projection", out: Tensor, norm: InputNorm | None = None
    ) -> Tensor:
        """Compute down(activation(gate(x)) * up(x)) into `out`, with this as the gate-up projection."""
        ((matrix, columns, _),) = self._pieces
        fused = self._ops.fused
        gated = down.input(len(x))
        if fused is not None and down.plain_matrix is not None and (norm is None or norm.projection is None):
            fused.mlp(norm, x[:, :columns], matrix, activation, gated, down.plain_matrix, out)
            return out
        self.gated(x, activation, gated, norm)
        return down(out)

    def gated(self, x: Tensor, activation: str, out: Tensor, norm: InputNorm | None = None) -> None:
        """Compute activation(gate(x)) * up(x) into out [tokens, rows / 2].

        A fused gate-up matrix is always one piece, and never has a LoRA update.
        """
        ((matrix, columns, _),) = self._pieces
        fused = self._ops.fused
        if fused is None or norm is None:
            self._ops.gated_linear(x[:, :columns], matrix, activation, out)
        elif norm.projection is None:
            fused.norm_linear(norm, x[:, :columns], matrix, out, activation)
        else:
            fused.across_norm(norm, [GemmOperands(x[:, :columns], matrix, out)], activation)


class Projection:
    """A linear layer with its own input buffer, usually row-parallel, such as o_proj or down_proj.

    If the shard's edge cuts a quantization group, the buffer holds zeros in the columns of other ranks.
    """

    def __init__(
        self, ops: Ops, weight: Weight, matrix: Matrix, buffer: Tensor, updates: Sequence[Update]
    ) -> None:
        self._ops = ops
        self._updates = updates
        self._matrix = matrix
        self._written = buffer[:, weight.used_columns]
        self._read = buffer[:, : len(weight.stored_columns)]
        # The matrix, if multiplying the block's input by it is all that there is to do.
        self.plain_matrix = None if updates or self._written.shape != self._read.shape else matrix

    def input(self, tokens: int) -> Tensor:
        """Return the view [tokens, this rank's columns] that the block must write the input to."""
        return self._written[:tokens]

    def deferred(self, out: Tensor) -> GemmOperands | None:
        """Return the GEMM into out [tokens, rows], if the back end could fold the next norm into it."""
        fused = self._ops.fused
        if fused is None or self._updates or not fused.may_fold_norm(len(out), self._matrix):
            return None
        return GemmOperands(self._read[: len(out)], self._matrix, out)

    def __call__(self, out: Tensor) -> Tensor:
        """Multiply the input that the block has written into out [tokens, rows], and return `out`."""
        x = self._read[: len(out)]
        self._ops.linear(x, self._matrix, out)
        for update in self._updates:
            update.apply(self._ops, x, out)
        return out
