"""The vocabulary-parallel LM head. Each rank computes the logits of its own slice of the vocabulary."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.declarations.activations import NORMED, UPDATE
from tp_engine.declarations.buffers import MEDUSA_STATES, PICKED
from tp_engine.declarations.own_drafters import MEDUSA_PREFIX
from tp_engine.model_executor.context import Context


class BoundHead(NamedTuple):
    """The LM head's GEMM, bound to its input and output buffers for one number of rows."""

    picked: Tensor  # [rows, hidden and its padding]
    logits: Tensor  # [rows, this rank's slice]
    multiply: Callable[[], None]


class LogitsHead:
    """The model's LM head and any Medusa heads. Logits are float32."""

    def __init__(self, context: Context) -> None:
        arch = context.shard.arch
        self.context = context
        self.head = context.linear("embedding" if arch.tied else "head")
        medusa = [context.within(f"{MEDUSA_PREFIX}{head}.") for head in range(arch.medusa_heads)]
        self.medusa_blocks = [[it.linear(str(depth)) for depth in range(arch.medusa_depth)] for it in medusa]
        self.medusa_heads = [it.linear("head") for it in medusa]
        self.final_states = context.buffer(NORMED)
        self._bound = cache(self._bind)

    def logits(self, indices: Tensor) -> Tensor:
        """Return logits [len(indices), local vocabulary] for these tokens of the last forward pass."""
        arch = self.context.shard.arch
        picked, logits, multiply = self._bound(indices.shape[0])
        torch.index_select(self.final_states, 0, indices, out=picked)
        multiply()
        if arch.logit_divisor != 1:
            logits.div_(arch.logit_divisor)
        if cap := arch.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def medusa_logits(self, head: int, rows: int) -> Tensor:
        """Return one Medusa head's logits, for the tokens that `logits` was last called with."""
        context = self.context
        padded = context.buffer(MEDUSA_STATES)[:rows].copy_(context.buffer(PICKED)[:rows])
        update = context.buffer(UPDATE)[:rows]
        states = padded[:, : update.shape[1]]
        for block in self.medusa_blocks[head]:
            block(padded, update)
            states += torch.nn.functional.silu(update, inplace=True)
        logits = self._bound(rows).logits
        self.medusa_heads[head](padded, logits)
        return logits

    def _bind(self, rows: int) -> BoundHead:
        context = self.context
        picked = context.buffer(PICKED)[:rows]
        local_logits, _ = context.collectives.logit_exchange(rows)
        logits = local_logits[:, : len(context.shard.vocab_spans[context.shard.rank])]

        def multiply() -> None:
            self.head(picked, logits)

        return BoundHead(picked, logits, context.ops.bind(multiply))
