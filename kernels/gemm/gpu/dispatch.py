"""Chooses and runs an implementation for each dense GEMM on a GPU: a Triton kernel, cuBLAS or torch's fp8."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tp_engine.kernels import implementations
from tp_engine.kernels.gemm.gpu.embed import dequantize
from tp_engine.kernels.gemm.gpu.epilogue import Activation, epilogue
from tp_engine.kernels.gemm.gpu.formats import suits_fp8_instructions
from tp_engine.kernels.gemm.gpu.gather_inputs import gather_inputs
from tp_engine.kernels.gemm.gpu.gemv import gemv
from tp_engine.kernels.gemm.gpu.matmul import SplitRoom, choose_tile, matmul
from tp_engine.kernels.gemm.gpu.quantize import quantize
from tp_engine.kernels.gemm.gpu.vendor import cublas, scaled_mm, suits_scaled_mm
from tp_engine.kernels.implementations import Implementation, Selection
from tp_engine.kernels.ops import Matrix
from tp_engine.kernels.runtime.gpu.host import next_power_of_2
from tp_engine.kernels.runtime.gpu.scratch import Scratch
from tp_engine.kernels.runtime.gpu.target import IS_INTERPRETED, Fusion, Target
from tp_engine.kernels.runtime.gpu.workspace import ALIGNMENT, SMALL_BATCH

SLICE_UNIT = 128  # Slices are cut at multiples of this many rows, which keeps each of them aligned.


class Gemm(NamedTuple):
    """One GEMM call: out [tokens, rows] = x [tokens, columns] @ matrix.T, with any gated activation."""

    x: Tensor
    matrix: Matrix
    out: Tensor
    activation: Activation | None = None

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def has_plain_weights(self) -> bool:
        """Whether the weights are in the activations' type, so that cuBLAS can read them as they are."""
        return self.matrix.data.dtype == self.x.dtype

    @property
    def description(self) -> str:
        """The call's key in `Selection.fastest`. Calls with the same key are timed as one."""
        matrix = self.matrix
        kind = (
            "gated" if self.activation else "float32 results" if self.out.dtype != self.x.dtype else "plain"
        )
        weights = f"{matrix.format.codes} in groups of {matrix.format.group or matrix.columns}"
        return f"{matrix.rows} x {matrix.columns}, {weights}, {kind}, {next_power_of_2(self.tokens)} tokens"


@dataclass(frozen=True)
class Linear:
    """Runs the dense GEMMs of one device, in scratch buffers that it shares with other kernels."""

    target: Target
    selection: Selection
    scratch: Tensor  # uint8
    counters: Tensor  # Split-K's atomic counters. See runtime/gpu/arrivals.py.
    gate_up: Tensor  # [tokens, rows]: cuBLAS's product with a gated matrix, before the activation
    gathered: Tensor  # [tokens, columns]: the permuted inputs of an act-order matrix

    def multiply(self, gemm: Gemm) -> None:
        """Run a call on the first of its candidates."""
        implementation = self.candidates(gemm)[0]
        if gemm.matrix.order is not None:
            gathered = self.gathered[: gemm.tokens, : gemm.matrix.columns]
            gather_inputs(self.target, gemm.x, gemm.matrix.order, gathered)
            gemm = gemm._replace(x=gathered)
        RUNNERS[implementation](self, gemm)

    def candidates(self, gemm: Gemm) -> list[Implementation]:
        """Return the implementations that support a call and have not been rejected, best first.

        They all round the activations alike. Whether to use fp8 is a policy, and never the timer's choice.
        """
        allows = self.selection.allows
        found = list(filter(allows, self._with_fp8_inputs(gemm)))
        found = found or list(filter(allows, self._with_exact_inputs(gemm)))
        found = found or [implementations.UNSPLIT_GEMM]
        if self.selection.fastest:
            fastest = self.selection.fastest.get(gemm.description)
            found.sort(key=lambda it: it.name != fastest)
        return found

    def _with_fp8_inputs(self, gemm: Gemm) -> list[Implementation]:
        if gemm.tokens <= SMALL_BATCH or not suits_fp8_instructions(self.target, gemm.matrix, gemm.x.dtype):
            return []
        # A gated matrix keeps our kernel, whose fused activation saves a round trip through memory.
        if gemm.activation or not suits_scaled_mm(gemm.matrix, gemm.out):
            return [implementations.FP8_GEMM]
        if self.target.fuses(Fusion.FP8, gemm.tokens):
            return [implementations.FP8_GEMM, implementations.SCALED_MM]
        return [implementations.SCALED_MM, implementations.FP8_GEMM]

    def _with_exact_inputs(self, gemm: Gemm) -> list[Implementation]:
        """List the candidates that leave the inputs unrounded.

        A single token takes the GEMV. The card's crossovers decide between the Triton GEMM and cuBLAS.
        """
        first = [implementations.GEMV] if gemm.tokens == 1 else []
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

    def run_tiles(self, gemm: Gemm, may_split: bool) -> None:
        """Run the Triton GEMM, with split-K if `may_split`."""
        x, matrix, out, activation = gemm
        tile = choose_tile(self.target, gemm.tokens, x.dtype, matrix)
        if not may_split:
            tile = tile._replace(per_sm=0)
        matmul(
            self.target, x, matrix, activation, out, tile=tile, room=SplitRoom(self.scratch, self.counters)
        )

    def run_in_fp8(self, gemm: Gemm, with_torch: bool) -> None:
        """Round the activations to fp8, as many tokens at a time as the scratch holds, and multiply."""
        x, matrix, out, activation = gemm
        tile = choose_tile(self.target, gemm.tokens, torch.float8_e4m3fn, matrix)
        token_bytes = matrix.columns + torch.float32.itemsize
        for tokens in _slices(gemm.tokens, room=(self.scratch.shape[0] - ALIGNMENT) // token_bytes):
            scratch = Scratch(self.scratch)
            rounded, scales = quantize(self.target, x[tokens], scratch)
            if with_torch:
                scaled_mm(rounded, scales, matrix, out[tokens])
            else:
                room = SplitRoom(scratch.rest, self.counters)
                matmul(
                    self.target,
                    rounded,
                    matrix,
                    activation,
                    out[tokens],
                    tile=tile,
                    room=room,
                    x_scales=scales,
                )

    def run_cublas(self, gemm: Gemm) -> None:
        """Run cuBLAS. Quantized weights are first dequantized into the scratch, in slices of rows."""
        x, matrix, out, activation = gemm
        product = self.gate_up[: gemm.tokens, : matrix.rows] if activation else out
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
    implementations.SCALED_MM: partial(Linear.run_in_fp8, with_torch=True),
    implementations.FP8_GEMM: partial(Linear.run_in_fp8, with_torch=False),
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
