"""Test cases for RMSNorm and the elementwise operations, which treat each token's row alone."""

from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.cases.case import Case, Inputs
from tp_engine.kernels.gemm import reference as gemm_reference
from tp_engine.kernels.norm import reference

EPS = 0.5  # So large that a kernel which forgets it fails, in bfloat16 too.
CHAIN_LINKS = 8
CHAIN_WIDTH = 1024


class RowCases(Inputs):
    """Builds the cases of the row-wise operations, each on random activations [tokens, width]."""

    def norm(self, tokens: int, width: int, residual: bool = True) -> Case:
        ops = self.start(tokens=tokens)
        x = self.activations(tokens, width)
        weight = self.put(self.random(width))
        out = self.blank(tokens, width)
        if not residual:
            run = partial(ops.norm, x, weight, EPS, out)
            return Case(ops, run, out, partial(reference.norm, x, weight, EPS), self.tolerance)

        stream = self.activations(tokens, width)
        first = stream.to(torch.float64, copy=True)
        runs = 0  # Each run adds x to the residual stream again. Restoring it would distort a benchmark.

        def add_and_normalize() -> None:
            nonlocal runs
            runs += 1
            ops.norm(x, weight, EPS, out, stream)

        def expected() -> Tensor:
            return reference.norm(first + runs * x.double(), weight, EPS)

        return Case(ops, add_and_normalize, out, expected, self.tolerance)

    def add(self, tokens: int, width: int, x_scale: float = 0.22, out_scale: float = 1.5) -> Case:
        ops = self.start(tokens=tokens)
        x = self.activations(tokens, width)
        out = self.activations(tokens, width)
        expected = (out.double() + x.double() * x_scale) * out_scale
        return self.in_place(partial(ops.add, x, out, x_scale, out_scale), out, expected)

    def gate(
        self, tokens: int, width: int, activation: str, one_gate: bool = False, limit: float = 0.0
    ) -> Case:
        ops = self.start(tokens=tokens)
        gates = self.activations(tokens, 1 if one_gate else width)
        x = self.activations(tokens, width)
        expected = gemm_reference.gate_times_up(
            torch.cat([gates.expand_as(x), x], 1).double(), activation, limit
        )
        return self.in_place(partial(ops.gate, gates, activation, x, limit), x, expected)

    def scale_by_position(self, tokens: int, width: int, beta: float = 0.5, interval: int = 7) -> Case:
        """The positions lie on both sides of multiples of `interval`."""
        ops = self.start(tokens=tokens)
        x = self.activations(tokens, width)
        positions = self.integers([(token // 2 + 1) * interval - token % 2 for token in range(tokens)])
        expected = reference.scale_by_position(x, positions, beta, interval)
        return self.in_place(partial(ops.scale_by_position, x, positions, beta, interval), x, expected)

    def split_norm(self, tokens: int, width: int) -> Case:
        """A tensor-parallel RMSNorm in two shards, whose sums of squares are columns of one tensor."""
        ops = self.start(tokens=tokens)
        x = self.activations(tokens, width)
        weight = self.put(self.random(width))
        shards = (slice(0, width // 3), slice(width // 3, width))
        sums = self.put(torch.full((tokens, len(shards)), torch.nan))

        def normalize() -> None:
            for index, shard in enumerate(shards):
                ops.square_sums(x[:, shard], sums[:, index])
            sums[:, 1] += sums[:, 0]
            for shard in shards:
                ops.norm_by(x[:, shard], sums[:, 1], width, weight[shard], EPS)

        return self.in_place(normalize, x, reference.norm(x, weight, EPS))

    def replay(self, tokens: int, width: int) -> Case:
        """Capture two adds in a graph, and replay it twice, on new inputs each time."""
        ops = self.start(tokens=tokens)
        x, first, last = (self.activations(tokens, width) for _ in range(3))
        out = self.activations(tokens, width)

        def forward() -> None:
            ops.add(x, out, out_scale=0.5)
            ops.add(x, out)

        forward()
        replay = ops.capture(forward)

        def run() -> None:
            for inputs in (first, last):
                x.copy_(inputs)
                out.zero_()
                replay()

        return Case(ops, run, out, lambda: 1.5 * last.double(), self.tolerance)

    def dependent_launches(self) -> Case:
        """Run a chain of adds eagerly, and then as a graph. It goes wrong if a launch overtakes another.

        A large add is followed by a small one on the last row, which the large one reads and writes last.
        The values are small integers, so every sum is exact.
        """
        tokens = 4096 if self.start().device.type == "cuda" else 2
        ops = self.start(tokens=tokens)
        inputs = self.random(tokens, CHAIN_WIDTH).round()
        x, out = self.blank(tokens, CHAIN_WIDTH), self.blank(tokens, CHAIN_WIDTH)

        def forward() -> None:
            for _ in range(CHAIN_LINKS):
                ops.add(x, out)
                ops.add(out[-1:], x[-1:], x_scale=-1.0)

        forward()
        replay = ops.capture(forward)

        def run() -> None:
            x.copy_(inputs)
            out.zero_()
            forward()
            replay()

        def expected() -> Tensor:
            addend, total = inputs.double(), torch.zeros_like(inputs, dtype=torch.float64)
            for _ in range(2 * CHAIN_LINKS):
                total += addend
                addend[-1] -= total[-1]
            return total

        return Case(ops, run, out, expected, self.tolerance)
