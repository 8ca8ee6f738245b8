"""Random matrices in any format, for timing a model without its weights."""

import math
import statistics
import zlib

import torch
from torch import Tensor

from tp_engine.checkpoints.quantized import codecs
from tp_engine.checkpoints.quantized.codecs import Block
from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.gemm.planes import pack_bits, pack_codes
from tp_engine.kernels.ops import torch_dtype
from tp_engine.quantization.formats import FORMATS, WeightFormat

SHIFT = 32  # Columns from one row's window to the next.


def random_matrix(name: str, shape: tuple[int, int], format: WeightFormat) -> Block:
    """Make a random matrix whose rows are overlapping windows onto one line of noise.

    Only that line is drawn and quantized, so making a model costs about as much as copying one.
    """
    height, columns = shape
    width = round_up(columns, math.lcm(SHIFT, format.column_unit))
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}0".encode()))
    noise = torch.randn(1, (height - 1) * SHIFT + width, generator=generator)
    deviation = width**-0.5  # This keeps a product's outputs as large as its inputs.
    if format not in FORMATS.values():
        return _with_equal_scales(noise, deviation, (height, width), format)
    lines = zip(format.planes, codecs.encode(noise * deviation, format), strict=True)
    return tuple(
        _windows(line, width, plane.columns_per_item) if plane.columns_per_item else line.expand(height, -1)
        for plane, line in lines
    )


def _windows(line: Tensor, width: int, columns_per_item: int) -> Tensor:
    return line[0].unfold(0, width // columns_per_item, SHIFT // columns_per_item)


def _with_equal_scales(
    noise: Tensor, deviation: float, shape: tuple[int, int], format: WeightFormat
) -> Block:
    """Make a random matrix with constant scales, for formats that are not in FORMATS.

    The outermost scale sets the weights' magnitude.
    """
    lines, code_deviation = _random_codes(noise, format)
    scale = deviation / code_deviation
    inner_scale = 1.0 if format.block or format.has_row_scales else scale
    constants = {
        ".scales": 127 + round(math.log2(scale)) if format.scales == "e8m0" else inner_scale,
        ".zeros": 0,
        ".mins": -(2 ** (format.bits - 1)) * inner_scale,
        ".block_scales": scale,
        ".block_mins": scale,
        ".row_scales": scale,
    }
    height, width = shape
    planes = []
    for plane in format.planes:
        if plane.suffix in lines:
            planes.append(_windows(lines[plane.suffix], width, plane.columns_per_item))
        elif plane.suffix == ".group_of":  # Matrices of one width are joined, so they share it.
            order = torch.randperm(width, generator=torch.Generator().manual_seed(width))
            planes.append((order // format.group).int()[None])
        else:
            constant = torch.tensor(constants[plane.suffix]).to(torch_dtype(plane.dtype))
            planes.append(constant.expand(height, plane.width(width)))
    return tuple(planes)


def _random_codes(noise: Tensor, format: WeightFormat) -> tuple[dict[str, Tensor], float]:
    """The planes that hold codes, by suffix, and the codes' standard deviation."""
    if format.codes == "fp8":
        return {"": noise.to(torch.float8_e4m3fn)}, 1.0
    if format.table:
        lowest_bits = noise.view(torch.int32) & 0x0F
        return {"": pack_bits(lowest_bits.to(torch.uint8), 4)}, round(
            statistics.pstdev(format.table.values), 2
        )
    middle = 2 ** (format.bits - 1)
    deviation = middle / 3
    codes = (noise * deviation).round().clamp(1 - middle, middle - 1)
    if format.bits == 8:
        return {"": codes.to(torch.int8)}, deviation
    planes = pack_codes((codes + middle).to(torch.uint8), format)
    return dict(zip(("", ".high"), planes, strict=False)), deviation
