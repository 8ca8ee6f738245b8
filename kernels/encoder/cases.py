"""Test cases for the encoder kernels."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch

from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.encoder import reference
from tp_engine.kernels.encoder.interface import EncoderAttention
from tp_engine.kernels.norm.cases import EPS


class EncoderCases(Inputs):
    """Builds the cases of the encoder kernels, each on random activations."""

    def layer_norm(self, tokens: int, width: int, bias: bool = True, residual: str | None = "post") -> Case:
        """A LayerNorm of rows whose mean is not 0.

        With a `residual` of "post", the output overwrites the residual. With "pre" it overwrites x, and a row
        of the result is the output followed by the residual.
        """
        ops = self.start(tokens=tokens)
        both = self.activations(tokens, 2 * width).add_(1)
        x, stream = both.chunk(2, dim=1)
        weight = self.put(self.random(width))
        shift = self.put(self.random(width)) if bias else None
        total = x.double() + stream if residual else x
        normed = reference.layer_norm(total, weight, shift, EPS)
        out = stream if residual == "post" else x
        run = partial(ops.layer_norm, x, weight, shift, EPS, out, stream if residual else None)
        if residual == "pre":
            return self.in_place(run, both, torch.cat([normed, total], dim=1))
        return self.in_place(run, out, normed)

    def activate(self, tokens: int, width: int, activation: str, is_gated: bool = False) -> Case:
        ops = self.start(tokens=tokens)
        x = self.activations(tokens, width).mul_(2)
        up = self.activations(tokens, width) if is_gated else None
        return self.in_place(
            partial(ops.activate, x, activation, x, up), x, reference.activate(x, activation, up)
        )

    def rope(self, tokens: int, heads: int, head_dim: int) -> Case:
        ops = self.start(tokens=tokens)
        x = self.activations(tokens, heads * head_dim)
        angles = self.random(11, head_dim // 2)
        cos_sin = self.put(torch.cat([angles.cos(), angles.sin()], dim=1))
        positions = self.integers([3 * token % 11 for token in range(tokens)])
        expected = reference.rope(x, head_dim, cos_sin, positions)
        return self.in_place(partial(ops.rope, x, head_dim, cos_sin, positions), x, expected)

    def encoder_attention(
        self,
        lengths: Sequence[int],
        heads: int,
        head_dim: int,
        *,
        kv_heads: int = 0,
        window: int = 0,
        padding: int = 0,
    ) -> Case:
        """Attention over packed sequences of these lengths, which are followed by padding tokens of NaN."""
        tokens = sum(lengths) + padding
        ops = self.start(tokens=tokens)
        widths = [count * head_dim for count in (heads, kv_heads or heads, kv_heads or heads)]
        qkv = self.activations(tokens, sum(widths))
        qkv[sum(lengths) :] = torch.nan
        queries, keys, values = qkv.split(widths, dim=1)
        ranges = pairwise(accumulate(lengths, initial=0))
        rows = [row for first, end in ranges for _ in range(first, end) for row in (first, end)]
        bounds = self.integers(rows + [0, 0] * padding).view(tokens, 2)
        arguments = queries, keys, values, bounds, EncoderAttention(head_dim, 2 * head_dim**-0.5, window)
        out = self.blank(tokens, widths[0])
        expected = partial(reference.encoder_attention, *arguments, out.to(torch.float64, copy=True))
        return Case(ops, partial(ops.encoder_attention, *arguments, out), out, expected, self.tolerance)

    def pool(self, lengths: Sequence[int], width: int, use_max: bool = False) -> Case:
        ops = self.start(tokens=sum(lengths))
        x = self.activations(sum(lengths), width)
        rows = [row for pair in pairwise(accumulate(lengths, initial=0)) for row in pair]
        ranges = self.integers(rows).view(-1, 2)
        out = self.blank(len(lengths), width, "float32")
        run = partial(ops.pool, x, ranges, out, use_max)
        return Case(ops, run, out, partial(reference.pool, x, ranges, use_max), self.tolerance)
