"""Test cases for MoE routing and for the expert GEMMs."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from tp_engine.declarations.routing import Routing
from tp_engine.kernels.cases.case import DISTINCT_TOKENS, TOLERANCE, Case, repeated
from tp_engine.kernels.gemm.cases import MatrixCases, as_held, as_multiplied, format_for, on_host
from tp_engine.kernels.gemm.planes import of_stack
from tp_engine.kernels.gemm.reference import linear
from tp_engine.kernels.moe import reference
from tp_engine.kernels.moe.interface import RELU_SQUARED
from tp_engine.kernels.ops import Experts, Matrix, Ops, Router, TopK
from tp_engine.kernels.runtime.gpu.workspace import FP8_GEMM_FORMATS
from tp_engine.kernels.sizes import MatrixShape, MoEShape
from tp_engine.quantization.formats import WeightFormat

# Two independent roundings to fp8 differ by this much overall. Such errors are as often up as down,
# so a wrong scale still shows in the average.
TIPPED_FP8_ERROR = 0.04
HELD_ALONE = 2  # The most matrices in the stack of a `routed_linear` case.


@dataclass(frozen=True)
class Mixture:
    """The shape and options of one rank's shard of an MoE layer in a test case.

    Each matrix is padded with as many columns as its format needs.
    """

    format: WeightFormat | str
    experts: int = 5
    top_k: int = 2
    hidden: int = 64
    width: int = 40
    # The local experts, in the order of the stacks. The default is all of them.
    held: tuple[int, ...] | None = None
    down_format: WeightFormat | str | None = None  # The default is the gate-up projection's format.
    activation: str | None = "silu"
    limit: float = 0.0
    bias: bool = False
    # When ranks all-reduce their outputs, only the first one has the down projection's bias.
    has_down_bias: bool = True
    outputs: int | None = None  # The rows of `down`, which in LoRA are not `hidden`.
    first_column: int = 0
    # If set, only this many experts differ and the others repeat them, which bounds the reference's cost.
    distinct: int | None = None

    @property
    def is_gated(self) -> bool:
        return self.activation not in (None, RELU_SQUARED)

    @property
    def shapes(self) -> tuple[MatrixShape, MatrixShape]:
        """The shapes of one expert's two matrices."""
        gate_up = _shape(self.format, 2 * self.width if self.is_gated else self.width, self.hidden)
        down_format = self.down_format or self.format
        return gate_up, _shape(down_format, self.outputs or self.hidden, self.first_column + self.width)


@runtime_checkable
class RoundsExperts(Protocol):
    """A back end that may round an MoE's activations to fp8."""

    def rounds_experts_to_fp8(self, x: Tensor, experts: Experts) -> bool: ...


@dataclass(frozen=True)
class MoECase(Case):
    """An MoE case that also exposes the arguments of its call, for tests that change them."""

    x: Tensor
    choices: TopK
    experts: Experts
    is_in_fp8: bool  # Whether the back end rounds the activations of this call to fp8.


