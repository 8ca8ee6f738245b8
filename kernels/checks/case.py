"""A case, and the seeded tensors that cases are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tp_engine.kernels.ops import Ops, torch_dtype
from tp_engine.kernels.sizes import Extents

TOLERANCE = {"float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}  # Of a row's largest value.
MARGIN = 16  # Columns of NaN beside each activation, which a stray read or write would show.


@dataclass(frozen=True)
class Case:
    """One call of a back end, and what it should leave in `out`. It may be run any number of times."""

    ops: Ops
    run: Callable[[], None]
    out: Tensor
    expected: Callable[[], Tensor]  # The first rows of `out`; any others are padding.
    tolerance: float

    def error(self) -> float:
        """The worst row's largest error, as a share of its largest value. NaN counts as infinite."""
        self.run()
        expected = self.expected()
        errors = (self.out[: len(expected)].double() - expected).abs().amax(dim=-1)
        worst = float((errors / expected.abs().amax(dim=-1).clamp(min=1e-30)).max())
        return math.inf if math.isnan(worst) else worst


class Inputs:
    """Makes tensors for one back end and activation type. Each family of cases builds on it."""

    def __init__(self, make_ops: Callable[[Extents], Ops], dtype: str, model_dtype: str = "") -> None:
        """The CPU's activations are float32 in a 16-bit model too, whose matmuls round them to integers."""
        self.make_ops = make_ops
        self.dtype = dtype
        self.model_dtype = model_dtype or dtype
        self.tolerance = TOLERANCE[dtype]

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
        self.generator = torch.Generator(self.ops.device).manual_seed(0)
        return self.ops

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.ops.device)

    def put(self, values: Tensor) -> Tensor:
        return self.ops.empty(tuple(values.shape), values.dtype).copy_(values)

    def integers(self, values: Sequence[int]) -> Tensor:
        return self.put(torch.tensor(values, dtype=torch.int32))

    def blank(self, rows: int, columns: int, dtype: str | None = None) -> Tensor:
        whole = self.ops.empty((rows, columns + MARGIN), torch_dtype(dtype or self.dtype))
        return whole.fill_(math.nan)[:, :columns]

    def activations(self, rows: int, columns: int) -> Tensor:
        return self.blank(rows, columns).copy_(self.random(rows, columns))

    def in_place(self, call: Callable[[], None], out: Tensor, expected: Tensor) -> Case:
        """The case of a call that reads `out` too, and so needs it put back before each run."""
        before = out.clone()

        def run() -> None:
            out.copy_(before)
            call()

        return Case(self.ops, run, out, lambda: expected, self.tolerance)
