"""Cases for routing and for mixtures of experts."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tp_engine.declarations.formats import FP8, WeightFormat
from tp_engine.declarations.routing import Routing
from tp_engine.kernels import reference
from tp_engine.kernels.checks.case import Case
from tp_engine.kernels.checks.matrices import FP8_TOLERANCE, MatrixCases, format_for, on_host
from tp_engine.kernels.ops import Choices, Experts, Router
from tp_engine.kernels.sizes import ExpertsShape, MatrixShape


@dataclass(frozen=True)
class Mixture:
    """One rank's share of a layer of experts. Each matrix gets as many more columns as its format needs."""

    format: WeightFormat | str
    experts: int = 5
    top_k: int = 2
    hidden: int = 64
    width: int = 40
    held: tuple[int, ...] | None = None  # In the order of the stacks. All of them unless given.
    down_format: WeightFormat | str | None = None  # That of gate and up unless given.
    activation: str | None = "silu"
    limit: float = 0.0
    bias: bool = False
    first_column: int = 0


@dataclass(frozen=True)
class ExpertsCase(Case):
    """With the arguments of its call, for tests that change them."""

    x: Tensor
    choices: Choices
    experts: Experts


class ExpertCases(MatrixCases):
    """Builds routers, and stacks of random experts."""

    def blank_choices(self, tokens: int, top_k: int) -> Choices:
        return Choices(
            experts=self.put(torch.full((tokens, top_k), -1, dtype=torch.int32)),
            weights=self.put(torch.full((tokens, top_k), torch.nan)),
        )

    def route(
        self, tokens: int, experts: int, rule: Routing, choice_bias: bool = False, expert_scales: bool = False
    ) -> Case:
        """A row of `out` is the weights, and then the experts as a share of their number."""
        ops = self.start(tokens=tokens)
        logits = self.blank(tokens, experts, "float32").copy_(self.random(tokens, experts) * 2)
        router = Router(
            rule,
            choice_bias=self.put(self.random(experts) / 4) if choice_bias else None,
            expert_scales=self.put(self.random(experts).abs() + 0.5) if expert_scales else None,
        )
        choices = self.blank_choices(tokens, rule.top_k)
        out = self.blank(tokens, 2 * rule.top_k, "float32")

        def side_by_side(choices: Choices) -> Tensor:
            return torch.cat([choices.weights, choices.experts / experts], dim=1)

        def run() -> None:
            ops.route(logits, router, choices)
            out.copy_(side_by_side(choices))

        return Case(ops, run, out, lambda: side_by_side(reference.route(logits, router)), 1e-5)

    def experts(self, mixture: Mixture, tokens: int, accumulate: bool = False) -> ExpertsCase:
        """Tokens choose at random."""
        held = mixture.held or tuple(range(mixture.experts))
        is_gated = mixture.activation is not None
        gate_up = _shape(mixture.format, 2 * mixture.width if is_gated else mixture.width, mixture.hidden)
        down_format = mixture.down_format or mixture.format
        down = _shape(down_format, mixture.hidden, mixture.first_column + mixture.width)
        shape = ExpertsShape(mixture.experts, len(held), mixture.top_k, gate_up, down)
        ops = self.start(tokens=tokens, experts=frozenset({shape}))
        plain = {
            expert: (
                self.plain_matrix(*gate_up, bias=mixture.bias, is_gated=is_gated),
                self.plain_matrix(*down, bias=mixture.bias),
            )
            for expert in held
        }
        places = [held.index(expert) if expert in held else -1 for expert in range(mixture.experts)]
        experts = Experts(
            gate_up=ops.pack_stack((on_host(pair[0]) for pair in plain.values()), len(held)),
            down=ops.pack_stack((on_host(pair[1]) for pair in plain.values()), len(held)),
            places=self.integers(places),
            activation=mixture.activation,
            limit=mixture.limit,
            first_column=mixture.first_column,
        )
        x = self.activations(tokens, gate_up.columns)
        choices = Choices(
            experts=self.put(self.random(tokens, mixture.experts).argsort()[:, : mixture.top_k].int()),
            weights=self.put(self.random(tokens, mixture.top_k).softmax(dim=1)),
        )
        out = self.activations(tokens, mixture.hidden) if accumulate else self.blank(tokens, mixture.hidden)
        before = out.clone()
        call = partial(ops.experts, x, choices, experts, out, accumulate)

        def run() -> None:
            if accumulate:
                out.copy_(before)
            call()

        def expected() -> Tensor:
            sums = reference.experts(
                x, choices, plain, mixture.activation, mixture.limit, mixture.first_column
            )
            return sums + before if accumulate else sums

        even_share = tokens * mixture.top_k / mixture.experts
        may_round_inputs = (
            FP8 in (gate_up.format, down.format) and even_share > 16 and self.dtype != "float32"
        )
        for_one_matmul = max(self.matmul_tolerance(matrix.format) for matrix in (gate_up, down))
        tolerance = 2 * FP8_TOLERANCE if may_round_inputs else 3 * for_one_matmul
        return ExpertsCase(ops, run, out, expected, tolerance, x, choices, experts)


def _shape(format: WeightFormat | str, rows: int, columns: int) -> MatrixShape:
    format = format_for(format)
    return MatrixShape(format, rows, len(format.stored_columns(range(columns))))
