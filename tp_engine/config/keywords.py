"""Suggests corrections for mistyped names, and lets our dataclasses accept keywords that only vLLM has."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import wraps
from typing import Any, TypeVar

from tp_engine.config.request_fields import Unsupported, refuse_unsupported

Dataclass = TypeVar("Dataclass", bound=type[Any])
MIN_SIMILARITY = 0.7  # As difflib measures it. Two swapped letters in a name of four give 0.75.
MAX_COMPARED_LENGTH = 100


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known name, or an empty string if none is close."""
    closest = get_close_matches(name[:MAX_COMPARED_LENGTH], known, n=1, cutoff=MIN_SIMILARITY)
    return f" Did you mean {closest[0]}?" if closest else ""


def with_vllm_keywords(
    accepted: Collection[str], unsupported: Mapping[str, Unsupported]
) -> Callable[[Dataclass], Dataclass]:
    """Let a dataclass take the keywords that vLLM's class of the same name has beyond its fields.

    Those in `accepted` are dropped, and those in `unsupported` are refused if they ask for something.
    Any other is a TypeError, with a suggestion.
    """

    def decorate(cls: Dataclass) -> Dataclass:
        own_names = {field.name for field in fields(cls)}
        own_init = cls.__init__

        @wraps(own_init)
        def init(self: Any, *positional: Any, **given: Any) -> None:
            if not given.keys() <= own_names:
                refuse_unsupported(given, unsupported)
                given = {name: value for name, value in given.items() if name not in accepted}
                if unknown := given.keys() - own_names:
                    name = min(unknown)
                    raise TypeError(f"{cls.__name__} has no field {name}.{did_you_mean(name, own_names)}")
            own_init(self, *positional, **given)

        cls.__init__ = init
        return cls

    return decorate
