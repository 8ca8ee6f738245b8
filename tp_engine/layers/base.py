"""The base class of the layer specs, which describe a block without importing torch."""

import sys
from abc import abstractmethod
from typing import Literal, Self

from msgspec import Struct

from tp_engine.declarations.activations import Buffer
from tp_engine.declarations.scope import Scope
from tp_engine.layers.indexer.spec import IndexerShape

ExpertSplit = Literal["tensor", "expert"]


class BlockSpec(Struct, frozen=True, tag=True, omit_defaults=True):
    """The sizes and options of one block, such as an attention or an MLP.

    Checkpoint manifests store a spec under the names of its class and fields. If you rename one, keep its
    stored name with msgspec's `tag` or `rename`.
    """

    @abstractmethod
    def declare(self, scope: Scope) -> None:
        """Declare one rank's weights, buffers and cache for this block, and its collectives in order."""

    @property
    def max_tp_size(self) -> int:
        """The largest tp_size that this block can be sharded over."""
        return sys.maxsize

    @property
    def indexer_shape(self) -> IndexerShape | None:
        """The sizes with which this block calls `Ops.select_keys`, if it does."""
        return None

    @property
    def carried_buffers(self) -> tuple[Buffer, ...]:
        """The buffers that this block reads as the layer before left them, even across pipeline stages."""
        return ()

    def with_expert_split(self, split: ExpertSplit | None, tp_size: int) -> Self:
        """Return the block with its experts sharded by `split`, or by default as suits `tp_size`."""
        return self
