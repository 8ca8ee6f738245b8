"""LoRA adapters, run as a mixture of experts in which each token chooses its request's adapter."""

from typing import NamedTuple

from torch import Tensor

from tp_engine.kernels.ops import Experts, Ops, TopK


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
