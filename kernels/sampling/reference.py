"""The reference for logit processing and sampling, in plain float64 torch.

It is slow, and meant to be obvious.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tp_engine.kernels.gemm.planes import unpack_bits
from tp_engine.kernels.runtime.fallback import TorchFallback, enqueued, slices
from tp_engine.kernels.sampling.interface import Draws, Sampling

# The constants of SplitMix64, as signed 64-bit integers.
SPLITMIX_STEP = 0x9E3779B97F4A7C15 - 2**64


SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def log_normalizer(logits: Tensor) -> Tensor:
    return logits.double().logsumexp(dim=1)


def distribution(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Return the probability that `sample` picks each id of one row."""
    if temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).double()
    scores = logits.double() / temperature
    if 0 < top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        last_kept = (ranked.softmax(dim=0).cumsum(dim=0) < top_p).sum().clamp(max=len(scores) - 1)
        scores = scores.masked_fill(scores < ranked[last_kept], -torch.inf)
    return scores.masked_fill((scores - scores.max()).exp() < min_p, -torch.inf).softmax(dim=0)


def uniform_noise(noise: Tensor, ids: Tensor) -> Tensor:
    """Return a uniform number between 0 and 1 for each id.

    It is output id + 1 of the SplitMix64 stream that `noise` seeds.
    """

    def shifted(bits: Tensor, places: int) -> Tensor:
        return (bits >> places) & ((1 << 64 - places) - 1)  # torch shifts the sign bit in.

    bits = noise + (ids.long() + 1) * SPLITMIX_STEP
    for places, multiplier in SPLITMIX_ROUNDS:
        bits = (bits ^ shifted(bits, places)) * multiplier
    return (shifted(bits, 12).double() + 0.5) * 2.0**-52


def sampling_scores(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """Return each logit plus the temperature times its Gumbel noise. The highest that is kept wins."""
    return logits.double() - temperature * (-torch.log1p(-uniform)).log()


class TorchSampling(TorchFallback):
    """Applies the reference to the engine's buffers, for when the start-up check rejects the kernels."""

    @enqueued
    def log_normalizer(self, logits: Tensor, out: Tensor) -> None:
        for rows in slices(*logits.shape):
            out[rows] = log_normalizer(logits[rows])

    @enqueued
    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        for row, mask in zip(rows.tolist(), masks, strict=True):
            logits[row].masked_fill_(unpack_bits(mask, 1)[: logits.shape[1]] == 0, -torch.inf)

    @enqueued
    def sample(self, logits: Tensor, sampling: Sampling, out: Draws, first_id: int = 0) -> None:
        ids = torch.arange(first_id, first_id + logits.shape[1], device=self.device)
        filters = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        for row, (temperature, *limits) in enumerate(zip(*(it.tolist() for it in filters), strict=True)):
            scores = logits[row].double().nan_to_num(torch.inf, torch.inf, -torch.inf)
            if temperature > 0 and scores.max().isfinite():
                is_kept = distribution(scores, temperature, *limits) > 0
                uniform = uniform_noise(sampling.noise[row], ids)
                scores = torch.where(is_kept, sampling_scores(scores, temperature, uniform), -torch.inf)
            out.ids[row] = first_id + scores.argmax()
            out.scores[row] = scores.max()
