"""The interface of logit processing and sampling: what a back end provides, and its arguments."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of each row of logits. Every tensor is [rows]."""

    temperature: Tensor  # float32; 0 is greedy, and a tie goes to the lowest id
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    top_k: Tensor  # int32; 0 is off
    noise: Tensor  # int64: a hash of (seed, choice index, position), from which each id's noise is drawn


@dataclass(frozen=True)
class Draws:
    """The token that was sampled from each row of logits. Both tensors are [rows]."""

    ids: Tensor  # int32
    scores: Tensor  # float64: the drawn id's score. It is +inf if the row has a NaN or +inf.


class SamplingOps(Protocol):
    """The part of `Ops` that serves logit processing and sampling."""

    def log_normalizer(self, logits: Tensor, out: Tensor) -> None:
        """out = logsumexp of each float32 row. It is not finite if the row has a NaN or +inf."""

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In each of these rows (int32), make a logit -inf unless its bit is set in the row's mask.

        `masks` is uint8 [len(rows), at least vocab / 8], with the lowest id in the lowest bit.
        """

    def sample(self, logits: Tensor, sampling: Sampling, out: Draws, first_id: int = 0) -> None:
        """Draw the id with the highest score, logit + temperature * Gumbel noise, that the filters keep.

        Column 0 is `first_id`. No score depends on the other ids, so each slice of the vocabulary can be
        sampled separately.

        The filters apply after the temperature, in the order top-k, top-p, min-p, and keep ties.
        Logits may be -inf. Whatever they hold, the result is a valid id, and they are left unchanged.
        """
