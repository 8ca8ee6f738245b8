"""Medusa: extra LM heads, each of which guesses one further token from the same final hidden state."""

import torch
from torch import Tensor

from tp_engine.declarations.activations import UPDATE
from tp_engine.declarations.own_drafters import MEDUSA_PREFIX, MedusaSpec
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.drafter import Drafter
from tp_engine.model_executor.head import LogitsHead


class MedusaHead(LogitsHead):
    """An LM head that first passes the hidden states through a few residual blocks."""

    def __init__(self, context: Context, depth: int) -> None:
        super().__init__(context, context.linear("head"))
        self.blocks = [context.linear(str(block)) for block in range(depth)]
        self.update = context.buffer(UPDATE)

    def transform(self, picked: Tensor) -> None:
        update = self.update[: len(picked)]
        states = picked[:, : update.shape[1]]
        for block in self.blocks:
            block(picked, update)
            states += torch.nn.functional.silu(update, inplace=True)


class Medusa(Drafter):
    """Runs a `MedusaSpec`. It has heads and no forward."""

    def __init__(self, spec: MedusaSpec, context: Context) -> None:
        super().__init__(context)
        for head in range(spec.heads):
            self.heads[f"head {head}"] = MedusaHead(context.within(f"{MEDUSA_PREFIX}{head}."), spec.depth)
