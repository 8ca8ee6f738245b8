"""A kernel check case, which pairs one call with its reference result, and the seeded inputs of cases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp_engine.kernels.ops import Ops, torch_dtype
from tp_engine.kernels.sizes import Extents

# The error allowed in each type, as a share of a row's largest value.
TOLERANCE = {"float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}
MARGIN = 16  # Columns of NaN beside each activation, which a stray read or write would show.
# The limit on the RMS error of all the outputs, as a share of their own RMS. Rounding stays well under this
# in any type, and it catches an error that is too even to stand out against a row's largest value.
MAX_OVERALL_ERROR = 0.02
# A large step repeats this many random tokens, so that its reference costs no more than a small step's.
# The number is prime, so no tile size or split lines up with it.
DISTINCT_TOKENS = 251

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    """One call of a back end, and what it should leave in `out`. It may be run any number of times."""

    ops: Ops
    run: Callable[[], None]
    out: Tensor
    expected: Callable[[], Tensor]  # The first rows of `out`; any others are padding.
    tolerance: float
    _: KW_ONLY
    repeats_to: int = 0  # If this is more rows than `expected` has, those repeat in turn up to it.
    # Errors are measured against at least this size, for rows so short that all their values can be near 0.
    min_size: float = 1e-30
    max_overall_error: float = MAX_OVERALL_ERROR

    def error(self) -> float:
        """Run the call, and measure it. The result is within `tolerance` if the call was right."""
        self.run()
        return self.measure()[0]

    def measure(self) -> tuple[float, Tensor]:
        """Return the error of the last run, and the rows of `out` that count. NaN is an infinite error.

        It is the worst row's largest error, as a share of that row's largest value. Two errors of all the
        rows together count too, each scaled so that it reaches `tolerance` at its own limit: their root mean
        square, and the factor by which they are too large or too small on average.
        """
        expected = self.expected()
        rows = self.out[: max(len(expected), self.repeats_to)]
        sizes = expected.abs().amax(dim=-1).clamp(min=self.min_size)
        typical_size = expected.square().mean().sqrt().clamp(min=self.min_size)
        errors = []
        for part in rows.split_with_sizes(_periods(len(rows), len(expected))):
            differences = part.double() - expected[: len(part)]
            errors.append((differences.abs().amax(dim=-1) / sizes[: len(part)]).max())
            overall = (differences.square().sum() / expected.numel()).sqrt() / typical_size
            errors.append(overall * (self.tolerance / self.max_overall_error))
            gain = (differences * expected[: len(part)]).sum() / expected.numel() / typical_size**2
            errors.append(gain.abs() * (self.tolerance / MAX_OVERALL_ERROR))
        worst = float(torch.stack(errors).max())
        return math.inf if math.isnan(worst) else worst, rows


def _periods(total: int, period: int) -> list[int]:
    return [min(period, total - start) for start in range(0, total, period)]


def repeated(rows: Tensor, count: int) -> Tensor:
    """Repeat these rows cyclically, up to `count` rows."""
    return rows[torch.arange(count, device=rows.device) % len(rows)]


class Inputs:
    """Makes tensors for one back end and activation type. Each family of cases builds on it."""

    def __init__(
        self,
        make_ops: Callable[[Extents], Ops],
        dtype: str,
        model_dtype: str = "",
        *,
        seed: int = 0,
        margin: int = MARGIN,
    ) -> None:
        """`dtype` is the activations' type, and `model_dtype` is the model's if that differs.

        It does on a CPU, where a 16-bit model has float32 activations that its GEMMs round to integers.

        With a `margin` of 0, activations are contiguous, as most of a model's are. Only then is torch's fp8
        GEMM used.
        """
        self.make_ops = make_ops
        self.dtype = dtype
        self.model_dtype = model_dtype or dtype
        self.seed = seed
        self.margin = margin
        self.tolerance = TOLERANCE[dtype]
        self._last_weights: tuple[object, Any] | None = None

    def start(self, **extents: Any) -> Ops:
        """Begin a case, on a back end sized for it alone."""
        smallest = Extents(
            tokens=1,
            sequences=1,
            context=1,
            heads=1,
            kv_heads=1,
            head_dim=2,
            vocab=1,
            logit_rows=1,
            dtype=self.dtype,
            matrices=frozenset(),
            may_round_inputs=self.model_dtype != self.dtype,
        )
        self.ops = self.make_ops(replace(smallest, **extents))
        self.generator = torch.Generator(self.ops.device).manual_seed(2 * self.seed)
        return self.ops

    def weights_for(self, description: object, make: Callable[[], T]) -> T:
        """Make a case's weights, unless the case before had the same description and the same back end.

        At a real model's sizes they cost far more than the calls that read them.
        """
        key = (self.ops, description)
        if self._last_weights is None or self._last_weights[0] != key:
            self._last_weights = None  # The old ones give up their memory first.
            self._last_weights = key, make()
        self.generator.manual_seed(2 * self.seed + 1)  # What follows is the same either way.
        weights: T = self._last_weights[1]
        return weights

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.ops.device)

    def put(self, values: Tensor) -> Tensor:
        """Copy a tensor into the back end's memory."""
        return self.ops.empty(tuple(values.shape), values.dtype).copy_(values)

    def integers(self, values: Sequence[int]) -> Tensor:
        return self.put(torch.tensor(values, dtype=torch.int32))

    def blank(self, rows: int, columns: int, dtype: str | None = None) -> Tensor:
        """Return an activation buffer filled with NaN, with the margin beside each row."""
        whole = self.ops.empty((rows, columns + self.margin), torch_dtype(dtype or self.dtype))
        return whole.fill_(math.nan)[:, :columns]

    def activations(self, rows: int, columns: int) -> Tensor:
        return self.blank(rows, columns).copy_(self.random(rows, columns))

    def in_place(self, call: Callable[[], None], out: Tensor, expected: Tensor) -> Case:
        """Build the case of a call that also reads `out`, which is therefore restored before each run."""
        before = out.clone()

        def run() -> None:
            out.copy_(before)
            call()

        return Case(self.ops, run, out, lambda: expected, self.tolerance)
