"""Cases for the operations on logits."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tp_engine.kernels import reference
from tp_engine.kernels.checks.case import Case, Inputs
from tp_engine.kernels.ops import Draws, Sampling

# The case of frequencies. The other ids share what these leave, and either filter is to keep just these.
LIKELIEST = {7: 0.2, 150: 0.16, 299: 0.12}
VOCAB = 300
TEMPERATURE = 2.0
DRAWS = 96
FREQUENCY_TOLERANCE = 0.4  # Of the largest chance: over three standard deviations.


class SamplingCases(Inputs):
    """Each is on float32 logits [rows, vocab]."""

    def log_normalizer(self, rows: int, vocab: int) -> Case:
        ops = self.start(vocab=vocab, logit_rows=rows)
        logits = self.blank(rows, vocab, "float32").copy_(self.random(rows, vocab) * 4 + 100)
        out = ops.empty((rows,), torch.float32)
        run = partial(ops.log_normalizer, logits, out)
        return Case(ops, run, out[:, None], lambda: reference.log_normalizer(logits)[:, None], 1e-6)

    def mask_logits(self, rows: int, vocab: int) -> Case:
        """Every other row is masked, the last first. Chances are compared, since -inf cannot be."""
        ops = self.start(vocab=vocab, logit_rows=rows)
        before = self.random(rows, vocab)
        masked = list(range(rows))[::-2]
        allowed = np.random.default_rng(0).random((len(masked), vocab)) < 0.5
        masks = self.put(torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little")))
        expected = before.double().exp()
        expected[masked] *= torch.from_numpy(allowed).to(ops.device)
        logits = self.blank(rows, vocab, "float32")
        chances = ops.empty((rows, vocab), torch.float32)

        def run() -> None:
            ops.mask_logits(logits.copy_(before), self.integers(masked), masks)
            torch.exp(logits, out=chances)

        return Case(ops, run, chances, lambda: expected, 1e-5)

    def sampling(
        self, rows: int, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
    ) -> Sampling:
        """The same settings for every row, each with its own noise."""
        noise = torch.randint(-(2**63), 2**63 - 1, (rows,), generator=torch.Generator().manual_seed(0))
        return Sampling(
            temperature=self.put(torch.full((rows,), float(temperature))),
            top_p=self.put(torch.full((rows,), float(top_p))),
            min_p=self.put(torch.full((rows,), float(min_p))),
            top_k=self.integers([top_k] * rows),
            noise=self.put(noise),
        )

    def draws(self, rows: int) -> Draws:
        return Draws(self.ops.empty((rows,), torch.int32), self.ops.empty((rows,), torch.float64))

    def sample(self, rows: int, vocab: int, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Case:
        """The error is not 0 if some row draws an id that the filters exclude."""
        ops = self.start(vocab=vocab, logit_rows=rows)
        logits = self.blank(rows, vocab, "float32").copy_(self.random(rows, vocab) * 3)
        out = self.draws(rows)

        def expected() -> Tensor:
            chances = torch.stack(
                [reference.distribution(row, temperature, top_k, top_p, 0) for row in logits]
            )
            drawn = out.ids[:, None].long()
            return torch.where(chances.gather(1, drawn) > 0, drawn, chances.argmax(1, keepdim=True)).double()

        run = partial(ops.sample, logits, self.sampling(rows, temperature, top_k, top_p), out)
        return Case(ops, run, out.ids[:, None], expected, 0.0)

    def sample_in_slices(self, rows: int, vocab: int) -> Case:
        """The better of the draws from the two halves of a row is the draw from the whole row."""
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

    def frequencies(self, top_k: int = 0, top_p: float = 1.0) -> Case:
        """How often each id is drawn from one row of logits. A greedy or an unfiltered sampler is far off."""
        ops = self.start(vocab=VOCAB, logit_rows=DRAWS)
        chances = torch.full((VOCAB,), (1 - sum(LIKELIEST.values())) / (VOCAB - len(LIKELIEST)))
        chances[list(LIKELIEST)] = torch.tensor(list(LIKELIEST.values()))
        logits = self.blank(DRAWS, VOCAB, "float32").copy_(TEMPERATURE * chances.log())
        sampling = self.sampling(DRAWS, TEMPERATURE, top_k, top_p)
        drawn = self.draws(DRAWS)
        shares = ops.empty((1, VOCAB), torch.float32)

        def run() -> None:
            ops.sample(logits, sampling, drawn)
            shares.copy_(drawn.ids.bincount(minlength=VOCAB) / DRAWS)

        expected = reference.distribution(logits[0], TEMPERATURE, top_k, top_p, 0)[None]
        return Case(ops, run, shares, lambda: expected, FREQUENCY_TOLERANCE)
