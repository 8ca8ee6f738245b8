"""The check case of a projection, the residual add and RMSNorm after it, and the GEMMs that read the norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels.cases.case import Case, repeated
from tp_engine.kernels.gemm import reference
from tp_engine.kernels.gemm.cases import MatrixCases
from tp_engine.kernels.gemm.interface import GemmOperands, InputNorm
from tp_engine.kernels.norm.cases import EPS
from tp_engine.kernels.norm.reference import norm as reference_norm
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.sizes import MatrixShape


class BiasedShape(NamedTuple):
    """A matrix's format and size, and whether it has a bias."""

    shape: MatrixShape
    has_bias: bool = False


@dataclass(frozen=True)
class AcrossNormCase(Case):
    """A case of `FusedOps.across_norm` that keeps its arguments, from which a back end chooses a way."""

    norm: InputNorm
    linears: Sequence[GemmOperands]
    activation: str | None
    call: Callable[[], None]  # The operation alone, for the timer.


class FoldedNormCases(MatrixCases):
    """Builds the cases of `FusedOps.across_norm`."""

    def across_norm(
        self,
        projection: BiasedShape,
        pieces: Sequence[BiasedShape],
        tokens: int,
        activation: str | None = None,
    ) -> AcrossNormCase:
        """Build a case whose `out` holds each piece's results, and then the residual.

        Neighbouring tokens differ in size, so that one which takes another's rms is far off.
        """
        is_gated = activation is not None
        hidden = projection.shape.rows
        shapes = frozenset(it.shape for it in (projection, *pieces))
        ops = self.start(tokens=tokens, matrices=shapes, gated_rows=pieces[0].shape.rows * is_gated)
        assert ops.fused is not None

        def matrices() -> list[tuple[Matrix, Matrix]]:
            first = self._repeating_matrix(*projection.shape, projection.has_bias, False)
            return [first, *(self._repeating_matrix(*it.shape, it.has_bias, is_gated) for it in pieces)]

        (plain, packed), *others = self.weights_for((projection, tuple(pieces), is_gated), matrices)
        sizes = 2.0 ** (torch.arange(tokens, device=ops.device)[:, None] % 3)
        inputs = self.activations(tokens, projection.shape.columns).mul_(sizes)
        first_residual = self.activations(tokens, hidden).mul_(sizes)
        update, residual = self.blank(tokens, hidden), self.blank(tokens, hidden)
        weight = self.put(self.random(hidden))
        norm = InputNorm(update, weight, EPS, residual, GemmOperands(inputs, packed, update))

        x = self.blank(tokens, max(it.shape.columns for it in pieces))
        widths = [it.shape.rows // 2 if is_gated else it.shape.rows for it in pieces]
        results = self.blank(tokens, sum(widths))
        linears = [
            GemmOperands(x[:, : it.shape.columns], matrix, columns)
            for it, (_, matrix), columns in zip(
                pieces, others, results.split_with_sizes(widths, 1), strict=True
            )
        ]
        call = partial(ops.fused.across_norm, norm, linears, activation)
        out = self.blank(tokens, sum(widths) + hidden, "float32")

        def run() -> None:
            residual.copy_(first_residual)
            x.zero_()[:, :hidden] = torch.nan
            results.fill_(torch.nan)
            call()
            out.copy_(torch.cat([results, residual / sizes], dim=1))

        def expected() -> Tensor:
            total = first_residual + repeated(reference.linear(inputs, plain).T, hidden).T
            normed = torch.nn.functional.pad(reference_norm(total, weight, EPS), (0, x.shape[1] - hidden))
            products = (reference.linear(normed[:, : it.columns], it) for it, _ in others)
            distinct = (reference.gate_times_up(it, activation) if activation else it for it in products)
            outputs = [repeated(it.T, width).T for it, width in zip(distinct, widths, strict=True)]
            return torch.cat([*outputs, total / sizes], dim=1)

        tolerance = self.tolerance * (2 if is_gated else 1)  # As for a GEMM alone.
        return AcrossNormCase(ops, run, out, expected, tolerance, norm, linears, activation, call)
