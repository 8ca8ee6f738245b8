"""Quantizes and dequantizes weights, and slices and concatenates the planes of a weight format.

A row's scale depends on that row alone, and a group's on that group alone. So the bits are the same
for any tp_size, block of rows or number of threads.
"""

import torch
from torch import Tensor

from tp_engine.kernels.gemm import reference
from tp_engine.kernels.ops import Matrix, torch_dtype
from tp_engine.packages import require
from tp_engine.quantization.formats import FORMATS, FP8, GROUPED_INT8, INT4, INT8, WeightFormat

Block = tuple[Tensor, ...]  # Some rows and columns of a matrix: a tensor for each of its format's planes.

ENCODED_FORMATS = (*FORMATS.values(), GROUPED_INT8)
MAX_CODE = {INT8: 127.0, FP8: 448.0}  # For the formats with one scale per row.


def encode(values: Tensor, format: WeightFormat) -> Block:
    """Cast or quantize the columns that `columns_to_encode` names."""
    if not format.is_quantized:
        return (values.to(torch_dtype(format.codes)),)
    if format == INT4:
        require("Quantizing to int4", "numba")
        from tp_engine.checkpoints.quantized.int4 import quantize_int4  # Importing Numba takes a moment.

        return quantize_int4(values)
    if format == GROUPED_INT8:
        return _quantize_int8_groups(values)
    values = values.to(torch.float32, copy=True)
    absmax = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
    scales = (absmax / MAX_CODE[format]).clamp_min(torch.finfo(torch.float32).tiny)
    codes = values.div_(scales)
    if format.has_integer_codes:
        codes.round_()
    return codes.to(torch_dtype(format.codes)), scales


def _quantize_int8_groups(values: Tensor) -> Block:
    """Quantize to int8 as llama.cpp's Q8_0 does. A partial last group is padded with zeros."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[1] % GROUPED_INT8.group))
    groups = padded.unflatten(1, (-1, GROUPED_INT8.group))
    scales = groups.abs().amax(2, keepdim=True) / 127
    codes = groups * torch.where(scales > 1e-30, 1 / scales, 0)
    codes += codes.sign() / 2  # The conversion truncates, so halves round away from zero.
    return codes.to(torch.int8).flatten(1), scales.squeeze(2).half()


def decode(block: Block, format: WeightFormat) -> Tensor:
    """Dequantize to float32 [rows, columns]."""
    if not format.is_quantized:
        return block[0].float()
    return reference.weights(Matrix.of(format, block)).float()


def columns_to_encode(stored: range, width: int, format: WeightFormat) -> range:
    """Return the source columns that are needed to quantize the `stored` ones.

    A per-row scale depends on other ranks' columns too, and the padding of a last group has no source.
    """
    if format in MAX_CODE:
        return range(width)
    return range(stored.start, min(stored.stop, width))


def largest_weight(format: WeightFormat) -> float:
    """Return the largest magnitude that the format can hold before a float16 scale overflows."""
    largest_code = {INT4: 8, GROUPED_INT8: 127}.get(format, torch.inf)
    return largest_code * torch.finfo(torch.float16).max


def has_finite_scales(block: Block, format: WeightFormat) -> bool:
    for plane, tensor in zip(format.planes[1:], block[1:], strict=True):
        if plane.suffix == ".scales" and format.scales == "e8m0":
            is_finite = tensor != 0xFF
        elif plane.dtype == "fp8":
            is_finite = tensor.view(torch.uint8) & 0x7F != 0x7F
        elif tensor.is_floating_point():
            is_finite = tensor.isfinite()
        else:
            continue
        if not is_finite.all():
            return False
    return True


def cut_rows(block: Block, format: WeightFormat, rows: slice | list[int]) -> Block:
    planes = zip(format.planes, block, strict=True)
    return tuple(tensor if plane.is_shared_by_rows else tensor[rows] for plane, tensor in planes)


def cut_columns(block: Block, format: WeightFormat, start: int, stop: int) -> Block:
    """Slice columns from every plane. Both ends must be multiples of the format's `column_unit`."""
    return tuple(
        tensor[:, plane.width(start) : plane.width(stop)] if plane.columns_per_item else tensor
        for plane, tensor in zip(format.planes, block, strict=True)
    )


def join_rows(blocks: list[Block], format: WeightFormat) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return tuple(
        tensors[0] if plane.is_shared_by_rows else torch.cat(tensors)
        for plane, *tensors in zip(format.planes, *blocks, strict=True)
    )


def join_columns(blocks: list[Block], format: WeightFormat) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return tuple(
        torch.cat(tensors, 1) if plane.columns_per_item else tensors[0]
        for plane, *tensors in zip(format.planes, *blocks, strict=True)
    )
