"""The base class of the code that runs a drafter on one rank. Its spec is a `DrafterSpec`."""

from collections.abc import Callable
from pkgutil import resolve_name

from torch import Tensor

from tp_engine.declarations.activations import NORMED
from tp_engine.model_executor.context import Context, StepInputs
from tp_engine.model_executor.head import LogitsHead


class Drafter:
    """A drafter's forwards and heads, under the names that its spec's passes use.

    A forward follows the rules of `Decoder.forward`, so that a CUDA graph can capture it. It leaves finite
    hidden states in the `NORMED` buffer, where the heads read them.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.forwards: dict[str, Callable[[StepInputs], None]] = {}
        self.heads: dict[str, LogitsHead] = {}

    def take_states(self, rows: Tensor) -> None:
        """Keep whatever the next forward needs of the last one. By default it needs nothing.

        This is called before each pass over a `Chain` that follows a head. `rows` is int32, and names the
        tokens of the last forward that the head has read, one for each drafting sequence.
        """

    def states(self, tokens: int) -> Tensor:
        """Return the hidden states that the last forward has left, [tokens, hidden]."""
        return self.context.buffer(NORMED)[:tokens, : self.context.shard.arch.hidden_size]


def build_drafter(context: Context, draft_model: Context | None) -> Drafter | None:
    """Build a shard's drafter, if it has one that runs on this rank.

    `draft_model` is the context of an unsharded drafter, on the one rank that holds it.
    """
    spec = context.shard.drafter
    if spec is None or not context.shard.stage.is_last:
        return None
    own = context if spec.is_sharded else draft_model
    drafter: Drafter | None = resolve_name(spec.implementation)(spec, own) if own else None
    return drafter
