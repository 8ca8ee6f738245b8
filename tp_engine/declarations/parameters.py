"""Counts a model's total and active parameters."""

from typing import NamedTuple

from tp_engine.declarations.shard import Shard


class ParameterCount(NamedTuple):
    """A model's parameter counts. A tied embedding counts once."""

    total: int
    active: int  # Per token, which leaves out the experts that the token is not routed to.


def count_parameters(whole: Shard) -> ParameterCount:
    """Count the parameters of `whole`, which must be the model's shard at tp_size 1."""
    total = 0
    active = 0.0
    for weight in whole.weights:
        rows = sum(part.height for part in set(weight.parts))
        size = weight.count * rows * (weight.columns.width if weight.columns else 1)
        total += size
        active += size * weight.sparsity.share_read(tokens=1)
    return ParameterCount(total, round(active))
