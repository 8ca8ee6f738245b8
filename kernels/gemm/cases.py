"""Random matrices in every weight format, and the check cases of the embedding and the dense GEMM."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tp_engine.kernels.cases.case import DISTINCT_TOKENS, TOLERANCE, Case, Inputs, repeated
from tp_engine.kernels.gemm import reference
from tp_engine.kernels.gemm.interface import InputNorm
from tp_engine.kernels.gemm.planes import pack_codes, select_rows
from tp_engine.kernels.norm.cases import EPS
from tp_engine.kernels.ops import Matrix, torch_dtype
from tp_engine.kernels.runtime.gpu.workspace import FP8_GEMM_FORMATS
from tp_engine.kernels.sizes import MatrixShape
from tp_engine.quantization.formats import FORMATS, PUBLISHED_FORMATS, RARE_FORMATS, Plane, WeightFormat

INT16_TOLERANCE = 1e-3  # Where the CPU rounds activations to integers.
INT8_TOLERANCE = 0.01  # The reference rounds them too, but float32 may tip one into the next integer.
# A taller matrix repeats this many random rows, which bounds the cost of its reference. It is prime.
DISTINCT_ROWS = 1021
FEW_ROWS = 16  # With fewer, all of a token's outputs may be small by chance.
# One format for each kind of published file. The act-order one takes up to 256 columns.
GROUPED_FORMATS = PUBLISHED_FORMATS | {
    "awq": WeightFormat("int4", scales="float16", group=128, offsets="zeros"),
    "gptq-8": WeightFormat("int8", scales="bfloat16", group=64, offsets="zeros"),
    "act-order": WeightFormat("int4", scales="float16", group=64, offsets="zeros", indexed_groups=4),
}


def format_for(format: WeightFormat | str) -> WeightFormat:
    """Look a format up by name, or return it as it is."""
    return (FORMATS | GROUPED_FORMATS | RARE_FORMATS)[format] if isinstance(format, str) else format


def on_host(matrix: Matrix) -> Matrix:
    return replace(matrix.with_planes(Tensor.cpu), bias=None if matrix.bias is None else matrix.bias.cpu())


def as_held(plain: Matrix, packed: Matrix) -> Matrix:
    """Round an unpacked matrix as the back end did when it made this packed one, or this stack."""
    is_rewritten = (plain.format.codes, packed.format.codes) == ("fp8", "int8")
    return replace(plain, data=reference.fp8_through_int8(plain.data)) if is_rewritten else plain


def as_multiplied(x: Tensor, packed: Matrix, in_fp8: bool = False) -> Tensor:
    """Round inputs [tokens, columns] as the kernel rounds them for this packed matrix."""
    if in_fp8 and packed.format in FP8_GEMM_FORMATS:
        return reference.through_fp8(x, packed.format.group)
    rounding = packed.int8_rounding
    if rounding is None:
        return x
    if packed.order is None:
        return reference.through_int8(x, rounding)
    order = packed.order.flatten().long()  # The spans are of the sorted columns, where -1 is padding.
    rounded = reference.through_int8(torch.where(order >= 0, x[:, order], 0), rounding)
    return torch.zeros_like(x, dtype=torch.float64).index_copy_(1, order[order >= 0], rounded[:, order >= 0])


@dataclass(frozen=True)
class LinearCase(Case):
    """A GEMM case that keeps its arguments, from which a back end chooses an implementation."""

    x: Tensor
    matrix: Matrix
    product: Tensor  # Where the GEMM writes.
    activation: str | None
    call: Callable[[], None]  # The operation alone, for the timer.
    norm: InputNorm | None = None


class MatrixCases(Inputs):
    """Builds the embedding and GEMM cases. A format may be given by its name."""

    repacks = False  # Whether the matrices of GEMMs and experts go through `Ops.repack`.

    def plain_matrix(
        self, format: WeightFormat | str, rows: int, columns: int, bias: bool = False, is_gated: bool = False
    ) -> Matrix:
        """Return a random unpacked matrix on the device, whose outputs are of about unit size."""
        format = format_for(format)
        values = self.random(rows, columns)
        size = columns**-0.5
        if format.is_quantized:
            planes, spread = _codes(format, values)
            others = format.planes[len(planes) :]
            planes += [self._plane(format, plane, rows, columns, size / spread) for plane in others]
        else:
            planes = [(values * size).to(torch_dtype(format.codes))]
        return replace(Matrix.of(format, planes), bias=self.random(rows) if bias else None, is_gated=is_gated)

    def _plane(self, format: WeightFormat, plane: Plane, rows: int, columns: int, scale: float) -> Tensor:
        """Return a random plane other than the codes. A weight's scales multiply to about `scale`."""
        if plane.suffix == ".group_of":
            places = self.random(format.indexed_groups * format.group).argsort()[:columns]
            return (places // format.group).int()[None]
        values = self.random(rows, plane.width(columns))
        middle = 2 ** (format.bits - 1)
        if plane.suffix == ".zeros":
            values = (values * middle / 4).round().clamp(-middle, middle - 1)
        elif plane.dtype == "int8":
            values = (values * 32).clamp(-128, 127)
        elif plane.dtype == "uint8":
            values = (values * scale).abs().log2().round().clamp(min=-100) + 127
        elif plane.suffix == ".block_scales":
            values = values * scale / 32
        elif plane.suffix == ".block_mins":
            values = values * scale * middle / 32
        elif plane.suffix == ".mins":
            values = values * scale * middle
        elif not format.group or plane.suffix == ".row_scales":
            values = (values.abs() + 0.5) * scale
        elif not format.has_row_scales:
            values = values * scale
        return values.to(torch_dtype(plane.dtype))

    def matrix(
        self, format: WeightFormat | str, rows: int, columns: int, bias: bool = False, is_gated: bool = False
    ) -> tuple[Matrix, Matrix]:
        """Return a random unpacked matrix and its packed form."""
        plain = self.plain_matrix(format, rows, columns, bias, is_gated)
        packed = self.ops.pack(on_host(plain))
        return as_held(plain, packed), packed

    def matmul_tolerance(self, format: WeightFormat) -> float:
        if format in FP8_GEMM_FORMATS and self.ops.device.type == "cuda" and self.dtype == "float16":
            return TOLERANCE["bfloat16"]  # Hopper's fp8 tensor cores keep only about 14 bits of a sum.
        if self.model_dtype == self.dtype or format.codes == "float32":
            return self.tolerance
        return INT8_TOLERANCE if format.is_quantized else INT16_TOLERANCE

    def matmul_inputs(self, tokens: int, columns: int, format: WeightFormat) -> Tensor:
        """Return activations for a matrix of this format, which repeat after DISTINCT_TOKENS.

        A back end may round the inputs of fp8 weights to fp8. So these are rounded beforehand, as it would
        round them. The reference then reads what the kernel does, and the 16-bit tolerance applies.
        """
        distinct = self.random(min(tokens, DISTINCT_TOKENS), columns)
        if format in FP8_GEMM_FORMATS and self.model_dtype == self.dtype:  # They would tie in a CPU's int8.
            distinct = reference.through_fp8(distinct, format.group)
        return self.blank(tokens, columns).copy_(repeated(distinct.to(torch_dtype(self.dtype)), tokens))

    def embed(self, format: WeightFormat | str, tokens: int, rows: int, width: int) -> Case:
        """Build an embedding case, whose last two ids lie just outside the shard."""
        ops = self.start(tokens=tokens, vocab=rows)
        first_id = 100
        plain, packed = self.matrix(format, rows, len(format_for(format).stored_columns(range(width))))
        scattered = [(99 + token * 7) % (rows + 2) + first_id - 1 for token in range(tokens - 2)]
        ids = self.integers([*scattered, first_id - 1, first_id + rows])
        out = self.blank(tokens, width)
        run = partial(ops.embed, ids, packed, first_id, 1.5, out)
        expected = reference.embed(ids, plain, first_id, 1.5)[:, :width]
        may_round_table = self.model_dtype != self.dtype and not plain.format.is_quantized
        may_round_table |= plain.format.codes != packed.format.codes  # Its scales are now float16.
        return Case(ops, run, out, lambda: expected, INT16_TOLERANCE if may_round_table else self.tolerance)

    def linear(
        self,
        format: WeightFormat | str,
        tokens: int,
        rows: int,
        columns: int,
        activation: str | None = None,
        bias: bool = False,
        logits: bool = False,
    ) -> LinearCase:
        format = format_for(format)
        is_gated = activation is not None
        ops = self.start(
            tokens=tokens,
            logit_rows=tokens,
            matrices=frozenset({MatrixShape(format, rows, columns)}),
            gated_rows=rows if is_gated else 0,
        )
        description = (format, rows, columns, bias, is_gated)

        def matrices() -> tuple[Matrix, Matrix]:
            plain, packed = self._repeating_matrix(*description)
            return plain, ops.repack(packed)[0] if self.repacks else packed

        plain, packed = self.weights_for((description, self.repacks), matrices)
        x = self.matmul_inputs(tokens, columns, format)
        tolerance = self.matmul_tolerance(format)
        if activation is None:
            out = self.blank(tokens, rows, "float32" if logits else None)
            run = partial(ops.linear, x, packed, out)
            distinct = partial(reference.linear, matrix=plain)
        else:
            out = self.blank(tokens, rows // 2)
            run = partial(ops.gated_linear, x, packed, activation, out)
            distinct = partial(reference.gated_linear, matrix=plain, activation=activation)
            tolerance *= 2

        def expected() -> Tensor:
            return repeated(distinct(as_multiplied(x[:DISTINCT_TOKENS], packed)).T, out.shape[1]).T

        case = LinearCase(
            ops, run, out, expected, tolerance, x, packed, out, activation, run, repeats_to=tokens
        )
        if rows < FEW_ROWS:
            return replace(case, min_size=float(reference.weights(plain).square().sum(dim=1).mean().sqrt()))
        return case

    def after_norm(
        self,
        shape: MatrixShape,
        tokens: int,
        hidden: int,
        activation: str | None = None,
        bias: bool = False,
        logits: bool = False,
        down: MatrixShape | None = None,
    ) -> LinearCase:
        """Build a case of `FusedOps.norm_linear`, or of `FusedOps.mlp` if there is a `down` projection.

        It must give what the back end's separate operations do, which have cases of their own. A float64
        reference would round some inputs to another fp8 number. A row of `out` holds the result, the normed
        token and the residual.
        """
        is_gated = activation is not None
        shapes = frozenset(filter(None, (shape, down)))
        ops = self.start(tokens=tokens, logit_rows=tokens, matrices=shapes, gated_rows=shape.rows * is_gated)
        fused = ops.fused
        assert fused is not None

        def matrices() -> tuple[Matrix, Matrix | None]:
            first = self._repeating_matrix(*shape, bias, is_gated)[1]
            return first, self._repeating_matrix(*down, bias, False)[1] if down else None

        matrix, second = self.weights_for((shape, down, bias, is_gated), matrices)
        first_residual = self.random(tokens, hidden)
        residual = self.blank(tokens, hidden)
        norm = InputNorm(self.activations(tokens, hidden), self.put(self.random(hidden)), EPS, residual)
        x = self.blank(tokens, shape.columns)
        product = self.blank(
            tokens, shape.rows // 2 if is_gated else shape.rows, "float32" if logits else None
        )
        result = self.blank(tokens, down.rows) if down else product
        call = partial(fused.norm_linear, norm, x, matrix, product, activation)
        if activation and second:
            call = partial(fused.mlp, norm, x, matrix, activation, product, second, result)

        def separately() -> None:
            ops.norm(norm.update, norm.weight, norm.eps, x[:, :hidden], residual)
            if activation:
                ops.gated_linear(x, matrix, activation, product)
            else:
                ops.linear(x, matrix, product)
            if second:
                ops.linear(product, second, result)

        def outputs_of(operations: Callable[[], None]) -> Tensor:
            residual.copy_(first_residual)
            x.zero_()[:, :hidden] = torch.nan
            product.fill_(torch.nan)
            result.fill_(torch.nan)
            operations()
            return torch.cat([it.double() for it in (result, x, residual)], dim=1)

        out = self.blank(tokens, result.shape[1] + shape.columns + hidden, "float32")

        def run() -> None:
            out.copy_(outputs_of(call))

        tolerance = self.matmul_tolerance(shape.format)
        expected = partial(outputs_of, separately)
        return LinearCase(ops, run, out, expected, tolerance, x, matrix, product, activation, call, norm)

    def _repeating_matrix(
        self, format: WeightFormat, rows: int, columns: int, bias: bool, is_gated: bool
    ) -> tuple[Matrix, Matrix]:
        """Return an unpacked matrix of distinct rows, and a packed one that repeats them up to `rows`."""
        halves = 2 if is_gated else 1  # The gates repeat, and so do the ups.
        distinct = min(rows // halves, DISTINCT_ROWS)
        plain = self.plain_matrix(format, halves * distinct, columns, bias, is_gated)
        sources = torch.cat(
            [torch.arange(rows // halves) % distinct + half * distinct for half in range(halves)]
        )
        packed = self.ops.pack(select_rows(on_host(plain), sources))
        return as_held(plain, packed), packed


def _codes(format: WeightFormat, values: Tensor) -> tuple[list[Tensor], float]:
    """Turn standard normal values into planes of codes that cover their range. Also return their spread."""
    if format.bits == 8:
        return [(values * 40).clamp(-128, 127).to(torch_dtype(format.codes))], 40
    middle = 2 ** (format.bits - 1)
    stored = (values * middle / 2 + middle).round().clamp(0, 2 * middle - 1).to(torch.uint8)
    planes = pack_codes(stored, format)
    if format.table and format.codes != "e2m1":
        return planes, max(format.table.values) / 2
    return planes, middle / 2
