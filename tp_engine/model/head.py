"""From final states to logits. Each rank computes its rows of the vocabulary: its slice."""

from functools import cache

import torch
from torch import Tensor

from tp_engine.declarations.shard import MEDUSA_PREFIX
from tp_engine.model.context import Context
from tp_engine.model.linear import Linear


class LogitsHead:
    """The model's head and any Medusa heads. Logits are float32."""

    def __init__(self, context: Context) -> None:
        arch = context.shard.arch
        self.context = context
        self.head = context.linear("embedding" if arch.tied else "head")
        medusa = [context.within(f"{MEDUSA_PREFIX}{head}.") for head in range(arch.medusa_heads)]
        self.medusa_blocks = [[it.linear(str(depth)) for depth in range(arch.medusa_depth)] for it in medusa]
        self.medusa_heads = [it.linear("head") for it in medusa]
        self._own_logits = cache(self._view_own_logits)

    def logits(self, indices: Tensor) -> Tensor:
        """[len(indices), this rank's slice], for these tokens of the last forward."""
        arch = self.context.shard.arch
        picked = self.context.buffers["picked"][: indices.shape[0]]
        torch.index_select(self.context.buffers["normed"], 0, indices, out=picked)
        logits = self._project(picked, self.head)
        if arch.logit_divisor != 1:
            logits.div_(arch.logit_divisor)
        if cap := arch.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def medusa_logits(self, head: int, rows: int) -> Tensor:
        """One head's logits, for the tokens that `logits` was last given."""
        buffers = self.context.buffers
        padded = buffers["medusa_states"][:rows].copy_(buffers["picked"][:rows])
        update = buffers["update"][:rows]
        states = padded[:, : update.shape[1]]
        for block in self.medusa_blocks[head]:
            block(padded, update)
            states += torch.nn.functional.silu(update, inplace=True)
        return self._project(padded, self.medusa_heads[head])

    def _project(self, x: Tensor, head: Linear) -> Tensor:
        logits = self._own_logits(x.shape[0])
        head(x, logits)
        return logits

    def _view_own_logits(self, rows: int) -> Tensor:
        shard = self.context.shard
        mine, _ = self.context.collectives.logit_exchange(rows)
        return mine[:, : len(shard.vocab_spans[shard.rank])]
