"""Chooses and runs an implementation for each dense GEMM on a GPU: a Triton kernel, cuBLAS or torch's fp8."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels import implementations
from tp_engine.kernels.gemm.gpu import humming
from tp_engine.kernels.gemm.gpu.embed import dequantize
from tp_engine.kernels.gemm.gpu.epilogue import Activation, epilogue
from tp_engine.kernels.gemm.gpu.folded_norm import SQUARES_STRIDE, ResidualAdd, RmsScale
from tp_engine.kernels.gemm.gpu.formats import suits_fp8_instructions
from tp_engine.kernels.gemm.gpu.gather_inputs import gather_inputs
from tp_engine.kernels.gemm.gpu.gemv import MAX_NORMED_COLUMNS, gemv, norm_gemv
from tp_engine.kernels.gemm.gpu.matmul import SplitRoom, choose_tile, matmul, matmul_pair
from tp_engine.kernels.gemm.gpu.quantize import Fp8Inputs, Gating, quantize
from tp_engine.kernels.gemm.gpu.vendor import cublas, is_plain, scaled_mm, suits_scaled_mm
from tp_engine.kernels.gemm.interface import GemmOperands, InputNorm
from tp_engine.kernels.implementations import Implementation, Selection
from tp_engine.kernels.norm.gpu import norm
from tp_engine.kernels.ops import Matrix, torch_dtype
from tp_engine.kernels.runtime.gpu.host import cdiv, next_power_of_2
from tp_engine.kernels.runtime.gpu.row_tiles import rows_of
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import HOPPER, IS_INTERPRETED, Fusion, Target
from tp_engine.kernels.runtime.gpu.workspace import (
    ALIGNMENT,
    BLOCK_TOKEN_UNIT,
    FOLDED_NORM_DTYPES,
    MIN_FP8_TOKENS,
    SMALL_BATCH,
    fp8_token_bytes,
)

SLICE_UNIT = 128  # Slices are cut at multiples of this many rows, which keeps each of them aligned.
TORCH_FP8 = (implementations.SCALED_MM, implementations.BLOCK_SCALED_MM)
TRITON_FP8 = (implementations.FP8_GEMM, implementations.BLOCK_FP8_GEMM)


class Gemm(NamedTuple):
    """One GEMM call: out [tokens, rows] = x [tokens, columns] @ matrix.T, with any gated activation."""

    x: Tensor
    matrix: Matrix
    out: Tensor
    activation: Activation | None = None
    # Work that has yet to produce x. It is launched alone, unless the implementation fuses it.
    prologue: InputNorm | Gating | None = None

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def has_plain_weights(self) -> bool:
        """Whether the weights are in the activations' type, so that cuBLAS can read them as they are."""
        return self.matrix.data.dtype == self.x.dtype

    @property
    def suits_norm_gemv(self) -> bool:
        """Whether the GEMV could apply this call's norm itself."""
        is_narrow = self.matrix.columns <= MAX_NORMED_COLUMNS
        return (
            self.tokens == 1
            and isinstance(self.prologue, InputNorm)
            and self.matrix.order is None
            and is_narrow
        )

    @property
    def description(self) -> str:
        """The call's key in `Selection.fastest`. Calls with the same key are timed as one."""
        matrix = self.matrix
        kind = (
            "gated" if self.activation else "float32 results" if self.out.dtype != self.x.dtype else "plain"
        )
        if self.suits_norm_gemv:
            kind += " after a norm"
        weights = f"{matrix.format.codes} in groups of {matrix.format.group or matrix.columns}"
        return f"{matrix.rows} x {matrix.columns}, {weights}, {kind}, {next_power_of_2(self.tokens)} tokens"


class NormedGemms(NamedTuple):
    """One call of `FusedOps.across_norm`: a projection, a residual add and RMSNorm, and the GEMMs after."""

    projection: Gemm
    norm: InputNorm
    linears: list[Gemm]

    @staticmethod
    def of(norm: InputNorm, linears: Sequence[GemmOperands], activation: str | None) -> "NormedGemms":
        assert norm.projection is not None
        gemms = [Gemm(*it, Activation(activation) if activation else None) for it in linears]
        return NormedGemms(Gemm(*norm.projection), norm._replace(projection=None), gemms)

    @property
    def description(self) -> str:
        """The call's key in `Selection.fastest`."""
        return "; ".join([self.projection.description, "RMSNorm", *(it.description for it in self.linears)])


