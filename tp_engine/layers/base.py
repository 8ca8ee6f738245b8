"""What every block's spec provides."""

import sys
from abc import abstractmethod
from typing import Literal, Self

from msgspec import Struct

from tp_engine.declarations.scope import Scope

ExpertSplit = Literal["tensor", "expert"]


class BlockSpec(Struct, frozen=True, tag=True, omit_defaults=True):
    """A block's sizes and switches, which a checkpoint's manifest holds.

    They are stored under the names of the class and its fields. One that is renamed must keep its stored name,
    through msgspec's `tag` and `rename`.
    """

    @abstractmethod
    def declare(self, scope: Scope) -> None:
        """State what one rank holds for this block, and its collectives in the order that it runs them."""

    @property
    def max_tp_size(self) -> int:
        return sys.maxsize

    def with_expert_split(self, split: ExpertSplit | None, tp_size: int) -> Self:
        """The same block with any experts split as given, or else as suits `tp_size` ranks."""
        return self