class MoECases(MatrixCases):
    """Builds MoE cases: routers, and stacks of random experts."""

    def blank_choices(self, tokens: int, top_k: int) -> TopK:
        """Return a `TopK` whose ids are -1 and whose weights are NaN, so that unwritten entries show."""
        return TopK(
            ids=self.put(torch.full((tokens, top_k), -1, dtype=torch.int32)),
            weights=self.put(torch.full((tokens, top_k), torch.nan)),
        )

    def route(
        self,
        tokens: int,
        experts: int,
        rule: Routing,
        choice_bias: bool = False,
        expert_scales: bool = False,
        hashed: bool = False,
    ) -> Case:
        """Return a routing case.

        A row of its `out` holds the top-k weights, and then the top-k ids divided by the number of experts.
        """
        ops = self.start(tokens=tokens)
        router = Router(
            rule,
            choice_bias=self.put(self.random(experts) / 4) if choice_bias else None,
            expert_scales=self.put(self.random(experts).abs() + 0.5) if expert_scales else None,
        )
        # Near a tie, float32 may rightly choose another expert than float64, so keep the rows of logits with
        # the widest margins.
        drawn = self.random(2 * tokens + 8, experts) * 2
        _, margins = reference.route_with_margins(drawn, router)
        logits = self.blank(tokens, experts, "float32").copy_(drawn[margins.topk(tokens).indices])
        if hashed:  # Some rows of the table name an expert twice.
            table = (self.random(2 * tokens, rule.top_k).abs() * 997).floor() % experts
            router = replace(
                router, token_experts=self.put(table), token_ids=self.integers(range(0, 2 * tokens, 2))
            )
        choices = self.blank_choices(tokens, rule.top_k)
        sequence_of = self.integers([0] * tokens)
        out = self.blank(tokens, 2 * rule.top_k, "float32")

        def side_by_side(choices: TopK) -> Tensor:
            return torch.cat([choices.weights, choices.ids / experts], dim=1)

        def run() -> None:
            ops.route(logits, router, choices, sequence_of)
            out.copy_(side_by_side(choices))

        return Case(ops, run, out, lambda: side_by_side(reference.route(logits, router)), 1e-5)

    def experts(self, mixture: Mixture, tokens: int, accumulate: bool = False, padding: int = 0) -> MoECase:
        """Return a case that runs the experts on randomly routed tokens.

        After them come `padding` tokens of NaN, which must not reach any other row.
        """
        held = mixture.held or tuple(range(mixture.experts))
        gate_up, down = mixture.shapes
        shape = MoEShape(mixture.experts, len(held), mixture.top_k, gate_up, down)
        rows = tokens + padding
        ops = self.start(tokens=rows, experts=frozenset({shape}))
        plain, experts = self.weights_for(
            (mixture, self.repacks), partial(self._stacks, mixture, held, shape)
        )

        distinct = min(tokens, DISTINCT_TOKENS)
        x = self.matmul_inputs(rows, gate_up.columns, gate_up.format)
        x[tokens:] = torch.nan
        ranks = self.random(distinct, mixture.experts)
        ranks[0, held[-1]] = -torch.inf  # So even a lone token meets an expert that this rank holds.
        choices = TopK(
            ids=self.put(repeated(ranks.argsort()[:, : mixture.top_k].int(), rows)),
            weights=self.put(repeated(self.random(distinct, mixture.top_k).softmax(dim=1), rows)),
        )
        if isinstance(ops, RoundsExperts):  # On this back end, padding may also have no experts.
            choices.ids[tokens + 1 :] = -1
        out = self.blank(rows, down.rows)
        before = repeated(self.activations(distinct, down.rows), rows) if accumulate else None
        is_in_fp8 = _is_in_fp8(ops, x, experts)
        rounds_gated_values = is_in_fp8 and down.format in FP8_GEMM_FORMATS

        def run() -> None:
            if before is not None:
                out.copy_(before)
            ops.experts(x, choices, experts, out, accumulate)

        def expected() -> Tensor:
            local_ids = experts.expert_map[choices.ids[:distinct].long()]  # [distinct, top_k]
            total = torch.zeros(distinct, down.rows, dtype=torch.float64, device=x.device)
            for index, (first, second) in enumerate(plain):
                is_chosen = (local_ids >= 0) & (local_ids % len(plain) == index)
                weights = (choices.weights[:distinct].double() * is_chosen).sum(dim=1, keepdim=True)
                inputs = as_multiplied(x[:distinct], of_stack(experts.gate_up, index), is_in_fp8)
                rounds = partial(_stored_and_multiplied, x.dtype, of_stack(experts.down, index), is_in_fp8)
                total += weights * reference.expert(
                    inputs, first, second, mixture.activation, mixture.limit, mixture.first_column, rounds
                )
            return total if before is None else total + before[:distinct]

        for_one_matmul = max(self.matmul_tolerance(matrix.format) for matrix in (gate_up, down))
        arguments = (x, choices, experts, is_in_fp8)
        case = MoECase(ops, run, out, expected, 3 * for_one_matmul, *arguments, repeats_to=tokens)
        if rounds_gated_values:  # A sum's last bits can tip a gated value into the next fp8 number.
            return replace(case, tolerance=3 * TOLERANCE["bfloat16"], max_overall_error=TIPPED_FP8_ERROR)
        return case

    def routed_linear(
        self, shape: MatrixShape, experts: int, tokens: int, bias: bool = False, logits: bool = False
    ) -> Case:
        """Return a case of one grouped GEMM. The stack lacks expert 0, whose tokens keep their outputs."""
        held = min(experts - 1, HELD_ALONE)
        ops = self.start(tokens=tokens, experts=frozenset({MoEShape(experts, held, 1, shape, shape)}))

        def make_stack() -> tuple[list[Matrix], Matrix]:
            plain = [self.plain_matrix(*shape, bias=bias) for _ in range(held)]
            stack = ops.pack_stack(map(on_host, plain), held)
            return [as_held(matrix, stack) for matrix in plain], stack

        plain, stack = self.weights_for((shape, held, bias), make_stack)
        expert_map = self.integers([expert - 1 if expert <= held else -1 for expert in range(experts)])
        distinct = min(tokens, DISTINCT_TOKENS)
        chosen = [(token + 1) % (held + 1) for token in range(distinct)]
        ids = self.put(repeated(torch.tensor(chosen, dtype=torch.int32)[:, None], tokens))
        x = self.matmul_inputs(tokens, shape.columns, shape.format)
        out = self.blank(tokens, shape.rows, "float32" if logits else None)
        before = repeated(self.activations(distinct, shape.rows), tokens)

        def run() -> None:
            out.copy_(before)
            ops.routed_linear(x, ids, stack, expert_map, out)

        def expected() -> Tensor:
            result = before[:distinct].double()
            for index, matrix in enumerate(plain):
                product = linear(as_multiplied(x[:distinct], of_stack(stack, index)), matrix)
                result = torch.where(ids[:distinct] == index + 1, product, result)
            return result

        return Case(ops, run, out, expected, self.matmul_tolerance(shape.format), repeats_to=tokens)

    def _stacks(
        self, mixture: Mixture, held: tuple[int, ...], shape: MoEShape
    ) -> tuple[list[tuple[Matrix, Matrix]], Experts]:
        """Return the unpacked matrices of each distinct expert, and the packed stacks that cycle through
        them.
        """
        plain = [
            (
                self.plain_matrix(*shape.gate_up, bias=mixture.bias, is_gated=mixture.is_gated),
                self.plain_matrix(*shape.down, bias=mixture.bias and mixture.has_down_bias),
            )
            for _ in held[: mixture.distinct]
        ]

        def stack_of(matrices: list[Matrix]) -> Matrix:
            return self.ops.pack_stack(islice(cycle(map(on_host, matrices)), len(held)), len(held))

        local_ids = [held.index(expert) if expert in held else -1 for expert in range(mixture.experts)]
        stacks = [stack_of([matrices[index] for matrices in plain]) for index in range(2)]
        gate_up, down = self.ops.repack(*stacks) if self.repacks else stacks
        experts = Experts(
            gate_up=gate_up,
            down=down,
            expert_map=self.integers(local_ids),
            activation=mixture.activation,
            limit=mixture.limit,
            first_column=mixture.first_column,
        )
        return [(as_held(first, gate_up), as_held(second, down)) for first, second in plain], experts


def _stored_and_multiplied(dtype: torch.dtype, down: Matrix, in_fp8: bool, gated: Tensor) -> Tensor:
    """Between an expert's two GEMMs, its gated values are stored in the activations' type."""
    return as_multiplied(gated.to(dtype), down, in_fp8)


def _is_in_fp8(ops: Ops, x: Tensor, experts: Experts) -> bool:
    return isinstance(ops, RoundsExperts) and ops.rounds_experts_to_fp8(x, experts)


def _shape(format: WeightFormat | str, rows: int, columns: int) -> MatrixShape:
    format = format_for(format)
    return MatrixShape(format, rows, len(format.stored_columns(range(columns))))