@dataclass(frozen=True)
class Linear:
    """Runs the dense GEMMs of one device, in scratch buffers that it shares with other kernels.

    It is also the Triton back end's `FusedOps`.
    """

    target: Target
    selection: Selection
    scratch: Tensor  # uint8
    counters: Tensor  # Split-K's atomic counters. See runtime/gpu/arrivals.py.
    gate_up: Tensor  # [tokens, rows]: a library's product with a gated matrix, before the activation
    gathered: Tensor  # [tokens, columns]: the permuted inputs of an act-order matrix

    def multiply(self, gemm: Gemm) -> None:
        """Run a call on the first of its candidates."""
        implementation = self.candidates(gemm)[0]
        if isinstance(gemm.prologue, InputNorm) and not self._fuses_prologue(implementation):
            update, weight, eps, residual, _ = gemm.prologue
            norm(self.target, update, weight, eps, gemm.x[:, : update.shape[1]], residual)
            gemm = gemm._replace(prologue=None)
        if gemm.matrix.order is not None:
            gathered = self.gathered[: gemm.tokens, : gemm.matrix.columns]
            gather_inputs(self.target, gemm.x, gemm.matrix.order, gathered)
            gemm = gemm._replace(x=gathered)
        RUNNERS[implementation](self, gemm)

    def norm_linear(
        self, norm: InputNorm, x: Tensor, matrix: Matrix, out: Tensor, activation: str | None = None
    ) -> None:
        self.multiply(Gemm(x, matrix, out, Activation(activation) if activation else None, norm))

    def mlp(
        self,
        norm: InputNorm | None,
        x: Tensor,
        gate_up: Matrix,
        activation: str,
        gated: Tensor,
        down: Matrix,
        out: Tensor,
    ) -> None:
        """Run both GEMMs. If a library runs the first, the second one's quantizer applies the activation."""
        first = Gemm(x, gate_up, gated, Activation(activation), norm)
        second = Gemm(gated, down, out)
        if self.candidates(first)[0] in TORCH_FP8 and self._fuses_prologue(self.candidates(second)[0]):
            assert first.activation is not None
            product = self._product(first)
            self.run_scaled_mm(first._replace(out=product, activation=None))
            self.multiply(second._replace(prologue=Gating(product, first.activation)))
        else:
            self.multiply(first)
            self.multiply(second)

    def may_fold_norm(self, tokens: int, matrix: Matrix) -> bool:
        """Whether the Triton GEMM can do half of a norm in its epilogue.

        A single token's GEMV applies the whole norm, and so does the quantizer of fp8 inputs.
        """
        dtype = self.gate_up.dtype
        return (
            1 < tokens <= SMALL_BATCH
            and dtype in map(torch_dtype, FOLDED_NORM_DTYPES)
            and self.selection.allows(implementations.FOLDED_NORM)
            and self.selection.allows(implementations.SPLIT_K_GEMM)
            and not self._rounds_to_fp8(tokens, matrix, dtype)
            and not isinstance(matrix, humming.HummingMatrix)
            and matrix.order is None
        )

    def across_norm(
        self, norm: InputNorm, linears: Sequence[GemmOperands], activation: str | None = None
    ) -> None:
        call = NormedGemms.of(norm, linears, activation)
        if self.candidates_across_norm(call)[0] is implementations.FOLDED_NORM:
            self.run_folded_norm(call)
            return
        first, *others = call.linears
        for gemm in (call.projection, first._replace(prologue=call.norm), *others):
            self.multiply(gemm)

    def candidates_across_norm(self, call: NormedGemms) -> list[Implementation]:
        """Return the ways to run a call, best first. With a separate norm, each GEMM takes its own best."""
        if not all(self.may_fold_norm(it.tokens, it.matrix) for it in (call.projection, *call.linears)):
            return [implementations.SEPARATE_NORM]
        found = filter(self.selection.allows, (implementations.FOLDED_NORM, implementations.SEPARATE_NORM))
        return self._fastest_first(list(found), call)

    def _fastest_first(self, found: list[Implementation], call: Gemm | NormedGemms) -> list[Implementation]:
        if self.selection.fastest:
            fastest = self.selection.fastest.get(call.description)
            found.sort(key=lambda it: it.name != fastest)
        return found

    def _rounds_to_fp8(self, tokens: int, matrix: Matrix, dtype: torch.dtype) -> bool:
        return tokens >= MIN_FP8_TOKENS and suits_fp8_instructions(self.target, matrix, dtype)

    def _fuses_prologue(self, implementation: Implementation) -> bool:
        if implementation in (*TORCH_FP8, *TRITON_FP8):
            return self.selection.allows(implementations.FUSED_QUANTIZATION)
        return implementation is implementations.NORM_GEMV

    def _product(self, gemm: Gemm) -> Tensor:
        """Return the contiguous [tokens, rows] where a library leaves its product with a gated matrix."""
        return self.gate_up.view(-1)[: gemm.tokens * gemm.matrix.rows].view(gemm.tokens, -1)

    def candidates(self, gemm: Gemm) -> list[Implementation]:
        """Return the implementations that support a call and have not been rejected, best first.

        They all round the activations alike. Whether to use fp8 is a policy, and never the timer's choice.
        """
        if isinstance(gemm.matrix, humming.HummingMatrix):
            return [implementations.HUMMING]
        allows = self.selection.allows
        found = list(filter(allows, self._with_fp8_inputs(gemm)))
        found = found or list(filter(allows, self._with_exact_inputs(gemm)))
        return self._fastest_first(found or [implementations.UNSPLIT_GEMM], gemm)

    def _with_fp8_inputs(self, gemm: Gemm) -> list[Implementation]:
        matrix = gemm.matrix
        if not self._rounds_to_fp8(gemm.tokens, matrix, gemm.x.dtype):
            return []
        has_blocks = matrix.format.group > 0
        ours = implementations.BLOCK_FP8_GEMM if has_blocks else implementations.FP8_GEMM
        is_writable = gemm.activation is not None or is_plain(gemm.out)
        if not is_writable or not suits_scaled_mm(matrix, gemm.out.dtype):
            return [ours]
        if not has_blocks:
            return [implementations.SCALED_MM, ours]
        if self.target.generation != HOPPER or matrix.bias is not None:
            return [ours]
        # torch needs the weights' scales transposed first, which a small step would notice.
        library = implementations.BLOCK_SCALED_MM
        return [ours, library] if gemm.tokens <= SMALL_BATCH else [library, ours]

    def _with_exact_inputs(self, gemm: Gemm) -> list[Implementation]:
        """List the candidates that leave the inputs unrounded.

        A single token takes the GEMV. The card's crossovers decide between the Triton GEMM and cuBLAS.
        """
        first = [implementations.GEMV] if gemm.tokens == 1 else []
        if gemm.suits_norm_gemv:
            first.insert(0, implementations.NORM_GEMV)
        ours = implementations.SPLIT_K_GEMM
        library, fusion = self._cublas_for(gemm)
        if library is None:
            return [*first, ours]
        if fusion is not None and self.target.fuses(fusion, gemm.tokens):
            return [*first, ours, library]
        return [*first, library, ours]

    def _cublas_for(self, gemm: Gemm) -> tuple[Implementation | None, Fusion | None]:
        """Return the form of cuBLAS that supports a call, and the pass that our kernel would fuse."""
        if gemm.x.dtype == torch.float32:  # A process-wide switch could make cuBLAS use tf32.
            return None, None
        if gemm.out.dtype == torch.float32:
            is_possible = gemm.has_plain_weights and not IS_INTERPRETED  # torch has this only on a GPU.
            return implementations.CUBLAS_TO_FLOAT32 if is_possible else None, Fusion.FLOAT32_RESULTS
        if gemm.has_plain_weights:
            return implementations.CUBLAS, Fusion.GATE if gemm.activation else None
        # Such a step is bound by reading the weights, and dequantizing first makes three passes over them.
        if gemm.tokens <= SMALL_BATCH:
            return None, None
        return implementations.DEQUANTIZED_CUBLAS, Fusion.DEQUANTIZATION

    def run_gemv(self, gemm: Gemm) -> None:
        gemv(self.target, gemm.x, gemm.matrix, gemm.activation, gemm.out)

    def run_norm_gemv(self, gemm: Gemm) -> None:
        assert isinstance(gemm.prologue, InputNorm)
        norm_gemv(self.target, gemm.prologue, gemm.x, gemm.matrix, gemm.activation, gemm.out, self.counters)

    def run_tiles(self, gemm: Gemm, may_split: bool) -> None:
        """Run the Triton GEMM, with split-K if `may_split`."""
        x, matrix, out, activation, _ = gemm
        tile = choose_tile(self.target, gemm.tokens, x.dtype, matrix)
        if not may_split:
            tile = tile._replace(per_sm=0)
        matmul(
            self.target, x, matrix, activation, out, tile=tile, room=SplitRoom(self.scratch, self.counters)
        )

    def run_folded_norm(self, call: NormedGemms) -> None:
        """Run the Triton GEMM on both sides of a norm. A linear layer of two pieces takes one launch."""
        projection, norm, linears = call
        hidden = projection.matrix.rows
        tile = choose_tile(self.target, projection.tokens, projection.x.dtype, projection.matrix)
        scratch = Scratch(self.scratch)
        squares = scratch.take((cdiv(hidden, tile.rows), SQUARES_STRIDE.value), torch.float32)
        room = SplitRoom(scratch.rest, self.counters)

        add = ResidualAdd(rows_of(norm.residual), norm.weight, squares)
        weighted = linears[0].x[:, :hidden]
        matmul(self.target, projection.x, projection.matrix, None, weighted, tile=tile, room=room, add=add)
        scale = RmsScale(squares, len(squares), hidden, float(norm.eps))
        if len(linears) == 2:
            first, second = (GemmOperands(it.x, it.matrix, it.out) for it in linears)
            matmul_pair(self.target, first, second, room=room, scale=scale)
            return
        for x, matrix, out, activation, _ in linears:
            tile = choose_tile(self.target, len(x), x.dtype, matrix)
            matmul(self.target, x, matrix, activation, out, tile=tile, room=room, scale=scale)

    def run_fp8_tiles(self, gemm: Gemm) -> None:
        """Run the Triton GEMM on fp8 inputs, as many tokens at a time as the scratch holds."""
        _, matrix, out, activation, _ = gemm
        tile = choose_tile(self.target, gemm.tokens, torch.float8_e4m3fn, matrix)
        token_bytes = fp8_token_bytes(matrix.format, matrix.columns)
        for tokens in _slices(gemm.tokens, room=(len(self.scratch) - ALIGNMENT) // token_bytes):
            scratch = Scratch(self.scratch)
            codes, scales = self._quantize(gemm, tokens, scratch)
            room = SplitRoom(scratch.rest, self.counters)
            matmul(self.target, codes, matrix, activation, out[tokens], tile=tile, room=room, x_scales=scales)

    def run_scaled_mm(self, gemm: Gemm) -> None:
        """Run torch's GEMM on fp8 inputs, as many tokens at a time as the scratch holds."""
        _, matrix, out, activation, _ = gemm
        assert matrix.scales is not None
        product = self._product(gemm) if activation else out
        scratch = Scratch(self.scratch)
        scales, unit = matrix.scales.view(1, -1), 1
        if matrix.format.group:
            scales = scratch.take((matrix.scales.shape[1], matrix.rows), torch.float32).copy_(matrix.scales.T)
            unit = BLOCK_TOKEN_UNIT
        # A ragged step is multiplied with some rows of padding, for which only the scratch has room.
        is_ragged = gemm.tokens % unit > 0
        token_bytes = fp8_token_bytes(matrix.format, matrix.columns) + is_ragged * product[0].nbytes
        room = (len(scratch.rest) - 2 * ALIGNMENT) // token_bytes // unit * unit
        for tokens in _slices(gemm.tokens, room):
            rest = Scratch(scratch.rest)
            x = self._quantize(gemm, tokens, rest, unit)
            if len(x.codes) == tokens.stop - tokens.start:
                scaled_mm(x, matrix.data, scales, matrix.bias, product[tokens])
            else:
                padded = rest.take((len(x.codes), matrix.rows), product.dtype)
                scaled_mm(x, matrix.data, scales, matrix.bias, padded)
                product[tokens].copy_(padded[: tokens.stop - tokens.start])
        if activation:
            epilogue(self.target, product, out, bias=None, activation=activation)

    def _quantize(self, gemm: Gemm, tokens: slice, scratch: Scratch, token_unit: int = 1) -> Fp8Inputs:
        prologue = None if gemm.prologue is None else gemm.prologue.of_tokens(tokens)
        return quantize(self.target, gemm.x[tokens], scratch, gemm.matrix.format.group, prologue, token_unit)

    def run_humming(self, gemm: Gemm) -> None:
        """Run Humming. It takes only contiguous tensors, so any others pass through the scratch in slices."""
        x, matrix, out, activation, _ = gemm
        assert isinstance(matrix, humming.HummingMatrix)
        kernel = humming.kernel_for(matrix, gemm.tokens)
        product = self._product(gemm) if activation else out
        copies_x = not is_plain(x)
        copies_out = not is_plain(product) or product.dtype != x.dtype
        token_bytes = (copies_x * matrix.columns + copies_out * matrix.rows) * x.itemsize
        for tokens in _slices(gemm.tokens, len(self.scratch) // token_bytes if token_bytes else gemm.tokens):
            scratch = Scratch(self.scratch)
            inputs, results = x[tokens], product[tokens]
            if copies_x:
                inputs = scratch.take(inputs.shape, x.dtype).copy_(inputs)
            if copies_out:
                staged = scratch.take(results.shape, x.dtype)
                humming.multiply(inputs, matrix, staged, kernel)
                results.copy_(staged)
            else:
                humming.multiply(inputs, matrix, results, kernel)
        if activation:
            epilogue(self.target, product, out, bias=None, activation=activation)

    def run_cublas(self, gemm: Gemm) -> None:
        """Run cuBLAS. Quantized weights are first dequantized into the scratch, in slices of rows."""
        x, matrix, out, activation, _ = gemm
        product = self._product(gemm) if activation else out
        # cuBLAS adds a bias only in the type of its operands. Any other is left to the epilogue.
        cublas_adds_bias = matrix.bias is not None and matrix.bias.dtype == x.dtype == product.dtype
        early_bias = matrix.bias if cublas_adds_bias else None
        late_bias = None if cublas_adds_bias else matrix.bias

        if gemm.has_plain_weights:
            cublas(x, matrix.data, early_bias, product)
        else:
            room = self.scratch.view(x.dtype)
            for rows in _slices(matrix.rows, room=room.shape[0] // matrix.columns):
                dequantized = room[: (rows.stop - rows.start) * matrix.columns].view(-1, matrix.columns)
                dequantize(self.target, matrix, rows.start, dequantized)
                cublas(x, dequantized, None if early_bias is None else early_bias[rows], product[:, rows])
        if activation or late_bias is not None:
            epilogue(self.target, product, out, bias=late_bias, activation=activation)


RUNNERS: dict[Implementation, Callable[[Linear, Gemm], None]] = {
    implementations.GEMV: Linear.run_gemv,
    implementations.NORM_GEMV: Linear.run_norm_gemv,
    **dict.fromkeys(TORCH_FP8, Linear.run_scaled_mm),
    **dict.fromkeys(TRITON_FP8, Linear.run_fp8_tiles),
    implementations.HUMMING: Linear.run_humming,
    implementations.CUBLAS: Linear.run_cublas,
    implementations.CUBLAS_TO_FLOAT32: Linear.run_cublas,
    implementations.DEQUANTIZED_CUBLAS: Linear.run_cublas,
    implementations.SPLIT_K_GEMM: partial(Linear.run_tiles, may_split=True),
    implementations.UNSPLIT_GEMM: partial(Linear.run_tiles, may_split=False),
}


def _slices(total: int, room: int) -> list[slice]:
    """Cut `total` rows into slices of at most `room`."""
    step = room // SLICE_UNIT * SLICE_UNIT if SLICE_UNIT <= room < total else room
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
