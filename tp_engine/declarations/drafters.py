"""The declaration of a drafter: the layers that guess the next tokens, and the passes in which they run.

A speculative step is the model's own pass, which verifies the drafts of the step before, followed by the
drafter's passes. A drafter only says which tokens each of its passes reads. The engine works out their
positions, KV slots, sampling noise, collectives and graphs.

Tokens are named by their place in a sequence's *chain*. Place 0 is the last token that the model has accepted
in this step, place 1 is the token that it sampled next, and the new drafts follow from place 2.
"""

from abc import abstractmethod
from dataclasses import replace
from enum import Enum, auto
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import msgspec
from msgspec import Struct

from tp_engine.declarations.collectives import Collective
from tp_engine.declarations.scope import Scope

if TYPE_CHECKING:
    from tp_engine.declarations.architecture import LayerSpec

LAST_ACCEPTED = 0
SAMPLED = 1
FIRST_DRAFT = 2


class StepTokens(Enum):
    """The input of a pass that covers all of a step's tokens, in the rows that the model gave them.

    It runs in every step, so that each committed position has the drafter's KV too.
    """

    SAME = auto()  # It reads the same token ids as the model.
    NEXT = auto()  # At each position it reads the id of the token that follows, as MTP and EAGLE do.


class Chain(NamedTuple):
    """The input of a pass that has the same few tokens for each sequence that is drafting."""

    position: int  # The first token's position, counted from that of the last accepted token.
    places: tuple[int, ...]  # The tokens that it reads, by their places in the chain.
    fillers: tuple[int, ...] = ()  # Fixed token ids that follow them, such as DFlash's masks.

    @property
    def length(self) -> int:
        return len(self.places) + len(self.fillers)


class DraftPass(NamedTuple):
    """One pass of a drafter: a forward, a head that samples drafts, or a forward and then a head.

    After a `Chain`, the head reads the last `drafts` tokens of each sequence. Otherwise it reads the last
    accepted token.
    """

    forward: str | None = None  # A key of what `DrafterSpec.declare` returns, and of `Drafter.forwards`.
    tokens: StepTokens | Chain | None = None
    head: str | None = None  # A key of `Drafter.heads`.
    drafts: int = 1  # How many drafts the head samples for each sequence.


def with_own_collectives(scope: Scope) -> Scope:
    """Return a scope for another forward, which shares all declarations but the list of collectives."""
    return replace(scope, declared=replace(scope.declared, collectives=[]))


class DrafterSpec(Struct, frozen=True):
    """The sizes and options of a drafter, as plain data that needs no torch."""

    # The class that runs it, as "module:Class". It is called with this spec and a `Context`.
    implementation: ClassVar[str]
    prior: ClassVar[float] = 0.7  # The chance that a draft is accepted, before any has been tried.
    # The forward that fills its KV from token ids alone, if it has one. Such a drafter needs no pass over
    # `StepTokens`: it catches up with a sequence only when that sequence is about to draft.
    catch_up: ClassVar[str | None] = None
    # If it is not sharded, it is a model of its own, which the last stage's first rank runs alone.
    is_sharded: ClassVar[bool] = True

    @property
    @abstractmethod
    def max_drafts(self) -> int:
        """The most drafts that it makes for a sequence, unless the user asks for another number."""

    @property
    def draft_limit(self) -> int | None:
        """The most drafts that it is able to make, or None if it can go on for any number."""
        return None

    @property
    def layers(self) -> "dict[int, LayerSpec]":
        """Its decoder layers by number. They are numbered after the model's."""
        return {}

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @abstractmethod
    def declare(self, scope: Scope) -> dict[str, list[Collective]]:
        """Declare one rank's weights, buffers and caches, and return the collectives of each forward.

        `with_own_collectives` gives a scope that collects one such list.
        """

    @abstractmethod
    def passes(self, length: int) -> tuple[DraftPass, ...]:
        """Return the passes that make `length` drafts for each sequence.

        With a length of 0, they only keep the drafter's KV complete. A pass over `StepTokens` comes first.
        """

    @property
    def reads_next_token(self) -> bool:
        """Whether its KV at a position depends on the token at the next one."""
        return any(it.tokens is StepTokens.NEXT for it in self.passes(0))

    def chains(self, length: int) -> list[Chain]:
        return [it.tokens for it in self.passes(length) if isinstance(it.tokens, Chain)]

    def reach(self, length: int) -> int:
        """Return how many positions after the last accepted token need KV slots for this many drafts."""
        return max([chain.position + chain.length - 1 for chain in self.chains(length)], default=0)


class EncodedDrafter(Struct, frozen=True):
    """A `DrafterSpec` of any class, in a form that a message to the ranks can hold."""

    spec_class: str  # As "module:Class".
    fields: bytes  # JSON.

    @classmethod
    def of(cls, spec: DrafterSpec) -> "EncodedDrafter":
        return cls(f"{type(spec).__module__}:{type(spec).__qualname__}", msgspec.json.encode(spec))

    def decode(self) -> DrafterSpec:
        spec: DrafterSpec = msgspec.json.decode(self.fields, type=resolve_name(self.spec_class))
        return spec
