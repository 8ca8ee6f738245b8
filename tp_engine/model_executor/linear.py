"""A block's matmuls. Each hides how its matrix is stored: in pieces, with padded groups, or adapted."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from tp_engine.declarations.weights import Weight
from tp_engine.kernels.ops import Experts, Matrix, Ops, TopK


class LowRankUpdate(NamedTuple):
    """Adds each token's B A x to some of a matmul's outputs. A token of the base model gets nothing."""

    factors: Experts  # The stacks of A and of B, with no activation between them.
    choices: TopK  # [max_num_tokens, 1]: each token's adapter, with a weight of 1
    inputs: slice
    outputs: slice

    def add(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        tokens = len(x)
        choices = TopK(self.choices.ids[:tokens], self.choices.weights[:tokens])
        ops.experts(x[:, self.inputs], choices, self.factors, out[:, self.outputs], accumulate=True)


class Linear:
    """A matmul of the hidden state. Parts in different formats are pieces, each with its own outputs."""

    def __init__(
        self,
        ops: Ops,
        weights: Sequence[Weight],
        matrices: Sequence[Matrix],
        updates: Sequence[LowRankUpdate],
    ) -> None:
        self._ops = ops
        self._updates = updates
        tops = list(accumulate((weight.rows for weight in weights), initial=0))
        self.rows = tops[-1]
        self._pieces = [
            (matrix, len(weight.stored_columns), slice(top, top + weight.rows))
            for weight, matrix, top in zip(weights, matrices, tops, strict=False)
        ]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """x is [tokens, hidden and its padding], and out [tokens, at least rows]."""
        for matrix, columns, outputs in self._pieces:
            self._ops.linear(x[:, :columns], matrix, out[:, outputs])
        for update in self._updates:
            update.add(self._ops, x, out)

    def gated(self, x: Tensor, activation: str, out: Tensor) -> None:
        """out is [tokens, rows / 2]. A gated matrix is always one piece, and never adapted."""
        ((matrix, columns, _),) = self._pieces
        self._ops.gated_linear(x[:, :columns], matrix, activation, out)


class Projection:
    """A matmul back to the hidden size. Its input has zeros where a cut group's columns are not ours."""

    def __init__(
        self, ops: Ops, weight: Weight, matrix: Matrix, buffer: Tensor, updates: Sequence[LowRankUpdate]
    ) -> None:
        self._ops = ops
        self._updates = updates
        self._matrix = matrix
        self._written = buffer[:, weight.used_columns]
        self._read = buffer[:, : len(weight.stored_columns)]

    def input(self, tokens: int) -> Tensor:
        """Where the block writes what is to be projected: [tokens, this rank's columns]."""
        return self._written[:tokens]

    def __call__(self, out: Tensor) -> None:
        x = self._read[: len(out)]
        self._ops.linear(x, self._matrix, out)
        for update in self._updates:
            update.add(self._ops, x, out)
