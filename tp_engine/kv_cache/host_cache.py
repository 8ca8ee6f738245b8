"""The host memory that what the prefix cache evicts goes to, and comes back from."""

import torch
from torch import Tensor

from tp_engine.messages import PageMove
from tp_engine.model_executor.pinned import pinned_empty


class HostCache:
    """Room for `count` of a pool's pages, or of its slots. They lie along the pool's first dimension."""

    def __init__(self, pool: Tensor, count: int) -> None:
        self._pool = pool
        shape = (count, *pool.shape[1:])
        self._host = pinned_empty(shape, pool.dtype) if pool.is_cuda else torch.empty(shape, dtype=pool.dtype)

    def move(self, moves: list[PageMove]) -> None:
        for move in moves:
            if move.to_host:
                self._host[move.host_page].copy_(self._pool[move.page], non_blocking=True)
            else:
                self._pool[move.page].copy_(self._host[move.host_page], non_blocking=True)
