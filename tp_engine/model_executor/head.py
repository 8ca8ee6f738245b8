"""The vocabulary-parallel LM head. Each rank computes the logits of its own slice of the vocabulary."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.declarations.activations import NORMED
from tp_engine.declarations.buffers import PICKED
from tp_engine.declarations.sharding import tiled_share
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.linear import Linear


class BoundHead(NamedTuple):
    """The LM head's GEMM, bound to its input and output buffers for one number of rows."""

    picked: Tensor  # [rows, hidden and its padding]
    logits: Tensor  # [rows, this rank's slice]
    multiply: Callable[[], None]


class LogitsHead:
    """An LM head, which turns final hidden states into float32 logits."""

    def __init__(
        self, context: Context, linear: Linear | None = None, target_ids: Tensor | None = None
    ) -> None:
        """By default it is the model's own head.

        A drafter's head may have a smaller vocabulary. Then `target_ids`, int64 [its vocabulary], gives each
        of its tokens' ids in the model's.
        """
        shard = context.shard
        self.context = context
        self.head = linear or context.linear("embedding" if shard.arch.tied else "head")
        self.target_ids = target_ids
        self.vocab_spans = shard.vocab_spans
        if target_ids is not None:
            self.vocab_spans = [
                tiled_share(len(target_ids), shard.tp_size, it) for it in range(shard.tp_size)
            ]
        self.final_states = context.buffer(NORMED)
        self._bound = cache(self._bind)

    def logits(self, indices: Tensor) -> Tensor:
        """Return logits [len(indices), local vocabulary] for these tokens of the last forward pass."""
        arch = self.context.shard.arch
        picked, logits, multiply = self._bound(indices.shape[0])
        torch.index_select(self.final_states, 0, indices, out=picked)
        self.transform(picked)
        multiply()
        if arch.logit_divisor != 1:
            logits.div_(arch.logit_divisor)
        if cap := arch.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def transform(self, picked: Tensor) -> None:
        """Change the picked hidden states in place before the GEMM. A plain LM head does nothing."""

    def _bind(self, rows: int) -> BoundHead:
        context = self.context
        picked = context.buffer(PICKED)[:rows]
        local_logits, _ = context.collectives.logit_exchange(rows)
        logits = local_logits[:, : len(self.vocab_spans[context.shard.rank])]

        def multiply() -> None:
            self.head(picked, logits)

        return BoundHead(picked, logits, context.ops.bind(multiply))
