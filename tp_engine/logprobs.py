"""Logprobs as a result holds them, in vLLM's form."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    """One token's logprob at one position, before temperature and penalties."""

    logprob: float
    rank: int  # The likeliest token has rank 1.
    decoded_token: str | None = None  # None if the request is not detokenized.


class PositionLogprobs(dict[int, Logprob]):
    """The logprobs at one position, by token id: the token that stands there, and then the likeliest."""

    __slots__ = ("top_count",)
    top_count: int  # How many of the likeliest tokens it holds.

    @property
    def value(self) -> float:
        """The logprob of the token that stands at this position."""
        return next(iter(self.values())).logprob

    @property
    def top(self) -> list[tuple[int, float]]:
        """The likeliest tokens as (token id, logprob), likeliest first."""
        by_rank = sorted(self.items(), key=lambda item: item[1].rank)
        return [(id, entry.logprob) for id, entry in by_rank[: self.top_count]]
