"""Partitions the layers among pipeline stages.

The slowest stage limits the throughput, and the fullest limits the size of the KV pool.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role, Weight
from tp_engine.quantization.formats import total_bytes

Depths = tuple[int, ...]  # The number of layers in each stage.

TYPICAL_STEP_TOKENS = 32  # It decides how many of a layer's experts a step reads.
# The share of tokens that go through the LM head: every decoded token, and hardly any of a prompt's.
HEAD_USE = 1 / 3


class Balancer:
    """Balances pipeline stages by the cost of each layer, of the embedding and of the LM head."""

    def __init__(self, spec: ModelSpec) -> None:
        self.whole = Shard(spec.arch, spec.precision)
        self.layers = len(spec.arch.layers)
        self._outside_layers = [weight for weight in self.whole.weights if weight.layer is None]
        self._heads = sum(_bytes(weight) for weight in self._outside_layers if weight.role is Role.HEAD)

    def by_time(self, stages: int) -> Depths:
        """Partition for equal time. A stage takes as long as reading the weights that a step uses."""
        reads = self._by_layer(lambda it: _bytes(it) * it.sparsity.share_read(TYPICAL_STEP_TOKENS))
        reads[-1] += HEAD_USE * self._heads
        return _most_even(reads, [1] * stages)

    def by_memory(self, budgets: Sequence[int], context: int) -> Depths:
        """Partition so that the stages are equally full, given each stage's bytes in `budgets`.

        A stage must hold its weights and the KV of one sequence of `context` tokens.
        """
        sizes = self._by_layer(_bytes)
        for id, spec in self.whole.caches.items():
            entry_bytes = sum(spec.tensor_bytes(spec.tokens_per_entry, self.whole.precision.dtype))
            sizes[id.layer] += min(context, spec.window or context) // spec.tokens_per_entry * entry_bytes
        is_tied = self.whole.arch.tied  # The first and last stages then both hold the embedding.
        sizes[0] += sum(map(_bytes, self._outside_layers)) - (0 if is_tied else self._heads)
        sizes[-1] += self._heads
        return _most_even(sizes, budgets)

    def _by_layer(self, cost: Callable[[Weight], float]) -> list[float]:
        costs = [0.0] * self.layers
        for weight in self.whole.weights:
            if weight.layer is not None:
                costs[weight.layer] += cost(weight)
        return costs


def _bytes(weight: Weight) -> int:
    return weight.count * total_bytes(weight.tensors())


def _most_even(costs: Sequence[float], capacities: Sequence[int]) -> Depths:
    """Split the costs into consecutive runs, one for each capacity, and return their lengths.

    The split minimizes the greatest load, then the second greatest, and so on.
    """
    before = [0.0, *accumulate(costs)]

    @cache
    def best(stage: int, first: int) -> tuple[list[float], Depths]:
        """For the stages from this one on: their loads, the greatest first, and their depths."""
        later_stages = len(capacities) - stage - 1
        stops = range(first + 1, len(costs) - later_stages + 1) if later_stages else [len(costs)]
        choices = []
        for stop in stops:
            loads, depths = best(stage + 1, stop) if later_stages else ([], ())
            load = (before[stop] - before[first]) / max(1, capacities[stage])
            choices.append((sorted([load, *loads], reverse=True), (stop - first, *depths)))
        return min(choices)

    _, depths = best(0, 0)
    return depths
