"""Test cases for sampling and logit processing, which compare a back end with the float64 reference."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.ops import Draws, Sampling
from tp_engine.kernels.sampling import reference

# The probabilities of the likeliest ids in `frequencies`. The other ids share the rest equally, and a top-k
# or top-p filter is meant to keep just these.
LIKELIEST = {7: 0.2, 150: 0.16, 299: 0.12}
VOCAB = 300
TEMPERATURE = 2.0
DRAWS = 8192
DEVIATIONS = 5.5  # A sound sampler is further off than this many standard deviations once in ten million.
# How far float32 rounding may legitimately change a draw.
MASS_SLACK = 1e-4  # As a share of top-p or of min-p.
UNIFORM_SLACK = 2.0**-31  # The GPU's noise has 31 bits.
SCORE_SLACK = 1e-3


class SamplingCases(Inputs):
    """Builds the cases of the operations on float32 logits [rows, vocab]."""

    def log_normalizer(self, rows: int, vocab: int) -> Case:
        ops = self.start(vocab=vocab, logit_rows=rows)
        logits = self.blank(rows, vocab, "float32").copy_(self.random(rows, vocab) * 4 + 100)
        out = ops.empty((rows,), torch.float32)
        run = partial(ops.log_normalizer, logits, out)
        return Case(ops, run, out[:, None], lambda: reference.log_normalizer(logits)[:, None], 1e-6)

    def mask_logits(self, rows: int, vocab: int) -> Case:
        """Mask every other row, from the last backwards. exp(logits) is compared, since -inf cannot be."""
        ops = self.start(vocab=vocab, logit_rows=rows)
        before = self.random(rows, vocab)
        masked = list(range(rows))[::-2]
        allowed = np.random.default_rng(self.seed).random((len(masked), vocab)) < 0.5
        masks = self.put(torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little")))
        expected = before.double().exp()
        expected[masked] *= torch.from_numpy(allowed).to(ops.device)
        logits = self.blank(rows, vocab, "float32")
        probabilities = ops.empty((rows, vocab), torch.float32)

        def run() -> None:
            ops.mask_logits(logits.copy_(before), self.integers(masked), masks)
            torch.exp(logits, out=probabilities)

        return Case(ops, run, probabilities, lambda: expected, 1e-5)

    def sampling(
        self, rows: int, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
    ) -> Sampling:
        """A `Sampling` with the same parameters for every row, and different noise for each."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.randint(-(2**63), 2**63 - 1, (rows,), generator=generator)
        return Sampling(
            temperature=self.put(torch.full((rows,), float(temperature))),
            top_p=self.put(torch.full((rows,), float(top_p))),
            min_p=self.put(torch.full((rows,), float(min_p))),
            top_k=self.integers([top_k] * rows),
            noise=self.put(noise),
        )

    def draws(self, rows: int) -> Draws:
        """Allocate the sampler's outputs, filled with values that show if a row is not written."""
        ids = self.ops.empty((rows,), torch.int32).fill_(-1)
        return Draws(ids, scores=self.ops.empty((rows,), torch.float64).fill_(math.nan))

    def sample(
        self,
        rows: int,
        vocab: int,
        temperature: float,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        first_id: int = 0,
    ) -> Case:
        """Check that each row draws the id that wins under its noise, and reports that id's score."""
        ops = self.start(vocab=vocab, logit_rows=rows)
        logits = self.blank(rows, vocab, "float32").copy_(self.random(rows, vocab) * 3)
        sampling = self.sampling(rows, temperature, top_k, top_p, min_p)
        out = self.draws(rows)
        ids = torch.arange(first_id, first_id + vocab, device=ops.device)

        def kept(row: int, slack: float) -> Tensor:
            more_mass = top_p * (1 + slack) if top_p < 1 else 1
            return reference.distribution(logits[row], temperature, top_k, more_mass, min_p * (1 - slack)) > 0

        def is_right(row: int) -> bool:
            drawn = int(out.ids[row]) - first_id
            if not (0 <= drawn < vocab and kept(row, MASS_SLACK)[drawn]):
                return False
            uniform = reference.uniform_noise(sampling.noise[row], ids)
            lowest, highest = (
                reference.sampling_scores(
                    logits[row], temperature, (uniform + slack).clamp(1e-300, 1 - 1e-16)
                )
                for slack in (UNIFORM_SLACK, -UNIFORM_SLACK)
            )
            to_beat = max(lowest[drawn], lowest[kept(row, -MASS_SLACK)].max())
            return bool(to_beat - SCORE_SLACK <= out.scores[row] <= highest[drawn] + SCORE_SLACK)

        def expected() -> Tensor:
            are_right = torch.tensor([is_right(row) for row in range(rows)], device=ops.device)
            return torch.where(are_right, out.ids.double(), math.nan)[:, None]

        return Case(
            ops, partial(ops.sample, logits, sampling, out, first_id), out.ids[:, None], expected, 0.0
        )

    def sample_in_slices(self, rows: int, vocab: int) -> Case:
        """Check vocab-parallel sampling: the better draw of a row's two halves is the whole row's draw."""
        ops = self.start(vocab=vocab, logit_rows=rows)
        logits = self.blank(rows, vocab, "float32").copy_(self.random(rows, vocab))
        sampling = self.sampling(rows, TEMPERATURE)
        whole, low, high = (self.draws(rows) for _ in range(3))
        middle = vocab // 2
        better = ops.empty((rows,), torch.int32)

        def run() -> None:
            ops.sample(logits, sampling, whole)
            ops.sample(logits[:, :middle], sampling, low)
            ops.sample(logits[:, middle:], sampling, high, first_id=middle)
            torch.where(low.scores >= high.scores, low.ids, high.ids, out=better)

        return Case(ops, run, better[:, None], lambda: whole.ids[:, None].double(), 0.0)

    def frequencies(self, top_k: int = 0, top_p: float = 1.0, rows: int = 256) -> Case:
        """Check the frequency of each id in DRAWS draws from one row of logits, made `rows` at a time."""
        ops = self.start(vocab=VOCAB, logit_rows=rows)
        probabilities = torch.full((VOCAB,), (1 - sum(LIKELIEST.values())) / (VOCAB - len(LIKELIEST)))
        probabilities[list(LIKELIEST)] = torch.tensor(list(LIKELIEST.values()))
        logits = self.blank(rows, VOCAB, "float32").copy_(TEMPERATURE * probabilities.log())
        settings = self.sampling(rows, TEMPERATURE, top_k, top_p)
        noises = self.sampling(math.ceil(DRAWS / rows) * rows, TEMPERATURE).noise.view(-1, rows)
        drawn = self.draws(rows)
        shares = ops.empty((1, VOCAB), torch.float32)

        def run() -> None:
            shares.zero_()
            for noise in noises:
                ops.sample(logits, replace(settings, noise=noise.clone()), drawn)  # A copy is aligned.
                shares.add_(drawn.ids.bincount(minlength=VOCAB) / noises.numel())

        expected = reference.distribution(logits[0], TEMPERATURE, top_k, top_p, 0)[None]
        likeliest = float(expected.max())
        tolerance = DEVIATIONS * math.sqrt((1 - likeliest) / likeliest / noises.numel())
        return Case(ops, run, shares, lambda: expected, tolerance, min_size=likeliest)
