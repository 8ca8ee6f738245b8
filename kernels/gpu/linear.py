"""Which kernel multiplies by a matrix, given its format and the number of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_engine.kernels.gpu.embed import dequantize
from tp_engine.kernels.gpu.epilogue import Activation, epilogue
from tp_engine.kernels.gpu.formats import suits_fp8_instructions
from tp_engine.kernels.gpu.gather_inputs import gather_inputs
from tp_engine.kernels.gpu.gemv import gemv
from tp_engine.kernels.gpu.libraries import cublas, scaled_mm, suits_scaled_mm
from tp_engine.kernels.gpu.matmul import SplitRoom, choose_tile, matmul
from tp_engine.kernels.gpu.quantize import quantize
from tp_engine.kernels.gpu.scratch import Scratch
from tp_engine.kernels.gpu.target import IS_INTERPRETED, Fusion, Target
from tp_engine.kernels.gpu.workspace import ALIGNMENT, SMALL_BATCH
from tp_engine.kernels.ops import Matrix

SLICE_UNIT = 128  # Rows. Cutting on tile edges keeps every slice aligned.


@dataclass(frozen=True)
class Linear:
    """The dense matmuls of one device, and the buffers that they borrow."""

    target: Target
    scratch: Tensor  # uint8
    counters: Tensor  # As in arrivals.py.
    gate_up: Tensor  # [tokens, rows]: cuBLAS's product with a gated matrix, before the activation
    gathered: Tensor  # [tokens, columns]: the inputs of a matrix whose columns have an order

    def multiply(self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None = None) -> None:
        tokens = x.shape[0]
        if matrix.order is not None:
            gathered = self.gathered[:tokens, : matrix.columns]
            gather_inputs(x, matrix.order, gathered)
            x = gathered
        if tokens == 1:
            gemv(self.target, x, matrix, activation, out)
        elif tokens > SMALL_BATCH and suits_fp8_instructions(self.target, matrix, x.dtype):
            self._multiply_in_fp8(x, matrix, out, activation)
        elif self._suits_cublas(x, matrix, out, activation):
            self._multiply_with_cublas(x, matrix, out, activation)
        else:
            tile = choose_tile(self.target, tokens, x.dtype, matrix)
            room = SplitRoom(self.scratch, self.counters)
            matmul(self.target, x, matrix, activation, out, tile=tile, room=room)

    def _multiply_in_fp8(self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None) -> None:
        """A gated matrix keeps our kernel, which spares its product a trip through memory."""
        is_ours = activation is not None or self.target.fuses(Fusion.FP8, x.shape[0])
        tile = choose_tile(self.target, x.shape[0], torch.float8_e4m3fn, matrix)
        token_bytes = matrix.columns + torch.float32.itemsize
        for tokens in _slices(x.shape[0], room=(self.scratch.shape[0] - ALIGNMENT) // token_bytes):
            scratch = Scratch(self.scratch)
            rounded, scales = quantize(x[tokens], scratch)
            if is_ours or not suits_scaled_mm(matrix, out):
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
            else:
                scaled_mm(rounded, scales, matrix, out[tokens])

    def _suits_cublas(self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None) -> bool:
        tokens = x.shape[0]
        if x.dtype == torch.float32:  # In cuBLAS, a switch for the whole process would turn it into tf32.
            return False
        if out.dtype == torch.float32:
            is_possible = _is_plain(matrix, x) and not IS_INTERPRETED  # torch has this only on a GPU.
            return is_possible and not self.target.fuses(Fusion.FLOAT32_RESULTS, tokens)
        if not _is_plain(matrix, x):
            return not self.target.fuses(Fusion.DEQUANTIZATION, tokens)
        return activation is None or not self.target.fuses(Fusion.GATE, tokens)

    def _multiply_with_cublas(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None
    ) -> None:
        product = self.gate_up[: x.shape[0], : matrix.rows] if activation else out
        # cuBLAS adds a bias only in the type of its operands. Any other is left to the epilogue.
        cublas_adds_bias = matrix.bias is not None and matrix.bias.dtype == x.dtype == product.dtype
        early_bias = matrix.bias if cublas_adds_bias else None
        late_bias = None if cublas_adds_bias else matrix.bias

        if _is_plain(matrix, x):
            cublas(x, matrix.data, early_bias, product)
        else:
            room = self.scratch.view(x.dtype)
            for rows in _slices(matrix.rows, room=room.shape[0] // matrix.columns):
                expanded = room[: (rows.stop - rows.start) * matrix.columns].view(-1, matrix.columns)
                dequantize(self.target, matrix, rows.start, expanded)
                cublas(x, expanded, None if early_bias is None else early_bias[rows], product[:, rows])
        if activation or late_bias is not None:
            epilogue(product, out, bias=late_bias, activation=activation)


def _is_plain(matrix: Matrix, x: Tensor) -> bool:
    return matrix.data.dtype == x.dtype


def _slices(total: int, room: int) -> list[slice]:
    """Cut `total` rows into slices of at most `room`."""
    step = room // SLICE_UNIT * SLICE_UNIT if SLICE_UNIT <= room < total else room
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
