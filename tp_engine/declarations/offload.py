"""Describes which weights are offloaded to host memory."""

from dataclasses import dataclass
from enum import Enum, auto

from tp_engine.declarations.weights import Role, Weight

STAGING_SLOTS = 2  # The number of device buffers that offloaded layers are prefetched into in turn.
SLOT_ALIGNMENT = 256  # Bytes, for each tensor in a slot.


class Residence(Enum):
    """Where a weight lives."""

    DEVICE = auto()
    HOST = auto()  # Kernels read it there, so only the rows or experts in use cross the bus.
    STAGED = auto()  # On the host, and copied to the device whole in every step.


@dataclass(frozen=True)
class Offload:
    """The weights that are offloaded.

    Those that a step reads sparsely are offloaded first, since that costs the least.
    """

    embedding: bool = False  # Whether to offload the embedding tables that are not tied to the LM head.
    layers: frozenset[int] = frozenset()  # Layers whose matrices are offloaded, apart from their experts.
    expert_layers: frozenset[int] = frozenset()  # Layers whose experts are offloaded.

    def __bool__(self) -> bool:
        return self.embedding or self.has_layers

    @property
    def has_layers(self) -> bool:
        return bool(self.layers or self.expert_layers)

    def residence(self, weight: Weight) -> Residence:
        if weight.columns is None or weight.role is Role.ADAPTER:
            return Residence.DEVICE
        if weight.experts:
            return Residence.HOST if weight.layer in self.expert_layers else Residence.DEVICE
        if weight.role is Role.LOOKUP and self.embedding:
            return Residence.HOST
        return Residence.STAGED if weight.layer in self.layers else Residence.DEVICE


def spread(count: int, layers: list[int]) -> frozenset[int]:
    """Pick `count` evenly spaced layers, so that computing those in between hides each copy."""
    return frozenset(layers[(2 * index + 1) * len(layers) // (2 * count)] for index in range(count))
