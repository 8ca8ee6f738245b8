"""The slots of one rank's recurrent states, and the host memory that evicted snapshots go to."""

from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from tp_engine.kv_cache.host_cache import HostCache
from tp_engine.kv_cache.state_spec import RecurrentState
from tp_engine.messages import PageMove


class StatePool:
    """A slot has a part for each layer. Which sequence or prefix it belongs to is the scheduler's affair."""

    def __init__(self, states: Mapping[int, RecurrentState], pool: Tensor, host_slots: int) -> None:
        self.states = states  # By layer.
        self.pool = pool  # [slots, floats]
        starts = accumulate((state.floats for state in states.values()), initial=0)
        self._starts = dict(zip(states, starts, strict=False))
        self._host = HostCache(pool, host_slots)

    def of_layer(self, layer: int) -> Tensor:
        """[slots, the layer's floats]"""
        return self.pool.narrow(1, self._starts[layer], self.states[layer].floats)

    def move(self, moves: list[PageMove]) -> None:
        self._host.move(moves)
